"""The Rust API where it takes a commit, a crash or a second session. The rest is in src/pg_tests."""

import contextlib
import json
import re
from pathlib import Path

import pytest

from harness import eventually
from support import ROOT, fails, needs, notices

USERS = "CREATE TABLE users (id int PRIMARY KEY, name text)"
SETUP = "SELECT inflow.origin_session_setup('feed')"


def stamp(lsn, time="2020-01-01"):
    return f"SELECT inflow.origin_transaction_setup('{lsn}', '{time}')"


def progress(db):
    return db.value("SELECT inflow.origin_progress('feed', flush => true)")


@pytest.fixture
def tracked(new_server):
    """A database on a server that tracks commit times, and has not preloaded pg_inflow."""
    db = new_server(track_commit_timestamp="on", shared_preload_libraries="").new_database()
    db.run("CREATE EXTENSION pg_inflow", USERS, "SELECT inflow.origin_create('feed')")
    return db


@pytest.mark.parametrize("leak", [True, False])
@pytest.mark.parametrize("ending", ["COMMIT", "PREPARE TRANSACTION 'open'"])
def test_a_commit_with_an_open_writer_fails_and_the_session_goes_on(db, leak, ending):
    db.run(USERS)
    with db.connect() as session:
        with fails("25000", "is open"):
            session.execute(f"BEGIN; SELECT tests.keep_writer({leak}); {ending}")
        if not leak:
            with fails("25000", "outlived"):
                session.execute("SELECT tests.use_kept_writer()")
        session.execute("SELECT tests.insert_user('users', 3, 'fine')")
    assert db.column("SELECT id FROM users") == [3]


def test_a_writer_lasts_from_statement_to_statement(db):
    db.run(
        USERS,
        "BEGIN",
        "SAVEPOINT s",
        "SELECT tests.keep_writer(false)",
        "RELEASE s",
        "SELECT tests.use_kept_writer()",
        "COMMIT",
    )
    assert db.column("SELECT name FROM users ORDER BY id") == ["kept", "later"]


@pytest.mark.parametrize("by_raise", [True, False])
def test_an_error_that_is_passed_on_keeps_a_sqlstate_of_the_users_own(db, by_raise):
    with db.connect() as session:
        for code in ("AB123", "XX000", "AB124", "23505"):
            statement = f"DO $$ BEGIN RAISE 'mine' USING ERRCODE = '{code}', HINT = 'kept'; END $$"
            with fails(code, "mine.*kept"):
                session.execute("SELECT tests.pass_on_error(%s, %s)", [statement, by_raise])


def test_strings_are_converted_and_replicated_bytes_are_not(new_link):
    db = new_link(target="TEMPLATE template0 ENCODING LATIN1").target
    db.run(USERS)
    assert db.value(r"SELECT tests.insert_accents('\xe9')")
    assert db.column("SELECT name FROM users") == ["é", "é"]


def test_find_locks_the_row_and_says_who_wrote_it(tracked):
    tracked.run(
        "INSERT INTO users VALUES (1, 'local')",
        SETUP,
        stamp("0/10", "2000-01-01 00:00:05"),
        "INSERT INTO users VALUES (2, 'far')",
    )
    xmin, origin = tracked.rows("SELECT xmin::text::int, inflow.origin_find('feed') FROM users WHERE id = 2")[0]
    assert tracked.value("SELECT tests.find_user(2)") == {
        "name": "far",
        "xmin": xmin,
        "origin": origin,
        "time": 5_000_000,
    }
    with tracked.connect() as session, session.transaction():
        local = session.execute("SELECT tests.find_user(1)").fetchone()[0]
        assert local["origin"] is None and local["time"] > 5_000_000
        assert tracked.column("SELECT id FROM users FOR KEY SHARE SKIP LOCKED") == [2]


@pytest.mark.parametrize("then, left", [("SELECT", []), ("TRUNCATE users; INSERT INTO users VALUES (2)", [2])])
def test_a_row_that_was_found_before_a_commit_stands_for_no_other(db, then, left):
    with db.connect() as session:
        session.execute(f"BEGIN; {USERS}; INSERT INTO users VALUES (1); SELECT tests.keep_user(1); {then}; COMMIT")
        session.execute("SELECT tests.delete_kept_user()")
    assert db.column("SELECT id FROM users") == left


