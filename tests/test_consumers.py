"""Claiming, failing and acknowledging events."""

import collections
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import ROOT, TABLE, fails, new_role, repeatedly


@pytest.fixture
def box(db):
    db.run(TABLE, "SELECT inflow.enable_inbox('t', '{INSERT,UPDATE,DELETE,TRUNCATE}')")
    return db


def lease(db, count=100):
    return db.column(f"SELECT id FROM inflow.claim_events({count}, '1 hour')")


def ack(db, *ids):
    return db.value("SELECT inflow.ack_events(%s::int8[])", [list(ids)])


def test_a_row_waits_while_another_session_has_its_earlier_event(box):
    box.run("INSERT INTO t VALUES (1)", "UPDATE t SET v = 'a'", "INSERT INTO t VALUES (2)")
    with box.connect() as other, other.transaction():
        assert other.execute("SELECT id FROM inflow.claim_events(1)").fetchall() == [(1,)]
        assert box.column("SELECT id FROM inflow.claim_events()") == [3]
    assert box.column("SELECT id FROM inflow.claim_events()") == [1, 3]


def test_order_holds_across_a_change_of_key_and_a_truncate(box):
    box.run("INSERT INTO t VALUES (1)", "UPDATE t SET id = 2", "UPDATE t SET v = 'a'", "INSERT INTO t VALUES (1), (3)")
    box.run("TRUNCATE t", "INSERT INTO t VALUES (4)")
    for batch in ([1, 5], [2], [3, 4], [6], [7]):
        assert (lease(box), lease(box)) == (batch, [])
        assert ack(box, *batch) == len(batch)


def test_a_failed_event_backs_off_then_dies_and_lets_its_row_go_on(box):
    box.run(
        "INSERT INTO t VALUES (1)", "DELETE FROM t", "SELECT inflow.fail_event(id, 'no') FROM inflow.claim_events()"
    )
    assert box.rows(
        "SELECT attempts, last_error, available_at > created_at + '0.5 s' FROM inflow.event_inbox WHERE id = 1"
    ) == [(1, "no", True)]
    box.run("SELECT inflow.fail_event(1, 'no', '1 hour')")
    assert lease(box) == []
    box.run("SELECT inflow.fail_event(1, 'still no', '0') FROM generate_series(3, 10)")
    assert box.rows("SELECT id, attempts, last_error, inbox::text FROM inflow.dead_events") == [
        (1, 10, "still no", "inflow.event_inbox")
    ]
    assert box.column("SELECT id FROM inflow.claim_events()") == [2]
    with fails("P0002"):
        box.run("SELECT inflow.fail_event(1, 'gone')")
    assert [box.value(f"SELECT inflow.requeue_dead_events({ids})") for ids in ("'{5}'", "")] == [0, 1]
    assert box.rows("SELECT id, attempts FROM inflow.claim_events()") == [(1, 0)]


def test_more_dead_events_than_fit_in_one_batch_are_requeued(box):
    box.run(
        "INSERT INTO t SELECT generate_series(1, 450)",
        "UPDATE inflow.event_inbox SET attempts = 9",
        "SELECT inflow.fail_event(i, 'no') FROM generate_series(1, 450) AS i",
    )
    chosen = "ARRAY(SELECT generate_series(2, 500, 2))::int8[] || 2::int8"
    assert [box.value(f"SELECT inflow.requeue_dead_events({ids})") for ids in (chosen, "")] == [225, 225]
    assert lease(box, 1000) == list(range(1, 451))


def test_an_event_dies_and_returns_unchanged_whatever_the_sessions_date_style(box):
    box.run("INSERT INTO t VALUES (1)", "UPDATE inflow.event_inbox SET attempts = 9")
    created = box.value("SELECT created_at FROM inflow.event_inbox")
    # This style writes India's zone as IST, which is read as Israel's.
    style = "SET datestyle = SQL; SET timezone = 'Asia/Kolkata'"
    box.run(style, "SELECT inflow.fail_event(1, 'no')")
    assert box.value("SELECT created_at FROM inflow.dead_events") == created
    box.run(style, "SELECT inflow.requeue_dead_events()")
    assert box.value("SELECT created_at FROM inflow.event_inbox") == created


