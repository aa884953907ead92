//! Which side of a conflict wins.

use std::cmp::Ordering;

use crate::catalog::options::OnConflict;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::Table;
use crate::protocol::Micros;

/// Who wrote the local row.
#[derive(Clone, Copy)]
pub enum Author {
    /// This subscription did, or nobody knows.
    Provider,
    /// Somebody else did, and committed at this time.
    Other(Micros),
}

#[derive(Clone, Copy)]
pub struct Policy {
    pub on_conflict: OnConflict,
    /// Two servers that follow each other come to opposite values, so both keep the same row.
    pub provider_wins_ties: bool,
    pub is_two_way: bool,
    /// In a heal that has applied all changes up to its snapshot. A local write that is left has won.
    pub spares_local_writes: bool,
}

impl Policy {
    pub fn of(subscription: &Subscription, table: Option<&Table>) -> Self {
        let options = &subscription.options;
        let on_conflict = table.map_or(options.on_conflict, |it| options.policy_of(it));
        Policy {
            on_conflict,
            provider_wins_ties: subscription.provider_wins_ties,
            is_two_way: options.is_two_way(on_conflict),
            spares_local_writes: false,
        }
    }

    /// `remote_time` is `None` for a copied row, which has no commit time.
    pub fn remote_wins(self, local: Author, remote_time: Option<Micros>) -> bool {
        match (self.on_conflict, local) {
            (OnConflict::Error | OnConflict::ApplyRemote, _) => true,
            (OnConflict::KeepLocal, _) => false,
            // The provider's changes come in its commit order, whatever its clock says.
            (OnConflict::NewestWins, Author::Provider) => true,
            (OnConflict::NewestWins, Author::Other(_)) if self.spares_local_writes => false,
            (OnConflict::NewestWins, Author::Other(local_time)) => {
                match remote_time.map_or(Ordering::Equal, |time| time.cmp(&local_time)) {
                    Ordering::Greater => true,
                    Ordering::Less => false,
                    Ordering::Equal => self.provider_wins_ties,
                }
            }
        }
    }

    /// Whether an update of a row that is missing here becomes an insert.
    pub fn inserts_missing_rows(self) -> bool {
        matches!(
            self.on_conflict,
            OnConflict::ApplyRemote | OnConflict::NewestWins
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_policy_picks_its_side() {
        use Author::{Other, Provider};
        use OnConflict::*;
        // The last two say whether the remote row wins where the provider loses ties, and where it
        // wins them.
        for (case, (on_conflict, local, remote_time, expected)) in [
            (Error, Other(9), Some(1), [true, true]),
            (ApplyRemote, Other(9), Some(1), [true, true]),
            (KeepLocal, Other(1), Some(9), [false, false]),
            (KeepLocal, Provider, Some(9), [false, false]),
            (NewestWins, Other(1), Some(9), [true, true]),
            (NewestWins, Other(9), Some(1), [false, false]),
            (NewestWins, Other(5), Some(5), [false, true]),
            (NewestWins, Other(5), None, [false, true]),
            (NewestWins, Provider, Some(1), [true, true]),
        ]
        .into_iter()
        .enumerate()
        {
            let wins = [false, true].map(|provider_wins_ties| {
                let policy = Policy {
                    on_conflict,
                    provider_wins_ties,
                    is_two_way: false,
                    spares_local_writes: false,
                };
                policy.remote_wins(local, remote_time)
            });
            assert_eq!(wins, expected, "case {case}");
        }
    }
}
