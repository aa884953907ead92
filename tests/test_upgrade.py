"""ALTER EXTENSION UPDATE from each saved release."""

import difflib
import re

import pytest

from support import MEMBERS, ROOT, TABLE, fails, install_release, new_role

UPDATE = "ALTER EXTENSION pg_inflow UPDATE"
FUNCTIONS = "FROM pg_proc WHERE pronamespace = 'inflow'::regnamespace"


@pytest.fixture
def released(new_link):
    """A link whose subscriber has the objects and the version of the first release."""
    link = new_link()
    install_release(link.target, "0.1.0")
    return link


def executable_by(database, role):
    """Names alone, because an update may give a function more arguments."""
    return set(database.column(f"SELECT proname {FUNCTIONS} AND has_function_privilege(%s, oid, 'EXECUTE')", [role]))


def catalog(database):
    dump = database.server.program("pg_dump", "--schema-only", "--binary-upgrade", database.conninfo)
    ours = "".join(entry for entry in dump.split("-- Name: ") if "; Schema: inflow;" in entry.split("\n")[0])
    lines = [
        line
        for line in ours.splitlines()
        if not re.search(r"^$|binary_upgrade|^--|restrict|relfrozenxid|^WHERE oid", line)
    ]
    return lines + database.column(
        f"SELECT pg_describe_object(classid, objid, 0) {MEMBERS} AND pg_describe_object(classid, objid, 0) !~ 'tests' ORDER BY 1"
    )


@pytest.mark.parametrize("version", sorted(file.stem for file in (ROOT / "tests/releases").glob("*.sql")))
def test_an_upgraded_catalog_equals_a_fresh_one(db, new_link, version):
    old = new_link().target
    install_release(old, version)
    old.run(UPDATE)
    fresh, upgraded = catalog(db), catalog(old)
    differences = "\n".join(difflib.unified_diff(fresh, upgraded, "fresh", "upgraded", lineterm=""))
    assert not differences, differences
    assert len(fresh) > 500


def test_grants_and_revocations_outlive_the_update(db, released):
    old = released.target
    operator, deputy, nobody = (new_role(old) for _ in range(3))
    old.run(
        f"GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA inflow TO {operator} WITH GRANT OPTION",
        "REVOKE EXECUTE ON FUNCTION inflow.origin_find FROM PUBLIC",
        "REVOKE SELECT ON inflow.conflicts FROM PUBLIC",
    )
    old.as_user(operator).run(f"GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA inflow TO {deputy}")
    granted = set(old.column(f"SELECT proname {FUNCTIONS}"))
    old.run(UPDATE)

    kept = granted & set(db.column(f"SELECT proname {FUNCTIONS}"))
    internal = set(db.column(f"SELECT proname {FUNCTIONS} AND obj_description(oid, 'pg_proc') ~ '^Internal'"))
    assert len(kept) > 30
    lost = (
        f"SELECT oid::regprocedure::text {FUNCTIONS} AND proname = ANY (%s) AND NOT has_function_privilege(%s, oid, %s)"
    )
    assert old.column(lost, [list(kept - internal), operator, "EXECUTE WITH GRANT OPTION"]) == []
    assert old.column(lost, [list(kept), deputy, "EXECUTE"]) == []
    assert executable_by(old, "public") == executable_by(db, "public") - {"origin_find"}

    origin = old.as_user(deputy).value("SELECT inflow.origin_create(%s)", [old.name])
    assert old.as_user(deputy).value("SELECT inflow.origin_find(%s)", [old.name]) == origin
    old.as_user(deputy).value("SELECT inflow.origin_drop(%s)", [old.name])
    for refused in ("SELECT inflow.origin_find('x')", "TABLE inflow.conflicts", "SELECT inflow.resync_table('x', 0)"):
        with fails("42501", "permission denied"):
            old.as_user(nobody).run(refused)


