#[pgrx::pg_schema]
mod tests {
    use pgrx::prelude::*;

    use crate::pg_tests::{failure, open, run, show, user, users};

    #[pg_test]
    fn a_unique_key_that_fits_two_rows_changes_neither() {
        for definition in [
            "(id int, name text)",
            "(id int, name text, PRIMARY KEY (name, id))",
            "(id int, name text, PRIMARY KEY (id, name))",
            "(id int, name text, PRIMARY KEY (id, name) DEFERRABLE)",
            "(id int, name text); CREATE INDEX ON t USING hash (id)",
            "(id int, name text) PARTITION BY LIST (name);
             CREATE TABLE a PARTITION OF t (PRIMARY KEY (id)) FOR VALUES IN ('a', 'new');
             CREATE TABLE b PARTITION OF t (PRIMARY KEY (id)) FOR VALUES IN ('b')",
        ] {
            run(&format!("CREATE TABLE t {definition}"));
            run("INSERT INTO t VALUES (1, 'a'), (1, 'b'), (2, 'a'), (3, 'b')");
            let mut writer = open("t");
            writer.set_unique_key_columns(&[0]).unwrap();
            let [twice, once, last, never] = [1, 2, 3, 4].map(|id| user(&writer, id, "new"));
            assert_eq!(failure(|| writer.update(&twice, &twice)), "21000");
            assert_eq!(failure(|| writer.delete(&twice)), "21000");
            assert_eq!(failure(|| writer.find(&twice)), "21000");
            assert!(writer.update(&once, &once).unwrap() && writer.delete(&last).unwrap());
            assert!(!writer.delete(&never).unwrap());
            assert_eq!(show("TABLE t"), "(1,a) (1,b) (2,new)", "{definition}");

            writer.set_key_columns(&[0]).unwrap();
            assert!(writer.delete(&twice).unwrap());
            assert_eq!(show("SELECT count(*) FROM t WHERE id = 1"), "(1)");
            writer.finish().unwrap();
            run("DROP TABLE t");
        }
    }

    #[pg_test]
    fn a_narrower_local_key_does_not_stand_for_a_unique_one() {
        let mut writer = users();
        run("INSERT INTO users VALUES (1, 'a'), (2, 'a')");
        writer.set_unique_key_columns(&[0, 1]).unwrap();
        assert!(!writer.delete(&user(&writer, 1, "b")).unwrap());
        assert!(writer.delete(&user(&writer, 1, "a")).unwrap());
        writer.set_key_columns(&[0, 1]).unwrap();
        assert!(writer.delete(&user(&writer, 2, "b")).unwrap());
    }

    #[pg_test]
    fn an_empty_key_allows_only_inserts() {
        let mut writer = users();
        let row = user(&writer, 1, "a");
        writer.set_key_columns(&[]).unwrap();
        writer.insert(&row).unwrap();
        assert_eq!(failure(|| writer.update(&row, &row)), "55000");
        assert_eq!(failure(|| writer.delete(&row)), "55000");
        assert_eq!(failure(|| writer.find(&row)), "55000");
    }

    #[pg_test]
    fn a_hash_index_finds_values_and_a_scan_finds_nulls() {
        run(
            "CREATE TABLE t (id int, name text); CREATE INDEX by_name ON t USING hash (name);
             INSERT INTO t VALUES (1, 'a'), (2, 'a'), (3, NULL)",
        );
        let mut writer = open("t");
        assert!(writer.delete(&user(&writer, 2, "a")).unwrap());
        assert_eq!(
            show("SELECT pg_stat_get_xact_numscans('by_name'::regclass)"),
            "(1)"
        );
        let mut unnamed = user(&writer, 3, "");
        unnamed.set_null("name").unwrap();
        assert!(writer.delete(&unnamed).unwrap());
        assert_eq!(show("TABLE t"), "(1,a)");
    }

    #[pg_test]
    fn a_found_row_is_gone_once_its_table_is_rewritten() {
        drop(users());
        run("INSERT INTO users VALUES (2, 'b'), (1, 'a')");
        let mut writer = open("users");
        let found = writer.find(&user(&writer, 2, "")).unwrap().unwrap();
        writer.finish().unwrap();
        run("SET LOCAL enable_sort = off; CLUSTER users USING users_pkey");
        assert!(!open("users").delete_found(&found).unwrap());
        assert_eq!(show("TABLE users"), "(1,a) (2,b)");
    }

