"""How rows are found and written, and what that does to other sessions."""

import contextlib
import re
from pathlib import Path

import pytest

from support import TABLE, fails, needs, new_role, through_index

KEYLESS = "CREATE TABLE t (id int, v text); ALTER TABLE t REPLICA IDENTITY FULL"
BLOCKED = "SELECT count(*) = 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


def test_a_built_in_function_that_runs_a_query_sees_the_rows_before_it(link):
    link.both(TABLE, "CREATE TABLE rules (word tsquery, meaning tsquery)")
    link.target.run("ALTER TABLE t ADD seen tsquery DEFAULT ts_rewrite('a', 'TABLE public.rules')")
    link.start()
    link.source.run("INSERT INTO rules VALUES ('a', 'b'); INSERT INTO t VALUES (1)")
    link.wait()
    assert link.target.column("SELECT seen::text FROM t") == ["'b'"]


def test_a_temporal_key_finds_its_row_without_a_scan(link):
    needs(18, link.source, link.target)
    link.both("CREATE TABLE t (id int4range, at int4multirange, v text, PRIMARY KEY (id, at WITHOUT OVERLAPS))")
    link.start()
    link.source.run(
        "INSERT INTO t VALUES ('[1,2)', '{[1,2),[8,9)}'), ('[1,2)', '{[3,4)}'), ('[2,3)', '{[3,4)}')",
        "UPDATE t SET v = 'new' WHERE id = '[1,2)'",
        "DELETE FROM t WHERE id = '[2,3)'",
    )
    link.wait()
    link.target.until("SELECT n_tup_del = 1 FROM pg_stat_user_tables WHERE relname = 't'")
    assert link.target.value("SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = 't'") == 0
    link.assert_same("t")


@pytest.mark.parametrize(
    "definition",
    [
        "(id int PRIMARY KEY, v text); CREATE INDEX ON t ((id + public.zero()))",
        "(id int PRIMARY KEY, v text); CREATE INDEX ON t (v) WHERE id > public.zero()",
        "(id public.positive PRIMARY KEY, v text)",
        "(id int, v text) PARTITION BY LIST ((id + public.zero())); CREATE TABLE rest PARTITION OF t DEFAULT",
    ],
)
def test_what_opening_a_table_evaluates_runs_as_its_owner(link, definition):
    link.source.run(TABLE, "INSERT INTO t VALUES (1)")
    owner = new_role(link.target)
    link.target.run(
        f"GRANT CREATE ON SCHEMA public TO {owner}",
        f"""SET ROLE {owner};
        CREATE FUNCTION zero() RETURNS int IMMUTABLE LANGUAGE plpgsql
            AS $$ BEGIN ASSERT current_user = '{owner}', current_user; RETURN 0; END $$;
        CREATE DOMAIN positive AS int CHECK (VALUE > public.zero());
        CREATE TABLE t {definition}""",
    )
    link.start()
    link.backlog("INSERT INTO t VALUES (2)", "UPDATE t SET v = 'new'")
    link.wait()
    assert link.target.as_user(owner).column("SELECT v FROM t") == ["new", "new"]
    assert link.status("errors") == 0
    # Checking the indexes at the end runs the function as a superuser.
    link.target.run("CREATE OR REPLACE FUNCTION zero() RETURNS int IMMUTABLE RETURN 0")


@pytest.mark.parametrize("maintenance", ["LOCK cold", "LOCK coldest", "REINDEX TABLE coldest"])
def test_a_locked_partition_does_not_hold_up_the_others(link, maintenance):
    link.source.run(TABLE)
    link.target.run(
        f"""{TABLE} PARTITION BY RANGE (id);
        CREATE TABLE hot PARTITION OF t FOR VALUES FROM (0) TO (MAXVALUE);
        CREATE TABLE cold PARTITION OF t FOR VALUES FROM (MINVALUE) TO (0) PARTITION BY RANGE (id);
        CREATE TABLE coldest PARTITION OF cold DEFAULT"""
    )
    link.start()
    with link.target.connect() as session, session.transaction():
        session.execute(maintenance)
        link.backlog("INSERT INTO t VALUES (1)", "UPDATE t SET v = 'new'")
        link.target.until("SELECT count(*) = 1 FROM hot WHERE v = 'new'")
    link.source.run("INSERT INTO t VALUES (-1)")
    link.assert_same("t")


def test_mixed_inserts_and_updates_take_no_memory_for_each_row(link):
    link.both(TABLE)
    link.target.run("ALTER TABLE t ADD words text[] GENERATED ALWAYS AS (ARRAY[v]) STORED")
    link.target.run("CREATE INDEX ON t USING gin (words)")
    link.start()
    status = Path(f"/proc/{link.status('pid')}/status")

    def peak_after(first, last):
        link.source.run(
            f"""DO $$ BEGIN FOR i IN {first}..{last} LOOP
                INSERT INTO t VALUES (i, 'old'); UPDATE t SET v = 'new' WHERE id = i; END LOOP; END $$"""
        )
        link.wait()
        return int(re.search(r"VmHWM:\s*(\d+) kB", status.read_text())[1])

    before = peak_after(1, 100)
    assert peak_after(101, 3000) - before < 16_000


