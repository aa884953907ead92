"""Moving a whole database: the outage of a cut-over, and the time beside a dump and a restore."""

from __future__ import annotations

import shutil
import subprocess
import threading
import time
from statistics import median

import psycopg

from harness import Link, Server, eventually

from .network import Site, conninfo, inside
from .others import Rows, seconds

ROUNDS = 3
# About 450 MB in pgbench's tables, and as much again in four of another shape with two more indexes each.
SCALE = 30
ORDERS = """CREATE TABLE orders_{0} (id bigint PRIMARY KEY, buyer int, at timestamptz, total numeric, note text);
    INSERT INTO orders_{0} SELECT i, hashint4(i) % 50000, now() - i * interval '1 s', i / 7.0, md5(i::text)
    FROM generate_series(1, 500000) AS i;
    CREATE INDEX ON orders_{0} (buyer); CREATE INDEX ON orders_{0} (at)"""


def by_dump(link: Link) -> float:
    server, directory = link.target.server, link.target.server.home / "dump"
    prefix = inside(server.namespace) if isinstance(server, Site) and server.namespace else None
    dump = ["-Fd", "-Z0", "--no-sync", "-j2", "-f", str(directory), conninfo(link.source)]
    began = time.monotonic()
    if prefix:
        subprocess.run(
            [*prefix, "env", f"HOME={server.home}", server.bin / "pg_dump", *dump], cwd=server.home, check=True
        )
    else:
        server.program("pg_dump", *dump)
    server.program("pg_restore", "-j2", "-d", link.target.conninfo, directory)
    server.program("vacuumdb", "--analyze-only", "-j2", link.target.conninfo)
    elapsed = time.monotonic() - began
    shutil.rmtree(directory)
    return elapsed


def by_migration(link: Link) -> float:
    start = link.statement("migrate", conninfo(link.source), set_replica_identity=True)
    return seconds(link.target, start, link.statement("wait_until_current", "1 hour"))


def outage(link: Link) -> float:
    """The longest time between two commits of a client that tries both databases in turn, while pgbench runs."""
    commits: list[float] = []
    sides, stop = [side.as_user("app") for side in (link.source, link.target)], threading.Event()

    def write() -> None:
        while not stop.is_set():
            try:
                with sides[0].connect() as session:
                    while not stop.wait(0.005):
                        session.execute("UPDATE pgbench_tellers SET filler = 'seen' WHERE tid = 1")
                        commits.append(time.monotonic())
            except psycopg.Error:
                sides.reverse()
                time.sleep(0.005)

    writer = threading.Thread(target=write)
    load = [str(link.source.server.bin / "pgbench"), "-n", "-c4", "-T600", sides[0].conninfo]
    with subprocess.Popen(load, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as pgbench:
        writer.start()
        try:
            eventually(lambda: len(commits) > 500)
            link.call("cut_over", fall_back=link.target.conninfo)
            ended = time.monotonic()
            eventually(lambda: commits[-1] > ended)
        finally:
            stop.set()
            writer.join()
            pgbench.terminate()
    return max(later - earlier for earlier, later in zip(commits, commits[1:], strict=False))


def moving(provider: Server, subscriber: Server) -> Rows:
    source = provider.new_database()
    provider.program("pgbench", "-i", "-q", f"-s{SCALE}", source.conninfo)
    source.run(*map(ORDERS.format, range(4)), "VACUUM ANALYZE", "CHECKPOINT")
    subscriber.configure(wal_level="logical")
    subscriber.restart()
    for server in (provider, subscriber):
        server.database("postgres").run("CREATE ROLE app LOGIN")
    source.run("GRANT ALL ON ALL TABLES IN SCHEMA public TO app")
    size = source.value("SELECT pg_size_pretty(pg_database_size(current_database()))")
    dumps, moves, outages = [], [], []
    for _ in range(ROUNDS):
        restored, link = (Link(source, subscriber.new_database()) for _ in range(2))
        dumps.append(by_dump(restored))
        restored.target.drop()
        moves.append(by_migration(link))
        outages.append(outage(link))
        link.call("finish_migration")
        link.target.drop()
        provider.database("postgres").run(f"ALTER DATABASE {source.name} RESET ALL")
    subscriber.configure(wal_level="replica")
    subscriber.restart()
    ours, theirs = median(moves), median(dumps)
    yield (
        f"Moving a database of {size}",
        f"{ours:.1f} s; `pg_dump -j2`, `pg_restore -j2` and `ANALYZE` {theirs:.1f} s; {theirs / ours:.2f}×",
    )
    yield "The write outage of a cut-over under pgbench", f"{median(outages):.2f} s; at most {max(outages):.2f} s"