def test_without_tracking_origin_and_time_are_absent(db):
    db.run(USERS, "INSERT INTO users VALUES (1, 'a')")
    assert db.value("SELECT tests.find_user(1) - 'xmin'") == {"name": "a", "origin": None, "time": None}


def test_origin_calls_say_that_they_need_a_transaction(tracked):
    with tracked.connect() as session:
        session.execute("SELECT tests.try_origin_outside_a_transaction('feed')")
        assert session.execute("SELECT tests.errors_outside_a_transaction()").fetchone()[0] == ["25P01"] * 4


def test_progress_moves_with_a_commit_and_survives_a_crash(tracked):
    tracked.run(SETUP, f"BEGIN; {stamp('0/10')}; INSERT INTO users VALUES (1); COMMIT")
    tracked.server.crash()
    assert (progress(tracked), tracked.column("SELECT id FROM users")) == ("0/10", [1])


@pytest.mark.parametrize(
    "failure",
    [
        f"BEGIN; {stamp('0/20')}; INSERT INTO users VALUES (2); ROLLBACK",
        f"BEGIN; SAVEPOINT s; {stamp('0/20')}; INSERT INTO users VALUES (2); ROLLBACK TO s; INSERT INTO users VALUES (3); COMMIT",
        f"BEGIN; {stamp('0/20')}; INSERT INTO users VALUES (2); NOTIFY x; PREPARE TRANSACTION 'too late'",
    ],
)
def test_a_rollback_advances_nothing(tracked, failure):
    with tracked.connect() as session:
        session.execute(f"{SETUP}; {stamp('0/10')}; INSERT INTO users VALUES (1)")
        if "PREPARE" in failure:
            with fails("0A000"):
                session.execute(failure)
        else:
            session.execute(failure)
        session.execute("INSERT INTO users VALUES (4)")
    assert progress(tracked) == "0/10"
    tracked.server.crash()
    assert progress(tracked) == "0/10"


def test_a_commit_that_fails_to_serialize_advances_nothing(tracked):
    begin = "BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE users"
    with tracked.connect() as session, tracked.connect() as other:
        session.execute(f"{SETUP}; {stamp('0/10')}; INSERT INTO users VALUES (1)")
        session.execute(f"{begin}; {stamp('0/20')}; INSERT INTO users VALUES (2)")
        other.execute(f"{begin}; INSERT INTO users VALUES (3); COMMIT")
        with fails("40001"):
            session.execute("COMMIT")
        assert progress(tracked) == "0/10"
        other.execute("INSERT INTO users VALUES (4)")
    tracked.server.crash()
    assert progress(tracked) == "0/10"


def test_a_session_that_is_dropped_before_the_commit_commits_its_position(tracked):
    with tracked.connect() as session:
        session.execute("SELECT tests.insert_next_user(), tests.insert_next_user()")
        session.execute("BEGIN; SELECT tests.insert_next_user(); ROLLBACK")
        tracked.run("SELECT tests.insert_next_user()")
    assert (progress(tracked), tracked.column("SELECT id FROM users ORDER BY id")) == ("0/3", [1, 2, 3])


def test_apply_commits_rows_and_position_together_and_once(tracked):
    calls = "SELECT tests.apply_user(lsn, id) FROM (VALUES (1, 1), (1, 2), (3, 1), (2, 3)) AS v (lsn, id)"
    assert tracked.column(calls) == ["applied", "old", "23505", "applied"]
    assert tracked.value("SELECT tests.apply_user(2, 4)") == "old"
    assert (progress(tracked), tracked.column("SELECT id FROM users ORDER BY id")) == ("0/2", [1, 3])


@pytest.mark.parametrize("story", ["retry", "drop", "prepare"])
def test_a_workers_rows_commit_with_their_position_and_no_other(new_server, story):
    db = new_server().database("postgres")
    db.run("CREATE EXTENSION pg_inflow", USERS, "SELECT inflow.origin_create('feed')")
    assert db.value("SELECT tests.start_worker(%s)", [story])
    db.until("SELECT to_regclass('done') IS NOT NULL")
    assert (progress(db), db.column("SELECT id FROM users")) == ("0/1", [1])
    assert "preparing this transaction" not in db.server.log_text()


