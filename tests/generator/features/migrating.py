"""An application migrates its schema while it writes, and `follow_schema` is left alone with that.

These features make seeds of their own. Their oracle is `agree`: the rows are the provider's, or become so once each
hint has been pasted, and so are those of a consumer that has seen only the inbox.
"""

from __future__ import annotations

import contextlib
import random
import re
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import psycopg

from harness import eventually

from ..lab import Session
from ..migrations import CHECK, MIGRATIONS, Catalog, definition, literal
from ..oracle import require_equal, rows_of
from ..plan import Feature
from ..script import Script, step
from ..world import Excuse, Failure, Skip, Subscription, World, action
from .subscriptions import create

# A migration can call for a stop for each of its tables, and another for each view.
MOST_HINTS = 12
CONSUMED = ("id", "part", "v")
PUBLISHED = """
    SELECT format('%I.%I', schemaname, tablename), to_jsonb(t) ->> 'rowfilter', ARRAY(
        SELECT quote_ident(attname) FROM pg_attribute WHERE attrelid = format('%I.%I', schemaname, tablename)::regclass
            AND attnum > 0 AND NOT attisdropped AND coalesce(to_jsonb(t) -> 'attnames' ? attname, true))
    FROM pg_publication_tables AS t
    UNION ALL
    SELECT oid::regclass::text, NULL, '{id, part, v}' FROM pg_class
    WHERE relkind = 'p' AND oid >= 16384 AND oid IN (SELECT inhparent FROM pg_inherits)"""
KEY = """SELECT ARRAY(SELECT attname::text FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey)
    WHERE indrelid = %s::regclass AND indisprimary ORDER BY 1)"""
INDEXES = """SELECT indisunique, ARRAY(SELECT quote_ident(attname) FROM pg_attribute
    WHERE attrelid = indrelid AND attnum = ANY (indkey) ORDER BY 1) FROM pg_index WHERE indrelid = %s::regclass"""


@dataclass
class Application:
    has_indexes: bool
    # Held by whoever needs the provider's rows to stand still.
    quiet: threading.Lock = field(default_factory=threading.Lock)
    # The local table that has an inbox, and the rows that its consumer holds.
    watched: int | None = None
    copy: Counter[tuple[Any, ...]] = field(default_factory=Counter)


APPLICATIONS: weakref.WeakKeyDictionary[World, Application] = weakref.WeakKeyDictionary()


def application(world: World) -> Application:
    world.subscription("main")
    return APPLICATIONS[world]


@contextlib.contextmanager
def unless_refused() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        if error.sqlstate is None or error.sqlstate.startswith(("42601", "57", "XX")):
            raise
        raise Skip from None


def change_rows(at: Catalog) -> None:
    table, third = at.table(), at.rng.randrange(3)
    values = "".join(f", {name} = {at.value(data_type)}" for name, data_type in at.columns(table))
    for statement in (
        f"INSERT INTO {table} {at.rows(table)}",
        f"UPDATE {table} SET v = 'w' || nextval('ids') {values} WHERE abs(id) % 3 = {third}",
        f"UPDATE {table} SET part = (part + 1) % 6 WHERE abs(id) % 11 = {third}",
        f"DELETE FROM {table} WHERE abs(id) % 7 = {third}",
    ):
        with contextlib.suppress(Skip), unless_refused():
            at.session.run(statement)


@action
def follow(world: World, all_tables: bool = False, by_root: bool = False, **options: Any) -> None:
    """Makes a plain and a partitioned table, and subscribes to them."""
    source = world.source
    source.run(
        f"""CREATE SEQUENCE ids; CREATE SCHEMA elsewhere; CREATE TYPE mood AS ENUM ('low', 'high'); CREATE TYPE home AS (f0 int, f1 int);
        {definition("one", False)}; {definition("two", True)};
        CREATE PUBLICATION pub FOR {"ALL TABLES" if all_tables else "TABLE one, two"} WITH (publish_via_partition_root = {by_root})"""
    )
    at = Catalog(source, random.Random(0), world.unused_name)
    source.run("; ".join(f"INSERT INTO {table} {at.rows(table)}" for table in ("one", "two") * 2))
    for session in (source, world.target):
        world.cleanups.append(
            partial(session.run, "SET LOCAL lock_timeout = 0; DROP SCHEMA IF EXISTS elsewhere CASCADE")
        )
    subscription = Subscription("main", source, world.target)
    create(world, subscription, create_tables=True, follow_schema=True, **options)
    world.subscriptions["main"] = subscription
    world.excuses["a stop with a hint"] = Excuse(["55000"])
    APPLICATIONS[world] = Application(has_indexes=bool(options.get("create_indexes")))
    world.remedies.append(lambda: agree(world))


