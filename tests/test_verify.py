"""Verifying and repairing while commits are in flight, whose rows a repair may remove, and sequences."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Link, eventually
from support import TABLE, fails, needs, new_role, notices

FILL = "INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')"


def call(link, function, *setup, **options):
    """The rows that it returns, and its notices and warnings as one text."""
    with link.target.connect() as session:
        said = notices(session)
        for statement in setup:
            session.execute(statement)
        rows = session.execute(link.statement(function, **options)).fetchall()
        return rows, "\n".join(f"{it.severity}: {it.message}" for it in said)


def counts(link, *setup, **options):
    """Missing, extra and different, for one table."""
    ((*_, missing, extra, different),), _ = call(link, "verify", *setup, **options)
    return missing, extra, different


def started(link, publish="FOR ALL TABLES", **options):
    link.both(TABLE)
    link.source.run(FILL)
    link.start(publish, **options)


@contextlib.contextmanager
def unseen_commit(link, statement):
    """`statement` has committed on the provider, but waits for a standby that is not there."""
    waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    with ThreadPoolExecutor() as pool, link.source.connect() as session:
        session.execute("SET synchronous_commit = on")
        pool.submit(session.execute, statement)
        try:
            link.source.until(f"SELECT count(*) = 1 {waiting}")
            yield link.source.value(f"SELECT pid {waiting}")
        finally:
            link.source.run(f"SELECT pg_cancel_backend(pid) {waiting}")


def test_a_commit_that_waits_for_the_providers_standby_is_no_difference(new_server, db):
    provider = new_server(synchronous_standby_names="absent", synchronous_commit="local")
    link = Link(provider.new_database(), db)
    link.both(TABLE)
    link.source.run(FILL, "CREATE PUBLICATION pub FOR TABLE t")
    role = new_role(link.source, "LOGIN REPLICATION")
    link.source.run(f"GRANT SELECT ON t TO {role}")
    link.create(link.source.as_user(role).conninfo)
    link.wait()
    link.source.run("BEGIN; INSERT INTO t VALUES (5); PREPARE TRANSACTION 'p'")
    for statement, applied in [
        ("COMMIT PREPARED 'p'", "count(*) = 4"),
        ("INSERT INTO t VALUES (4)", "count(*) = 5"),
        ("DELETE FROM t WHERE id = 1", "count(*) = 4"),
        ("UPDATE t SET v = 'new'", "min(v) = 'new'"),
    ]:
        with unseen_commit(link, statement):
            db.until(f"SELECT {applied} FROM t")
            for repair in (False, True):
                with fails("57014", "on the provider, which is writing"):
                    counts(link, repair=repair, timeout="500 ms")
        assert counts(link, repair=True) == (0, 0, 0)
        link.assert_same("t")
    link.call("drop_subscription")


def test_a_commit_whose_process_waits_for_a_processor_is_no_difference(new_server, db):
    link = Link(new_server(synchronous_standby_names="absent", synchronous_commit="local").new_database(), db)
    started(link)
    is_waiting = "SELECT count(*) > 0 FROM pg_stat_activity WHERE query ~ 'FROM pg_locks' AND pid <> pg_backend_pid()"
    with ThreadPoolExecutor() as pool, unseen_commit(link, "INSERT INTO t VALUES (4)") as committer:
        db.until("SELECT count(*) = 4 FROM t")
        os.kill(committer, signal.SIGSTOP)
        try:
            link.source.run("ALTER SYSTEM SET synchronous_standby_names = ''", "SELECT pg_reload_conf()")
            link.source.until("SELECT current_setting('synchronous_standby_names') = ''")
            report = pool.submit(counts, link)
            eventually(lambda: report.done() or link.source.value(is_waiting))
        finally:
            os.kill(committer, signal.SIGCONT)
        assert report.result() == (0, 0, 0)
    link.call("drop_subscription")


def test_a_report_goes_on_beside_a_long_writer_on_the_provider(link):
    started(link)
    link.target.run("DELETE FROM t WHERE id = 1")
    sleeping = "FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    with ThreadPoolExecutor() as pool:
        pool.submit(link.source.run, "UPDATE t SET v = 'never'; SELECT pg_sleep(600)")
        try:
            link.source.until(f"SELECT count(*) = 1 {sleeping}")
            assert counts(link) == (1, 0, 0)
        finally:
            link.source.run(f"SELECT pg_cancel_backend(pid) {sleeping}")


def test_a_repair_does_not_wait_for_an_idle_transaction_on_the_provider(link):
    started(link)
    link.target.run("DELETE FROM t WHERE id = 1")
    with link.source.connect() as session, session.transaction():
        session.execute("UPDATE t SET v = 'later'")
        assert counts(link, repair=True) == (1, 0, 0)
    link.assert_same("t")


def test_a_repair_lets_the_worker_commit_what_it_has_prepared(link):
    needs(15, link.source)
    started(link, two_phase=True)
    link.target.run("DELETE FROM t WHERE id = 1")
    link.source.run("BEGIN; INSERT INTO t VALUES (4); PREPARE TRANSACTION 'repair'")
    link.target.until("SELECT count(*) = 1 FROM pg_prepared_xacts WHERE database = current_database()")
    with ThreadPoolExecutor() as pool:
        try:
            with fails("57014", "to lock table public.t"):
                counts(link, repair=True, timeout="1 s")
            repair = pool.submit(counts, link, repair=True, timeout="30 s")
            link.target.until("SELECT count(*) = 1 FROM pg_locks WHERE relation = 't'::regclass AND NOT granted")
        finally:
            link.source.run("COMMIT PREPARED 'repair'")
        assert repair.result() == (1, 0, 0)
    link.assert_same("t")


def test_a_row_that_changes_while_a_repair_waits_for_its_lock_is_left_alone_and_reported(link):
    started(link)
    link.target.run("DELETE FROM t WHERE id < 3; UPDATE t SET v = 'x'")
    with ThreadPoolExecutor() as pool:
        with link.target.connect() as session, session.transaction():
            session.execute("UPDATE t SET v = 'y'")
            repair = pool.submit(call, link, "verify", repair=True)
            link.target.until("SELECT count(*) = 1 FROM pg_locks WHERE relation = 't'::regclass AND NOT granted")
            link.source.run("DELETE FROM t WHERE id = 1")
            link.wait()
        rows, said = repair.result()
    assert rows == [("t", 2, 1, 0, 0)] and 'WARNING: 1 rows of table "public.t" kept changing' in said
    assert link.target.rows("TABLE t ORDER BY 1") == [(2, "b"), (3, "y")]


@pytest.mark.parametrize("side", ["source", "target"])
def test_the_timeout_bounds_a_wait_to_read(link, side):
    started(link)
    with getattr(link, side).connect() as session, session.transaction():
        session.execute("LOCK t")
        with fails("57014", 'to read (table "public.t"|the published tables)'):
            counts(link, timeout="500 ms")


def test_a_repair_keeps_the_rows_of_an_archive_and_their_unique_values(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, v text UNIQUE)")
    link.source.run(FILL)
    link.start("FOR TABLE t WITH (publish = 'update')")
    link.source.run(
        "DELETE FROM t WHERE id < 3; INSERT INTO t VALUES (4, 'a'), (5, 'e')",
        "DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (3, 'b')",
    )
    rows, said = call(link, "verify", repair=True)
    assert rows == [("t", 3, 2, 2, 1)]
    assert "NOTICE: keeping 2 rows" in said and "leave deletes out" in said
    assert 'WARNING: 2 rows of table "public.t" were not repaired' in said
    assert link.target.rows("TABLE t ORDER BY 1") == [(1, "a"), (2, "b"), (3, "c"), (5, "e")]
    assert counts(link, repair=True, delete_extra=True) == (1, 2, 1)
    link.assert_same("t")


def test_a_repair_keeps_rows_that_may_be_another_subscriptions(link, provider):
    started(link)
    link.target.run("INSERT INTO t VALUES (7)")
    assert "delete_extra is false" in call(link, "verify", repair=True, delete_extra=False)[1]
    other = Link(provider.new_database(), link.target, f"{link.name}_other")
    # This key has the hash of the key 1.
    link.both("ALTER TABLE t ALTER id TYPE int8")
    other.source.run("CREATE TABLE t (id int8 PRIMARY KEY, v text); INSERT INTO t VALUES (4294967296)")
    other.start()
    link.target.run("DELETE FROM t WHERE id = 1")
    assert f'"{other.name}" also writes' in call(link, "verify", repair=True)[1]
    assert link.target.column("SELECT id FROM t ORDER BY 1") == [1, 2, 3, 7, 4294967296]


def test_a_repair_updates_in_an_order_that_unique_values_allow(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, v int UNIQUE)")
    link.source.run("INSERT INTO t SELECT i, i FROM generate_series(1, 30) i")
    link.start("FOR TABLE t")
    link.target.run(
        "UPDATE t SET v = -v; UPDATE t SET v = id + 1",
        "CREATE TABLE child (id int REFERENCES t ON DELETE CASCADE); INSERT INTO child SELECT id FROM t",
        """DO $$ BEGIN EXECUTE (SELECT format('ALTER TABLE t ENABLE ALWAYS TRIGGER %I', tgname) FROM pg_trigger
           WHERE tgfoid = '"RI_FKey_cascade_del"'::regproc); END $$""",
    )
    assert counts(link, repair=True) == (0, 0, 30)
    link.assert_same("t")
    link.target.run("UPDATE t SET v = NULL WHERE id < 3; UPDATE t SET v = 3 - id WHERE id < 3")
    assert "2 rows of table" in call(link, "verify", repair=True)[1]
    assert link.target.value("SELECT count(*) FROM child") == 30


def test_a_repair_keeps_local_columns(link):
    link.source.run("CREATE TABLE t (id int, v int); INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)")
    link.target.run(
        "CREATE TABLE t (id int PRIMARY KEY, v int UNIQUE, mine int, twice int GENERATED ALWAYS AS (v * 2) STORED)"
    )
    link.start()
    link.target.run("UPDATE t SET v = NULL, mine = id; UPDATE t SET v = 3 - id")
    assert counts(link, repair=True) == (3, 3, 0)
    assert link.target.rows("TABLE t ORDER BY 1") == [(i, i, i, i * 2) for i in (1, 2, 3)]


def test_local_code_runs_as_the_tables_owner(link):
    started(link)
    owner = new_role(link.target)
    link.target.run(
        f"""CREATE FUNCTION only_owner() RETURNS int IMMUTABLE LANGUAGE plpgsql AS
            $$ BEGIN ASSERT current_user = '{owner}'; RETURN 1; END $$;
            ALTER TABLE t OWNER TO {owner}; GRANT CREATE ON SCHEMA public TO {owner}; SET ROLE {owner};
            CREATE INDEX ON t ((id + public.only_owner())); ALTER TABLE t ADD CHECK (public.only_owner() = 1);
            DELETE FROM t WHERE id = 1; UPDATE t SET v = NULL WHERE id = 2; INSERT INTO t VALUES (9)"""
    )
    assert counts(link, repair=True) == (1, 1, 1)
    link.target.run("DROP FUNCTION only_owner CASCADE")
    link.assert_same("t")


def test_no_setting_of_either_side_makes_a_difference(link):
    values = {
        "regclass": "t",
        "regtype": "pair",
        "regproc": "f",
        "regprocedure": "f(pair)",
        "regoper": "||/",
        "regoperator": "+(int, int)",
        "regconfig": "english",
        "regdictionary": "simple",
        "regnamespace": "public",
        "regrole": "postgres",
        "regcollation": "ucs_basic",
        "timestamptz": "2020-02-03 04:05+06",
        "interval": "-1 day 2 hours",
        "float8": "0.30000000000000004",
        "bytea": "abc",
        "money": "12.34",
        "xml": '<?xml version="1.0"?>a<b/>',
    }
    fields = ", ".join(f"c{at} {kind}" for at, kind in enumerate(values))
    row = ", ".join(f"'{value}'::{kind}" for kind, value in values.items())
    pair = f"(SELECT ({row})::pair AS p) AS one"
    link.both(
        f"""CREATE TYPE pair AS ({fields}); CREATE FUNCTION f(pair) RETURNS int RETURN 1;
            CREATE TABLE t (id int PRIMARY KEY, {fields}, whole pair, many pair[])"""
    )
    link.source.run(f"INSERT INTO t SELECT i, {row}, p, ARRAY[p, NULL] FROM generate_series(1, 3) i, {pair}")
    link.start()
    odd = [
        "quote_all_identifiers = on",
        "search_path = public",
        "TimeZone = 'Asia/Kolkata'",
        "DateStyle = 'SQL, DMY'",
        "IntervalStyle = sql_standard",
        "extra_float_digits = -3",
        "bytea_output = escape",
        "array_nulls = off",
        "xmloption = document",
    ]
    assert counts(link, *(f"SET {setting}" for setting in odd)) == (0, 0, 0)
    link.source.run(*(f"ALTER DATABASE {link.source.name} SET {setting}" for setting in odd))
    assert counts(link) == (0, 0, 0)
    link.target.run("DELETE FROM t WHERE id = 1; UPDATE t SET c0 = 'pg_class' WHERE id = 2")
    assert counts(link, *(f"SET {setting}" for setting in odd), repair=True) == (1, 0, 1)
    assert link.target.value("SELECT count(DISTINCT to_jsonb(t) - 'id') = 1 AND count(*) = 3 FROM t")


def test_values_of_another_type_are_converted_as_the_stream_does(link):
    link.source.run(
        "CREATE TABLE t (id int PRIMARY KEY, b bool, c char(3), plain timestamp, zoned timestamptz)",
        "INSERT INTO t SELECT i, true, 'a', '2020-01-01', '2020-01-01' FROM generate_series(1, 2) i",
        f"ALTER DATABASE {link.source.name} SET TimeZone = 'America/Lima'",
    )
    link.target.run(
        "CREATE TABLE t (id int PRIMARY KEY, b text, c text, plain timestamptz, zoned timestamp)",
        f"ALTER DATABASE {link.target.name} SET TimeZone = 'Asia/Tokyo'",
    )
    link.start()
    link.target.run("DELETE FROM t WHERE id = 1")
    assert counts(link, "SET TimeZone = 'Europe/Oslo'", repair=True) == (1, 0, 0)
    assert link.target.value("SELECT count(DISTINCT (b, c, plain, zoned)) = 1 AND count(*) = 2 FROM t")


def test_a_table_that_cannot_be_compared_is_an_error(link):
    started(link, "FOR TABLE t")
    link.both("CREATE TABLE u (id int PRIMARY KEY)")
    link.source.run("ALTER PUBLICATION pub ADD TABLE u")
    with fails("55000", 'not subscribed: "public.u"'):
        counts(link)
    assert counts(link, relation="t") == (0, 0, 0)
    link.call("refresh_subscription")
    link.wait()
    link.source.run("ALTER PUBLICATION pub DROP TABLE u")
    for options in ({}, {"relation": "u"}):
        with fails("55000", 'no longer published.*"public.u"'):
            counts(link, **options)
    assert counts(link, relation="t") == (0, 0, 0)


def with_sequences(link, cases):
    """Each case gives the provider's sequence, its arguments to setval, and our sequence."""
    for at, (theirs, position, ours, *_) in enumerate(cases):
        link.source.run(f"CREATE SEQUENCE s{at} {theirs}; SELECT setval('s{at}', {position})")
        link.target.run(f"CREATE SEQUENCE s{at} {ours}")
    columns = ", ".join(f"c{at} int8 DEFAULT nextval('s{at}')" for at in range(len(cases)))
    link.both(f"CREATE TABLE t ({columns})")
    link.start()