def test_an_event_that_kills_its_worker_each_time_ends_up_dead(box):
    box.run("INSERT INTO t VALUES (1)")
    attempts = [box.value("SELECT attempts FROM inflow.claim_events(lease => '0')") for _ in range(11)]
    assert attempts == [*range(1, 11), None] and box.value("SELECT count(*) FROM inflow.dead_events") == 1


@pytest.mark.parametrize(
    "hold", ["SELECT inflow.claim_events(1, '1 hour')", "SELECT inflow.fail_event(1, 'no', '1 hour')"]
)
def test_a_long_queue_behind_one_row_is_parked_and_then_drains_in_order(box, hold):
    box.run("INSERT INTO t VALUES (1)", "DO $$ BEGIN FOR i IN 1..700 LOOP UPDATE t SET v = i; END LOOP; END $$", hold)
    box.run("INSERT INTO t VALUES (2)")
    assert lease(box) == [702] and box.value("SELECT count(*) FROM inflow.event_inbox WHERE hold IS NULL") <= 2
    box.run("SELECT inflow.fail_event(1, 'try now', '0')")
    with box.connect() as session:
        take = "SELECT min(id), inflow.ack_events(array_agg(id)) FROM inflow.claim_events()"
        assert [session.execute(take).fetchone() for _ in range(701)] == [(id, 1) for id in range(1, 702)]


def test_one_grant_lets_a_role_consume_one_inbox(box):
    consumer = new_role(box)
    box.run(
        "SELECT inflow.enable_inbox('t', inbox => inflow.create_inbox('mail', 1))",
        f"SELECT inflow.grant_inbox('{consumer}', 'inflow.mail'), inflow.alter_inbox('inflow.event_inbox', 1)",
    )
    box.run("INSERT INTO t VALUES (1)", "SELECT inflow.fail_event(min(id), 'no') FROM inflow.event_inbox")
    own = box.as_user(consumer)
    own.run(
        "SELECT inflow.fail_event(id, 'no', inbox => 'inflow.mail') FROM inflow.claim_events(inbox => 'inflow.mail')"
    )
    assert (
        own.column("SELECT inbox::text FROM inflow.dead_events UNION ALL SELECT inbox::text FROM inflow.inboxes")
        == ["inflow.mail"] * 2
    )
    assert own.value("SELECT inflow.requeue_dead_events(inbox => 'inflow.mail')") == 1
    assert own.value("SELECT inflow.ack_events(array_agg(id), 'inflow.mail') FROM inflow.mail") == 1
    for call in (
        "claim_events()",
        "ack_events('{1}')",
        "fail_event(1, '')",
        "release_event(1)",
        "extend_lease(1, 1, '1 s')",
        "requeue_dead_events()",
        "discard_dead_events()",
        "alter_inbox('inflow.mail', 5)",
        "drop_inbox('inflow.mail')",
    ):
        with fails("42501"):
            own.run(f"SELECT inflow.{call}")


def test_a_revocation_and_a_new_limit_reach_a_session_that_has_used_the_inbox(box):
    consumer = new_role(box)
    box.run(f"SELECT inflow.grant_inbox('{consumer}')", "INSERT INTO t VALUES (1), (2)")
    with box.as_user(consumer).connect() as session:
        session.execute("SELECT inflow.fail_event(1, 'no')")
        box.run("SELECT inflow.alter_inbox('inflow.event_inbox', 1)")
        session.execute("SELECT inflow.fail_event(2, 'no')")
        assert box.column("SELECT id FROM inflow.dead_events") == [2]
        box.run(f"REVOKE DELETE ON inflow.event_inbox FROM {consumer}")
        with fails("42501"):
            session.execute("SELECT inflow.claim_events()")
    assert [box.value(f"SELECT inflow.discard_dead_events({ids})") for ids in ("'{1}'", "")] == [0, 1]


