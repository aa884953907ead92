//! Each test changes the picture of one table, and reads the plan.

use pgrx::pg_sys::{INT4OID, INT8OID, TEXTOID, VARCHAROID};

use super::ours::{ColumnType, LocalCheck, LocalColumn, LocalIndex, LocalTable};
use super::table::{Situation, TablePlan, plan, rebase};
use super::types::LocalType;
use super::{IfRefused, diff, name_aside, pairing, types, untangle};
use crate::catalog::layout::KnownLayout;
use crate::catalog::tables::Table;
use crate::error::Result;
use crate::provider::definitions::{Field, Named, TypeDefinition};
use crate::provider::publications::{PublishedColumn, PublishedTable};
use crate::provider::shape::{Index, KeyColumn, Link, Member, Membership, Shape};

const INT: u32 = INT4OID.to_u32();
const BIGINT: u32 = INT8OID.to_u32();
const TEXT: u32 = TEXTOID.to_u32();
const VARCHAR: u32 = VARCHAROID.to_u32();

fn column(number: i16, name: &str, type_oid: u32) -> PublishedColumn {
    PublishedColumn {
        number,
        name: name.to_owned(),
        type_oid,
        typmod: -1,
        not_null: number == 1,
        ..Default::default()
    }
}

fn unique(oid: u32, name: &str, key: &[(i16, &str)]) -> Index {
    let column = |&(number, name): &(i16, &str)| KeyColumn {
        number,
        name: name.to_owned(),
        ..Default::default()
    };
    let is_primary = name.ends_with("pkey");
    Index {
        oid,
        name: name.to_owned(),
        key: key.iter().map(column).collect(),
        is_plain: true,
        is_unique: true,
        is_primary,
        is_constraint: is_primary,
        ..Default::default()
    }
}

fn partition(oid: u32, is_from_birth: bool) -> Member {
    let link = Link {
        parent: 1,
        is_from_birth,
        ..Default::default()
    };
    Member {
        oid,
        name: format!("p{oid}"),
        link: Some(link),
        ..Default::default()
    }
}

fn named(oid: u32, name: &str) -> Named {
    Named {
        oid,
        name: name.to_owned(),
    }
}

/// `t (id int PRIMARY KEY, a int UNIQUE, b varchar)`, with a check and one partition.
fn theirs() -> PublishedTable {
    let indexes = vec![
        unique(10, "t_pkey", &[(1, "id")]),
        unique(11, "by_a", &[(2, "a")]),
    ];
    PublishedTable {
        oid: 1,
        name: "t".to_owned(),
        columns: vec![
            column(1, "id", INT),
            column(2, "a", INT),
            column(3, "b", VARCHAR),
        ],
        last_number: 3,
        publishes_deletes: true,
        shape: Shape {
            major: 17,
            family: vec![
                Member {
                    oid: 1,
                    identity: 'd',
                    toast: 5,
                    indexes,
                    ..Default::default()
                },
                partition(2, true),
            ],
            column_versions: vec![(1, 7), (2, 7), (3, 7)],
            checks: vec![named(20, "positive")],
            memberships: vec![Membership {
                oid: 30,
                is_filtered: false,
                lacks_inserts: false,
                lists_columns: false,
                version: 0,
            }],
            ..Default::default()
        },
        ..Default::default()
    }
}

fn ours() -> LocalTable {
    let (theirs, name) = (theirs(), || "t".to_owned());
    let column = |it: &PublishedColumn| LocalColumn {
        name: it.name.clone(),
        table: name(),
        type_oid: it.type_oid,
        typmod: -1,
        not_null_in: it.not_null.then(name),
        ..Default::default()
    };
    let index = |it: &Index| LocalIndex {
        name: it.name.clone(),
        drop: format!("DROP {}", it.name),
        key: it.names(),
        is_plain: true,
        is_unique: true,
        is_primary: it.is_primary,
        ..Default::default()
    };
    LocalTable {
        name: name(),
        root: name(),
        identity: 'd',
        columns: theirs.columns.iter().map(column).collect(),
        indexes: theirs.shape.family[0].indexes.iter().map(index).collect(),
        checks: vec![LocalCheck {
            name: "positive".to_owned(),
            table: name(),
        }],
        owns_rows: true,
        ..Default::default()
    }
}

