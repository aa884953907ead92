//! SQL functions over the Rust API, for tests that need more than one transaction.

#![allow(
    clippy::result_large_err,
    reason = "pgrx keeps a SQLSTATE only for its own report"
)]

use crate::pg_tests::{open, run, user};
use crate::{ReplicationOrigin, Result, prepared_transaction, transaction};

crate::worker_functions! { inflow_test_worker => work; }

/// Applies user 1 at position 1 in the way that `story` names, and then makes the table `done`.
fn work(story: &str) -> Result<()> {
    pgrx::bgworkers::BackgroundWorker::connect_worker_to_spi(Some("postgres"), None);
    let origin = transaction(|| ReplicationOrigin::get("feed"))?;
    let (session, time) = (
        origin.setup_session()?,
        transaction(|| Ok(pgrx::datum::now()))?,
    );
    let sql = |statement| {
        run(statement);
        Ok(())
    };
    let insert = || sql("INSERT INTO users VALUES (1)");
    match story {
        "retry" => {
            session.set_transaction_origin(1.into(), time)?;
            assert!(transaction(|| insert().and_then(|()| sql("SELECT 1 / 0"))).is_err());
            transaction(insert)?;
        }
        "drop" => {
            session.set_transaction_origin(1.into(), time)?;
            transaction(|| {
                let mut writer = open("users");
                writer.queue_insert(&user(&writer, 1, "queued"))?;
                drop(session);
                writer.finish()
            })?;
        }
        "prepare" => {
            prepared_transaction("mine", || origin.apply(1.into(), time, insert))?;
            assert!(
                session
                    .finish_prepared("unknown", true, 2.into(), time)
                    .is_err()
            );
            transaction(|| sql("CREATE TABLE later ()"))?;
            session.finish_prepared("mine", true, 1.into(), time)?;
        }
        _ => unreachable!(),
    }
    transaction(|| sql("CREATE TABLE done ()"))
}

#[pgrx::pg_schema]
mod tests {
    use std::cell::RefCell;
    use std::time::Duration;

    use pgrx::pg_sys::panic::ErrorReport;
    use pgrx::prelude::*;
    use pgrx::{JsonB, PgXactCallbackEvent, register_xact_callback};

    use crate::pg_tests::user;
    use crate::pgoutput::{Change, Remark, to_utf8};
    use crate::{Cell, Lsn, Message, RelationWriter, ReplicationOrigin, StreamOptions};

    thread_local! {
        static KEPT: RefCell<Option<RelationWriter>> = RefCell::default();
        static FOUND: RefCell<Option<crate::FoundRow>> = RefCell::default();
        static OUTSIDE: RefCell<Vec<String>> = RefCell::default();
    }

    #[pg_extern]
    fn insert_user(table: &str, id: i32, name: &str) -> Result<(), ErrorReport> {
        let mut writer = RelationWriter::open_by_name("public", table)?;
        Ok(writer.insert(&user(&writer, id, name))?)
    }

    /// Writes "é" once as a Rust string and once as the given bytes, and reads the first back.
    #[pg_extern]
    fn insert_accents(bytes: &[u8]) -> Result<bool, ErrorReport> {
        let mut writer = RelationWriter::open_by_name("public", "users")?;
        let first = user(&writer, 1, "é");
        writer.insert(&first)?;
        writer.insert(
            writer
                .new_replicated_row()
                .set_str("id", "2")?
                .set("name", Cell::Text(bytes))?,
        )?;
        Ok(writer
            .find(&first)?
            .is_some_and(|found| found.get::<&str>("name").ok() == Some("é")))
    }

    #[pg_extern]
    fn keep_writer(leak: bool) -> Result<(), ErrorReport> {
        let mut writer = RelationWriter::open_by_name("public", "users")?;
        writer.insert(&user(&writer, 1, "kept"))?;
        if leak {
            std::mem::forget(writer)
        } else {
            KEPT.set(Some(writer))
        };
        Ok(())
    }

    #[pg_extern]
    fn use_kept_writer() -> Result<(), ErrorReport> {
        let mut writer = KEPT.take().expect("keep_writer comes first");
        Ok(writer.insert(&user(&writer, 2, "later"))?)
    }

    #[pg_extern]
    fn find_user(id: i32) -> Result<Option<JsonB>, ErrorReport> {
        let mut writer = RelationWriter::open_by_name("public", "users")?;
        let Some(found) = writer.find(&user(&writer, id, ""))? else {
            return Ok(None);
        };
        Ok(Some(JsonB(serde_json::json!({
            "name": found.get::<&str>("name")?,
            "xmin": found.xmin().into_inner(),
            "origin": found.commit_origin(),
            "time": found.commit_time().map(i64::from),
        }))))
    }

    #[pg_extern]
    fn keep_user(id: i32) -> Result<(), ErrorReport> {
        let mut writer = RelationWriter::open_by_name("public", "users")?;
        FOUND.set(writer.find(&user(&writer, id, ""))?);
        Ok(())
    }

    #[pg_extern]
    fn delete_kept_user() -> Result<bool, ErrorReport> {
        let found = FOUND.take().expect("keep_user comes first");
        Ok(RelationWriter::open_by_name("public", "users")?.delete_found(&found)?)
    }

    #[pg_extern]
    fn start_worker(story: &str) -> bool {
        pgrx::bgworkers::BackgroundWorkerBuilder::new("test")
            .set_library("pg_inflow")
            .set_function("inflow_test_worker")
            .set_extra(story)
            .enable_spi_access()
            .load_dynamic()
            .is_ok()
    }

