use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::copy::RowParser;
use super::frame::{Frame, Status};
use super::pgoutput::{Change, End, Message, Remark, RowChange, SourceXact, unstream};
use super::{Malformed, framing};
use crate::cell::Cell;

// What PostgreSQL 18 sent for a table `t (id int PRIMARY KEY, v text)`.
const BEGIN: &str = "42000000000179b68000030673db178b15000002f1";
const RELATION: &str =
    "52000040007075626c69630074006400020169640000000017ffffffff00760000000019ffffffff";
const INSERT: &str = "49000040004e0002740000000131740000000161";
const UPDATE_OF_KEY: &str = "55000040004b00027400000001316e4e00027400000001326e";
const BINARY_UPDATE: &str = "55000040004e000262000000040000000175";
const DELETE: &str = "44000040004b00027400000001326e";
const TRUNCATE: &str = "54000000010200004000";
const COMMIT: &str = "4300000000000179b680000000000179b7f000030673db178b15";
const BEGIN_PREPARE: &str = "62000000000179e2c8000000000179e3c000030673db18467e000002f36700";
const PREPARE: &str = "5000000000000179e2c8000000000179e3c000030673db18467e000002f36700";
const COMMIT_PREPARED: &str = "4b00000000000179e3c0000000000179e3f800030673db1847c3000002f36700";
const ROLLBACK_PREPARED: &str =
    "7200000000000179e570000000000179e5a800030673db18487700030673db18b87e000002f46700";
const STREAM_START: &str = "53000002f601";
const STREAM_COMMIT: &str = "63000002f600000000000179e808000000000179e83800030673db192b24";
const STREAMED_INSERT: &str = "49000002f6000040004e00027400000001376e";
const ORIGIN: &str = "4f000000000000001066617200";
const TYPE: &str = "590000400100696e743400";
const LOGICAL: &str = "4d0100000000000000207000000000026869";

#[rustfmt::skip]
const WHOLE: [&str; 17] = [
    BEGIN, RELATION, INSERT, UPDATE_OF_KEY, BINARY_UPDATE, DELETE, TRUNCATE, COMMIT, BEGIN_PREPARE, PREPARE,
    COMMIT_PREPARED, ROLLBACK_PREPARED, STREAM_START, STREAM_COMMIT, ORIGIN, TYPE, LOGICAL,
];

fn bytes(hex: &str) -> &'static [u8] {
    (0..hex.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
        .collect::<Vec<_>>()
        .leak()
}

fn parse(hex: &str) -> Message<'static> {
    Message::parse(bytes(hex)).unwrap()
}

/// The key's cells, and the new row's.
fn row(message: Message) -> (Vec<Cell>, Option<Vec<Cell>>) {
    let Message::Change(Change::Row(0x4000, change)) = message else {
        panic!("{message:?}")
    };
    (
        change.key().cells().collect(),
        change.outcome().map(|new| new.cells().collect()),
    )
}

#[test]
fn a_transactions_bounds_are_read() {
    let source = SourceXact {
        lsn: 0x179_b680.into(),
        time: 0x3_0673_db17_8b15,
    };
    assert_eq!(
        [
            parse(BEGIN),
            Message::parse(source.encode().leak()).unwrap()
        ],
        [Message::Begin(0x2f1, source), Message::Begin(0, source)]
    );
    assert_eq!(
        parse(COMMIT),
        Message::Commit(End {
            source,
            next: 0x179_b7f0.into()
        })
    );
    let Message::Prepare(0x2f3, end) = parse(PREPARE) else {
        panic!()
    };
    assert_eq!(
        (parse(BEGIN_PREPARE), end.next),
        (Message::BeginPrepare(end.source), 0x179_e3c0.into())
    );
    assert!(
        matches!(parse(COMMIT_PREPARED), Message::CommitPrepared(0x2f3, end) if end.next == 0x179_e3f8.into())
    );
    assert!(
        matches!(parse(ROLLBACK_PREPARED), Message::RollbackPrepared(0x2f4, end) if end.next == 0x179_e5a8.into())
    );
    assert_eq!(
        parse(STREAM_START),
        Message::StreamStart {
            xid: 0x2f6,
            first: true
        }
    );
    assert!(
        matches!(parse(STREAM_COMMIT), Message::StreamCommit(0x2f6, end) if end.next == 0x179_e838.into())
    );
}

#[test]
fn changes_are_read() {
    let Message::Change(Change::Relation(table)) = parse(RELATION) else {
        panic!()
    };
    let columns: Vec<_> = table
        .columns()
        .map(|column| (column.name, column.in_key, column.type_oid, column.typmod))
        .collect();
    assert_eq!((table.schema, table.name), (&b"public"[..], &b"t"[..]));
    assert_eq!(columns, [(&b"id"[..], true, 23, -1), (b"v", false, 25, -1)]);
    assert_eq!(
        row(parse(INSERT)).1.unwrap(),
        [Cell::Text(b"1"), Cell::Text(b"a")]
    );
    assert_eq!(
        row(parse(UPDATE_OF_KEY)),
        (
            vec![Cell::Text(b"1"), Cell::Null],
            Some(vec![Cell::Text(b"2"), Cell::Null])
        )
    );
    assert_eq!(
        row(parse(BINARY_UPDATE)).0,
        [Cell::Binary(&[0, 0, 0, 1]), Cell::Unsent]
    );
    assert_eq!(
        row(parse(DELETE)),
        (vec![Cell::Text(b"2"), Cell::Null], None)
    );
    let Message::Change(Change::Truncate {
        relations,
        restart_identity: true,
    }) = parse(TRUNCATE)
    else {
        panic!()
    };
    assert!(relations.eq([0x4000]));
    let mut plain = Vec::new();
    assert_eq!(
        unstream(bytes(STREAMED_INSERT), &mut plain),
        Ok(Some(0x2f6))
    );
    assert_eq!(
        row(Message::parse(&plain).unwrap()).0,
        [Cell::Text(b"7"), Cell::Null]
    );
}

