"""From changes to events."""

import random

import pytest

from support import TABLE, fails, new_role, one_by_one

EVENTS = "SELECT operation, old_data, new_data FROM inflow.event_inbox ORDER BY id"

VALUES = {
    "int2": ["-32768", "7"],
    "int4": ["-2147483648", "0"],
    "int8": ["-9223372036854775808", "10000"],
    "numeric": ["NaN", "Infinity", "-0.000", "1e100", "1.50"],
    "float4": ["-Infinity", "1e-7"],
    "float8": ["NaN", "0.1", "-0", "1e300"],
    "bool": ["t", "f"],
    "text": ["", 'é"\n\\', "x" * 5000],
    "varchar(9)": ["a b"],
    "char(5)": ["a"],
    "name": ["n"],
    '"char"': ["c"],
    "bytea": ["\\x00ff"],
    "date": ["infinity", "0044-03-15 BC"],
    "timestamp": ["-infinity", "2024-02-29 23:59:59.999999"],
    "timestamptz": ["1880-01-01 00:00+00", "2024-06-01 12:00+05:30"],
    "timetz": ["12:00+03"],
    "interval": ["-1 mon 2 days"],
    "uuid": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"],
    "json": ['{"b": 1, "b": [2]}', "null", "1.10"],
    "jsonb": ['{"a": {"b": []}}', '"s"', "[]", "{}", "true"],
    "int[]": ["{}", "{{1,NULL},{3,4}}"],
    "text[]": ['{"a,b",NULL}'],
    "point": ["(1,2)"],
    "inet": ["::1/64"],
    "tstzrange": ["empty", "[2020-01-01,)"],
    "money": ["1.5"],
    "oid": ["5"],
    "mood": ["low"],
    "castable": ["x"],
    "pair": ["(1.0,low)", "(,)"],
    "pair[]": ['{"(1,low)"}'],
    "small": ["5"],
}
TYPES = """CREATE TYPE mood AS ENUM ('low'); CREATE TYPE pair AS (n numeric, m mood); CREATE DOMAIN small AS int;
    CREATE TYPE castable AS ENUM ('x'); CREATE FUNCTION as_json(castable) RETURNS json LANGUAGE sql AS 'SELECT ''[1]''::json';
    CREATE CAST (castable AS json) WITH FUNCTION as_json(castable)"""


@pytest.mark.parametrize("seed", range(4))
def test_events_hold_the_same_json_as_to_jsonb(db, seed):
    rng = random.Random(seed)
    types = rng.sample(list(VALUES), len(VALUES)) + rng.choices(list(VALUES), k=10)
    columns = [f'"{rng.choice(["a", "É", "long name "])}{n}" {type}' for n, type in enumerate(types)]
    virtual = ", v int GENERATED ALWAYS AS (id * 2) VIRTUAL" * (db.server.major >= 18)
    db.run(
        TYPES, f"CREATE TABLE t (id int PRIMARY KEY, {', '.join(columns)}{virtual})", "SELECT inflow.enable_inbox('t')"
    )
    db.run(f"ALTER DATABASE {db.name} SET timezone = '{rng.choice(['Asia/Kolkata', 'Europe/Amsterdam'])}'")
    for id in range(15):
        values = [rng.choice([*VALUES[type], None]) for type in types]
        db.rows(f"INSERT INTO t VALUES ({id}, {', '.join(['%s'] * len(types))}) RETURNING 1", values)
    stored = db.column("SELECT to_jsonb(t)::text FROM t ORDER BY id")
    db.run("DELETE FROM t")
    logged = "SELECT coalesce(new_data, old_data)::text FROM inflow.event_inbox ORDER BY operation, row_key"
    assert db.column(logged) == stored * 2


def test_each_event_has_its_own_source_transaction_inside_a_group(link):
    link.both(TABLE)
    link.target.run("SELECT inflow.enable_inbox('t')")
    link.start()
    link.backlog(one_by_one(200, "INSERT INTO t VALUES (i, clock_timestamp()), (-i, clock_timestamp())"))
    link.wait()
    assert link.target.value("SELECT count(DISTINCT xmin::text) FROM t") < 100
    events = link.target.rows(
        """SELECT min(source), count(*), max((new_data->>'v')::timestamptz), min(source_time)
           FROM inflow.event_inbox GROUP BY source_lsn ORDER BY source_lsn"""
    )
    times = [time for event in events for time in event[2:]]
    assert [event[:2] for event in events] == [(link.status("origin_name"), 2)] * 200 and times == sorted(times)


