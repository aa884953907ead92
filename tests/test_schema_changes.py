"""Each kind of migration is followed, healed, or stopped with a fix that works."""

import pytest

from harness import check_database, eventually
from support import TABLE, fails, needs, new_role

FOLLOW = {"create_tables": True, "follow_schema": True}
PARTITIONED = """CREATE TABLE p (id int, day int, v text, PRIMARY KEY (id, day)) PARTITION BY LIST (day);
    CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2);
    CREATE TABLE rest PARTITION OF p DEFAULT; INSERT INTO p SELECT i, i FROM generate_series(1, 4) i"""
INDEXES = "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' ORDER BY 1"
EVENTS = "SELECT operation, (row_key ->> 'id')::int FROM inflow.event_inbox ORDER BY id"


def heals(link):
    return link.target.server.log_text().count(f'"{link.name}" will heal')


def paste_hint(link):
    link.until("error_hint ~ '^Run this here'")
    link.target.run(link.status("error_hint").split(": ", 1)[1])


def differences(link):
    return link.target.rows(link.statement("schema_diff"))


def test_rewritten_values_are_healed_and_only_real_changes_are_written(link):
    link.source.run(TABLE, "INSERT INTO t VALUES (1, 'a'), (2, 'B'), (3, 'c')")
    link.target.run("CREATE TABLE t (id int PRIMARY KEY, v text, mine serial)")
    link.start(follow_schema=True)
    link.target.run("SELECT inflow.enable_inbox('t')")
    link.backlog("VACUUM FULL t", "INSERT INTO t VALUES (4, 'D')")
    link.wait()
    assert heals(link) == 0
    link.backlog("DELETE FROM t WHERE id = 3", "ALTER TABLE t ALTER v TYPE text USING upper(v)")
    link.wait()
    assert link.target.rows("TABLE t ORDER BY id") == [(1, "A", 1), (2, "B", 2), (4, "D", 4)]
    assert link.target.rows(EVENTS) == [("INSERT", 4), ("DELETE", 3), ("UPDATE", 1)]


def test_a_heal_of_an_archive_keeps_its_rows_and_brings_those_that_came_and_went(link):
    link.source.run(TABLE, "INSERT INTO t VALUES (1), (2)")
    link.start("FOR TABLE t WITH (publish = 'insert, update')", **FOLLOW)
    link.backlog("INSERT INTO t VALUES (3)", "DELETE FROM t WHERE id <> 2", "ALTER TABLE t ADD n serial")
    link.wait()
    assert link.target.rows("SELECT id, n FROM t ORDER BY id") == [(1, None), (2, 1), (3, None)]


def test_a_heal_of_a_shared_table_applies_its_own_deletes_and_spares_the_others_rows(new_link):
    link, other = new_link(), new_link()
    other.target, other.name = link.target, f"{link.name}_other"
    for each, rows in ((link, "(1), (2)"), (other, "(3)")):
        each.source.run(TABLE, f"INSERT INTO t VALUES {rows}")
        each.start(**FOLLOW)
    link.backlog("DELETE FROM t WHERE id = 1", "ALTER TABLE t ADD n serial")
    link.wait()
    assert link.target.rows("SELECT id, n FROM t ORDER BY id") == [(2, 1), (3, None)]


TABLES = {
    "made again": [f"DROP TABLE t; {TABLE}"],
    "rotated": [f"ALTER TABLE t RENAME TO old; {TABLE}"],
    "swapped in": [
        "CREATE TABLE u (w int, v text, id int PRIMARY KEY)",
        "INSERT INTO u VALUES (1, 'u', 7)",
        "DROP TABLE t; ALTER TABLE u RENAME TO t",
    ],
    "moved and altered": [
        "CREATE SCHEMA s; ALTER TABLE t SET SCHEMA s; ALTER TABLE s.t ADD c int DEFAULT 1",
        "ALTER TABLE s.t SET SCHEMA public",
    ],
    "unlogged for a while": ["ALTER TABLE t SET UNLOGGED", "UPDATE t SET v = 'unsent'", "ALTER TABLE t SET LOGGED"],
}


