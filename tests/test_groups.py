"""Groups beside triggers, commit times and a quarantine: that they form, and that the results are those without them."""

import pytest

from harness import Link
from support import TABLE, fails, one_by_one

COUNT = 200
INSERTS = one_by_one(COUNT, "INSERT INTO t VALUES (i)")
TIMES = {"track_commit_timestamp": "on"}


def commits(link, table="t"):
    return link.target.value(f"SELECT count(DISTINCT xmin::text) FROM {table}")


def is_grouped(link, table="t", retries=0):
    """A shortcut that fails is retried without it, which gives the right rows too."""
    assert link.status("group_retries") == retries
    return commits(link, table) < COUNT / 2


def trigger(link, event, body, table="t", kind="TRIGGER", timing=""):
    link.target.run(
        f"""CREATE TABLE IF NOT EXISTS seen (place serial, n int);
        CREATE FUNCTION on_{table}() RETURNS trigger LANGUAGE plpgsql SET search_path = public SET enable_seqscan = off
            AS $$ BEGIN {body}; RETURN NULL; END $$;
        CREATE {kind} watch AFTER {event} ON {table} {timing} FOR EACH ROW EXECUTE FUNCTION on_{table}();
        ALTER TABLE {table} ENABLE ALWAYS TRIGGER watch"""
    )


def seen(link):
    link.wait()
    return link.target.column("SELECT n FROM seen ORDER BY place")


def test_group_through_takes_its_words_in_any_case_and_no_others(link):
    link.both(TABLE)
    link.start(group_through="{Commit_Times,TRIGGERS,triggers}")
    link.call("alter_subscription", streaming=True)
    assert link.status("group_through") == ["triggers", "commit_times"]
    with fails("22023", "group_through.*rules.*'triggers', 'commit_times'"):
        link.call("alter_subscription", group_through="{triggers,rules}")
    with fails("22004", "group_through"):
        link.call("alter_subscription", group_through="{NULL}")
    link.call("alter_subscription", group_through="{}")
    assert link.status("group_through") == []


@pytest.mark.parametrize(
    "event, through, grouped",
    [
        ("INSERT", "{}", False),
        ("INSERT", "{commit_times}", False),
        ("INSERT", "{triggers}", True),
        ("UPDATE OR DELETE", "{}", True),
    ],
)
def test_a_trigger_ends_a_group_only_if_it_fires_and_may_not_be_grouped_through(link, event, through, grouped):
    link.both(TABLE)
    trigger(link, event, "INSERT INTO seen (n) SELECT count(*) FROM t")
    link.start(group_through=through)
    link.backlog(INSERTS)
    assert seen(link) == (list(range(1, COUNT + 1)) if event == "INSERT" else [])
    assert is_grouped(link) == grouped


def test_a_trigger_sees_each_earlier_change_of_a_table_that_stays_open(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int); CREATE INDEX ON t (n)", "CREATE TABLE other (id int)")
    trigger(link, "INSERT", "INSERT INTO seen (n) SELECT sum(n) FROM t WHERE n > 0", "other")
    link.start(group_through="{triggers}")
    # Queued rows, index entries that wait, and folded updates.
    link.backlog(
        one_by_one(
            20,
            """INSERT INTO t SELECT i * 1000 + k, 1 FROM generate_series(1, 150) k;
            FOR k IN 1..3 LOOP UPDATE t SET n = n + 1 WHERE id = 1001; END LOOP; INSERT INTO other VALUES (i)""",
        )
    )
    assert seen(link) == [153 * i for i in range(1, 21)]
    assert link.status("group_retries") == 0 and commits(link, "other") < 20


def test_a_trigger_sees_the_rows_of_a_partition_that_has_none(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id)")
    link.both("CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10); CREATE TABLE high PARTITION OF t DEFAULT")
    trigger(link, "INSERT", "INSERT INTO seen (n) SELECT count(*) FROM t", "high")
    link.start("FOR TABLE t WITH (publish_via_partition_root)")
    link.source.run("INSERT INTO t VALUES (1), (2), (10), (3), (11)")
    assert seen(link) == [3, 5]


