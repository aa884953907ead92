"""Another provider never passes for ours, and another's slot is never dropped."""

import shutil
import subprocess

import pytest

from harness import Link, Server
from support import ROOT, SWAP, TABLE, fails, needs, new_role, slots

RELEASED = "SELECT NOT bool_or(active) FROM pg_replication_slots WHERE database = current_database()"


def pause(link):
    link.call("disable_subscription")
    link.source.until(RELEASED)


def fails_again(link, pattern):
    """The error is that of a worker that has started since this call."""
    errors = link.status("errors")
    link.until(f"errors > {errors + 1} AND error_message ~ '{pattern}' AND error_hint ~ 'restart_subscription'")


def outgrow(database, position):
    while database.value("SELECT pg_current_wal_flush_lsn() <= %s::pg_lsn", [position]):
        database.run("CREATE TABLE filler (); DROP TABLE filler", "SELECT pg_switch_wal()")


@pytest.mark.parametrize("learnt", ["at creation", "after an update"])
def test_another_database_with_a_slot_of_that_name_is_refused(link, provider, learnt):
    other = provider.new_database()
    link.both(TABLE)
    other.run(TABLE, "CREATE PUBLICATION pub FOR ALL TABLES", "INSERT INTO t VALUES (7)")
    link.start()
    if learnt == "after an update":
        link.call("disable_subscription")
        link.target.run("UPDATE inflow.subscription_config SET provider_identity = NULL")
        link.call("enable_subscription")
        link.wait()
    other.run(f"SELECT pg_create_logical_replication_slot('{other.name}', 'pgoutput')")
    link.call("alter_subscription", connection=other.conninfo, slot_name=other.name)
    link.until("error_message ~ 'another provider'")
    for function in ("refresh_subscription", "verify", "wait_until_current", "sync_sequences"):
        with fails("55000", "another provider"):
            link.call(function)

    link.call("alter_subscription", connection=link.source.conninfo, slot_name=link.name)
    link.source.run("INSERT INTO t VALUES (1)")
    link.assert_same("t")

    link.call("alter_subscription", connection=other.conninfo, slot_name=other.name)
    link.call("restart_subscription")
    Link(other, link.target).assert_same("t")
    assert len(slots(other)) == 2 and other.name in slots(other)


def back_up(server):
    """Returns what restores the server's files, and leaves it stopped."""
    server.stop()
    backup = server.home / "backup"
    subprocess.run(["cp", "-a", server.data, backup], check=True)
    server.start()

    def restore():
        server.stop()
        shutil.rmtree(server.data)
        backup.rename(server.data)

    return restore


@pytest.mark.parametrize("story", ["seen while short", "seen only later", "on a new timeline"])
def test_a_restored_provider_stays_an_error_when_its_wal_has_grown(link, new_server, story):
    server = new_server()
    link = Link(server.new_database(), link.target)
    link.both(TABLE)
    link.start()
    restore = back_up(server)
    link.source.run("INSERT INTO t VALUES (1)", "SELECT pg_switch_wal()", "INSERT INTO t VALUES (2)")
    link.wait()
    pause(link)
    position = link.status("applied_lsn")
    restore()
    if story == "on a new timeline":
        (server.data / "standby.signal").touch()
    server.start()
    if story == "on a new timeline":
        link.source.run("SELECT pg_promote()")
    elif story == "seen while short":
        link.call("enable_subscription")
        link.until("error_message ~ 'WAL only up to'")
    link.source.run("INSERT INTO t VALUES (3)")
    outgrow(link.source, position)
    link.call("enable_subscription")
    message = "has left timeline 1" if story == "on a new timeline" else "WAL only up to"
    fails_again(link, message)
    link.source.run("CHECKPOINT")
    fails_again(link, message)
    link.call("restart_subscription")
    link.assert_same("t")
    assert slots(link.source) == [link.name]
    link.call("drop_subscription")


def test_a_provider_that_hides_its_checkpoints_may_restart(link, new_server):
    link = Link(new_server().new_database(), link.target)
    link.both(TABLE)
    role = new_role(link.source, "LOGIN REPLICATION IN ROLE pg_read_all_data")
    link.source.run("REVOKE EXECUTE ON FUNCTION pg_control_checkpoint FROM PUBLIC")
    link.start(connection=link.source.as_user(role).conninfo)
    link.source.server.restart()
    link.source.run("INSERT INTO t VALUES (1)")
    link.assert_same("t")
    link.call("drop_subscription")


@pytest.mark.parametrize("rename", ["there", "there, and streamed", "here"])
def test_a_restart_keeps_a_table_that_was_renamed_on_one_side(link, rename):
    link.both(TABLE)
    link.start(create_tables=rename == "here")
    theirs, ours = ("t", "u") if rename == "here" else ("u", "t")
    (link.target if rename == "here" else link.source).run("ALTER TABLE t RENAME TO u")
    if rename == "there, and streamed":
        link.source.run("INSERT INTO u VALUES (1)")
        link.wait()
    link.target.run(f"INSERT INTO {ours} VALUES (9)")
    link.call("restart_subscription")
    link.wait()
    link.source.run(f"INSERT INTO {theirs} VALUES (2)")
    link.wait()
    assert link.target.digest(ours) == link.source.digest(theirs)
    assert link.target.column("SELECT relation::text FROM inflow.tables") == [ours]