@pytest.mark.parametrize("behind", [True, False])
@pytest.mark.parametrize("change", TABLES)
def test_a_table_is_followed(link, change, behind):
    link.source.run(TABLE, "INSERT INTO t VALUES (1)")
    link.start(**FOLLOW)
    statements = ["INSERT INTO t VALUES (2)", *TABLES[change], "INSERT INTO t (id) VALUES (3)"]
    if behind:
        link.backlog(*statements)
    for statement in [] if behind else statements:
        link.source.run(statement)
        link.wait()
    link.assert_same(*link.source.column("SELECT tablename FROM pg_publication_tables"), columns="to_jsonb(t)")
    assert [row[2:] for row in link.target.rows(link.statement("verify"))] in ([(0, 0, 0)], [(0, 0, 0)] * 2)


@pytest.mark.parametrize("seen", [True, False])
def test_a_table_that_leaves_and_comes_back_is_healed(link, seen):
    link.source.run(TABLE, "INSERT INTO t VALUES (1), (2)")
    link.start("FOR TABLE t", **FOLLOW)
    away = "ALTER PUBLICATION pub DROP TABLE t; DELETE FROM t WHERE id = 1; ALTER TABLE t RENAME v TO w"
    if seen:
        link.source.run(away)
        link.wait()
        assert link.target.rows("TABLE inflow.tables") == []
    link.backlog(*[away] * (not seen), "ALTER PUBLICATION pub ADD TABLE t")
    link.assert_same("t", columns="to_jsonb(t)")


@pytest.mark.parametrize("follows", [True, False])
def test_a_wider_filter_and_column_list_are_filled_in(link, follows):
    needs(15, link.source)
    link.both(TABLE, "CREATE TABLE u (LIKE t INCLUDING ALL)")
    link.source.run("INSERT INTO t VALUES (1, 'a'), (2, 'b'); INSERT INTO u TABLE t")
    link.start("FOR TABLE t WHERE (id > 1), u (id)", follow_schema=follows)
    link.source.run("ALTER PUBLICATION pub SET TABLE t, u")
    link.call("refresh_subscription")
    link.assert_same("t", "u")


PARTITIONS = {
    "attached with rows": [
        "CREATE TABLE p5 (LIKE p INCLUDING ALL); INSERT INTO p5 VALUES (5, 5)",
        "ALTER TABLE p ATTACH PARTITION p5 FOR VALUES IN (5)",
    ],
    "detached": ["ALTER TABLE p DETACH PARTITION p1"],
    "dropped and made again": ["DROP TABLE p1; CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1, 7)"],
    "split off the default": [
        "DELETE FROM p WHERE day = 3; CREATE TABLE p3 PARTITION OF p FOR VALUES IN (3); INSERT INTO p VALUES (3, 3)"
    ],
    "come and gone": ["CREATE TABLE p5 PARTITION OF p FOR VALUES IN (5); INSERT INTO p VALUES (5, 5); DROP TABLE p5"],
    "columns that trade names": [
        "ALTER TABLE p ADD w text DEFAULT 'w'",
        "ALTER TABLE p RENAME v TO x; ALTER TABLE p RENAME w TO v; ALTER TABLE p RENAME x TO w",
    ],
}


@pytest.mark.parametrize("by_root", [True, False])
@pytest.mark.parametrize("change", PARTITIONS)
def test_a_partition_is_followed_and_the_inbox_hears_of_its_rows(link, change, by_root):
    link.source.run(PARTITIONED)
    link.start(f"FOR ALL TABLES WITH (publish_via_partition_root = {by_root})", **FOLLOW)
    link.target.run("SELECT inflow.enable_inbox('p')")
    for statement in PARTITIONS[change]:
        link.backlog("UPDATE p SET v = concat(v, '+')", statement)
        link.assert_same("p", columns="tableoid::regclass, to_jsonb(t)")
    copy = {1, 2, 3, 4}
    for operation, row in link.target.rows(EVENTS):
        copy ^= {row} if operation != "UPDATE" else set()
    assert copy == set(link.source.column("SELECT id FROM p"))


def test_publishing_by_the_root_or_by_the_partitions_can_change(link):
    link.source.run(PARTITIONED)
    link.start("FOR TABLE p", **FOLLOW)
    for row, by_root in enumerate((True, False), 1):
        link.backlog(
            f"DELETE FROM p WHERE id = {row}",
            f"ALTER PUBLICATION pub SET (publish_via_partition_root = {by_root})",
            f"UPDATE p SET v = {row}",
        )
        link.assert_same("p")


