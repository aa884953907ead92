//! The provider's stream in our terms.
//!
//! Messages are restated as they arrive. But that is ahead of their transaction, where an expression
//! must run. So a row that needs one is *pending*: it has no value yet for what is computed, and
//! carries the provider's own message along. Whoever applies or stores it calls [`finish`] first.

use std::cell::RefCell;
use std::rc::Rc;

use pgrx::pg_sys::Oid;
use rustc_hash::{FxHashMap, FxHashSet};

use super::binding::check_sent_columns;
use super::projection::{Projector, project};
use super::{Bindings, bindings};
use crate::catalog;
use crate::catalog::subscription::Subscription;
use crate::cell::Cell;
use crate::error::{Result, failure};
use crate::error_class::ErrorClass;
use crate::pg::text;
use crate::pg::transaction::subtransaction;
use crate::pg::watch::Watch;
use crate::protocol::pgoutput::{
    self, Change, Column, Message, Relation, RelationId, RowChange, Tuple,
};
use crate::protocol::{Malformed, encode, framing};
use crate::provider::mapped::{Binding, Origin};
use crate::receive::Filter;
use crate::rules::{Name, Rule, Rules};

/// How the rows of one description of a table are restated.
struct Plan {
    /// The Relation message that it was made for.
    message: Vec<u8>,
    /// The same message needs no second look at the provider's catalog.
    is_settled: bool,
    label: String,
    name: Name,
    /// What it took from the table's binding.
    basis: (Option<Name>, Vec<String>),
    rule: Rule,
    columns: Vec<(String, u32)>,
    outputs: Vec<(String, Origin)>,
    in_key: Vec<bool>,
    /// The encoded values of the constants, which come last.
    constants: Vec<u8>,
    /// Each of the provider's values stays as it is.
    keeps_values: bool,
    /// A column that is to be masked is missing, and so may be there under another name.
    is_in_doubt: bool,
    /// Its place in [`PENDING`], if its rows are.
    number: Option<u32>,
    run_as_owner: bool,
    projector: RefCell<Option<(Oid, Watch, Rc<Projector>)>>,
}

thread_local! {
    /// No pending message outlives its connection, and a process has one at a time.
    static PENDING: RefCell<Vec<Rc<Plan>>> = RefCell::default();
}

pub struct Translator {
    subscription: Subscription,
    bindings: Bindings,
    plans: FxHashMap<RelationId, Rc<Plan>>,
    excluded: FxHashSet<RelationId>,
    is_in_stream_block: bool,
    plain: Vec<u8>,
    restated: Vec<u8>,
}

impl Translator {
    /// `None` for a subscription with no mapping.
    pub fn new(subscription: &Subscription) -> Result<Option<Self>> {
        PENDING.take();
        if subscription.options.mapping.is_empty() {
            return Ok(None);
        }
        Ok(Some(Translator {
            subscription: subscription.clone(),
            bindings: bindings(subscription.id)?,
            plans: FxHashMap::default(),
            excluded: FxHashSet::default(),
            is_in_stream_block: false,
            plain: Vec::new(),
            restated: Vec::new(),
        }))
    }

    fn rules(&self) -> &Rules {
        &self.subscription.options.mapping
    }

    /// A table that was made again has that of its forerunner, until it is seen in the catalog.
    fn binding(&self, id: RelationId, name: &Name) -> Option<&Binding> {
        let by_name = || self.bindings.values().find(|it| it.table == *name);
        self.bindings.get(&id).or_else(by_name)
    }

    fn basis(&self, id: RelationId, name: &Name) -> (Option<Name>, Vec<String>) {
        let binding = self.binding(id, name);
        let earlier = self.plans.get(&id).and_then(|it| it.basis.0.as_ref());
        let bound = binding.map_or(earlier, |it| it.rule.as_ref());
        let own = Some(name).filter(|it| self.rules().tables.contains_key(*it));
        let is = |quality: fn(&Rule) -> bool| {
            move |name: &&Name| self.rules().tables.get(*name).is_some_and(quality)
        };
        // The binding has weighed the table's own rule against its relatives'.
        let rule = bound
            .filter(|_| binding.is_some_and(|it| it.table == *name))
            .or(own.filter(is(Rule::masks)))
            .or(bound.filter(is(Rule::masks)))
            .or(own)
            .or(bound.filter(|it| binding.is_some() || is(Rule::changes_columns)(it)));
        (
            rule.cloned(),
            binding
                .map(|it| it.unrepeatable.clone())
                .unwrap_or_default(),
        )
    }