@action
def watch(world: World, table: str) -> None:
    """A consumer takes a copy of the table, and from then on sees only its inbox."""
    state = application(world)
    with state.quiet:
        agree_quietly(world, state)
        with unless_refused():
            world.target.run(f"SELECT inflow.enable_inbox('{table}', '{{INSERT, UPDATE, DELETE, TRUNCATE}}')")
        state.watched = world.target.value("SELECT %s::regclass::oid", [table])
        state.copy = Counter(world.target.rows(f"SELECT {', '.join(CONSUMED)} FROM {table}"))
    world.cleanups.append(lambda: world.target.run("DELETE FROM inflow.event_inbox"))


@action
def build_views(world: World) -> None:
    """Two views here, one over the other, stand in the way of a change of type."""
    application(world)
    with unless_refused():
        world.target.run("CREATE VIEW inner_view AS SELECT a, b FROM one; CREATE VIEW outer_view AS TABLE inner_view")


@action
def add_checks(world: World) -> None:
    """Our tables get the provider's check, as from a dump of its schema."""
    state = application(world)
    with state.quiet:
        agree_quietly(world, state)
    for table in ("one", "two"):
        if world.source.value(
            "SELECT true FROM pg_constraint WHERE (conrelid, conname) = (to_regclass(%s), 'polite')", [table]
        ):
            with unless_refused():
                world.target.run(f"ALTER TABLE {table} ADD {CHECK}")


@action
def keep_writing(world: World) -> None:
    """Another session writes from now on, so that each migration falls between its transactions."""
    state, stop = application(world), threading.Event()
    session = Session(world.source.database, "SET lock_timeout = '30ms'")

    def write() -> None:
        at = Catalog(session, random.Random(0), world.unused_name)
        while not stop.wait(0.03):
            with state.quiet, contextlib.suppress(Skip, psycopg.Error):
                change_rows(at)
        session.close()

    def finish() -> None:
        stop.set()
        writer.join()

    writer = threading.Thread(target=write)
    writer.start()
    world.remedies.insert(0, finish)
    world.cleanups.append(finish)


@action
def churn(world: World, seed: int) -> None:
    application(world)
    change_rows(Catalog(world.source, random.Random(seed), world.unused_name))


@action
def migrate(world: World, kind: str, seed: int, at_once: bool = False) -> None:
    """Unless it is `at_once`, each statement commits by itself, with a write after it."""
    application(world)
    at = Catalog(world.source, random.Random(seed), world.unused_name)
    statements = MIGRATIONS[kind](at)
    for statement in ["; ".join(statements)] if at_once else statements:
        # The log of a replay then tells the story.
        note = f"DO $$ BEGIN RAISE LOG 'migrated: %', {literal(statement)}; END $$"
        with unless_refused():
            world.source.run(f"SET LOCAL lock_timeout = 0; {statement}; {note}")
        if not at_once and len(statements) > 1:
            change_rows(at)


@action
def fall_behind(world: World) -> None:
    world.call(world.subscription("main"), "disable_subscription")


@action
def go_on(world: World) -> None:
    world.call(world.subscription("main"), "enable_subscription")


@action
def agree(world: World) -> None:
    state = application(world)
    with state.quiet:
        agree_quietly(world, state)


def agree_quietly(world: World, state: Application) -> None:
    go_on(world)
    paste_hints(world, world.subscription("main"))
    published = world.source.column("SELECT format('%I.%I', schemaname, tablename) FROM pg_publication_tables")
    for table, row_filter, names in world.source.rows(PUBLISHED):
        # A column that could have been narrowed may stay wider here.
        types = dict(
            world.source.rows(
                "SELECT quote_ident(attname), format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = %s::regclass",
                [table],
            )
        )
        columns = ", ".join(names)
        narrowed = ", ".join(
            f"{name}::text::{types[name]}" if types[name].startswith("numeric") else name for name in names
        )
        require_equal(
            "wrong rows",
            table,
            rows_of(world.source, table, columns, row_filter or "true"),
            rows_of(world.target, table, narrowed),
        )
        theirs, ours = (side.value(KEY, [table]) for side in (world.source, world.target))
        # A column list may leave a part of the key out.
        if theirs != ours and (table not in published or {*theirs} <= {name.strip('"') for name in names}):
            raise Failure("wrong key", f"{table} has {ours} here, and {theirs} there")
        if state.has_indexes and table in published:
            here = world.target.rows(INDEXES, [table])
            for index in world.source.rows(INDEXES, [table]):
                if index not in here and set(index[1]) <= set(names):
                    raise Failure("missing index", f"{table} lacks one on {index[1]}")
    if state.watched:
        consume(world, state)


