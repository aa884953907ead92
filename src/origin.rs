//! The public types for replication origins.

use std::cell::Cell;
use std::ffi::CString;
use std::marker::PhantomData;

use pgrx::datum::TimestampWithTimeZone;
use pgrx::pg_sys::RepOriginId;

use crate::error::{Error, Result, failure};
use crate::lsn::Lsn;
use crate::pg::origin::{self as server, Stamp};
use crate::pg::{compat, text, transaction};

/// The server's `MAX_RONAME_LEN`.
const LONGEST_NAME: usize = 512;

/// A named source of replicated changes, and how far they have been applied. All databases of a
/// server share origins.
///
/// The checks are those of the `pg_replication_origin_*` functions, except for privileges, which
/// are the calling extension's to decide. Finding, creating, dropping and advancing need a
/// transaction.
///
/// ```no_run
/// # use pg_inflow::*;
/// # fn example() -> Result<()> {
/// let session = transaction(|| ReplicationOrigin::find_or_create("shop")?.setup_session())?;
/// let resume_after: Lsn = session.progress();
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicationOrigin {
    id: RepOriginId,
    name: String,
}

fn server_name(name: &str) -> Result<CString> {
    if name.is_empty() || name.len() > LONGEST_NAME || name.contains('\0') {
        return Err(Error::InvalidOriginName);
    }
    text::to_server_c(name)
}

thread_local! {
    /// The last transaction that a stream began, and whether the stream's position was its start.
    static BEGUN: Cell<Option<(Stamp, bool)>> = const { Cell::new(None) };
}

/// Notes where the commit record starts of a transaction that a stream at `position` has begun.
pub(crate) fn note_begin(lsn: Lsn, time: i64, position: Lsn) {
    let begun = Stamp {
        lsn: lsn.into(),
        time,
    };
    BEGUN.set(Some((begun, lsn == position)));
}

/// A stored position can equal the start of the next commit record, which would then pass for
/// applied. That is rare, so the mistake is refused at every transaction, where its author sees it.
fn refuse_start_of_commit(given: Stamp) -> Result<()> {
    match BEGUN.get() {
        Some((begun, is_position))
            if begun == given || (begun.lsn == given.lsn && !is_position) =>
        {
            Err(failure!(
                ERRCODE_INVALID_PARAMETER_VALUE,
                "Pass the transaction's position(), not its lsn.",
                "cannot apply a transaction at {}, where its commit record starts",
                Lsn::from(given.lsn)
            ))
        }
        _ => Ok(()),
    }
}

impl ReplicationOrigin {
    /// The origin with this name, if there is one.
    pub fn find(name: &str) -> Result<Option<Self>> {
        transaction::require("finding a replication origin")?;
        Ok(
            server::find(&server_name(name)?)?.map(|id| ReplicationOrigin {
                id,
                name: name.to_owned(),
            }),
        )
    }

    /// The origin with this name, which must exist.
    pub fn get(name: &str) -> Result<Self> {
        Self::find(name)?.ok_or_else(|| Error::UndefinedOrigin {
            name: name.to_owned(),
        })
    }

    /// The origin with this id, such as [`FoundRow::commit_origin`](crate::FoundRow::commit_origin)
    /// gives.
    pub fn find_by_id(id: RepOriginId) -> Result<Option<Self>> {
        Ok(server::name(id)?.map(|name| ReplicationOrigin { id, name }))
    }

    /// Creates an origin. Names that start with `pg_` are reserved, and from PostgreSQL 16 `any`
    /// and `none`.
    pub fn create(name: &str) -> Result<Self> {
        transaction::require_writable("create a replication origin")?;
        let keyword = compat::MAJOR >= 16
            && ["any", "none"]
                .iter()
                .any(|word| name.eq_ignore_ascii_case(word));
        if keyword || name.starts_with("pg_") {
            return Err(Error::ReservedOriginName {
                name: name.to_owned(),
            });
        }
        if Self::find(name)?.is_some() {
            return Err(Error::DuplicateOrigin {
                name: name.to_owned(),
            });
        }
        Ok(ReplicationOrigin {
            id: server::create(&server_name(name)?)?,
            name: name.to_owned(),
        })
    }

    /// The origin with this name, created if need be.
    pub fn find_or_create(name: &str) -> Result<Self> {
        Self::find(name)?.map_or_else(|| Self::create(name), Ok)
    }