    fn plan(&self, message: &[u8], relation: Relation, name: Name) -> Result<Plan> {
        let basis = self.basis(relation.id, &name);
        let rule = self.rules().rule(basis.0.as_ref());
        let sent: Vec<Column> = relation.columns().collect();
        let columns: Vec<_> = sent
            .iter()
            .map(|it| (text::from_server(it.name).into_owned(), it.type_oid))
            .collect();
        let is_settled = match self.bindings.get(&relation.id) {
            Some(known) => {
                let names = Vec::from_iter(columns.iter().map(|it| &it.0));
                check_sent_columns(&self.subscription, relation.id, &rule, known, &names)?
            }
            None => true,
        };
        let outputs = project(self.rules(), &rule, &columns)?;
        let in_key = |(name, origin): &(String, Origin)| match origin {
            Origin::Constant(_) => sent.iter().any(|it| it.in_key),
            _ => origin.replaces().is_some_and(|it| sent[it].in_key) && !basis.1.contains(name),
        };
        let mut constants = Vec::new();
        for value in self.rules().source.values() {
            encode::cell(&mut constants, Cell::Text(&text::to_server(value)));
        }
        // Without a part of a key that is not FULL, a change could find another's row.
        let lacks_key = !relation.has_full_identity
            && sent
                .iter()
                .zip(&columns)
                .any(|(it, (name, _))| it.in_key && rule.omit.contains(name));
        let hidden = self
            .binding(relation.id, &name)
            .into_iter()
            .flat_map(|it| &it.hidden);
        let mut expected = rule.omit.iter().chain(hidden.map(|it| &it.0));
        let is_in_doubt = expected.any(|name| columns.iter().all(|it| it.0 != *name));
        let is_pending = is_in_doubt || !rule.set.is_empty();
        let in_key = outputs.iter().map(|it| in_key(it) && !lacks_key).collect();
        Ok(Plan {
            message: message.to_vec(),
            is_settled,
            label: format!("{}.{}", name.0, name.1),
            keeps_values: !rule.masks(),
            number: is_pending.then(|| PENDING.with_borrow(Vec::len) as u32),
            run_as_owner: self.subscription.options.run_as_owner,
            projector: RefCell::default(),
            name,
            basis,
            rule,
            columns,
            outputs,
            in_key,
            constants,
            is_in_doubt,
        })
    }

    /// False for an excluded table.
    fn describe(&mut self, message: &[u8], relation: Relation) -> Result<bool> {
        let [schema, name] =
            [relation.schema, relation.name].map(|it| text::from_server(it).into_owned());
        if self.rules().excludes(&schema, &name) {
            self.excluded.insert(relation.id);
            return Ok(false);
        }
        self.excluded.remove(&relation.id);
        let local = self.rules().local_name(&schema, &name);
        if self
            .plans
            .get(&relation.id)
            .is_none_or(|it| it.message != message || !it.is_settled)
        {
            let plan = Rc::new(self.plan(message, relation, (schema, name))?);
            PENDING.with_borrow_mut(|all| all.extend(plan.number.map(|_| plan.clone())));
            self.plans.insert(relation.id, plan);
        }
        let plan = &self.plans[&relation.id];
        let sent: Vec<Column> = relation.columns().collect();
        let names: Vec<_> = plan
            .outputs
            .iter()
            .map(|it| text::to_server(&it.0))
            .collect();
        let columns = plan.outputs.iter().zip(&names).zip(&plan.in_key).map(
            |(((_, origin), name), &in_key)| match origin {
                Origin::Column(place) => Column {
                    name,
                    in_key,
                    ..sent[*place]
                },
                _ => Column {
                    name,
                    in_key,
                    type_oid: pgoutput::OWN_TEXT,
                    typmod: -1,
                },
            },
        );
        let [schema, name] = [&local.0, &local.1].map(|it| text::to_server(it));
        encode::relation(
            &mut self.restated,
            relation,
            [&schema, &name],
            &Vec::from_iter(columns),
        );
        Ok(true)
    }

