"""Migrations that meet foreign keys, the quarantine, prepared transactions and other subscriptions."""

import contextlib

import psycopg
import pytest

from harness import eventually
from support import TABLE, fails, needs
from test_schema_changes import FOLLOW, differences

HEALING = "ALTER TABLE t ADD u uuid DEFAULT gen_random_uuid()"


def paste_hints(link, until):
    """Runs each hint statement by statement, as psql would, until `until` is true here."""
    pasted = ""
    while not link.target.value(until):
        hint = link.until(f"CASE WHEN ({until}) THEN 'done' WHEN error_hint <> $h${pasted}$h$ THEN error_hint END")
        if hint.startswith("Run this here"):
            link.target.run(*hint.split(": ", 1)[1].split("; "))
        pasted = hint


def has_type(column, name):
    return f"SELECT atttypid = to_regtype('{name}') FROM pg_attribute WHERE attrelid = 't'::regclass AND attname = '{column}'"


def test_the_hint_for_a_new_kind_of_key_removes_no_row_of_another_table(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, v text UNIQUE)")
    link.source.run("INSERT INTO t VALUES (1, 'a')")
    link.start(**FOLLOW)
    link.target.run(
        "CREATE TABLE mine (id int REFERENCES t ON DELETE CASCADE, v text REFERENCES t (v) ON DELETE CASCADE)",
        "INSERT INTO mine VALUES (1, 'a')",
    )
    link.source.run("ALTER TABLE t ALTER id TYPE uuid USING md5(id::text)::uuid", "UPDATE t SET v = v")
    paste_hints(link, has_type("id", "uuid"))
    link.assert_same("t")
    assert link.target.rows("TABLE mine") == [(1, "a")]


@pytest.mark.parametrize(
    "obstacle",
    [
        "CREATE INDEX ON t (id) WHERE v = 'a'::text",
        "ALTER TABLE t ADD CHECK (length(v) > 0)",
        "ALTER TABLE t ADD g int GENERATED ALWAYS AS (length(v)) STORED",
    ],
)
def test_the_hint_drops_what_does_not_suit_a_new_type_and_keeps_the_values(link, obstacle):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1, 'a')")
    link.target.run(obstacle)
    link.start(**FOLLOW)
    link.source.run("CREATE TYPE e AS ENUM ('a'); ALTER TABLE t ALTER v TYPE e USING v::e", "UPDATE t SET v = v")
    assert "make these again" in link.until("error_detail") and "USING NULL" not in link.status("error_hint")
    paste_hints(link, has_type("v", "e"))
    link.assert_same("t")


def test_a_dropped_column_of_a_strict_domain_takes_nulls(link):
    link.source.run("CREATE DOMAIN d AS varchar(5) NOT NULL; CREATE TABLE t (id int PRIMARY KEY, v d)")
    link.source.run("INSERT INTO t VALUES (1, 'a')")
    link.start(**FOLLOW)
    link.source.run("ALTER TABLE t DROP v", "INSERT INTO t VALUES (2)")
    link.wait()
    assert link.target.rows("TABLE t ORDER BY id") == [(1, "a"), (2, None)]


def test_the_heal_of_an_archive_waits_for_its_quarantined_rows(link):
    link.both(TABLE)
    link.target.run("ALTER TABLE t ADD CONSTRAINT picky CHECK (id > 1)")
    link.start("FOR TABLE t WITH (publish = 'insert')", on_error="quarantine", **FOLLOW)
    link.source.run("INSERT INTO t VALUES (1), (2)", "DELETE FROM t")
    link.until("quarantined")
    link.source.run(HEALING, "INSERT INTO t VALUES (3)")
    assert "quarantined" in link.target.until("SELECT error_message FROM inflow.tables")
    link.target.run("ALTER TABLE t DROP CONSTRAINT picky")
    link.target.until(f"SELECT count(*) = 1 FROM ({link.statement('replay_quarantined')}) AS replayed")
    link.wait()
    assert link.target.column("SELECT id FROM t ORDER BY 1") == [1, 2, 3]


