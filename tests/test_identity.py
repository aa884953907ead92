"""A change lands in the table that it was meant for, or the stream stops and says why."""

import pytest

from support import SWAP, TABLE, fails, needs

ROTATE = f"ALTER TABLE t RENAME TO old; {TABLE}"


def ids(database, table):
    return database.column(f"SELECT id FROM {table} ORDER BY 1")


@pytest.mark.parametrize("archive_first", [False, True])
def test_after_a_rotation_the_archives_changes_stay_out_of_the_live_table(link, archive_first):
    link.both(TABLE)
    link.target.run("CREATE TABLE old (LIKE t INCLUDING ALL)")
    link.start()
    writes = ["INSERT INTO t VALUES (1)", "INSERT INTO old VALUES (2)"]
    link.source.run(ROTATE, *(writes[::-1] if archive_first else writes))
    link.wait()
    # A new worker must remember which table has the name now.
    link.backlog("INSERT INTO old VALUES (3)")
    link.assert_same("t")
    link.call("refresh_subscription")
    link.source.run("INSERT INTO old VALUES (4)")
    link.assert_same("t", "old")


def test_a_renamed_table_goes_on_until_another_takes_its_old_name(link):
    link.both(TABLE)
    link.start()
    link.source.run("ALTER TABLE t RENAME TO old", "INSERT INTO old VALUES (1)")
    link.wait()
    link.backlog(TABLE, "INSERT INTO t VALUES (2)")
    assert "not the one that public.t has followed" in link.until("error_message")
    assert ids(link.target, "t") == [1]
    link.target.run(ROTATE)
    link.call("refresh_subscription")
    link.assert_same("t", "old")


@pytest.mark.parametrize("remedy", ["rename", "refresh"])
def test_tables_that_trade_names_stop_the_stream_until_either_remedy(link, remedy):
    link.both(TABLE, "CREATE TABLE u (LIKE t INCLUDING ALL)")
    link.source.run("INSERT INTO t VALUES (1); INSERT INTO u VALUES (2)")
    link.start()
    link.source.run(SWAP, "INSERT INTO t VALUES (3)")
    assert link.until("error_sqlstate") == "55000"
    assert (ids(link.target, "t"), ids(link.target, "u")) == ([1], [2])
    if remedy == "rename":
        link.target.run(SWAP)
    else:
        link.call("refresh_subscription")
    link.source.run("INSERT INTO u VALUES (4)")
    link.assert_same("t", "u")


def test_a_refresh_does_not_mix_archives_that_have_traded_names(link):
    link.both(TABLE, "CREATE TABLE u (LIKE t INCLUDING ALL)")
    link.source.run("INSERT INTO t VALUES (1); INSERT INTO u VALUES (2)")
    link.start("FOR TABLE t, u WITH (publish = 'insert')")
    link.source.run("DELETE FROM t", SWAP)
    for function in ("refresh_subscription", "restart_subscription"):
        with fails("55000", "archives another table"):
            link.call(function)
    link.target.run(SWAP)
    link.call("refresh_subscription")
    link.source.run("INSERT INTO t VALUES (3)")
    link.wait()
    assert (ids(link.target, "t"), ids(link.target, "u")) == ([2, 3], [1])


def test_changes_from_before_a_rotation_on_both_sides_reach_the_archive(link):
    link.both(TABLE)
    link.start()
    link.call("disable_subscription")
    link.source.run("INSERT INTO t VALUES (1)")
    link.both(ROTATE)
    link.source.run("INSERT INTO t VALUES (2)")
    link.call("refresh_subscription")
    link.call("enable_subscription")
    link.assert_same("t", "old")


def test_a_refresh_after_a_rotation_leaves_earlier_changes_to_the_live_table(link):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1)")
    link.target.run("CREATE TABLE old (LIKE t INCLUDING ALL)")
    link.start()
    link.call("disable_subscription")
    link.source.run("TRUNCATE t", ROTATE, "INSERT INTO t VALUES (2); INSERT INTO old VALUES (3)")
    link.call("refresh_subscription")
    link.call("enable_subscription")
    link.assert_same("t", "old")


