#[pgrx::pg_schema]
mod tests {
    use pgrx::datum::Uuid;
    use pgrx::prelude::*;

    use crate::pg_tests::{failure, open, run, show, user, users};
    use crate::{AsRow, Cell, Error, Lsn, Row};

    #[pg_test]
    fn a_row_takes_typed_values_by_name_or_position() {
        run("CREATE TABLE t (gone int, id int8 PRIMARY KEY, b bool, f float8, s varchar(3), y bytea, n numeric(4, 1), u uuid,
                 d date, at timestamptz, j jsonb, l pg_lsn, absent int2); ALTER TABLE t DROP gone; SET TimeZone = UTC");
        let mut writer = open("t");
        let (mut row, time) = (
            writer.new_row(),
            TimestampWithTimeZone::try_from(1_000_000).unwrap(),
        );
        assert!((0..12).all(|position| row.as_row().get(position).unwrap() == Cell::Unsent));
        (|| {
            row.set(0, 7i64)?
                .set("b", true)?
                .set("f", 0.5)?
                .set("s", "é")?
                .set("y", &[0u8, 1][..])?;
            row.set("n", AnyNumeric::try_from("1.26").unwrap())?
                .set("u", Uuid::from_bytes([1; 16]))?;
            row.set("d", Date::new(2024, 2, 29).unwrap())?
                .set("at", time)?
                .set("j", serde_json::json!([1]))?;
            row.set("l", Lsn::from(16))?.set("absent", None::<i16>)?;
            writer.insert(&row)
        })()
        .unwrap();
        let shown = r#"(7,t,0.5,é,"\\x0001",1.3,01010101-0101-0101-0101-010101010101,2024-02-29,"2000-01-01 00:00:01+00",[1],0/10,)"#;
        assert_eq!(show("TABLE t"), shown);
        let found = writer.find(&row).unwrap().unwrap();
        assert_eq!(
            (
                found.get("at").ok(),
                found.get("y").ok(),
                found.get("l").ok()
            ),
            (Some(time), Some(vec![0u8, 1]), Some(Lsn::from(16)))
        );
        assert_eq!(found.get::<Option<i16>>("absent").unwrap(), None);
        assert!(matches!(
            found.get::<i16>("absent"),
            Err(Error::UnexpectedNull { .. })
        ));
        assert!(matches!(
            found.get::<i32>("id"),
            Err(Error::WrongType { .. })
        ));
    }

    #[pg_test]
    fn a_wrong_type_column_or_table_is_an_error() {
        let mut writer = users();
        let mut row = writer.new_row();
        assert!(matches!(
            row.set("id", "seven"),
            Err(Error::WrongType { .. })
        ));
        assert!(matches!(
            row.set("ID", 7),
            Err(Error::UndefinedColumn { .. })
        ));
        assert!(matches!(row.set(2, 7), Err(Error::UndefinedColumn { .. })));
        run("CREATE TABLE twin (LIKE users)");
        assert!(matches!(
            writer.insert(&user(&open("twin"), 1, "a")),
            Err(Error::WrongDescriptor { .. })
        ));
    }

    #[pg_test]
    fn a_replicated_row_holds_each_kind_of_cell() {
        let mut row = users().new_replicated_row();
        for cell in [
            Cell::Text(b"long value"),
            Cell::Binary(b"\0\x01"),
            Cell::Null,
            Cell::Text(b""),
            Cell::Unsent,
        ] {
            assert_eq!(row.set("name", cell).unwrap().get(1).unwrap(), cell);
        }
    }