def test_two_shards_that_swap_the_same_names_end_with_their_own_values(new_link):
    link, other = new_link(), new_link()
    other.target, other.name = link.target, f"{link.name}_other"
    for id, each in enumerate((link, other)):
        each.source.run("CREATE TABLE t (id int PRIMARY KEY, a int, b int)", f"INSERT INTO t VALUES ({id}, 1, 2)")
        each.start(**FOLLOW)
    for each in (link, other):
        each.source.run("ALTER TABLE t RENAME a TO x; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME x TO b")
        each.wait()
    link.wait()
    assert link.target.rows("SELECT a, b FROM t") == [(2, 1), (2, 1)]


@pytest.mark.parametrize("policy", ["error", "apply_remote"])
def test_rows_from_a_time_without_a_unique_constraint_are_no_rivals(link, policy):
    link.both("CREATE TABLE t (id int PRIMARY KEY, v text CONSTRAINT u UNIQUE)")
    link.source.run("INSERT INTO t VALUES (1, 'a')")
    link.start(on_conflict=policy, **FOLLOW)
    link.backlog(
        "ALTER TABLE t DROP CONSTRAINT u",
        "INSERT INTO t VALUES (2, 'a'), (3, 'b')",
        "DELETE FROM t WHERE id = 2",
        "ALTER TABLE t ADD CONSTRAINT u UNIQUE (v)",
    )
    link.assert_same("t")


def test_a_partition_that_is_truncated_before_we_see_it_keeps_no_rows(link):
    link.source.run(f"{TABLE} PARTITION BY LIST (id)")
    link.start("FOR TABLE t WITH (publish_via_partition_root)", **FOLLOW)
    link.backlog(
        "CREATE TABLE p PARTITION OF t DEFAULT", "INSERT INTO t VALUES (1)", "TRUNCATE p", "INSERT INTO t VALUES (2)"
    )
    link.assert_same("t")


def test_a_prepared_transaction_that_widens_a_column_loses_no_digit(link):
    needs(15, link.source, link.target)
    link.source.run("CREATE TABLE t (id int PRIMARY KEY, n numeric(6, 1))")
    link.start(two_phase=True, **FOLLOW)
    widen = "ALTER TABLE t ALTER n TYPE numeric; INSERT INTO t VALUES (1, 1.2345)"
    link.source.run(f"BEGIN; {widen}; PREPARE TRANSACTION '{link.name}'")
    link.target.until("SELECT count(*) = 1 FROM inflow.held_transaction")
    link.source.run(f"COMMIT PREPARED '{link.name}'")
    link.assert_same("t")


@pytest.mark.parametrize("how", ["unasked", "by a refresh", "by leaf", "by root and then by leaf"])
def test_a_table_of_ours_whose_name_the_provider_takes_keeps_its_rows(link, how):
    table = TABLE + " PARTITION BY LIST (id); CREATE TABLE part PARTITION OF t DEFAULT" * ("leaf" in how)
    link.start(f"FOR ALL TABLES WITH (publish_via_partition_root = {'root' in how})", **FOLLOW)
    link.target.run(table, "INSERT INTO t VALUES (100)")
    link.call("disable_subscription")
    link.source.run(table, "INSERT INTO t VALUES (1)")
    if "refresh" in how:
        link.call("refresh_subscription")
    link.call("enable_subscription")
    link.wait()
    link.source.run("ALTER PUBLICATION pub SET (publish_via_partition_root = false)")
    link.wait()
    link.source.run(HEALING)
    link.wait()
    assert link.target.rows("SELECT id, u IS NULL FROM t ORDER BY 1") == [(1, False), (100, True)]


def test_the_fixes_for_a_rewritten_table_bring_its_values(link):
    link.source.run("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 250)")
    link.start(create_tables=True)
    link.source.run(f"{HEALING}, ALTER n TYPE numeric USING n / 100.0")
    link.target.run(*(fix for _, _, fix in differences(link)))
    link.assert_same("t")
    assert differences(link) == []