@pytest.mark.parametrize("by_root", [True, False])
def test_a_switch_between_root_and_partitions_that_is_undone_unseen_loses_no_change(link, by_root):
    link.source.run(PARTITIONED)
    link.start(f"FOR TABLE p WITH (publish_via_partition_root = {by_root})", **FOLLOW)
    switch = "ALTER PUBLICATION pub SET (publish_via_partition_root = {})".format
    link.backlog(switch(not by_root), "UPDATE p SET v = 'a'", "DELETE FROM p WHERE id = 1", switch(by_root))
    link.assert_same("p")
    assert heals(link) == (1 if by_root else 3)


def test_a_table_that_keeps_its_rows_warns_of_the_changes_that_a_switch_takes_from_it(link):
    link.source.run(PARTITIONED)
    link.start("FOR TABLE p WITH (publish = 'insert, update', publish_via_partition_root)", **FOLLOW)
    link.backlog(
        "INSERT INTO p VALUES (9, 1); DELETE FROM p WHERE id = 9",
        "ALTER PUBLICATION pub SET (publish_via_partition_root = false)",
    )
    link.assert_same("p")
    assert "keeps its rows, because its publications leave deletes out, but misses" in link.target.server.log_text()


def test_columns_trade_names_though_every_partition_is_new(link):
    link.source.run(
        "CREATE TABLE p (id int PRIMARY KEY, a text, b text) PARTITION BY LIST (id)",
        "CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); INSERT INTO p VALUES (1, 'a', 'b')",
    )
    link.start("FOR ALL TABLES WITH (publish = 'insert, update')", **FOLLOW)
    link.backlog(
        "CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2); DROP TABLE p1; INSERT INTO p VALUES (2, 'a', 'b')",
        "ALTER TABLE p RENAME a TO z; ALTER TABLE p RENAME b TO a; ALTER TABLE p RENAME z TO b",
    )
    link.wait()
    assert link.target.rows("SELECT a, b FROM p") == [("b", "a")] * 2


def test_a_detached_partition_that_is_published_by_itself_gets_its_own_key_and_indexes(link):
    link.source.run(PARTITIONED)
    link.start("FOR ALL TABLES WITH (publish_via_partition_root)", create_indexes=True, **FOLLOW)
    link.backlog(
        "ALTER TABLE p DETACH PARTITION p1; CREATE INDEX ON p1 (v)",
        "ALTER TABLE p1 DROP CONSTRAINT p1_pkey, ADD PRIMARY KEY (id)",
    )
    link.assert_same("p", "p1")
    assert link.target.rows(INDEXES) == link.source.rows(INDEXES)


def test_a_partition_that_was_detached_for_a_while_is_healed(link):
    link.source.run(PARTITIONED)
    link.start("FOR TABLE p", **FOLLOW)
    link.backlog(
        "ALTER TABLE p DETACH PARTITION p1",
        "UPDATE p1 SET v = 'unsent'",
        "ALTER TABLE p ATTACH PARTITION p1 FOR VALUES IN (1)",
    )
    link.assert_same("p")


def test_a_table_that_was_out_of_a_published_schema_for_a_while_is_healed(link):
    needs(15, link.source)
    link.source.run(TABLE, "CREATE SCHEMA s")
    link.start("FOR TABLES IN SCHEMA public", **FOLLOW)
    link.backlog("ALTER TABLE t SET SCHEMA s", "INSERT INTO s.t VALUES (1)", "ALTER TABLE s.t SET SCHEMA public")
    link.assert_same("t")


@pytest.mark.parametrize("by_root", [True, False])
@pytest.mark.parametrize("change", ["made again", "published the other way", "both", "renamed too"])
def test_a_parent_is_altered_though_all_its_subscribed_tables_are_new(link, change, by_root):
    link.source.run(PARTITIONED, "ALTER TABLE p ADD n numeric(3, 1)")
    link.start(f"FOR ALL TABLES WITH (publish_via_partition_root = {by_root})", **FOLLOW)
    renewal = {
        "made again": f"DROP TABLE p; {PARTITIONED}; ALTER TABLE p ADD n numeric(3, 1)",
        "published the other way": f"ALTER PUBLICATION pub SET (publish_via_partition_root = {not by_root})",
    }
    renewal["both"] = "; ".join(renewal.values())
    renewal["renamed too"] = f"{renewal['published the other way']}; ALTER TABLE p2 RENAME TO second"
    link.backlog(
        renewal[change],
        "ALTER TABLE p ALTER n TYPE numeric(6, 3), DROP CONSTRAINT p_pkey, ADD w serial, ADD PRIMARY KEY (w, day)",
        "INSERT INTO p (id, day, n) VALUES (1, 1, 1.234)",
    )
    link.assert_same("p", columns="to_jsonb(t)")
    assert differences(link) == []


