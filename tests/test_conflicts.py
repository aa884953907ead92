"""Conflicts, and the quarantine."""

import random

import pytest

from harness import Link, eventually
from support import TABLE, fails, needs, one_by_one, repeatedly

UNIQUE = "CREATE TABLE t (id int PRIMARY KEY, v text UNIQUE)"
CONFLICTS = "SELECT kind || ' ' || resolution FROM inflow.conflicts ORDER BY id"
TRACKED = {"track_commit_timestamp": "on"}


@pytest.mark.parametrize(
    "policy, rows, resolution",
    [
        ("apply_remote", [(1, "a"), (2, "b"), (3, "c"), (5, "x"), (6, "y")], "apply_remote"),
        ("keep_local", [(1, "mine"), (3, "mine too"), (6, "f"), (91, "b"), (92, "c"), (93, "y")], "keep_local"),
    ],
)
def test_a_policy_settles_each_kind_of_conflict(link, policy, rows, resolution):
    link.both(UNIQUE)
    link.source.run("INSERT INTO t VALUES (5, 'e'), (6, 'f'), (7, 'g')")
    link.start(on_conflict=policy)
    link.target.run(
        "INSERT INTO t VALUES (1, 'mine'), (91, 'b'), (3, 'mine too'), (92, 'c'), (93, 'y'); DELETE FROM t WHERE id IN (5, 7)"
    )
    link.backlog(
        "INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')",
        "UPDATE t SET v = 'x' WHERE id = 5",
        "UPDATE t SET v = 'y' WHERE id = 6",
        "DELETE FROM t WHERE id = 7",
    )
    link.wait()
    missing = "apply_remote" if policy == "apply_remote" else "skip"
    kinds = [f"insert_exists {resolution}"] * 2 + [f"multiple_unique_conflicts {resolution}"] * 2
    assert link.target.column(CONFLICTS) == [
        *kinds,
        f"update_missing {missing}",
        f"update_exists {resolution}",
        "delete_missing skip",
    ]
    assert link.target.rows("TABLE t ORDER BY id") == rows and link.status("ARRAY[conflicts, errors]") == [7, 0]
    assert link.target.rows("SELECT local_row, remote_row FROM inflow.conflicts ORDER BY id")[0] == (
        {"id": 1, "v": "mine"},
        {"id": 1, "v": "a"},
    )


def test_a_missing_row_is_not_made_from_an_update_that_lacks_a_column(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int, body text)")
    link.source.run("INSERT INTO t SELECT 1, 0, string_agg(md5(i::text), '') FROM generate_series(1, 500) i")
    link.start(on_conflict="apply_remote")
    link.target.run("DELETE FROM t")
    link.source.run("UPDATE t SET n = 1")
    link.wait()
    assert (link.target.column(CONFLICTS), link.target.rows("TABLE t")) == (["update_missing skip"], [])


def test_a_copy_into_a_table_that_has_rows_follows_the_policy(link):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1, 'remote'), (2, 'remote')", "CREATE PUBLICATION pub FOR ALL TABLES")
    link.target.run("INSERT INTO t VALUES (2, 'local'), (3, 'local')")
    link.create()
    assert link.until("error_sqlstate") == "23505"
    link.call("alter_subscription", on_conflict="keep_local")
    link.wait()
    assert link.target.column("SELECT v FROM t ORDER BY id") == ["remote", "local", "local"]


def test_a_row_last_written_here_is_a_conflict_and_a_copied_one_is_not(own_link):
    link = own_link(subscriber=TRACKED | {"inflow.conflict_retention": "0"})
    link.both(TABLE)
    link.source.run("INSERT INTO t SELECT generate_series(1, 3)")
    link.start(on_conflict="keep_local")
    link.call("resync_table", "t")
    link.wait()
    link.target.run("UPDATE t SET v = 'local' WHERE id > 1")
    link.source.run("UPDATE t SET v = 'remote' WHERE id < 3; DELETE FROM t WHERE id = 3")
    link.wait()
    assert link.target.column("SELECT v FROM t ORDER BY id") == ["remote", "local", "local"]
    assert link.target.column(CONFLICTS) == ["update_origin_differs keep_local", "delete_origin_differs keep_local"]
    link.target.until("SELECT NOT EXISTS (TABLE inflow.conflicts)")


def test_two_servers_that_follow_each_other_end_equal(own_link):
    there = own_link(TRACKED, TRACKED)
    needs(16, there.source)
    back = Link(there.target, there.source, "back")
    there.both(TABLE)
    for link in (there, back):
        link.start("FOR TABLE t", origin="none", on_conflict="newest_wins")

    def write(database, rng):
        id = rng.randrange(20)
        database.run(f"INSERT INTO t VALUES ({id}, random()) ON CONFLICT (id) DO UPDATE SET v = excluded.v")

    ours, theirs = random.Random(1), random.Random(2)
    with repeatedly(lambda: write(there.source, ours), lambda: write(there.target, theirs)):
        there.until("conflicts > 100")
    for link in (there, back):
        link.call("disable_subscription")
    for link in (there, back):
        link.source.run("UPDATE t SET v = current_setting('unix_socket_directories')")
    for link in (there, back):
        link.call("enable_subscription")
    back.wait()
    there.assert_same("t")
    wins = "SELECT provider_wins_ties FROM inflow.subscription_config"
    assert there.source.value(wins) != there.target.value(wins)


