#![no_main]

use pg_inflow_fuzz::protocol::copy::RowParser;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for (binary, width) in [(false, 0), (false, 3), (true, 0), (true, 3)] {
        let mut cells = 0;
        if RowParser::new(binary, width).parse(input, |_, _| cells += 1) == Ok(true) {
            assert_eq!(cells, width);
        }
    }
});