def test_a_rewrite_is_no_local_write(own_link):
    link = own_link(subscriber={"track_commit_timestamp": "on"})
    link.source.run(TABLE, "INSERT INTO t VALUES (1)")
    link.start(on_conflict="keep_local", **FOLLOW)
    link.source.run("ALTER TABLE t ALTER id TYPE bigint")
    link.wait()
    link.source.run("UPDATE t SET v = 'later'")
    link.assert_same("t")
    assert link.target.rows("TABLE inflow.conflicts") == []


def test_a_partition_that_is_new_and_empty_costs_no_heal_and_an_archive_keeps_a_dropped_one(link):
    link.source.run(PARTITIONED)
    link.start("FOR TABLE p WITH (publish_via_partition_root, publish = 'insert')", **FOLLOW)
    link.source.run("CREATE TABLE p5 PARTITION OF p FOR VALUES IN (5); INSERT INTO p VALUES (5, 5); DROP TABLE p1")
    link.wait()
    assert link.target.column("SELECT tableoid::regclass::text FROM p WHERE id IN (1, 5) ORDER BY id") == ["p1", "p5"]
    assert heals(link) == 0


@pytest.mark.parametrize("policy", ["error", "apply_remote"])
def test_keys_indexes_and_checks_are_followed(link, policy):
    link.both("CREATE TABLE t (id int PRIMARY KEY, a int NOT NULL CONSTRAINT small CHECK (a < 5), b text UNIQUE)")
    link.source.run("CREATE INDEX by_a ON t (a DESC NULLS LAST, b text_pattern_ops); INSERT INTO t VALUES (1, 1, 'x')")
    link.start(follow_schema=True, create_indexes=True, on_conflict=policy)
    for change in (
        "ALTER TABLE t DROP CONSTRAINT t_b_key, DROP CONSTRAINT small; INSERT INTO t VALUES (2, 9, 'x')",
        "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (a, id); INSERT INTO t VALUES (1, 2)",
        "DROP INDEX by_a; CREATE UNIQUE INDEX by_a ON t (a); ALTER TABLE t REPLICA IDENTITY USING INDEX by_a",
    ):
        link.source.run(change)
        eventually(lambda: link.target.digest("t") == link.source.digest("t"))
        link.wait()
        assert link.target.rows(INDEXES) == link.source.rows(INDEXES)
    assert link.target.value("SELECT indisreplident FROM pg_index WHERE indexrelid = 'by_a'::regclass")
    assert differences(link) == [] and heals(link) == 0


@pytest.mark.parametrize("policy", ["error", "apply_remote"])
def test_a_key_that_was_wider_for_a_while_loses_no_row(link, policy):
    link.source.run("CREATE TABLE t (id int PRIMARY KEY, a int NOT NULL); INSERT INTO t VALUES (1, 1)")
    link.start(on_conflict=policy, **FOLLOW)
    key = "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY ({})".format
    link.backlog(key("id, a"), "INSERT INTO t VALUES (1, 2)", "DELETE FROM t WHERE a = 2", key("id"))
    link.assert_same("t")


def test_a_key_waits_for_the_changes_that_it_would_refuse(link):
    link.source.run("CREATE TABLE t (id int PRIMARY KEY, a int)")
    link.start(**FOLLOW)
    link.backlog(
        "INSERT INTO t VALUES (1, 1), (2, 1)",
        "UPDATE t SET a = id",
        "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (a)",
    )
    link.assert_same("t")
    assert link.target.rows(INDEXES) == link.source.rows(INDEXES) and heals(link) == 0


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TYPE mood RENAME VALUE 'low' TO 'blue'",
        "ALTER TYPE mood RENAME VALUE 'low' TO 'x'; ALTER TYPE mood RENAME VALUE 'high' TO 'low'",
        "ALTER TYPE mood RENAME TO feeling; ALTER TYPE home ADD ATTRIBUTE town text",
        "ALTER TYPE home DROP ATTRIBUTE street, ADD ATTRIBUTE town text",
        "ALTER TABLE t ALTER n TYPE numeric(3, 1), ALTER c TYPE text",
    ],
)
def test_changes_from_before_a_type_was_altered_keep_their_meaning(link, change):
    link.source.run(
        """CREATE TYPE mood AS ENUM ('low', 'high'); CREATE TYPE home AS (street text);
        CREATE TABLE t (id int, m mood, h home, n numeric(5, 3), c char(4), PRIMARY KEY (id, m))"""
    )
    link.start(**FOLLOW)
    link.backlog(
        "INSERT INTO t VALUES (1, 'low', '(a)', 1.234, 'c'), (2, 'high', '(b)', 2, '')", change, "UPDATE t SET id = -id"
    )
    link.assert_same("t", columns="to_jsonb(t)")


