"""Moving a whole database, cutting over and cutting back."""

import contextlib
import itertools
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import Link, eventually, schema_dump
from support import ROOT, TABLE, crash_points, fails, needs, repeatedly, slots

pytestmark = pytest.mark.any_provider

SHOP = """
    CREATE ROLE staff; CREATE ROLE app LOGIN IN ROLE staff; ALTER ROLE app SET search_path = "Odd one", public;
    CREATE SCHEMA "Odd one" AUTHORIZATION app; CREATE EXTENSION citext;
    ALTER DEFAULT PRIVILEGES FOR ROLE app GRANT SELECT ON TABLES TO staff;
    CREATE TYPE mood AS ENUM ('low', 'high'); CREATE DOMAIN amount AS int CHECK (VALUE > 0);
    CREATE TABLE users (id serial PRIMARY KEY, email citext UNIQUE, kind varchar(5) CHECK (kind IN ('a', 'b')), m mood);
    CREATE TABLE "Odd one"."it's" (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, buyer int REFERENCES users, n amount);
    CREATE TABLE heir (extra int, PRIMARY KEY (id)) INHERITS (users);
    CREATE TABLE by_index (a int NOT NULL); CREATE UNIQUE INDEX identity ON by_index (a);
    ALTER TABLE by_index REPLICA IDENTITY USING INDEX identity;
    CREATE TABLE log (at int NOT NULL, what text) PARTITION BY RANGE (at);
    CREATE TABLE log_1 PARTITION OF log FOR VALUES FROM (0) TO (100);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO public.log VALUES (1, 'new'); RETURN NULL; END $$;
    CREATE TRIGGER note AFTER INSERT ON users FOR EACH ROW EXECUTE PROCEDURE note();
    CREATE INDEX ON users (lower(kind)); COMMENT ON INDEX identity IS 'it''s one';
    ALTER TABLE by_index ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY, OWNER TO app; CREATE POLICY few ON by_index USING (a < 0);
    CREATE UNLOGGED TABLE cache (k text); CREATE SEQUENCE free; GRANT SELECT (email) ON users TO staff;
    CREATE VIEW kinds AS SELECT users.id, users.kind FROM users GROUP BY users.id;
    INSERT INTO users (email, kind) SELECT 'u' || i, 'a' FROM generate_series(1, 50) AS i;
    INSERT INTO "Odd one"."it's" (buyer, n) VALUES (1, 1); INSERT INTO by_index VALUES (1); INSERT INTO heir (extra) VALUES (1);
    CREATE MATERIALIZED VIEW z AS SELECT count(*) AS n FROM kinds; CREATE MATERIALIZED VIEW a AS TABLE z"""
SHOP_TABLES = ("users", '"Odd one"."it\'s"', "by_index", "log", "cache", "a")
LEFT_BEHIND = """SELECT pubname::text FROM pg_publication UNION ALL SELECT subname FROM pg_subscription
    UNION ALL SELECT slot_name FROM pg_replication_slots UNION ALL SELECT roname FROM pg_replication_origin"""


def migrate(link, *statements, **options):
    link.source.run(*statements)
    link.call("migrate", link.source.conninfo, **options)
    link.wait()


def is_writable(database):
    return database.value("SELECT current_setting('transaction_read_only') = 'off'")


def assert_equal(link, *tables):
    assert [link.source.digest(table) for table in tables] == [link.target.digest(table) for table in tables]


def assert_same_schema(link):
    """An older server prints some definitions in other words, so its dump is restored beside ours first."""
    server = link.target.server
    restored = server.new_database()
    (server.home / "old.sql").write_text(schema_dump(server, link.source))
    server.program("psql", "-v", "ON_ERROR_STOP=1", "-f", server.home / "old.sql", restored.conninfo)
    assert schema_dump(server, link.target) == schema_dump(server, restored)


