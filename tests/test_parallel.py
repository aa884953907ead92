"""apply_workers: several processes apply, and nobody can tell but by the clock."""

import pytest

from support import TABLE, fails, needs, one_by_one, repeatedly

INSERTS = one_by_one(3000, "INSERT INTO t VALUES (i, 'v' || i)")
WORKERS = "FROM pg_stat_activity WHERE backend_type = 'pg_inflow parallel worker' AND datname = current_database()"


@pytest.fixture
def pair(link):
    needs(16, link.target)
    link.both(TABLE)
    return link


def test_the_number_is_checked_and_an_old_subscriber_refuses_it_by_name(link):
    link.start()
    for count in (0, 33):
        with fails("22023", "apply_workers.*1 to 32"):
            link.call("alter_subscription", apply_workers=count)
    if link.target.server.major < 16:
        with fails("0A000", "apply_workers.*16"):
            link.call("alter_subscription", apply_workers=2)
    else:
        link.call("alter_subscription", apply_workers=3)
        link.target.until(f"SELECT count(*) = 2 {WORKERS}")
        link.call("disable_subscription")
        link.target.until(f"SELECT count(*) = 0 {WORKERS}")


@pytest.mark.parametrize("options", [{}, {"format": "text"}, {"group_transactions": False}, {"follow_schema": True}])
def test_readers_and_decoders_see_the_providers_order(pair, options):
    pair.start(apply_workers=3, **options)
    pair.target.run("SELECT pg_create_logical_replication_slot('further_down', 'test_decoding')")

    def read():
        assert pair.target.value("SELECT count(*) = coalesce(max(id), 0) FROM t")

    with repeatedly(read):
        pair.backlog(INSERTS)
        pair.assert_same("t")
    pair.target.run("CHECKPOINT")
    decoded = pair.target.column(
        r"""SELECT substring(data FROM 'id\[integer\]:(\d+)')::int
            FROM pg_logical_slot_get_changes('further_down', NULL, NULL) WHERE data ~ 'public.t:'"""
    )
    pair.target.run("SELECT pg_drop_replication_slot('further_down')")
    assert decoded == list(range(1, 3001)) and pair.status("parallel_groups") > 0
    assert pair.target.value("SELECT inserts FROM inflow.tables") == 3000


def test_a_unique_value_that_a_delete_frees_is_left_to_one_worker(pair):
    pair.both("CREATE UNIQUE INDEX ON t (v)")
    pair.source.run(INSERTS)
    pair.start(apply_workers=4, on_conflict="keep_local")
    later = "IF i > 15 THEN INSERT INTO t VALUES (-i, 'v' || i - 15); END IF"
    pair.backlog(one_by_one(600, f"DELETE FROM t WHERE id = i; COMMIT; {later}"))
    pair.assert_same("t")
    assert pair.status("(conflicts, errors)::text") == "(0,0)"


def test_a_conflict_is_settled_and_a_bad_row_is_set_aside_once(pair):
    pair.target.run("INSERT INTO t VALUES (2500, 'local'); ALTER TABLE t ADD CHECK (id <> 1500)")
    pair.start(apply_workers=3, on_conflict="apply_remote", on_error="quarantine")
    pair.backlog(INSERTS)
    pair.wait(allow_quarantined=True)
    assert pair.status("(conflicts, quarantined, parallel_groups > 0)::text") == "(1,1,t)"
    assert pair.target.value("SELECT count(*) FROM t WHERE v = 'v' || id") == 2999


@pytest.mark.parametrize(
    "local, in_order",
    [
        (
            "ALTER TABLE t ADD at timestamptz DEFAULT clock_timestamp()",
            "SELECT array_agg(id ORDER BY at, id) = array_agg(id ORDER BY id) FROM t",
        ),
        ("ALTER TABLE t ADD n serial", "SELECT bool_and(n = id) FROM t"),
        (
            "SELECT inflow.enable_inbox('t', order_by => '{v}')",
            "SELECT bool_and(id = (new_data ->> 'id')::int) FROM inflow.event_inbox",
        ),
        (
            """ALTER TABLE t ADD n int; CREATE FUNCTION n() RETURNS int LANGUAGE sql
               AS 'SELECT coalesce(max(id), 0) + 1 FROM public.t'; ALTER TABLE t ALTER n SET DEFAULT n()""",
            "SELECT bool_and(n = id) FROM t",
        ),
    ],
)
def test_what_could_tell_the_order_keeps_it(pair, local, in_order):
    pair.target.run(local)
    pair.start(apply_workers=3)
    pair.backlog(INSERTS)
    pair.wait()
    assert pair.target.value(in_order) and pair.status("parallel_groups") == 0


