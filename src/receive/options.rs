//! Opening a [`ChangeStream`] for another extension.

use super::ChangeStream;
use crate::error::{Result, failure};
use crate::lsn::Lsn;
use crate::pg::backend::server;
use crate::pg::{transaction, user};
use crate::provider::slot::{RELEASE_TIME, StreamRequest};
use crate::provider::{Capability, ConnectOptions, Provider, usual_patience};

/// What a [`ChangeStream`] is to hold.
#[derive(Clone, Debug)]
#[must_use]
pub struct StreamOptions {
    slot: String,
    publications: Vec<String>,
    binary: bool,
    logical_messages: bool,
    only_without_origin: bool,
}

impl StreamOptions {
    /// The changes of `publications`, from a `pgoutput` slot that exists on the provider. The names
    /// are taken as they are, with no quoting or case folding.
    pub fn new(slot: &str, publications: &[impl AsRef<str>]) -> Self {
        StreamOptions {
            slot: slot.to_owned(),
            publications: publications.iter().map(|it| it.as_ref().into()).collect(),
            binary: false,
            logical_messages: false,
            only_without_origin: false,
        }
    }

    /// Asks for values in their binary form, where their type has one. Off by default.
    pub fn binary(self, binary: bool) -> Self {
        StreamOptions { binary, ..self }
    }

    /// Asks for what `pg_logical_emit_message` writes. Off by default.
    pub fn logical_messages(self, logical_messages: bool) -> Self {
        StreamOptions {
            logical_messages,
            ..self
        }
    }

    /// Leaves out what the provider has itself replicated from elsewhere. It needs PostgreSQL 16
    /// there. Off by default.
    pub fn only_without_origin(self, only_without_origin: bool) -> Self {
        StreamOptions {
            only_without_origin,
            ..self
        }
    }

    /// Connects, and starts the stream after `start`: a [position](ChangeStream::position) that was
    /// stored, or [`Lsn::ZERO`] for wherever the slot is.
    ///
    /// A slot that is past `start` has lost changes, and a provider that has not reached it is
    /// another one. Both are refused, with 55000. Unless the current user is a superuser, the
    /// provider must ask for a password that is in `conninfo`. Each answer may take
    /// `wal_receiver_timeout`. It works in a transaction, and in a background worker outside one.
    pub fn connect(&self, conninfo: &str, start: Lsn) -> Result<ChangeStream> {
        if self.publications.is_empty() {
            return Err(failure!(
                ERRCODE_INVALID_PARAMETER_VALUE,
                "Name at least one.",
                "the stream from slot \"{}\" has no publication",
                self.slot
            ));
        }
        let mut provider = Provider::connect(&ConnectOptions {
            conninfo,
            application_name: &self.slot,
            needs_password: transaction::ensure(|| Ok(!server::is_superuser(user::current())))?,
            patience: usual_patience(),
        })?;
        if self.only_without_origin {
            provider.require(Capability::OriginFilter)?;
        }
        provider.require_publications(&self.publications)?;
        let confirmed = self.check_slot(&mut provider, start)?;
        let request = StreamRequest {
            slot_name: &self.slot,
            publications: &self.publications,
            start: start.max(confirmed),
            binary: self.binary,
            streaming: false,
            two_phase: false,
            only_without_origin: self.only_without_origin,
            logical_messages: self.logical_messages,
        };
        let mut stream = ChangeStream::start(provider, &request)?;
        stream.reading.confirmed = confirmed;
        Ok(stream)
    }

    /// Returns the slot's position, if it can give all that follows `start`.
    fn check_slot(&self, provider: &mut Provider, start: Lsn) -> Result<Lsn> {
        let name = &self.slot;
        let slot = provider.released_slot(name, RELEASE_TIME)?.ok_or_else(|| {
            failure!(
                ERRCODE_UNDEFINED_OBJECT,
                "Create it there with pg_create_logical_replication_slot(name, 'pgoutput').",
                "replication slot \"{name}\" does not exist on the provider"
            )
        })?;
        let confirmed = slot.confirmed.unwrap_or_default();
        let problem = if !slot.fits {
            "is no pgoutput slot of that database".to_owned()
        } else if slot.two_phase {
            "decodes prepared transactions".to_owned()
        } else if slot.invalidated {
            "has been invalidated".to_owned()
        } else if start != Lsn::ZERO && confirmed > start {
            format!("is at {confirmed}, so the changes after {start} are lost")
        } else if start > provider.status()?.position {
            format!("cannot start at {start}, which that server has not reached")
        } else {
            return Ok(confirmed);
        };
        Err(failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "Check the connection and the slot's name. To begin anew, make a new pgoutput slot and start at 0/0.",
            "replication slot \"{name}\" on the provider {problem}"
        ))
    }
}