def test_a_whole_database_goes_there_and_back(old_link):
    link = old_link()
    old, new = link.source, link.target
    migrate(link, SHOP, f"ALTER DATABASE {old.name} SET work_mem = '9MB'", set_replica_identity=True)
    assert new.rows("SELECT * FROM inflow.migrations") == [(link.name, "streaming", 100, None, None)]
    assert new.rows(link.statement("schema_diff")) == []
    assert not is_writable(new.as_user("app"))
    old.run(
        "INSERT INTO users (email) VALUES ('late'); UPDATE log SET what = 'seen'; INSERT INTO cache VALUES ('k')",
        "SELECT setval('free', 7, false), lo_from_bytea(77, 'scan'); GRANT SELECT ON LARGE OBJECT 77 TO app",
        "REFRESH MATERIALIZED VIEW z; REFRESH MATERIALIZED VIEW a",
    )
    with old.connect() as session, new.as_user("app").connect() as early:
        link.call("cut_over", fall_back=new.conninfo)
        for ended in (session, early):
            with pytest.raises(psycopg.OperationalError):
                ended.execute("SELECT")
    assert not is_writable(old) and is_writable(new.as_user("app"))
    assert_equal(link, *SHOP_TABLES)
    assert_same_schema(link)
    settings = "current_setting('search_path'), current_setting('work_mem'), pg_has_role('staff', 'USAGE'), lo_get(77)"
    assert new.as_user("app").rows(f"SELECT {settings}") == [('"Odd one", public', "9MB", True, b"scan")]
    assert new.value("SELECT nextval('free')") == 7

    new.run(
        "INSERT INTO users (email) VALUES ('new'); UPDATE cache SET k = 'j'; SELECT lo_unlink(77), lo_from_bytea(78, 'x')"
    )
    new.run("REFRESH MATERIALIZED VIEW z; REFRESH MATERIALIZED VIEW a")
    link.call("cut_back")
    assert is_writable(old) and not is_writable(new)
    assert_equal(link, *SHOP_TABLES)
    assert old.rows("SELECT nextval('free'), ARRAY(SELECT oid::int FROM pg_largeobject_metadata)") == [(8, [78])]
    link.call("finish_migration")
    assert old.column(LEFT_BEHIND) == new.column(LEFT_BEHIND) == []


def test_what_the_application_makes_meanwhile_arrives_and_none_of_its_statements_fails(old_link):
    link = old_link()
    migrate(link, TABLE, "CREATE ROLE app; CREATE VIEW w AS SELECT id FROM t; INSERT INTO t VALUES (1)")
    link.source.run(
        "CREATE TABLE child (id serial PRIMARY KEY, t int REFERENCES t, at date DEFAULT now()); INSERT INTO child (t) VALUES (1)",
        "ALTER TABLE t ADD at timestamptz NOT NULL DEFAULT now(), ADD CHECK (id > 0); CREATE INDEX ON t (at)",
        "CREATE OR REPLACE VIEW w AS SELECT id, v FROM t; GRANT SELECT ON t, w TO app; CREATE ROLE later",
        "CREATE TABLE keyless (n int); ALTER TABLE keyless OWNER TO later; INSERT INTO keyless VALUES (1)",
    )
    with fails("55000", "keyless.*REPLICA IDENTITY FULL"):
        link.call("cut_over")
    link.target.until("SELECT error_message ~ 'keyless' FROM inflow.migrations")
    link.source.run("UPDATE keyless SET n = 2", "ALTER TABLE keyless REPLICA IDENTITY FULL")
    link.call("cut_over")
    assert_equal(link, "t", "child", "keyless")
    assert_same_schema(link)


