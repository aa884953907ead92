//! What the binary form is of the provider's own types. The stream gives only their OIDs and names.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Provider;
use crate::error::Result;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BinaryForm {
    /// The very bytes of its text, as for an enum or `citext`.
    Text,
    /// An array of an enum's labels.
    Labels,
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct RemoteType {
    oid: u32,
    /// For a domain, the type beneath it.
    base: Option<u32>,
    form: Option<BinaryForm>,
}

/// What a function written in C sends cannot be known: another version of it may send other bytes.
const TYPES: &str = "
    SELECT * FROM (
        SELECT t.oid::int8, nullif(t.typbasetype::int8, 0) AS base,
            CASE WHEN t.typtype = 'e' THEN 'text'
                WHEN t.typsend = 'array_send'::regproc AND element.typtype = 'e' THEN 'labels'
                WHEN (send.prosrc, output.prosrc) = ('textsend', 'textout')
                    AND send.prolang = l.oid AND output.prolang = l.oid THEN 'text'
            END AS form
        FROM pg_type AS t LEFT JOIN pg_type AS element ON element.oid = t.typelem
        JOIN pg_proc AS send ON send.oid = t.typsend JOIN pg_proc AS output ON output.oid = t.typoutput
        JOIN pg_language AS l ON l.lanname = 'internal'
        WHERE t.oid >= 16384
    ) AS types WHERE base IS NOT NULL OR form IS NOT NULL";

/// A type keeps its kind for as long as it exists, so this holds for earlier changes and later ones.
#[derive(Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteTypes(FxHashMap<u32, RemoteType>);

impl RemoteTypes {
    pub fn read(provider: &mut Provider) -> Result<Self> {
        let types: Vec<RemoteType> = provider.query(TYPES)?;
        Ok(RemoteTypes(
            types.into_iter().map(|it| (it.oid, it)).collect(),
        ))
    }

    /// The type whose functions send the values of this one.
    pub fn base_of(&self, oid: u32) -> u32 {
        let bases = std::iter::successors(Some(oid), |oid| self.0.get(oid)?.base);
        bases.take(self.0.len() + 1).last().unwrap_or(oid)
    }

    pub fn form_of(&self, base: u32) -> Option<BinaryForm> {
        self.0.get(&base)?.form
    }
}