def test_a_table_that_is_made_again_within_a_group_gets_its_changes_in_order(link):
    link.both(TABLE)
    link.start()
    # A coalesced update of the old table must be written before the new table's changes.
    link.backlog(
        f"""INSERT INTO t VALUES (1, 'a'); UPDATE t SET v = 'b'; UPDATE t SET v = 'c'; DROP TABLE t; {TABLE};
            INSERT INTO t VALUES (2); UPDATE t SET id = 3"""
    )
    link.wait()
    assert link.target.rows("SELECT * FROM t ORDER BY ctid") == [(1, "c"), (3, None)]
    assert link.status("ARRAY[errors, group_retries]") == [0, 0]


def test_a_refresh_subscribes_a_local_table_that_has_taken_the_name(link):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1)")
    link.start()
    link.target.run(ROTATE)
    link.call("refresh_subscription")
    link.source.run("INSERT INTO t VALUES (2)")
    link.assert_same("t")
    assert link.target.column("SELECT relation::text FROM inflow.tables") == ["t"]


def test_a_key_that_fits_two_rows_stops_the_stream(link):
    link.source.run(TABLE, "INSERT INTO t VALUES (1, 'ours')")
    link.target.run(
        "CREATE TABLE t (site int DEFAULT 2, id int, v text, PRIMARY KEY (site, id))",
        "INSERT INTO t VALUES (1, 1, 'theirs')",
    )
    link.start()
    link.source.run("DELETE FROM t")
    assert link.until("error_sqlstate") == "21000" and ids(link.target, "t") == [1, 1]


@pytest.mark.parametrize("there", ["id int PRIMARY KEY", "id int"])
@pytest.mark.parametrize("here", ["id int PRIMARY KEY", "n serial PRIMARY KEY, id int UNIQUE"])
def test_apply_remote_updates_just_the_duplicate_whichever_side_has_the_key(link, there, here):
    link.source.run(f"CREATE TABLE t ({there}, v text)", "INSERT INTO t VALUES (1, 'other')")
    link.target.run(f"CREATE TABLE t ({here}, v text, note text)")
    link.start(on_conflict="apply_remote")
    link.target.run("INSERT INTO t (id, v, note) VALUES (2, 'local', 'kept')")
    link.source.run("INSERT INTO t VALUES (2, 'remote')")
    link.assert_same("t", columns="id, v")
    assert link.target.column("SELECT note FROM t ORDER BY id") == [None, "kept"]


def test_rows_that_nobody_changed_here_are_no_local_writes(own_link):
    link = own_link(subscriber={"track_commit_timestamp": "on"})
    link.both(TABLE, "INSERT INTO t VALUES (1), (2), (3)")
    link.start(copy_data=False, on_conflict="keep_local")
    link.source.run("UPDATE t SET v = 'seeded' WHERE id = 1")
    link.assert_same("t")
    link.target.run(
        "BEGIN; SAVEPOINT s; ALTER TABLE t ALTER id TYPE bigint; COMMIT", "UPDATE t SET v = 'mine' WHERE id = 3"
    )
    link.source.run("UPDATE t SET v = 'new'")
    link.wait()
    assert link.target.column("SELECT v FROM t ORDER BY id") == ["new", "new", "mine"]


LOOSE_PARTITION = f"{TABLE} PARTITION BY LIST (id); CREATE TABLE part (LIKE t INCLUDING ALL)"
ATTACH = "ALTER TABLE t ATTACH PARTITION part DEFAULT"
BY_ROOT = "FOR ALL TABLES WITH (publish_via_partition_root)"
REMAKE = "DROP TABLE t; CREATE TABLE u (id int PRIMARY KEY, v text)"


def test_a_row_is_found_through_the_root_in_the_transaction_that_put_it_in_the_leaf(link):
    link.both(LOOSE_PARTITION)
    link.start(BY_ROOT)
    link.target.run(ATTACH)
    link.source.run(f"INSERT INTO part VALUES (1), (2); {ATTACH}; UPDATE t SET v = 'new'; DELETE FROM t WHERE id = 2")
    link.assert_same("t")