@pytest.mark.parametrize(
    "side, statement, named",
    [
        ("target", "DROP INDEX by_v", "index public.by_v is missing"),
        ("target", "REVOKE SELECT ON t FROM PUBLIC", "acl on TABLE t in public is missing"),
        ("target", "ALTER TABLE t ALTER v SET DEFAULT 'x'", "table public.t was changed here"),
        ("source", "ALTER TABLE t DROP v", "by_v"),
        ("source", "DROP INDEX by_v", "index public.by_v no longer exists there"),
        ("source", "REVOKE SELECT ON t FROM PUBLIC", "acl on TABLE t"),
    ],
)
def test_a_difference_is_refused_by_name_until_its_fix_is_run(old_link, side, statement, named):
    link = old_link()
    migrate(link, TABLE, "CREATE INDEX by_v ON t (v); GRANT SELECT ON t TO PUBLIC")
    getattr(link, side).run(statement)
    with link.source.connect() as session:
        with fails("55000", named):
            link.call("cut_over")
        session.execute("INSERT INTO t VALUES (1)")
    link.target.run(*(fix for _, _, fix in link.target.rows(link.statement("schema_diff"))))
    link.call("cut_over")
    assert_same_schema(link)


def test_primary_keys_get_the_names_that_they_have_there(old_link):
    link = old_link()
    migrate(link, "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)")
    link.source.run('ALTER INDEX b_pkey RENAME TO "Odd one"; ALTER INDEX a_pkey RENAME TO b_pkey')
    link.call("cut_over")
    assert_same_schema(link)


def test_a_migration_keeps_following_all_and_has_one_role_that_writes(old_link):
    link = old_link()
    migrate(link, TABLE, "CREATE PUBLICATION other")
    for option in (
        {"follow_schema": False},
        {"create_tables": False},
        {"publications": "{other}"},
        {"on_conflict": "keep_local"},
    ):
        with fails("0A000", next(iter(option))):
            link.call("alter_subscription", **option)
    link.target.run("CREATE ROLE heir LOGIN SUPERUSER")
    link.call("alter_subscription", owner="heir")
    assert is_writable(link.target.as_user("heir")) and not is_writable(link.target)


def test_only_one_migration_takes_a_database_over(old_link):
    link = old_link()
    migrate(link, TABLE)
    rehearsal = Link(link.source, link.target.server.new_database())
    migrate(rehearsal, "SELECT")
    link.call("cut_over")
    with fails("55000", "read-only already"):
        rehearsal.call("cut_over")
    assert not is_writable(link.source)


def test_a_table_is_not_restored_anew_at_the_cost_of_another_s_column(old_link):
    link = old_link()
    migrate(
        link,
        "CREATE UNLOGGED TABLE u (a int); CREATE TABLE t (id int PRIMARY KEY, r u); INSERT INTO t VALUES (1, '(5)')",
    )
    link.source.run("ALTER TABLE u ADD b int")
    with fails("55000", "table public.u"):
        link.call("cut_over")
    link.target.run("ALTER TABLE u ADD b int")
    link.call("cut_over")
    assert_equal(link, "t")


def test_a_cut_back_refuses_what_was_made_only_here_since_the_cut_over(old_link):
    link = old_link()
    migrate(link, TABLE, "CREATE MATERIALIZED VIEW m AS SELECT 1")
    link.target.run("CREATE INDEX ours ON t (v)")
    link.call("cut_over", fall_back=link.target.conninfo)
    link.target.run("ALTER TABLE t ENABLE ROW LEVEL SECURITY; REFRESH MATERIALIZED VIEW m WITH NO DATA")
    with fails("55000", "row security public.t is missing there"):
        link.call("cut_back")
    ((_, _, fix),) = link.target.rows(link.statement("schema_diff"))
    link.source.run("SET default_transaction_read_only = off", fix)
    link.call("cut_back")
    assert not link.source.value("SELECT ispopulated FROM pg_matviews")


