"""Which events wait for which, and a copy of a table that is built from events alone."""

import itertools
import random

import pytest

from support import TABLE, fails, notices, one_by_one, repeatedly

EVENTS = "SELECT operation, old_data, new_data FROM inflow.event_inbox ORDER BY id"


def batches(db):
    """Drains the inbox, and gives each claim's new rows."""
    take = """SELECT array_agg(table_name || (new_data->>'id') ORDER BY id), inflow.ack_events(array_agg(id))
        FROM inflow.claim_events(1000, '1 hour')"""
    return list(iter(lambda: db.value(take), None))


def replay(events):
    """Each event must start from the row as the one before left it."""
    rows = {}
    for _, old, new in events:
        if old:
            assert rows.pop(old["id"], None) == old
        if new:
            assert new["id"] not in rows
            rows[new["id"]] = new
    return rows


REACTIONS = [
    "UPDATE t SET n = n + 1 WHERE id = coalesce(NEW.id, OLD.id)",
    "UPDATE t SET n = n + 10 WHERE id = coalesce(NEW.id, OLD.id) + 1",
    "UPDATE t SET id = -id WHERE id = NEW.id AND -id NOT IN (SELECT id FROM t)",
    "DELETE FROM t WHERE id = NEW.id AND n % 3 = 0",
    "INSERT INTO t SELECT OLD.id, 100 WHERE OLD.id IS NOT NULL ON CONFLICT DO NOTHING",
    "BEGIN UPDATE t SET n = -1 WHERE id = NEW.id; RAISE 'undone'; EXCEPTION WHEN raise_exception THEN NULL; END",
]
STATEMENTS = [
    "INSERT INTO t SELECT i, i FROM generate_series({0}, {0} + 3) AS i ON CONFLICT DO NOTHING",
    "UPDATE t SET n = n + 2 WHERE abs(id) >= {0}",
    "DELETE FROM t WHERE abs(id) BETWEEN {0} AND {0} + 1",
]


@pytest.mark.parametrize("seed", range(12))
def test_a_rows_events_follow_its_changes_whatever_other_triggers_do(db, seed):
    rng = random.Random(seed)
    halves = (
        "CREATE TABLE low PARTITION OF t FOR VALUES FROM (MINVALUE) TO (0); CREATE TABLE high PARTITION OF t DEFAULT"
    )
    db.run("CREATE TABLE t (id int PRIMARY KEY, n int)" + f" PARTITION BY RANGE (id); {halves}" * (seed % 2))
    for number, name in enumerate(rng.sample(["a", "b", "y", "z"], 3)):
        db.run(
            f"""CREATE FUNCTION f{number}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                IF pg_trigger_depth() < 3 THEN {rng.choice(REACTIONS)}; {rng.choice(REACTIONS)}; END IF; RETURN NULL; END $$""",
            f"CREATE TRIGGER {name} AFTER INSERT OR UPDATE OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION f{number}()",
        )
    db.run("SELECT inflow.enable_inbox('t')")
    for _ in range(3):
        db.run("; ".join(each.format(rng.randrange(1, 6)) for each in [STATEMENTS[0], *rng.choices(STATEMENTS, k=3)]))
    events = db.rows(EVENTS)
    assert len(events) > 12 and replay(events) == dict(db.rows("SELECT id, to_jsonb(t) FROM t"))


HALVES = """PARTITION BY RANGE (id);
    CREATE TABLE low PARTITION OF t FOR VALUES FROM (MINVALUE) TO (10); CREATE TABLE high PARTITION OF t DEFAULT"""
ALL = "'{INSERT,UPDATE,DELETE,TRUNCATE}'"


def function(name, body, returns="trigger"):
    return f"CREATE FUNCTION {name} RETURNS {returns} LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NULL; END $$"


@pytest.mark.parametrize("layout", ["", HALVES], ids=["plain", "partitioned"])
def test_a_rows_events_follow_its_changes_whatever_functions_do(db, layout):
    db.run(
        f"CREATE TABLE t (id int PRIMARY KEY, n int) {layout}; SELECT inflow.enable_inbox('t')",
        function("move(k int)", "UPDATE t SET id = k + 10 WHERE id = k; UPDATE t SET n = 1 WHERE id = k + 10", "int"),
        function("revive(k int)", "INSERT INTO t VALUES (k, 2); UPDATE t SET n = 3 WHERE id = k", "int"),
        "SET enable_seqscan = off",
        "INSERT INTO t VALUES (1, 0), (2, 0) RETURNING move(id)",
        "WITH new AS (INSERT INTO t VALUES (3, 0) RETURNING id) SELECT move(id) FROM new",
        "UPDATE t SET n = 5 WHERE id = 11 RETURNING move(id)",
        "DELETE FROM t WHERE id = 12 RETURNING revive(id)",
    )
    assert replay(db.rows(EVENTS)) == {id: {"id": id, "n": n} for id, n in ((12, 3), (13, 1), (21, 1))}


