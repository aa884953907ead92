"""Rows that a heal must keep, while they move through a partition tree or wait for a replay."""

import pytest

from harness import Link
from support import TABLE, fails, notices, one_by_one
from test_health import paste_fix
from test_schema_beside_options import HEALING, paste_hints
from test_schema_changes import FOLLOW

LIST = f"{TABLE} PARTITION BY LIST (id)"
REST = "CREATE TABLE rest PARTITION OF t DEFAULT"
SPLIT = "CREATE TABLE part PARTITION OF t FOR VALUES IN (5, 6)"
ARCHIVE = "FOR ALL TABLES WITH (publish = 'insert, update')"
PICKY = "ALTER TABLE t ADD CONSTRAINT picky CHECK (id > 1)"
MEND = "ALTER TABLE t DROP CONSTRAINT picky"


def ids(database, table="t"):
    return database.column(f"SELECT id FROM {table} ORDER BY 1")


@pytest.fixture
def shards(new_link):
    link, other = new_link(), new_link()
    other.target, other.name = link.target, f"{link.name}_other"
    return link, other


@pytest.mark.parametrize("way_out", ["hint", "same migration"])
def test_a_split_stops_at_the_rows_of_another_shard(shards, way_out):
    link, other = shards
    for each in shards:
        each.source.run(LIST, REST)
        each.start(**FOLLOW)
    other.source.run("INSERT INTO t VALUES (5)")
    other.wait()
    link.backlog(SPLIT, "INSERT INTO t VALUES (6)")
    assert other.name in link.until("error_message")
    if way_out == "hint":
        paste_hints(link, "SELECT relispartition FROM pg_class WHERE relname = 'part'")
    else:
        other.source.run(f"DELETE FROM t; {SPLIT}; INSERT INTO t VALUES (5)")
        other.wait()
    link.until("error_message IS NULL")
    link.wait()
    assert ids(link.target) == ids(link.target, "part") == [5, 6]


@pytest.mark.parametrize("policy", ["error", "keep_local"])
@pytest.mark.parametrize("removal", ["DELETE FROM t", "TRUNCATE t"])
@pytest.mark.parametrize("at_once", [False, True])
def test_a_row_that_was_removed_before_a_split_is_gone(link, policy, removal, at_once):
    link.source.run(LIST, REST, "INSERT INTO t VALUES (5)")
    link.start(on_conflict=policy, **FOLLOW)
    statements = [removal, SPLIT, "INSERT INTO t VALUES (6)"]
    link.backlog(*["; ".join(statements)] if at_once else statements)
    link.wait()
    assert ids(link.target) == [6]


def test_an_archive_gets_the_rows_that_came_and_went_around_a_split(link):
    link.source.run(LIST, REST)
    link.start(ARCHIVE, **FOLLOW)
    link.target.run("SELECT inflow.enable_inbox('t')")
    link.backlog("INSERT INTO t VALUES (5)", "DELETE FROM t", SPLIT, "INSERT INTO t VALUES (6)", "DELETE FROM t")
    link.wait()
    assert ids(link.target) == ids(link.target, "part") == [5, 6]
    assert link.target.column("SELECT new_data->>'id' FROM inflow.event_inbox ORDER BY id") == ["5", "6"]


def test_a_split_waits_for_the_held_changes_of_the_default(link):
    link.both(LIST, REST)
    link.source.run("INSERT INTO t VALUES (5)")
    link.target.run(PICKY)
    link.start(on_conflict="keep_local", on_error="quarantine", **FOLLOW)
    link.source.run("DELETE FROM t; INSERT INTO t VALUES (1)")
    link.until("quarantined")
    link.backlog(SPLIT, "INSERT INTO t VALUES (6)")
    link.until("error_hint ~ 'replay_quarantined'")
    link.target.run(MEND)
    assert link.call("replay_quarantined") == 1
    link.until("error_message IS NULL")
    link.wait()
    assert ids(link.target) == [1, 6]


