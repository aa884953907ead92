"""What can happen in a situation. A new feature is a subclass of `Feature`, its actions, and a line here."""

from ..plan import Feature
from .batches import Batches
from .built_in import BuiltIn
from .faults import Crashes, Terminations
from .inboxes import Inboxes
from .migrating import Lagging, Migrating, SubscriberCrashes
from .moving import Moving
from .neighbours import FurtherDown, SecondSubscription
from .operator import Pauses, Recopies, Refreshes, Verifications
from .ranges import LargeTables
from .refusals import Collisions, Constraints
from .renames import Renames, Rotations, Swaps
from .subscriptions import Alterations, Settings, Subscribing
from .tables import Tables, Triggers
from .writes import Backlogs, EarlierRows, PendingWrites, Writes

FEATURES: list[type[Feature]] = [
    Settings,
    Tables,
    Triggers,
    Subscribing,
    Batches,
    SecondSubscription,
    Renames,
    Rotations,
    Swaps,
    Constraints,
    Collisions,
    EarlierRows,
    LargeTables,
    FurtherDown,
    BuiltIn,
    Inboxes,
    Writes,
    Backlogs,
    PendingWrites,
    Alterations,
    Pauses,
    Refreshes,
    Recopies,
    Verifications,
    Terminations,
    Crashes,
]

# These make seeds of their own, in which the schema never stands still.
MIGRATION_FEATURES: list[type[Feature]] = [Migrating, Lagging, Terminations, Crashes, SubscriberCrashes]

# And these, in which a whole database is moved.
MOVE_FEATURES: list[type[Feature]] = [Moving, Terminations, Crashes]
