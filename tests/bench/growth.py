"""What each item costs at ten times the size: CPU time, and the growth of the process's private memory."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from harness import Database, Link, Server

from .measure import Cost, cpu_of, private_megabytes

TRANSACTIONS = 3_000
TABLES = 500
EVENTS = 20_000

Costs = dict[str, Cost]


def cost_of(pid: int, work: Callable[[], object]) -> Cost:
    cpu, began = cpu_of(pid), time.monotonic()
    before = peak = private_megabytes(pid)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(work)
        while not running.done():
            peak = max(peak, private_megabytes(pid))
            time.sleep(0.01)
        running.result()
    return Cost(time.monotonic() - began, cpu_of(pid) - cpu, peak - before)


def cost_of_statement(database: Database, statement: str) -> Cost:
    with database.connect() as session:
        return cost_of(session.info.backend_pid, lambda: session.execute(statement.encode()))


@contextlib.contextmanager
def new_link(provider: Server, subscriber: Server) -> Iterator[Link]:
    link = Link(provider.new_database(), subscriber.new_database())
    yield link
    link.call("drop_subscription")
    link.source.drop()
    link.target.drop()


def hold(link: Link, count: int, *statements: str) -> None:
    link.source.run("SET synchronous_commit = off", *statements)
    link.target.until(f"SELECT last_value >= {count} FROM inflow.held_transaction_id_seq", seconds=600)
    link.until(f"quarantined = {count}")


def quarantine(
    provider: Server, subscriber: Server, count: int, rows: int = 1, local: str = "SELECT", **options: Any
) -> Costs:
    """Holds `count` transactions that update `rows` rows in turn, and replays them."""
    with new_link(provider, subscriber) as link:
        link.both("CREATE TABLE t (id int PRIMARY KEY, n int, fixed serial)")
        link.source.run(f"INSERT INTO t SELECT generate_series(0, {rows - 1}), 0")
        # Vacuumed while they are empty, the extension's tables get the plans that suit them least later.
        link.target.run("ALTER TABLE t ADD CONSTRAINT refuses CHECK (n >= 0)", local, "VACUUM ANALYZE")
        link.start(on_error="quarantine", **options)
        updates = f"""DO $$ BEGIN FOR i IN 1..{count} LOOP
            UPDATE t SET n = i WHERE id = i % {rows}; COMMIT; END LOOP; END $$"""
        holding = cost_of(link.status("pid"), partial(hold, link, count + 1, "UPDATE t SET n = -1", updates))
        link.target.run("ALTER TABLE t DROP CONSTRAINT refuses")
        replaying = cost_of_statement(link.target, link.statement("replay_quarantined"))
        link.assert_same("t")
        return {"Holding": holding, "Replaying": replaying}


def refuse(provider: Server, subscriber: Server, count: int) -> Costs:
    """Each transaction fails by itself."""
    with new_link(provider, subscriber) as link:
        link.both("CREATE TABLE t (id int PRIMARY KEY)")
        link.target.run("ALTER TABLE t ADD CHECK (id < 0)")
        link.start(on_error="quarantine")
        inserts = f"DO $$ BEGIN FOR i IN 1..{count} LOOP INSERT INTO t VALUES (i); COMMIT; END LOOP; END $$"
        return {"Refusing": cost_of(link.status("pid"), partial(hold, link, count, inserts))}


def create_tables(provider: Server, subscriber: Server, count: int) -> Costs:
    with new_link(provider, subscriber) as link:
        link.source.run(
            "SET synchronous_commit = off",
            f"""DO $$ BEGIN FOR i IN 1..{count} LOOP
                EXECUTE format('CREATE TABLE t%s (id int PRIMARY KEY, v text)', i); COMMIT; END LOOP; END $$""",
            "CREATE PUBLICATION pub FOR ALL TABLES",
        )
        create = link.statement("create_subscription", link.source.conninfo, "{pub}", create_tables=True, enabled=False)
        return {"Creating": cost_of_statement(link.target, create)}


def requeue(_provider: Server, subscriber: Server, count: int) -> Costs:
    database = subscriber.new_database()
    database.run(
        "CREATE EXTENSION pg_inflow; CREATE TABLE t (id int PRIMARY KEY, v text); SELECT inflow.enable_inbox('t')",
        f"INSERT INTO t SELECT i, repeat('x', 200) FROM generate_series(1, {count}) AS i",
    )
    columns = database.value(
        """SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute
        WHERE attrelid = 'inflow.event_inbox'::regclass AND attnum > 0 AND NOT attisdropped"""
    )
    database.run(
        f"""WITH died AS (DELETE FROM inflow.event_inbox RETURNING *)
        INSERT INTO inflow.dead_events ({columns}, inbox) SELECT *, 'inflow.event_inbox' FROM died"""
    )
    cost = cost_of_statement(database, "SELECT inflow.requeue_dead_events()")
    database.drop()
    return {"Requeuing": cost}


def compare(what: str, count: int, measure: Callable[[int], Costs]) -> Iterator[tuple[str, str]]:
    few, many = measure(count), measure(10 * count)
    for step, small in few.items():
        large = many[step]
        times = large.cpu / small.cpu / 10
        yield (
            f"{step} {10 * count:,} {what}, against {count:,}",
            f"{times:.2f}× the CPU time for each ({large.cpu / count * 1e5:.0f} µs); "
            f"{large.megabytes:.0f} MB against {small.megabytes:.0f}",
        )


def growth(provider: Server, subscriber: Server) -> Iterator[tuple[str, str]]:
    held = partial(quarantine, provider, subscriber)
    check, index = "ALTER TABLE t ADD CHECK (id >= 0)", "CREATE INDEX ON t (n); CREATE UNIQUE INDEX ON t (fixed)"
    slot = "SELECT pg_create_logical_replication_slot('growth_' || current_database(), 'pgoutput')"
    yield from compare("updates of one row", TRANSACTIONS, held)
    yield from compare("updates of five rows with a CHECK", TRANSACTIONS, partial(held, rows=5, local=check))
    yield from compare("updates of one row's indexed column", TRANSACTIONS, partial(held, local=index))
    with Server(subscriber.pg_config, shared_preload_libraries="pg_inflow", track_commit_timestamp="on") as tracking:
        tracked = partial(quarantine, provider, tracking, local=slot, on_conflict="apply_remote")
        yield from compare("updates of one row, with commit times, a policy and a slot", TRANSACTIONS, tracked)
    yield from compare("transactions", TRANSACTIONS, partial(refuse, provider, subscriber))
    yield from compare("tables", TABLES, partial(create_tables, provider, subscriber))
    yield from compare("dead events", EVENTS, partial(requeue, provider, subscriber))