def test_an_unchanged_toast_value_is_whole_on_both_sides(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int, body text)")
    link.source.run("INSERT INTO t SELECT 1, 0, string_agg(md5(i::text), '') FROM generate_series(1, 3000) i")
    link.target.run("SELECT inflow.enable_inbox('t')")
    link.start()
    link.source.run("UPDATE t SET n = 1")
    link.wait()
    assert [(len(old["body"]), len(new["body"])) for _, old, new in link.target.rows(EVENTS)] == [(96000, 96000)]


@pytest.mark.parametrize("initial_copy, events", [(False, []), (True, ["INSERT", "DELETE", "INSERT"])])
def test_a_copy_makes_events_only_if_asked(link, initial_copy, events):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1)")
    link.target.run(f"SELECT inflow.enable_inbox('t', initial_copy => {initial_copy})")
    link.start()
    link.call("resync_table", "t")
    link.assert_same("t")
    assert link.target.column(EVENTS) == events


def test_a_built_in_subscription_fills_the_inbox_but_not_with_its_copy(link):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1)", "CREATE PUBLICATION pub FOR ALL TABLES")
    link.target.run(
        "SELECT inflow.enable_inbox('t')",
        f"CREATE SUBSCRIPTION {link.name} CONNECTION '{link.source.conninfo}' PUBLICATION pub",
    )
    link.target.until("SELECT count(*) = 1 FROM t")
    link.source.run("INSERT INTO t VALUES (2)")
    link.target.until("SELECT count(*) = 2 FROM t")
    assert link.target.rows("SELECT row_key, source ~ '^pg_' FROM inflow.event_inbox") == [({"id": 2}, True)]


@pytest.mark.parametrize("via_root", [False, True])
def test_a_providers_truncate_of_partitions_is_logged(link, via_root):
    link.both(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10)",
        "CREATE TABLE rest PARTITION OF t DEFAULT PARTITION BY RANGE (id); CREATE TABLE high PARTITION OF rest DEFAULT",
    )
    link.target.run(
        "SELECT inflow.enable_inbox('t', '{DELETE,TRUNCATE}'), inflow.create_inbox('é')",
        "CREATE TRIGGER own AFTER TRUNCATE ON rest EXECUTE FUNCTION inflow.log_change('é')",
        "ALTER TABLE rest ENABLE REPLICA TRIGGER own",
        "SELECT inflow.enable_inbox('t', '{UPDATE}', inbox => inflow.create_inbox('uninterested'))",
    )
    link.start(f"FOR TABLE t WITH (publish_via_partition_root = {via_root})")
    link.source.run("INSERT INTO t VALUES (1), (11), (12)", "TRUNCATE rest", "TRUNCATE t")
    link.assert_same("t")
    events = "SELECT table_name, operation, old_data, source_index FROM inflow.{} ORDER BY id"
    # A publication through the root does not send the TRUNCATE of a partition.
    deletes = [] if via_root else [("t", "DELETE", {"id": 11}, 1), ("t", "DELETE", {"id": 12}, None)]
    assert link.target.rows(events.format("event_inbox")) == [*deletes, ("t", "TRUNCATE", None, 1)]
    assert link.target.rows(events.format("é")) == [("rest", "TRUNCATE", None, 1)] * (1 if via_root else 2)
    assert link.target.rows(events.format("uninterested")) == []


@pytest.mark.parametrize("local_changes", [True, False])
@pytest.mark.parametrize("toggled", ["t", "part"])
def test_a_trigger_that_is_enabled_again_fires_as_before(link, toggled, local_changes):
    link.both("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF t DEFAULT")
    db = link.target
    db.run(f"SELECT inflow.enable_inbox('t', '{{INSERT,TRUNCATE}}', local_changes => {local_changes})")
    link.start()
    db.run(f"ALTER TABLE {toggled} DISABLE TRIGGER ALL", "INSERT INTO t VALUES (0)")
    assert db.value("SELECT tables::text FROM inflow.inboxes") == ("{}" if toggled == "t" else "{t}")
    db.run(f"ALTER TABLE {toggled} ENABLE TRIGGER ALL", "INSERT INTO t VALUES (1)")
    link.source.run("INSERT INTO t VALUES (2)", "TRUNCATE t")
    link.wait()
    assert [new for _, _, new in db.rows(EVENTS)] == [{"id": 1}] * local_changes + [{"id": 2}, None]
    assert db.value("SELECT tables::text FROM inflow.inboxes") == "{t}"