def test_health_shows_a_way_back_that_has_stopped(old_link):
    link = old_link(**{"inflow.probe_interval": "100ms"})
    migrate(link, TABLE)
    link.call("cut_over", fall_back=link.target.conninfo)
    stopped = "SELECT FROM inflow.health() WHERE kind = 'failing' AND problem ~ 'old database does not follow'"
    link.source.run("SET default_transaction_read_only = off", "ALTER TABLE t ADD CONSTRAINT small CHECK (id < 5)")
    link.target.run("INSERT INTO t VALUES (5)")
    link.target.until(f"SELECT EXISTS ({stopped})")
    link.source.run("SET default_transaction_read_only = off", "ALTER TABLE t DROP CONSTRAINT small")
    link.source.until("SELECT count(*) = 1 FROM t")
    link.target.until(f"SELECT NOT EXISTS ({stopped})")
    link.until("lag IS NULL AND wal_status IS NULL")

    with link.source.connect() as blocker:
        blocker.execute("BEGIN READ WRITE; LOCK t")
        link.target.run("INSERT INTO t VALUES (6)", "SELECT pg_switch_wal()", "INSERT INTO t VALUES (7)")
        assert "slot_holds_wal" in link.target.column("SELECT kind FROM inflow.health(max_retained_bytes => 100)")
    name = link.target.value("SELECT slot_name FROM pg_replication_slots")
    link.source.run("SET default_transaction_read_only = off", f"ALTER SUBSCRIPTION {name} DISABLE")
    link.target.until("SELECT NOT active FROM pg_replication_slots")
    link.target.run(f"SELECT pg_drop_replication_slot('{name}')")
    assert "lost its slot" in link.target.value("SELECT problem FROM inflow.health() WHERE kind = 'failing'")
    with fails("55000", "lost its slot"):
        link.call("cut_back")
    link.call("finish_migration")


def test_a_cut_back_refuses_a_table_that_was_made_again_in_the_old_database(old_link):
    link = old_link()
    migrate(link, TABLE)
    link.call("cut_over", fall_back=link.target.conninfo)
    link.source.run("SET default_transaction_read_only = off", f"DROP TABLE t; {TABLE}")
    with fails("55000", "public.t is no longer subscribed"):
        link.call("cut_back")


def test_a_table_that_is_made_again_keeps_its_inbox(old_link):
    link = old_link()
    migrate(link, TABLE)
    link.target.run("SELECT inflow.enable_inbox('t')")
    link.source.run(f"DROP TABLE t; {TABLE}; INSERT INTO t VALUES (5)")
    link.call("cut_over")
    assert link.target.column("SELECT new_data ->> 'id' FROM inflow.event_inbox") == ["5"]


def test_views_that_read_each_other_through_a_function_are_fresh_and_no_event_trigger_is_set_off(old_link):
    link = old_link()
    refresh = "REFRESH MATERIALIZED VIEW z; REFRESH MATERIALIZED VIEW a"
    migrate(
        link,
        TABLE,
        "CREATE FUNCTION n() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN count(*) FROM public.z; END'",
        "CREATE MATERIALIZED VIEW a AS SELECT n() WITH NO DATA; CREATE MATERIALIZED VIEW z AS TABLE t",
        """CREATE TABLE audit (id serial PRIMARY KEY); CREATE FUNCTION audit() RETURNS event_trigger LANGUAGE plpgsql
           AS 'BEGIN INSERT INTO public.audit DEFAULT VALUES; END';
           CREATE EVENT TRIGGER audit ON ddl_command_end EXECUTE PROCEDURE audit()""",
    )
    link.source.run("INSERT INTO t VALUES (1)", refresh)
    link.call("cut_over", fall_back=link.target.conninfo)
    assert_equal(link, "a", "audit")
    link.target.run("INSERT INTO t VALUES (2)", refresh)
    link.call("cut_back")
    assert_equal(link, "a")


def test_a_difference_can_be_accepted_and_held_changes_cannot(old_link):
    link = old_link()
    migrate(link, TABLE)
    link.call("alter_subscription", on_error="quarantine")
    link.target.run("ALTER TABLE t ADD CONSTRAINT small CHECK (id < 5)")
    link.source.run("INSERT INTO t VALUES (9)")
    with fails("55000", "quarantine"):
        link.call("cut_over", accept='{"table public.t"}')
    link.target.run("ALTER TABLE t DROP CONSTRAINT small, ADD CHECK (id < 50)")
    link.call("replay_quarantined")
    link.call("cut_over", accept='{"table public.t"}')
    for function in ("enable_subscription", "restart_subscription", "cut_over", "cut_back"):
        with fails("55000"):
            link.call(function)


