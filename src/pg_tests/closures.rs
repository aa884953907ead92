#[pgrx::pg_schema]
mod tests {
    use pgrx::prelude::*;

    use crate::pg_tests::{failure, run, show};
    use crate::{Error, Result, subtransaction};

    /// The ways in which a closure rolls its subtransaction back.
    const ENDINGS: [fn() -> Result<()>; 3] = [
        || Err(Error::NoSessionOrigin),
        || {
            run("SELECT 1 / 0");
            Ok(())
        },
        || panic!("on purpose"),
    ];

    #[pg_test]
    fn rows_that_escape_a_rollback_stay_readable() {
        let query = |n| format!("SELECT {n} FROM generate_series(1, 1000)");
        for ending in ENDINGS {
            Spi::connect(|client| {
                let mut escaped = Vec::new();
                failure(|| {
                    escaped.push(client.select(&query(0), None, &[]).unwrap());
                    failure(|| {
                        escaped.push(client.select(&query(1), None, &[]).unwrap());
                        ending()
                    });
                    ending()
                });
                // These would take the memory that a rollback has freed.
                escaped.extend((2..6).map(|n| client.select(&query(n), None, &[]).unwrap()));
                for (n, rows) in (0..).zip(escaped) {
                    let values: Vec<_> = rows.map(|row| row.get::<i32>(1).unwrap()).collect();
                    assert_eq!(values, [Some(n); 1000]);
                }
            });
        }
    }

    #[pg_test]
    fn a_cursor_that_escapes_a_rollback_has_failed() {
        for ending in ENDINGS {
            Spi::connect(|client| {
                let mut escaped = None;
                failure(|| {
                    failure(|| {
                        escaped = Some(client.open_cursor("SELECT relname FROM pg_class", &[]));
                        ending()
                    });
                    ending()
                });
                let mut later = client.open_cursor("SELECT 7", &[]);
                let mut escaped = escaped.unwrap();
                assert_eq!(failure(|| Ok(escaped.fetch(1).is_ok())), "55000");
                drop(escaped);
                assert_eq!(later.fetch(1).unwrap().first().get_one(), Ok(Some(7)));
            });
        }
        assert_eq!(show("SELECT name FROM pg_cursors WHERE name <> ''"), "");
    }

    #[pg_test]
    fn a_rollback_frees_the_name_of_a_declared_cursor() {
        Spi::connect_mut(|client| {
            let mut declare = || {
                client
                    .update("DECLARE c CURSOR FOR SELECT 1", None, &[])
                    .is_ok()
            };
            failure(|| {
                assert!(declare());
                ENDINGS[0]()
            });
            assert!(declare());
        });
    }

    #[pg_test]
    fn raise_keeps_a_sqlstate_of_the_users_own() {
        let own = || {
            run("DO $$ BEGIN RAISE SQLSTATE 'AB123'; END $$");
            Ok(())
        };
        let raise = || -> Result<()> { subtransaction(own).unwrap_err().raise() };
        assert_eq!(failure(raise), "AB123");
        run("CREATE TABLE t (id int)");
        let mut writer = crate::pg_tests::open("t");
        let source = |_: &mut Vec<u8>| subtransaction(own).map(|()| false);
        assert_eq!(failure(|| writer.copy_from(&[0], source)), "AB123");
    }
}
