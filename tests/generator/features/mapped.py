"""Up to three providers feed one table through a random mapping.

These features make seeds of their own. The oracle is the same mapping as a plain query on each provider. A value that
the mapping masks starts with SECRET, and must show nowhere here.
"""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import psycopg

from ..oracle import require_equal, rows_of
from ..plan import Feature, Plan
from ..script import Script, step
from ..world import Failure, Skip, Subscription, World, action
from .subscriptions import OPTIONS, create

SHARDS = {"main": "source", "east": "shard_east", "west": "shard_west"}
TABLES = """CREATE TABLE orders (id int PRIMARY KEY, name text, card text, big text, n int);
    ALTER TABLE orders ALTER big SET STORAGE EXTERNAL; CREATE TABLE audit (id int PRIMARY KEY, card text);
    CREATE PUBLICATION pub FOR ALL TABLES"""
WRITES = [
    """INSERT INTO orders SELECT i, 'Name ' || i, 'SECRET' || i, CASE WHEN i % 5 = 0 THEN repeat(md5(i::text), 99) END, i
       FROM generate_series({n} * 10, {n} * 10 + 30) AS i ON CONFLICT DO NOTHING""",
    "UPDATE orders SET n = nullif(n + 1, 7), name = name || '{n}' WHERE id % 3 = {n} % 3",
    "UPDATE orders SET card = 'SECRET again {n}' WHERE id % 4 = {n} % 4",
    "UPDATE orders SET big = repeat(md5('{n}'), 99) WHERE id % 9 = {n}",
    "UPDATE orders SET id = id + 1000 WHERE id % 7 = {n} % 7 AND id + 1000 NOT IN (SELECT id FROM orders)",
    "DELETE FROM orders WHERE id % 6 = {n} % 6",
    "INSERT INTO audit VALUES ({n}, 'SECRET') ON CONFLICT DO NOTHING",
]
EXPRESSIONS = {
    "id": ["id * 2", "-id"],
    "name": ["upper(name)", "name || ':' || n", "'fixed'::text"],
    "card": ["md5(card)", "right(card, 1)"],
    "size": ["length(name) + n"],
}


@dataclass(frozen=True)
class Rules:
    """`computed` has a local column's expression. `card` is omitted unless it is there."""

    computed: dict[str, str]
    schema: str = "public"
    table: str = "orders"
    amount: str = "n"
    has_source: bool = False

    @property
    def local_table(self) -> str:
        return f'"{self.schema}"."{self.table}"'

    def mapping(self, shard: str, is_excluded: bool = False) -> str:
        rule: dict[str, Any] = {"set": self.computed, "omit": ["card"] * ("card" not in self.computed)}
        rule |= {"into": self.local_table} if self.table != "orders" else {}
        rule |= {"rename": {"n": self.amount}} if self.amount != "n" else {}
        exclude = ["public.audit"] + ["public.orders"] * is_excluded
        mapping: dict[str, Any] = {"exclude": exclude, "tables": {"public.orders": rule}}
        mapping |= {"schemas": {"public": self.schema}} if self.schema != "public" else {}
        return json.dumps(mapping | ({"source": {"shard": shard}} if self.has_source else {}))

    def columns(self, shard: str) -> dict[str, str]:
        """Each local column, and its value in the provider's terms."""
        plain = {"id": "id", "name": "name", "big": "big", self.amount: "n"}
        return plain | self.computed | ({"shard": f"'{shard}'::text"} if self.has_source else {})


def rules_of(world: World) -> Rules:
    if not isinstance(world.mapping, Rules):
        raise Skip
    return world.mapping


def check(world: World) -> None:
    rules = rules_of(world)
    expected: Counter[str] = Counter()
    for name, shard in world.subscriptions.items():
        expected += rows_of(shard.source, "orders", ", ".join(rules.columns(name).values()))
        if any(any(row[2:]) for row in world.call(shard, "verify")):
            raise Failure("wrong verify", f"{name} is said to differ")
    local = ", ".join(f'"{column}"' for column in rules.columns(""))
    require_equal("wrong rows", rules.local_table, expected, rows_of(world.target, rules.local_table, local))
    stored = [rules.local_table, "inflow.conflict_log", "inflow.event_inbox", "inflow.subscription_error"]
    places = {table: str(world.target.column(f"SELECT t::text FROM {table} AS t")) for table in stored}
    places["the log"] = world.subscriber.server.log_text(world.log_starts[world.subscriber])
    if leaks := [place for place, text in places.items() if "SECRET" in text]:
        raise Failure("unmasked", leaks[0])