def test_a_cut_over_that_times_out_or_cannot_be_reached_leaves_the_old_database_live(old_link):
    link = old_link()
    migrate(link, TABLE, "CREATE UNLOGGED TABLE cache (n int)")
    with fails("08006" if link.source.server.major >= 14 else "XX000", "way back") as caught:
        link.call("cut_over", fall_back=f"{link.target.conninfo} dbname=nowhere password=hush")
    with fails("22023", "does not lead"):
        link.call("cut_over", fall_back=link.target.server.database("postgres").conninfo)
    with link.target.connect() as blocker:
        blocker.execute("BEGIN; LOCK cache IN SHARE MODE")
        with fails("57014", "old database is the live one"):
            link.call("cut_over", fall_back=link.target.conninfo, timeout="3 s")
    link.source.run("INSERT INTO t VALUES (1)")
    link.assert_same("t")
    assert slots(link.target) == [] and "hush" not in str(caught.value) + link.source.server.log_text()
    with fails("2BP01", "finish_migration"):
        link.call("drop_subscription")
    link.call("finish_migration")
    assert link.source.column(LEFT_BEHIND) == [] and link.target.rows("TABLE pg_db_role_setting") == []


def test_a_cut_back_refuses_to_leave_a_new_table_behind(old_link):
    link = old_link()
    migrate(link, TABLE)
    link.call("cut_over", fall_back=link.target.conninfo)
    link.target.run("CREATE TABLE later (id int PRIMARY KEY)")
    with fails("55000", "later"):
        link.call("cut_back")
    link.target.run("INSERT INTO t VALUES (1)")
    link.source.server.stop()
    link.call("drop_subscription", drop_slot=False)
    assert link.target.column(LEFT_BEHIND) == []


def test_preflight_names_each_obstacle_and_its_fixes_clear_the_way(old_link):
    link = old_link()
    old, new = link.source, link.target
    old.run(
        "CREATE ROLE owner; CREATE ROLE mover LOGIN REPLICATION PASSWORD 'hush'",
        "CREATE TABLE keyless (n serial); CREATE SEQUENCE free; CREATE TABLE late (id int PRIMARY KEY DEFERRABLE)",
        f"ALTER TABLE keyless OWNER TO owner; ALTER TABLE late OWNER TO owner; ALTER DATABASE {old.name} OWNER TO owner",
    )
    (old.server.data / "pg_hba.conf").write_text("local all mover md5\nlocal all all trust\n")
    old.server.reload()
    connection = f"{old.as_user('mover').conninfo} password=hush"
    findings = new.rows("SELECT kind, object, fix FROM inflow.preflight(%s) WHERE severity = 'error'", [connection])
    assert {it[:2] for it in findings} >= {
        ("no_replica_identity", "public.keyless"),
        ("no_replica_identity", "public.late"),
        ("privilege", "public.keyless_n_seq"),
        ("privilege", "public.free"),
        ("privilege", "owner"),
    }
    with fails("55000", "keyless"):
        link.call("migrate", connection)
    old.run(*(fix for _, _, fix in findings))
    link.call("migrate", connection)
    link.wait()
    link.call("cut_over")
    assert "hush" not in new.server.log_text()
    assert new.value("SELECT rolpassword IS NULL FROM pg_authid WHERE rolname = 'mover'")


def test_preflight_of_publications_looks_only_at_their_tables(old_link):
    link = old_link()
    link.source.run("CREATE TABLE a (n int); CREATE TABLE b (n int); CREATE PUBLICATION pub FOR TABLE a")
    query = "SELECT object FROM inflow.preflight(%s, '{pub}') WHERE severity = 'error'"
    assert link.target.column(query, [link.source.conninfo]) == ["public.a"]


def test_a_partitioned_table_gets_its_keys_and_its_new_partitions(old_link):
    link = old_link()
    needs(12, link.source)
    migrate(
        link,
        "CREATE TABLE t (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) STORED) PARTITION BY LIST (id)",
        "CREATE TABLE rest PARTITION OF t DEFAULT; CREATE INDEX ON t (twice); INSERT INTO t VALUES (1), (2)",
        "CREATE TABLE child (id int PRIMARY KEY REFERENCES t); INSERT INTO child VALUES (2)",
    )
    link.source.run(
        "DELETE FROM t WHERE id = 1; CREATE TABLE one PARTITION OF t FOR VALUES IN (1); INSERT INTO t VALUES (1)"
    )
    link.call("cut_over")
    assert_equal(link, "t", "one", "child")
    assert_same_schema(link)