def test_a_commit_sends_one_notification_also_from_the_worker(link):
    link.both(TABLE)
    link.target.run("SELECT inflow.enable_inbox('t')")
    link.start()
    with link.target.connect() as listener:
        listener.execute("LISTEN inflow_inbox")
        link.source.run("INSERT INTO t VALUES (1), (2), (3)")
        link.wait()
        link.target.run("DELETE FROM t", "NOTIFY inflow_inbox, 'last'")
        heard = [note.payload for note in listener.notifies(timeout=30, stop_after=3)]
    assert heard == ["inflow.event_inbox"] * 2 + ["last"]


def test_columns_follow_renames_and_drops_and_everything_survives_a_restore(new_link):
    db, restored = new_link().target, new_link().target
    db.run(
        "CREATE TABLE t (early int, id int PRIMARY KEY, a int, b int, unlogged int) PARTITION BY RANGE (id)",
        "SELECT inflow.enable_inbox('t', '{insert,update,truncate}', '{a,b}', inbox => inflow.create_inbox('Mail box', 1))",
        "SELECT inflow.enable_inbox('t', '{DELETE}')",
        "CREATE TABLE later PARTITION OF t DEFAULT; INSERT INTO t VALUES (0, 1, 1, 1, 1), (0, 2, 2, 2, 2); DELETE FROM t WHERE id = 2",
        """SELECT inflow.fail_event(1, 'no', inbox => 'inflow."Mail box"')""",
        "ALTER TABLE t RENAME a TO c; ALTER TABLE t DROP b, DROP early; ALTER TABLE t ADD b int; ALTER TABLE t RENAME TO u",
        'ALTER TABLE inflow."Mail box" RENAME TO mail',
    )
    dump = db.server.home / "dump.sql"
    restored.run("DROP EXTENSION pg_inflow; DROP SCHEMA inflow")
    db.server.program("pg_dump", "-f", dump, db.conninfo)
    db.server.program("psql", "-v", "ON_ERROR_STOP=1", "-f", dump, restored.conninfo)
    for each in (db, restored):
        each.run("UPDATE u SET unlogged = 5, b = 5", "UPDATE u SET c = 7", "DELETE FROM u", "TRUNCATE u")
        assert each.rows("SELECT id, table_name, new_data FROM inflow.mail ORDER BY id") == [
            (2, "t", {"id": 2, "a": 2, "b": 2}),
            (4, "u", {"id": 1, "c": 7}),
            (6, "u", None),
        ]
        assert each.rows("SELECT inbox::text, pending, dead, tables::text FROM inflow.inboxes") == [
            ("inflow.event_inbox", 2, 0, "{u}"),
            ("inflow.mail", 3, 1, "{u}"),
        ]
        each.run("SELECT inflow.disable_inbox('u', 'inflow.mail')", "INSERT INTO u VALUES (9)")
        assert each.column("SELECT max(id) FROM inflow.event_inbox UNION ALL SELECT max(id) FROM inflow.mail") == [5, 6]


def test_a_trigger_made_by_hand_needs_only_the_six_columns(db):
    db.run(
        TABLE,
        "CREATE TABLE own (id serial, table_name text, operation text, old_data jsonb, new_data jsonb, created_at timestamptz)",
        "CREATE TRIGGER own AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION inflow.log_change('own')",
        "CREATE TRIGGER usual AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION inflow.log_change()",
        "INSERT INTO t VALUES (1, 'a')",
    )
    assert (
        db.column("SELECT new_data FROM own UNION ALL SELECT new_data FROM inflow.event_inbox")
        == [{"id": 1, "v": "a"}] * 2
    )