@pytest.fixture
def guarded(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TABLE other (id int PRIMARY KEY)")
    link.target.run("ALTER TABLE t ADD CONSTRAINT sound CHECK (n >= 0)")
    link.start(on_error="quarantine")
    return link


def test_a_replay_and_a_repair_read_values_as_the_worker_does_whatever_the_callers_settings(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, words text[])")
    link.target.run("ALTER TABLE t ADD CONSTRAINT sound CHECK (id > 0)")
    link.start(on_error="quarantine")
    link.source.run("INSERT INTO t VALUES (-1, '{NULL}')")
    link.until("quarantined = 1")
    link.target.run("ALTER TABLE t DROP CONSTRAINT sound")
    for mend in (link.statement("replay_quarantined"), link.statement("verify", repair=True)):
        link.target.run("DELETE FROM t", "SET array_nulls = off", mend)
        assert link.target.rows("TABLE t") == [(-1, [None])]


def test_a_bad_transaction_and_its_dependants_wait_and_replay_in_order(guarded):
    link, db = guarded, guarded.target
    link.backlog(
        "INSERT INTO t VALUES (1, 1), (2, -1)",
        "UPDATE t SET id = 3 WHERE id = 1; INSERT INTO other VALUES (1)",
        "INSERT INTO t VALUES (4, 4); INSERT INTO other VALUES (2)",
        "TRUNCATE other",
        "INSERT INTO other VALUES (3)",
        "INSERT INTO t VALUES (5, -100)",
    )
    with fails("55000", "5 transactions are held in quarantine"):
        link.wait()
    link.wait(allow_quarantined=True)
    assert db.column("SELECT id FROM t UNION ALL TABLE other") == [4, 2] and link.status("quarantined") == 5
    ids = db.column("SELECT id FROM inflow.quarantine ORDER BY id")
    assert db.column("SELECT held_behind FROM inflow.quarantine ORDER BY id") == [None, *ids[:3], None]
    assert db.value("SELECT changes->1 FROM inflow.quarantine ORDER BY id") == {
        "operation": "INSERT",
        "table": "public.t",
        "key": None,
        "new": {"id": "2", "n": "-1"},
    }
    assert link.call("replay_quarantined") == 0
    db.run(
        "ALTER TABLE t DROP CONSTRAINT sound, ADD CHECK (n > -100)",
        f"BEGIN; {link.statement('replay_quarantined')}; ROLLBACK",
    )
    assert link.call("replay_quarantined") == 4
    link.call("discard_quarantined", ids[-1])
    link.source.run("DELETE FROM t WHERE id = 5")
    link.assert_same("t", "other")


def test_a_full_quarantine_stops_the_stream_and_says_so(own_link):
    link = own_link(subscriber={"inflow.max_quarantine_size": "1kB"})
    link.both(TABLE)
    link.target.run("ALTER TABLE t ADD CHECK (v IS NULL)")
    link.start(on_error="quarantine")
    link.source.run("INSERT INTO t VALUES (1, repeat('x', 1500))")
    link.until("error_message ~ 'quarantine is full' AND quarantined = 0")
    link.target.server.reload(**{"inflow.max_quarantine_size": "1MB"})
    link.until("quarantined = 1 AND error_message IS NULL")


def test_a_passing_trouble_is_retried_and_never_quarantined(guarded):
    guarded.target.run(
        """CREATE SEQUENCE tries; CREATE FUNCTION flaky() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
           IF nextval('public.tries') < 6 THEN RAISE deadlock_detected; END IF; RETURN NEW; END $$""",
        "CREATE TRIGGER flaky BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION flaky(); ALTER TABLE t ENABLE ALWAYS TRIGGER flaky",
    )
    guarded.source.run("INSERT INTO t VALUES (1, 1)")
    guarded.assert_same("t")


def test_poisoned_rows_under_load_and_crashes_never_hold_up_healthy_ones(own_link):
    link, rng = own_link(), random.Random(3)
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int, version int)")
    link.source.run("INSERT INTO t SELECT generate_series(1, 60), 0, 0")
    link.target.run("ALTER TABLE t ADD CONSTRAINT sound CHECK (n >= 0)", "SELECT inflow.enable_inbox('t')")
    link.start(on_error="quarantine")
    poisoned = rng.sample(range(1, 61), 8)

    def write():
        id = rng.randrange(1, 61)
        link.source.run(
            f"UPDATE t SET version = version + 1, n = {-1 if id in poisoned and rng.random() < 0.5 else 1} WHERE id = {id}"
        )

    healthy = f"(SELECT * FROM t WHERE id <> ALL (ARRAY{poisoned}))"
    with repeatedly(write):
        for held in (5, 15, 30):
            link.until(f"quarantined > {held}")
            link.target.server.crash()
    link.wait(allow_quarantined=True)
    assert link.target.digest(healthy) == link.source.digest(healthy)
    link.target.run("ALTER TABLE t DROP CONSTRAINT sound")
    with repeatedly(write):
        eventually(lambda: link.call("replay_quarantined") == 0)
        link.source.run(one_by_one(20, "UPDATE t SET version = version + 1"))
    link.assert_same("t")
    assert link.target.value("SELECT count(*) FROM inflow.event_inbox") == link.source.value(
        "SELECT sum(version) FROM t"
    )
