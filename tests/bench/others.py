"""What is not a catch-up: latency, idling, verifying, and the Rust API. Each yields rows of a label and a result."""

from __future__ import annotations

import time
from collections.abc import Iterator
from statistics import median, quantiles

from harness import Database, Link, Server

from . import workloads
from .measure import cpu_of, private_megabytes
from .network import conninfo

Rows = Iterator[tuple[str, str]]


def seconds(database: Database, *statements: str) -> float:
    began = time.monotonic()
    database.run(*statements)
    return time.monotonic() - began


def delays(link: Link, count: int) -> list[float]:
    """Milliseconds from each commit's start on the provider until a reader here sees its row, at 500 a second."""
    found = []
    with link.source.connect() as writer, link.target.connect() as reader:
        writer.execute("TRUNCATE t")
        link.target.until("SELECT NOT EXISTS (TABLE t)")
        began = time.monotonic()
        for id in range(count):
            time.sleep(max(0, began + id / 500 - time.monotonic()))
            writer.execute(f"BEGIN; INSERT INTO t VALUES ({id})".encode())
            committing = time.monotonic()
            writer.execute("COMMIT")
            while not reader.execute("SELECT FROM t WHERE id = %s", [id], prepare=True).rowcount:
                pass
            found.append((time.monotonic() - committing) * 1000)
    return found


def latency(provider: Server, subscriber: Server) -> Rows:
    link = Link(provider.new_database(), subscriber.new_database())
    link.both(workloads.ordinary())
    link.start(connection=conninfo(link.source))
    ours, theirs = [], []
    for _ in range(10):
        ours += delays(link, 1000)
        link.call("release_subscription")
        theirs += delays(link, 1000)
        link.call("adopt_subscription")
    for label, place in (("median", 49), ("99th percentile", 98)):
        mine, other = (quantiles(each, n=100)[place] for each in (ours, theirs))
        yield f"Latency at 500 transactions a second, {label}", f"{mine:.2f} ms; built-in {other:.2f} ms"
    link.wait()
    pid = link.status("pid")
    before = cpu_of(pid)
    time.sleep(15)
    yield "CPU of an idle worker", f"{(cpu_of(pid) - before) / 15:.3%}"
    link.call("drop_subscription")


def verifying(provider: Server, subscriber: Server) -> Rows:
    link = Link(provider.new_database(), subscriber.new_database())
    link.both(workloads.ordinary())
    link.source.run(workloads.rows(1_000_000), "VACUUM ANALYZE t", "CREATE PUBLICATION pub FOR ALL TABLES")
    create = link.statement("create_subscription", conninfo(link.source), "{pub}")
    copy = seconds(link.target, create, link.statement("wait_until_current"))
    link.target.run("ANALYZE t")
    yield (
        "`verify` of a million equal rows",
        f"{seconds(link.target, link.statement('verify')):.2f} s; their copy {copy:.2f} s",
    )
    link.call("drop_subscription")


def writer(_provider: Server, subscriber: Server) -> Rows:
    db = subscriber.new_database()
    db.run("CREATE EXTENSION writer_bench", "CREATE TABLE t (id int8 PRIMARY KEY, n int, note text)")
    times: dict[tuple[str, bool], list[float]] = {}
    for way in ("writer", "spi") * 7:
        db.run("TRUNCATE t", "CHECKPOINT")
        for update in (False, True):
            times.setdefault((way, update), []).append(seconds(db, f"SELECT through_{way}({update}, 200000)"))
    for update, label in ((False, "inserts"), (True, "updates by key")):
        ours, spi = median(times["writer", update]), median(times["spi", update])
        yield f"`RelationWriter`, 200,000 {label}", f"{ours:.2f} s; a prepared statement {spi:.2f} s; {spi / ours:.1f}×"
    with db.connect() as session, session.transaction():
        session.execute("TRUNCATE t; SELECT through_writer(false, 1000); DELETE FROM t")
        before = private_megabytes(session.info.backend_pid)
        session.execute("SELECT through_writer(false, 500000), through_writer(true, 500000)")
        yield (
            "Memory after a million writes in one transaction",
            f"{private_megabytes(session.info.backend_pid) - before:+.1f} MB",
        )