@pytest.mark.parametrize(
    "trigger, sqlstate",
    [
        ("BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION inflow.log_change()", "39P01"),
        ("AFTER INSERT ON t EXECUTE FUNCTION inflow.log_change()", "39P01"),
        ("AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION inflow.log_change('absent')", "42P01"),
        ("AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION inflow.log_change('pg_catalog.pg_class')", "42809"),
        ("AFTER INSERT ON inflow.event_inbox FOR EACH ROW EXECUTE FUNCTION inflow.log_change()", "42P17"),
    ],
)
def test_attaching_it_wrongly_is_a_clear_error(db, trigger, sqlstate):
    db.run(TABLE, "SELECT inflow.enable_inbox('t')", f"CREATE TRIGGER wrong {trigger}")
    with fails(sqlstate, "HINT"):
        db.run("INSERT INTO t VALUES (1)")


def test_the_trigger_lends_nobody_any_rights(db):
    clerk, keeper = new_role(db), new_role(db)
    db.run(
        f"GRANT CREATE ON SCHEMA public TO PUBLIC; GRANT EXECUTE ON FUNCTION inflow.log_change, inflow.enable_inbox TO {clerk}",
        f"CREATE TABLE private (LIKE inflow.event_inbox INCLUDING ALL, author text DEFAULT current_user); ALTER TABLE private OWNER TO {keeper}",
        f"{TABLE}; GRANT INSERT ON t TO {clerk}; SELECT inflow.enable_inbox('t', inbox => 'private')",
    )
    id = db.value("SELECT id FROM inflow.inbox_source")
    own = db.as_user(clerk)
    own.run("INSERT INTO t VALUES (1)", "CREATE TABLE mine (id int)")
    with fails("42501"):
        own.run("SELECT inflow.enable_inbox('mine', inbox => 'private')")
    own.run(f"CREATE TRIGGER t AFTER INSERT ON mine FOR EACH ROW EXECUTE FUNCTION inflow.log_change('private', '{id}')")
    with fails("42501"):
        own.run("INSERT INTO mine VALUES (1)")
    assert db.rows("SELECT table_name, author FROM private") == [("t", keeper)]


def test_an_inbox_with_a_trigger_of_its_own_sees_each_row_as_it_was(link):
    link.both(TABLE)
    link.target.run(
        """CREATE FUNCTION count_rows() RETURNS trigger LANGUAGE plpgsql AS $$
           BEGIN NEW.last_error := count(*) FROM public.t; RETURN NEW; END $$""",
        "CREATE TRIGGER c BEFORE INSERT ON inflow.event_inbox FOR EACH ROW EXECUTE FUNCTION count_rows()",
        "ALTER TABLE inflow.event_inbox ENABLE ALWAYS TRIGGER c; SELECT inflow.enable_inbox('t')",
    )
    link.start()
    link.backlog(one_by_one(3, "INSERT INTO t VALUES (i)"))
    link.wait()
    assert link.target.column("SELECT last_error FROM inflow.event_inbox ORDER BY id") == ["1", "2", "3"]


def test_an_inbox_cannot_be_dropped_from_under_its_tables(db):
    db.run(
        TABLE,
        "SELECT inflow.enable_inbox('t', inbox => inflow.create_inbox('mail', 1)), inflow.create_inbox('other')",
        "CREATE TRIGGER own AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION inflow.log_change('other')",
        "INSERT INTO t VALUES (1); SELECT inflow.fail_event(id, 'no', inbox => 'inflow.mail') FROM inflow.mail",
    )
    for drop in (
        "DROP TABLE inflow.mail CASCADE",
        "SELECT inflow.drop_inbox('inflow.mail')",
        "DROP TABLE inflow.other",
    ):
        with fails("2BP01", "table public.t logs to it.*disable_inbox"):
            db.run(drop)
    with fails("2BP01"):
        db.run("SELECT inflow.drop_inbox('inflow.event_inbox')")
    with fails("42809"):
        db.run("SELECT inflow.drop_inbox('t')")
    db.run("SELECT inflow.disable_inbox('t', 'inflow.mail')", "SELECT inflow.drop_inbox('inflow.mail')")
    db.run("DROP TABLE t, inflow.other")
    assert db.column("SELECT inbox::text FROM inflow.inboxes UNION ALL SELECT 'dead' FROM inflow.dead_events") == [
        "inflow.event_inbox"
    ]
