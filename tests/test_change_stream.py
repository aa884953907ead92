"""The Rust API's ChangeStream, and the example that follows a publication with it."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import eventually
from support import ROOT, TABLE, fails, new_role, one_by_one, repeatedly

EXAMPLE = ROOT / "examples/row_history"
HISTORY = "SELECT operation, old_row, new_row FROM row_history.changes ORDER BY id"


@pytest.fixture
def slot(link):
    """A link whose provider has a publication, and a slot with the link's name."""
    link.source.run(
        "CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (id int2, m mood); CREATE PUBLICATION pub FOR TABLE t",
        f"SELECT pg_create_logical_replication_slot('{link.name}', 'pgoutput')",
    )
    yield link
    active = f"SELECT count(*) = 0 FROM pg_replication_slots WHERE slot_name = '{link.name}' AND active"
    link.source.until(active)
    link.source.run(f"SELECT pg_drop_replication_slot('{link.name}')")


def position(source):
    return source.value("SELECT pg_current_wal_flush_lsn()::text")


def read(link, start="0/0", end=None, confirm="0/0", slot=None, reader=None):
    arguments = [link.source.conninfo, slot or link.name, start, end or position(link.source), confirm]
    return (reader or link.target).value("SELECT tests.read_stream(%s, %s, %s, %s, %s)", arguments)


def test_a_stream_gives_ids_origins_types_and_logical_messages(slot):
    with slot.source.connect() as session:
        session.execute("SELECT pg_logical_emit_message(false, 'note', 'between')")
        session.execute(f"SELECT pg_replication_origin_create('{slot.name}')")
        session.execute(f"SELECT pg_replication_origin_session_setup('{slot.name}')")
        session.execute(
            """SELECT pg_replication_origin_xact_setup('0/AB', now()); INSERT INTO t VALUES (258, NULL);
               SELECT pg_logical_emit_message(true, 'note', 'inside')"""
        )
    lines = read(slot)[:-1]
    # Before 15, a provider also sends the transactions that hold nothing for us.
    assert [lines[0], *lines[-7:]] == [
        "note between false",
        f"begin {slot.source.value('SELECT xmin::text FROM t')}",
        f"origin {slot.name} 0/AB",
        "type mood",
        "table t",
        "[Binary([1, 2]), Null]",
        "note inside true",
        "commit",
    ]


def poll(link, by_lsn=False):
    return f"SELECT tests.poll_stream('{link.source.conninfo}', '{link.name}', '{position(link.source)}', {by_lsn})"


def until_idle(link):
    link.source.until(f"SELECT NOT active FROM pg_replication_slots WHERE slot_name = '{link.name}'")


def test_apply_takes_a_transaction_whose_commit_starts_at_the_stored_position(slot):
    slot.target.run("CREATE TABLE applied (lsn pg_lsn)")
    slot.source.run("INSERT INTO t VALUES (1)")
    with fails("22023", "where its commit record starts"):
        slot.target.run(poll(slot, by_lsn=True))
    until_idle(slot)
    with slot.target.connect() as session, session.transaction(force_rollback=True):
        session.execute(poll(slot))
        [(start,)] = session.execute("SELECT lsn::text FROM applied").fetchall()
    slot.target.run(f"SELECT pg_replication_origin_create('{slot.name}')")
    slot.target.run(f"SELECT pg_replication_origin_advance('{slot.name}', '{start}')")
    for _ in range(2):
        until_idle(slot)
        slot.target.run(poll(slot))
        assert slot.target.column("SELECT lsn::text FROM applied") == [start]


def test_a_position_that_may_be_rolled_back_is_not_confirmed(slot):
    slot.target.run("CREATE TABLE applied (lsn pg_lsn)", poll(slot))
    slot.source.run("INSERT INTO t VALUES (1)")
    with slot.target.connect() as session, session.transaction(force_rollback=True):
        for _ in range(2):
            until_idle(slot)
            session.execute(poll(slot))
    until_idle(slot)
    slot.target.run(poll(slot))
    assert slot.target.value("SELECT count(*) FROM applied") == 1


def test_a_stream_resumes_at_its_position_and_refuses_a_gap(slot):
    slot.source.run("INSERT INTO t VALUES (1)")
    first = read(slot)[-1]
    slot.source.run("INSERT INTO t VALUES (2)")
    *lines, second = read(slot, start=first)
    assert [line for line in lines if "Binary" in line] == ["[Binary([0, 2]), Null]"]
    read(slot, start=first, confirm=second)
    slot.source.until(
        f"SELECT confirmed_flush_lsn = '{second}' FROM pg_replication_slots WHERE slot_name = '{slot.name}'"
    )
    with fails("55000", "are lost"):
        read(slot, start=first)
    with fails("55000", "has not reached"):
        read(slot, start="FF/0")
    with fails("22023", "cannot confirm"):
        read(slot, confirm="FF/0")