def test_a_reset_waits_for_rows_whose_position_was_set_before_their_transaction(tracked):
    reset = "SELECT inflow.origin_session_reset()"
    with tracked.connect() as session:
        for statement in (SETUP, stamp("0/10"), "BEGIN", "INSERT INTO users VALUES (1)"):
            session.execute(statement)
        session.execute(f"SAVEPOINT s; {stamp('0/20')}; {reset}; ROLLBACK TO s; COMMIT")
        assert progress(tracked) == "0/10"
        for statement in (SETUP, stamp("0/30"), f"BEGIN; {reset}; INSERT INTO users VALUES (2); COMMIT"):
            session.execute(statement)
        assert progress(tracked) == "0/10"


def test_what_apply_has_written_cannot_be_prepared(tracked):
    with tracked.connect() as session:
        with fails("0A000", 'origin "feed"'):
            session.execute("BEGIN; SELECT tests.apply_user(1, 1); PREPARE TRANSACTION 'p'")
        session.execute("BEGIN; SAVEPOINT s; SELECT tests.apply_user(1, 1); ROLLBACK TO s; PREPARE TRANSACTION 'p'")
        session.execute("ROLLBACK PREPARED 'p'")
        assert progress(tracked) is None
        assert tracked.value("SELECT tests.apply_user(1, 1)") == "applied"


def test_a_prepare_that_moves_an_origin_says_so(tracked):
    with tracked.connect() as session:
        warnings = notices(session)
        session.execute(SETUP)
        for id in (1, 2):
            session.execute(f"BEGIN; {stamp('0/10')}; INSERT INTO users VALUES ({id}); PREPARE TRANSACTION 'p'")
            session.execute("COMMIT PREPARED 'p'")
    assert [it.message for it in warnings] == ['preparing this transaction moves replication origin "feed" to 0/10']
    assert (progress(tracked), tracked.column("SELECT id FROM users ORDER BY id")) == ("0/10", [1, 2])


def test_position_and_time_stay_set_for_later_commits(tracked):
    with tracked.connect() as session:
        session.execute(SETUP)
        session.execute(stamp("0/10"))
        assert progress(tracked) is None
        for id in (1, 2):
            session.execute(f"INSERT INTO users VALUES ({id})")
    assert tracked.column("SELECT pg_xact_commit_timestamp(xmin)::date::text FROM users") == ["2020-01-01"] * 2
    assert progress(tracked) == "0/10"


def test_one_session_uses_an_origin_at_a_time(tracked):
    with tracked.connect() as session:
        session.execute(SETUP)
        for statement in (SETUP, "SELECT inflow.origin_drop('feed')"):
            with fails("55006"):
                tracked.run(statement)
        session.execute("SELECT inflow.origin_session_reset()")
        tracked.run(SETUP)


def test_decoding_can_skip_what_was_applied_under_an_origin(tracked):
    tracked.run("SELECT pg_create_logical_replication_slot('s', 'test_decoding')")
    tracked.run("SELECT tests.insert_user('users', 1, 'local')", SETUP, "SELECT tests.insert_user('users', 2, 'far')")
    inserts = (
        "SELECT count(*) FROM pg_logical_slot_peek_changes('s', NULL, NULL, 'only-local', %s) WHERE data ~ 'INSERT'"
    )
    assert [tracked.value(inserts, [only_local]) for only_local in ("off", "on")] == [2, 1]


