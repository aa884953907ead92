"""Other subscriptions: a second one that fills the same table, and one further down that follows the subscriber."""

from __future__ import annotations

import contextlib
from typing import Any

import psycopg

from ..oracle import require_equal, rows_of
from ..plan import Feature, Plan
from ..script import Script, step
from ..world import Failure, Skip, Subscription, World, action
from .subscriptions import create
from .tables import create_local
from .writes import REFUSED, SECOND, change


@action
def second_subscription(world: World, table: str, **options: Any) -> None:
    """Another database feeds the same local table, as a second shard would."""
    world.subscription("main")
    pair, source = world.pair(table), world.provider.session("second")
    source.run(pair.table.definition("provider", table, world.unused_name("identity")))
    source.run("CREATE PUBLICATION pub FOR ALL TABLES WITH (publish_via_partition_root)")
    subscription = Subscription("second", source, world.target)
    create(world, subscription, **options)
    world.subscriptions["second"] = subscription
    pair.other_sources.append(source)


@action
def write_second(world: World, statement: str) -> None:
    with contextlib.suppress(*REFUSED, psycopg.errors.UndefinedColumn):
        world.subscription("second").source.run(f"BEGIN; {statement}; COMMIT")


@action
def subscribe_further_down(world: World, **options: Any) -> None:
    """A third database follows the local tables, and must end with their rows."""
    world.subscription("main")
    target, pairs = world.subscriber.session("further_down"), list(world.pairs.values())
    if not pairs:
        raise Skip
    oids = [create_local(world, target, pair.table, pair.table.name) for pair in pairs]
    names = ", ".join(pair.table.name for pair in pairs)
    world.target.run(f"CREATE PUBLICATION pub FOR TABLE {names} WITH (publish_via_partition_root)")
    subscription = Subscription("further_down", world.target, target)
    create(world, subscription, **options)

    def check() -> None:
        if stop := world.settle(subscription):
            raise Failure(f"error further down {stop.sqlstate}", stop.message)
        for pair, oid in zip(pairs, oids, strict=True):
            name = target.value("SELECT %s::oid::regclass::text", [oid])
            ours = rows_of(world.target, world.local_name(pair), "t.*")
            require_equal("wrong rows further down", name, ours, rows_of(target, name, "t.*"))

    world.checks.append(check)


class SecondSubscription(Feature):
    share, weight = 0.2, 3

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.table = plan.claim("second subscription", plan.tables)
        plan.subscriptions += ["second"] * bool(self.table)

    def subscribing(self) -> Script:
        return [step("second_subscription", self.table.name, **self.plan.draw_options(0.3))] if self.table else []

    def move(self) -> Script:
        return [step("write_second", change(self.plan, self.table, base=SECOND)) for _ in range(3) if self.table]


class FurtherDown(Feature):
    share = 0.15

    def subscribing(self) -> Script:
        options = {"streaming": True} if self.plan.chance(0.5) else {}
        return [step("subscribe_further_down", **options)]
