"""Who may do what, and what every function does with odd arguments."""

import psycopg
import pytest

from harness import Link
from support import TABLE, fails, new_role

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
        "inbox_status",
        "origin_find",
        "worker_status",
    ]
    for function, types, public in functions:
        if not public:
            with fails("42501"):
                nobody.run(f"SELECT inflow.{function}({', '.join(f'NULL::{type}' for type in types)})")
    assert nobody.rows("TABLE inflow.inboxes") == []
