"""Large tables are copied in ranges, by several writers, and resume after a crash."""

import random
import re

import pytest

from harness import eventually
from support import needs, one_by_one, repeatedly

pytestmark = pytest.mark.any_provider

SMALL_RANGES = {"inflow.copy_range_size": "64kB", "inflow.max_copy_workers": "3"}
WIDE = "CREATE TABLE t (id int PRIMARY KEY, code int UNIQUE, v text, large text); ALTER TABLE t ALTER large SET STORAGE EXTERNAL"
ROWS = """INSERT INTO t SELECT i, i, md5(i::text), CASE WHEN i % 100 = 0 THEN repeat('x', 3000) END
    FROM generate_series(1, 10000) AS i"""
DONE = "SELECT count(rows) FROM inflow.copy_range"


def stall(link, row):
    """Has the range with this row fail for as long as the returned statement has not been run."""
    link.target.run(f"ALTER TABLE t ADD CONSTRAINT stall CHECK (v IS DISTINCT FROM md5('{row}'))")
    link.source.run("CREATE PUBLICATION pub FOR TABLE t")
    link.create()
    link.target.until("SELECT error_message ~ 'stall' FROM inflow.tables")
    return "ALTER TABLE t DROP CONSTRAINT stall"


def test_several_processes_write_one_table(old_link):
    link = old_link(**SMALL_RANGES)
    link.both(WIDE)
    link.source.run(ROWS, "CREATE PUBLICATION pub FOR TABLE t")
    with link.target.connect() as blocker:
        blocker.execute("BEGIN; INSERT INTO t VALUES (1, 1)")
        link.create()
        link.target.until("SELECT count(*) > 5 AND count(*) - count(rows) = 1 FROM inflow.copy_range")
        assert 5000 < link.target.value("SELECT rows_copied FROM inflow.tables") <= 10001
        blocker.execute("ROLLBACK")
    link.assert_same("t")
    assert link.target.rows("SELECT rows_copied FROM inflow.tables") == [(10000,)]


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_a_crash_costs_only_the_open_ranges_while_rows_move_between_them(old_link, identity):
    link = old_link(**SMALL_RANGES)
    link.both(WIDE)
    link.source.run(ROWS, f"ALTER TABLE t REPLICA IDENTITY {identity}")
    go_on = stall(link, 9000)
    version = link.target.value("SELECT xmin::text FROM t WHERE id = 4321")
    link.target.server.crash()
    link.source.run(
        "DELETE FROM t WHERE id < 1000",
        "VACUUM t",
        # These go from open ranges to finished ones, with large values that are not sent, and the other way.
        "UPDATE t SET v = v || repeat('y', 60) WHERE id > 9500",
        "UPDATE t SET id = -id, code = -code WHERE id BETWEEN 2000 AND 2500",
        "UPDATE t SET code = 0 WHERE id = 3000; UPDATE t SET code = 3000 WHERE id = 9400",
        "INSERT INTO t SELECT i, i FROM generate_series(20000, 22000) AS i",
    )
    link.target.run(go_on)
    link.assert_same("t")
    assert link.target.value("SELECT xmin::text FROM t WHERE id = 4321") == version


@pytest.mark.parametrize(
    "side, statement",
    [
        ("source", "VACUUM FULL t"),
        ("source", "TRUNCATE t; " + ROWS.replace("10000", "9500")),
        ("source", "ALTER TABLE t DROP CONSTRAINT t_pkey, REPLICA IDENTITY FULL; DELETE FROM t WHERE id < 50"),
        ("source", "ALTER PUBLICATION pub SET (publish = 'insert, delete'); UPDATE t SET v = 'new' WHERE id < 50"),
        ("target", "TRUNCATE t"),
    ],
)
def test_a_copy_that_cannot_resume_starts_over(old_link, side, statement):
    link = old_link(**SMALL_RANGES)
    link.both(WIDE)
    link.source.run("INSERT INTO t SELECT i, i FROM generate_series(-500, -1) AS i", ROWS, "DELETE FROM t WHERE id < 0")
    go_on = stall(link, 9000)
    link.call("disable_subscription")
    getattr(link, side).run(statement)
    link.target.run(go_on)
    link.call("enable_subscription")
    link.assert_same("t")


def test_a_partitioned_source_is_split_too(old_link):
    link = old_link(**SMALL_RANGES)
    needs(13, link.source)
    link.both("CREATE TABLE t (id int PRIMARY KEY, code int, v text, large text) PARTITION BY RANGE (id)")
    link.both(
        "CREATE TABLE low PARTITION OF t FOR VALUES FROM (MINVALUE) TO (3000); CREATE TABLE high PARTITION OF t DEFAULT"
    )
    link.source.run(ROWS, "CREATE PUBLICATION pub FOR TABLE t WITH (publish_via_partition_root)")
    link.target.run("ALTER TABLE t ADD CONSTRAINT stall CHECK (id <> 9000)")
    link.create()
    link.target.until(f"SELECT ({DONE}) > 3 AND error_message ~ 'stall' FROM inflow.tables")
    link.source.run("UPDATE t SET id = -id WHERE id > 9500")
    link.target.run("ALTER TABLE t DROP CONSTRAINT stall")
    link.assert_same("t")
    assert "resumes the copy" in link.target.server.log_text()


def test_a_table_that_has_rows_is_copied_in_one_commit(old_link):
    link = old_link(**SMALL_RANGES)
    link.both(WIDE)
    link.source.run(ROWS)
    link.target.run("INSERT INTO t VALUES (0)")
    link.start()
    assert link.target.rows("SELECT count(*), count(DISTINCT xmin::text) FROM t") == [(10001, 2)]


def test_the_slot_moves_on_during_the_first_copy(old_link):
    link = old_link(**{"inflow.batch_threshold": "64kB"})
    link.both(WIDE)
    link.source.run(ROWS, "CREATE PUBLICATION pub FOR TABLE t")
    with link.target.connect() as blocker:
        blocker.execute("BEGIN; INSERT INTO t VALUES (1, 1)")
        link.create()
        link.target.until("SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted)")
        link.source.run("UPDATE t SET v = 'later'")
        written = link.source.value("SELECT pg_current_wal_lsn()")
        link.source.until(f"SELECT confirmed_flush_lsn >= '{written}' FROM pg_replication_slots WHERE NOT temporary")
        blocker.execute("ROLLBACK")
    link.assert_same("t")


@pytest.mark.parametrize("seed", range(2))
def test_a_copy_that_is_broken_off_again_and_again_under_load_ends_equal(old_link, seed):
    link, rng = old_link(**SMALL_RANGES | {"inflow.max_copy_workers": "1"}), random.Random(seed)
    link.both(WIDE)
    link.source.run(ROWS, "CREATE PUBLICATION pub FOR TABLE t")

    def write():
        at = rng.randrange(10000)
        change = rng.choice(["v = repeat('y', i * 9)", "id = -id", "code = -code"])
        link.source.run(one_by_one(1, f"UPDATE t SET {change} WHERE id % 500 = {at % 500}").replace(" COMMIT;", ""))
        link.source.run(f"DELETE FROM t WHERE id BETWEEN {at} AND {at + 20}", "VACUUM t")

    trap, log = link.target.server.data / "crash_at_after_range", link.target.server.log_text
    with repeatedly(write):
        for round in range(5):
            trap.write_text("worker")
            if round == 0:
                link.create()
            eventually(lambda: not trap.exists() or link.status("state") == "streaming")
    trap.unlink(missing_ok=True)
    link.assert_same("t")
    assert re.search("resumes the copy .* with [1-9]", log())
