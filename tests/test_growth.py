"""What must hold when there are many: versions of a row, new tables, and spooled changes."""

import shutil

import pytest

from harness import eventually
from support import TABLE, fails

LARGE = "INSERT INTO t SELECT i, repeat('x', 200) FROM generate_series(1, 6000) AS i"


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
