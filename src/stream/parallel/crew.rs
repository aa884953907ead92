//! The leader's parallel apply workers: starting them, losing them, and talking to them.

use std::rc::Rc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::plan::Share;
use super::share::{Briefing, COMMIT, Outcome, ROLL_BACK};
use crate::apply::Applier;
use crate::catalog;
use crate::catalog::tables::Table;
use crate::error::Result;
use crate::pg::backend::dsm::{Channel, Handle};
use crate::pg::backend::process::{self, Child};
use crate::protocol::pgoutput::RelationId;
use crate::provider::types::RemoteTypes;
use crate::receive::{ChangeSource, Receiver};
use crate::relmap::RemoteRelation;
use crate::shmem::{self, LauncherState, Shared, SharedState};

/// How often those that are missing are asked for again.
const MUSTER_INTERVAL: Duration = Duration::from_secs(2);
/// How long the stream waits for new workers to connect. Those that take longer join later.
const START_PATIENCE: Duration = Duration::from_millis(250);
/// How often the provider's connection is read while the leader waits.
const READ_INTERVAL: Duration = Duration::from_millis(2);

/// Starts a worker for the channel with this handle. `None` if the server has none to spare.
pub type Launcher = Box<dyn Fn(Handle) -> Option<Child>>;

/// Returns once a subscription has no parallel apply worker. Until then one may still commit, so
/// the origin's position must not be read.
pub fn await_departure(shared: Shared) {
    shared.parallel_pids().for_each(process::terminate);
    while shared.parallel_pids().next().is_some() {
        process::wait(Duration::from_millis(100), None);
    }
}

struct Member {
    child: Child,
    channel: Channel,
    is_ready: bool,
    /// What it has been told.
    types: Option<Rc<RemoteTypes>>,
    relations: FxHashMap<RelationId, (Rc<RemoteRelation>, Rc<Table>)>,
}

impl Member {
    /// Between rounds, the only thing that a worker says is that it is ready.
    fn is_alive(&mut self) -> bool {
        let heard = self.channel.try_receive();
        self.is_ready |= matches!(heard, Ok(Some(_)));
        heard.is_ok() && (self.is_ready || !self.child.has_exited())
    }

    fn briefing(&mut self, applier: &Applier, share: &Share) -> String {
        let told = std::mem::replace(&mut self.types, applier.binary_types().cloned());
        let is_news =
            |types: &&Rc<RemoteTypes>| !told.as_ref().is_some_and(|it| Rc::ptr_eq(it, types));
        let mut briefing = Briefing {
            types: applier.binary_types().filter(is_news).map(|it| &**it),
            relations: Vec::new(),
        };
        for entry in share
            .relations
            .iter()
            .filter_map(|&id| applier.relmap().known_entry(id))
        {
            let (remote, table) = (
                entry.remote(),
                entry.table().expect("only those are shared out"),
            );
            let told = self
                .relations
                .insert(remote.id, (remote.clone(), table.clone()));
            if !told.is_some_and(|it| Rc::ptr_eq(&it.0, remote) && Rc::ptr_eq(&it.1, table)) {
                briefing.relations.push((remote.message.clone(), &**table));
            }
        }
        catalog::to_json(&briefing)
    }
}

/// Dropping it makes the workers roll back and exit.
pub(super) struct Crew {
    shared: Shared,
    wanted: usize,
    launcher: Launcher,
    /// Those that are ready come first. A place in a round is a place here.
    members: Vec<Member>,
    mustered_at: Option<Instant>,
}

impl Crew {
    pub(super) fn new(shared: Shared, wanted: usize, launcher: Launcher) -> Self {
        Crew {
            shared,
            wanted,
            launcher,
            members: Vec::new(),
            mustered_at: None,
        }
    }

    /// How many can take a share.
    pub(super) fn ready(&self) -> usize {
        self.members.iter().filter(|it| it.is_ready).count()
    }

    fn call_roll(&mut self) {
        self.members.retain_mut(Member::is_alive);
        self.members.sort_by_key(|it| !it.is_ready);
    }

    /// Notes who has come and gone, and now and then asks for those that are missing.
    pub(super) fn muster(&mut self) {
        self.call_roll();
        if self
            .mustered_at
            .is_some_and(|at| at.elapsed() < MUSTER_INTERVAL)
        {
            return;
        }
        let began = *self.mustered_at.insert(Instant::now());
        // A subscription that has no worker at all, or is yet to be found, needs one more than we do.
        let is_starved = |other: Shared| other.lacks_worker() && other.needs_worker();
        if SharedState::in_use().any(is_starved)
            || shmem::launcher().is_ok_and(LauncherState::lacks_worker)
        {
            self.members.pop();
        } else if self.members.len() < self.wanted {
            let hired: Vec<Member> = (self.members.len()..self.wanted)
                .map_while(|_| self.hire())
                .collect();
            self.members.extend(hired);
            while self.ready() < self.members.len() && began.elapsed() < START_PATIENCE {
                process::wait(START_PATIENCE / 10, None);
                self.call_roll();
            }
        }
        let missing = self.wanted - self.members.len();
        self.shared.statistics().set_missing_workers(missing as u32);
    }

    fn hire(&self) -> Option<Member> {
        let channel = Channel::create()?;
        Some(Member {
            child: (self.launcher)(channel.handle())?,
            channel,
            is_ready: false,
            types: None,
            relations: FxHashMap::default(),
        })
    }

    /// Returns when their places among the background workers are free.
    pub(super) fn dismiss(&mut self) {
        let children: Vec<Child> = self.members.drain(..).map(|it| it.child).collect();
        while !children.iter().all(Child::has_exited) {
            await_departure(self.shared);
            process::wait(START_PATIENCE / 10, None);
        }
        self.mustered_at = None;
        self.shared.statistics().set_missing_workers(0);
    }

    /// A worker that has exited is noticed when its outcome is awaited, here as in `release`.
    pub(super) fn assign(&mut self, place: usize, applier: &Applier, share: &Share, whole: &[u8]) {
        let member = &mut self.members[place];
        let briefing = member.briefing(applier, share);
        for message in [briefing.as_bytes(), &whole[share.bytes.clone()]] {
            member.channel.send(message).ok();
        }
    }

    pub(super) fn release(&mut self, place: usize, may_commit: bool) {
        let word = if may_commit { COMMIT } else { ROLL_BACK };
        self.members[place].channel.send(word).ok();
    }

    /// `None` if the worker has exited.
    pub(super) fn await_outcome(
        &mut self,
        place: usize,
        receiver: &mut Receiver<impl ChangeSource>,
    ) -> Result<Option<Outcome>> {
        loop {
            match self.members[place].channel.try_receive() {
                Ok(Some(reply)) => {
                    return Ok(Some(
                        serde_json::from_slice(&reply).expect("our worker wrote it"),
                    ));
                }
                Ok(None) => {}
                Err(_) => return Ok(None),
            }
            receiver.read_if_due()?;
            process::wait(READ_INTERVAL, None);
        }
    }
}
