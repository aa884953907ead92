"""Dumps, clones, standbys and upgrades: never two appliers on one slot, and never a silent gap."""

import os

import pytest

from harness import Link, eventually
from support import TABLE, fails, needs, one_by_one, repeatedly, slots

LOG = "CREATE TABLE log (n int)"


def test_a_restored_dump_keeps_its_subscription_disabled(link, subscriber):
    link.both(TABLE)
    link.start()
    restored, dump = subscriber.new_database(), subscriber.home / "restore.sql"
    subscriber.program("pg_dump", "-f", dump, link.target.conninfo)
    subscriber.program("psql", "-v", "ON_ERROR_STOP=1", "-f", dump, restored.conninfo)
    copy = Link(link.source, restored, link.name)
    assert copy.status("state") == "disabled"
    with fails("55000", "restart_subscription"):
        copy.call("enable_subscription")
    with fails("42710", "slot_name"):
        copy.call("restart_subscription")
    link.source.run("INSERT INTO t VALUES (1)")
    copy.call("restart_subscription", slot_name=restored.name)
    copy.assert_same("t")
    link.assert_same("t")
    copy.call("drop_subscription")


def test_a_clone_does_not_apply_and_cannot_drop_the_slot(link, subscriber):
    link.start()
    link.call("disable_subscription")
    clone = Link(link.source, subscriber.new_database(f"TEMPLATE {link.target.name}"), link.name)
    clone.target.run("UPDATE inflow.subscription_config SET enabled = true")
    assert clone.status("ARRAY[state, pid::text]") == ["disabled", None]
    clone.call("drop_subscription")
    assert slots(link.source) == [link.name]


def test_a_standby_of_the_subscriber_applies_once_it_is_promoted(own_link, new_server):
    link = own_link()
    link.both(LOG)
    link.start(synchronous_commit="on")
    standby = new_server(primary=link.target.server)
    link.target.server.reload(synchronous_standby_names="*")
    heir = standby.database(link.target.name)
    with repeatedly(lambda: link.source.run(one_by_one(10, "INSERT INTO log VALUES (i)"))):
        heir.until("SELECT count(*) > 500 FROM log")
        assert heir.value("SELECT count(*) FROM pg_stat_activity WHERE backend_type ~ 'pg_inflow'") == 0
        link.target.server.stop("immediate")
        heir.run("SELECT pg_promote()")
    Link(link.source, heir).assert_same("log")


def test_a_standby_that_lacks_confirmed_changes_refuses_to_go_on(own_link, new_server):
    link = own_link()
    link.both(LOG)
    link.start()
    standby = new_server(primary=link.target.server)
    standby.stop()
    link.source.run("INSERT INTO log VALUES (1)")
    link.source.until(
        f"SELECT confirmed_flush_lsn >= '{link.source.value('SELECT pg_current_wal_lsn()')}' FROM pg_replication_slots"
    )
    link.target.server.stop("immediate")
    standby.start()
    standby.database("postgres").run("SELECT pg_promote()")
    Link(link.source, standby.database(link.name)).until("error_message ~ 'has moved on'")


def test_the_slot_follows_the_provider_to_its_standby(own_link, new_server):
    link = own_link()
    needs(17, link.source)
    link.both(LOG)
    link.start(failover=True)
    link.source.run("SELECT pg_create_physical_replication_slot('heir')")
    standby = new_server(primary=link.source.server, hot_standby_feedback="on", primary_slot_name="heir")
    heir = standby.database(link.source.name)
    heir.run(f"ALTER SYSTEM SET primary_conninfo = '{link.source.conninfo}'", "SELECT pg_reload_conf()")
    link.source.server.reload(synchronized_standby_slots="heir")

    # The worker keeps its copy of the slot until ours has passed it. Calls by hand would start anew each time.
    standby.reload(sync_replication_slots="on")

    def synced():
        link.source.run("SELECT pg_log_standby_snapshot()", "INSERT INTO log VALUES (1)")
        link.wait()
        return heir.value("SELECT synced AND NOT temporary FROM pg_replication_slots")

    eventually(synced)
    link.source.server.stop("immediate")
    heir.run("SELECT pg_promote()", "INSERT INTO log VALUES (2)")
    link.call("alter_subscription", connection=heir.conninfo)
    Link(heir, link.target).assert_same("log")


@pytest.mark.parametrize("disabled_first", [True, False])
def test_after_pg_upgrade_it_resumes_or_says_why_not(own_link, new_server, disabled_first):
    """INFLOW_OLD_PG_CONFIG names an older server, with pg_inflow installed, to start from."""
    link = own_link(subscriber={"pg_config": os.environ.get("INFLOW_OLD_PG_CONFIG")})
    link.both(LOG)
    link.start()
    link.source.run("INSERT INTO log VALUES (1)")
    link.wait()
    if disabled_first:
        link.call("disable_subscription")
    old, new = link.target.server, new_server()
    for server in (old, new):
        server.stop()
    link.source.run("INSERT INTO log VALUES (2)")
    new.program(
        "pg_upgrade", "-b", old.bin, "-B", new.bin, "-d", old.data, "-D", new.data, "-U", "postgres", "-s", new.home
    )
    new.start()
    upgraded = Link(link.source, new.database(link.name))
    assert upgraded.status("state") == "disabled" and "pg_upgrade" in upgraded.status("error_message")
    if disabled_first:
        upgraded.call("enable_subscription")
    else:
        with fails("55000", "position is unknown"):
            upgraded.call("enable_subscription")
        link.source.run(f"SELECT pg_drop_replication_slot('{link.name}')")
        upgraded.call("restart_subscription")
    upgraded.assert_same("log")