#[test]
fn remarks_are_read() {
    let expected = [
        Remark::Origin {
            name: b"far",
            lsn: 0x10.into(),
        },
        Remark::Type {
            oid: 0x4001,
            schema: b"pg_catalog",
            name: b"int4",
        },
        Remark::Logical {
            transactional: true,
            lsn: 0x20.into(),
            prefix: b"p",
            content: b"hi",
        },
    ];
    assert_eq!(
        [ORIGIN, TYPE, LOGICAL].map(parse),
        expected.map(Message::Remark)
    );
    let (streamed, mut plain) = (format!("59000002f6{}", &TYPE[2..]), Vec::new());
    assert_eq!(unstream(bytes(&streamed), &mut plain), Ok(Some(0x2f6)));
    assert_eq!(plain, bytes(TYPE));
}

#[test]
fn a_message_that_is_cut_short_or_too_long_is_refused() {
    for message in WHOLE.map(bytes) {
        assert!(
            (0..message.len())
                .all(|length| Message::parse(&message[..length]) == Err(Malformed::Truncated))
        );
        assert_eq!(
            Message::parse(&[message, &[0]].concat()),
            Err(Malformed::TrailingBytes)
        );
    }
}

#[test]
fn frames_are_read_and_status_is_written() {
    let keepalive = bytes("6b0000000000000010000000000000000001");
    assert_eq!(
        Frame::parse(keepalive),
        Ok(Frame::Keepalive {
            position: 16.into(),
            wants_reply: true
        })
    );
    let status = Status {
        received: 3.into(),
        flushed: 1.into(),
        applied: 2.into(),
    }
    .encode(4, false);
    assert_eq!(
        status,
        bytes("72000000000000000300000000000000010000000000000002000000000000000400")
    );
}

#[test]
fn copied_rows_are_read_in_both_formats() {
    let read = |binary, message: &[u8]| {
        let mut cells = Vec::new();
        RowParser::new(binary, 2)
            .parse(message, |_, cell| cells.push(format!("{cell:?}")))
            .map(|_| cells.join(" "))
    };
    assert_eq!(
        read(false, b"\\\\N\\t\t\\N\n").unwrap(),
        "Text([92, 78, 9]) Null"
    );
    assert_eq!(
        read(
            true,
            b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0\0\x02\0\0\0\x01\x07\xff\xff\xff\xff"
        )
        .unwrap(),
        "Binary([7]) Null"
    );
    assert_eq!(read(true, b"\xff\xff").unwrap(), "");
    assert!(
        [
            read(false, b"one\n"),
            read(false, b"a\tb\tc\n"),
            read(false, b"a\tb"),
            read(true, b"\0\x01")
        ]
        .iter()
        .all(Result::is_err)
    );
}

/// Random bytes seldom get past the tag, so most cases are real messages with a few bytes changed.
fn hostile_bytes() -> impl Strategy<Value = Vec<u8>> {
    let edits = prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..4);
    let damaged = (prop::sample::select(&WHOLE[..]), edits).prop_map(|(hex, edits)| {
        let mut message = bytes(hex).to_vec();
        edits
            .into_iter()
            .for_each(|(at, byte)| *at.get_mut(&mut message) = byte);
        message
    });
    prop_oneof![3 => damaged, 1 => prop::collection::vec(any::<u8>(), 0..80)]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_bytes_panic_the_parsers_or_make_them_allocate_beyond_their_input(input in hostile_bytes()) {
        let streaming = allocation_counter::measure(|| {
            let _ = (Frame::parse(&input), framing::messages(&input).count());
            match Message::parse(&input) {
                Ok(Message::Change(Change::Row(_, RowChange::Update { new, .. }))) => assert_eq!(new.cells().count(), new.width()),
                Ok(Message::Change(Change::Row(_, row))) => assert_eq!(row.key().cells().count(), row.key().width()),
                Ok(Message::Change(Change::Relation(table))) => assert!(table.columns().count() < input.len()),
                _ => {}
            }
        });
        prop_assert_eq!(streaming.count_total, 0);
        let line = [&input[..], b"\n"].concat();
        let copying = allocation_counter::measure(|| {
            let _ = (RowParser::new(true, 2).parse(&input, |_, _| {}), RowParser::new(false, 1).parse(&line, |_, _| {}));
        });
        prop_assert!(copying.bytes_max <= line.len() as u64);
    }
}
