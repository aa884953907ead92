"""What can happen in a situation. A new feature is a subclass of `Feature`, its actions, and a line here."""

from ..plan import Feature
from .batches import Batches
from .built_in import BuiltIn
from .faults import Crashes, Terminations
from .inboxes import Inboxes
from .mapped import Mapped
from .migrating import Lagging, Migrating, SubscriberCrashes
from .moving import Moving
from .neighbours import FurtherDown, SecondSubscription
from .operator import Pauses, Recopies, Refreshes, Verifications
from .parallel import SeveralWorkers
from .publications import PublicationChanges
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
    SeveralWorkers,
    Alterations,
    PublicationChanges,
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

# And these, in which several providers are mapped into one table.
MAPPING_FEATURES: list[type[Feature]] = [Mapped, Terminations, Crashes]

SUITES = {"general": FEATURES, "migrations": MIGRATION_FEATURES, "moves": MOVE_FEATURES, "mappings": MAPPING_FEATURES}
