#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| {
    if let Some(rebuilt) = pg_inflow_fuzz::bound::rebuild(input) {
        let mut outside_strings = rebuilt.split('\'').step_by(2).flat_map(str::chars);
        assert!(
            outside_strings
                .all(|character| character.is_ascii_alphanumeric() || " (),.".contains(character))
        );
    }
});