def test_each_rows_events_keep_their_order(pair):
    pair.target.run("SELECT inflow.enable_inbox('t')")
    pair.start(apply_workers=3)
    pair.backlog(one_by_one(4000, "INSERT INTO t VALUES (i % 900, i) ON CONFLICT (id) DO UPDATE SET v = i"))
    pair.assert_same("t")
    steps = "SELECT (new_data ->> 'v')::int - lag((new_data ->> 'v')::int) OVER (PARTITION BY row_key ORDER BY id)"
    assert set(pair.target.column(f"{steps} FROM inflow.event_inbox")) == {None, 900}
    assert pair.status("parallel_groups") > 0


def test_a_local_session_that_crosses_the_workers_is_no_victim(pair):
    pair.source.run(INSERTS)
    pair.start(apply_workers=3)
    with pair.target.connect() as session:
        session.execute("BEGIN; SELECT FROM t WHERE id = 1500 FOR UPDATE")
        pair.backlog(one_by_one(3000, "UPDATE t SET v = 'new' WHERE id = i"))
        pair.until("blocked_by <> '{}'")
        session.execute("SELECT FROM t FOR UPDATE; COMMIT")
    pair.assert_same("t")
    assert pair.status("errors") == 0


@pytest.mark.parametrize("signal", ["terminate", "cancel"])
def test_workers_that_are_stopped_lose_and_repeat_nothing(pair, signal):
    pair.both("CREATE TABLE keyless (n int)")
    pair.start(apply_workers=4)
    with repeatedly(
        lambda: pair.target.run(f"SELECT pg_{signal}_backend(pid) FROM (SELECT pid {WORKERS} LIMIT 1) AS one")
    ):
        for _ in range(4):
            pair.backlog(one_by_one(3000, "INSERT INTO keyless VALUES (i)"))
            pair.assert_same("keyless")
    assert pair.status("errors") == 0


def test_with_too_few_background_workers_it_runs_says_so_and_makes_room(own_link):
    link = own_link(subscriber={"max_worker_processes": "5"})
    needs(16, link.target)
    link.both(TABLE)
    link.start(apply_workers=8)
    link.target.until("SELECT problem ~ '3 of its 8' FROM inflow.health() WHERE kind = 'few_workers'")
    link.backlog(INSERTS)
    link.assert_same("t")
    link.call("resync_table", "t")
    link.assert_same("t")
    assert link.status("parallel_groups > 0 AND errors = 0")


def test_an_order_that_a_partition_gains_later_is_kept(pair):
    pair.both("CREATE TABLE p (id int PRIMARY KEY, v int) PARTITION BY HASH (id)")
    pair.both("CREATE TABLE p1 PARTITION OF p FOR VALUES WITH (MODULUS 1, REMAINDER 0)")
    pair.start("FOR TABLE p WITH (publish_via_partition_root)", apply_workers=3)
    for first, then in ((0, "SELECT inflow.enable_inbox('p1', order_by => '{v}')"), (3000, "SELECT")):
        with pair.target.connect() as blocker:
            blocker.execute("BEGIN; LOCK p IN SHARE MODE")
            pair.source.run(one_by_one(3000, f"INSERT INTO p VALUES ({first} + i, 1)"))
        pair.wait()
        pair.target.run(then)
    assert pair.status("parallel_groups") > 0
    assert pair.target.value("SELECT bool_and(id + 3000 = (new_data ->> 'id')::int) FROM inflow.event_inbox")


def test_events_of_a_row_that_changes_its_partition_keep_their_order(pair):
    pair.both("CREATE TABLE p (id int NOT NULL, k int) PARTITION BY LIST (k)")
    pair.both("; ".join(f"CREATE TABLE p{k} PARTITION OF p (PRIMARY KEY (id)) FOR VALUES IN ({k})" for k in (1, 2)))
    pair.source.run("INSERT INTO p SELECT generate_series(1, 3000), 1")
    pair.start(apply_workers=4)
    pair.target.run("SELECT inflow.enable_inbox('p')")
    pair.backlog(one_by_one(3000, "DELETE FROM p1 WHERE id = i; COMMIT; INSERT INTO p VALUES (i - 10, 2)"))
    pair.assert_same("p")
    last = "SELECT DISTINCT ON (row_key) operation FROM inflow.event_inbox WHERE (row_key ->> 'id')::int <= 2990 ORDER BY row_key, id DESC"
    assert set(pair.target.column(last)) == {"INSERT"}


@pytest.mark.parametrize("column", ["timestamptz DEFAULT 'now'::text::timestamptz", "information_schema.time_stamp"])
def test_a_clock_in_a_cast_or_a_domain_keeps_a_table_to_one_worker(pair, column):
    pair.target.run(f"ALTER TABLE t ADD at {column}")
    pair.start(apply_workers=3)
    pair.backlog(INSERTS)
    pair.wait()
    assert pair.status("parallel_groups") == 0