    #[pg_test]
    fn a_found_row_is_gone_once_its_table_is_truncated_in_place() {
        let mut writer = users();
        let mut earlier = Vec::new();
        for id in [1, 2, 2] {
            let row = user(&writer, id, "a");
            writer.insert(&row).unwrap();
            let found = writer.find(&row).unwrap().unwrap();
            for gone in &earlier {
                assert!(!found.is_same_row(gone));
                assert!(!writer.update_found(gone, &row).unwrap());
                assert!(!writer.delete_found(gone).unwrap());
            }
            failure(|| {
                assert!(writer.delete_found(&found)?);
                Err::<(), _>(crate::Error::NoSessionOrigin)
            });
            assert!(found.is_same_row(&writer.find(&row).unwrap().unwrap()));
            earlier.push(found);
            writer.finish().unwrap();
            run("TRUNCATE users");
            writer = open("users");
        }
    }

    #[pg_test]
    fn a_deferrable_primary_key_finds_rows() {
        for layout in [
            "",
            "PARTITION BY LIST (id); CREATE TABLE rest PARTITION OF t DEFAULT",
        ] {
            run(&format!(
                "CREATE TABLE t (id int PRIMARY KEY DEFERRABLE, name text) {layout}"
            ));
            run("SET LOCAL session_replication_role = replica");
            let mut writer = open("t");
            let [a, b, c, d] = ["a", "b", "c", "d"].map(|name| user(&writer, 1, name));
            let mut key = writer.new_row();
            key.set("id", 1).unwrap();
            writer.insert(&a).unwrap();
            writer.upsert(&b).unwrap();
            assert_eq!(show("TABLE t"), "(1,b)");

            writer.insert(&c).unwrap();
            assert_eq!(failure(|| writer.delete(&key)), "21000");
            assert_eq!(failure(|| writer.delete(&a)), "21000");
            assert!(writer.update(&c, &d).unwrap());
            assert_eq!(show("TABLE t"), "(1,b) (1,d)");
            assert!(writer.delete(&b).unwrap());
            assert_eq!(
                writer.find(&key).unwrap().unwrap().get("name").ok(),
                Some("d")
            );
            assert!(writer.delete(&key).unwrap() && !writer.delete(&key).unwrap());
            writer.finish().unwrap();
            run("DROP TABLE t");
        }
    }

    #[pg_test]
    fn a_key_outside_every_partition_finds_no_row() {
        run(
            "CREATE TABLE t (id int PRIMARY KEY, name text) PARTITION BY RANGE (id);
             CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10) PARTITION BY LIST (id);
             CREATE TABLE one PARTITION OF low FOR VALUES IN (1); INSERT INTO t VALUES (1, 'a')",
        );
        for table in ["t", "low", "one"] {
            let mut writer = open(table);
            for row in [2, 10, 2, 10].map(|id| user(&writer, id, "b")) {
                assert!(!writer.update(&row, &row).unwrap() && !writer.delete(&row).unwrap());
                assert!(writer.find(&row).unwrap().is_none());
                assert_eq!(failure(|| writer.upsert(&row)), "23514");
            }
            let row = user(&writer, 1, table);
            assert!(writer.update(&row, &row).unwrap());
        }
        assert_eq!(show("TABLE t"), "(1,one)");
    }

    #[pg_test]
    fn an_error_in_a_partition_key_is_no_missing_row() {
        run("CREATE FUNCTION refuse(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN RAISE check_violation; END $$;
             CREATE TABLE t (id int, name text) PARTITION BY LIST (refuse(id));
             CREATE TABLE one PARTITION OF t FOR VALUES IN (1)");
        let mut writer = open("t");
        assert_eq!(failure(|| writer.delete(&user(&writer, 1, "a"))), "23514");
    }

    #[pg_test]
    fn upsert_inserts_and_then_updates() {
        let mut writer = users();
        for name in ["a", "b"] {
            writer.upsert(&user(&writer, 1, name)).unwrap();
            assert_eq!(show("TABLE users"), format!("(1,{name})"));
        }
    }
}