def test_views_over_our_views_outlive_the_update(released):
    old, reader = released.target, new_role(released.target, "LOGIN IN ROLE pg_monitor")
    views = old.column("SELECT viewname FROM pg_views WHERE schemaname = 'inflow'")
    assert "subscriptions" in views
    columns = {}
    for view in views:
        old.run(
            f"CREATE VIEW my_{view} AS TABLE inflow.{view}", f"GRANT SELECT ON my_{view}, inflow.{view} TO {reader}"
        )
        columns[view] = old.value(
            f"SELECT string_agg(quote_ident(attname), ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = 'my_{view}'::regclass"
        )
    old.run(UPDATE)

    released.both(TABLE)
    released.start()
    released.source.run("INSERT INTO t VALUES (1)")
    released.assert_same("t")
    released.call("disable_subscription")
    assert released.status("pid") is None
    for view in views:
        # One statement reads both, but the lag goes by the clock, and a probe may bring new figures in between.
        same = f"""SELECT ARRAY(SELECT to_jsonb(v) - 'lag' FROM my_{view} AS v)
            = ARRAY(SELECT to_jsonb(v) - 'lag' FROM (SELECT {columns[view]} FROM inflow.{view}) AS v)"""
        old.as_user(reader).until(same)
    assert old.as_user(reader).rows("SELECT name, state FROM my_subscriptions") == [(released.name, "disabled")]
    assert old.as_user(reader).rows("SELECT relation::text, state FROM my_tables") == [("t", "ready")]


def store_subscription(link):
    """Leaves what version 0.1.0 stored for a new subscription, whose functions this library does not serve."""
    owner, connection = new_role(link.target, "SUPERUSER LOGIN"), link.source.conninfo + " password=sesame"
    link.source.run("CREATE PUBLICATION pub")
    link.target.run(
        f"""INSERT INTO inflow.subscription_config
            SELECT n, '{link.name}_' || n, '{owner}', '{connection}', '{{pub}}', n = 1, '{link.name}', 'wanted', NULL, NULL,
                false, false, 'auto', false, false, 'any', false, false, 'off', true, 'error', 'retry', false
            FROM generate_series(1, 2) AS n""",
        "SELECT pg_replication_origin_create(format('inflow_%s_1', oid)) FROM pg_database WHERE datname = current_database()",
    )
    link.name += "_1"
    return owner, connection


def test_a_stored_subscription_asks_for_the_update_and_is_protected_after_it(released):
    old = released.target
    owner, connection = store_subscription(released)
    sampled = "SELECT count(*) FROM pg_stats AS s WHERE schemaname = 'inflow' AND s::text ~ 'sesame'"
    old.run("ANALYZE inflow.subscription_config")
    assert old.value(sampled) == 1
    # A new launcher sends its scouts again.
    old.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE backend_type = 'pg_inflow launcher'")
    released.until("state = 'retrying' AND error_sqlstate = '55000' AND error_hint ~ 'ALTER EXTENSION'")

    old.run(UPDATE)
    released.until("state = 'streaming' AND error_message IS NULL")
    assert old.value(sampled) == 0 and "sesame" not in str(old.rows("TABLE inflow.subscription_config"))
    assert released.call("subscription_connection") == connection
    with fails("2BP01"):
        old.server.database("postgres").run(f"DROP ROLE {owner}")
    assert "sesame" not in old.server.program("pg_dump", old.as_user(new_role(old)).conninfo)


def test_a_dump_of_a_release_restores(released, subscriber):
    owner, connection = store_subscription(released)
    released.target.run("INSERT INTO inflow.event_inbox (table_name, operation) VALUES ('t', 'INSERT')")
    restored, dump = subscriber.new_database(), subscriber.home / f"{released.name}.sql"
    subscriber.program("pg_dump", "-f", dump, released.target.conninfo)
    released.target.run(UPDATE)
    subscriber.program("psql", "-v", "ON_ERROR_STOP=1", "-f", dump, restored.conninfo)
    shown = "SELECT owner::text, inflow.subscription_connection(name) FROM inflow.subscriptions"
    assert restored.rows(shown) == [(owner, connection)] * 2
    assert "sesame" not in str(restored.rows("TABLE inflow.subscription_config"))
    assert restored.value("SELECT count(*) FROM inflow.event_inbox") == 1
    restored.drop()