@pytest.mark.parametrize(
    "event, change",
    [
        ("UPDATE", "INSERT INTO t VALUES (1, 'remote')"),
        ("INSERT", "UPDATE t SET v = 'remote' WHERE id = 2"),
        ("DELETE", "UPDATE t SET v = 'local' WHERE id = 3"),
    ],
)
def test_a_trigger_that_only_a_conflict_fires_sees_the_rows_before_it(link, event, change):
    link.both("CREATE TABLE t (id int PRIMARY KEY, v text UNIQUE)", "CREATE TABLE other (id int)")
    link.source.run("INSERT INTO t VALUES (2), (3)")
    link.start(on_conflict="apply_remote")
    link.target.run("INSERT INTO t VALUES (1, 'local'); DELETE FROM t WHERE id = 2")
    trigger(link, event, "INSERT INTO seen (n) SELECT count(*) FROM other")
    link.source.run(f"INSERT INTO other VALUES (1), (2); {change}")
    assert seen(link) == [2]


def test_a_trigger_that_a_move_between_partitions_fires_sees_the_rows_before_it(link):
    link.source.run("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    link.target.run(
        """CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id);
        CREATE TABLE one PARTITION OF t FOR VALUES IN (1); CREATE TABLE rest PARTITION OF t DEFAULT"""
    )
    link.both("CREATE TABLE other (id int)")
    trigger(link, "DELETE", "INSERT INTO seen (n) SELECT count(*) FROM other")
    link.start()
    link.source.run("INSERT INTO other VALUES (1), (2); UPDATE t SET id = 2")
    assert seen(link) == [2]


def test_a_deferred_trigger_fires_at_the_end_of_its_own_source_transaction(link):
    link.both(TABLE, "CREATE TABLE other (id int)")
    count = "INSERT INTO seen (n) SELECT count(*) FROM other"
    trigger(link, "INSERT", count, kind="CONSTRAINT TRIGGER", timing="INITIALLY DEFERRED")
    link.start(group_through="{triggers}")
    link.backlog(one_by_one(COUNT, "INSERT INTO t VALUES (i); INSERT INTO other VALUES (i)"))
    assert seen(link) == list(range(1, COUNT + 1)) and is_grouped(link)


def test_a_deferred_trigger_refuses_a_transaction_that_a_later_one_mends(link):
    link.both(TABLE)
    check = "IF EXISTS (SELECT FROM t WHERE v = 'bad') THEN RAISE 'refused'; END IF"
    trigger(link, "INSERT", check, kind="CONSTRAINT TRIGGER", timing="INITIALLY DEFERRED")
    link.start(group_through="{triggers}")
    link.backlog("INSERT INTO t VALUES (1)", "INSERT INTO t VALUES (2, 'bad')", "UPDATE t SET v = 'good'")
    assert link.until("error_message") == "refused" and link.target.column("SELECT id FROM t") == [1]


def test_a_trigger_may_truncate_a_table_that_was_written_before_it(link):
    link.both(TABLE, "CREATE TABLE other (id int)")
    trigger(link, "INSERT", "BEGIN TRUNCATE other; EXCEPTION WHEN OTHERS THEN NULL; END")
    link.start()
    link.source.run("INSERT INTO other VALUES (1); INSERT INTO t VALUES (1); INSERT INTO other VALUES (2)")
    link.wait()
    assert link.target.column("TABLE other") == [2] and link.status("errors") == 0


def test_events_keep_their_order_and_their_source_in_a_group_with_triggers(link):
    link.both(TABLE, "CREATE TABLE other (id int)")
    trigger(link, "INSERT", "INSERT INTO seen (n) SELECT count(*) FROM inflow.event_inbox", "other")
    link.target.run("SELECT inflow.enable_inbox('t')")
    link.start(group_through="{triggers}")
    link.backlog(one_by_one(COUNT, "INSERT INTO t VALUES (i); INSERT INTO other VALUES (i)"))
    assert seen(link) == list(range(1, COUNT + 1)) and is_grouped(link)
    assert link.target.value("SELECT count(DISTINCT source_lsn) FROM inflow.event_inbox") == COUNT