@pytest.mark.parametrize("is_held", [False, True], ids=["behind", "held"])
@pytest.mark.parametrize("story", ["attached", "made again"])
def test_a_change_outlives_the_pairing_that_it_was_made_under(link, story, is_held):
    table = "part" if story == "attached" else "t"
    link.both(LOOSE_PARTITION if story == "attached" else TABLE)
    link.start(BY_ROOT, on_error="quarantine")
    if is_held:
        link.target.run(f"ALTER TABLE {table} ADD CONSTRAINT picky CHECK (id <> 1)")
    else:
        link.call("disable_subscription")
    link.source.run(f"INSERT INTO {table} VALUES (1)")
    if is_held:
        link.until("quarantined")
        link.target.run(f"ALTER TABLE {table} DROP CONSTRAINT picky")
    if story == "attached":
        link.both(ATTACH)
    else:
        link.source.run(REMAKE)
        link.target.run("ALTER TABLE t RENAME TO u")
    link.call("refresh_subscription", copy_data=False)
    link.call("replay_quarantined" if is_held else "enable_subscription")
    link.wait()
    assert ids(link.target, "t" if story == "attached" else "u") == [1]


def test_a_held_change_of_a_leaf_is_not_overtaken_through_the_root(link):
    link.both(LOOSE_PARTITION)
    link.start(BY_ROOT, on_error="quarantine")
    link.target.run("ALTER TABLE part ADD CONSTRAINT picky CHECK (v <> 'bad')", ATTACH)
    link.source.run("INSERT INTO part VALUES (1, 'bad')", ATTACH, "DELETE FROM t")
    link.until("quarantined = 2")
    link.target.run("ALTER TABLE part DROP CONSTRAINT picky")
    link.call("replay_quarantined")
    link.assert_same("t")


def test_a_pairing_that_a_prepared_transaction_made_is_kept(link):
    needs(15, link.source, link.target)
    link.both(TABLE)
    link.start(two_phase=True)
    link.source.run(f"BEGIN; DROP TABLE t; {TABLE}; INSERT INTO t VALUES (1); PREPARE TRANSACTION '{link.name}'")
    link.source.run(f"COMMIT PREPARED '{link.name}'")
    link.wait()
    link.backlog("ALTER TABLE t RENAME TO u; INSERT INTO u VALUES (2)")
    link.wait()
    assert ids(link.target, "t") == [1, 2]


@pytest.mark.parametrize("is_seen_by_stream", [False, True])
def test_a_refresh_brings_the_rows_that_a_successor_had_before_it_took_the_name(link, is_seen_by_stream):
    link.both(TABLE)
    link.start()
    link.source.run("CREATE TABLE u (LIKE t INCLUDING ALL); INSERT INTO u VALUES (1)")
    link.source.run("DROP TABLE t; ALTER TABLE u RENAME TO t")
    if is_seen_by_stream:
        link.source.run("INSERT INTO t VALUES (2)")
    link.wait()
    link.call("refresh_subscription")
    link.assert_same("t")


def test_a_restart_says_that_it_waits_for_a_prepared_transaction_of_the_old_slot(link):
    needs(15, link.source, link.target)
    link.both(TABLE)
    link.start(two_phase=True)
    link.source.run(f"BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION '{link.name}'")
    gid = link.target.until("SELECT gid FROM pg_prepared_xacts WHERE database = current_database()")
    link.call("disable_subscription")
    link.source.run(f"COMMIT PREPARED '{link.name}'")
    link.call("restart_subscription")
    assert gid in link.until("error_message")
    link.target.run(f"COMMIT PREPARED '{gid}'")
    link.assert_same("t")


def test_the_load_of_a_successor_is_not_added_to_the_table_that_it_replaces(link):
    link.both("CREATE TABLE t (id int)")
    link.source.run("INSERT INTO t VALUES (1)")
    link.start()
    link.call("disable_subscription")
    link.source.run("CREATE TABLE u (id int); INSERT INTO u TABLE t", "DROP TABLE t; ALTER TABLE u RENAME TO t")
    link.call("refresh_subscription")
    link.call("enable_subscription")
    link.assert_same("t")


@pytest.mark.parametrize("follow_schema", [False, True])
def test_a_table_that_has_moved_to_a_new_publication_gets_the_rows_from_between(link, follow_schema):
    link.both(TABLE)
    link.start("FOR TABLE t", follow_schema=follow_schema)
    link.call("disable_subscription")
    link.source.run("INSERT INTO t VALUES (1)", "CREATE PUBLICATION b FOR TABLE t; ALTER PUBLICATION pub DROP TABLE t")
    link.source.run("INSERT INTO t VALUES (2)")
    link.call("alter_subscription", publications="{pub,b}")
    link.call("enable_subscription")
    link.assert_same("t")