    /// Inserts the user whose id is the next position, under a session that ends with the call.
    #[pg_extern]
    fn insert_next_user() -> Result<(), ErrorReport> {
        let session = ReplicationOrigin::get("feed")?.setup_session()?;
        let next = u64::from(session.progress()) + 1;
        session.set_transaction_origin(next.into(), pgrx::datum::datetime_support::now())?;
        insert_user("users", next as i32, "next")
    }

    /// Says what became of a user who is inserted at position `lsn`.
    #[pg_extern]
    fn apply_user(lsn: i32, id: i32) -> Result<String, ErrorReport> {
        let (origin, time) = (
            ReplicationOrigin::get("feed")?,
            pgrx::datum::datetime_support::now(),
        );
        let outcome = origin.apply((lsn as u64).into(), time, || {
            let mut writer = RelationWriter::open_by_name("public", "users")?;
            writer.insert(&user(&writer, id, "applied"))
        });
        Ok(match outcome {
            Ok(Some(())) => "applied".into(),
            Ok(None) => "old".into(),
            Err(error) => error.sqlstate().to_string(),
        })
    }

    /// Passes on the error of `statement`, by `raise` or by `?`.
    #[pg_extern]
    fn pass_on_error(statement: &str, raise: bool) -> Result<(), ErrorReport> {
        let outcome = crate::subtransaction(|| Ok(Spi::run(statement).is_ok()));
        match outcome {
            Err(error) if raise => error.raise(),
            other => Ok(other.map(drop)?),
        }
    }

    /// Describes what slot `slot` gives of publication `pub`, until it is at `end`, and confirms
    /// `confirm`. The last line is the stream's position.
    #[pg_extern]
    fn read_stream(
        conninfo: &str,
        slot: &str,
        start: Lsn,
        end: Lsn,
        confirm: Lsn,
    ) -> Result<Vec<String>, ErrorReport> {
        let options = StreamOptions::new(slot, &["pub"])
            .logical_messages(true)
            .binary(true);
        let (mut stream, mut lines) = (options.connect(conninfo, start)?, Vec::new());
        while stream.position() < end {
            match stream.receive(Duration::from_millis(10)) {
                Ok(message) => lines.extend(message.map(describe)),
                Err(error) => {
                    let again = stream.receive(Duration::ZERO).expect_err("it has failed");
                    return Ok([error, again].map(|it| it.sqlstate().to_string()).into());
                }
            }
        }
        stream.confirm(confirm)?;
        lines.push(stream.position().to_string());
        Ok(lines)
    }

    /// Applies what slot `slot` gives until it is at `end`, as a row of `applied` for each
    /// transaction. Then stores and confirms the stream's position.
    #[pg_extern]
    fn poll_stream(conninfo: &str, slot: &str, end: Lsn, by_lsn: bool) -> Result<(), ErrorReport> {
        let origin = ReplicationOrigin::find_or_create(slot)?;
        let session = origin.setup_session()?;
        let mut stream =
            StreamOptions::new(slot, &["pub"]).connect(conninfo, session.progress())?;
        while stream.position() < end {
            if let Some(Message::Begin(_, source)) = stream.receive(Duration::from_millis(10))? {
                let at = if by_lsn {
                    source.lsn
                } else {
                    source.position()
                };
                origin.apply(at, source.commit_time()?, || {
                    Spi::run(&format!("INSERT INTO applied VALUES ('{}')", source.lsn)).unwrap();
                    Ok(())
                })?;
            }
        }
        session.set_transaction_origin(stream.position(), pgrx::datum::now())?;
        Ok(stream.confirm(session.progress())?)
    }

    fn describe(message: Message) -> String {
        match message {
            Message::Begin(xid, _) => format!("begin {xid}"),
            Message::Commit(_) => "commit".into(),
            Message::Change(Change::Relation(table)) => format!("table {}", to_utf8(table.name)),
            Message::Change(Change::Row(_, row)) => {
                format!("{:?}", Vec::from_iter(row.key().cells()))
            }
            Message::Remark(Remark::Origin { name, lsn }) => {
                format!("origin {} {lsn}", to_utf8(name))
            }
            Message::Remark(Remark::Type { name, .. }) => format!("type {}", to_utf8(name)),
            Message::Remark(Remark::Logical {
                transactional,
                prefix,
                content,
                ..
            }) => {
                format!("{} {} {transactional}", to_utf8(prefix), to_utf8(content))
            }
            other => format!("{other:?}"),
        }
    }

    /// Tries each call just after this transaction has committed.
    #[pg_extern]
    fn try_origin_outside_a_transaction(name: &str) -> Result<(), ErrorReport> {
        let origin = ReplicationOrigin::get(name)?;
        register_xact_callback(PgXactCallbackEvent::Commit, move || {
            let outcomes = [
                ReplicationOrigin::find("other").map(drop),
                ReplicationOrigin::create("other").map(drop),
                origin.advance(1.into()),
                origin.drop(),
            ];
            OUTSIDE.set(
                outcomes
                    .into_iter()
                    .filter_map(|outcome| Some(outcome.err()?.sqlstate().to_string()))
                    .collect(),
            );
        });
        Ok(())
    }

    #[pg_extern]
    fn errors_outside_a_transaction() -> Vec<String> {
        OUTSIDE.take()
    }
}