def test_the_guide_runs(old_link):
    link = old_link()
    link.source.run(
        "CREATE ROLE app LOGIN; CREATE TABLE orders (id serial PRIMARY KEY); INSERT INTO orders DEFAULT VALUES"
    )
    for block in re.findall(r"```sql\n(.*?)```", (ROOT / "docs/migration.md").read_text(), re.DOTALL):
        block = block.replace("host=old dbname=shop", link.source.conninfo)
        link.target.run(*block.replace("host=new dbname=shop", link.target.conninfo).split(";\n"))
    assert_equal(link, "orders")
    assert link.source.column(LEFT_BEHIND) == link.target.column(LEFT_BEHIND) == []


@contextlib.contextmanager
def application(link, acknowledged):
    """Writes to whichever database takes writes: pgbench, and a client that notes each commit."""
    sides = [side.as_user("app") for side in (link.source, link.target)]
    numbers = itertools.count()

    def write(side):
        with contextlib.suppress(psycopg.errors.ReadOnlySqlTransaction, psycopg.errors.UndefinedTable):
            side.run(f"INSERT INTO receipts (n) VALUES ({(number := next(numbers))})")
            acknowledged.append(number)

    def bench():
        for side in sides:
            command = [link.target.server.bin / "pgbench", "-n", "-t", "20", side.conninfo]
            subprocess.run(command, capture_output=True, check=False)

    with repeatedly(bench, *(lambda side=side: write(side) for side in sides)):
        yield


BEFORE_THE_CUT_OVER = sorted(it for it in crash_points("src/migrate") if not it.startswith("switch_"))
OF_A_SWITCH = sorted(crash_points("src/migrate") - {*BEFORE_THE_CUT_OVER, "switch_recover"})


@pytest.mark.parametrize("point", OF_A_SWITCH)
def test_no_acknowledged_write_is_lost_with_a_crash_at_each_step(old_link, point):
    link, acknowledged = old_link(), []
    old, new, place = link.source, link.target, OF_A_SWITCH.index(point)
    old.server.program("pgbench", "-i", "-q", "--foreign-keys", old.conninfo)
    old.run(
        "DELETE FROM pgbench_accounts WHERE aid > 2000; ALTER TABLE pgbench_history DROP CONSTRAINT pgbench_history_aid_fkey",
        "CREATE ROLE app LOGIN; CREATE TABLE receipts (id serial PRIMARY KEY, n int)",
        "GRANT ALL ON ALL TABLES IN SCHEMA public TO app; GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO app",
    )

    def arm(name):
        (trap := new.server.data / f"crash_at_{name}").write_text(("server", "worker")[place % 2])
        return trap

    def switch(function, **options):
        trap, before = arm(point), len(acknowledged)
        eventually(lambda: len(acknowledged) > before + 5)
        done = f"SELECT phase = '{function}' AND error_message IS NULL FROM inflow.migrations"
        eventually(lambda: new.value(done) or link.call(function, **options))
        return not trap.exists()

    early = arm(BEFORE_THE_CUT_OVER[place % len(BEFORE_THE_CUT_OVER)])
    with contextlib.suppress(psycopg.OperationalError):
        link.call("migrate", old.conninfo, set_replica_identity=True)
    with application(link, acknowledged):
        eventually(lambda: link.wait() or True)
        assert not early.exists()
        reached = [switch("cut_over", fall_back=new.conninfo), switch("cut_back")]
        before = len(acknowledged)
        eventually(lambda: len(acknowledged) > before)
    assert any(reached), "the step was never reached"
    assert set(acknowledged) <= set(old.column("SELECT n FROM receipts"))
    sums = "SELECT (SELECT sum(delta) FROM pgbench_history), (SELECT sum(bbalance) FROM pgbench_branches)"
    assert len(set(old.rows(sums)[0])) == 1
    link.call("finish_migration")
    assert_same_schema(link)
    assert old.column(LEFT_BEHIND) == new.column(LEFT_BEHIND) == []