@pytest.mark.parametrize(
    "action, reaction",
    [("SET NULL", "UPDATE t SET team = 0 WHERE id = 1"), ("CASCADE", "INSERT INTO t VALUES (1, 0)")],
)
def test_a_foreign_keys_action_comes_before_what_a_later_trigger_does(db, action, reaction):
    db.run(
        "CREATE TABLE team (id int PRIMARY KEY); INSERT INTO team VALUES (0), (1); SET enable_seqscan = off",
        f"CREATE TABLE t (id int PRIMARY KEY, team int REFERENCES team ON DELETE {action})",
        function("adopt()", reaction),
        "CREATE TRIGGER adopt AFTER DELETE ON team FOR EACH ROW EXECUTE FUNCTION adopt()",
        "SELECT inflow.enable_inbox('t'); INSERT INTO t VALUES (1, 1)",
        "DELETE FROM team WHERE id = 1",
    )
    assert replay(db.rows(EVENTS)) == {1: {"id": 1, "team": 0}}


@pytest.mark.parametrize("layout", ["", HALVES], ids=["plain", "partitioned"])
def test_a_truncate_stands_between_what_its_triggers_do_before_and_after_it(db, layout):
    db.run(
        f"CREATE TABLE t (id int PRIMARY KEY) {layout}; SELECT inflow.enable_inbox('t', {ALL})",
        function("early()", "INSERT INTO t VALUES (1)"),
        function("late()", "INSERT INTO t VALUES (12); DELETE FROM t; INSERT INTO t VALUES (3)"),
        "CREATE TRIGGER a BEFORE TRUNCATE ON t EXECUTE FUNCTION early()",
        "CREATE TRIGGER b AFTER TRUNCATE ON t EXECUTE FUNCTION late()",
        "TRUNCATE t",
    )
    assert db.column(EVENTS) == ["INSERT", "TRUNCATE", "INSERT", "DELETE", "INSERT"]


@pytest.mark.parametrize("mover", ["local", "leaves", "root"])
def test_a_move_between_partitions_joins_the_old_row_to_the_new(link, mover):
    link.both(f"CREATE TABLE t (id int PRIMARY KEY) {HALVES}")
    link.target.run("SELECT inflow.enable_inbox('t')")
    link.start(f"FOR TABLE t WITH (publish_via_partition_root = {mover == 'root'})")
    writer = link.target if mover == "local" else link.source
    writer.run("INSERT INTO t VALUES (1), (2)", "UPDATE t SET id = id + 10", "INSERT INTO t VALUES (3)")
    link.wait()
    assert batches(link.target) == [["t1", "t2", "t3"], [None, None], ["t11", "t12"]]


@pytest.mark.parametrize(
    "key, change",
    [
        ("", "ADD PRIMARY KEY (id)"),
        ("", "ADD w int DEFAULT 0"),
        ("PRIMARY KEY", "ALTER id TYPE text"),
        ("PRIMARY KEY", "DROP CONSTRAINT t_pkey"),
        ("PRIMARY KEY", "SET SCHEMA other"),
    ],
)
def test_waiting_events_keep_their_order_when_rows_come_to_be_known_otherwise(db, key, change):
    db.run(
        f"CREATE SCHEMA other; CREATE TABLE t (id int {key}, v text)",
        "CREATE TRIGGER own AFTER INSERT OR UPDATE ON t FOR EACH ROW EXECUTE FUNCTION inflow.log_change()",
        "INSERT INTO t VALUES (1), (2), (3)",
        f"ALTER TABLE t {change}",
    )
    leased = db.column("SELECT id FROM inflow.claim_events(10, '1 hour')")
    db.run(
        "SET search_path = public, other",
        "BEGIN; UPDATE t SET v = 'undone'; ROLLBACK",
        "BEGIN; SAVEPOINT s; UPDATE t SET v = 'undone'; ROLLBACK TO s; UPDATE t SET v = 'a'; COMMIT",
    )
    assert batches(db) == []
    db.run(f"SELECT inflow.ack_events(ARRAY{leased})")
    assert batches(db) == [["t1"], ["t2", "t3"]]


