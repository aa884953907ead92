"""The provider's tables change their names, so that a name and an OID no longer say the same."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import psycopg

from ..plan import Feature, Plan
from ..script import Script, step
from ..world import Excuse, Pair, Skip, World, action
from .tables import create_local

# When name and OID disagree, the subscriber does what the built-in would, or stops and says so.
UNCLEAR_IDENTITY = ("55000",)


def run_ddl(world: World, statements: str) -> None:
    world.finish_pending()
    # Only a copy can hold a lock now, and it ends by itself.
    world.source.run(f"SET LOCAL lock_timeout = 0; {statements}")


def subscribed(world: World, table: str) -> Pair:
    world.subscription("main")
    return world.pair(table)


@action
def rename(world: World, table: str, here_too: bool = False) -> None:
    """The table goes on feeding the same local one."""
    pair, new_name = subscribed(world, table), world.unused_name("renamed")
    run_ddl(world, f"ALTER TABLE {pair.provider_name} RENAME TO {new_name}")
    pair.provider_name = new_name
    if here_too:
        with contextlib.suppress(
            psycopg.errors.LockNotAvailable, psycopg.errors.DuplicateTable, psycopg.errors.UndefinedTable
        ):
            world.target.run(
                f"SET LOCAL lock_timeout = '150ms'; ALTER TABLE {world.local_name(pair)} RENAME TO {new_name}"
            )


@action
def rotate(world: World, table: str, archive: str) -> None:
    """The table is emptied and becomes `archive`, and a new one takes its name. Local tables go by their names."""
    pair = subscribed(world, table)
    world.pairs[archive] = Pair(pair.table, archive, create_local(world, world.target, pair.table, archive))
    new = pair.table.definition("provider", table, world.unused_name("identity"))
    run_ddl(world, f"TRUNCATE {table}; ALTER TABLE {table} RENAME TO {archive}; {new}")
    pair.kept_rows = None
    world.excuses[f"a rotation of {table}"] = Excuse(UNCLEAR_IDENTITY, about=[pair, world.pairs[archive]])

    def subscribe_the_archive() -> None:
        if not world.request(world.subscription("main"), "refresh_subscription"):
            del world.pairs[archive]

    world.remedies.append(subscribe_the_archive)


@action
def exchange(world: World, table: str, archive: str) -> None:
    """A table and its archive are emptied, and trade names."""
    world.pair(archive)
    renames = [(table, "between"), (archive, table), ("between", archive)]
    run_ddl(world, f"TRUNCATE {table}, {archive}; " + "; ".join(f"ALTER TABLE {a} RENAME TO {b}" for a, b in renames))


@action
def swap(world: World, table: str) -> None:
    """A copy of the table takes its place, as tools for changing a schema online do it."""
    pair, shadow = subscribed(world, table), world.unused_name("shadow")
    if pair.provider_name != table:
        raise Skip
    columns = ", ".join(["id", "code", *pair.table.payload])
    run_ddl(
        world,
        f"""{pair.table.definition("provider", shadow, world.unused_name("identity"))};
        INSERT INTO {shadow} ({columns}) SELECT {columns} FROM {table};
        DROP TABLE {table}; ALTER TABLE {shadow} RENAME TO {table}""",
    )
    # With `follow_schema` it is healed, and no other subscription speaks for the rows that were here before.
    pair.kept_rows = None
    world.excuses[f"a swap of {table}"] = Excuse(UNCLEAR_IDENTITY, about=[pair])


class NameChanges(Feature):
    """Each kind has a table to itself, since a table that is renamed and then replaced has no one right place."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.table = plan.claim("name changes", [table for table in plan.tables if not table.split])


class Renames(NameChanges):
    share, weight = 0.15, 1

    def move(self) -> Script:
        return [step("rename", self.table.name, here_too=self.plan.chance(0.4))] if self.table else []


class Rotations(NameChanges):
    share, weight = 0.15, 1.5

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.archive = ""
        # Following the schema renames local tables too, and then they do not go by their names.
        plan.options.pop("follow_schema", None)

    def move(self) -> Script:
        if not self.table:
            return []
        if not self.archive:
            self.archive = f"t{len(self.plan.tables)}"
            self.plan.archives.append(replace(self.table, name=self.archive))
            return [step("rotate", self.table.name, self.archive)]
        return [self.rng.choice([step("exchange", self.table.name, self.archive), step("refresh", "main")])]


class Swaps(NameChanges):
    share, weight = 0.15, 1

    def move(self) -> Script:
        return [step("swap", self.table.name)] if self.table else []