def test_a_policy_on_the_inbox_hides_events_from_a_claim(box):
    consumer = new_role(box)
    box.run(
        f"SELECT inflow.grant_inbox('{consumer}'); INSERT INTO t VALUES (1), (2)",
        "ALTER TABLE inflow.event_inbox ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON inflow.event_inbox USING (id = 2)",
    )
    assert box.as_user(consumer).column("SELECT id FROM inflow.claim_events()") == [2]


def test_a_late_worker_cannot_touch_an_event_that_another_has_taken(box):
    box.run("INSERT INTO t VALUES (1)")
    late = box.value("SELECT receipt FROM inflow.claim_events(1, '0')")
    attempts = f"""SELECT inflow.extend_lease(1, {late}, '1 hour'), inflow.release_event(1, receipt => {late}),
        inflow.ack_events('{{1}}', receipts => '{{{late}}}'), inflow.fail_event(1, 'slow', receipt => {late})::text"""
    with box.connect() as other, other.transaction(force_rollback=True):
        assert other.execute("SELECT id FROM inflow.claim_events()").fetchall() == [(1,)]
        assert box.rows(attempts) == [(False, False, 0, "")]
    holder = box.value("SELECT receipt FROM inflow.claim_events(1, '0')")
    assert box.rows(attempts) == [(False, False, 0, "")]

    assert box.value(f"SELECT inflow.extend_lease(1, {holder}, '1 hour')") and lease(box) == []
    assert [box.value(f"SELECT inflow.release_event(1, receipt => {holder})") for _ in range(2)] == [True, False]
    assert box.rows("SELECT attempts, last_error FROM inflow.claim_events()") == [(1, None)]
    with fails("2202E", "2 ids, but 1 receipts"):
        box.run("SELECT inflow.ack_events('{1,2}', receipts => '{5}')")
    take = "SELECT inflow.ack_events(array_agg(id), receipts => array_agg(receipt)) FROM inflow.claim_events(1, '0')"
    assert box.value(take) == 1


@pytest.mark.parametrize("locker", ["extend_lease(2, {receipt}, '1 hour')", "claim_events(1)"])
@pytest.mark.parametrize(
    "call, left",
    [
        ("ack_events('{{2}}', receipts => '{{{receipt}}}')", []),
        ("fail_event(2, 'no', receipt => {receipt})", [("r", "no")]),
        ("release_event(2, receipt => {receipt})", [("r", None)]),
        ("extend_lease(2, {receipt}, '1 hour')", [("l", None)]),
    ],
)
def test_a_receipt_holds_while_its_event_is_locked_but_not_taken(box, locker, call, left):
    box.run("INSERT INTO t VALUES (1), (2)")
    receipt = box.value("SELECT receipt FROM inflow.claim_events(2, '0')")
    box.run(f"SELECT inflow.release_event(1, receipt => {receipt})")
    with ThreadPoolExecutor() as pool, box.connect() as other:
        with other.transaction():
            other.execute(f"SELECT inflow.{locker.format(receipt=receipt)}")
            done = pool.submit(box.run, f"SELECT inflow.{call.format(receipt=receipt)}")
            box.until(
                "SELECT bool_or(wait_event_type = 'Lock') FROM pg_stat_activity WHERE datname = current_database()"
            )
        done.result()
    assert box.rows("SELECT hold, last_error FROM inflow.event_inbox WHERE id = 2") == left