def test_a_publication_can_leave_out_what_was_applied_under_an_origin(tracked):
    needs(16, tracked)
    tracked.run("CREATE PUBLICATION pub FOR TABLE users", "SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
    tracked.run("SELECT tests.insert_user('users', 1, 'local')", SETUP, "SELECT tests.insert_user('users', 2, 'far')")
    inserts = """SELECT count(*) FROM pg_logical_slot_peek_binary_changes(
        's', NULL, NULL, 'proto_version', '1', 'publication_names', 'pub', 'origin', %s) WHERE get_byte(data, 0) = ascii('I')"""
    assert [tracked.value(inserts, [origin]) for origin in ("any", "none")] == [2, 1]


def feed(db, *changes):
    with (db.server.data / "feed.jsonl").open("a") as file:
        file.writelines(json.dumps(change) + "\n" for change in changes)
        return file.tell()


def test_the_example_applies_its_feed_exactly_once_across_a_crash(new_server):
    db = new_server(shared_preload_libraries="json_feed", track_commit_timestamp="on").database("postgres")
    db.run("CREATE EXTENSION json_feed", "CREATE TABLE log (n int); CREATE TABLE gate (n int)", USERS)
    db.run("INSERT INTO users VALUES (1, 'local'), (2, 'local')")
    lines = [{"table": "log", "at": "2020-01-01", "row": {"n": n}} for n in range(2000)]
    lines.insert(1000, {"table": "gate", "at": "2020-01-01", "row": {"n": 0}})
    lines += [
        {"table": "users", "at": at, "row": {"id": id, "name": "feed"}}
        for id, at in [(1, "2020-01-01"), (2, "2999-01-01")]
    ]
    with contextlib.closing(db.connect()) as session:
        session.execute("BEGIN; LOCK gate")
        size = feed(db, *lines)
        db.server.kill(db.until("SELECT pid FROM pg_locks WHERE NOT granted"))
        eventually(lambda: "reinitializing" in db.server.log_text())
    db.until(f"SELECT json_feed_position() = {size}")
    assert db.rows("SELECT count(*), count(DISTINCT n) FROM log") == [(2000, 2000)]
    assert db.column("SELECT name FROM users ORDER BY id") == ["local", "feed"]


def test_the_example_keeps_every_digit(new_server):
    db = new_server(shared_preload_libraries="json_feed").database("postgres")
    db.run("CREATE TABLE t (n numeric, j jsonb, s text, b bool, absent int)")
    row = (
        r"""{"n": 12345678901234567.89, "j": {"a": [0.10000000000000000001]}, "s": "\"x", "b": true, "absent": null}"""
    )
    (db.server.data / "feed.jsonl").write_text(f'{{"table": "t", "at": "2020-01-01", "row": {row}}}\n')
    assert db.until("SELECT ARRAY[n::text, j::text, s, b::text, absent::text] FROM t") == [
        "12345678901234567.89",
        '{"a": [0.10000000000000000001]}',
        '"x',
        "true",
        None,
    ]


def test_the_example_works_beside_pg_inflow_and_has_none_of_its_objects(new_server):
    db = new_server(shared_preload_libraries="pg_inflow,json_feed").database("postgres")
    db.run("CREATE EXTENSION json_feed; CREATE EXTENSION pg_inflow", USERS, "SELECT inflow.enable_inbox('users')")
    size = feed(db, {"table": "users", "at": "2020-01-01", "row": {"id": 1}})
    assert db.until("SELECT ARRAY[source, (source_lsn - '0/0')::text] FROM inflow.event_inbox") == [
        "json_feed",
        str(size),
    ]
    directories = dict(db.rows("SELECT name, setting FROM pg_config"))
    script = (Path(directories["SHAREDIR"]) / "extension/json_feed--0.1.0.sql").read_text()
    assert (
        re.findall(r"^CREATE\s+(\w+ \S+?)\(", script, re.MULTILINE) == ['FUNCTION "json_feed_position"']
        and "inflow." not in script
    )
    assert b"inflow_worker_main" not in (Path(directories["PKGLIBDIR"]) / "json_feed.so").read_bytes()


def test_the_example_runs_by_its_readme(new_server):
    readme = (ROOT / "examples/json_feed/README.md").read_text()
    create, check = re.findall(r"```sql\n(.*?)```", readme, re.DOTALL)
    db = new_server(**dict(re.findall(r"^(\S+) = '?(\w+)'?$", readme, re.MULTILINE))).database("postgres")
    db.run(create)
    feed(db, *map(json.loads, re.findall(r"^\{.*\}$", readme, re.MULTILINE)))
    eventually(lambda: db.rows(check) == [(1, "Ada Lovelace")])
