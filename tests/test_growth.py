"""What must hold when there are many: versions of a row, new tables, and spooled changes."""

import re
import shutil

import pytest

from harness import eventually
from support import TABLE, fails, one_by_one

LARGE = "INSERT INTO t SELECT i, repeat('x', 200) FROM generate_series(1, 6000) AS i"


@pytest.mark.parametrize("policy", ["error", "apply_remote"])
def test_a_replay_finds_hot_rows_without_their_indexes(link, policy):
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int, code int UNIQUE); CREATE INDEX ON t (n)")
    link.source.run("INSERT INTO t SELECT i, 0, i FROM generate_series(0, 2) AS i")
    link.target.run("ALTER TABLE t ADD CONSTRAINT refuses CHECK (n >= 0)")
    link.start(on_error="quarantine", on_conflict=policy)
    link.source.run("UPDATE t SET n = -1", one_by_one(300, "UPDATE t SET n = i WHERE id = i % 3"))
    link.until("quarantined = 301")
    link.target.run("ALTER TABLE t DROP CONSTRAINT refuses")
    scans = "SELECT idx_scan FROM pg_stat_xact_user_tables WHERE relname = 't'"
    with link.target.connect() as session, session.transaction():
        assert session.execute(link.statement("replay_quarantined")).fetchone() == (301,)
        assert session.execute(scans).fetchone()[0] < 20
    link.assert_same("t")


def test_a_hot_row_that_takes_another_rows_unique_value_is_still_refused(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int, code int); INSERT INTO t VALUES (1, 0, 1), (2, 0, 2)")
    link.target.run("CREATE INDEX ON t (n); CREATE UNIQUE INDEX ON t (code)")
    link.start(copy_data=False)
    link.source.run("UPDATE t SET n = 1; UPDATE t SET n = 2; UPDATE t SET code = 2 WHERE id = 1")
    assert link.until("error_sqlstate") == "23505"


def test_refused_transactions_take_no_memory_in_the_server(link):
    link.both(TABLE)
    link.target.run("ALTER TABLE t ADD CHECK (id < 0)")
    link.start(on_error="quarantine")

    def used_after(round):
        link.source.run(one_by_one(300, f"INSERT INTO t VALUES ({round} * 300 + i)"))
        link.until(f"quarantined = {round * 300}")
        link.target.run(f"SELECT pg_log_backend_memory_contexts({link.status('pid')})")
        pattern = rf"\[{link.status('pid')}\].*Grand total: .* (\d+) used"
        return int(eventually(lambda: re.findall(pattern, link.target.server.log_text())[round - 1 :])[0])

    before = used_after(1)
    assert used_after(2) - before < 300 * 100


def many_tables(count):
    """Each is a schema, a type, a partitioned table and a partition."""
    statements = """CREATE SCHEMA s#; CREATE TYPE s#.mood AS ENUM ('ok');
        CREATE TABLE s#.t (id int PRIMARY KEY, v text, m s#.mood) PARTITION BY LIST (id);
        CREATE TABLE s#.one PARTITION OF s#.t FOR VALUES IN (1); CREATE TABLE s#.rest PARTITION OF s#.t DEFAULT"""
    return [statements.replace("#", str(number)) for number in range(count)]


@pytest.mark.parametrize("via_root", [True, False])
def test_creating_tables_keeps_no_lock_on_them_and_can_be_rolled_back(link, via_root):
    link.start(f"FOR ALL TABLES WITH (publish_via_partition_root = {via_root})", create_tables=True, follow_schema=True)
    link.call("disable_subscription")
    link.source.run(*many_tables(3))
    made = "SELECT count(*) FROM pg_tables WHERE schemaname ~ '^s[0-9]'"
    newest = link.target.value("SELECT max(oid) FROM pg_class")
    locks = f"SELECT * FROM pg_locks WHERE pid = pg_backend_pid() AND coalesce(relation, objid) > {newest}"
    with link.target.connect() as session, session.transaction(force_rollback=True):
        session.execute(link.statement("refresh_subscription"))
        assert session.execute(locks).fetchall() == []
        assert session.execute(made).fetchone() == (9,)
    assert link.target.value(made) == 0


def test_a_parent_that_existed_stays_locked_for_its_new_partition(link):
    link.both(f"{TABLE} PARTITION BY LIST (id); CREATE TABLE rest PARTITION OF t DEFAULT")
    link.start(create_tables=True)
    link.source.run("CREATE TABLE one PARTITION OF t FOR VALUES IN (1); INSERT INTO t VALUES (1)")
    with link.target.connect() as session, session.transaction():
        session.execute(link.statement("refresh_subscription"))
        for statement in ("DROP TABLE t", "INSERT INTO rest VALUES (1)"):
            with fails("55P03"):
                link.target.run("SET lock_timeout = 1", statement)
    link.assert_same("t")


def test_new_tables_stay_locked_where_a_standby_would_have_to_lock_them(own_link):
    link = own_link()
    link.start(create_tables=True)
    link.source.run(TABLE)
    link.target.run("SELECT pg_create_physical_replication_slot('standby')")
    with link.target.connect() as session, session.transaction():
        session.execute(link.statement("refresh_subscription"))
        modes = session.execute("SELECT mode FROM pg_locks WHERE relation = 't'::regclass").fetchall()
        assert ("AccessExclusiveLock",) in modes


def test_spools_go_to_the_temporary_tablespace_obey_the_limit_and_leave_nothing(own_link):
    link = own_link(provider={"logical_decoding_work_mem": "64kB"})
    server = link.target.server
    space = server.home / "space"
    space.mkdir()
    shutil.chown(space, server.data.owner())
    link.target.run(f"CREATE TABLESPACE space LOCATION '{space}'")
    server.reload(temp_tablespaces="space")

    def left(directory):
        return list(directory.glob("**/pgsql_tmp/*"))

    def spooled():
        return list(space.glob("**/pgsql_tmp/*/*"))

    link.both(TABLE)
    link.start(streaming=True)
    with link.source.connect() as session:
        session.execute(f"BEGIN; {LARGE}")
        link.source.run("CREATE TABLE flushes_the_wal ()")
        eventually(spooled)
        assert not left(server.data / "base")
        link.call("disable_subscription")
        eventually(lambda: not left(space))

        link.call("enable_subscription")
        eventually(spooled)
        server.configure(temp_file_limit="100kB")
        server.crash()
        assert link.until("error_sqlstate") == "53400"
        link.call("disable_subscription")
        eventually(lambda: not left(space))
        session.execute("COMMIT")
    server.reload(temp_file_limit="-1")
    link.call("enable_subscription")
    link.assert_same("t")
    eventually(lambda: not left(space))
