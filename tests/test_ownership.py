"""A resync or a restart removes only the rows that can be nobody else's."""

import pytest

from harness import Link
from support import TABLE, fails


def copy_again(link, call, **options):
    link.call(call, *(["t"] if call == "resync_table" else []), **options)
    link.wait()
    return link.target.rows("SELECT id, v FROM t ORDER BY 1")


@pytest.mark.parametrize("call", ["resync_table", "restart_subscription"])
@pytest.mark.parametrize(
    "publish, delete_extra, kept",
    [("insert, update", None, True), ("insert, update", True, False), ("delete", None, False), ("delete", False, True)],
)
def test_extra_rows_go_only_if_deletes_are_published_or_the_user_insists(link, call, publish, delete_extra, kept):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1, 'right'), (2, 'right')")
    link.start(f"FOR TABLE t WITH (publish = '{publish}')")
    link.target.run("DELETE FROM t WHERE id = 1; UPDATE t SET v = 'wrong'; INSERT INTO t VALUES (3, 'extra')")
    assert copy_again(link, call, delete_extra=delete_extra) == [(1, "right"), (2, "right")] + [(3, "extra")] * kept


@pytest.mark.parametrize("built_in", [False, True])
def test_the_rows_of_another_subscription_stay_also_in_a_partition(link, provider, built_in):
    link.source.run(TABLE, "INSERT INTO t VALUES (1, 'ours')")
    link.target.run(f"{TABLE} PARTITION BY LIST (id); CREATE TABLE part PARTITION OF t DEFAULT")
    link.start()
    other = Link(provider.new_database(), link.target, f"{link.name}_other")
    other.source.run(
        "CREATE TABLE part (id int PRIMARY KEY, v text); INSERT INTO part VALUES (2, 'theirs')",
        "CREATE PUBLICATION pub FOR TABLE part",
    )
    if built_in:
        link.target.run(f"CREATE SUBSCRIPTION {other.name} CONNECTION '{other.source.conninfo}' PUBLICATION pub")
    else:
        other.create()
    link.target.until("SELECT count(*) = 2 FROM t")
    assert copy_again(link, "resync_table") == [(1, "ours"), (2, "theirs")]


def test_a_table_with_no_key_that_must_keep_its_rows_is_refused_by_the_call(link):
    link.both("CREATE TABLE t (id int, v text)")
    link.source.run("INSERT INTO t VALUES (1)")
    link.start("FOR TABLE t WITH (publish = 'insert')")
    with fails("55000", "has no key.*leave deletes out.*delete_extra"):
        link.call("resync_table", "t")
    assert copy_again(link, "resync_table", delete_extra=True) == [(1, None)]


def test_a_resync_keeps_children_and_local_columns_and_still_removes_extra_rows(link):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1, 'same'), (2, 'right')")
    link.start()
    link.target.run(
        "ALTER TABLE t ADD note text DEFAULT 'lost'; UPDATE t SET note = 'kept'; UPDATE t SET v = 'wrong' WHERE id = 2",
        "INSERT INTO t VALUES (3); CREATE TABLE child (id int REFERENCES t ON DELETE CASCADE)",
        "INSERT INTO child VALUES (1), (2), (3)",
        # It skips the update of a row that is right, which must not make that row look extra.
        "CREATE TRIGGER z BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()",
    )
    for trigger in link.target.column("SELECT tgname FROM pg_trigger WHERE tgrelid = 't'::regclass"):
        link.target.run(f'ALTER TABLE t ENABLE ALWAYS TRIGGER "{trigger}"')
    assert copy_again(link, "resync_table") == [(1, "same"), (2, "right")]
    assert link.target.rows("SELECT id, note FROM child JOIN t USING (id) ORDER BY 1") == [(1, "kept"), (2, "kept")]


def test_a_merge_sorts_out_unique_values_that_have_changed_hands(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, v text UNIQUE)")
    link.source.run("INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')")
    link.start()
    link.target.run(
        "ALTER TABLE t ADD note text; DELETE FROM t",
        "INSERT INTO t VALUES (1, 'b', 'of 1'), (2, 'a', 'of 2'), (4, 'c', 'of 4')",
    )
    assert copy_again(link, "resync_table") == [(1, "a"), (2, "b"), (3, "c")]
    assert link.target.column("SELECT note FROM t ORDER BY id") == ["of 1", "of 2", None]