fn type_of(column: &PublishedColumn) -> Result<ColumnType> {
    let names = [
        (INT, "int"),
        (BIGINT, "bigint"),
        (TEXT, "text"),
        (VARCHAR, "varchar"),
    ];
    let (oid, name) = *names.iter().find(|it| it.0 == column.type_oid).unwrap();
    Ok(ColumnType {
        oid,
        name: name.to_owned(),
        collate: String::new(),
    })
}

fn plan_from(old: &KnownLayout, new: &PublishedTable, ours: &LocalTable) -> TablePlan {
    plan(&Situation {
        old,
        new,
        ours,
        create_indexes: false,
        type_of: &type_of,
    })
    .unwrap()
}

fn plan_with(ours: &LocalTable, change: impl FnOnce(&mut PublishedTable)) -> TablePlan {
    let mut new = theirs();
    change(&mut new);
    plan_from(&KnownLayout::first_sight(&theirs()), &new, ours)
}

/// Without quotes and the table's name.
fn short(statements: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let each = |sql: &str| {
        sql.replace("ALTER TABLE t ", "")
            .replace("COLUMN ", "")
            .replace('"', "")
    };
    Vec::from_iter(statements.into_iter().map(|it| each(it.as_ref()))).join("; ")
}

fn statements(plan: &TablePlan) -> String {
    short(plan.steps.iter().map(|step| &step.sql))
}

fn add(table: &mut PublishedTable, name: &str, older: Option<&str>) {
    table.last_number += 1;
    let value_in_older_rows = older.map(String::from);
    table.columns.push(PublishedColumn {
        value_in_older_rows,
        ..column(table.last_number, name, INT)
    });
}

fn new_file(table: &mut PublishedTable) {
    table.shape.family[0].file += 1;
}

#[test]
#[rustfmt::skip]
fn each_difference_becomes_a_statement_or_a_heal() {
    type Change = fn(&mut PublishedTable);
    let cases: [(&str, Change, &str, bool); 25] = [
        ("nothing", |_| {}, "", false),
        ("a column", |t| add(t, "c", None), "ADD IF NOT EXISTS c int", false),
        ("a constant default", |t| add(t, "c", Some("7")), "ADD IF NOT EXISTS c int DEFAULT E'7'", false),
        ("a volatile default", |t| { add(t, "c", None); new_file(t) }, "ADD IF NOT EXISTS c int", true),
        ("a dropped column", |t| drop(t.columns.pop()), "", false),
        ("one goes and one comes", |t| { t.columns.pop(); add(t, "c", None) }, "ADD IF NOT EXISTS c int", true),
        ("a rename", |t| t.columns[2].name = "c".into(), "RENAME b TO c", false),
        ("a name is used again", |t| { t.columns[2].name = "c".into(); add(t, "b", None) }, "RENAME b TO c; ADD IF NOT EXISTS b int", true),
        ("a wider type in place", |t| t.columns[2].type_oid = TEXT, "ALTER b TYPE text", false),
        ("a wider type by a rewrite", |t| { t.columns[1].type_oid = BIGINT; new_file(t) }, "ALTER a TYPE bigint", true),
        ("USING with the same type", |t| { t.shape.column_versions[1].1 = 8; new_file(t) }, "", true),
        ("a new default", |t| t.shape.column_versions[1].1 = 8, "", false),
        ("TRUNCATE or VACUUM FULL", new_file, "", false),
        ("unlogged for a while", |t| { t.shape.family[0].toast = 6; new_file(t) }, "", true),
        ("a dropped unique index", |t| drop(t.shape.family[0].indexes.pop()), "DROP by_a", false),
        ("REINDEX CONCURRENTLY", |t| t.shape.family[0].indexes[1].oid = 12, "", false),
        ("a dropped check", |t| t.shape.checks.clear(), "DROP CONSTRAINT positive", false),
        ("a new partition", |t| t.shape.family.push(partition(3, true)), "", false),
        ("an attached partition", |t| t.shape.family.push(partition(3, false)), "", true),
        ("a partition that was away", |t| t.shape.family[1].link.as_mut().unwrap().version = 9, "", true),
        ("a dropped partition", |t| drop(t.shape.family.pop()), "", true),
        ("a truncated partition", |t| t.shape.family[1].file = 9, "", true),
        ("published anew", |t| t.shape.memberships[0].oid = 31, "", true),
        ("no more inserts", |t| t.shape.memberships[0].lacks_inserts = true, "", false),
        ("a second publication", |t| t.shape.memberships.push(Membership { oid: 31, is_filtered: true, ..t.shape.memberships[0] }), "", false),
    ];
    for (story, change, expected, heals) in cases {
        let plan = plan_with(&ours(), change);
        assert_eq!((statements(&plan).as_str(), plan.heal.is_some(), plan.stop), (expected, heals, None), "{story}");
    }
}

