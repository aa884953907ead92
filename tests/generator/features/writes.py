"""The provider's transactions: small and huge, with savepoints, rolled back, left open and prepared."""

from __future__ import annotations

import contextlib

import psycopg

from ..plan import Feature, Plan
from ..schema import VALUES, Table
from ..script import Script, Step, step
from ..world import Skip, World, action

# Enough rows to pass the provider's 64 kB for decoding.
HUGE = 500
# The rows of a second provider start here, in `id` and in `code`, so that the two never meet.
SECOND = 10_000
# The provider may refuse a write for a constraint, or for a pending transaction's lock. Then it never happened.
REFUSED = (psycopg.IntegrityError, psycopg.errors.LockNotAvailable)


@action
def write(world: World, *statements: str, end: str = "commit") -> None:
    """One transaction. `end` is commit, rollback, prepare, or open, which goes on with the one that is open."""
    present = []
    for statement in statements:
        with contextlib.suppress(Skip):
            present.append(world.with_present_names(statement))
        for name, pair in world.pairs.items():
            if statement == f"TRUNCATE {name}":
                pair.kept_rows = None
    session = world.provider.session("source", int(end == "open"))
    ending = {"open": "", "prepare": f"PREPARE TRANSACTION '{world.unused_name('gid')}'"}.get(end, end)
    # A column that shrinking took from the table is missing for the statement.
    with contextlib.suppress(*REFUSED, psycopg.errors.UndefinedColumn):
        session.run("; ".join(["BEGIN", *present, ending]))


@action
def finish(world: World, verb: str) -> None:
    """Commits or rolls back all that is open or prepared."""
    world.finish_pending(verb)


def change(plan: Plan, table: Table, *, base: int = 0, may_truncate: bool = True, hot: float = 0.5) -> str:
    """A statement that seldom fails. The share `hot` of them meet in four rows, since faults lie where changes meet."""
    rng, name = plan.rng, table.name
    a, b, code = (base + rng.randrange(4 if plan.chance(hot) else 20) for _ in range(3))
    values = {column: rng.choice([*VALUES[type], "NULL"]) for column, type in table.payload.items()}
    column, value = rng.choice([*values.items(), ("code", "NULL")])
    # A large value in every row of a huge transaction would cost more than all the rest of the seed.
    small = "NULL" if "large" in value else value
    free = f"UPDATE {name} SET code = NULL WHERE code = {code}; " * bool(table.unique and table.key != "none")
    row = ", ".join([f"{a}", f"{code}", *values.values()])
    absent = f"NOT EXISTS (SELECT FROM {name} WHERE id = {{}})"
    bulk = f"generate_series({base + 100}, {base + 99 + HUGE}) i"

    insert = f"INSERT INTO {name} ({', '.join(['id', 'code', *values])}) SELECT {row}"
    weights = {
        f"{free}{insert} WHERE {absent.format(a)}": 36.0,
        f"INSERT INTO {name} (id) SELECT i FROM {bulk} EXCEPT SELECT id FROM {name} ORDER BY 1": 1.5,
    }
    if table.key in ("keyless", "none") and table.local_key in ("same", "none") and not table.unique:
        weights[f"INSERT INTO {name} SELECT * FROM {name} WHERE id = {a} LIMIT 1"] = 8
    if table.key != "none":
        weights |= {
            f"UPDATE {name} SET {column} = {value} WHERE id = {a}": 25,
            f"{free}UPDATE {name} SET code = {code} WHERE id = {a}": 15,
            f"UPDATE {name} SET id = {b} WHERE id = {a} AND {absent.format(b)}": 8,
            f"DELETE FROM {name} WHERE id = {a}": 12,
            f"UPDATE {name} SET {column} = {small} WHERE id >= {base + 100}": 1,
            f"DELETE FROM {name} WHERE id >= {b + 100}": 1.5,
            f"SAVEPOINT s; DELETE FROM {name}; ROLLBACK TO s": 1.5,
            f"SAVEPOINT s; DELETE FROM {name} WHERE id = {a}; RELEASE s": 2,
        }
    weights[f"SAVEPOINT s; INSERT INTO {name} (id) SELECT i + {HUGE} FROM {bulk}; ROLLBACK TO s"] = 1.5
    if table.key == "deferrable":
        weights[f"UPDATE {name} SET id = {2 * base + 3} - id WHERE id < {base + 4}"] = 10
    if table.unique == "deferrable" and table.key != "none":
        weights[f"UPDATE {name} SET code = {2 * base + 3} - code WHERE code < {base + 4}"] = 10
    # A TRUNCATE is the provider's word for the whole local table, and so takes a second provider's rows too.
    if may_truncate and plan.claimed.get(name) != "second subscription":
        weights[f"TRUNCATE {name}"] = 1.5
    return rng.choices(list(weights), list(weights.values()))[0]


def transaction(plan: Plan, *, may_truncate: bool = True, **options: str) -> Step:
    many = len(plan.tables) > 10 and plan.chance(0.2)
    tables = plan.tables if many else plan.rng.choices(plan.tables + plan.archives, k=plan.rng.choice([1, 1, 2, 3, 8]))
    return step("write", *(change(plan, table, may_truncate=may_truncate) for table in tables), **options)


class EarlierRows(Feature):
    """Rows for the first copy."""

    share = 0.6

    def before_subscribing(self) -> Script:
        return [transaction(self.plan) for _ in range(4)]


class Writes(Feature):
    weight, suits_built_in = 10, True

    def move(self) -> Script:
        if self.plan.chance(0.04):
            return [transaction(self.plan, end="rollback")]
        return [transaction(self.plan) for _ in range(self.rng.randrange(1, 4))]


class Backlogs(Feature):
    """Transactions that arrive together, and so are grouped."""

    share, weight, suits_built_in = 0.6, 0.8, True

    def move(self) -> Script:
        writes = [transaction(self.plan) for _ in range(self.rng.randrange(5, 25))]
        return [step("disable", "main"), *writes, step("enable", "main")]


class PendingWrites(Feature):
    share, weight, suits_built_in = 0.4, 4, True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        if "two_phase" in plan.options and plan.chance(0.5):
            plan.first_options["two_phase"] = True

    def move(self) -> Script:
        if self.plan.chance(0.45):
            return [step("finish", self.rng.choice(["COMMIT", "COMMIT", "ROLLBACK"]))]
        # A pending TRUNCATE would block the operator's next call, and the script has no other thread to end it.
        return [transaction(self.plan, may_truncate=False, end=self.rng.choice(["prepare", "open"]))]
