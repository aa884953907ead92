"""Changes that the subscriber refuses for a while: for a local constraint, or for a local row with the same key."""

from __future__ import annotations

import contextlib

import psycopg

from ..plan import Feature, Plan
from ..schema import Table
from ..script import Script, step
from ..world import Excuse, Skip, World, action
from .writes import change

CHECK_VIOLATION, UNIQUE_VIOLATION = "23514", "23505"
# Above every `id` that another write uses on the first provider.
COLLIDING = 5_000
COLLISION = "a local row with the provider's key"


def alter_local(world: World, table: str, clause: str) -> None:
    """It gives up on a lock, which a prepared transaction may hold until a later step."""
    local = world.local_name(world.pair(table))
    try:
        world.target.run(f"SET LOCAL lock_timeout = '150ms'; ALTER TABLE {local} {clause}")
    except psycopg.errors.LockNotAvailable:
        raise Skip from None


def reason(table: str) -> str:
    return f"a local constraint on {table}"


@action
def constrain(world: World, table: str) -> None:
    """Refuses a quarter of the values of `code`, until `unconstrain` or the end."""
    if reason(table) in world.excuses:
        raise Skip
    alter_local(world, table, "ADD CONSTRAINT picky CHECK (code % 4 <> 2) NOT VALID")
    world.excuses[reason(table)] = Excuse([CHECK_VIOLATION])

    def remedy() -> None:
        if reason(table) in world.excuses:
            world.catch_up()
            with contextlib.suppress(Skip):
                unconstrain(world, table)

    world.remedies.append(remedy)


@action
def unconstrain(world: World, table: str) -> None:
    if reason(table) not in world.excuses:
        raise Skip
    alter_local(world, table, "DROP CONSTRAINT picky")
    del world.excuses[reason(table)]


@action
def replay(world: World) -> None:
    # A replay would wait for the row locks of a prepared transaction, and the script has no other thread to end it.
    if world.has_pending():
        raise Skip
    world.request(world.subscription("main"), "replay_quarantined")


@action
def collide(world: World, table: str, id: int) -> None:
    """Inserts a row here, and then another with that key on the provider. The provider's is to win in the end."""
    subscription, pair = world.subscription("main"), world.pair(table)
    keyed = pair.table.key_on("local") in ("primary", "composite", "index", "full")
    if not keyed or pair.other_sources or not world.catch_up():
        raise Skip
    world.target.run(f"INSERT INTO {world.local_name(pair)} (id) VALUES ({id})")
    world.source.run(f"INSERT INTO {pair.provider_name} (id, code) VALUES ({id}, {id})")
    world.excuses[COLLISION] = Excuse([UNIQUE_VIOLATION])

    def remedy() -> None:
        if world.excuses.pop(COLLISION, None):
            world.call(subscription, "alter_subscription", on_conflict="apply_remote")

    world.remedies.append(remedy)


class Constraints(Feature):
    share, weight = 0.3, 1.5

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.table = self.rng.choice(plan.tables)
        # The quarantine has the most to get wrong where the identity is not all that tells rows apart.
        if plan.chance(0.5):
            key, unique = self.rng.choice([("full", ""), ("full", ""), ("primary", "immediate")])
            self.table = Table(f"t{len(plan.tables)}", ("text",), key=key, unique=unique)
            plan.tables.append(self.table)
        if plan.chance(0.8):
            plan.first_options["on_error"] = "quarantine"

    def subscribing(self) -> Script:
        return [step("wait"), step("constrain", self.table.name)]

    def move(self) -> Script:
        if self.plan.chance(0.5):
            # Single changes, so that some are held while others of the same table flow past them.
            writes = [step("write", change(self.plan, self.table, may_truncate=False, hot=0.9)) for _ in range(40)]
            return [step("constrain", self.table.name), *writes]
        return self.rng.choice(
            [
                [step("wait")],
                [step("replay")],
                [step("constrain", self.table.name)],
                [step("wait"), step("unconstrain", self.table.name), step("replay")],
            ]
        )


class Collisions(Feature):
    share, weight = 0.25, 1

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.id = COLLIDING
        # A conflict is hardest to settle on a local key that the provider does not have.
        if plan.chance(0.5):
            key = self.rng.choice(["none", "none", "keyless", "composite"])
            plan.tables.append(Table(f"t{len(plan.tables)}", ("text",), key=key, local_key="primary"))
        # The other policies may keep the local row, and then the sides differ by design.
        plan.options["on_conflict"] = ["error", "apply_remote"]
        if plan.chance(0.6):
            plan.first_options["on_conflict"] = "apply_remote"

    def move(self) -> Script:
        self.id += 1
        return [step("collide", self.rng.choice(self.plan.tables + self.plan.tables[-1:]).name, self.id)]