def test_a_heartbeat_gives_way_to_its_worker(box):
    box.run("INSERT INTO t VALUES (1), (2)")
    receipt = box.value("SELECT receipt FROM inflow.claim_events(2, '1 hour')")
    untouched = box.rows("SELECT xmin::text, xmax::text FROM inflow.event_inbox WHERE id = 1")[0]
    beat = f"SELECT inflow.extend_lease(id, {receipt}, '3 hours') FROM generate_series(1, 2) AS id"
    with ThreadPoolExecutor() as pool, box.connect() as worker, worker.transaction():
        worker.execute(f"SELECT inflow.ack_events('{{2}}', receipts => '{{{receipt}}}')")
        extended = pool.submit(box.column, beat)
        box.until(f"SELECT (xmin::text, xmax::text) <> {untouched} FROM inflow.event_inbox WHERE id = 1")
        worker.execute(f"SELECT inflow.fail_event(1, 'no', receipt => {receipt})")
        assert extended.result() == [True, False]
    assert box.rows("SELECT id, last_error FROM inflow.event_inbox") == [(1, "no")]


def test_a_late_worker_gives_way_to_a_claim_that_waits_for_it(box):
    box.run("INSERT INTO t SELECT generate_series(1, 100); CREATE TABLE total AS SELECT 0 AS n")
    leased = box.rows("SELECT array_agg(id), array_agg(receipt) FROM inflow.claim_events(100, '0')")[0]
    take = "SELECT inflow.ack_events(array_agg(id)) FROM inflow.claim_events(100); UPDATE total SET n = n + 100"
    with ThreadPoolExecutor() as pool, box.connect() as late:
        with late.transaction(force_rollback=True):
            late.execute("UPDATE total SET n = n + 100")
            taken = pool.submit(box.run, take)
            box.until(
                "SELECT bool_or(wait_event_type = 'Lock') FROM pg_stat_activity WHERE datname = current_database()"
            )
            assert late.execute("SELECT inflow.ack_events(%s::int8[], receipts => %s::int8[])", leased).fetchone() == (
                0,
            )
        taken.result()
    assert box.rows("SELECT n, (SELECT count(*) FROM inflow.event_inbox) FROM total") == [(100, 0)]


def test_an_open_claim_takes_over_any_number_of_leases(box):
    box.run("INSERT INTO t SELECT generate_series(1, 500)")
    receipt = box.value("SELECT min(receipt) FROM inflow.claim_events(500, '0')")
    with ThreadPoolExecutor() as pool, box.connect() as other:
        with other.transaction():
            take = "SELECT inflow.ack_events(array_agg(id)) FROM inflow.claim_events(100)"
            assert [other.execute(take).fetchone() for _ in range(5)] == [(100,)] * 5
            marks = """SELECT count(*) <= current_setting('max_locks_per_transaction')::int FROM pg_locks
                WHERE locktype = 'advisory' AND pid = pg_backend_pid()"""
            assert other.execute(marks).fetchone() == (True,)
            late = pool.submit(box.value, f"SELECT inflow.ack_events('{{500}}', receipts => '{{{receipt}}}')")
        assert late.result() == 0


@pytest.mark.parametrize("max_attempts", [1, 2, 10])
def test_an_event_that_kills_its_worker_dies_alone(box, max_attempts):
    box.run(f"SELECT inflow.alter_inbox('inflow.event_inbox', {max_attempts})")
    box.run("INSERT INTO t SELECT generate_series(1, 20)")
    handled = []
    for _ in range(60):
        batch = box.column("SELECT id FROM inflow.claim_events(50, '0')")
        if 7 not in batch:
            ack(box, *batch)
            handled += batch
    assert box.column("SELECT id FROM inflow.dead_events") == [7]
    assert sorted(handled) == [id for id in range(1, 21) if id != 7]