    #[pg_test]
    fn every_type_converts_by_its_own_functions() {
        run("CREATE TYPE mood AS ENUM ('low'); CREATE DOMAIN small AS int NOT NULL CHECK (VALUE < 10);
             CREATE TABLE t (m mood, p point, s small, n int2, c char(2))");
        let mut writer = open("t");
        let mut row = writer.new_replicated_row();
        for (position, cell) in [
            Cell::Binary(b"low"),
            Cell::Text(b"(1,2)"),
            Cell::Binary(&[0, 0, 0, 9]),
            Cell::Binary(&[1, 0]),
        ]
        .into_iter()
        .enumerate()
        {
            row.set(position, cell).unwrap();
        }
        writer.insert(&row).unwrap();
        assert_eq!(show("TABLE t"), r#"(low,"(1,2)",9,256,)"#);
        for (column, cell, sqlstate) in [
            ("n", Cell::Binary(&[1, 0, 0]), "22P03"),
            ("s", Cell::Text(b"10"), "23514"),
            ("s", Cell::Null, "23502"),
            ("s", Cell::Unsent, "23502"),
            ("c", Cell::Text(b"abc"), "22001"),
        ] {
            assert_eq!(
                failure(|| writer.insert(row.clone().set(column, cell)?)),
                sqlstate
            );
        }
    }

    #[pg_test]
    fn unsent_columns_get_defaults_or_keep_their_values() {
        run(
            "CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, a text DEFAULT 'a', b text DEFAULT 'b')",
        );
        let mut writer = open("t");
        let mut row = writer.new_row();
        writer.insert(row.set_null("b").unwrap()).unwrap();
        assert_eq!(show("TABLE t"), "(1,a,)");
        run("UPDATE t SET a = repeat('kept', 100000)");
        row.set("id", 1).unwrap().set("b", "new").unwrap();
        writer.update(&row, &row).unwrap();
        assert_eq!(show("SELECT length(a), b FROM t"), "(400000,new)");
    }

    #[pg_test]
    fn text_bytes_are_checked_against_the_encoding() {
        let mut writer = users();
        let row = user(&writer, 1, "").as_row().clone();
        for cell in [
            Cell::Text(b"\xE9"),
            Cell::Binary(b"\xE9"),
            Cell::Text(b"a\0b"),
        ] {
            assert_eq!(
                failure(|| writer.insert(row.clone().set("name", cell)?)),
                "22021"
            );
        }
    }

    #[pg_test]
    fn clear_resets_a_row_and_keeps_its_memory() {
        let mut row = user(&users(), 1, &"x".repeat(5000));
        let capacity = row.as_row().cells.capacity();
        row.clear();
        assert_eq!(
            (
                row.as_row().get("id").unwrap(),
                row.as_row().cells.capacity()
            ),
            (Cell::Unsent, capacity)
        );
        (1..2000)
            .try_for_each(|length| row.set("name", "x".repeat(length * 10)).map(drop))
            .unwrap();
        assert!(row.as_row().cells.capacity() < 1 << 20);
    }

    #[pg_test]
    fn writers_share_a_descriptor_until_the_table_changes() {
        let kept = users().descriptor().clone();
        run("ANALYZE users; CREATE INDEX ON users (name); GRANT SELECT ON users TO PUBLIC");
        assert_eq!(*open("users").descriptor(), kept);
        run("ALTER TABLE users ADD more int");
        let mut writer = open("users");
        assert_ne!(*writer.descriptor(), kept);
        assert!(matches!(
            writer.insert(&Row::new(&kept)),
            Err(Error::WrongDescriptor { .. })
        ));
    }

    #[pg_test]
    fn lsn_is_ordered_and_reads_and_prints_like_pg_lsn() {
        for text in [
            "0/0",
            "16/B374D848",
            "ffffffff/FFFFFFFF",
            "00000001/01",
            "1",
            "/1",
            "1/",
            "+1/1",
            "1/1 ",
            "123456789/0",
            "1/2/3",
            "g/1",
        ] {
            let theirs = crate::subtransaction(|| {
                Ok(
                    Spi::get_one_with_args::<String>("SELECT $1::pg_lsn::text", &[text.into()])
                        .unwrap(),
                )
            });
            assert_eq!(
                text.parse::<Lsn>().ok().map(|lsn| lsn.to_string()),
                theirs.ok().flatten(),
                "{text}"
            );
        }
        let high: Lsn = "FFFFFFFF/0".parse().unwrap();
        assert!(high > "9/FFFFFFFF".parse().unwrap());
        assert_eq!(
            Spi::get_one_with_args("SELECT $1 + 1", &[high.into()]).unwrap(),
            "FFFFFFFF/1".parse::<Lsn>().ok()
        );
        assert_eq!(serde_json::to_string(&high).unwrap(), r#""FFFFFFFF/0""#);
        assert_eq!(
            serde_json::from_str::<Lsn>(r#""FFFFFFFF/0""#).unwrap(),
            high
        );
    }
}