@pytest.mark.parametrize("index", ["SELECT", "CREATE INDEX ON t (id)"])
def test_of_two_equal_rows_the_one_that_nobody_is_writing_is_taken(link, index):
    link.both(KEYLESS)
    link.target.run(index)
    link.source.run("INSERT INTO t VALUES (1), (1)")
    link.start()
    with link.target.connect() as session, session.transaction():
        session.execute("UPDATE t SET v = 'mine' WHERE ctid = '(0,1)'")
        link.source.run("DELETE FROM t WHERE ctid = '(0,1)'")
        link.wait()
    assert link.target.column("SELECT v FROM t") == ["mine"]


def test_finding_a_row_needs_select(link):
    link.both(TABLE, "INSERT INTO t VALUES (1)")
    owner = new_role(link.target)
    link.target.run(f"ALTER TABLE t OWNER TO {owner}; REVOKE SELECT ON t FROM {owner}")
    link.start(copy_data=False)
    link.source.run("DELETE FROM t")
    assert link.until("error_hint") == "Grant SELECT on the table."
    link.target.run(f"GRANT SELECT ON t TO {owner}")
    link.assert_same("t")


def test_a_value_that_jsonb_rejects_is_reported_as_its_text(link):
    link.both(
        "CREATE TYPE mood AS ENUM ('ok')",
        "CREATE TABLE t (id int PRIMARY KEY, zero json, huge json[], fine json, m mood)",
    )
    link.target.run(
        "CREATE FUNCTION refuse(mood) RETURNS json LANGUAGE plpgsql AS $$ BEGIN RAISE 'no'; END $$",
        "CREATE CAST (mood AS json) WITH FUNCTION refuse",
    )
    link.start()
    link.target.run("SELECT inflow.enable_inbox('t')")
    link.source.run(r"""INSERT INTO t SELECT i, '"\u0000"', '{1e999999}', '[1]', 'ok' FROM generate_series(1, 3) i""")
    link.wait()
    shown = [{"id": id, "zero": r'"\u0000"', "huge": "{1e999999}", "fine": [1], "m": "ok"} for id in (1, 2, 3)]
    assert link.target.column("SELECT new_data FROM inflow.event_inbox ORDER BY id") == shown
    link.target.run("DELETE FROM t")
    link.source.run("UPDATE t SET id = 1 WHERE id = 1")
    link.wait()
    assert link.target.column("SELECT remote_row FROM inflow.conflicts") == shown[:1]
    assert link.status("errors") == 0


def test_a_row_too_large_for_jsonb_is_logged_without_its_largest_value(db):
    db.run(f"{TABLE}; SELECT inflow.enable_inbox('t')", "INSERT INTO t VALUES (1, repeat(repeat('x', 1024), 262144))")
    assert db.column("SELECT new_data FROM inflow.event_inbox") == [{"id": 1, "v": "(too large for jsonb)"}]


@pytest.mark.parametrize("table", [TABLE, f"{KEYLESS}; CREATE INDEX ON t (id)"])
def test_a_worker_that_waits_holds_no_page_that_vacuum_needs(link, table):
    link.both(table, "CREATE TABLE gate (id int PRIMARY KEY)")
    link.source.run("INSERT INTO t SELECT generate_series(1, 3); INSERT INTO gate VALUES (1)")
    link.start()
    link.source.run("DELETE FROM t WHERE id = 3")
    link.wait()
    with link.target.connect() as session, session.transaction():
        session.execute("LOCK gate")
        link.source.run("UPDATE t SET v = 'new' WHERE id = 1; DELETE FROM gate")
        link.target.until(BLOCKED)
        link.target.run("SET statement_timeout = '20s'", "VACUUM (FREEZE, INDEX_CLEANUP ON, TRUNCATE OFF) t")
    link.assert_same("t", "gate")


@pytest.mark.parametrize(
    ("table", "locks", "change", "policy"),
    [
        (TABLE, ["UPDATE"], "UPDATE t SET v = 'new'", "error"),
        (TABLE, ["KEY SHARE", "SHARE"], "UPDATE t SET v = 'new'", "error"),
        (TABLE, ["KEY SHARE"], "UPDATE t SET id = 0", "error"),
        (TABLE, ["KEY SHARE", "KEY SHARE"], "DELETE FROM t", "error"),
        (TABLE, ["NO KEY UPDATE"], "UPDATE t SET v = 'new'", "apply_remote"),
        (KEYLESS, ["SHARE"], "UPDATE t SET v = 'new'", "error"),
    ],
)
def test_a_worker_that_waits_for_a_row_lock_holds_no_page_that_vacuum_needs(link, table, locks, change, policy):
    link.both(table)
    link.source.run("INSERT INTO t SELECT generate_series(1, 3)")
    link.start(on_conflict=policy)
    with contextlib.ExitStack() as stack:
        for lock in locks:
            session = stack.enter_context(link.target.connect())
            stack.enter_context(session.transaction())
            session.execute(f"SELECT FROM t WHERE id = 1 FOR {lock}")
        link.source.run(f"{change} WHERE id = 1")
        link.target.until(BLOCKED)
        link.target.run("SET statement_timeout = '20s'", "VACUUM (FREEZE, TRUNCATE OFF) t")
    link.assert_same("t")


