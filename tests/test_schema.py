"""Creating tables, following the provider's schema, verifying, and sequences."""

import pytest

from support import TABLE, needs, one_by_one, repeatedly

SHAPE = """SELECT c.relname, c.relkind, c.relreplident, pg_get_expr(c.relpartbound, c.oid), pg_get_partkeydef(c.oid),
    ARRAY(SELECT concat_ws(' ', attname, format_type(atttypid, atttypmod), attnotnull, attcollation::regcollation) FROM pg_attribute
          WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
    ARRAY(SELECT concat(indisprimary, indisreplident, indkey) FROM pg_index WHERE indrelid = c.oid ORDER BY 1)
    FROM pg_class c WHERE relnamespace = 'shop'::regnamespace AND relkind IN ('r', 'p') ORDER BY 1"""


@pytest.mark.parametrize("by_root", [True, False])
def test_create_tables_makes_types_keys_and_partitions_but_no_expression(link, by_root):
    link.source.run(
        """CREATE SCHEMA shop; CREATE TYPE shop.state AS ENUM ('it''s', 'b'); CREATE DOMAIN shop.code AS varchar(5) NOT NULL CHECK (VALUE <> '');
        CREATE TYPE shop.line AS (state shop.state, codes shop.code[]);
        CREATE TABLE shop.a (id int NOT NULL DEFAULT 7, lines shop.line[], v text COLLATE "POSIX", n numeric(5, 2));
        CREATE UNIQUE INDEX i ON shop.a (id); ALTER TABLE shop.a REPLICA IDENTITY USING INDEX i;
        CREATE TABLE shop.p (id int, day date, PRIMARY KEY (id, day)) PARTITION BY RANGE (day);
        CREATE TABLE shop.p1 PARTITION OF shop.p FOR VALUES FROM (MINVALUE) TO ('2025-01-01') PARTITION BY HASH (id);
        CREATE TABLE shop.p11 PARTITION OF shop.p1 FOR VALUES WITH (MODULUS 1, REMAINDER 0);
        CREATE TABLE shop.p2 PARTITION OF shop.p DEFAULT; ALTER TABLE shop.p2 REPLICA IDENTITY FULL;
        INSERT INTO shop.a VALUES (1, '{"(b,{x})"}'); INSERT INTO shop.p VALUES (1, '2020-01-01'), (2, '2030-01-01')"""
    )
    link.start(f"FOR ALL TABLES WITH (publish_via_partition_root = {by_root})", create_tables=True)
    link.assert_same("shop.a", "shop.p")
    assert link.target.rows(SHAPE) == link.source.rows(SHAPE)
    assert link.target.value("SELECT count(*) FROM pg_attrdef WHERE adrelid = 'shop.a'::regclass") == 0


@pytest.fixture
def following(link):
    link.source.run(
        "CREATE TYPE mood AS ENUM ('low'); CREATE TABLE t (id int PRIMARY KEY, a varchar(3) NOT NULL, b text, m mood)"
    )
    link.source.run("INSERT INTO t VALUES (1, 'a', 'b')")
    link.start(create_tables=True, follow_schema=True)
    return link


CHANGES = {
    "a constant default": ["ALTER TABLE t ADD c int[] NOT NULL DEFAULT '{1,2}'", "UPDATE t SET c = '{}' WHERE id = 2"],
    "a default that changed since": [
        "ALTER TABLE t ADD c text DEFAULT 'it''s'",
        "ALTER TABLE t ALTER c SET DEFAULT 'other'",
    ],
    "a volatile default": ["ALTER TABLE t ADD c float8 DEFAULT random()"],
    "a default, then a rewrite": ["ALTER TABLE t ADD c int DEFAULT 3", "VACUUM FULL t"],
    "wider types": [
        "ALTER TABLE t ALTER id TYPE int8, ALTER a TYPE text",
        "UPDATE t SET id = id + 5000000000, a = 'longer'",
    ],
    "an enum label": ["ALTER TYPE mood ADD VALUE 'least' BEFORE 'low'", "UPDATE t SET m = 'least'"],
    "renames in a row": [
        "ALTER TABLE t RENAME b TO c",
        "UPDATE t SET c = 'c' WHERE id = 2",
        "ALTER TABLE t RENAME c TO d",
    ],
    "names that swap": ["ALTER TABLE t RENAME a TO c", "ALTER TABLE t RENAME b TO a", "ALTER TABLE t RENAME c TO b"],
    "a column that came and went": [
        "ALTER TABLE t ADD c int",
        "UPDATE t SET c = 1",
        "ALTER TABLE t DROP c, ADD d text",
    ],
    "a dropped NOT NULL": ["ALTER TABLE t ALTER a DROP NOT NULL", "UPDATE t SET a = NULL"],
}


