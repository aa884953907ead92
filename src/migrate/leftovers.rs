//! What logical replication leaves behind. It is brought while neither database takes writes, and
//! replaces whatever an earlier try has brought.

use std::fs::OpenOptions;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;

use super::programs::{Access, Programs, file_error};
use super::{OWN_RELATIONS, Side};
use crate::error::{Report, Result};
use crate::pg::backend::server;
use crate::provider::sequences::{Feeder, all_sequences_query};
use crate::quote::literal;

/// Returns how many there were.
pub(super) fn sequences(from: &mut Side, to: &mut Side) -> Result<usize> {
    let all: Vec<Feeder> = from.session.query(&all_sequences_query())?;
    let positions = from.session.sequence_positions(&Vec::from_iter(&all))?;
    let values = all.iter().filter_map(|it| {
        let at = positions.get(&it.sequence)?;
        Some(format!(
            "({}, '{}'::int8, {})",
            literal(&it.name),
            at.last_value,
            at.is_called
        ))
    });
    // Each takes a lock until its statement ends.
    for chunk in Vec::from_iter(values).chunks(1000) {
        to.session.perform(&format!(
            "SELECT setval(to_regclass(name), value, is_called) FROM (VALUES {}) AS theirs (name, value, is_called)",
            chunk.join(", ")
        ))?;
    }
    Ok(positions.len())
}

/// Unlogged tables, and the rows that users have put in tables of extensions. Returns how many tables.
pub(super) fn tables(from: &mut Side, to: &Side, deadline: Instant) -> Result<usize> {
    let tables: Vec<(String, String)> = from.session.query(&format!(
        "SELECT json_build_array(format('\"%s\".\"%s\"', replace(nspname, '\"', '\"\"'), replace(relname, '\"', '\"\"')), condition)
         FROM (
             SELECT oid, '' FROM {OWN_RELATIONS} AS c WHERE relpersistence = 'u'
             UNION ALL
             SELECT config.* FROM pg_extension, unnest(extconfig, extcondition) AS config WHERE extname <> 'pg_inflow'
         ) AS wanted (oid, condition)
         JOIN pg_class AS c ON c.oid = wanted.oid JOIN pg_namespace AS n ON n.oid = relnamespace WHERE relkind = 'r'"
    ))?;
    if !tables.is_empty() {
        let empty = |(name, condition): &(String, String)| {
            format!("DELETE FROM ONLY {name} {condition};\n")
        };
        let selection: Vec<String> = tables
            .iter()
            .map(|it| format!("--table={}", it.0))
            .collect();
        transfer(
            from,
            to,
            &String::from_iter(tables.iter().map(empty)),
            &selection,
            deadline,
        )?;
    }
    Ok(tables.len())
}

pub(super) fn large_objects(from: &mut Side, to: &mut Side, deadline: Instant) -> Result<usize> {
    let count = |side: &mut Side| {
        side.session
            .value::<usize>("SELECT count(*) FROM pg_largeobject_metadata")
    };
    let wanted = count(from)?;
    if wanted + count(to)? > 0 {
        // All in one transaction could fill the lock table.
        let empty = "SELECT format('SELECT lo_unlink(unnest(%L::oid[]))', array_agg(oid))
                     FROM (SELECT oid, row_number() OVER () / 500 FROM pg_largeobject_metadata) AS all_of (oid, batch)
                     GROUP BY batch \\gexec\n";
        let selection = ["--blobs", "--exclude-table=*.*"].map(String::from);
        transfer(from, to, empty, &selection, deadline)?;
    }
    Ok(wanted)
}

/// One may read another through a function, of which the catalog knows nothing. So all are emptied
/// first, and one that meets an empty one is tried again after the others.
pub(super) fn materialized_views(from: &mut Side, to: &mut Side) -> Result<usize> {
    let all = format!(
        "SELECT json_build_array(name, relispopulated) FROM {OWN_RELATIONS} AS c WHERE relkind = 'm' ORDER BY oid"
    );
    let ours: Vec<(String, bool)> = to.session.query(&all)?;
    let mut due = Vec::new();
    for (view, is_populated) in from.session.query::<(String, bool)>(&all)? {
        if let Some((_, was_populated)) = ours.iter().find(|it| it.0 == view) {
            if *was_populated {
                to.session
                    .run(&format!("REFRESH MATERIALIZED VIEW {view} WITH NO DATA"))?;
            }
            due.extend(is_populated.then_some(view));
        }
    }
    let count = due.len();
    while !due.is_empty() {
        let mut waiting = Vec::new();
        for view in &due {
            match refresh(to, view) {
                Err(error)
                    if error.sqlstate() == ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE
                        && waiting.len() + 1 < due.len() =>
                {
                    to.session.run("ROLLBACK")?;
                    waiting.push(view.clone());
                }
                outcome => outcome?,
            }
        }
        due = waiting;
    }
    Ok(count)
}

fn refresh(side: &mut Side, view: &str) -> Result<()> {
    // Its rows may depend on the settings under which the application would refresh it.
    side.session.run("BEGIN")?;
    for setting in [
        "search_path",
        "TimeZone",
        "DateStyle",
        "IntervalStyle",
        "lc_monetary",
        "lc_numeric",
        "lc_time",
    ] {
        side.session
            .run(&format!("SET LOCAL {setting} = DEFAULT"))?;
    }
    let refresh = format!("REFRESH MATERIALIZED VIEW {view}");
    side.session.run(&refresh).map_err(|error| {
        let cause = error.into_report();
        let message = format!("cannot refresh materialized view {view}: {}", cause.message);
        Report { message, ..cause }.hint(format!(
            "From PostgreSQL 17, the functions that it calls need a search_path of their own. To leave it empty, \
             run this in the live database: {refresh} WITH NO DATA"
        ))
    })?;
    side.session.run("COMMIT")?;
    side.session.run(&format!("ANALYZE {view}"))
}

/// `empty` is a script that makes room for what `selection` has `pg_dump` write.
fn transfer(
    from: &Side,
    to: &Side,
    empty: &str,
    selection: &[String],
    deadline: Instant,
) -> Result<()> {
    let programs = Programs::new(Some(deadline))?;
    let encoding = format!("--encoding={}", server::encoding());
    let mut arguments = vec![
        "--data-only",
        "--no-sync",
        "--strict-names",
        "--file=rows",
        &encoding,
    ];
    arguments.extend(selection.iter().map(String::as_str));
    programs.run("pg_dump", Access::Read(from), &arguments)?;
    leave_out_new_setting(&programs).map_err(file_error)?;
    programs.write("empty", empty)?;
    let arguments = [
        "--no-psqlrc",
        "--quiet",
        "--set=ON_ERROR_STOP=1",
        "--file=empty",
        "--file=rows",
    ];
    programs.run("psql", Access::Write(to), &arguments)
}

/// From 17, a dump begins with a setting that an older server would refuse.
fn leave_out_new_setting(programs: &Programs) -> std::io::Result<()> {
    const LINE: &[u8] = b"\nSET transaction_timeout = 0;\n";
    let file = OpenOptions::new()
        .read(true)
        .write(true)
        .open(programs.path("rows"))?;
    let mut head = Vec::new();
    (&file).take(1024).read_to_end(&mut head)?;
    match head.windows(LINE.len()).position(|it| it == LINE) {
        Some(offset) => file.write_all_at(b"--", offset as u64 + 1),
        None => Ok(()),
    }
}