def store_events(old):
    """Leaves what version 0.1.0 stored for a table with two inboxes. Its trigger works with this library."""
    old.run(
        "CREATE TABLE t (id int PRIMARY KEY, email text NOT NULL UNIQUE, n int)",
        "ALTER TABLE t REPLICA IDENTITY USING INDEX t_email_key",
        "CREATE TABLE inflow.mail (LIKE inflow.event_inbox INCLUDING ALL)",
        "INSERT INTO inflow.inbox_config VALUES ('inflow.mail', 3); ALTER TABLE inflow.mail ALTER id RESTART 101",
    )
    for id, inbox in ((1 << 50, "inflow.event_inbox"), (1 << 51, "inflow.mail")):
        old.run(
            f"INSERT INTO inflow.inbox_source VALUES ({id}, 't', '{inbox}', NULL, false)",
            f"CREATE TRIGGER t{id} AFTER INSERT OR UPDATE ON t FOR EACH ROW EXECUTE FUNCTION inflow.log_change('{inbox}', '{id}')",
        )
    old.run(
        "INSERT INTO t VALUES (1, 'a', 1), (2, 'b', 2)",
        "UPDATE t SET n = 3 WHERE id = 1; UPDATE t SET n = 4 WHERE id = 1; UPDATE t SET n = 5 WHERE id = 2",
        "UPDATE inflow.mail SET (hold, attempts, available_at) = ('l', 1, now()) WHERE id = 101",
    )
    assert old.value("SELECT row_key FROM inflow.mail WHERE id = 101") == {"email": "a"}


def assert_events_keep_their_order(db):
    db.run("UPDATE t SET n = 6 WHERE id = 1")
    for inbox in ("inflow.event_inbox", "inflow.mail"):
        take = f"""SELECT array_agg((new_data->>'n')::int ORDER BY id), inflow.ack_events(array_agg(id), '{inbox}')
            FROM inflow.claim_events(inbox => '{inbox}')"""
        order = [n for batch in iter(lambda take=take: db.value(take), None) for n in batch]
        assert [n for n in order if n not in (2, 5)] == [1, 3, 4, 6] and order.index(2) < order.index(5)
    db.run("UPDATE t SET n = 7 WHERE id = 1")
    ids = db.column("SELECT id FROM inflow.event_inbox UNION SELECT id FROM inflow.mail")
    assert len(ids) == 2 and min(ids) > 105


def test_a_stored_trigger_that_is_enabled_again_fires_as_before(released, subscriber):
    old = released.target
    store_events(old)
    old.run(f"ALTER TABLE t ENABLE ALWAYS TRIGGER t{1 << 50}, ENABLE REPLICA TRIGGER t{1 << 51}")
    restored, dump = subscriber.new_database(), subscriber.home / f"{released.name}.sql"
    subscriber.program("pg_dump", "-f", dump, old.conninfo)
    subscriber.program("psql", "-v", "ON_ERROR_STOP=1", "-f", dump, restored.conninfo)
    old.run(UPDATE)
    for db in (old, restored):
        db.run("ALTER TABLE t DISABLE TRIGGER USER", "ALTER TABLE t ENABLE TRIGGER USER")
        assert db.column("SELECT tgenabled FROM pg_trigger WHERE tgrelid = 't'::regclass ORDER BY tgname") == ["A", "R"]
    restored.drop()


def test_stored_events_keep_their_order_through_the_update_and_through_a_dump(released, subscriber):
    old, consumer = released.target, new_role(released.target)
    store_events(old)
    restored, dump = subscriber.new_database(), subscriber.home / f"{released.name}.sql"
    subscriber.program("pg_dump", "-f", dump, old.conninfo)
    old.run(f"GRANT EXECUTE ON FUNCTION inflow.ack_events, inflow.requeue_dead_events TO {consumer}")
    with fails("55000", "ALTER EXTENSION"):
        old.run("SELECT inflow.claim_events()")
    old.run(UPDATE)
    assert {"ack_events", "extend_lease", "release_event"} <= executable_by(old, consumer)
    assert_events_keep_their_order(old)
    subscriber.program("psql", "-v", "ON_ERROR_STOP=1", "-f", dump, restored.conninfo)
    assert_events_keep_their_order(restored)
    restored.drop()


def test_the_update_names_a_prepared_transaction_that_it_would_wait_for(released):
    old = released.target
    store_events(old)
    old.run(f"BEGIN; UPDATE t SET n = 0; PREPARE TRANSACTION '{old.name}'")
    with fails("55006", f"'{old.name}'.*COMMIT PREPARED"):
        old.run(UPDATE)
    old.run(f"COMMIT PREPARED '{old.name}'", UPDATE)