    /// The id that commits and WAL records carry.
    pub fn id(&self) -> RepOriginId {
        self.id
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Ids are used again, so a handle that was kept while its origin was dropped could hit
    /// another.
    fn still_exists(&self) -> Result<()> {
        let same = Self::find(&self.name)?.is_some_and(|present| present.id == self.id);
        if same {
            Ok(())
        } else {
            Err(Error::UndefinedOrigin {
                name: self.name.clone(),
            })
        }
    }

    /// Drops the origin. It raises 55006 if a session holds it. A rollback brings back its name,
    /// but not its progress.
    pub fn drop(self) -> Result<()> {
        self.still_exists()?;
        server::drop(&server_name(&self.name)?)
    }

    /// Moves the origin forward to `lsn`, to set where a source starts. An earlier position changes
    /// nothing.
    ///
    /// This takes effect at once, and a rollback does not undo it. It raises 55006 if a session
    /// holds the origin.
    pub fn advance(&self, lsn: Lsn) -> Result<()> {
        self.still_exists()?;
        server::advance(self.id, lsn, false)
    }

    /// Like [`advance`](Self::advance), but also backward.
    pub fn move_to(&self, lsn: Lsn) -> Result<()> {
        self.still_exists()?;
        server::advance(self.id, lsn, true)
    }

    /// The position of the last commit under this origin. With `flush`, that commit is first made
    /// durable.
    pub fn progress(&self, flush: bool) -> Result<Lsn> {
        if transaction::is_active() {
            self.still_exists()?;
        }
        server::progress(self.id, flush)
    }

    /// Runs `work` so that its rows and the position `lsn` commit together. If the origin is at or
    /// past `lsn` already, it runs nothing and returns `None`.
    ///
    /// For a transaction of a [`ChangeStream`](crate::ChangeStream), pass its
    /// [`position`](crate::pgoutput::SourceXact::position). Its `lsn` is refused with 22023, because
    /// the origin can be there before the transaction is applied.
    ///
    /// In a background worker outside a transaction, it runs one of its own. Otherwise it runs a
    /// [`subtransaction`](crate::subtransaction), and the session holds the origin until the
    /// transaction ends. Either way an error undoes both rows and position, and is returned.
    ///
    /// `PREPARE TRANSACTION` then fails with 0A000, because `ROLLBACK PREPARED` would undo only the
    /// rows. For a source that prepares, see [`prepared_transaction`](crate::prepared_transaction).
    ///
    /// ```no_run
    /// # use pg_inflow::*;
    /// # fn example(lsn: Lsn, time: pgrx::datum::TimestampWithTimeZone) -> Result<()> {
    /// ReplicationOrigin::find_or_create("shop")?.apply(lsn, time, || {
    ///     let mut writer = RelationWriter::open_by_name("public", "readings")?;
    ///     let mut row = writer.new_row();
    ///     row.set("id", 7)?;
    ///     writer.upsert(&row)?;
    ///     writer.finish()
    /// })?;
    /// # Ok(()) }
    /// ```
    pub fn apply<T>(
        &self,
        lsn: Lsn,
        time: TimestampWithTimeZone,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        let stamp = Stamp {
            lsn: lsn.into(),
            time: time.into(),
        };
        refuse_start_of_commit(stamp)?;
        let apply = || {
            let own_session;
            let serial = match server::session_of(self.id) {
                Some(serial) => serial,
                None => {
                    own_session = self.setup_session()?;
                    own_session.serial
                }
            };
            if lsn <= self.progress(false)?
                || server::pending().is_some_and(|pending| lsn <= pending)
            {
                return Ok(None);
            }
            server::force_commit_record()?;
            server::set_stamp(serial, stamp)?;
            server::allow_only_commit();
            work().map(Some)
        };
        if transaction::is_active() {
            transaction::subtransaction(apply)
        } else {
            transaction::transaction(apply)
        }
    }

    /// Makes this the session's origin, until the result is dropped. It raises 55006 if another
    /// session holds it.
    pub fn setup_session(&self) -> Result<OriginSession> {
        self.setup_session_beside(None)
    }

    /// With `holder`, the process that has the origin, both commit with it, and they must take turns.
    /// This process can then never set up another.
    pub(crate) fn setup_session_beside(&self, holder: Option<i32>) -> Result<OriginSession> {
        if transaction::is_active() {
            self.still_exists()?;
        }
        Ok(OriginSession {
            serial: server::setup_session(self.id, holder)?,
            origin: self.clone(),
            _on_this_thread: PhantomData,
        })
    }

    /// Runs `work`, inside a transaction, with its changes attributed to this origin and to the
    /// source transaction at `lsn`. The inbox names the origin, and logical decoding sees that
    /// there is one. The origin does not move, and another session may hold it. If the database has a
    /// logical slot, an empty message with the prefix `pg_inflow` comes before the changes.
    pub fn attribute<T>(
        &self,
        lsn: Lsn,
        time: TimestampWithTimeZone,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        transaction::require("attributing changes to an origin")?;
        server::attribute(
            self.id,
            Stamp {
                lsn: lsn.into(),
                time: time.into(),
            },
            work,
        )
    }
}

/// This session's hold on an origin. Dropping it releases the origin: at once, or if the open
/// transaction has a position to commit, when that ends.
///
/// Each commit records the origin, with the position and time that were last set, and the origin's
/// progress moves with that commit, also across a crash. A rollback moves nothing, and takes back
/// what was set inside it. A position that was set between transactions stays set for a retry.
///
/// A prepare moves the origin as a commit does, and `ROLLBACK PREPARED` does not move it back. So
/// `PREPARE TRANSACTION` warns; see [`prepared_transaction`](crate::prepared_transaction).
///
/// ```compile_fail,E0277
/// # fn example(session: pg_inflow::OriginSession) {
/// std::thread::spawn(move || drop(session));
/// # }
/// ```
#[derive(Debug)]
pub struct OriginSession {
    origin: ReplicationOrigin,
    serial: u64,
    _on_this_thread: PhantomData<*const ()>,
}

impl OriginSession {
    /// The origin that it holds.
    pub fn origin(&self) -> &ReplicationOrigin {
        &self.origin
    }

