"""The inbox as a queue, beside the plain SKIP LOCKED loop, which keeps no order."""

from __future__ import annotations

import multiprocessing
import time
from statistics import median

import psycopg

from harness import Database, Server

from .others import Rows
from .workloads import ordinary, rows

LOOPS = {
    "ours": ("SELECT * FROM inflow.claim_events(100)", "SELECT inflow.ack_events(%s::int8[])"),
    "plain": (
        "SELECT * FROM inflow.event_inbox ORDER BY id LIMIT 100 FOR UPDATE SKIP LOCKED",
        "DELETE FROM inflow.event_inbox WHERE id = ANY (%s::int8[])",
    ),
}
STEADY_SECONDS = 60


def consume(conninfo: str, loop: str, until: float) -> int:
    """Until the inbox is empty, or with `until`, until then. It reads only the ids, so that Python's share is small."""
    (claim, acknowledge), handled = LOOPS[loop], 0
    with psycopg.connect(conninfo, options="-c synchronous_commit=off") as connection:
        while not until or time.time() < until:
            result = connection.execute(claim.encode()).pgresult
            assert result is not None
            ids = b",".join(result.get_value(row, 0) or b"" for row in range(result.ntuples))
            connection.execute(acknowledge.encode(), [f"{{{ids.decode()}}}"])
            connection.commit()
            handled += result.ntuples
            if not ids and not until:
                break
            time.sleep(0 if ids else 0.005)
    return handled


def filled(subscriber: Server, count: int) -> Database:
    db = subscriber.new_database()
    db.run(
        "CREATE EXTENSION pg_inflow", ordinary("source"), "SELECT inflow.enable_inbox('source')", rows(1000, "source")
    )
    # Events are multiplied in place, which is quicker than making a change for each.
    db.run(
        f"""INSERT INTO inflow.event_inbox (table_name, operation, new_data, row_key, row_hash)
            SELECT table_name, operation, new_data, row_key, row_hash # (n::int8 << 20)
            FROM inflow.event_inbox, generate_series(1, {count // 1000 - 1}) AS n""",
        "VACUUM ANALYZE",
    )
    return db


def draining(_provider: Server, subscriber: Server) -> Rows:
    template = filled(subscriber, 200_000)
    for workers in (1, 4):
        times: dict[str, list[float]] = {loop: [] for loop in LOOPS}
        with multiprocessing.Pool(workers) as pool:
            for loop in [*LOOPS] * 3:
                db = subscriber.new_database(f"TEMPLATE {template.name}")
                began = time.monotonic()
                assert sum(pool.starmap(consume, [(db.conninfo, loop, 0)] * workers)) == 200_000
                times[loop].append(time.monotonic() - began)
                db.drop()
        ours, plain = median(times["ours"]), median(times["plain"])
        yield (
            f"Draining 200,000 events, {workers} worker(s)",
            f"{ours:.2f} s; the plain loop {plain:.2f} s; {plain / ours:.2f}×",
        )


def claim_milliseconds(db: Database) -> str:
    times = []
    with db.connect() as connection:
        for _ in range(101):
            with connection.transaction():
                began = time.monotonic()
                ids = [row[0] for row in connection.execute("SELECT id FROM inflow.claim_events(100)")]
                times.append((time.monotonic() - began) * 1000)
                assert len(ids) == 100
                connection.execute("SELECT inflow.ack_events(%s::int8[])", [ids])
    return f"{median(times):.2f} ms; the first {times[0]:.0f} ms"


def claiming(_provider: Server, subscriber: Server) -> Rows:
    yield "A claim of 100, with 20,000 waiting", claim_milliseconds(filled(subscriber, 20_000))
    db = filled(subscriber, 2_000_000)
    yield "…with 2 million waiting", claim_milliseconds(db)
    db.run("UPDATE inflow.event_inbox SET hold = 'r', available_at = now() + '1 hour' WHERE id <= 1000000", "VACUUM")
    yield "…with the older half waiting for a retry", claim_milliseconds(db)
    db.drop()
    db = filled(subscriber, 120_000)
    db.run(
        "UPDATE inflow.event_inbox SET row_hash = 1 WHERE id <= 100000",
        "VACUUM",
        "SELECT inflow.fail_event(1, 'no', '1 hour')",
    )
    yield "…with 100,000 behind one blocked row", claim_milliseconds(db)


def steady_flow(_provider: Server, subscriber: Server) -> Rows:
    for loop in LOOPS:
        db, end = filled(subscriber, 1000), time.time() + STEADY_SECONDS
        with multiprocessing.Pool(1) as pool, db.connect() as old, db.connect() as producer:
            old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM source LIMIT 1")
            handled = pool.apply_async(consume, (db.conninfo, loop, end))
            for step in range(STEADY_SECONDS * 10):
                producer.execute(f"UPDATE source SET quantity = {step} WHERE id % 5 = {step % 5}".encode())
                time.sleep(max(0, end - STEADY_SECONDS + (step + 1) / 10 - time.time()))
            rate, size = (
                handled.get() / STEADY_SECONDS,
                db.value("SELECT pg_total_relation_size('inflow.event_inbox') >> 20"),
            )
        yield (
            f"2,000 events a second for a minute under an old snapshot, {loop}",
            f"{rate:,.0f} handled a second; {size} MB",
        )
