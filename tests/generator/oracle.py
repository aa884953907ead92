"""Plays a script, and judges its end.

At the end the rows are the provider's, or an error stands that a step of the script accounts for. Either way amcheck is
clean, the subscriptions can be dropped and leave nothing behind, and the logs hold no alarm.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import md5

import psycopg

from harness import Corruption, check_database, eventually, first_alarm

from .lab import PATIENCE, Lab, Session
from .schema import OTHER_SOURCE
from .script import Script
from .world import ACTIONS, Failure, Pair, Skip, Stop, Subscription, World

# A worker may disable itself, or hold one more transaction, for a cause that was removed a moment later.
LAST_TRIES = 3


@dataclass(frozen=True)
class Outcome:
    """With neither a failure nor an excuse, the rows were the provider's."""

    failure: str | None = None
    excuse: str | None = None
    detail: str = ""


def rows_of(session: Session, table: str, columns: str, condition: str = "true") -> Counter[str]:
    """Each row as text, with a character for each byte unless the database is in UTF-8. A long one ends in its hash."""
    query = f"""SELECT convert_to(ROW({columns})::text, getdatabaseencoding()), getdatabaseencoding() = 'UTF8'
        FROM {table} AS t WHERE {condition}"""
    rows = (row.decode("utf-8" if is_utf8 else "latin-1") for row, is_utf8 in session.rows(query))
    return Counter(row if len(row) <= 80 else f"{row[:50]}... {md5(row.encode()).hexdigest()[:12]}" for row in rows)


def require_equal(kind: str, table: str, expected: Counter[str], found: Counter[str]) -> None:
    def some(rows: Counter[str]) -> str:
        return " ".join([f"{rows.total()}", *sorted(rows)[:3]])

    if expected != found:
        raise Failure(kind, f"{table} lacks {some(expected - found)}; has extra {some(found - expected)}")


def compare(world: World, pair: Pair) -> None:
    table, local = pair.table, world.local_name(pair)
    expected: Counter[str] = Counter()
    for source in (world.source, *pair.other_sources):
        expected += rows_of(source, pair.provider_name, table.compared)
    found = rows_of(world.target, local, table.compared, f"code IS DISTINCT FROM {OTHER_SOURCE}")
    require_equal("wrong rows", local, expected, found)

    if pair.kept_rows is not None:
        left = world.target.value(f"SELECT count(*) FROM {local} WHERE code = {OTHER_SOURCE}")
        if left != pair.kept_rows:
            raise Failure("wrong rows", f"{local} has {left} of another source's {pair.kept_rows} rows")
    wrong = ["twice IS DISTINCT FROM id * 2"] * bool(table.generated)
    wrong += ["extra IS DISTINCT FROM 'local'"] * table.extra_column
    if wrong and (count := world.target.value(f"SELECT count(*) FROM {local} WHERE {' OR '.join(wrong)}")):
        raise Failure("wrong rows", f"{local} has {count} rows with a wrong value in a local column")


def drain(world: World, subscription: Subscription) -> Stop | None:
    """Does what the runbook says, until the subscription is current with an empty quarantine, or cannot be."""
    stop = None
    for _ in range(LAST_TRIES):
        if not world.status(subscription, "enabled")[0]:
            world.call(subscription, "enable_subscription")
        stop = world.settle(subscription)
        enabled, held = world.status(subscription, "enabled, quarantined")
        if enabled and (stop or not held):
            return stop
        if enabled:
            world.call(subscription, "replay_quarantined")
            query = "SELECT error_sqlstate, error_message, error_table::text FROM inflow.quarantine WHERE subscription = %s ORDER BY id"
            if not (entries := subscription.target.rows(query, [subscription.name])):
                return world.settle(subscription)
            sqlstate, message, table = entries[0]
            stop = Stop(sqlstate, f"in quarantine: {message}", table)
    return stop


def conclude(world: World) -> Outcome:
    world.finish_pending()
    for remedy in world.remedies:
        remedy()
    stops = [stop for subscription in world.subscriptions.values() if (stop := drain(world, subscription))]
    if excuses := [world.judge(stop) for stop in stops]:
        return Outcome(excuse=excuses[0], detail=stops[0].message)
    if prepared := world.local_prepared():
        raise Failure("left behind", f"prepared transaction {prepared[0]}, which the provider has finished")
    if world.subscriptions:
        for pair in world.pairs.values():
            compare(world, pair)
        for check in world.checks:
            check()
    return Outcome()


def perform(world: World, script: Script) -> Outcome:
    for step in script:
        try:
            ACTIONS[step.action](world, *step.arguments, **step.options)
        except Skip:
            continue
    return conclude(world)


def check_integrity(world: World) -> None:
    for session in world.subscriber.used():
        check_database(session.database)


def dismantle(world: World) -> None:
    world.finish_pending("ROLLBACK")
    for cleanup in reversed(world.cleanups):
        cleanup()
    world.roll_back_local_prepared()
    leftovers = """SELECT 'slot ' || slot_name FROM pg_replication_slots
        UNION ALL SELECT 'origin ' || roname FROM pg_replication_origin"""
    for site in (world.provider, world.subscriber):
        admin = site.admin
        try:
            # A temporary slot goes a moment after its connection.
            eventually(lambda: not admin.column(leftovers), seconds=world.patience / 4)  # noqa: B023
        except TimeoutError:
            raise Failure("left behind", ", ".join(admin.column(leftovers))) from None
        site.empty()


def check_logs(world: World) -> None:
    for site, start in world.log_starts.items():
        if alarm := first_alarm(site.server.log_text(start)):
            raise Failure("alarm", alarm)


def attempt(part: Callable[[], Outcome | None]) -> Outcome:
    try:
        return part() or Outcome()
    except Failure as failure:
        return Outcome(failure=failure.kind, detail=failure.detail)
    except Corruption as corruption:
        return Outcome(failure="corruption", detail=str(corruption))
    except psycopg.Error as error:
        return Outcome(failure=f"failed statement {error.sqlstate}", detail=" ".join(str(error).split()))


def play(lab: Lab, script: Script, patience: float = PATIENCE, log: Callable[[str], None] | None = None) -> Outcome:
    """`patience` is how many seconds make a stall. `log` gets what each server logged."""
    world = World(lab, patience)
    played = attempt(lambda: perform(world, script))
    integrity = attempt(lambda: check_integrity(world))
    dismantled = attempt(lambda: dismantle(world))
    logs = attempt(lambda: check_logs(world))
    if log:
        for site, start in world.log_starts.items():
            log(site.server.log_text(start))
    if dismantled.failure or logs.failure:
        lab.discard()
    # A crash explains whatever else went wrong, so it comes first.
    return next((outcome for outcome in (logs, played, integrity, dismantled) if outcome.failure), played)