def test_a_new_key_keeps_the_order_though_a_trigger_changes_the_first_row_again(db):
    db.run(
        "CREATE TABLE t (id int, v text); SELECT inflow.enable_inbox('t'); INSERT INTO t VALUES (1)",
        "SELECT inflow.claim_events(1, '1 hour')",
        function("again()", "UPDATE t SET v = 'b' WHERE v = 'a'"),
        "ALTER TABLE t ADD PRIMARY KEY (id); CREATE TRIGGER a AFTER UPDATE ON t FOR EACH ROW EXECUTE FUNCTION again()",
        "UPDATE t SET v = 'a'",
    )
    assert batches(db) == [] and replay(db.rows(EVENTS)) == {1: {"id": 1, "v": "b"}}


@pytest.mark.parametrize("built_in", [False, True])
def test_replicated_events_keep_their_order_through_a_new_key(link, built_in):
    link.both("CREATE TABLE t (id int, v text); ALTER TABLE t REPLICA IDENTITY FULL")
    db = link.target
    db.run("SELECT inflow.enable_inbox('t')")
    if built_in:
        link.source.run("CREATE PUBLICATION pub FOR TABLE t")
        options = "PUBLICATION pub WITH (copy_data = false)"
        db.run(f"CREATE SUBSCRIPTION {link.name} CONNECTION '{link.source.conninfo}' {options}")
    else:
        link.start()
    link.source.run("INSERT INTO t VALUES (1), (2), (3)")
    db.until("SELECT count(*) = 3 FROM t")
    db.run("ALTER TABLE t ADD PRIMARY KEY (id)")
    link.source.run("UPDATE t SET v = 'a'")
    db.until("SELECT count(v) = 3 FROM t")
    assert batches(db) == [["t1", "t2", "t3"], ["t1"], ["t2", "t3"]]


@pytest.mark.parametrize("locks", ["", "PERFORM FROM t FOR KEY SHARE;"])
@pytest.mark.parametrize(
    "options, reaction, expected",
    [
        ("columns => '{v}'", "UPDATE t SET v = 'a'", ["INSERT", "UPDATE"]),
        ("'{INSERT,DELETE}'", "DELETE FROM t", ["INSERT", "DELETE"]),
    ],
)
def test_a_change_that_is_not_logged_keeps_the_order_of_those_around_it(db, locks, options, reaction, expected):
    hidden = "BEGIN UPDATE t SET hidden = 1; EXCEPTION WHEN raise_exception THEN NULL; END"
    db.run(
        f"CREATE TABLE t (id int PRIMARY KEY, v text, hidden int); SELECT inflow.enable_inbox('t', {options})",
        function("react()", f"{locks} {hidden}; {reaction}"),
        "CREATE TRIGGER a AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION react()",
        "INSERT INTO t VALUES (1)",
    )
    assert db.column(EVENTS) == expected


def test_a_new_key_keeps_the_order_of_a_row_that_was_put_in_a_new_partition(db):
    db.run(
        f"CREATE TABLE t (id int PRIMARY KEY, v int) {HALVES}; SELECT inflow.enable_inbox('t')",
        "INSERT INTO t VALUES (11, 1)",
        "ALTER TABLE t DETACH PARTITION high; CREATE TABLE new (LIKE t); INSERT INTO new TABLE high",
        "ALTER TABLE t ATTACH PARTITION new DEFAULT; ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, v)",
        "UPDATE t SET v = 2",
    )
    assert batches(db) == [["t11"], ["t11"]]


def test_a_tables_first_serializable_writers_do_not_conflict(db):
    db.run(TABLE, "SELECT inflow.enable_inbox('t')")
    with db.connect() as one, db.connect() as two:
        for id, session in enumerate((one, two)):
            session.execute(f"BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO t VALUES ({id})")
        one.execute("COMMIT")
        two.execute("COMMIT")
    assert batches(db) == [["t0", "t1"]]


