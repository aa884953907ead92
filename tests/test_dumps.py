"""pg_dump by any role, and restores of every kind."""

import subprocess

import pytest

from harness import Link
from harness.server import SYSTEM_USER
from support import TABLE, fails, new_role

STORED = """SELECT oid::regclass::text FROM pg_class WHERE relnamespace = 'inflow'::regnamespace AND relkind = 'r'
    AND relname NOT IN ('dump', 'held_key', 'subscription_error', 'own_transaction', 'tombstone')"""


def run(database, program, *arguments):
    """Returns what it wrote, and its warnings."""
    server = database.server
    command = [server.bin / program, *arguments, "-d", database.conninfo]
    done = subprocess.run(command, user=SYSTEM_USER, cwd=server.home, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def load(database, file):
    return run(database, "psql", "-v", "ON_ERROR_STOP=1", "-f", file)[1]


def contents(database):
    row = "(to_jsonb(t) - 'sealed_connection')::text"
    stored = {table: database.column(f"SELECT {row} FROM {table} AS t ORDER BY 1") for table in database.column(STORED)}
    return stored | {
        "connections": database.column("SELECT inflow.subscription_connection(name) FROM inflow.subscriptions"),
        "sequences": database.rows("SELECT sequencename, last_value FROM pg_sequences ORDER BY 1"),
    }


@pytest.fixture
def busy(link):
    """A disabled subscription with a password, and rows in each of the extension's tables."""
    link.both(TABLE)
    link.source.run("CREATE PUBLICATION pub FOR TABLE t")
    link.target.run(
        "ALTER TABLE t ADD CHECK (v <> 'refused')",
        "SELECT inflow.enable_inbox('t', inbox => inflow.create_inbox('other', 1)), inflow.enable_inbox('t')",
    )
    link.create(link.source.conninfo + " password=sesame", on_error="quarantine", on_conflict="apply_remote")
    link.wait()
    link.target.run("INSERT INTO t VALUES (1, 'private')")
    link.source.run(
        r"INSERT INTO t SELECT n, E'größe \\ \" '' \t\n' || n FROM generate_series(1, 500) AS n",
        "INSERT INTO t VALUES (0, 'refused')",
    )
    link.wait(allow_quarantined=True)
    link.call("disable_subscription")
    link.target.run(
        "SELECT inflow.fail_event(id, 'no', inbox => 'inflow.other') FROM inflow.claim_events(1, inbox => 'inflow.other')",
        r"INSERT INTO inflow.table_backlog SELECT id, 0, '\x00ff5c' FROM inflow.subscription_table",
        "INSERT INTO inflow.migration VALUES (1, false); INSERT INTO inflow.copy_range VALUES (1, 1, 0, 9, '', '0/1')",
        """INSERT INTO inflow.former_table
           SELECT subscription_id, relation, 1, 'public', 'gone', remote_layout FROM inflow.subscription_table""",
    )
    return link


def test_a_superusers_dump_restores_whole(busy, subscriber):
    original, file = contents(busy.target), f"{busy.name}.dump"
    assert [table for table, rows in original.items() if not rows] == []

    def check(restore):
        restored = subscriber.new_database()
        assert restore(restored) == ""
        assert contents(restored) == original and restored.rows("TABLE inflow.dump") == []
        assert restored.column("SELECT DISTINCT tgenabled::text FROM pg_trigger WHERE tgname ~ 'store'") == ["A"]
        restored.drop()

    for options in ([], ["--inserts"]):
        assert run(busy.target, "pg_dump", "-f", file, *options)[1] == ""
        check(lambda restored: load(restored, file))
    run(busy.target, "pg_dump", "-Fc", "-f", file)
    for options in (["--single-transaction"], ["--jobs=3"]):
        check(lambda restored, options=options: run(restored, "pg_restore", file, *options)[1])

    def schema_then_data(restored):
        restored.run(f"ALTER DATABASE {restored.name} SET session_replication_role = replica")
        run(restored, "pg_restore", file, "--schema-only")
        return run(restored, "pg_restore", file, "--data-only", "--disable-triggers")[1]

    check(schema_then_data)


def test_another_role_dumps_what_it_may_read_and_is_told_of_the_rest(busy, subscriber):
    db, file = busy.target, f"{busy.name}.sql"
    plain, reader, backup = (
        new_role(db, f"LOGIN {rights}")
        for rights in ("", "IN ROLE pg_read_all_data", "BYPASSRLS IN ROLE pg_read_all_data")
    )
    dump, warnings = run(db.as_user(plain), "pg_dump", "--verbose", "-T", "t", "-T", "inflow.other*")
    assert not any(secret in dump for secret in ("sesame", "private", "größe", "refused"))
    assert "cannot read of inflow.subscriptions, inflow.event_inbox, inflow.dead_events" in warnings
    with fails("42501"):
        db.as_user(plain).run("INSERT INTO inflow.dump VALUES ('inflow.inbox_config', '[]')")

    original = contents(db)
    for role, whole in ((reader, False), (backup, True)):
        run(db.as_user(role), "pg_dump", "-f", file)
        assert ("sesame" in (subscriber.home / file).read_text()) == whole
        restored = subscriber.new_database()
        assert ("cannot read of inflow.subscriptions" in load(restored, file)) != whole
        kept = {name for name, rows in contents(restored).items() if rows}
        inboxes = {
            f"inflow.{table}"
            for table in ("event_inbox", "dead_events", "inbox_config", "inbox_source", "inbox_key", "other")
        }
        assert kept == (set(original) if whole else inboxes | {"sequences"})
        restored.drop()


def test_a_missing_table_or_owner_costs_only_what_is_its_own(busy, subscriber):
    owner, file = new_role(busy.target, "SUPERUSER LOGIN"), f"{busy.name}.sql"
    busy.call("alter_subscription", owner=owner)
    run(busy.target, "pg_dump", "-f", file, "-T", "t")
    busy.target.run(f"ALTER ROLE {owner} RENAME TO {owner}_renamed")
    restored = subscriber.new_database()
    warnings = load(restored, file)
    assert f"role {owner} does not exist" in warnings and "inflow.subscription_table are not restored" in warnings
    assert restored.rows("SELECT owner::text, quarantined FROM inflow.subscriptions") == [("postgres", 1)]
    assert restored.digest("inflow.event_inbox") == busy.target.digest("inflow.event_inbox")
    restored.drop()


def test_a_restored_subscription_resumes(link, subscriber):
    link.both(TABLE)
    link.start()
    link.call("disable_subscription")
    run(link.target, "pg_dump", "-f", f"{link.name}.sql")
    link.call("drop_subscription", drop_slot=False)
    restored = subscriber.new_database()
    load(restored, f"{link.name}.sql")
    link.source.run("INSERT INTO t VALUES (1)")
    copy = Link(link.source, restored, link.name)
    copy.call("enable_subscription")
    copy.assert_same("t")
    copy.call("drop_subscription")
    restored.drop()