@pytest.mark.parametrize("local", ["INSERT INTO t VALUES (4)", "UPDATE t SET id = 4 WHERE id = 0"])
def test_a_worker_that_waits_for_a_duplicate_holds_no_page_that_vacuum_needs(link, local):
    link.both(TABLE)
    link.start(on_conflict="apply_remote")
    link.target.run("INSERT INTO t VALUES (0), (1)")
    # After one conflict, each row is looked up before it is written.
    link.source.run("INSERT INTO t VALUES (1, 'remote')")
    link.wait()
    with link.target.connect() as session, session.transaction():
        session.execute(local)
        link.source.run("INSERT INTO t VALUES (4, 'remote')")
        link.target.until(BLOCKED)
        link.target.run("SET statement_timeout = '20s'", "VACUUM (FREEZE, TRUNCATE OFF) t")
    link.wait()
    assert link.target.column("SELECT id FROM t WHERE v = 'remote' ORDER BY id") == [1, 4]


@pytest.mark.parametrize(
    ("index", "kept"),
    [
        ("(v)", [3, 4, 5]),
        ("(v DESC) INCLUDE (id)", [3, 4, 5]),
        ("(lower(v))", [4, 5]),
        ("(v) WHERE id <> 2", [2, 3, 4, 5]),
        ("(v) NULLS NOT DISTINCT", [3, 5]),
    ],
)
def test_a_duplicate_is_what_the_unique_index_takes_for_one(link, index, kept):
    needs(15 if "NULLS" in index else 14, link.target)
    link.both(TABLE)
    link.target.run(f"CREATE UNIQUE INDEX ON t {index}", "INSERT INTO t VALUES (0, NULL), (1, 'a')")
    link.start(on_conflict="keep_local", copy_data=False)
    link.source.run("INSERT INTO t VALUES (1, 'z'), (2, 'a'), (3, 'A'), (4, NULL), (5, 'b')")
    link.wait()
    assert link.target.column("SELECT id FROM t ORDER BY id") == [0, 1, *kept]


def test_an_update_that_keeps_the_key_does_not_wait_for_those_who_share_it(link):
    link.both(TABLE, "INSERT INTO t VALUES (1)")
    link.start(copy_data=False)
    with contextlib.ExitStack() as stack:
        for value in ("beside one", "beside two"):
            session = stack.enter_context(link.target.connect())
            stack.enter_context(session.transaction())
            session.execute("SELECT FROM t FOR KEY SHARE")
            link.source.run(f"UPDATE t SET v = '{value}'")
            link.assert_same("t")


def test_the_index_build_after_a_copy_gives_way_to_a_transaction_that_uses_the_table(link):
    link.both(TABLE)
    link.target.run("CREATE INDEX ON t (v)")
    link.source.run("INSERT INTO t SELECT i, repeat('x', 100) || i FROM generate_series(1, 12000) i")
    with link.target.connect() as session, session.transaction():
        session.execute("SELECT FROM t WHERE id = 0")
        link.start()
        session.execute("INSERT INTO t VALUES (0)")
    assert [through_index(link.target, "t", order) for order in ("id", "v")] == [12001, 12001]
    assert link.status("errors") == 0
    with fails("23505"):
        link.target.run("INSERT INTO t VALUES (12000)")


def test_a_partition_s_own_key_does_not_pass_another_partition_s_row_for_ours(link):
    link.source.run("CREATE TABLE t (id int, v text); ALTER TABLE t REPLICA IDENTITY FULL")
    link.target.run(
        "CREATE SEQUENCE turns; CREATE TABLE t (id int, v text, turn int DEFAULT nextval('turns')) PARTITION BY LIST (turn)",
        *(f"CREATE TABLE t{n} PARTITION OF t (PRIMARY KEY (id)) FOR VALUES IN ({n})" for n in (1, 2, 3)),
    )
    link.start()
    link.source.run(
        "INSERT INTO t VALUES (1, 'a'), (1, 'b'), (1, 'c')",
        "DELETE FROM t WHERE v = 'b'",
        "UPDATE t SET v = 'd' WHERE v = 'c'",
    )
    link.wait()
    assert link.target.rows("SELECT turn, v FROM t ORDER BY 1") == [(1, "a"), (3, "d")]
