"""What the quarantine takes, and that nothing overtakes it where that could change the outcome."""

import pytest

from support import TABLE, one_by_one

PICKY = "ALTER TABLE t ADD CONSTRAINT picky CHECK (n < 100)"


def held(link):
    link.wait(allow_quarantined=True)
    return link.status("quarantined")


def mend_and_replay(link):
    link.target.run("ALTER TABLE t DROP CONSTRAINT picky")
    link.call("replay_quarantined")
    link.assert_same("t")


@pytest.mark.parametrize("policy", ["error", "apply_remote", "keep_local"])
@pytest.mark.parametrize(
    "changes",
    [
        ["INSERT INTO t VALUES (2, 'b', 500)", "UPDATE t SET v = 'c' WHERE id = 2", "INSERT INTO t VALUES (3, 'b', 0)"],
        ["UPDATE t SET v = 'z', n = 500 WHERE id = 1", "INSERT INTO t VALUES (3, 'a', 0)"],
    ],
    ids=["taken", "given up"],
)
def test_a_unique_value_changes_hands_in_the_providers_order(link, policy, changes):
    link.both("CREATE TABLE t (id int PRIMARY KEY, v text UNIQUE, n int)")
    link.source.run("INSERT INTO t VALUES (1, 'a', 0)")
    link.target.run(PICKY)
    link.start(on_error="quarantine", on_conflict=policy)
    link.source.run(*changes, "INSERT INTO t VALUES (9, 'free', 0)")
    assert held(link) == len(changes) and link.target.column("SELECT id FROM t ORDER BY 1") == [1, 9]
    mend_and_replay(link)
    assert link.target.rows("TABLE inflow.conflicts") == []


@pytest.mark.parametrize(
    "key, identity, first, second",
    [("int", "FULL", "1", "1"), ("numeric", "DEFAULT", "1.0", "1.00"), ("interval", "DEFAULT", "'1 day'", "'24 h'")],
)
def test_a_row_is_held_back_by_the_key_that_finds_it_also_in_a_new_worker(link, key, identity, first, second):
    link.both(f"CREATE TABLE t (id {key} PRIMARY KEY, n int); ALTER TABLE t REPLICA IDENTITY {identity}")
    link.target.run(PICKY)
    link.start(on_error="quarantine")
    link.source.run(f"INSERT INTO t VALUES ({first}, 500)", "DELETE FROM t")
    assert held(link) == 2
    link.backlog(f"INSERT INTO t VALUES ({second}, 1)")
    assert held(link) == 3
    mend_and_replay(link)


def test_a_refused_transaction_in_a_backlog_is_held_before_later_ones(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int)")
    link.source.run("INSERT INTO t VALUES (1, 0)")
    link.target.run(PICKY)
    link.start(on_error="quarantine")
    with link.target.connect() as session, session.transaction():
        session.execute("SELECT FROM t FOR UPDATE")
        link.call("resync_table", "t")
        link.target.until("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted")
        link.source.run("UPDATE t SET n = 500", "INSERT INTO t VALUES (2, 0)", "UPDATE t SET n = 7 WHERE id = 1")
        link.until(f"applied_lsn >= '{link.source.value('SELECT pg_current_wal_lsn()')}'")
    assert held(link) == 2 and link.target.rows("TABLE t ORDER BY 1") == [(1, 0), (2, 0)]
    mend_and_replay(link)


def test_a_deferred_trigger_that_still_refuses_costs_a_replay_only_that_entry(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int)")
    link.target.run(
        PICKY,
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'never'; END $$",
        """CREATE CONSTRAINT TRIGGER late AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.id = 2)
           EXECUTE FUNCTION refuse(); ALTER TABLE t ENABLE REPLICA TRIGGER late""",
    )
    link.start(on_error="quarantine")
    link.source.run("INSERT INTO t VALUES (1, 500)", "INSERT INTO t VALUES (2, 0)")
    assert held(link) == 2
    link.target.run("ALTER TABLE t DROP CONSTRAINT picky")
    assert link.call("replay_quarantined") == 1
    assert link.target.column("SELECT error_message FROM inflow.quarantine") == ["never"]


