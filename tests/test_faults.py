"""Crashes at every named step, and streams that arrive damaged."""

import contextlib
import itertools
import random
import subprocess

import psycopg
import pytest

from conftest import SUBSCRIBER, watched
from harness import Link, Server, eventually
from proxy import Proxy
from support import crash_points, needs, one_by_one, slots


def test_pgbench_through_a_killed_worker_and_restarts_of_both_servers(own_link):
    link = own_link()
    provider, subscriber = link.source.server, link.target.server
    provider.program("pgbench", "-i", "-q", link.source.conninfo)
    subscriber.program("pgbench", "-i", "-I", "dtp", link.target.conninfo)
    link.target.run("SELECT inflow.enable_inbox(oid) FROM pg_class WHERE relname ~ '^pgbench' AND relkind = 'r'")
    link.source.run("CREATE PUBLICATION pub FOR ALL TABLES")

    def under_load(fault):
        with subprocess.Popen([provider.bin / "pgbench", "-n", "-T", "600", link.source.conninfo]) as load:
            history = "SELECT count(*) FROM pgbench_history"
            before = link.source.value(history)
            link.source.until(f"SELECT ({history}) > {before + 300}")
            try:
                fault()
                link.wait()
            finally:
                load.terminate()

    under_load(link.create)
    under_load(lambda: link.target.run("SELECT pg_terminate_backend(pid) FROM inflow.subscriptions"))
    under_load(subscriber.crash)
    under_load(provider.restart)
    link.source.until("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'pgbench'")
    link.assert_same("pgbench_accounts", "pgbench_branches", "pgbench_tellers", "pgbench_history")
    copied = link.target.value("SELECT rows_copied FROM inflow.tables WHERE relation = 'pgbench_history'::regclass")
    streamed = link.source.value("SELECT count(*) FROM pgbench_history") - copied
    events = "SELECT count(*), count(DISTINCT source_lsn) FROM inflow.event_inbox GROUP BY table_name"
    assert copied > 0 and link.target.rows(events) == [(streamed, streamed)] * 4


@pytest.fixture(scope="module")
def victim():
    with Server(**SUBSCRIBER, **{"inflow.batch_threshold": "64kB"}) as server:
        yield server


class Story:
    """A subscription's whole life, in which each crash point comes up. A table with no key shows a repeated change."""

    def __init__(self, provider, subscriber, point):
        self.link, self.point = Link(provider.new_database(), subscriber.new_database()), point
        self.events = 0

    def call(self, function, done="SELECT false", **options):
        """Tries until it works, or until `done` shows that it had worked before the crash."""
        eventually(lambda: self.link.target.value(done) or self.link.call(function, **options) or True)

    def write(self, *statements):
        before = self.link.source.value("SELECT count(*) FROM log")
        self.link.source.run(*statements)
        self.events += self.link.source.value("SELECT count(*) FROM log") - before

    def settle(self):
        self.call("wait_until_current")
        eventually(lambda: all(self.link.source.digest(t) == self.link.target.digest(t) for t in ("log", "other")))
        self.link.target.until(f"SELECT count(*) = {self.events} FROM inflow.event_inbox")

    def live(self):
        link, source, target = self.link, self.link.source, self.link.target
        link.both("CREATE TABLE log (n int); CREATE TABLE other (id int PRIMARY KEY, v text)")
        source.run(
            "INSERT INTO log VALUES (0)", "INSERT INTO other SELECT i, md5(i::text) FROM generate_series(1, 20000) i"
        )
        source.run("CREATE PUBLICATION pub FOR ALL TABLES")
        target.run(
            "SELECT inflow.enable_inbox('log')", "ALTER TABLE log ADD CONSTRAINT positive CHECK (n >= 0)", "CHECKPOINT"
        )
        target.run(f"ALTER DATABASE {target.name} SET synchronous_commit = on")
        in_batches = "batch" in self.point
        target.server.reload(**{"inflow.copy_range_size": "256kB" if "range" in self.point else "1GB"})
        with contextlib.suppress(psycopg.OperationalError):
            two_phase = source.server.major >= 15 and not in_batches
            link.create(streaming=not in_batches, two_phase=two_phase, on_error="quarantine")
        self.settle()
        if in_batches:
            self.call("disable_subscription")
            self.write(one_by_one(2000, "INSERT INTO log VALUES (i)"))
            self.call("enable_subscription")
        if self.point == "in_round":
            self.call("alter_subscription", apply_workers=3, enabled=False)
            self.write(one_by_one(5000, "INSERT INTO other VALUES (-i)"))
            self.call("enable_subscription")
        self.write(one_by_one(50, "INSERT INTO log VALUES (i)"), "INSERT INTO log SELECT generate_series(1, 15000)")
        self.write("BEGIN; INSERT INTO log VALUES (1); PREPARE TRANSACTION 'p'", "COMMIT PREPARED 'p'")
        self.settle()
        self.write("INSERT INTO log VALUES (-1)")
        target.until("SELECT count(*) = 1 FROM inflow.quarantine")
        eventually(lambda: target.run("ALTER TABLE log DROP CONSTRAINT IF EXISTS positive") or True)
        self.call("replay_quarantined")
        self.settle()
        source.until(
            f"SELECT confirmed_flush_lsn >= '{link.status('applied_lsn')}' FROM pg_replication_slots WHERE slot_name = '{link.name}'"
        )
        gone = "SELECT count(*) = 0 FROM inflow.subscriptions"
        if self.point in ("in_release", "in_adoption"):
            self.call("release_subscription", gone)
            self.write("INSERT INTO log VALUES (2)")
            self.call("adopt_subscription", "SELECT count(*) = 1 FROM inflow.subscriptions")
            self.settle()
        self.call("drop_subscription", gone)