    /// Fills `restated`, and returns false for a message that is to be left out.
    fn restate(&mut self, message: &[u8]) -> Result<bool> {
        self.restated.clear();
        match Message::parse(message)? {
            Message::Change(Change::Relation(relation)) => return self.describe(message, relation),
            Message::Change(Change::Row(id, _)) if self.excluded.contains(&id) => return Ok(false),
            Message::Change(Change::Row(id, change)) => {
                // Whoever applies it knows what to do about a table that was not described.
                let Some(plan) = self.plans.get(&id) else {
                    self.restated.extend_from_slice(message);
                    return Ok(true);
                };
                if let Some(number) = plan.number {
                    framing::begin_pending(&mut self.restated, number, message);
                }
                encode::row(&mut self.restated, id, change, |out, tuple, _| {
                    plan.keep(out, tuple)
                })?;
            }
            Message::Change(Change::Truncate {
                relations,
                restart_identity,
            }) => {
                let kept: Vec<RelationId> =
                    relations.filter(|id| !self.excluded.contains(id)).collect();
                encode::truncate(&mut self.restated, &kept, restart_identity);
                return Ok(!kept.is_empty());
            }
            _ => self.restated.extend_from_slice(message),
        }
        Ok(true)
    }
}

impl Filter for Translator {
    fn reload(&mut self) -> Result<bool> {
        self.bindings = bindings(self.subscription.id)?;
        let holds = |(&id, plan): (&RelationId, &Rc<Plan>)| {
            self.binding(id, &plan.name).is_none() || self.basis(id, &plan.name) == plan.basis
        };
        Ok(self.plans.iter().all(holds))
    }

    #[inline]
    fn pass<'a>(&'a mut self, message: &'a [u8]) -> Result<Option<&'a [u8]>> {
        match message.first() {
            Some(b'R' | b'I' | b'U' | b'D' | b'T') => {}
            tag => {
                self.is_in_stream_block =
                    tag == Some(&b'S') || (self.is_in_stream_block && tag != Some(&b'E'));
                return Ok(Some(message));
            }
        }
        if !self.is_in_stream_block {
            return Ok(self.restate(message)?.then_some(&self.restated));
        }
        let mut plain = std::mem::take(&mut self.plain);
        let subxid = pgoutput::unstream(message, &mut plain)?.unwrap_or_default();
        let is_kept = self.restate(&plain)?;
        self.plain = plain;
        if is_kept {
            self.restated.splice(1..1, subxid.to_be_bytes());
        }
        Ok(is_kept.then_some(&self.restated))
    }
}

impl Plan {
    /// Encodes all that needs no expression.
    #[inline]
    fn keep(&self, out: &mut Vec<u8>, tuple: Tuple) -> Result<()> {
        if tuple.width() != self.columns.len() {
            return Err(Malformed::Invalid("a row does not fit its table").into());
        }
        encode::width(out, self.outputs.len());
        if self.keeps_values {
            out.extend_from_slice(tuple.encoded());
        } else {
            let (mut cells, mut next) = (tuple.cells(), 0);
            for (_, origin) in &self.outputs {
                match *origin {
                    Origin::Column(place) => {
                        encode::cell(out, cells.nth(place - next).unwrap_or(Cell::Null));
                        next = place + 1;
                    }
                    Origin::Computed(_) => encode::cell(out, Cell::Unsent),
                    Origin::Constant(_) => {}
                }
            }
        }
        out.extend_from_slice(&self.constants);
        Ok(())
    }