@pytest.mark.parametrize(
    "here, change",
    [
        ("CREATE VIEW a AS TABLE t; CREATE VIEW b AS TABLE a", "ALTER TABLE t ALTER id TYPE bigint"),
        ("", "ALTER TABLE t ALTER id TYPE uuid USING md5(id::text)::uuid"),
        ("", "CREATE TYPE one AS ENUM ('x'); ALTER TABLE t ALTER v TYPE one USING 'x'"),
        ("", "ALTER TABLE t DROP id, ADD PRIMARY KEY (v); ALTER TABLE t RENAME v TO id"),
        ("CREATE TABLE u (t int REFERENCES t)", "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (v)"),
        ("CREATE TABLE u ()", "ALTER TABLE t RENAME TO u"),
    ],
)
def test_a_stop_spares_other_tables_and_its_hint_works(link, here, change):
    link.source.run(TABLE, "INSERT INTO t VALUES (1, 'a'); CREATE TABLE other (id int)")
    link.start(**FOLLOW)
    link.target.run(here)
    link.backlog(change, "INSERT INTO other VALUES (1)")
    link.target.until("SELECT count(*) = 1 FROM other")
    paste_hint(link)
    table = "u" if "TO u" in change else "t"
    link.source.run(f"UPDATE {table} SET id = id")
    link.assert_same(table, columns="id")
    assert differences(link) == []


def test_an_index_is_in_order_after_a_field_of_its_type_is_dropped(link):
    link.source.run("CREATE TYPE pair AS (a int, b int); CREATE TABLE t (id int PRIMARY KEY, p pair[])")
    link.source.run("INSERT INTO t SELECT i, ARRAY[(i, -i)::pair] FROM generate_series(1, 5) i")
    link.start(**FOLLOW)
    link.target.run("CREATE INDEX ON t (p)")
    link.source.run("ALTER TYPE pair DROP ATTRIBUTE a")
    link.wait()
    check_database(link.target)


def test_a_composite_type_with_other_fields_here_is_a_stop(link):
    link.source.run(TABLE, "CREATE TYPE home AS (street text, town text)")
    link.target.run("CREATE TYPE home AS (town text, street text)")
    link.start(**FOLLOW)
    link.backlog("ALTER TABLE t ADD h home", "INSERT INTO t VALUES (1, 'a', '(street,town)')")
    paste_hint(link)
    link.assert_same("t", columns="to_jsonb(t)")


def test_readers_do_not_queue_behind_a_statement_that_waits_for_its_lock(link):
    link.source.run(TABLE)
    link.start(**FOLLOW)
    with link.target.connect() as report:
        report.execute("BEGIN; TABLE t")
        link.source.run("ALTER TABLE t ADD c int; INSERT INTO t VALUES (1, 'a', 1)")
        link.until("error_sqlstate = '55P03'")
        for _ in range(30):
            link.target.run("SET statement_timeout = '10s'; TABLE t")
    link.assert_same("t")


def test_the_worker_does_not_wait_for_its_own_prepared_transaction(link):
    needs(15, link.source)
    link.source.run(TABLE)
    link.start(two_phase=True, **FOLLOW)
    link.source.run("BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION 'early'")
    link.target.until("SELECT count(*) = 1 FROM pg_prepared_xacts")
    link.backlog("COMMIT PREPARED 'early'", "ALTER TABLE t ADD n serial")
    link.assert_same("t")


def test_a_rewrite_runs_the_tables_code_as_its_owner(link):
    owner = new_role(link.target)
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1)")
    link.target.run(
        f"""CREATE FUNCTION is_owner(bigint) RETURNS bool LANGUAGE sql AS $$ SELECT current_user = '{owner}' $$;
        ALTER TABLE t OWNER TO {owner}, ADD CHECK (is_owner(id))"""
    )
    link.start(follow_schema=True)
    link.source.run("ALTER TABLE t ALTER id TYPE bigint; INSERT INTO t VALUES (5000000000)")
    link.assert_same("t")


