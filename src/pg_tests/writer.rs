#[pgrx::pg_schema]
mod tests {
    use pgrx::prelude::*;

    use crate::pg_tests::{failure, open, run, show, user, users};
    use crate::{Error, Outcome, RelationWriter, WriterOptions, subtransaction};

    const NOTE: &str = "CREATE TABLE notes (n serial, what text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO notes (what) VALUES (TG_NAME || TG_OP); RETURN coalesce(NEW, OLD); END $$";

    #[pg_test]
    fn indexes_and_generated_columns_are_maintained() {
        run("CREATE TABLE t (id int PRIMARY KEY, name text, size int GENERATED ALWAYS AS (length(name)) STORED);
             CREATE INDEX ON t (size); SET enable_seqscan = off");
        for shortcuts in [true, false] {
            let mut writer = WriterOptions::default()
                .shortcuts(shortcuts)
                .open(open("t").descriptor().oid())
                .unwrap();
            let id = i32::from(shortcuts);
            writer.insert(&user(&writer, id, "a")).unwrap();
            assert!(
                writer
                    .update(&user(&writer, id, ""), &user(&writer, id, "abc"))
                    .unwrap()
            );
        }
        assert_eq!(
            show("SELECT * FROM t WHERE size = 3"),
            "(0,abc,3) (1,abc,3)"
        );
    }

    #[pg_test]
    fn batched_index_entries_are_written_by_a_flush_in_parts() {
        run(
            "CREATE TABLE t (id int PRIMARY KEY, name text); CREATE INDEX ON t (name); SET enable_seqscan = off",
        );
        let indexed = || show("SELECT count(*) = 1000 FROM t WHERE name >= ''");
        let mut writer = open("t");
        writer.batch_index_entries();
        (0..1000).for_each(|id| {
            writer
                .queue_insert(&user(&writer, id, &(id % 7).to_string()))
                .unwrap()
        });
        assert!(writer.flush_some().unwrap());
        assert_eq!(
            (show("SELECT count(*) FROM t WHERE id >= 0"), indexed()),
            ("(1000)".into(), "(f)".into())
        );
        let row = user(&writer, 1, "one");
        assert!(matches!(
            subtransaction(|| writer.update(&row, &row)),
            Err(Error::RowsQueued { .. })
        ));
        assert!(writer.update(&row, &row).unwrap());
        while writer.flush_some().unwrap() {}
        assert_eq!(
            (indexed(), show("SELECT id FROM t WHERE name = 'one'")),
            ("(t)".into(), "(1)".into())
        );
    }

    #[pg_test]
    fn rows_that_are_changed_in_their_stored_order_need_few_index_scans() {
        let mut writer = users();
        (0..1000).for_each(|id| writer.insert(&user(&writer, id, "")).unwrap());
        assert!((0..1000).all(|id| writer.delete(&user(&writer, id, "")).unwrap()));
        assert_eq!(
            show("SELECT pg_stat_get_xact_numscans('users_pkey'::regclass) < 20"),
            "(t)"
        );
    }

    #[pg_test]
    fn the_lock_is_held_after_the_writer_is_dropped() {
        drop(users());
        assert_eq!(
            show("SELECT mode FROM pg_locks WHERE relation = 'users'::regclass AND mode ~ 'Row'"),
            "(RowExclusiveLock)"
        );
    }

    #[pg_test]
    fn each_change_is_visible_to_the_next() {
        let mut writer = users();
        let [first, second] = ["first", "second"].map(|name| user(&writer, 1, name));
        writer.queue_insert(&first).unwrap();
        assert!(writer.update(&first, &second).unwrap() && writer.update(&first, &first).unwrap());
        assert_eq!(show("TABLE users"), "(1,first)");
        assert!(writer.delete(&first).unwrap());
        writer.insert(&second).unwrap();
        assert_eq!(
            writer
                .find(&first)
                .unwrap()
                .unwrap()
                .get::<&str>("name")
                .unwrap(),
            "second"
        );
    }

    #[pg_test]
    fn rows_are_found_by_the_identity_index_else_the_primary_key() {
        run(
            "CREATE TABLE t (id int PRIMARY KEY, name text NOT NULL UNIQUE); INSERT INTO t VALUES (1, 'a'), (2, 'b')",
        );
        let found = || {
            let mut writer = open("t");
            writer
                .find(&user(&writer, 1, "b"))
                .unwrap()
                .unwrap()
                .get::<i32>("id")
                .unwrap()
        };
        assert_eq!(found(), 1);
        run("ALTER TABLE t REPLICA IDENTITY USING INDEX t_name_key");
        assert_eq!(found(), 2);
    }

    #[pg_test]
    fn with_no_key_every_column_must_match() {
        run(
            "CREATE TABLE t (id int, name text); INSERT INTO t VALUES (1, 'a'), (1, 'a'), (1, 'b')",
        );
        let mut writer = open("t");
        assert!(!writer.delete(&user(&writer, 1, "c")).unwrap());
        assert!(writer.delete(&user(&writer, 1, "a")).unwrap());
        assert_eq!(show("TABLE t"), "(1,a) (1,b)");
        let mut partial = writer.new_row();
        partial.set("id", 1).unwrap();
        assert!(
            matches!(writer.delete(&partial), Err(Error::MissingKey { column, .. }) if column == "name")
        );
    }

    #[pg_test]
    fn hints_for_a_keyless_table_survive_other_writers() {
        run("CREATE TABLE t AS SELECT i AS id, 'a' AS name FROM generate_series(1, 5000) AS i");
        let rename = |ids: std::ops::Range<i32>, from, to| {
            let mut writer = open("t");
            ids.filter(|&id| {
                writer
                    .update(&user(&writer, id, from), &user(&writer, id, to))
                    .unwrap()
            })
            .count()
        };
        assert_eq!(rename(1..101, "a", "b"), 100);
        run(
            "UPDATE t SET name = name WHERE id % 2 = 0; DELETE FROM t WHERE id <= 10; INSERT INTO t VALUES (1, 'b')",
        );
        assert_eq!(rename(1..201, "b", "c"), 91);
        run("TRUNCATE t");
        assert_eq!(rename(1..201, "a", "d"), 0);
    }

    #[pg_test]
    fn update_and_delete_say_when_no_row_matches() {
        let mut writer = users();
        let row = user(&writer, 1, "a");
        assert!(!writer.update(&row, &row).unwrap() && !writer.delete(&row).unwrap());
        assert_eq!(writer.delete_if(&row, |_| true).unwrap(), Outcome::Missing);
        writer.insert(&row).unwrap();
        assert_eq!(
            writer.delete_if(&row, |_| false).unwrap(),
            Outcome::Declined
        );
        assert_eq!(show("TABLE users"), "(1,a)");
    }

    #[pg_test]
    fn violations_raise_the_usual_errors_and_the_writer_goes_on() {
        run(
            "CREATE TABLE t (id int PRIMARY KEY CHECK (id > 0), name text NOT NULL); INSERT INTO t VALUES (1, 'a')",
        );
        let mut writer = open("t");
        assert_eq!(
            failure(|| writer.insert(&user(&writer, 1, "again"))),
            "23505"
        );
        assert_eq!(
            failure(|| writer.queue_insert(&user(&writer, 1, "again"))),
            "23505"
        );
        assert_eq!(
            failure(|| writer.update(&user(&writer, 1, ""), &user(&writer, 0, "a"))),
            "23514"
        );
        assert_eq!(
            failure(|| writer.insert(user(&writer, 2, "").set_null("name")?)),
            "23502"
        );
        subtransaction(|| writer.insert(&user(&writer, 2, "b"))).unwrap();
        writer.insert(&user(&writer, 3, "c")).unwrap();
        assert_eq!(show("TABLE t"), "(1,a) (2,b) (3,c)");
    }

    #[pg_test]
    fn triggers_follow_the_replication_role_and_fire_with_each_change() {
        drop(users());
        run(NOTE);
        run("CREATE TRIGGER o AFTER INSERT OR UPDATE OR DELETE ON users FOR EACH ROW EXECUTE FUNCTION note();
             CREATE TRIGGER r BEFORE INSERT OR UPDATE OR DELETE ON users FOR EACH ROW EXECUTE FUNCTION note();
             CREATE TRIGGER s AFTER INSERT ON users EXECUTE FUNCTION note(); ALTER TABLE users ENABLE REPLICA TRIGGER r");
        let mut writer = open("users");
        let row = user(&writer, 1, "a");
        writer.queue_insert(&row).unwrap();
        assert_eq!(show("TABLE notes"), "(1,oINSERT)");
        writer.update(&row, &row).unwrap();
        run("SET LOCAL session_replication_role = replica");
        writer.update(&row, &row).unwrap();
        writer.delete(&row).unwrap();
        assert_eq!(
            show("TABLE notes"),
            "(1,oINSERT) (2,oUPDATE) (3,rUPDATE) (4,rDELETE)"
        );
    }

    #[pg_test]
    fn a_column_trigger_fires_only_for_columns_that_are_set() {
        drop(users());
        run(NOTE);
        run(
            "CREATE TRIGGER n AFTER UPDATE OF name ON users FOR EACH ROW EXECUTE FUNCTION note(); INSERT INTO users VALUES (1)",
        );
        let mut writer = open("users");
        let (mut key, whole) = (writer.new_row(), user(&writer, 1, "a"));
        key.set("id", 1).unwrap();
        for row in [&key, &whole, &key] {
            writer.update(&key, row).unwrap();
        }
        assert_eq!(show("TABLE notes"), "(1,nUPDATE)");
    }

    #[pg_test]
    fn each_operation_checks_its_own_privilege() {
        let mut writer = users();
        let row = user(&writer, 1, "a");
        run("CREATE ROLE clerk");
        for granted in [
            "INSERT",
            "UPDATE",
            "DELETE",
            "SELECT",
            "SELECT, UPDATE",
            "SELECT, DELETE",
        ] {
            run(&format!(
                "RESET ROLE; REVOKE ALL ON users FROM clerk; GRANT {granted} ON users TO clerk; SET ROLE clerk"
            ));
            let tried = [
                writer.insert(&row),
                writer.update(&row, &row).map(drop),
                writer.delete(&row).map(drop),
                writer.find(&row).map(drop),
            ];
            for (needed, outcome) in ["INSERT", "SELECT, UPDATE", "SELECT, DELETE", "SELECT"]
                .into_iter()
                .zip(tried)
            {
                assert_eq!(
                    outcome.err().map(|error| error.sqlstate().to_string()),
                    (!granted.contains(needed)).then(|| "42501".into())
                );
            }
        }
    }

    #[pg_test]
    fn grants_on_columns_count() {
        run("CREATE TABLE t (gone int, id int PRIMARY KEY, name text, secret text); ALTER TABLE t DROP gone;
             CREATE ROLE clerk; GRANT INSERT (id, name), SELECT (id), UPDATE (name) ON t TO clerk; SET ROLE clerk");
        let mut writer = open("t");
        let (key, mut name) = (user(&writer, 1, "a"), writer.new_row());
        name.set("name", "b").unwrap();
        writer.insert(&key).unwrap();
        assert!(writer.update(&key, &name).unwrap() && !writer.is_empty().unwrap());
        let copied = writer.copy_from(&[0], |buffer| {
            buffer.extend(b"2\n");
            Ok(false)
        });
        assert_eq!(copied.unwrap(), 1);
        let refused = [
            writer.insert(user(&writer, 3, "c").set_null("secret").unwrap()),
            writer.update(&key, &key).map(drop),
            writer.delete(&key).map(drop),
            writer.find(&key).map(drop),
            writer.copy_from(&[0, 2], |_| Ok(false)).map(drop),
            writer.copy_from(&[], |_| Ok(false)).map(drop),
            writer
                .set_unique_key_columns(&[1])
                .and_then(|()| writer.update(&name, &name).map(drop)),
        ];
        for (place, outcome) in refused.into_iter().enumerate() {
            assert!(
                matches!(outcome, Err(Error::PermissionDenied { .. })),
                "{place}"
            );
        }
        run("RESET ROLE");
        assert_eq!(show("TABLE t"), "(1,b,) (2,,)");
    }

    #[pg_test]
    fn a_table_whose_policies_apply_is_refused() {
        drop(users());
        run(
            "CREATE ROLE clerk; GRANT ALL ON users TO clerk; ALTER TABLE users ENABLE ROW LEVEL SECURITY",
        );
        drop(open("users"));
        run("SET ROLE clerk");
        assert_eq!(
            failure(|| RelationWriter::open_by_name("public", "users")),
            "0A000"
        );
    }

    #[pg_test]
    fn a_writer_expires_with_its_savepoint() {
        let mut escaped = None;
        let rolled_back = failure(|| {
            let mut writer = users();
            writer.insert(&user(&writer, 1, "a"))?;
            escaped = Some(writer);
            Err::<(), _>(Error::NoSessionOrigin)
        });
        let mut writer = escaped.unwrap();
        assert_eq!(rolled_back, "55000");
        assert!(matches!(
            writer.insert(&user(&writer, 2, "b")),
            Err(Error::WriterExpired { .. })
        ));
    }

    #[pg_test]
    fn a_writer_outlives_a_savepoint_that_is_released() {
        let mut writer = subtransaction(|| {
            let mut writer = users();
            writer.queue_insert(&user(&writer, 1, "a")).map(|()| writer)
        })
        .unwrap();
        writer.insert(&user(&writer, 2, "b")).unwrap();
        assert_eq!(show("TABLE users"), "(1,a) (2,b)");
    }

    #[pg_test]
    fn rows_that_were_queued_outside_a_savepoint_are_not_lost_in_it() {
        let mut writer = users();
        writer.queue_insert(&user(&writer, 1, "a")).unwrap();
        assert!(matches!(
            subtransaction(|| writer.flush()),
            Err(Error::RowsQueued { .. })
        ));
        drop(writer);
        assert_eq!(show("TABLE users"), "(1,a)");
    }

    #[pg_test]
    fn a_writer_that_is_dropped_in_a_later_savepoint_writes_its_rows() {
        drop(users());
        for (id, ending) in [(1, Ok(())), (2, Err(Error::NoSessionOrigin))] {
            let mut writer = open("users");
            writer.queue_insert(&user(&writer, id, "a")).unwrap();
            let _ = subtransaction(|| {
                drop(writer);
                ending
            });
            assert_eq!(show("SELECT count(*) FROM users"), format!("({id})"));
        }
        run("TRUNCATE users");
    }

    #[pg_test]
    fn an_error_that_is_caught_without_a_rollback_disables_the_writer() {
        let mut writer = users();
        let row = user(&writer, 1, "a");
        writer.insert(&row).unwrap();
        let released = failure(|| {
            assert!(
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| writer.insert(&row)))
                    .is_err()
            );
            assert!(matches!(
                writer.delete(&row),
                Err(Error::WriterFailed { .. })
            ));
            Ok(())
        });
        assert_eq!(
            (released.as_str(), show("TABLE users").as_str()),
            ("25000", "(1,a)")
        );
    }

    #[pg_test]
    fn a_trigger_can_open_a_writer_but_not_on_the_table_being_written() {
        run("CREATE TABLE other (id int, name text); CREATE TABLE t (LIKE other); CREATE TABLE own (LIKE other);
             CREATE FUNCTION pass_on() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 PERFORM tests.insert_user(TG_ARGV[0], NEW.id, NEW.name); RETURN NULL; END $$;
             CREATE TRIGGER t AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION pass_on('other');
             CREATE TRIGGER t AFTER INSERT ON own FOR EACH ROW EXECUTE FUNCTION pass_on('own')");
        let [mut writer, mut own] = ["t", "own"].map(open);
        writer.insert(&user(&writer, 1, "a")).unwrap();
        assert_eq!(show("TABLE other"), "(1,a)");
        assert_eq!(failure(|| own.insert(&user(&own, 1, "a"))), "55006");
    }

    #[pg_test]
    fn a_partitioned_table_routes_and_moves_rows() {
        run(
            "CREATE TABLE t (id int PRIMARY KEY, name text) PARTITION BY RANGE (id);
             CREATE TABLE low (gone int, name text, id int NOT NULL); ALTER TABLE low DROP gone;
             ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (10);
             CREATE TABLE high PARTITION OF t FOR VALUES FROM (10) TO (20)",
        );
        let mut writer = open("t");
        writer.insert(&user(&writer, 1, "moves")).unwrap();
        writer.queue_insert(&user(&writer, 2, "stays")).unwrap();
        let mut moved = writer.new_row();
        assert!(
            writer
                .update(&user(&writer, 1, ""), moved.set("id", 11).unwrap())
                .unwrap()
        );
        assert_eq!(
            show("SELECT tableoid::regclass, * FROM t"),
            "(high,11,moves) (low,2,stays)"
        );
        assert_eq!(
            failure(|| writer.insert(&user(&writer, 20, "nowhere"))),
            "23514"
        );
        let mut low = open("low");
        assert_eq!(
            failure(|| low.insert(&user(&low, 15, "elsewhere"))),
            "23514"
        );
    }

    #[pg_test]
    fn what_cannot_be_written_is_refused() {
        run(
            "CREATE VIEW v AS SELECT 1 AS id; CREATE SEQUENCE s; CREATE FOREIGN DATA WRAPPER w;
             CREATE SERVER far FOREIGN DATA WRAPPER w; CREATE FOREIGN TABLE f (id int) SERVER far",
        );
        for (schema, name) in [
            ("public", "v"),
            ("public", "s"),
            ("public", "f"),
            ("pg_catalog", "pg_class"),
        ] {
            assert!(
                matches!(
                    RelationWriter::open_by_name(schema, name),
                    Err(Error::UnsupportedRelation { .. })
                ),
                "{name}"
            );
        }
        assert_eq!(
            failure(|| RelationWriter::open_by_name("public", &"x".repeat(100))),
            "42P01"
        );
        assert_eq!(
            failure(|| RelationWriter::open(pg_sys::InvalidOid)),
            "42P01"
        );
        let mut writer = users();
        run("SET TRANSACTION READ ONLY");
        assert_eq!(
            failure(|| RelationWriter::open_by_name("public", "users")),
            "25006"
        );
        assert_eq!(failure(|| writer.insert(&user(&writer, 1, "a"))), "25006");
    }

    #[pg_test]
    fn conflicts_are_found_on_every_unique_index() {
        run("CREATE TABLE t (name text, id int); CREATE UNIQUE INDEX ON t (lower(name)); ALTER TABLE t ADD PRIMARY KEY (id);
             INSERT INTO t VALUES ('a', 1), ('b', 2)");
        let mut writer = open("t");
        let row = user(&writer, 2, "A");
        let ids = |rows: &[crate::FoundRow]| {
            rows.iter()
                .map(|row| row.get::<i32>("id").unwrap())
                .collect::<Vec<_>>()
        };
        let rivals = writer.find_conflicts(&row, None).unwrap();
        assert_eq!(ids(&rivals), [2, 1]);
        assert_eq!(
            ids(&writer.find_conflicts(&row, Some(&rivals[0])).unwrap()),
            [1]
        );
        assert!(
            writer.delete_found(&rivals[1]).unwrap()
                && writer.update_found(&rivals[0], &row).unwrap()
        );
        assert!(!writer.delete_found(&rivals[0]).unwrap());
        assert_eq!(show("TABLE t"), "(A,2)");
    }

    #[pg_test]
    fn finish_writes_what_waits_or_says_why_it_cannot() {
        let mut writer = users();
        writer.queue_insert(&user(&writer, 1, "a")).unwrap();
        writer.finish().unwrap();
        assert_eq!(show("TABLE users"), "(1,a)");

        let mut writer = open("users");
        writer.queue_insert(&user(&writer, 2, "b")).unwrap();
        assert!(matches!(
            subtransaction(|| writer.finish()),
            Err(Error::RowsQueued { .. })
        ));

        let mut escaped = None;
        failure(|| {
            escaped = Some(open("users"));
            RelationWriter::open_by_name("public", "none")
        });
        assert!(matches!(
            escaped.unwrap().finish(),
            Err(Error::WriterExpired { .. })
        ));
    }

    #[pg_test]
    fn only_functions_known_to_read_no_table_leave_a_table_plain() {
        run("CREATE TYPE mood AS ENUM ('ok'); CREATE SEQUENCE numbers;
             CREATE FUNCTION in_c() RETURNS float8 IMMUTABLE LANGUAGE internal AS 'dpi'");
        for (default, plain) in [
            (
                "nextval('numbers') || lower('A') || now() || clock_timestamp() || gen_random_uuid()",
                true,
            ),
            ("ts_rewrite('a'::tsquery, 'SELECT 1')", false),
            ("table_to_xml('pg_am', true, true, '')", false),
            ("pg_relation_size('pg_am')", false),
            ("to_json('ok'::mood)", false),
            ("in_c()", false),
        ] {
            run(&format!("CREATE TABLE t (v text DEFAULT {default})"));
            assert_eq!(open("t").traits().is_plain(), plain, "{default}");
            run("DROP TABLE t");
        }
    }

    #[pg_test]
    fn a_foreign_partition_is_refused_only_when_a_row_goes_there() {
        run(
            "CREATE TABLE t (id int, name text) PARTITION BY LIST (name);
             CREATE TABLE live PARTITION OF t FOR VALUES IN ('live');
             CREATE FOREIGN DATA WRAPPER nowhere; CREATE SERVER far FOREIGN DATA WRAPPER nowhere;
             CREATE FOREIGN TABLE old PARTITION OF t FOR VALUES IN ('old') SERVER far",
        );
        let mut writer = open("t");
        writer.set_unique_key_columns(&[0]).unwrap();
        assert!(writer.is_empty().unwrap() && writer.defer_indexes().unwrap());
        (1..=2).for_each(|id| writer.queue_insert(&user(&writer, id, "live")).unwrap());
        assert!(writer.delete(&user(&writer, 1, "")).unwrap());
        assert_eq!(writer.delete_all().unwrap(), 1);
        assert_eq!(failure(|| writer.insert(&user(&writer, 3, "old"))), "55000");
    }

    #[pg_test]
    fn moving_a_row_never_deletes_those_that_refer_to_it() {
        run("CREATE TABLE t (id int PRIMARY KEY, name text) PARTITION BY LIST (id);
             CREATE TABLE one PARTITION OF t FOR VALUES IN (1); CREATE TABLE rest PARTITION OF t DEFAULT;
             CREATE TABLE child (id int REFERENCES t ON DELETE CASCADE ON UPDATE CASCADE);
             INSERT INTO t VALUES (1); INSERT INTO child VALUES (1)");
        let mut writer = open("t");
        let [old, new] = [1, 2].map(|id| user(&writer, id, "a"));
        assert_eq!(failure(|| writer.update(&old, &new)), "0A000");
        run("SET LOCAL session_replication_role = replica");
        assert!(writer.update(&old, &new).unwrap());
        assert_eq!([show("TABLE t"), show("TABLE child")], ["(2,a)", "(1)"]);
    }

    #[pg_test]
    fn errors_that_are_caught_leave_no_memory_behind() {
        let mut writer = users();
        let row = user(&writer, 1, "a");
        writer.insert(&row).unwrap();
        let mut used_after = |errors| {
            (0..errors).for_each(|_| assert_eq!(failure(|| writer.insert(&row)), "23505"));
            let sql =
                "SELECT used_bytes FROM pg_backend_memory_contexts WHERE name = 'TopMemoryContext'";
            Spi::get_one::<i64>(sql).unwrap().unwrap()
        };
        used_after(1);
        let before = used_after(1);
        assert!(used_after(500) - before < 5000);
    }

    #[pg_test]
    fn a_closure_runs_in_its_callers_memory() {
        let context = || pgrx::PgMemoryContexts::CurrentMemoryContext.value();
        let (mut writer, callers) = (users(), context());
        let rows = writer.copy_from(&[0, 1], |buffer| {
            assert_eq!(context(), callers);
            buffer.extend(b"1\tlast piece\n");
            Ok(false)
        });
        assert_eq!(rows.unwrap(), 1);
        let outcome = writer.delete_if(&user(&writer, 1, ""), |_| context() == callers);
        assert_eq!(outcome.unwrap(), Outcome::Written);
    }

    #[pg_test]
    fn to_json_shows_what_it_cannot_convert_as_text() {
        run("CREATE TABLE t (id int, fine json, zero json)");
        let mut writer = open("t");
        let mut row = writer.new_row();
        for (column, text) in [("id", "one"), ("fine", "[1]"), ("zero", r#"["\u0000"]"#)] {
            row.set_text(column, text).unwrap();
        }
        assert_eq!(
            writer.to_json(&row).unwrap(),
            r#"{"id": "one", "fine": [1], "zero": "[\"\\u0000\"]"}"#
        );
    }

    #[pg_test]
    fn a_found_value_does_not_depend_on_the_sessions_settings() {
        run(
            "CREATE TABLE t (id int PRIMARY KEY, name text, during tstzrange);
             INSERT INTO t VALUES (1, 'a', '[2020-01-01 00:00+00,)');
             SET LOCAL DateStyle = SQL; SET LOCAL TimeZone = 'Asia/Shanghai'",
        );
        let mut writer = open("t");
        let mut copy = writer
            .find(&user(&writer, 1, ""))
            .unwrap()
            .unwrap()
            .to_row();
        run("SET LOCAL TimeZone = 'UTC'");
        writer.insert(copy.set_str("id", "2").unwrap()).unwrap();
        assert_eq!(
            show("SELECT count(*), count(DISTINCT during) FROM t"),
            "(2,1)"
        );
    }

    #[pg_test]
    fn a_found_value_is_written_back_under_any_settings() {
        run("CREATE SCHEMA other; CREATE TABLE other.t ();
             CREATE TABLE t (id int PRIMARY KEY, name text, words text[], tab regclass, span interval, sizes float8[]);
             INSERT INTO t VALUES (1, 'a', '{NULL}', 't', '-1 day -2 hours', ARRAY[0.1::float8 + 0.2]);
             SET LOCAL IntervalStyle = sql_standard; SET LOCAL extra_float_digits = -5");
        let mut writer = open("t");
        let mut copy = writer
            .find(&user(&writer, 1, ""))
            .unwrap()
            .unwrap()
            .to_row();
        run(
            "SET LOCAL array_nulls = off; SET LOCAL search_path = other; SET LOCAL IntervalStyle = postgres",
        );
        writer.insert(copy.set_str("id", "2").unwrap()).unwrap();
        assert_eq!(
            show(
                "SELECT count(*), current_setting('array_nulls') FROM public.t GROUP BY words, tab, span, sizes"
            ),
            "(2,off)"
        );
    }

    #[pg_test]
    fn json_keeps_every_number_that_a_float_holds() {
        run("CREATE TABLE t (id int PRIMARY KEY, name text, numbers jsonb);
             INSERT INTO t SELECT 1, 'a', jsonb_agg(1000::float8 / n) FROM generate_series(1, 1000) AS n");
        let mut writer = open("t");
        let found = writer.find(&user(&writer, 1, "")).unwrap().unwrap();
        let numbers = found.get::<pgrx::JsonB>("numbers").unwrap();
        let expected = Vec::from_iter((1..=1000).map(|n| 1000.0 / f64::from(n)));
        assert_eq!(
            serde_json::from_value::<Vec<f64>>(numbers.0).unwrap(),
            expected
        );
    }

    #[pg_test]
    fn nothing_reads_through_an_index_that_was_put_off() {
        for layout in [
            "",
            "PARTITION BY LIST (id); CREATE TABLE rest PARTITION OF t DEFAULT",
        ] {
            run(&format!(
                "CREATE TABLE t (id int PRIMARY KEY, name text) {layout}"
            ));
            run("SET LOCAL enable_seqscan = off;
                 PREPARE change AS UPDATE t SET name = name || '!' WHERE id = 1; EXECUTE change");
            let uses_index = || {
                let plan = Spi::explain("EXECUTE change").unwrap();
                plan.0.to_string().contains("Index Name")
            };
            let (mut writer, mut other) = (open("t"), open("t"));
            let row = user(&writer, 1, "a");
            failure(|| {
                assert!(writer.defer_indexes()? && !uses_index());
                Err::<(), _>(Error::NoSessionOrigin)
            });
            assert!(uses_index() && writer.defer_indexes().unwrap());
            writer.insert(&row).unwrap();
            run("EXECUTE change");
            assert_eq!(show("SELECT name FROM t WHERE id = 1"), "(a!)");
            assert_eq!(failure(|| other.delete(&row)), "55006");
            assert_eq!(failure(|| other.find_conflicts(&row, None)), "55006");
            other.finish().unwrap();
            writer.finish().unwrap();
            assert!(uses_index() && open("t").delete(&row).unwrap());
            run("DEALLOCATE change; DROP TABLE t");
        }
    }

    #[pg_test]
    fn deferred_indexes_are_built_before_they_are_needed() {
        let mut writer = users();
        assert!(writer.defer_indexes().unwrap());
        (1..=3000).for_each(|id| writer.queue_insert(&user(&writer, id, "a")).unwrap());
        assert!(writer.delete(&user(&writer, 3000, "")).unwrap());
        assert!(!writer.defer_indexes().unwrap());
        assert_eq!(writer.delete_all().unwrap(), 2999);
        drop(writer);
        let duplicates = || {
            let mut writer = open("users");
            assert!(writer.defer_indexes()?);
            [1, 1]
                .into_iter()
                .try_for_each(|id| writer.queue_insert(&user(&writer, id, "a")))
        };
        assert_eq!(failure(duplicates), "23505");
    }
}