    fn projector(&self, table: Oid) -> Result<Rc<Projector>> {
        if let Some((.., known)) = self
            .projector
            .borrow()
            .as_ref()
            .filter(|it| it.0 == table && it.1.is_quiet())
        {
            return Ok(known.clone());
        }
        let watch = Watch::new();
        watch.add(table);
        if self.is_in_doubt {
            let sql = "SELECT name FROM unnest($2) AS name
                       WHERE NOT EXISTS (SELECT FROM pg_attribute WHERE (attrelid, attname) = ($1, name::name))";
            let names: Vec<String> = self.outputs.iter().map(|it| it.0.clone()).collect();
            if let Some(stranger) = catalog::first::<String>(sql, &[&table, &names])? {
                return Err(failure!(
                    ERRCODE_UNDEFINED_COLUMN,
                    "If it was renamed, put its present name in the mapping. Then call inflow.resync_table.",
                    "a change of table \"{}\" lacks a column that the mapping masks, which may be \"{stranger}\"",
                    self.label
                ));
            }
        }
        let projector = Rc::new(Projector::new(
            &self.rule,
            &self.outputs,
            &self.columns,
            table,
            self.run_as_owner,
        )?);
        self.projector
            .replace(Some((table, watch, projector.clone())));
        Ok(projector)
    }
}

/// In place of a plan's number, for a row whose expression has failed.
const FAILED: u32 = u32::MAX;

fn plan_of(number: u32) -> Result<Rc<Plan>> {
    if number == FAILED {
        return Err(failure!(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "Mend the mapping if the log says that it is at fault, and call inflow.resync_table.",
            "the mapping has failed on a change that came while its table was copied"
        ));
    }
    let plan = PENDING.with_borrow(|all| all.get(number as usize).cloned());
    Ok(plan.ok_or(Malformed::Invalid("a change is of another connection"))?)
}

/// Whether finishing this pending message may read tables.
pub fn may_read(message: &[u8], table: Oid) -> Result<bool> {
    match framing::pending(message) {
        Some((number, ..)) => Ok(plan_of(number)?.projector(table)?.may_read()),
        None => Ok(false),
    }
}

/// The whole message for one that is pending, and bound for this local table. It needs a transaction.
pub fn finish(message: &[u8], table: Oid) -> Result<Option<Vec<u8>>> {
    let Some((number, raw, _)) = framing::pending(message) else {
        return Ok(None);
    };
    let Message::Change(Change::Row(id, change)) = Message::parse(raw)? else {
        return Err(Malformed::Invalid("only a row can be pending").into());
    };
    let plan = plan_of(number)?;
    let projector = plan.projector(table)?;
    let old: Vec<Cell> = match change {
        RowChange::Update { old: Some(old), .. } => old.cells().collect(),
        _ => Vec::new(),
    };
    let mut finished = Vec::new();
    encode::row(&mut finished, id, change, |out, tuple, is_old| {
        encode::width(out, plan.outputs.len());
        let is_wanted = |place: usize| !is_old || plan.in_key[place];
        projector.change(
            &Vec::from_iter(tuple.cells()),
            &old,
            is_wanted,
            |_, cell| encode::cell(out, cell),
        )
    })?;
    Ok(Some(finished))
}

/// Like [`finish`], for a backlog. The table's copy may make the change needless, so a failure is
/// stored in its place, with none of the provider's own values, and is raised only if it is applied.
pub fn finish_for_later(message: &[u8], table: Oid) -> Result<Option<Vec<u8>>> {
    match subtransaction(|| finish(message, table)) {
        Err(error) if ErrorClass::of(error.sqlstate()).is_lasting() => {
            crate::pg::backend::log::info(format!("pg_inflow puts off an error: {error}"));
            let Message::Change(Change::Row(id, change)) = Message::parse(message)? else {
                return Err(error);
            };
            let mut failed = Vec::new();
            framing::begin_pending(&mut failed, FAILED, &[]);
            encode::row(&mut failed, id, change, |out, tuple, _| {
                encode::width(out, tuple.width());
                tuple.cells().for_each(|_| encode::cell(out, Cell::Unsent));
                Ok::<_, Malformed>(())
            })?;
            Ok(Some(failed))
        }
        outcome => outcome,
    }
}