def test_a_field_that_comes_and_goes_between_two_looks_does_not_stop_the_stream(link):
    link.source.run("CREATE TYPE pair AS (a int); CREATE TABLE t (id int PRIMARY KEY, v pair)")
    link.start(**FOLLOW)
    link.backlog(
        "ALTER TYPE pair ADD ATTRIBUTE b int", "INSERT INTO t VALUES (1, (2, 3))", "ALTER TYPE pair DROP ATTRIBUTE b"
    )
    link.assert_same("t")


@pytest.mark.parametrize("follow_schema", [False, True])
@pytest.mark.parametrize("farewell", ["DROP TABLE t", "ALTER PUBLICATION pub DROP TABLE t"])
def test_held_rows_reach_a_table_that_has_left_since(link, farewell, follow_schema):
    link.both(TABLE)
    link.target.run("ALTER TABLE t ADD CONSTRAINT picky CHECK (id > 1)")
    link.start("FOR TABLE t", on_error="quarantine", follow_schema=follow_schema)
    link.source.run("INSERT INTO t VALUES (1), (2)")
    link.until("quarantined")
    link.source.run(farewell)
    link.call("refresh_subscription")
    link.target.until("SELECT count(*) = 0 FROM inflow.tables")
    link.target.run("ALTER TABLE t DROP CONSTRAINT picky")
    assert link.call("replay_quarantined") == 1
    assert link.target.column("SELECT id FROM t ORDER BY 1") == [1, 2]


def test_a_resync_of_an_archive_is_refused_while_rows_for_it_are_held(link):
    link.both(TABLE)
    link.target.run("ALTER TABLE t ADD CHECK (id > 1)")
    link.start("FOR TABLE t WITH (publish = 'insert')", on_error="quarantine")
    link.source.run("INSERT INTO t VALUES (1)", "DELETE FROM t")
    link.until("quarantined")
    with fails("55000", "replay_quarantined"):
        link.call("resync_table", "t")


def test_the_load_of_a_successor_is_no_change_of_an_archive(link):
    link.source.run(TABLE, "INSERT INTO t VALUES (1), (2)")
    link.start("FOR ALL TABLES WITH (publish = 'insert')", **FOLLOW)
    link.backlog(
        "CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u VALUES (2), (3); DROP TABLE t; ALTER TABLE u RENAME TO t"
    )
    link.wait()
    assert link.target.column("SELECT id FROM t ORDER BY 1") == [1, 2, 3]


def test_a_table_that_is_attached_before_its_first_copy_keeps_no_stale_row_of_the_default(link):
    link.source.run(
        f"{TABLE} PARTITION BY LIST (id); CREATE TABLE rest PARTITION OF t DEFAULT; INSERT INTO t VALUES (5)"
    )
    link.start(**FOLLOW)
    with link.source.connect() as connection, connection.transaction():
        # No snapshot for a copy can be taken until this ends.
        connection.execute("SELECT txid_current()")
        link.source.run("CREATE TABLE part (LIKE t INCLUDING ALL); INSERT INTO part VALUES (6)")
        link.target.until("SELECT to_regclass('part')")
        link.backlog("DELETE FROM t", "ALTER TABLE t ATTACH PARTITION part FOR VALUES IN (5, 6)")
        link.target.until("SELECT relispartition FROM pg_class WHERE relname = 'part'")
    link.assert_same("t")


def test_a_replay_into_a_table_that_has_left_skips_what_its_copy_held(link):
    link.both("CREATE TABLE t (id int)")
    link.target.run("ALTER TABLE t ADD CONSTRAINT picky CHECK (id > 1)")
    link.start("FOR TABLE t", on_error="quarantine")
    link.source.run("INSERT INTO t VALUES (1)")
    link.until("quarantined")
    link.target.run("ALTER TABLE t DROP CONSTRAINT picky")
    link.call("resync_table", "t")
    link.wait(allow_quarantined=True)
    link.source.run("ALTER PUBLICATION pub DROP TABLE t")
    link.call("refresh_subscription")
    link.call("replay_quarantined")
    assert link.target.column("TABLE t") == [1]