    /// The position to resume after. The commit that holds it is made durable first, so a source
    /// may be told of it. The exception is a position that an earlier session of this origin set in
    /// the open transaction: that is returned, although it has yet to commit.
    /// [`ChangeStream::confirm`](crate::ChangeStream::confirm) allows for that.
    pub fn progress(&self) -> Lsn {
        let committed = server::progress(self.origin.id, true)
            .expect("a session could not have been set up without room for origins");
        server::pending()
            .filter(|_| server::was_taken_over())
            .map_or(committed, |pending| pending.max(committed))
    }

    /// The origin's position, durable or not. A held origin cannot be dropped, so this need not
    /// look it up.
    #[cfg(feature = "extension")]
    pub(crate) fn committed(&self) -> Result<Lsn> {
        server::progress(self.origin.id, false)
    }

    /// Sets the source's position and commit time for this commit and later ones. The time becomes
    /// the local commit timestamp. Called inside a transaction, it makes that one move the origin
    /// even if it writes nothing.
    pub fn set_transaction_origin(
        &self,
        lsn: Lsn,
        committed_at: TimestampWithTimeZone,
    ) -> Result<()> {
        if transaction::is_active() {
            server::require_session(self.serial)?;
            server::force_commit_record()?;
        }
        self.set_for_later(lsn, committed_at)
    }

    pub(crate) fn set_for_later(
        &self,
        lsn: Lsn,
        committed_at: TimestampWithTimeZone,
    ) -> Result<()> {
        server::set_stamp(
            self.serial,
            Stamp {
                lsn: lsn.into(),
                time: committed_at.into(),
            },
        )
    }

    /// Commits or rolls back a [prepared transaction](crate::prepared_transaction), and moves the
    /// origin to `lsn` in the same step. For a background worker, outside a transaction.
    pub fn finish_prepared(
        &self,
        gid: &str,
        commit: bool,
        lsn: Lsn,
        time: TimestampWithTimeZone,
    ) -> Result<()> {
        transaction::require_idle_worker("finishing a prepared transaction")?;
        transaction::finish_prepared(gid, commit, || self.set_for_later(lsn, time))
    }
}

impl Drop for OriginSession {
    fn drop(&mut self) {
        server::release_session(self.serial);
    }
}
