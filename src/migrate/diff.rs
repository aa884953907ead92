//! Telling how the two schemas differ.

use super::Mover;
use super::dump::Entry;
use super::plan::{Record, Verdict, judge};
use super::schema::Dump;
use crate::catalog::migration::Phase;
use crate::catalog::subscription::Subscription;
use crate::ddl::diff;
use crate::ddl::diff::Difference;
use crate::error::Result;

/// Where `Restored` notes an object that only we had at the cut-over.
fn as_own(entry: &Entry) -> String {
    format!("own {}", entry.label)
}

impl Mover<'_> {
    /// What the application makes here afterwards can then be told from what was ours before.
    pub(super) fn note_own_objects(&mut self, theirs: &Dump, ours: &Dump) -> Result<()> {
        let (mut restored, there) = (self.restored()?, theirs.by_label());
        let own = ours
            .entries
            .iter()
            .filter(|it| !there.contains_key(&*it.label));
        restored.extend(own.map(|it| (as_own(it), Record::of_intent(it))));
        self.save_restored(&restored)
    }

    pub(super) fn differences(&mut self) -> Result<Vec<Difference>> {
        let (theirs, ours) = (self.dump(&self.there)?, self.dump(&self.here)?);
        self.differences_between(&theirs, &ours)
    }

    /// An object that only we have is no difference, unless it came from the provider or
    /// was made after the cut-over.
    pub(super) fn differences_between(
        &mut self,
        theirs: &Dump,
        ours: &Dump,
    ) -> Result<Vec<Difference>> {
        let (restored, here, there) = (self.restored()?, ours.by_label(), theirs.by_label());
        let mut found = Vec::new();
        let mut note = |entry: &Entry, difference: &str, fix| {
            found.push(Difference {
                object: entry.label.clone(),
                difference: difference.to_owned(),
                fix,
            });
        };
        if self.state()?.phase == Phase::CutOver {
            let is_known = |it: &Entry| {
                there.contains_key(&*it.label)
                    || restored.contains_key(&it.label)
                    || restored.contains_key(&as_own(it))
            };
            for own in ours.entries.iter().filter(|it| !is_known(it)) {
                let fix = format!("-- In the old database:\n{}", self.fix(Some(own), None)?);
                note(own, "is missing there", fix);
            }
        }
        for own in ours.entries.iter().rev() {
            if restored.contains_key(&own.label) && !there.contains_key(&*own.label) {
                note(own, "no longer exists there", self.fix(None, Some(own))?);
            }
        }
        for entry in &theirs.entries {
            let own = here.get(&*entry.label).copied();
            let difference = match judge(entry, own, restored.get(&entry.label)) {
                Verdict::Agrees => continue,
                Verdict::New if entry.is_last && !restored.contains_key(&entry.label) => continue,
                Verdict::New | Verdict::DroppedHere => "is missing here",
                Verdict::Outdated => "was changed there",
                Verdict::ChangedHere => "was changed here",
            };
            note(entry, difference, self.fix(Some(entry), own)?);
        }
        Ok(found)
    }
}

/// How the two schemas differ as a whole. It changes nothing.
pub fn differences(subscription: &Subscription) -> Result<Vec<Difference>> {
    let mut mover = Mover::connect(subscription)?;
    let mut found = mover.differences()?;
    if mover.state()?.phase == Phase::Streaming {
        found = with_those_of_tables(subscription, found)?;
    }
    Ok(found)
}

/// The subscription's own comparison has more to say of columns and keys, so it comes first. What it
/// would drop or add a second time is left out.
pub(super) fn with_those_of_tables(
    subscription: &Subscription,
    whole: Vec<Difference>,
) -> Result<Vec<Difference>> {
    let mut found = diff::list(subscription)?;
    found.retain(|it| it.object.starts_with("column ") || it.difference.starts_with("can refuse"));
    found.extend(whole);
    Ok(found)
}
