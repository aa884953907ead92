"""A change lands in the table that it was meant for, or the stream stops and says why."""

import pytest

from support import TABLE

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
    swap = "ALTER TABLE t RENAME TO x; ALTER TABLE u RENAME TO t; ALTER TABLE x RENAME TO u"
    link.both(TABLE, "CREATE TABLE u (LIKE t INCLUDING ALL)")
    link.source.run("INSERT INTO t VALUES (1); INSERT INTO u VALUES (2)")
    link.start()
    link.source.run(swap, "INSERT INTO t VALUES (3)")
    assert link.until("error_sqlstate") == "55000"
    assert (ids(link.target, "t"), ids(link.target, "u")) == ([1], [2])
    if remedy == "rename":
        link.target.run(swap)
    else:
        link.call("refresh_subscription")
    link.source.run("INSERT INTO u VALUES (4)")
    link.assert_same("t", "u")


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
