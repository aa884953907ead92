"""Who may do what, and what every function does with odd arguments."""

import psycopg
import pytest

from harness import Link, eventually
from support import TABLE, fails, new_role, notices

WHO = """ALTER TABLE t ADD who text DEFAULT current_user; CREATE TABLE seen (who text); GRANT ALL ON seen TO PUBLIC;
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.seen VALUES (current_user); RETURN NULL; END';
    CREATE TRIGGER r AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION note(); ALTER TABLE t ENABLE ALWAYS TRIGGER r;
    CREATE TRIGGER s AFTER TRUNCATE ON t EXECUTE FUNCTION note(); ALTER TABLE t ENABLE ALWAYS TRIGGER s"""


@pytest.mark.parametrize("run_as_owner", [False, True])
def test_a_tables_code_runs_as_its_owner(link, run_as_owner):
    keeper = new_role(link.target)
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1)")
    link.target.run(WHO, f"ALTER TABLE t OWNER TO {keeper}")
    link.start(run_as_owner=run_as_owner)
    link.source.run("TRUNCATE t", "INSERT INTO t VALUES (2)")
    link.wait()
    assert link.target.column("SELECT who FROM t UNION ALL TABLE seen") == ["postgres" if run_as_owner else keeper] * 4


def test_an_ordinary_role_can_own_a_subscription_with_a_password_of_its_own(own_link):
    link = own_link()
    source, target = link.source, link.target
    link.both(TABLE)
    source.run(
        "CREATE ROLE feeder LOGIN REPLICATION PASSWORD 'sesame'; GRANT SELECT ON t TO feeder; CREATE PUBLICATION pub FOR TABLE t"
    )
    rules = source.server.data / "pg_hba.conf"
    rules.write_text("local all feeder scram-sha-256\nlocal all feeder md5\n" + rules.read_text())
    source.server.reload()
    owner, other, monitor = (
        new_role(target, attributes) for attributes in ("LOGIN", "LOGIN", "LOGIN IN ROLE pg_monitor, pg_read_all_data")
    )
    target.run(f"GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA inflow TO {owner}, {other}")
    own, theirs = (Link(source, target.as_user(role)) for role in (owner, other))
    connection = source.as_user("feeder").conninfo + " password=sesame"
    for borrowed in (source.conninfo, source.conninfo + " password=unasked"):
        with fails("2F003"):
            own.create(borrowed)
    with fails("42501", "SET ROLE"):
        own.create(connection)
    target.run(f"ALTER TABLE t OWNER TO {owner}")
    own.create(connection)
    source.run("INSERT INTO t VALUES (1)")
    own.assert_same("t")

    assert own.call("subscription_connection") == connection and theirs.status("name") is None
    for function in (
        "subscription_connection",
        "disable_subscription",
        "alter_subscription",
        "drop_subscription",
        "verify",
    ):
        with fails("42501", "must be owner"):
            theirs.call(function)
    with fails("42501"):
        theirs.target.rows("SELECT inflow.origin_advance(%s, 'F/0')", [own.status("origin_name")])
    watcher = target.as_user(monitor)
    assert watcher.rows("SELECT state, s::text ~ 'sesame' FROM inflow.subscriptions s") == [("streaming", False)]
    assert watcher.rows("TABLE inflow.subscription_config") == [] and len(watcher.rows("TABLE inflow.tables")) == 1

    target.run("ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    source.run("INSERT INTO t VALUES (2)")
    assert own.until("error_sqlstate") == "0A000"
    assert "sesame" not in target.server.log_text()


FUNCTIONS = """SELECT proname, ARRAY(SELECT unnest(proargtypes)::regtype::text), has_function_privilege('public', oid, 'EXECUTE')
    FROM pg_proc WHERE pronamespace = 'inflow'::regnamespace AND prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)"""
TEXTS = ["", "x" * 100_000, "a'b\"c\\; --", "größe ☃"]
ODD = {
    "text": TEXTS,
    "text[]": [[], [None], *([text] for text in TEXTS)],
    "regclass": ["0", "pg_class", "pg_views", "4000000000"],
    "regrole": ["0", "4000000000"],
    "interval": ["-1 s", "170000000 years"],
    "integer": [-1, 2**31 - 1],
    "bigint": [-1],
    "bigint[]": [[], [None]],
    "pg_lsn": ["0/0"],
    "timestamp with time zone": ["infinity"],
    "boolean": [],
    "oid": [0],
    "jsonb": ["[]", '{"tables": {"t": {"set": {"v": "1; SELECT"}}}}', '{"source": 1}'],
    "regproc": ["now", "4000000000"],
}
USUAL = {
    "regclass": "t",
    "regrole": "postgres",
    "interval": "10 ms",
    "integer": 1,
    "bigint": 1,
    "bigint[]": [1],
    "pg_lsn": "0/1",
    "boolean": False,
}


def test_odd_arguments_get_a_clear_error_or_are_taken_as_they_are(link):
    link.both(TABLE)
    link.start()
    options = {
        "format": "auto",
        "origin": "any",
        "synchronous_commit": "off",
        "on_conflict": "error",
        "on_error": "retry",
    }
    by_name = options | {
        "name": link.name,
        "connection": link.source.conninfo,
        "publications": ["pub"],
        "operations": ["INSERT"],
    }
    by_name |= {"inbox": "inflow.event_inbox", "slot_name": "slot", "error": "no", "new_name": "renamed"}
    refused = 0
    for function, types, _ in link.target.rows(FUNCTIONS):
        names = link.target.value("SELECT proargnames FROM pg_proc WHERE proname = %s", [function]) or []
        usual = [by_name.get(name, USUAL.get(type)) for name, type in zip(names, types, strict=False)]
        if function == "create_subscription":
            usual[0] = "another"
        call = f"SELECT inflow.{function}({', '.join(f'%s::{type}' for type in types)})"
        for place, type in enumerate(types):
            for odd in [None, *ODD[type]]:
                # A connection string is tried only where it names the test's own server.
                odd = f"{link.source.conninfo} {odd}" if names[place] == "connection" and odd is not None else odd
                try:
                    with link.target.connect() as session, session.transaction(force_rollback=True):
                        session.execute(call, [*usual[:place], odd, *usual[place + 1 :]])
                except psycopg.Error as error:
                    refused += 1
                    assert error.sqlstate not in (None, "XX000") and error.diag.message_hint, (
                        function,
                        names[place],
                        error,
                    )
                    assert len(str(error)) < 2000, (function, names[place])
    assert refused > 200


def test_a_caller_with_no_rights_can_change_nothing(db):
    nobody = db.as_user(new_role(db))
    functions = db.rows(FUNCTIONS)
    assert sorted(name for name, _, public in functions if public) == [
        "copy_status",
        "dumped_rows",
        "health",
        "inbox_status",
        "is_built_in_worker",
        "origin_find",
        "probe_findings",
        "slow_because",
        "table_counts",
        "unseal",
        "worker_failure",
        "worker_status",
    ]
    for function, types, public in functions:
        if not public:
            with fails("42501"):
                nobody.run(f"SELECT inflow.{function}({', '.join(f'NULL::{type}' for type in types)})")
    assert nobody.rows("TABLE inflow.inboxes") == []


def test_an_owner_cannot_be_dropped_from_any_database(provider, new_server):
    server = new_server()
    link, elsewhere = Link(provider.new_database(), server.new_database()), server.database("postgres")
    link.start()
    first, second = (new_role(elsewhere, "SUPERUSER LOGIN") for _ in range(2))
    link.call("alter_subscription", owner=first, enabled=False)
    with fails("2BP01", f'owns subscription "{link.name}".*alter_subscription'):
        link.target.run(f"DROP ROLE {first}")
    link.target.run(f"REASSIGN OWNED BY {first} TO postgres", f"DROP OWNED BY {first}")
    with link.target.connect() as session, session.transaction(force_rollback=True):
        session.execute(link.statement("alter_subscription", owner=second))
    server.configure(shared_preload_libraries="")
    server.restart()
    with fails("2BP01", link.name):
        elsewhere.run(f"DROP ROLE {first}")

    # pg_upgrade leaves these rows behind.
    elsewhere.run("DELETE FROM pg_shdepend WHERE objsubid <> 0")
    server.configure(shared_preload_libraries="pg_inflow")
    server.restart()
    elsewhere.until("SELECT count(*) FROM pg_shdepend WHERE objsubid <> 0")
    with fails("2BP01", link.name):
        elsewhere.run(f"DROP ROLE {first}")

    link.call("alter_subscription", owner=second)
    elsewhere.run(f"DROP ROLE {first}")
    clone = eventually(lambda: server.new_database(f"TEMPLATE {link.name}"))
    link.call("drop_subscription")
    with fails("2BP01", clone.name):
        elsewhere.run(f"DROP ROLE {second}")
    clone.run("DROP EXTENSION pg_inflow")
    elsewhere.run(f"DROP ROLE {second}")


def test_analyze_keeps_no_password_and_no_rows_value(link):
    link.both(TABLE)
    link.source.run("CREATE PUBLICATION pub FOR TABLE t")
    link.target.run("ALTER TABLE t ADD CHECK (id > 0)", "SELECT inflow.enable_inbox('t')")
    link.create(link.source.conninfo + " password=sesame", on_error="quarantine")
    link.wait()
    link.target.run("ALTER TABLE t REPLICA IDENTITY FULL")
    link.source.run(*(f"INSERT INTO t VALUES ({id}, 'private')" for id in (-2, -1, 1, 2)))
    link.wait(allow_quarantined=True)
    link.target.run("DELETE FROM t")
    link.source.run("UPDATE t SET v = v WHERE id > 0")
    link.wait(allow_quarantined=True)
    link.target.run("ANALYZE")
    samples = link.target.rows("SELECT tablename, attname, s::text FROM pg_stats AS s WHERE schemaname = 'inflow'")
    assert {"conflict_log", "held_transaction", "event_inbox", "subscription_config"} <= {row[0] for row in samples}
    for secret in ("sesame", "private"):
        assert [row for row in samples if secret in row[2] or secret.encode().hex() in row[2]] == []
    assert not {"connection", "sealed_connection", "key"} & {row[1] for row in samples}


def test_a_connection_string_that_cannot_be_decrypted_can_be_set_again(link):
    link.both(TABLE)
    link.start()
    link.target.run("REFRESH MATERIALIZED VIEW inflow.connection_key")
    assert link.call("subscription_connection") == link.source.conninfo
    link.call("disable_subscription")
    link.target.run(*(f"REFRESH MATERIALIZED VIEW inflow.connection_key WITH {data}" for data in ("NO DATA", "DATA")))
    with fails("XX001", "cannot be decrypted.*alter_subscription"):
        link.call("subscription_connection")
    link.call("enable_subscription")
    assert link.until("error_sqlstate") == "XX001"
    link.call("alter_subscription", connection=link.source.conninfo)
    link.source.run("INSERT INTO t VALUES (1)")
    link.assert_same("t")


def warnings(database, statement):
    with database.connect() as session:
        heard = notices(session)
        session.execute(statement)
        return "\n".join(f"{it.message} {it.hint}" for it in heard)


def test_a_publication_of_all_tables_is_warned_of(db):
    assert warnings(db, "CREATE PUBLICATION nothing") == ""
    for statement in (
        "CREATE PUBLICATION everything FOR ALL TABLES",
        "DROP EXTENSION pg_inflow; CREATE EXTENSION pg_inflow",
    ):
        heard = warnings(db, statement)
        assert '"everything" includes' in heard and "FOR TABLES IN SCHEMA" in heard and "nothing" not in heard


def test_a_publication_of_all_tables_sends_no_password_and_no_subscription(link, new_server):
    middle, last = link.target, new_server().new_database()
    link.both(TABLE)
    link.source.run("CREATE PUBLICATION pub FOR TABLE t")
    middle.run("CREATE PUBLICATION onward FOR ALL TABLES", "SELECT inflow.enable_inbox('t')")
    middle.run(f"SELECT pg_create_logical_replication_slot('{link.name}_watch', 'pgoutput')")
    link.create(link.source.conninfo + " password=sesame", on_conflict="apply_remote")
    # The last server lacks this role, and has a subscription of its own with the same name.
    link.call("alter_subscription", owner=new_role(middle, "SUPERUSER LOGIN"))
    own = Link(link.source.server.new_database(), last, link.name)
    own.source.run("CREATE PUBLICATION pub")
    own.create(slot_name=last.name)
    last.run(TABLE, f"CREATE SUBSCRIPTION onward CONNECTION '{middle.conninfo}' PUBLICATION onward")
    last.until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel")

    link.call("alter_subscription", connection=link.source.conninfo + " password=sesame2")
    link.wait()
    middle.run("INSERT INTO t VALUES (1, 'local')")
    link.source.run("INSERT INTO t VALUES (1, 'remote')")
    link.wait()
    assert "sesame" not in str(middle.rows("TABLE inflow.subscription_config"))
    link.call("drop_subscription")
    middle.run("INSERT INTO t VALUES (2)")
    last.until("SELECT count(*) = 2 FROM t")
    assert last.rows("SELECT slot_name, conflicts FROM inflow.subscriptions") == [(last.name, 0)]
    assert last.rows("TABLE inflow.conflict_log") == [] and "ERROR" not in last.server.log_text()

    changes = f"""SELECT data FROM pg_logical_slot_get_binary_changes('{link.name}_watch', NULL, NULL,
        'proto_version', '1', 'publication_names', 'onward')"""
    sent = b"".join(middle.column(changes))
    assert b"subscription_config" in sent and b"sesame" not in sent and b"connection_key" not in sent
    middle.run(f"SELECT pg_drop_replication_slot('{link.name}_watch')")
    last.run("DROP SUBSCRIPTION onward")
    own.call("drop_subscription")