@pytest.mark.parametrize("call", ["resync_table", "restart_subscription"])
@pytest.mark.parametrize("here", ["id int PRIMARY KEY, v text UNIQUE", "id int, v text PRIMARY KEY"])
def test_a_merge_stops_where_two_copied_rows_clash_here(link, call, here):
    link.source.run(TABLE, "INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    link.target.run(f"CREATE TABLE t ({here}, note text)")
    link.start()
    link.call("disable_subscription")
    link.source.run("INSERT INTO t VALUES (3, 'a')")
    link.call(call, *(["t"] if call == "resync_table" else []))
    link.call("enable_subscription")
    assert link.target.until("SELECT error_message FROM inflow.tables").startswith("duplicate key")
    assert link.target.rows("SELECT id, v FROM t ORDER BY 1") == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("call", ["restart_subscription", "verify"])
def test_another_shards_row_with_the_same_id_is_left_alone(link, call):
    link.source.run("CREATE TABLE t (id int PRIMARY KEY, shard int, v text)")
    link.target.run("CREATE TABLE t (id int, shard int, v text, PRIMARY KEY (shard, id))")
    link.source.run("INSERT INTO t VALUES (1, 1, 'ours')")
    link.start()
    link.target.run("DELETE FROM t; INSERT INTO t VALUES (1, 2, 'theirs')")
    link.call(call, delete_extra=False, **({"repair": True} if call == "verify" else {}))
    link.wait()
    assert link.target.column("SELECT v FROM t ORDER BY shard") == ["ours", "theirs"]


def test_a_table_with_no_key_is_not_emptied_through_a_cascade(link):
    link.source.run("CREATE TABLE t (id int, v text); INSERT INTO t VALUES (1)")
    link.target.run("CREATE TABLE t (n serial PRIMARY KEY, id int, v text)")
    link.start()
    link.target.run("CREATE TABLE child (n int REFERENCES t ON DELETE CASCADE); INSERT INTO child SELECT n FROM t")
    for trigger in link.target.column("SELECT tgname FROM pg_trigger WHERE tgrelid = 't'::regclass"):
        link.target.run(f'ALTER TABLE t ENABLE ALWAYS TRIGGER "{trigger}"')
    with fails("55000", "foreign key"):
        link.call("resync_table", "t")


@pytest.mark.parametrize(
    "change",
    ["ALTER TABLE t DETACH PARTITION part", "ALTER PUBLICATION pub SET (publish_via_partition_root = false)"],
    ids=["detached", "published by leaf"],
)
@pytest.mark.parametrize("call", ["restart_subscription", "refresh_subscription"])
def test_rows_that_came_under_another_name_are_neither_doubled_nor_kept_after_their_delete(link, change, call):
    link.both("CREATE TABLE t (id int) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF t DEFAULT")
    link.source.run(
        "ALTER TABLE t REPLICA IDENTITY FULL; ALTER TABLE part REPLICA IDENTITY FULL; INSERT INTO t VALUES (1), (2)"
    )
    link.start("FOR ALL TABLES WITH (publish_via_partition_root)")
    link.call("disable_subscription")
    link.source.run("DELETE FROM t WHERE id = 2")
    (link.both if "DETACH" in change else link.source.run)(change)
    link.call(call)
    link.call("enable_subscription")
    link.assert_same("part")


def test_a_truncate_beside_a_table_that_is_being_copied_fires_no_delete_trigger(link):
    link.both(TABLE, "CREATE TABLE copied (id int PRIMARY KEY)")
    link.source.run("INSERT INTO t VALUES (1); INSERT INTO copied VALUES (1)")
    link.start()
    link.target.run(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'a delete'; END $$",
        "CREATE TRIGGER refuse BEFORE DELETE ON t FOR EACH ROW EXECUTE FUNCTION refuse()",
        "ALTER TABLE t ENABLE ALWAYS TRIGGER refuse",
    )
    link.call("disable_subscription")
    link.call("resync_table", "copied")
    link.source.run("TRUNCATE t, copied")
    link.call("enable_subscription")
    link.assert_same("t", "copied")


@pytest.mark.parametrize("has_local_partition", [False, True])
def test_a_root_that_takes_over_from_its_partitions_gets_their_last_deletes(link, has_local_partition):
    link.both(f"{TABLE} PARTITION BY LIST (id); CREATE TABLE part PARTITION OF t FOR VALUES IN (1, 2)")
    link.source.run("INSERT INTO t VALUES (1), (2)")
    link.start("FOR TABLE t")
    if has_local_partition:
        link.target.run("CREATE TABLE mine PARTITION OF t DEFAULT; INSERT INTO t VALUES (9)")
    link.call("disable_subscription")
    link.source.run("DELETE FROM t WHERE id = 2", "ALTER PUBLICATION pub SET (publish_via_partition_root)")
    link.call("refresh_subscription")
    link.call("enable_subscription")
    link.wait()
    assert link.target.column("SELECT id FROM t ORDER BY 1") == [1] + [9] * has_local_partition


def test_two_subscriptions_truncate_one_table_with_no_deadlock(link):
    link.both(TABLE)
    link.start()
    other = Link(link.source, link.target, f"{link.name}_other")
    other.create()
    other.wait()
    with link.target.connect() as connection, connection.transaction():
        connection.execute("LOCK t")
        link.source.run("TRUNCATE t")
        link.target.until("SELECT count(*) = 2 FROM pg_locks WHERE relation = 't'::regclass AND NOT granted")
    link.wait()
    other.wait()
    assert link.target.column("SELECT group_retries + errors FROM inflow.subscriptions") == [0, 0]