@pytest.mark.parametrize("how", ["rejoins", "is published by its root"])
def test_an_archive_gets_its_held_rows_before_a_new_copy(link, how):
    link.both(f"{TABLE} PARTITION BY LIST (id); CREATE TABLE part PARTITION OF t DEFAULT")
    link.target.run("ALTER TABLE t ADD CONSTRAINT picky CHECK (id > 1)")
    link.start("FOR TABLE t WITH (publish = 'insert')", on_error="quarantine", follow_schema=how != "rejoins")
    link.source.run("INSERT INTO t VALUES (1)", "DELETE FROM t")
    link.until("quarantined")
    if how == "rejoins":
        link.source.run("ALTER PUBLICATION pub DROP TABLE t")
        link.call("refresh_subscription")
        link.source.run("ALTER PUBLICATION pub ADD TABLE t")
        with fails("55000", "replay_quarantined"):
            link.call("refresh_subscription")
    else:
        link.source.run("ALTER PUBLICATION pub SET (publish_via_partition_root)")
        link.call("disable_subscription")
        link.call("enable_subscription")
        link.target.until("SELECT error_message ~ 'quarantined' FROM inflow.tables")
    link.target.run("ALTER TABLE t DROP CONSTRAINT picky")
    link.target.until(f"SELECT count(*) = 1 FROM ({link.statement('replay_quarantined')}) AS replayed")
    link.wait()
    assert link.target.column("SELECT id FROM t") == [1]


def by(name, how, *bounds, key="int"):
    """A table and its partitions, which are named after it."""
    table = f"CREATE TABLE {name} (id {key} PRIMARY KEY, v text) {f'PARTITION BY {how}' * bool(how)}"
    return "; ".join([table, *(f"CREATE TABLE {name}{n} PARTITION OF {name} {it}" for n, it in enumerate(bounds))])


RANGES = ("RANGE (id)", "FOR VALUES FROM (0) TO (5)", "DEFAULT")
HASHES = ("HASH (id)", *(f"FOR VALUES WITH (MODULUS 2, REMAINDER {n})" for n in (0, 1)))
NESTED = "; CREATE TABLE deep PARTITION OF t0 DEFAULT"


@pytest.mark.parametrize("by_root", [False, True])
@pytest.mark.parametrize("is_seen_gone", [False, True])
@pytest.mark.parametrize(
    "before, after",
    [
        (by("t", None), by("t", *RANGES)),
        (by("t", *RANGES), by("t", *HASHES)),
        (by("t", *RANGES), by("t", None)),
        (by("t", *RANGES), by("t", *RANGES, key="bigint")),
        (by("t", *RANGES), by("t", "RANGE (id)", f"{RANGES[1]} PARTITION BY LIST (id)", "DEFAULT") + NESTED),
    ],
    ids=["plain to ranges", "ranges to hashes", "ranges to plain", "a wider key", "a level more"],
)
def test_a_successor_that_is_partitioned_differently_arrives_under_its_name(link, before, after, is_seen_gone, by_root):
    link.source.run(before, "INSERT INTO t SELECT generate_series(1, 8), 'old'")
    link.start(f"FOR ALL TABLES WITH (publish_via_partition_root = {by_root})", **FOLLOW)
    if is_seen_gone:
        link.source.run("DROP TABLE t")
        link.wait()
    link.backlog("DROP TABLE IF EXISTS t", after, "INSERT INTO t SELECT generate_series(2, 9), 'new'")

    pasted = set()

    def is_current():
        hint = link.status("error_hint") or ""
        # An error stands for a moment after its cause has gone.
        if hint.startswith("Run this here") and hint not in pasted:
            pasted.add(hint)
            link.target.run(hint.split(": ", 1)[1])
        with contextlib.suppress(psycopg.errors.QueryCanceled):
            return link.wait(timeout="1 s") or True

    eventually(is_current)
    link.source.run("UPDATE t SET v = 'later'")
    link.assert_same("t")
