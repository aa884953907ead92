#![no_main]

use pg_inflow_fuzz::protocol::frame::Frame;
use pg_inflow_fuzz::protocol::framing;
use pg_inflow_fuzz::protocol::pgoutput::{Change, Message, unstream};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = (
        Frame::parse(input),
        unstream(input, &mut Vec::new()),
        framing::messages(input).count(),
    );
    match Message::parse(input) {
        Ok(Message::Change(Change::Row(_, row))) => {
            assert!(
                [row.key()]
                    .into_iter()
                    .chain(row.outcome())
                    .all(|tuple| tuple.cells().count() == tuple.width())
            );
        }
        Ok(Message::Change(Change::Relation(table))) => {
            assert!(table.columns().count() < input.len())
        }
        Ok(Message::Change(Change::Truncate { relations, .. })) => {
            assert_eq!(relations.count() * 4 + 6, input.len())
        }
        _ => {}
    }
});