#[test]
fn rows_that_are_not_ours_are_neither_cut_nor_healed_away() {
    let mut archive = LocalTable {
        owns_rows: false,
        ..ours()
    };
    assert_eq!(
        plan_with(&archive, |t| drop(t.shape.family.pop())).heal,
        None
    );
    let narrow = |t: &mut PublishedTable| t.columns[2].typmod = 9;
    assert_eq!(statements(&plan_with(&archive, narrow)), "");
    let fix = |ours: &LocalTable| match &plan_with(ours, |t| t.columns[2].type_oid = INT).steps[0]
        .if_refused
    {
        IfRefused::Advise(fix) => short(fix),
        other => panic!("{other:?}"),
    };
    assert_eq!(fix(&archive), "RENAME b TO b_old");
    archive.owns_rows = true;
    assert_eq!(fix(&archive), "ALTER b TYPE int USING NULL");
    assert_eq!(
        plan_with(&archive, narrow).steps[0].if_refused,
        IfRefused::GoOn
    );
}

#[test]
fn the_old_key_goes_at_once_and_the_new_one_is_owed() {
    let widen = |t: &mut PublishedTable| {
        t.shape.family[0].indexes[0] = unique(12, "t_pkey", &[(3, "b"), (1, "id")])
    };
    let plan = plan_with(&ours(), widen);
    assert!(statements(&plan).starts_with("DROP t_pkey; CREATE INDEX inflow_interim_"));
    assert_eq!(plan.layout.owed.unwrap().indexes, [12]);

    let mut own_key = ours();
    own_key.indexes[0].key.push("site".to_owned());
    let plan = plan_with(&own_key, widen);
    assert!(!statements(&plan).contains("DROP") && plan.layout.owed.is_none());
}

#[test]
fn a_name_that_is_taken_is_a_stop_whose_fix_leads_to_a_plan() {
    let replace = |t: &mut PublishedTable| {
        t.columns.pop();
        add(t, "b", Some("1"));
    };
    let mut ours = ours();
    assert_eq!(
        short(plan_with(&ours, replace).stop.unwrap().fix),
        "RENAME b TO b_old"
    );
    ours.columns[2].name = "b_old".to_owned();
    let plan = plan_with(&ours, replace);
    assert_eq!(statements(&plan), "ADD IF NOT EXISTS b int DEFAULT E'1'");
    assert!(plan.stop.is_none() && plan.heal.is_some());
}

