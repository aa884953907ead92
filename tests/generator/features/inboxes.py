"""An inbox on a local table, whose consumer must end with that table's rows."""

from __future__ import annotations

from collections import Counter

import psycopg

from ..oracle import require_equal
from ..plan import Feature, Plan
from ..script import Script, step
from ..world import Failure, Skip, World, action

# A row as its hash, and as JSON of the time zone in which it is read, whoever wrote it.
AS_READ = "md5(to_jsonb(jsonb_populate_record(NULL::{table}, {json}))::text)"


@action
def attach_inbox(world: World, table: str, ordered: bool) -> None:
    """Attaches an inbox and fills it with the present rows, in one transaction."""
    world.subscription("main")
    # The inboxes of earlier seeds are still there.
    pair, inbox = world.pair(table), world.target.value("SELECT 'box_' || count(*) FROM inflow.inboxes")
    if world.has_pending() or world.local_prepared():
        raise Skip
    name, box = world.local_oid(pair), f"inbox => 'inflow.{inbox}'"
    order_by = "'{code}'" if ordered else "NULL"
    options = f"'{{INSERT,UPDATE,DELETE,TRUNCATE}}', initial_copy => true, order_by => {order_by}"
    try:
        world.target.run(
            f"""SELECT inflow.create_inbox('{inbox}'); SELECT inflow.enable_inbox('{name}', {options}, {box});
                SELECT inflow.backfill_inbox('{name}', {box})"""
        )
    except (psycopg.errors.ObjectNotInPrerequisiteState, psycopg.errors.DeadlockDetected):
        raise Skip from None
    world.checks.append(lambda: consume(world, world.local_name(pair), f"inflow.{inbox}"))


def consume(world: World, table: str, inbox: str) -> None:
    named = f"SELECT source, source_lsn, source_index FROM {inbox} WHERE source_index IS NOT NULL"
    if twice := world.target.rows(f"{named} GROUP BY 1, 2, 3 HAVING count(*) > 1"):
        raise Failure("wrong events", f"several have the name {twice[0]}")
    old, new = (AS_READ.format(table=table, json=side) for side in ("old_data", "new_data"))
    # The events of one claim are independent, so they are taken backwards.
    take = f"""SELECT operation, {old}, {new}, inflow.ack_events(ARRAY[id], '{inbox}', ARRAY[receipt])
        FROM inflow.claim_events(100000, '1 hour', '{inbox}') ORDER BY id DESC"""
    rows: Counter[str] = Counter()
    while events := world.target.rows(take):
        for operation, before, after, _ in events:
            if operation == "TRUNCATE":
                rows.clear()
            if operation in ("UPDATE", "DELETE"):
                if not rows[before]:
                    raise Failure("wrong events", f"an {operation} of {table} comes before its row")
                rows[before] -= 1
            if operation in ("INSERT", "UPDATE", "SNAPSHOT"):
                rows[after] += 1
    stored = world.target.column(f"SELECT {AS_READ.format(table=table, json='to_jsonb(t)')} FROM {table} AS t")
    require_equal("wrong events", table, Counter(stored), +rows)


class Inboxes(Feature):
    share, weight = 0.25, 0.5

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        # A TRUNCATE of one partition is not logged.
        self.tables = [table for table in plan.tables if not table.split]

    def move(self) -> Script:
        if not self.tables:
            return []
        return [step("attach_inbox", self.rng.choice(self.tables).name, self.plan.chance(0.3))]

    def subscribing(self) -> Script:
        return [step("wait"), *self.move()]