def test_an_inheritance_child_is_warned_of_until_it_is_attached(db):
    db.run(TABLE, "CREATE TABLE early () INHERITS (t); INSERT INTO early VALUES (1)")
    with db.connect() as session:
        warnings = notices(session)
        session.execute("SELECT inflow.enable_inbox('t')")
        session.execute("CREATE TABLE late () INHERITS (t)")
        with fails("55000", "inherits from public.t"):
            db.run("SELECT inflow.backfill_inbox('t')")
        session.execute("SELECT inflow.enable_inbox('early'), inflow.enable_inbox('late'); ALTER TABLE t ADD w int")
    assert [it.message for it in warnings] == [
        f"inbox inflow.event_inbox does not log the rows of public.{child}, which inherits from public.t"
        for child in ("early", "late")
    ]
    db.run("SELECT inflow.backfill_inbox('t'), inflow.backfill_inbox('early')", "UPDATE t SET v = 'a'")
    assert db.column(EVENTS) == ["SNAPSHOT", "UPDATE"]


def test_a_deferrable_key_is_warned_of(db):
    db.run(TABLE, "CREATE TABLE loose (id int PRIMARY KEY DEFERRABLE)")
    with db.connect() as session:
        warnings = notices(session)
        session.execute("SELECT inflow.enable_inbox('t'), inflow.enable_inbox('loose')")
    [(_, message, hint)] = warnings
    assert "public.loose is deferrable" in message and "NOT DEFERRABLE" in hint


def test_what_a_before_trigger_does_comes_first(db):
    db.run(
        TABLE,
        """CREATE FUNCTION make_room() RETURNS trigger LANGUAGE plpgsql AS $$
           BEGIN DELETE FROM t WHERE id = NEW.id; RETURN NEW; END $$""",
        "CREATE TRIGGER a BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION make_room()",
        "SELECT inflow.enable_inbox('t'); INSERT INTO t VALUES (1, 'a')",
        "INSERT INTO t VALUES (1, 'b')",
    )
    assert replay(db.rows(EVENTS)) == {1: {"id": 1, "v": "b"}}


def test_a_replicated_change_comes_before_what_its_trigger_does(link):
    link.both(TABLE)
    link.target.run(
        """CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS $$
           BEGIN UPDATE public.t SET v = 'filled' WHERE id = NEW.id; RETURN NULL; END $$""",
        "CREATE TRIGGER a AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION fill()",
        "ALTER TABLE t ENABLE ALWAYS TRIGGER a; SELECT inflow.enable_inbox('t')",
    )
    link.start()
    link.source.run("INSERT INTO t VALUES (1), (2)")
    link.wait()
    assert link.target.rows("SELECT operation, source_index FROM inflow.event_inbox ORDER BY id") == [
        ("INSERT", 1),
        ("UPDATE", None),
        ("INSERT", 2),
        ("UPDATE", None),
    ]


@pytest.mark.parametrize("key", ["PRIMARY KEY", "PRIMARY KEY DEFERRABLE"])
def test_a_row_is_known_by_its_primary_key_before_its_replica_identity(db, key):
    db.run(
        f"CREATE TABLE t (id int {key}, email text NOT NULL UNIQUE)",
        "ALTER TABLE t REPLICA IDENTITY USING INDEX t_email_key; SELECT inflow.enable_inbox('t')",
        "INSERT INTO t VALUES (1, 'a'); DELETE FROM t; INSERT INTO t VALUES (1, 'b')",
    )
    assert db.column("SELECT DISTINCT row_key FROM inflow.event_inbox") == [{"id": 1}]
    assert batches(db) == [["t1"], [None], ["t1"]]