def test_a_stream_needs_its_slot_its_publication_and_a_password(slot):
    with fails("42704", "pg_create_logical_replication_slot"):
        read(slot, slot="absent")
    role = new_role(slot.target)
    slot.target.run(f"GRANT USAGE ON SCHEMA tests TO {role}")
    with fails("2F003"):
        read(slot, reader=slot.target.as_user(role))
    slot.source.run("DROP PUBLICATION pub")
    with fails("42704", "publication"):
        read(slot)


def test_a_stream_that_has_failed_gives_nothing_more(slot):
    with ThreadPoolExecutor() as pool:
        errors = pool.submit(read, slot, end="FF/0")
        slot.source.until(
            f"""SELECT pg_terminate_backend(pid) FROM pg_stat_replication
                WHERE application_name = '{slot.name}' AND state = 'streaming'"""
        )
        first, second = errors.result()
    assert (first[:2], second) == ("08", "08003")


def start_history(new_server, source, database="TEMPLATE template0"):
    source.run(
        "CREATE PUBLICATION row_history FOR ALL TABLES",
        "SELECT pg_create_logical_replication_slot('row_history', 'pgoutput')",
    )
    target = new_server(shared_preload_libraries="").new_database(database)
    target.run("CREATE EXTENSION row_history")
    settings = {"row_history.provider": source.conninfo, "row_history.database": target.name}
    target.server.configure(shared_preload_libraries="row_history", **settings)
    target.server.restart()
    return target


def test_the_history_has_each_change_once_whatever_crashes(new_server):
    source = new_server().new_database()
    source.run("CREATE TABLE t (id serial PRIMARY KEY)")
    target, chance = start_history(new_server, source), random.Random(1)
    count = "SELECT count(*) FROM row_history.changes"
    # A crash then undoes commits that the worker has not made durable itself.
    target.server.reload(synchronous_commit="off", wal_writer_delay="10s")

    def kill_worker():
        restarts = target.server.log_text().count("reinitializing")
        target.server.kill(target.until("SELECT pid FROM pg_stat_activity WHERE backend_type = 'row_history'"))
        eventually(lambda: target.server.log_text().count("reinitializing") > restarts)

    def write():
        source.run(one_by_one(5, "INSERT INTO t SELECT FROM generate_series(1, i * i)"))

    with repeatedly(write):
        for fault in chance.sample([kill_worker, target.server.crash, source.server.crash] * 2, 6):
            target.until(f"SELECT ({count}) > {target.until(count) + chance.randrange(1, 500)}")
            fault()
    source.run("INSERT INTO t VALUES (0)")
    target.until("SELECT true FROM row_history.changes WHERE new_row ->> 'id' = '0'")
    kept = target.rows("SELECT (new_row ->> 'id')::int, xid FROM row_history.changes ORDER BY 1")
    assert kept == source.rows("SELECT id, xmin::text::int8 FROM t ORDER BY 1")


def test_the_history_shows_each_kind_of_change_in_any_encoding(new_server):
    source = new_server().new_database()
    source.run(TABLE)
    target = start_history(new_server, source, "TEMPLATE template0 ENCODING LATIN1")
    source.run(
        "INSERT INTO t VALUES (1, 'é')",
        "UPDATE t SET id = 2, v = NULL",
        "ALTER TABLE t ADD é numeric; UPDATE t SET é = 12345678901234567.89",
        "DELETE FROM t; TRUNCATE t",
    )
    target.until("SELECT count(*) = 5 FROM row_history.changes")
    assert target.rows(HISTORY) == [
        ("INSERT", None, {"id": "1", "v": "é"}),
        ("UPDATE", {"id": "1"}, {"id": "2", "v": None}),
        ("UPDATE", None, {"id": "2", "v": None, "é": "12345678901234567.89"}),
        ("DELETE", {"id": "2"}, None),
        ("TRUNCATE", None, None),
    ]


def test_the_history_runs_by_its_readme_and_holds_back_no_wal(new_server):
    readme = (EXAMPLE / "README.md").read_text()
    publish, create, check = re.findall(r"```sql\n(.*?)```", readme, re.DOTALL)
    source, target = new_server().new_database(), new_server(shared_preload_libraries="").database("postgres")
    source.run(*publish.splitlines())
    target.run(create)
    settings = dict(re.findall(r"^(\S+) = '(.*)'$", readme, re.MULTILINE))
    target.server.configure(**settings | {"row_history.provider": source.conninfo})
    target.server.restart()
    eventually(lambda: target.rows(check) == [("INSERT", "Ada"), ("UPDATE", "Ada Lovelace")])
    source.run("CREATE TABLE unpublished AS SELECT 1")
    source.until(f"SELECT confirmed_flush_lsn >= '{position(source)}' FROM pg_replication_slots")
    source.server.restart()
    source.run("DELETE FROM users")
    eventually(lambda: target.rows(check)[2:] == [("DELETE", None)])
    target.server.restart()