#[test]
fn a_picture_of_the_first_release_or_of_another_version_is_taken_over_without_a_heal() {
    let columns = serde_json::to_string(&KnownLayout::first_sight(&theirs()).columns).unwrap();
    let stored = format!(r#"{{"columns": {columns}, "last_number": 3, "storage": ""}}"#);
    let mut upgraded = theirs();
    (
        upgraded.shape.major,
        upgraded.shape.checks[0].oid,
        upgraded.shape.memberships[0].oid,
    ) = (18, 21, 31);
    for old in [
        serde_json::from_str(&stored).unwrap(),
        KnownLayout::first_sight(&theirs()),
    ] {
        let plan = plan_from(&old, &upgraded, &ours());
        assert!(
            plan.steps.is_empty() && plan.heal.is_none() && plan.layout.is_picture_of(&upgraded)
        );
    }
}

#[test]
fn a_table_that_replaces_another_goes_by_names() {
    let mut new = theirs();
    new.columns = vec![
        column(1, "b", VARCHAR),
        column(2, "c", INT),
        column(3, "id", INT),
    ];
    new.columns[2].not_null = true;
    new.shape.family[0].indexes = vec![unique(40, "t_pkey", &[(3, "id")])];
    let old = rebase(&KnownLayout::first_sight(&theirs()), 1, None, &new);
    let plan = plan_from(&old, &new, &ours());
    assert_eq!(statements(&plan), "DROP by_a; ADD IF NOT EXISTS c int");
    assert!(plan.layout.is_picture_of(&new));
}

#[test]
fn differences_come_in_an_order_in_which_their_fixes_run() {
    let (old, mut new) = (KnownLayout::first_sight(&theirs()), theirs());
    let fixes = |new: &PublishedTable| {
        let situation = Situation {
            old: &old,
            new,
            ours: &ours(),
            create_indexes: false,
            type_of: &type_of,
        };
        short(
            diff::differences(&situation)
                .unwrap()
                .iter()
                .map(|it| &it.fix),
        )
    };
    assert_eq!(fixes(&new), "");
    new.shape.family[0].indexes.pop();
    new.columns[1] = column(2, "c", BIGINT);
    assert_eq!(
        fixes(&new),
        "DROP by_a; RENAME a TO c; ALTER c TYPE bigint USING c::text::bigint"
    );
}

#[test]
#[rustfmt::skip]
fn a_table_goes_by_its_oid_unless_it_takes_the_name_of_one_that_is_gone() {
    let known = |(oid, name): (u32, &str)| -> Table {
        serde_json::from_value(serde_json::json!({
            "id": oid, "local_oid": oid, "remote_oid": oid, "remote_schema": "", "remote_name": name, "remote_layout": {},
            "state": "ready", "replace_rows": false, "is_heal": false, "copied_at_lsn": "0/0", "paired_at_lsn": "0/0",
            "oid_changed_at_lsn": "0/0",
        })).unwrap()
    };
    let candidates = [(1, "log"), (2, "old")].map(known);
    for (story, published, expected) in [
        ("traded", vec![(1, "old"), (2, "log")], vec![Some(0), Some(1)]),
        ("rotated", vec![(1, "older"), (2, "old"), (3, "log")], vec![Some(0), Some(1), None]),
        ("rotated over the archive", vec![(3, "log"), (1, "old")], vec![Some(0), Some(1)]),
        ("swapped in", vec![(2, "log")], vec![Some(0)]),
    ] {
        let table = |(oid, name): (u32, &str)| PublishedTable { oid, name: name.to_owned(), ..Default::default() };
        assert_eq!(pairing::pair(&candidates, &Vec::from_iter(published.into_iter().map(table))), expected, "{story}");
    }
}

#[test]
fn labels_and_fields_go_by_their_numbers() {
    let plan = |kind, old: &[(u32, &str)], new: &[(u32, &str)]| {
        let field = |&(number, name): &(u32, &str)| Field {
            number: number as i16,
            name: name.to_owned(),
            type_oid: INT,
            typmod: -1,
        };
        let definition = |parts: &[(u32, &str)]| TypeDefinition {
            kind,
            labels: parts.iter().map(|it| named(it.0, it.1)).collect(),
            fields: parts.iter().map(field).collect(),
            ..Default::default()
        };
        let names: Vec<String> = old.iter().map(|it| it.1.to_owned()).collect();
        let ours = LocalType {
            kind,
            labels: names.clone(),
            fields: names,
            ..Default::default()
        };
        let plan = types::plan(Some(&definition(old)), &definition(new), &ours, &|_| {
            Ok("int".to_owned())
        })
        .unwrap();
        (
            short(plan.steps.iter().map(|it| &it.sql)).replace("ALTER TYPE . ", ""),
            plan.heals,
        )
    };
    let old = [(1, "a"), (2, "b")];
    for (kind, new, expected, heals) in [
        (
            'e',
            &[(3, "c"), (1, "a"), (2, "d")][..],
            "RENAME VALUE E'b' TO E'd'; ADD VALUE E'c' BEFORE E'a'",
            false,
        ),
        (
            'e',
            &[(1, "a"), (2, "c"), (3, "b")],
            "RENAME VALUE E'b' TO E'c'; ADD VALUE E'b'",
            true,
        ),
        (
            'c',
            &[(1, "a"), (2, "c"), (3, "d")],
            "RENAME ATTRIBUTE b TO c; ADD ATTRIBUTE d int",
            false,
        ),
        (
            'c',
            &[(2, "b"), (3, "a")],
            "DROP ATTRIBUTE a; ADD ATTRIBUTE a int",
            true,
        ),
    ] {
        assert_eq!(plan(kind, &old, new), (expected.to_owned(), heals));
    }
}

#[test]
fn names_can_be_traded_and_set_aside() {
    let mut names = ["a", "b", "c"].map(String::from);
    let renames =
        [("a", "b"), ("b", "c"), ("c", "a")].map(|(from, to)| (from.to_owned(), to.to_owned()));
    for (from, to) in untangle(&renames) {
        assert!(!names.contains(&to));
        *names.iter_mut().find(|name| **name == from).unwrap() = to;
    }
    assert_eq!(names, ["b", "c", "a"]);
    assert_eq!(name_aside("a", |name| name == "a_old"), "a_old2");
    assert_eq!(name_aside(&"é".repeat(31), |_| false).len(), 62);
}