@pytest.mark.parametrize("meanwhile", ["SELECT", "SELECT inflow.fail_event(2, 'no', '1 hour')"])
def test_one_claim_gets_all_that_stood_behind_a_truncate(box, meanwhile):
    box.run("INSERT INTO t VALUES (0)", "TRUNCATE t", "INSERT INTO t SELECT generate_series(1, 2000)")
    assert (lease(box), lease(box)) == ([1], [])
    ack(box, 1)
    assert (lease(box), lease(box)) == ([2], [])
    box.run(meanwhile)
    assert lease(box) == []
    # An hour passes.
    box.run("UPDATE inflow.event_inbox SET available_at = available_at - interval '1 hour'")
    assert lease(box) == [2] and ack(box, 2) == 1
    assert len(lease(box, 5000)) == 2000


def test_an_acknowledgement_in_the_wrong_inbox_deletes_nothing(box):
    box.run("SELECT inflow.enable_inbox('t', inbox => inflow.create_inbox('mail'))", "INSERT INTO t VALUES (1)")
    assert box.value("SELECT inflow.ack_events(array_agg(id)) FROM inflow.claim_events(inbox => 'inflow.mail')") == 0


def test_eight_workers_that_fail_and_die_handle_each_event_once_and_in_order(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, version int)")
    link.source.run("INSERT INTO t SELECT generate_series(1, 300), 0")
    db = link.target
    db.run(
        "SELECT inflow.enable_inbox('t', inbox => inflow.create_inbox('work', 3))",
        "CREATE TABLE handled (n serial, event int8, id int, version int)",
    )
    link.start()
    box = "inbox => 'inflow.work'"

    def worker(rng, leased):
        with db.connect() as session:
            for _ in range(20):
                session.execute("SELECT" if leased else "BEGIN")
                events = session.execute(
                    f"SELECT id, new_data FROM inflow.claim_events(10, %s, {box})", ["1 s" if leased else None]
                ).fetchall()
                session.execute("BEGIN" if leased else "SELECT")
                for event, row in events:
                    if rng.random() < 0.01:
                        return
                    if not session.execute("SELECT FROM inflow.work WHERE id = %s FOR UPDATE", [event]).rowcount:
                        continue
                    if rng.random() < 0.2:
                        session.execute(f"SELECT inflow.fail_event(%s, 'no', '10 ms', {box})", [event])
                    else:
                        session.execute(
                            "INSERT INTO handled VALUES (DEFAULT, %s, %s, %s)", [event, row["id"], row["version"]]
                        )
                        session.execute(f"SELECT inflow.ack_events(ARRAY[%s::int8], {box})", [event])
                session.execute("COMMIT")

    rng = random.Random(0)
    with repeatedly(*[lambda n=n, rng=random.Random(n): worker(rng, n % 2) for n in range(8)]):  # noqa: B008
        for _ in range(60):
            link.source.run(
                f"UPDATE t SET version = version + 1 WHERE id % {rng.randrange(3, 12)} = {rng.randrange(3)}"
            )
        link.wait()
        db.until("SELECT NOT EXISTS (TABLE inflow.work)", 120)
    handled, dead = (
        db.rows("SELECT event, id, version FROM handled ORDER BY n"),
        db.column("SELECT id FROM inflow.dead_events"),
    )
    assert dead and sorted([row[0] for row in handled] + dead) == list(
        range(1, link.source.value("SELECT sum(version) FROM t") + 1)
    )
    versions = collections.defaultdict(list)
    for _, id, version in handled:
        versions[id].append(version)
    assert all(seen == sorted(seen) for seen in versions.values())


def test_the_example_worker_drains_the_inbox_and_stops_cleanly(box):
    box.run("INSERT INTO t VALUES (1)")
    with subprocess.Popen(
        [sys.executable, ROOT / "examples/inbox_worker.py", box.conninfo], stdout=subprocess.PIPE, text=True
    ) as worker:
        first = worker.stdout.readline()
        box.run("DELETE FROM t")
        second = worker.stdout.readline()
        worker.send_signal(signal.SIGTERM)
    assert ("INSERT" in first, "DELETE" in second, worker.returncode) == (True, True, 0)
    assert box.value("SELECT count(*) FROM inflow.event_inbox") == 0