@pytest.mark.parametrize(
    "first, second, one, two",
    [
        ("int2", "int8", "1", "2"),
        ("int4", "numeric(9, 2)", "-10", "10"),
        ("uuid", "varchar", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "b0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
        ("mood", "char(9)", "low", "high"),
        ("timestamptz", "timestamptz", "2020-01-01", "2021-01-01"),
    ],
)
def test_order_by_joins_rows_with_equal_values_across_tables(db, first, second, one, two):
    db.run(
        "CREATE TYPE mood AS ENUM ('low', 'high')",
        f"CREATE TABLE a (id int PRIMARY KEY, own {first}); CREATE TABLE b (ref {second}, id int PRIMARY KEY)",
        "SELECT inflow.enable_inbox('a', order_by => '{own}'), inflow.enable_inbox('b', columns => '{}', order_by => '{ref}')",
        "ALTER TABLE a RENAME own TO mine",
        f"INSERT INTO a VALUES (1, '{one}'), (2, NULL)",
        f"SET timezone = 'Asia/Tokyo'; INSERT INTO b SELECT mine::text::{second}, 1 FROM a WHERE id = 1",
        f"INSERT INTO b VALUES ('{two}', 2), (NULL, 3)",
        f"UPDATE a SET mine = '{two}' WHERE id = 2",
    )
    assert batches(db) == [["a1", "a2", "b2", "b3"], ["b1", "a2"]]
    db.run("ALTER TABLE a DROP mine", "INSERT INTO a VALUES (3), (4)")
    assert batches(db) == [["a3", "a4"]]


def test_a_long_queue_behind_one_value_is_parked_and_then_drains_in_order(db):
    db.run(TABLE, "SELECT inflow.enable_inbox('t', order_by => '{v}')")
    db.run("INSERT INTO t SELECT generate_series(1, 600), 'same'")
    with db.connect() as session:
        take = "SELECT min(id), inflow.ack_events(array_agg(id)) FROM inflow.claim_events()"
        assert session.execute(take).fetchone() == (1, 1)
        assert db.value("SELECT count(*) FROM inflow.event_inbox WHERE hold = 'o'") > 500
        assert [session.execute(take).fetchone() for _ in range(599)] == [(id, 1) for id in range(2, 601)]


def test_a_change_keeps_its_place_through_a_backlog_and_the_quarantine(link):
    link.both(TABLE, "CREATE TABLE copied (id int PRIMARY KEY)")
    link.source.run("CREATE TABLE late (id int PRIMARY KEY); INSERT INTO copied VALUES (0)")
    link.target.run(
        "ALTER TABLE t ADD CONSTRAINT small CHECK (id < 10)",
        "SELECT inflow.enable_inbox('t'), inflow.enable_inbox('copied')",
    )
    link.start("FOR TABLE t, copied", on_error="quarantine")
    link.source.run("ALTER PUBLICATION pub ADD TABLE late")
    link.target.run(
        """CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql AS $$
           BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END $$""",
        "CREATE TRIGGER pause BEFORE INSERT ON copied FOR EACH ROW EXECUTE FUNCTION pause()",
        "ALTER TABLE copied ENABLE ALWAYS TRIGGER pause; TRUNCATE copied",
    )
    with link.target.connect() as blocker:
        blocker.execute("SELECT pg_advisory_lock(1)")
        link.call("resync_table", "copied")
        link.target.until("SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory' AND objid = 1 AND NOT granted")
        link.source.run("INSERT INTO t VALUES (1); INSERT INTO copied VALUES (2); INSERT INTO t VALUES (3)")
        link.target.until("SELECT count(*) = 2 FROM t")
    link.wait()
    link.source.run("INSERT INTO late VALUES (1); INSERT INTO t VALUES (12)")
    link.until("quarantined = 1")
    link.target.run("ALTER TABLE t DROP CONSTRAINT small")
    link.call("replay_quarantined")
    places = dict(link.target.rows("SELECT (new_data->>'id')::int, source_index FROM inflow.event_inbox"))
    assert places == {1: 1, 2: 2, 3: 3, 12: 2}


def test_a_backfill_logs_every_partition_as_the_trigger_would(db):
    db.run(
        "CREATE TABLE t (id int PRIMARY KEY, v text, secret text) PARTITION BY LIST (id)",
        "CREATE TABLE one (secret text, v text, id int NOT NULL); ALTER TABLE t ATTACH PARTITION one FOR VALUES IN (1)",
        "CREATE TABLE rest PARTITION OF t DEFAULT; INSERT INTO t VALUES (1, 'a', 's'), (2, 'b', 's')",
    )
    with fails("55000", "enable_inbox"):
        db.run("SELECT inflow.backfill_inbox('t')")
    db.run("SELECT inflow.enable_inbox('t', columns => '{v}')")
    with db.connect() as old, old.transaction():
        old.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        db.run("UPDATE t SET v = 'c' WHERE id = 1")
        assert old.execute("SELECT inflow.backfill_inbox('t')").fetchone() == (2,)
    assert db.rows(EVENTS)[1:] == [("SNAPSHOT", None, {"id": 1, "v": "c"}), ("SNAPSHOT", None, {"id": 2, "v": "b"})]
    assert batches(db) == [["t1", "t2"], ["t1"]]


@pytest.mark.parametrize("seed", range(2))
def test_six_unreliable_consumers_build_an_exact_copy_from_events_alone(own_link, seed):
    link, rng = own_link(), random.Random(seed)
    db = link.target
    link.both("CREATE TABLE t (id int PRIMARY KEY, team int, n int)")
    link.source.run("INSERT INTO t SELECT i, i % 20, 0 FROM generate_series(1, 200) AS i")
    link.start()
    order_by = "'{team}'" if seed % 2 else "NULL"
    db.run(
        f"SELECT inflow.enable_inbox('t', '{{INSERT,UPDATE,DELETE,TRUNCATE}}', order_by => {order_by})",
        "SELECT inflow.alter_inbox('inflow.event_inbox', 1000)",
        "CREATE TABLE copy (LIKE t INCLUDING ALL); CREATE TABLE handled (id int8 PRIMARY KEY)",
    )
    refused = itertools.count()

    def finish(session, id, receipt, operation, old, new):
        with session.transaction():
            if session.execute(f"SELECT inflow.ack_events('{{{id}}}', receipts => '{{{receipt}}}')").fetchone() == (0,):
                next(refused)
                return
            session.execute("INSERT INTO handled VALUES (%s)", [id])
            keys = [row["id"] for row in (old, new) if row]
            session.execute("DELETE FROM copy WHERE %s OR id = ANY (%s::int[])", [operation == "TRUNCATE", keys])
            if new:
                session.execute("INSERT INTO copy VALUES (%(id)s, %(team)s, %(n)s)", new)

    def consume(rng, put_off):
        claim = "SELECT id, receipt, operation, old_data, new_data FROM inflow.claim_events(10, %s)"
        with db.connect() as session:
            for _ in range(10):
                late, put_off[:] = put_off[:], []
                for event in session.execute(claim, [rng.choice(["0", "200 ms", "200 ms"])]).fetchall():
                    fate = rng.random()
                    if fate < 0.01:
                        return
                    if fate < 0.1:
                        put_off.append(event)
                    elif fate < 0.15:
                        session.execute("SELECT inflow.fail_event(%s, 'no', '5 ms', receipt => %s)", event[:2])
                    elif fate < 0.2:
                        session.execute("SELECT inflow.release_event(%s, receipt => %s)", event[:2])
                    else:
                        session.execute("SELECT inflow.extend_lease(%s, %s, '200 ms')", event[:2])
                        finish(session, *event)
                for event in late:
                    finish(session, *event)

    writes = [
        "UPDATE t SET n = n + 1 WHERE id = {0} + i % 3",
        "UPDATE t SET team = i WHERE id = {0} + i",
        "UPDATE t SET id = -id WHERE abs(id) = {0} + i % 2 AND -id NOT IN (SELECT id FROM t)",
        "DELETE FROM t WHERE id = {0} + i * 7",
        "INSERT INTO t VALUES ({0} + i * 7, i, 0) ON CONFLICT DO NOTHING",
    ]

    def write():
        link.source.run(one_by_one(6, rng.choice(writes).format(rng.randrange(200))))

    with repeatedly(*[lambda own=random.Random(seed * 6 + n), held=[]: consume(own, held) for n in range(6)]):  # noqa: B008
        # The provider's writer stops by itself, or the consumers might never catch up.
        budget = iter(range(40))
        with repeatedly(lambda: next(budget, None) is None or write()):
            db.until("SELECT count(*) > 5 FROM handled")
            assert db.value("SELECT inflow.backfill_inbox('t')") > 0
        for step in range(30):
            write()
            if step % 12 == 5:
                db.server.restart("immediate")
        link.assert_same("t")
        db.until("SELECT NOT EXISTS (TABLE inflow.event_inbox)", 120)
        assert db.rows("TABLE copy ORDER BY id") == link.source.rows("TABLE t ORDER BY id")
        link.source.run("UPDATE t SET n = 0; TRUNCATE t; INSERT INTO t SELECT i, i, i FROM generate_series(1, 50) AS i")
        link.assert_same("t")
        db.until("SELECT NOT EXISTS (TABLE inflow.event_inbox)", 120)
    assert db.rows("TABLE copy ORDER BY id") == link.source.rows("TABLE t ORDER BY id")
    assert next(refused) > 0 and db.rows("TABLE inflow.dead_events") == []