def test_a_sequence_moves_by_its_own_steps(link):
    cases = [
        ("INCREMENT 2", "9", "INCREMENT 2 START 2", 10),
        ("INCREMENT 2 START 2", "10", "INCREMENT 2", 11),
        ("", "51, false", "", 51),
        ("", "1, false", "", 1),
        ("", "25", "INCREMENT 10 START 3", 33),
        ("INCREMENT -2", "-9", "INCREMENT -2 START -2", -10),
        ("INCREMENT -1", "-7, false", "INCREMENT -1", -7),
        ("", "5", "INCREMENT -1 MAXVALUE 1000", 1000),
        ("MAXVALUE 9 CYCLE", "9", "MAXVALUE 9 CYCLE", 1),
        ("", str(2**63 - 2), "", 2**63 - 1),
    ]
    with_sequences(link, cases)
    assert [link.call("sync_sequences"), link.call("sync_sequences")] == [8, 0]
    assert link.target.rows("INSERT INTO t DEFAULT VALUES RETURNING *") == [tuple(case[3] for case in cases)]


def test_no_sequence_moves_if_one_cannot(link):
    with_sequences(link, [("", "50", ""), ("", "50", "MAXVALUE 20")])
    with fails("22003", "public.s1"):
        link.call("sync_sequences")
    assert link.target.value("SELECT nextval('s0')") == 1


def test_a_sequence_whose_position_is_in_doubt_gets_a_warning(link):
    with_sequences(link, [("MAXVALUE 9 CYCLE", "2", "MAXVALUE 9 CYCLE START 8"), ("", "7, false", ""), ("", "7", "")])
    role = new_role(link.source, "LOGIN REPLICATION")
    link.source.run(f"GRANT USAGE ON s0, s1, s2 TO {role}")
    link.call("alter_subscription", connection=link.source.as_user(role).conninfo)
    rows, said = call(link, "sync_sequences")
    assert rows == [(1,)] and "s0 is ahead" in said and "s1 is unused or was restarted" in said