def test_a_picture_that_the_first_release_stored_is_completed_without_a_heal(link):
    link.source.run(PARTITIONED)
    link.start("FOR TABLE p WITH (publish_via_partition_root)", **FOLLOW)
    link.call("disable_subscription")
    link.target.run(
        "UPDATE inflow.subscription_table SET remote_layout = remote_layout - '{shape, changed_at, is_unplaced}'::text[]"
    )
    link.source.run(
        "ALTER TABLE p ADD c int DEFAULT 3; CREATE TABLE p5 PARTITION OF p FOR VALUES IN (5); INSERT INTO p VALUES (5, 5)"
    )
    link.call("enable_subscription")
    link.assert_same("p", "p5")
    assert heals(link) == 0
    link.source.run("TRUNCATE p1")
    link.assert_same("p")


def test_created_tables_take_every_row_and_have_statistics(link):
    link.source.run(
        """CREATE TYPE span AS RANGE (subtype = text, collation = "POSIX"); CREATE TYPE mood AS ENUM ('a', 'b', 'c', 'd');
        CREATE TABLE users (id int PRIMARY KEY DEFERRABLE, s span, many span_multirange, frame box);
        CREATE TABLE audit (before users[]);
        CREATE TABLE hashed (m mood) PARTITION BY HASH (m); CREATE TABLE sorted (v text) PARTITION BY RANGE (v text_pattern_ops);
        CREATE TABLE h0 PARTITION OF hashed FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE h1 PARTITION OF hashed FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        CREATE TABLE s0 PARTITION OF sorted DEFAULT; ALTER TABLE users REPLICA IDENTITY FULL;
        INSERT INTO users VALUES (1, '[a,b)', '{[a,b)}'), (2, NULL, NULL); INSERT INTO audit SELECT array_agg(users) FROM users;
        INSERT INTO hashed SELECT unnest(enum_range(NULL::mood))"""
    )
    link.start(create_tables=True)
    link.source.run("UPDATE users SET id = id + 1")
    link.assert_same("users", "audit", "hashed")
    assert "text_pattern_ops" in link.target.value("SELECT pg_get_partkeydef('sorted'::regclass)")
    link.target.until("SELECT count(*) > 0 FROM pg_stats WHERE tablename = 'users'")
    assert differences(link) == []


def test_create_tables_reports_all_that_it_cannot_make(link):
    link.source.run(
        """CREATE TYPE one AS RANGE (subtype = text, subtype_opclass = text_pattern_ops); CREATE TABLE a (x one);
        CREATE TYPE two AS RANGE (subtype = text, subtype_opclass = text_pattern_ops); CREATE TABLE b (x two)"""
    )
    with fails("42704", '2 problems.*"one".*"two"'):
        link.start(create_tables=True)


def test_schema_diff_lists_fixes_that_work_without_follow_schema(link):
    link.source.run(
        "CREATE TYPE mood AS ENUM ('low'); CREATE TABLE t (id int PRIMARY KEY, a int NOT NULL, b text, m mood)",
        PARTITIONED,
    )
    link.start("FOR ALL TABLES WITH (publish_via_partition_root)", create_tables=True)
    assert differences(link) == []
    link.source.run(
        """ALTER TYPE mood ADD VALUE 'high'; ALTER TABLE t RENAME b TO c; CREATE TYPE size AS ENUM ('big');
        ALTER TABLE t ALTER a TYPE bigint, ALTER a DROP NOT NULL, ADD s size, DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, c);
        CREATE TABLE p5 PARTITION OF p FOR VALUES IN (5); CREATE TABLE new (id int); ALTER TABLE t RENAME TO u"""
    )
    found = differences(link)
    assert ('column public.t."a"', "is bigint there, and integer here") in [row[:2] for row in found]
    link.target.run(*(fix for _, _, fix in found))
    assert differences(link) == []
    link.source.run(
        "INSERT INTO u VALUES (1, NULL, 'x', 'high', 'big'), (1, 5000000000, 'y', NULL, NULL); INSERT INTO p VALUES (5, 5)"
    )
    link.assert_same("u", "p5", "new")
