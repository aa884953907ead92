//! Telling how the two schemas differ.

use super::Mover;
use super::dump::Entry;
use super::plan::{Verdict, judge};
use super::schema::Dump;
use crate::catalog::migration::Phase;
use crate::catalog::subscription::Subscription;
use crate::ddl::diff;
use crate::ddl::diff::Difference;
use crate::error::Result;

impl Mover<'_> {
    pub(super) fn differences(&mut self) -> Result<Vec<Difference>> {
        let (theirs, ours) = (self.dump(&self.there)?, self.dump(&self.here)?);
        self.differences_between(&theirs, &ours)
    }

    /// An object that only we have is no difference, unless it came from the provider.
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