def test_conflicts_in_a_group_are_settled_by_the_time_of_each_source_transaction(own_link):
    link = own_link(TIMES, TIMES)
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (-1), (-2)")
    link.start(on_conflict="newest_wins", group_through="{commit_times}")
    link.call("disable_subscription")
    link.source.run("UPDATE t SET v = 'earlier' WHERE id = -1")
    link.target.run("UPDATE t SET v = 'local'")
    link.source.run("UPDATE t SET v = 'later' WHERE id = -2")
    link.source.run(one_by_one(COUNT, "INSERT INTO t VALUES (i); UPDATE t SET v = i WHERE id IN (1, -2)"))
    link.call("enable_subscription")
    link.wait()
    assert link.target.column("SELECT v FROM t WHERE id < 2 ORDER BY id") == [str(COUNT), "local", str(COUNT)]
    assert link.target.column("SELECT resolution FROM inflow.conflicts ORDER BY id") == ["keep_local", "apply_remote"]
    assert is_grouped(link)
    last = f"SELECT pg_xact_commit_timestamp(xmin) FROM t WHERE id = {COUNT}"
    assert link.target.value(last) == link.source.value(last)

    # Another subscription would compare its changes with the times of our groups.
    other = Link(link.source.server.new_database(), link.target, "other")
    other.source.run(TABLE)
    other.start(on_conflict="newest_wins")
    link.backlog("DELETE FROM t WHERE id > 0", INSERTS)
    link.wait()
    assert commits(link, "t WHERE id > 0") == COUNT
    reasons = dict(link.target.rows("SELECT subscription, slow_because FROM inflow.tables"))
    assert "another subscription" in reasons[link.name] and "track_commit_timestamp" in reasons["other"]


@pytest.fixture
def holding(link):
    """Starts a subscription whose quarantine holds the update of row 0 to the value `refused`."""

    def start(**options):
        link.both("CREATE TABLE t (id int PRIMARY KEY, v text UNIQUE)")
        link.source.run("INSERT INTO t VALUES (0, 'given up')")
        link.target.run("ALTER TABLE t ADD CONSTRAINT picky CHECK (v <> 'refused')")
        link.start(on_error="quarantine", **options)
        link.source.run("UPDATE t SET v = 'refused'")
        link.until("quarantined = 1")
        return link.status("group_retries")

    return start


def mend_and_replay(link):
    link.target.run("ALTER TABLE t DROP CONSTRAINT picky")
    link.call("replay_quarantined")
    link.assert_same("t")
    assert link.status("conflicts") == 0


@pytest.mark.parametrize(
    "hit",
    [
        "UPDATE t SET v = 'later' WHERE id = 0",
        "UPDATE t SET id = -1 WHERE id = 0",
        "INSERT INTO t VALUES (-1); DELETE FROM t WHERE id = 0",
        "ALTER TABLE t ALTER v TYPE varchar; DELETE FROM t WHERE id = 0",
    ],
)
def test_a_group_ends_only_at_a_transaction_that_must_wait(link, holding, hit):
    retries = holding()
    link.backlog(one_by_one(COUNT, f"INSERT INTO t VALUES (i); IF i = 100 THEN COMMIT; {hit}; END IF"))
    link.wait(allow_quarantined=True)
    assert link.status("quarantined") == 2 and link.target.value("SELECT count(*) FROM t") == COUNT + 1
    assert is_grouped(link, retries=retries)
    mend_and_replay(link)


def test_a_group_does_not_settle_a_conflict_with_a_value_that_a_held_transaction_gives_up(link, holding):
    holding(on_conflict="apply_remote")
    link.backlog(one_by_one(20, "INSERT INTO t VALUES (i, CASE i WHEN 10 THEN 'given up' END)"))
    link.wait(allow_quarantined=True)
    assert link.status("quarantined") == 2
    assert link.target.column("SELECT id FROM t ORDER BY 1") == [id for id in range(21) if id != 10]
    mend_and_replay(link)


def test_groups_go_on_beside_a_replay_and_a_hit_waits_for_its_end(link, holding):
    retries = holding()
    link.target.run("ALTER TABLE t DROP CONSTRAINT picky")
    with link.target.connect() as session, session.transaction():
        session.execute(link.statement("replay_quarantined"))
        # The first insert waits for this one, until the others have arrived.
        with link.target.connect() as obstacle, obstacle.transaction(force_rollback=True):
            obstacle.execute("INSERT INTO t VALUES (1)")
            link.source.run(INSERTS, "UPDATE t SET v = 'later' WHERE id = 0")
        link.target.until(f"SELECT count(*) = {COUNT + 1} FROM t")
        link.target.until("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted")
    link.assert_same("t")
    assert is_grouped(link, retries=retries)