def test_the_worker_reopens_the_old_database_after_a_cut_over_that_crashed(old_link):
    link = old_link()
    migrate(link, TABLE)
    (link.target.server.data / "crash_at_switch_catch_up").write_text("server")
    with pytest.raises(psycopg.OperationalError):
        link.call("cut_over", fall_back=link.target.conninfo)
    eventually(lambda: is_writable(link.source) and slots(link.target) == [])


def test_roles_settings_and_odd_tables_follow_until_the_cut_over_and_values_return_whole(old_link):
    link = old_link()
    old, new = link.source, link.target
    migrate(
        link,
        "CREATE ROLE admin; CREATE ROLE reader; CREATE ROLE al LOGIN SUPERUSER IN ROLE admin; ALTER ROLE al SET work_mem = 99",
        "CREATE TABLE t (id int PRIMARY KEY, at date, f float8); INSERT INTO t VALUES (-1); CREATE UNLOGGED TABLE u (id int)",
        "ALTER TABLE t ADD CHECK (id > 0) NOT VALID; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO reader",
        "CREATE TABLE again (id serial PRIMARY KEY); CREATE VIEW w AS TABLE u",
    )
    old.run(
        "REVOKE admin FROM al; GRANT reader TO al; ALTER ROLE al NOSUPERUSER; ALTER ROLE al RESET work_mem",
        f"ALTER DATABASE {old.name} SET extra_float_digits = 0; REVOKE TEMP ON DATABASE {old.name} FROM PUBLIC",
        "CREATE TABLE secret (id int PRIMARY KEY); REVOKE ALL ON secret FROM reader",
        "ALTER TABLE t ADD i int GENERATED BY DEFAULT AS IDENTITY",
        "ALTER TABLE u SET LOGGED, ADD PRIMARY KEY (id); INSERT INTO u VALUES (1)",
        "DROP TABLE again; CREATE TABLE again (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n serial)",
    )
    link.call("resync_table", "t")
    new.run(f"ALTER DATABASE {new.name} SET datestyle = 'SQL, DMY'")
    link.call("cut_over", fall_back=new.conninfo)
    facts = f"""SELECT rolsuper, rolconfig, pg_has_role('al', 'admin', 'USAGE'), has_table_privilege('al', 'secret', 'SELECT'),
        pg_has_role('al', 'reader', 'USAGE'), has_database_privilege('al', '{new.name}', 'TEMP') FROM pg_roles WHERE rolname = 'al'"""
    assert new.rows(facts) == [(False, None, False, False, True, False)]
    assert_same_schema(link)
    new.run("INSERT INTO t VALUES (1, '2020-04-05', 0.1::float8 + 0.2)")
    link.call("cut_back")
    assert old.value("SELECT at = '2020-04-05' AND f = 0.1::float8 + 0.2 FROM t WHERE id = 1")
    assert_equal(link, "u")


def test_the_operator_s_role_finds_no_writable_database_during_the_outage(old_link):
    link = old_link()
    migrate(link, "CREATE UNLOGGED TABLE cache (n int)")
    with link.target.connect() as blocker, ThreadPoolExecutor() as pool:
        blocker.execute("BEGIN; LOCK cache IN SHARE MODE")
        call = pool.submit(link.call, "cut_over")
        eventually(lambda: not is_writable(link.source))
        assert not is_writable(link.target)
        blocker.execute("COMMIT")
        call.result()
    assert is_writable(link.target)


def test_a_generated_key_is_refused(old_link):
    link = old_link()
    needs(12, link.source)
    with fails("55000", "generated column"):
        migrate(link, "CREATE TABLE t (a int, b int GENERATED ALWAYS AS (a * 2) STORED PRIMARY KEY)")