def test_a_restart_does_not_go_by_an_oid_that_a_restored_provider_gave_out_again(link, new_server):
    server = new_server()
    link = Link(server.new_database(), link.target)
    link.start()
    restore = back_up(server)
    link.both(TABLE)
    oid = link.source.value("SELECT 't'::regclass::oid")
    link.source.run("SELECT pg_switch_wal()", "INSERT INTO t VALUES (1)")
    link.call("refresh_subscription")
    link.wait()
    pause(link)
    restore()
    server.start()
    link.source.run("CREATE TABLE other (id int PRIMARY KEY, v text)")
    assert link.source.value("SELECT 'other'::regclass::oid") == oid
    with fails("42P01", "public.other. does not exist here"):
        link.call("restart_subscription")
    link.call("drop_subscription")


def test_a_provider_goes_on_to_a_timeline_that_has_all_we_have(own_link):
    link = own_link()
    server = link.source.server
    link.both(TABLE)
    link.start()
    pause(link)
    for number in (1, 2):
        server.stop()
        (server.data / "standby.signal").touch()
        server.start()
        link.source.run("SELECT pg_promote()", f"INSERT INTO t VALUES ({number})")
    link.call("enable_subscription")
    link.assert_same("t")
    assert link.target.value("SELECT provider_identity #> '{identity,timeline}' FROM inflow.subscription_config") == 3


@pytest.mark.parametrize("tables", ["kept", "swapped"])
def test_a_provider_that_was_upgraded_with_its_slot_resumes(db, new_server, tables):
    needs(18, db)
    found = subprocess.run([ROOT / "scripts/find-postgres", "17"], capture_output=True, text=True, check=False)
    if found.returncode:
        pytest.skip("needs PostgreSQL 17 too")
    with Server(found.stdout.strip()) as old:
        link = Link(old.new_database(), db)
        link.both(TABLE, "CREATE TABLE u (LIKE t INCLUDING ALL)")
        link.start()
        link.source.run("INSERT INTO t VALUES (1)")
        link.wait()
        new = new_server()
        for server in (old, new):
            server.stop()
        new.program("pg_upgrade", "-N", "-b", old.bin, "-d", old.data, "-D", new.data, "-U", "postgres", "-s", new.home)
    new.start()
    link = Link(new.database(link.source.name), db)
    link.source.run("INSERT INTO t VALUES (2)")
    if tables == "swapped":
        link.source.run(SWAP)
    link.call("alter_subscription", connection=link.source.conninfo)
    if tables == "swapped":
        link.until("error_message ~ 'another provider'")
        assert db.column("SELECT id FROM t UNION ALL SELECT id FROM u") == [1]
    else:
        link.assert_same("t", "u")
    link.call("drop_subscription")
    assert slots(link.source) == ([link.name] if tables == "swapped" else [])


@pytest.mark.parametrize("original", ["streaming", "disabled"])
def test_a_base_backup_leaves_the_originals_slot(new_server, provider, original):
    link = Link(provider.new_database(), new_server().new_database())
    link.both(TABLE)
    link.start()
    if original == "disabled":
        pause(link)
    clone = Link(link.source, promoted(new_server(primary=link.target.server)).database(link.name))
    with fails("42710", "already exists"):
        clone.call("restart_subscription", slot_name=link.name)
    clone.call("restart_subscription")
    link.call("alter_subscription", streaming=True, enabled=True)
    link.source.run("INSERT INTO t VALUES (1)")
    for each in (link, clone):
        each.assert_same("t")
    clone.call("drop_subscription")
    assert slots(link.source) == [link.name]
    link.call("drop_subscription")


def promoted(standby):
    standby.database("postgres").run("SELECT pg_promote()")
    return standby


def test_a_template_copy_that_was_enabled_leaves_the_originals_slot(link, subscriber):
    link.start()
    pause(link)
    clone = Link(link.source, subscriber.new_database(f"TEMPLATE {link.target.name}"), link.name)
    link.call("enable_subscription")
    link.wait()
    clone.call("enable_subscription")
    clone.call("drop_subscription")
    pause(link)
    assert slots(link.source) == [link.name]


def test_no_worker_runs_while_pg_upgrade_has_the_server(new_server, provider):
    link = Link(provider.new_database(), new_server().new_database())
    server = link.target.server
    link.both(TABLE)
    link.start()
    server.stop()
    link.source.run("INSERT INTO t VALUES (1)")
    offset = server.log.stat().st_size
    # At this level the postmaster logs each worker that a library registers, before it takes connections.
    server.program("pg_ctl", "-D", server.data, "-l", server.log, "-w", "-o", "-b -c log_min_messages=debug1", "start")
    assert link.target.value("SELECT count(*) FROM t") == 0
    server.stop()
    assert "pg_inflow launcher" not in server.log_text(offset)
    server.program("pg_ctl", "-D", server.data, "-l", server.log, "-w", "-o", "-c log_min_messages=debug1", "start")
    server.stop()
    assert "pg_inflow launcher" in server.log_text(offset)
    server.start()
    link.assert_same("t")
    link.call("drop_subscription")