@pytest.mark.parametrize("behind", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_schema_is_followed(following, change, behind):
    before, after = "INSERT INTO t VALUES (2, 'a2', 'b2')", "INSERT INTO t VALUES (3, 'a3', 'b3')"
    (following.backlog if behind else following.source.run)(before, *CHANGES[change], after)
    following.assert_same("t", columns="to_jsonb(t)")


def test_tables_and_partitions_are_picked_up_and_a_rename_is_followed(following):
    following.source.run(
        "CREATE TABLE empty (id int); CREATE TABLE p (id int) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1)",
        "INSERT INTO p VALUES (1); ALTER TABLE t RENAME TO u; UPDATE u SET b = 'new'",
    )
    following.assert_same("empty", "p", "u")
    following.source.run(
        "CREATE TABLE p2 PARTITION OF p DEFAULT; ALTER TABLE p ADD c int DEFAULT 4; INSERT INTO p VALUES (2)"
    )
    following.assert_same("p")


def test_a_column_that_vanished_stays_and_stops_blocking(following):
    following.backlog("INSERT INTO t VALUES (2, 'a2')", "ALTER TABLE t DROP a", "INSERT INTO t VALUES (3)")
    following.wait()
    assert following.target.column("SELECT a FROM t ORDER BY id") == ["a", "a2", None]


@pytest.mark.parametrize(
    "change, statement",
    [
        ("ALTER TABLE t ALTER b TYPE int USING length(b)", 'ALTER TABLE public.t ALTER COLUMN "b" TYPE integer USING'),
        ("ALTER TABLE t DROP b, ADD b text DEFAULT 'new'", 'ALTER TABLE public.t RENAME COLUMN "b" TO "b_old"'),
    ],
)
def test_what_cannot_be_followed_names_the_statement_to_run(following, change, statement):
    following.source.run(change, "INSERT INTO t (id, a) VALUES (2, 'a')")
    assert statement in following.until("error_hint")
    following.target.run(statement + " length(b)" * statement.endswith("USING"))
    following.assert_same("t", columns="id, b")


def test_without_follow_schema_a_new_column_is_an_error_with_a_hint(link):
    link.both(TABLE)
    link.start()
    link.source.run("ALTER TABLE t ADD extra int", "INSERT INTO t VALUES (1, 'a', 1)")
    link.until("error_message ~ 'extra' AND error_hint ~ 'follow_schema' AND error_table = 't'::regclass")
    link.call("alter_subscription", follow_schema=True)
    link.assert_same("t")


def verify(link, **options):
    return sorted(link.target.rows(link.statement("verify", **options)))


def test_verify_counts_differences_and_repairs_only_those_rows(link):
    link.both(
        "CREATE TABLE t (id int PRIMARY KEY, v text UNIQUE, n numeric, b bool); CREATE TABLE bag (j json, c char(3)); ALTER TABLE bag REPLICA IDENTITY FULL"
    )
    link.source.run(
        "INSERT INTO t SELECT i, i, 1.0, true FROM generate_series(1, 1000) i",
        "INSERT INTO bag SELECT '{}', 'a' FROM generate_series(1, 3)",
    )
    link.start()
    link.target.run(
        "DELETE FROM t WHERE id < 3; INSERT INTO t VALUES (0, '1'); UPDATE t SET n = 1.00 WHERE id = 5",
        "UPDATE t SET v = NULL WHERE id = 6; UPDATE t SET v = '6' WHERE id = 7; UPDATE t SET v = '7' WHERE id = 6",
        "UPDATE bag SET c = NULL WHERE ctid = '(0,1)'",
    )
    found = [("bag", 3, 1, 1, 0), ("t", 1000, 2, 1, 3)]
    assert verify(link) == found and verify(link, relation="t") == found[1:] and verify(link, repair=True) == found
    link.assert_same("t", "bag")
    assert link.target.value("SELECT count(*) FROM t WHERE xmin = (SELECT xmin FROM t WHERE id = 1)") == 5


def test_verify_honours_filters_column_lists_and_other_types(link):
    needs(15, link.source)
    link.source.run(
        "CREATE TABLE t (id int PRIMARY KEY, n numeric, at timestamp, secret text)",
        "INSERT INTO t SELECT i, 1.5, now(), 's' FROM generate_series(1, 20) i",
    )
    link.target.run("CREATE TABLE t (mine serial, at timestamptz, n numeric(5, 3), id int8 PRIMARY KEY)")
    link.start("FOR TABLE t (id, n, at) WHERE (id > 5)")
    assert verify(link) == [("t", 15, 0, 0, 0)]


def test_verify_raises_no_false_alarm_while_both_are_busy(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int)")
    link.source.run("INSERT INTO t SELECT generate_series(1, 2000), 0")
    link.start()
    link.target.run("DELETE FROM t WHERE id = 2000")
    churn = "UPDATE t SET n = 1 - n WHERE id = i; INSERT INTO t VALUES (-i); COMMIT; DELETE FROM t WHERE id = -i"
    with repeatedly(lambda: link.source.run(one_by_one(30, churn))):
        for repair in (False, False, False, True):
            assert verify(link, repair=repair)[0][2:] == (1, 0, 0)
    link.assert_same("t")


def test_sequences_move_up_and_never_back(link):
    link.both(
        "CREATE SEQUENCE down INCREMENT -1; CREATE TABLE t (id int GENERATED BY DEFAULT AS IDENTITY, ahead serial, d int DEFAULT nextval('down'))"
    )
    link.source.run("INSERT INTO t DEFAULT VALUES")
    link.target.run("SELECT setval('t_ahead_seq', 50)")
    link.start()
    assert [link.call("sync_sequences"), link.call("sync_sequences")] == [2, 0]
    assert link.target.rows("INSERT INTO t DEFAULT VALUES RETURNING *") == [(2, 51, -2)]