# Those of a migration come up in test_migration.py.
POINTS = sorted(crash_points("src") - crash_points("src/migrate"))


@pytest.mark.parametrize("kill", ["worker", "server"])
@pytest.mark.parametrize("point", POINTS)
def test_a_crash_at_each_step_loses_repeats_and_leaves_nothing(provider, victim, point, kill):
    story = Story(provider, victim, point)
    if "prepare" in point:
        needs(15, story.link.source)
    if point == "in_round":
        needs(16, story.link.target)
    trap = victim.data / f"crash_at_{point}"
    trap.write_text(kill)
    with watched(victim):
        story.live()
    assert not trap.exists(), "the step was never reached"
    eventually(lambda: slots(story.link.source) == [])
    left = "SELECT roname FROM pg_replication_origin UNION ALL SELECT gid FROM pg_prepared_xacts UNION ALL SELECT name FROM pg_ls_tmpdir()"
    assert story.link.target.column(left) == []


def damage(rng, body):
    """Breaks a message's structure. A changed value cannot be told from a true one; TLS guards against that."""
    at = 25 if body[:1] == b"w" else 0
    return rng.choice([body[: rng.randrange(1, len(body))], body + b"\0", body[:at] + b"\xff" + body[at + 1 :]])


def test_a_damaged_stream_is_an_error_and_a_reconnect(link):
    rng, left = random.Random(1), [40]

    def tamper(body):
        if left[0] > 0 and len(body) > 1 and rng.random() < 0.02:
            left[0] -= 1
            return damage(rng, body)
        return body

    link.both("CREATE TABLE log (n int, v text); ALTER TABLE log REPLICA IDENTITY FULL")
    link.source.run(
        "INSERT INTO log SELECT i, 'copied' FROM generate_series(1, 100) i", "CREATE PUBLICATION pub FOR ALL TABLES"
    )
    with Proxy(link.source) as proxy:
        proxy.tamper = tamper
        link.create(proxy.conninfo)
        while left[0] > 0:
            link.source.run(
                one_by_one(20, "INSERT INTO log VALUES (i); UPDATE log SET v = 'x' WHERE n = i AND v IS NULL")
            )
            link.wait()
        link.assert_same("log")
        assert link.status("errors") >= 10
        link.call("drop_subscription")


def test_random_bytes_in_changes_never_crash_the_worker(link):
    rng = random.Random(2)

    def tamper(body):
        if body[:1] != b"w" or body[25:26] not in b"RIUD" or rng.random() < 0.9:
            return body
        at = rng.randrange(25, len(body))
        return body[:at] + rng.randbytes(1) + body[at + 1 :]

    link.both("CREATE TABLE t (id int PRIMARY KEY, n numeric, a text[], j jsonb, at timestamptz)")
    with Proxy(link.source) as proxy:
        link.start(connection=proxy.conninfo, on_conflict="apply_remote")
        proxy.tamper = tamper
        link.source.run(
            one_by_one(150, "INSERT INTO t VALUES (i, i / 7.0, '{a,b}', '[1]', now()); UPDATE t SET n = 0 WHERE id = i")
        )
        link.wait()
        proxy.tamper = lambda body: body
        assert link.status("errors") > 0
        link.call("resync_table", "t")
        link.assert_same("t")
        link.call("drop_subscription")


def test_a_lost_connection_blames_no_transaction(link):
    """Whoever saw its position in `error_lsn` might skip it."""
    inserts = itertools.count()

    def cut_once(body):
        if body[25:26] == b"I" and next(inserts) == 15000:
            raise ConnectionResetError
        return body

    link.both("CREATE TABLE log (v text)")
    link.target.run(
        """CREATE TABLE seen (lsn pg_lsn);
        CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO public.seen VALUES (NEW.source_lsn); RETURN NULL; END';
        CREATE TRIGGER see AFTER INSERT ON inflow.subscription_error FOR EACH ROW EXECUTE FUNCTION see();
        ALTER TABLE inflow.subscription_error ENABLE ALWAYS TRIGGER see"""
    )
    with Proxy(link.source) as proxy:
        link.start(connection=proxy.conninfo)
        proxy.tamper = cut_once
        link.source.run("INSERT INTO log SELECT repeat('x', 1000) FROM generate_series(1, 20000)")
        link.assert_same("log")
        assert link.target.column("SELECT lsn FROM seen") == [None]
        link.call("drop_subscription")


def test_a_silent_connection_is_given_up(own_link):
    link = own_link(subscriber={"wal_receiver_timeout": "1s"})
    link.both("CREATE TABLE log (n int)")
    with Proxy(link.source) as proxy:
        link.start(connection=proxy.conninfo)
        proxy.silence()
        link.source.run("INSERT INTO log VALUES (1)")
        link.assert_same("log")
        assert "has not answered" in link.target.server.log_text()


def test_a_crash_never_repeats_a_finished_copy(own_link):
    link = own_link(subscriber={"wal_writer_delay": "10s"})
    link.both("CREATE TABLE log (n int)")
    link.source.run("INSERT INTO log VALUES (1)")
    link.start()
    copied = link.target.rows("SELECT xmin::text FROM log")
    link.target.server.crash()
    link.source.run("INSERT INTO log VALUES (2)")
    link.assert_same("log")
    assert link.target.rows("SELECT xmin::text FROM log WHERE n = 1") == copied
    assert link.target.value("SELECT rows_copied FROM inflow.tables") == 1