def test_own_rows_outlast_a_refresh_without_follow_schema(link):
    link.start(**FOLLOW)
    link.target.run("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (102)")
    link.source.run("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    link.wait()
    link.call("alter_subscription", follow_schema=False)
    link.source.run("CREATE PUBLICATION other FOR TABLE t")
    link.call("alter_subscription", publications="{other}")
    link.call("alter_subscription", follow_schema=True)
    link.source.run("ALTER TABLE t ADD r float8 DEFAULT random()", "INSERT INTO t VALUES (2)")
    link.wait()
    assert ids(link.target) == [1, 2, 102]


def test_own_rows_outlast_a_switch_to_the_root(link):
    schema = [LIST, *(f"CREATE TABLE p{n} PARTITION OF t FOR VALUES IN ({n}, {100 + n})" for n in (1, 2))]
    link.start(**FOLLOW)
    link.target.run(*schema, "INSERT INTO t VALUES (102)")
    link.backlog(*schema, "INSERT INTO t VALUES (1), (2)")
    link.wait()
    link.source.run("ALTER PUBLICATION pub SET (publish_via_partition_root)")
    link.wait()
    assert ids(link.target) == [1, 2, 102]


@pytest.mark.parametrize("by_root", [False, True])
@pytest.mark.parametrize("how", ["created", "attached"])
def test_own_rows_outlast_becoming_a_partition(link, how, by_root):
    link.both(LIST)
    link.start(f"FOR ALL TABLES WITH (publish_via_partition_root = {by_root})", **FOLLOW)
    link.target.run("CREATE TABLE part (id int PRIMARY KEY, v text); INSERT INTO part VALUES (5)")
    if how == "created":
        link.source.run(f"{SPLIT}; INSERT INTO t VALUES (6)")
    else:
        link.source.run("CREATE TABLE part (LIKE t INCLUDING ALL); INSERT INTO part VALUES (6)")
        link.wait()
        link.source.run("ALTER TABLE t ATTACH PARTITION part FOR VALUES IN (5, 6)")
    link.wait()
    assert ids(link.target) == [5, 6]


@pytest.mark.parametrize("is_default_published", [False, True])
def test_own_rows_outlast_a_split(link, is_default_published):
    link.start(**FOLLOW)
    link.target.run(LIST, REST, "INSERT INTO t VALUES (5)")
    link.backlog(LIST, REST if is_default_published else "SELECT")
    link.wait()
    link.source.run(SPLIT, "INSERT INTO t VALUES (6)")
    link.wait()
    link.source.run(HEALING)
    link.wait()
    assert ids(link.target) == ids(link.target, "part") == [5, 6]


def test_held_rows_follow_a_rotated_table_whose_name_is_taken_twice(link):
    link.both(TABLE)
    link.target.run(PICKY)
    link.start(on_error="quarantine", **FOLLOW)
    link.source.run("INSERT INTO t VALUES (1), (2)")
    link.until("quarantined")
    for leaving in ("ALTER TABLE t RENAME TO t_old", "DROP TABLE t"):
        link.source.run(f"{leaving}; CREATE TABLE t (LIKE t_old INCLUDING ALL)")
        link.wait(allow_quarantined=True)
    link.target.run("ALTER TABLE t_old DROP CONSTRAINT picky")
    assert link.call("replay_quarantined") == 1
    assert (ids(link.target, "t_old"), ids(link.target)) == ([1, 2], [])


def test_rows_that_were_written_under_a_borrowed_name_reach_their_table(link):
    link.source.run(TABLE, "CREATE TABLE b (LIKE t INCLUDING ALL)")
    link.start(**FOLLOW)
    link.backlog(
        "DROP TABLE t; ALTER TABLE b RENAME TO t",
        "INSERT INTO t VALUES (1)",
        "ALTER TABLE t RENAME TO b; CREATE TABLE t (LIKE b INCLUDING ALL)",
    )
    link.wait()
    assert (ids(link.target, "b"), ids(link.target)) == ([1], [])


@pytest.mark.parametrize("is_archive", [False, True])
def test_a_replay_does_not_overtake_the_backlog_of_a_heal(link, is_archive):
    link.both(TABLE)
    link.target.run(PICKY)
    policy = "error" if is_archive else "keep_local"
    link.start(ARCHIVE if is_archive else "FOR TABLE t", on_error="quarantine", on_conflict=policy, **FOLLOW)
    link.source.run("INSERT INTO t VALUES (1)")
    link.until("quarantined")
    link.source.run(HEALING, "INSERT INTO t VALUES (3)")
    link.target.until("SELECT error_message ~ 'quarantined' FROM inflow.tables")
    link.source.run(
        "INSERT INTO t VALUES (5, 'old')",
        "UPDATE t SET v = 'new' WHERE id IN (1, 5); DELETE FROM t WHERE id = 5",
        "INSERT INTO t VALUES (7, 'late')",
        "DELETE FROM t WHERE id = 7",
    )
    link.until("quarantined = 2")
    link.target.run(MEND)
    assert link.call("replay_quarantined") == 2
    link.until("error_message IS NULL")
    link.wait()
    expected = [(1, "new"), (3, None)] + [(5, "new"), (7, "late")] * is_archive
    assert link.target.rows("SELECT id, v FROM t ORDER BY 1") == expected


def leave(link):
    link.source.run("ALTER PUBLICATION pub DROP TABLE t")
    link.call("refresh_subscription")


def rejoin(link, **options):
    link.source.run("ALTER PUBLICATION pub ADD TABLE t")
    link.call("refresh_subscription", **options)


def test_a_table_that_comes_back_with_no_copy_remembers_its_last(link):
    link.both("CREATE TABLE t (id int)")
    link.target.run(PICKY)
    link.start("FOR TABLE t", on_error="quarantine")
    link.source.run("INSERT INTO t VALUES (1)")
    link.until("quarantined")
    link.target.run(MEND)
    link.call("resync_table", "t")
    link.wait(allow_quarantined=True)
    leave(link)
    rejoin(link, copy_data=False)
    assert link.call("replay_quarantined") == 1
    assert ids(link.target) == [1]


def test_a_table_with_rows_comes_back_only_after_its_held_delete(link):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (2)")
    link.target.run(PICKY)
    link.start("FOR TABLE t", on_error="quarantine", on_conflict="apply_remote")
    link.source.run("INSERT INTO t VALUES (1); DELETE FROM t WHERE id = 2")
    link.until("quarantined")
    link.target.run(MEND)
    leave(link)
    with fails("55000", "quarantined"):
        rejoin(link)
    assert link.call("replay_quarantined") == 1
    link.call("refresh_subscription")
    link.wait()
    assert ids(link.target) == [1]


def test_a_replay_spares_a_table_that_another_subscription_has_taken_over(link):
    link.both(TABLE)
    link.target.run("ALTER TABLE t ADD CONSTRAINT picky CHECK (v <> 'bad')")
    link.source.run("INSERT INTO t VALUES (1, 'a')")
    link.start("FOR TABLE t", on_error="quarantine")
    link.source.run("UPDATE t SET v = 'bad'")
    link.until("quarantined")
    leave(link)
    link.source.run("CREATE PUBLICATION two FOR TABLE t", "UPDATE t SET v = 'good'")
    link.target.run("TRUNCATE t", MEND)
    other = Link(link.source, link.target, f"{link.name}_two")
    other.create(publications="{two}")
    other.wait()
    with link.target.connect() as connection:
        warnings = notices(connection)
        connection.execute(link.statement("replay_quarantined"))
    assert link.target.rows("TABLE t") == [(1, "good")]
    assert "are given up" in warnings[0].message


def test_two_workers_truncate_one_table_with_no_deadlock(shards):
    link, other = shards
    link.target.run(TABLE)
    for each in shards:
        each.source.run(TABLE)
        each.start()
        each.call("disable_subscription")
        each.source.run(one_by_one(100, "TRUNCATE t"))
    start = link.target.server.log.stat().st_size
    link.target.run("SELECT inflow.enable_subscription(name) FROM inflow.subscriptions")
    link.wait()
    other.wait()
    assert "deadlock detected" not in link.target.server.log_text(start)


def pause_heals(link):
    """A heal of a table that keeps its rows waits while one of its changes is held."""
    link.source.run("INSERT INTO t VALUES (1)")
    link.until("quarantined")
    link.source.run(HEALING, "INSERT INTO t VALUES (3)")
    link.target.until("SELECT error_message ~ 'quarantined' FROM inflow.tables")


@pytest.mark.parametrize("end", ["DROP TABLE t", f"DROP TABLE t; {TABLE}"])
def test_an_archive_gets_the_backlog_of_a_table_that_goes_during_its_heal(link, end):
    link.both(TABLE)
    link.target.run(PICKY)
    link.start(ARCHIVE, on_error="quarantine", **FOLLOW)
    pause_heals(link)
    link.source.run("INSERT INTO t VALUES (5)", end)
    link.source.run("CREATE TABLE marker (id int PRIMARY KEY); INSERT INTO marker VALUES (1)")
    link.target.until("SELECT to_regclass('marker') IS NOT NULL")
    link.target.run(MEND)
    if end == "DROP TABLE t":
        link.wait(allow_quarantined=True)
    else:
        link.target.until(
            "SELECT bool_or(error_message ~ 'quarantined') AND bool_or(state = 'ready') FROM inflow.tables"
        )
    assert link.call("replay_quarantined") == 1
    link.until("error_message IS NULL")
    link.wait()
    assert ids(link.target) == [1, 3, 5]


def hold_a_split(link, publication=ARCHIVE, **options):
    link.both(LIST, REST)
    link.target.run("ALTER TABLE rest ADD CONSTRAINT picky CHECK (id > 1)")
    link.start(publication, on_error="quarantine", **options, **FOLLOW)
    link.source.run("INSERT INTO t VALUES (1)")
    link.until("quarantined")
    link.source.run(SPLIT, "INSERT INTO t VALUES (6)")
    link.until("error_message ~ 'cannot attach a partition beside'")
    link.target.run("ALTER TABLE rest DROP CONSTRAINT picky")


def test_an_archive_keeps_a_partition_that_is_dropped_while_it_waits(link):
    hold_a_split(link)
    link.source.run("DROP TABLE part")
    link.until("error_message IS NULL")
    link.wait(allow_quarantined=True)
    assert link.call("replay_quarantined") == 1
    assert ids(link.target) == [1, 6]


@pytest.mark.parametrize("publication", [ARCHIVE, "FOR ALL TABLES"])
@pytest.mark.parametrize("is_resynced", [False, True])
def test_a_partition_that_waits_needs_follow_schema_and_lets_a_replay_through(link, publication, is_resynced):
    hold_a_split(link, publication)
    with fails("55000", "waits to be attached"):
        link.call("alter_subscription", follow_schema=False)
    if is_resynced:
        link.call("resync_table", "part")
    assert link.call("replay_quarantined") == 1
    link.until("error_message IS NULL")
    link.wait()
    assert ids(link.target) == [1, 6]


@pytest.mark.parametrize("has_default", [False, True])
def test_kept_rows_that_join_a_parent_make_events(link, has_default):
    link.source.run(LIST, "CREATE TABLE part (LIKE t INCLUDING ALL); INSERT INTO part VALUES (6)")
    if has_default:
        link.source.run(REST, "INSERT INTO t VALUES (5)")
    link.start(ARCHIVE, **FOLLOW)
    link.source.run("CREATE TABLE other PARTITION OF t FOR VALUES IN (9)", "DELETE FROM t")
    link.wait()
    link.target.run("SELECT inflow.enable_inbox('t')")
    link.source.run("ALTER TABLE t ATTACH PARTITION part FOR VALUES IN (5, 6)")
    link.wait()
    assert ids(link.target, "part") == [5] * has_default + [6]
    events = "SELECT table_name, operation, row_key FROM inflow.event_inbox"
    assert link.target.rows(events) == [("t", "INSERT", {"id": 6})]


def test_a_default_that_the_provider_has_detached_is_not_split(link):
    link.source.run(LIST, REST, "INSERT INTO t VALUES (5, 'old')")
    link.start(on_conflict="keep_local", **FOLLOW)
    link.source.run("ALTER TABLE t DETACH PARTITION rest", SPLIT, "INSERT INTO t VALUES (6)")
    link.until("error_message ~ 'may still change'")
    link.source.run(
        "WITH moved AS (DELETE FROM rest RETURNING id) INSERT INTO t SELECT id, 'new' FROM moved;"
        "ALTER TABLE t ATTACH PARTITION rest DEFAULT"
    )
    link.until("error_message IS NULL")
    link.wait()
    assert link.target.rows("SELECT * FROM t ORDER BY 1") == [(5, "new"), (6, None)]


def test_an_archive_with_no_key_takes_a_new_partition(link):
    link.source.run("CREATE TABLE t (id int, v json) PARTITION BY LIST (id)", REST)
    link.start("FOR ALL TABLES WITH (publish = 'insert')", **FOLLOW)
    link.backlog(SPLIT, "INSERT INTO t VALUES (5, '{}'), (6, NULL)", "DELETE FROM t WHERE id = 5")
    link.wait()
    assert ids(link.target) == [5, 6]


def test_an_archive_with_no_key_stops_at_a_heal_that_has_work(link):
    link.source.run("CREATE TABLE t (id int)", "INSERT INTO t VALUES (1)")
    link.start("FOR ALL TABLES WITH (publish = 'insert')", **FOLLOW)
    link.source.run(HEALING, "INSERT INTO t VALUES (2)")
    link.target.until("SELECT error_message ~ 'it has no key' FROM inflow.tables")


TRADE_LABELS = "; ".join(f"ALTER TYPE mood RENAME VALUE '{old}' TO '{new}'" for old, new in ("ax", "ba", "xb"))


def test_rows_that_were_written_while_labels_were_traded_are_healed(link):
    link.source.run("CREATE TYPE mood AS ENUM ('a', 'b')", "CREATE TABLE t (id int PRIMARY KEY, v mood)")
    link.start(**FOLLOW)
    link.backlog(TRADE_LABELS, "INSERT INTO t VALUES (1, 'a')", TRADE_LABELS)
    link.wait()
    assert link.target.column("SELECT v::text FROM t") == ["b"]


def test_a_table_that_has_left_waits_for_no_heal(link):
    link.source.run("CREATE TYPE mood AS ENUM ('a', 'b')", "CREATE TABLE gone (id int PRIMARY KEY, v mood)", TABLE)
    link.start("FOR TABLE t, gone", **FOLLOW)
    with link.target.connect() as locker:
        # The stream cannot pass the table's leaving, so the table is still subscribed when the labels are traded.
        locker.execute("BEGIN; LOCK t IN SHARE MODE")
        link.backlog("INSERT INTO t VALUES (1)", "ALTER PUBLICATION pub DROP TABLE gone")
        link.target.until("SELECT bool_or(remote_layout ? 'left_at') FROM inflow.subscription_table")
        link.call("disable_subscription")
    link.source.run("ALTER TABLE t ADD v2 mood")
    link.backlog(TRADE_LABELS)
    link.wait()
    assert ids(link.target) == [1]
    link.target.until("SELECT array_agg(relation::text) = '{t}' FROM inflow.subscription_table")


TREE = """CREATE TABLE t (id int PRIMARY KEY, a int, b text) PARTITION BY RANGE (id);
    CREATE TABLE low (b text, id int NOT NULL, a int); ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (10);
    CREATE TABLE high PARTITION OF t DEFAULT; INSERT INTO t VALUES (1, 1, 'x'), (11, 2, 'y'), (12, 3, 'z')"""
TRADE_COLUMNS = "; ".join(f"ALTER TABLE t RENAME {old} TO {new}" for old, new in ("ax", "ba", "xb"))


def by_root(wanted):
    return f"ALTER PUBLICATION pub SET (publish_via_partition_root = {wanted})"


@pytest.mark.parametrize("first", [True, False])
def test_columns_that_trade_names_during_a_switch_of_the_root_keep_their_values(link, first):
    link.source.run(TREE)
    link.start(f"FOR TABLE t WITH (publish_via_partition_root = {first})", **FOLLOW)
    for wanted in (not first, first):
        link.backlog(by_root(wanted), TRADE_COLUMNS, "DELETE FROM t WHERE id = 12")
        link.assert_same("t", columns="id, a, b, pg_typeof(a)")


def test_a_switch_of_the_root_that_is_undone_half_way_still_owns_its_rows(link):
    link.source.run(TREE)
    link.start("FOR TABLE t WITH (publish_via_partition_root)", **FOLLOW)
    link.target.run("ALTER TABLE high SET UNLOGGED")
    link.backlog(by_root(False))
    link.target.until("SELECT array_agg(relation::text) = '{low}' FROM inflow.tables")
    link.call("disable_subscription")
    link.target.run("ALTER TABLE high SET LOGGED")
    link.backlog(by_root(True), TRADE_COLUMNS, "DELETE FROM t WHERE id = 12")
    link.assert_same("t", columns="id, a, b")


BY_ROOT = "FOR TABLE t WITH (publish_via_partition_root)"
DETACH = "ALTER TABLE t DETACH PARTITION part"
ATTACH = "ALTER TABLE t ATTACH PARTITION part FOR VALUES IN (5, 6)"
LOSE = "DELETE FROM part WHERE id = 5"
LOADED = "CREATE TABLE loaded (LIKE t); INSERT INTO loaded VALUES (7); ALTER TABLE t ATTACH PARTITION loaded FOR VALUES IN (7, 8)"
SWITCH = "ALTER PUBLICATION pub SET (publish_via_partition_root = {})"
# Each list is made while the subscription is away, so it has one look after each.
UNSENT_DELETES = {
    "published anew": [["ALTER PUBLICATION pub DROP TABLE t", LOSE, "ALTER PUBLICATION pub ADD TABLE t"]],
    "attached again": [[DETACH, LOSE, ATTACH]],
    "seen detached": [[DETACH], [LOSE, ATTACH]],
    "made again": [["DROP TABLE part", SPLIT]],
    "seen dropped": [["DROP TABLE part"], [SPLIT]],
    "swapped": [["DROP TABLE part", SPLIT.replace("TABLE part", "TABLE fresh")]],
    "truncated": [["TRUNCATE part"]],
    "new and truncated": [[LOADED, "INSERT INTO t VALUES (8)", "TRUNCATE loaded"]],
    "seen unlogged": [["ALTER TABLE part SET UNLOGGED"], [LOSE, "ALTER TABLE part SET LOGGED"]],
    "switched and back": [[SWITCH.format(False), LOSE, SWITCH.format(True)]],
    "switched": [[LOSE, SWITCH.format(False)]],
    "switched after a gap": [[DETACH, LOSE, ATTACH], [SWITCH.format(False)], [SWITCH.format(True)]],
}


def doubts_after(link, looks, **options):
    link.source.run(LIST, SPLIT, "CREATE TABLE other PARTITION OF t FOR VALUES IN (1)", "INSERT INTO t VALUES (1), (5)")
    link.start(BY_ROOT, **FOLLOW, **options)
    for statements in looks:
        link.backlog(*statements)
        link.wait()
    return link.target.column("SELECT DISTINCT kind FROM inflow.health()")


@pytest.mark.parametrize("way", UNSENT_DELETES)
def test_a_table_that_keeps_its_rows_shows_when_deletes_may_not_have_been_sent(link, way):
    assert doubts_after(link, UNSENT_DELETES[way], on_conflict="keep_local") == ["may_diverge"]
    link.call("reset_counts")
    link.backlog("CREATE TABLE late PARTITION OF t FOR VALUES IN (9)", "INSERT INTO t VALUES (9)")
    link.wait()
    assert link.target.column("SELECT kind FROM inflow.health()") == []


def test_a_table_whose_heal_removes_rows_leaves_no_doubt(link):
    ways = ["published anew", "attached again", "made again", "truncated", "switched"]
    assert doubts_after(link, [it for way in ways for it in UNSENT_DELETES[way]]) == []
    link.assert_same("t")


def test_partitions_that_only_come_or_go_leave_no_doubt(link):
    assert doubts_after(link, [["DROP TABLE part"], [LOADED]], on_conflict="keep_local") == []
    assert ids(link.target) == [1, 5, 7]


def test_a_concurrent_detach_that_waits_leaves_no_doubt(link):
    doubts_after(link, [], on_conflict="keep_local")
    with link.source.connect() as reader, reader.transaction():
        reader.execute("TABLE t")
        with link.source.connect() as session, fails("57014"):
            session.execute("SET statement_timeout = '1s'")
            session.execute(f"{DETACH} CONCURRENTLY")
    assert link.source.value("SELECT bool_or(inhdetachpending) FROM pg_inherits")
    link.wait()
    assert link.target.column("SELECT kind FROM inflow.health()") == []


@pytest.mark.parametrize("has_toast", [False, True])
def test_an_archive_gets_the_rows_that_were_loaded_while_a_partition_was_unlogged(link, has_toast):
    link.source.run(LIST if has_toast else LIST.replace("v text", "v int"), SPLIT)
    link.start("FOR TABLE t WITH (publish_via_partition_root, publish = 'insert, update')", **FOLLOW)
    link.backlog(
        "CREATE UNLOGGED TABLE rest PARTITION OF t DEFAULT; INSERT INTO t VALUES (1); ALTER TABLE rest SET LOGGED"
    )
    link.assert_same("t")
    link.backlog(
        "ALTER TABLE part SET UNLOGGED", "INSERT INTO t VALUES (5)", *["ALTER TABLE part SET LOGGED"] * has_toast
    )
    link.wait()
    link.backlog("ALTER TABLE part SET LOGGED")
    link.assert_same("t")


def test_the_fix_for_a_table_that_keeps_its_rows_removes_none_and_a_new_mapping_keeps_the_doubt(link):
    doubts_after(link, UNSENT_DELETES["attached again"], on_conflict="keep_local")
    link.target.run("INSERT INTO t VALUES (6)")
    link.call("alter_subscription", mapping='{"tables": {"public.t": {"omit": ["v"]}}}')
    link.wait()
    paste_fix(link, "may_diverge")
    link.wait()
    assert ids(link.target) == [1, 5, 6]
    assert link.target.column("SELECT kind FROM inflow.health()") == ["may_diverge"]


@pytest.mark.parametrize("follow_schema", [False, True])
@pytest.mark.parametrize("on_conflict, expected", [("error", [2, 3]), ("keep_local", [1, 2, 3, 9])])
def test_a_table_that_was_excluded_for_a_while_is_healed(link, follow_schema, on_conflict, expected):
    link.both(TABLE, "CREATE TABLE u (LIKE t INCLUDING ALL)")
    link.source.run("INSERT INTO t VALUES (1, 'plain'), (2, 'plain')")
    link.start(follow_schema=follow_schema, on_conflict=on_conflict)
    link.target.run("INSERT INTO t VALUES (9)")
    link.call("alter_subscription", mapping='{"exclude": ["public.t"]}')
    link.source.run("DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (3)")
    link.call("alter_subscription", mapping='{"exclude": ["public.t", "public.u"]}')
    link.wait()
    assert ids(link.target) == [1, 2, 9]
    link.call("alter_subscription", mapping='{"tables": {"public.t": {"omit": ["v"]}}, "exclude": ["public.u"]}')
    link.wait()
    assert link.target.rows("TABLE t ORDER BY 1") == [(id, None) for id in expected]
    assert link.target.column("SELECT kind FROM inflow.health()") == ["may_diverge"] * (on_conflict == "keep_local")


@pytest.mark.parametrize("follow_schema", [False, True])
def test_a_table_that_was_excluded_from_the_start_keeps_its_own_rows(link, follow_schema):
    link.both(TABLE, "CREATE TABLE u (LIKE t INCLUDING ALL)")
    link.source.run("INSERT INTO t VALUES (1)")
    link.target.run("INSERT INTO t VALUES (9)")
    link.start(follow_schema=follow_schema, mapping='{"exclude": ["public.t"]}')
    link.call("alter_subscription", mapping="{}")
    link.wait()
    assert ids(link.target) == [1, 9]
    assert link.target.column("SELECT kind FROM inflow.health()") == ["may_diverge"]


def test_a_table_that_is_away_is_healed_on_its_return_after_another_ones_mapping_has_changed(link):
    link.source.run(TABLE, "CREATE TABLE u (LIKE t INCLUDING ALL)", "INSERT INTO t VALUES (1), (2)")
    link.start("FOR TABLE t, u", **FOLLOW)
    link.backlog("ALTER PUBLICATION pub DROP TABLE t", "DELETE FROM t WHERE id = 1")
    link.wait()
    link.call("alter_subscription", mapping='{"tables": {"public.u": {"omit": ["v"]}}}')
    link.backlog("ALTER PUBLICATION pub ADD TABLE t")
    link.assert_same("t")