def test_a_truncate_that_a_foreign_key_refuses_is_held_and_replayed_as_a_truncate(link):
    link.both(TABLE)
    link.source.run("CREATE TABLE unsubscribed (); INSERT INTO t VALUES (1)")
    link.target.run("CREATE TABLE notes (id int REFERENCES t)")
    link.start("FOR TABLE t", on_error="quarantine")
    link.source.run("ALTER PUBLICATION pub ADD TABLE unsubscribed", "TRUNCATE t, unsubscribed")
    assert held(link) == 1 and link.call("replay_quarantined") == 0
    link.target.run("DROP TABLE notes")
    assert link.call("replay_quarantined") == 1
    link.assert_same("t")


def test_a_resync_waits_for_a_replay_that_has_not_committed(link):
    link.both("CREATE TABLE t (n int)")
    link.target.run(PICKY)
    link.start(on_error="quarantine")
    link.source.run("INSERT INTO t VALUES (500)")
    assert held(link) == 1
    link.target.run("ALTER TABLE t DROP CONSTRAINT picky")
    with link.target.connect() as replaying, link.target.connect() as resyncing:
        with replaying.transaction():
            replaying.execute(link.statement("replay_quarantined"))
            resyncing.pgconn.send_query(link.statement("resync_table", "t").encode())
            link.target.until("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted")
        assert resyncing.pgconn.get_result().ntuples == 1 and resyncing.pgconn.get_result() is None
    link.assert_same("t")


def test_the_size_of_the_quarantine_is_about_what_it_takes_on_disk(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int)")
    link.target.run(PICKY)
    link.start(on_error="quarantine")
    link.source.run("INSERT INTO t VALUES (1, 500)", one_by_one(1000, "UPDATE t SET n = i"))
    assert held(link) == 1001
    size = "SELECT pg_total_relation_size('inflow.held_transaction') + pg_total_relation_size('inflow.held_messages')"
    assert 0.5 < link.status("quarantined_bytes") / link.target.value(size) < 1.5


def test_backlogs_that_cannot_be_applied_do_not_grow_without_end(own_link):
    link = own_link(subscriber={"inflow.max_quarantine_size": "8kB"})
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int)")
    link.source.run("INSERT INTO t VALUES (1, 500)")
    link.target.run(PICKY)
    link.source.run("CREATE PUBLICATION pub FOR TABLE t")
    link.create()
    link.until("error_message IS NOT NULL AND applied_lsn IS NOT NULL")
    # While the copy fails, each new snapshot holds all that had piled up.
    link.source.run("INSERT INTO t SELECT generate_series(2, 1000), 0")
    link.until(f"applied_lsn >= '{link.source.value('SELECT pg_current_wal_lsn()')}'")
    link.target.until("SELECT count(*) = 0 FROM inflow.table_backlog")
    link.source.run("DELETE FROM t WHERE id = 1")
    link.assert_same("t")

    # While the backlog itself is refused, the stream stops at the limit.
    with link.target.connect() as session, session.transaction():
        session.execute("SELECT FROM t FOR UPDATE")
        link.call("resync_table", "t")
        link.target.until("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted")
        link.source.run("UPDATE t SET n = 500")
        link.until(f"applied_lsn >= '{link.source.value('SELECT pg_current_wal_lsn()')}'")
    link.until("error_sqlstate = '53400'")
    link.target.run("ALTER TABLE t DROP CONSTRAINT picky")
    link.assert_same("t")


def test_values_that_are_rounded_into_one_here_change_hands_in_order(link):
    link.source.run("CREATE TABLE t (id int PRIMARY KEY, at timestamp, n int)")
    link.target.run("CREATE TABLE t (id int PRIMARY KEY, at timestamp(0) UNIQUE, n int)", PICKY)
    link.start(on_error="quarantine")
    link.source.run(
        "INSERT INTO t VALUES (1, '2020-01-01 00:00:00.1', 500)",
        "DELETE FROM t",
        "INSERT INTO t VALUES (2, '2020-01-01 00:00:00.2', 0)",
    )
    assert held(link) == 3
    link.target.run("ALTER TABLE t DROP CONSTRAINT picky")
    link.call("replay_quarantined")
    assert link.target.column("SELECT id FROM t") == [2] and held(link) == 0