@action
def choose_mapping(world: World, **rules: Any) -> None:
    rules.setdefault("computed", {})
    world.mapping = Rules(**rules)
    world.cleanups.append(lambda: world.target.run('DROP SCHEMA IF EXISTS "Ware house" CASCADE'))
    world.checks.append(lambda: check(world))


@action
def add_shard(world: World, name: str, full: bool = False, **options: Any) -> None:
    rules = rules_of(world)
    if name in world.subscriptions or (world.subscriptions and not rules.has_source):
        raise Skip
    shard = Subscription(name, world.provider.session(SHARDS[name]), world.target)
    shard.source.run(f"{TABLES}; {WRITES[0].format(n=0)}" + "; ALTER TABLE orders REPLICA IDENTITY FULL" * full)
    create(world, shard, create_tables=True, mapping=rules.mapping(name), **options)
    world.subscriptions[name] = shard


@action
def shard_write(world: World, name: str, statement: str) -> None:
    with contextlib.suppress(psycopg.errors.LockNotAvailable):
        world.subscription(name).source.run(statement)


@action
def shard_call(world: World, name: str, function: str) -> None:
    options: dict[str, dict[str, Any]] = {
        "resync_table": {"relation": rules_of(world).local_table},
        "verify": {"repair": True, "timeout": "5 s"},
    }
    world.request(world.subscription(name), function, **options.get(function, {}))


@action
def remap(world: World, expression: str) -> None:
    rules = rules_of(world)
    world.mapping = rules = replace(rules, computed=rules.computed | {"name": expression})
    for name, shard in world.subscriptions.items():
        change_mapping(world, shard, rules.mapping(name))


@action
def write_while_excluded(world: World, name: str, statement: str) -> None:
    rules, shard = rules_of(world), world.subscription(name)
    change_mapping(world, shard, rules.mapping(name, is_excluded=True))
    shard_write(world, name, statement)
    change_mapping(world, shard, rules.mapping(name))


def change_mapping(world: World, shard: Subscription, mapping: str) -> None:
    # It is refused while changes wait for the table's copy.
    if not world.request(shard, "alter_subscription", mapping=mapping):
        world.call(shard, "enable_subscription")
        world.settle(shard)
        world.call(shard, "alter_subscription", mapping=mapping)


class Mapped(Feature):
    weight, suits_built_in = 10, True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        plan.options |= OPTIONS | {"format": ["auto", "text"]}
        plan.subscriptions = list(SHARDS)[: self.rng.randint(1, 3)]

    def before_subscribing(self) -> Script:
        choice, chance = self.rng.choice, self.plan.chance
        return [
            step(
                "choose_mapping",
                computed={column: choice(values) for column, values in EXPRESSIONS.items() if chance(0.3)},
                schema=choice(["public", "Ware house"]),
                table=choice(["orders", "Sales"]),
                amount=choice(["n", "The amount"]),
                has_source=len(self.plan.subscriptions) > 1 or chance(0.3),
            )
        ]

    def subscribing(self) -> Script:
        names, plan = self.plan.subscriptions, self.plan
        return [step("add_shard", name, full=plan.chance(0.2), **plan.draw_options(0.3)) for name in names]

    def move(self) -> Script:
        name, choice = self.rng.choice(self.plan.subscriptions), self.rng.choice
        functions = ["resync_table", "verify", "refresh_subscription", "disable_subscription", "enable_subscription"]
        moves = [
            step("shard_write", name, choice(WRITES).format(n=self.rng.randrange(9))),
            step("shard_write", name, "TRUNCATE orders, audit"),
            step("shard_call", name, choice(functions)),
            step("remap", choice(EXPRESSIONS["name"])),
            step("write_while_excluded", name, choice(WRITES).format(n=self.rng.randrange(9))),
            step("wait"),
        ]
        return self.rng.choices(moves, [14, 1, 3, 1, 1, 3])