def paste_hints(world: World, subscription: Subscription) -> None:
    hintless = 0
    for _ in range(MOST_HINTS):
        # Each wait makes the worker look at the provider's catalog, which costs more than a longer one.
        if not (stop := world.settle(subscription, pause=0.4)):
            return
        (hint,) = world.status(subscription, "error_hint")
        if hint is None:
            # The error may have gone just now.
            if (hintless := hintless + 1) > 2:
                raise Failure(f"needless error {stop.sqlstate}", stop.message)
            continue
        if not (fix := re.match(r"Run this here, and the subscription goes on: (.*)", hint, re.DOTALL)):
            raise Failure(f"needless error {stop.sqlstate}", stop.message)
        try:
            world.target.run(fix[1])
            eventually(lambda: world.status(subscription, "error_hint") != (hint,), seconds=world.patience)  # noqa: B023
        except (psycopg.Error, TimeoutError) as error:
            raise Failure("useless hint", f"{stop.message}: {fix[1]}: {error}") from None
    raise Failure("stall", "each hint leads to another")


def consume(world: World, state: Application) -> None:
    events = "WITH taken AS (DELETE FROM inflow.event_inbox RETURNING *) SELECT operation, old_data, new_data FROM taken ORDER BY id"
    for operation, old, new in world.target.rows(events):
        if operation == "TRUNCATE":
            state.copy.clear()
        if old:
            state.copy[tuple(old[name] for name in CONSUMED)] -= 1
        if new:
            state.copy[tuple(new[name] for name in CONSUMED)] += 1
    table = world.target.value("SELECT %s::oid::regclass::text", [state.watched])
    rows = Counter(world.target.rows(f"SELECT {', '.join(CONSUMED)} FROM {table}"))
    if rows != state.copy:
        wrong = {row: count - rows[row] for row, count in (rows | state.copy).items() if state.copy[row] != rows[row]}
        raise Failure(
            "wrong events", f"the consumer of {table} differs in {len(wrong)} rows, such as {next(iter(wrong), '')}"
        )


class Migrating(Feature):
    weight, suits_built_in = 10, True

    def __init__(self, plan: Any) -> None:
        super().__init__(plan)
        # With few kinds, each seed meets the same things more than once.
        self.kinds = self.rng.sample(sorted(MIGRATIONS), self.rng.choice([3, 6, 12]))

    def subscribing(self) -> Script:
        chance = self.plan.chance
        options: dict[str, Any] = {name: True for name in ("all_tables", "by_root", "create_indexes") if chance(0.5)}
        rare = {"on_conflict": "apply_remote", "streaming": True, "two_phase": True, "format": "text"}
        options |= {name: value for name, value in rare.items() if chance(0.25)}
        script = [step("follow", **options)] + [step("watch", self.rng.choice(["one", "two"]))] * chance(0.6)
        script += [step("add_checks")] * ("drop_check" in self.kinds)
        return script + [step("build_views")] * chance(0.3) + [step("keep_writing")] * chance(0.4)

    def move(self) -> Script:
        seed = self.rng.randrange(1000)
        at_once = {"at_once": True} if self.plan.chance(0.5) else {}
        return [step("migrate", self.rng.choice(self.kinds), seed, **at_once)] + [
            step("churn", seed)
        ] * self.plan.chance(0.7)


class SubscriberCrashes(Feature):
    share, weight, suits_built_in = 0.2, 1.5, True

    def move(self) -> Script:
        return [step("crash", "subscriber")]


class Lagging(Feature):
    weight, suits_built_in = 4, True

    def move(self) -> Script:
        return [step(self.rng.choice(["fall_behind", "fall_behind", "go_on", "agree", "agree"]))]
