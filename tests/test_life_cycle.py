"""Creating, starting, stopping and dropping subscriptions, and each way of getting that wrong."""

import pytest

from harness import Link, eventually
from support import TABLE, fails, one_by_one, slots


def origins(link):
    return link.target.column("SELECT roname FROM pg_replication_origin")


def test_rows_are_copied_and_then_each_change_is_applied_and_counted(link):
    link.both(TABLE)
    link.source.run("INSERT INTO t SELECT i, E'a\\t\\\\' || i FROM generate_series(1, 100) i")
    link.start()
    link.source.run("INSERT INTO t VALUES (0)", "UPDATE t SET id = -id WHERE id > 98", "DELETE FROM t WHERE id < 4")
    link.assert_same("t")
    assert link.status("ARRAY[inserts, updates, deletes, errors, lag_bytes]") == [1, 2, 6, 0, 0]
    assert link.target.rows("SELECT state, rows_copied, percent_copied FROM inflow.tables") == [("ready", 100, 100)]
    kind = f"SELECT backend_type || ' ' || application_name FROM pg_stat_activity WHERE pid = {link.status('pid')}"
    assert link.target.value(kind) == f"pg_inflow worker {link.name}"


def test_all_problems_come_in_one_error_and_leave_nothing_behind(link):
    link.source.run(
        "CREATE TABLE absent (id int); CREATE TABLE narrow (id int, lacking int); CREATE TABLE seen (id int)",
        "CREATE TABLE fleeting (id int); CREATE PUBLICATION pub FOR ALL TABLES",
    )
    link.target.run(
        "CREATE TABLE narrow (id int); CREATE VIEW seen AS SELECT 1 id; CREATE UNLOGGED TABLE fleeting (id int)"
    )
    before = origins(link)
    with fails("55000", '5 problems.*"other".*absent.*fleeting.*unlogged.*lacking.*"seen".*a view.*HINT'):
        link.create(publications="{pub,other}")
    assert (link.status("name"), slots(link.source), origins(link)) == (None, [], before)


@pytest.mark.parametrize(
    "connection, sqlstate",
    [
        ("password=sesame open", "42601"),
        ("postgresql://u:sesame@[", "42601"),
        ("host=/nowhere password=sesame", "08006"),
    ],
)
def test_a_wrong_connection_string_shows_its_password_nowhere(link, connection, sqlstate):
    with fails(sqlstate, "HINT") as caught:
        link.create(connection)
    assert "sesame" not in str(caught.value) + link.target.server.log_text()


def test_a_wrong_option_names_the_choices(link):
    with fails("22023", "on_conflict.*'apply_remote'"):
        link.create(on_conflict="merge")


def test_servers_that_lack_something_say_which_setting(own_link, new_server):
    link = own_link(
        {"wal_level": "replica", "max_replication_slots": "0"},
        {"max_worker_processes": "2", "max_prepared_transactions": "0"},
    )
    link.source.run("CREATE PUBLICATION pub")
    with fails("55000", "max_prepared_transactions.*max_worker_processes.*wal_level.*max_replication_slots"):
        link.create(two_phase=True)
    with fails("55000", "shared_preload_libraries = 'pg_inflow'"):
        Link(link.source, new_server(shared_preload_libraries="").new_database()).create()


def test_the_number_of_subscriptions_is_limited(own_link):
    link = own_link(subscriber={"inflow.max_subscriptions": "1"})
    link.start()
    with fails("53400", "inflow.max_subscriptions"):
        Link(link.source, link.target, "second").create()


def test_a_rollback_undoes_a_create_and_a_drop(link):
    link.both(TABLE)
    link.source.run("CREATE PUBLICATION pub FOR ALL TABLES")
    create = link.statement("create_subscription", link.source.conninfo, "{pub}")
    with fails("25001", "Commit first"):
        link.target.run(f"{create}; {link.statement('wait_until_current')}")
    link.target.run(f"BEGIN; SAVEPOINT s; {create}; ROLLBACK TO s; {create}; COMMIT")
    link.wait()
    link.target.run(f"BEGIN; {link.statement('drop_subscription')}; ROLLBACK")
    link.source.run("INSERT INTO t VALUES (1)")
    link.assert_same("t")
    assert slots(link.source) == [link.name]


def test_a_disabled_subscription_gets_its_slot_and_misses_nothing(link):
    link.both(TABLE)
    link.source.run("CREATE PUBLICATION pub FOR ALL TABLES")
    link.create(enabled=False, copy_data=False)
    link.target.until("SELECT slot_state = 'ready' FROM inflow.subscription_config")
    link.source.run("INSERT INTO t VALUES (1)")
    with fails("55000", "disabled"):
        link.wait()
    link.call("alter_subscription", enabled=True)
    link.assert_same("t")


def test_an_error_blames_its_own_transaction_and_clears(link):
    link.both(TABLE)
    link.start()
    link.target.run("INSERT INTO t VALUES (50)")
    link.backlog(one_by_one(100, "INSERT INTO t VALUES (i)"))
    link.until("state = 'retrying' AND errors > 1")
    assert link.status("json_build_array(error_sqlstate, error_table, error_key)") == ["23505", "t", {"id": 50}]
    assert link.target.value("SELECT count(*) FROM t") == 50
    with fails("57014", "retrying: duplicate key"):
        link.wait(timeout="100 ms")
    link.target.run("DELETE FROM t WHERE id = 50")
    link.assert_same("t")
    assert link.status("ARRAY[state, error_message]") == ["streaming", None]


def test_on_error_disable_stops_and_skip_goes_on(link):
    link.both(TABLE)
    link.start(on_error="disable")
    link.target.run("INSERT INTO t VALUES (1, 'local')")
    link.source.run("INSERT INTO t VALUES (1), (2)", "INSERT INTO t VALUES (3)")
    link.until("state = 'disabled'")
    link.call("skip_transaction", link.status("error_lsn"))
    link.call("enable_subscription")
    link.wait()
    assert link.target.column("SELECT id FROM t ORDER BY 1") == [1, 3]
    with fails("22023", "past"):
        link.call("skip_transaction", "0/1")


def test_subscriptions_start_by_themselves_in_every_database(new_server):
    server = new_server()
    source = server.new_database()
    source.run(TABLE, "CREATE PUBLICATION pub FOR ALL TABLES")
    links = [Link(source, server.new_database()) for _ in range(3)]
    for link in links:
        link.create(create_tables=True)
        link.wait()
    server.restart()
    source.run("INSERT INTO t VALUES (1)")
    position = source.value("SELECT pg_current_wal_lsn()")
    for link in links:
        link.call("wait_for_lsn", position)
        assert link.target.column("SELECT id FROM t") == [1]
    with fails("22023", "this very database"):
        Link(source, source, "loop").create()


def test_with_the_provider_away_a_drop_names_the_way_out(own_link):
    link = own_link()
    link.start()
    link.source.server.stop()
    with fails("08006", "drop_slot => false"):
        link.call("drop_subscription")
    link.call("drop_subscription", drop_slot=False)
    link.call("drop_subscription", if_exists=True)
    assert (link.status("name"), origins(link)) == (None, [])


def test_an_idle_slot_advances(link):
    link.start("")
    link.source.run("CREATE TABLE other AS SELECT generate_series(1, 100000)")
    position = link.source.value("SELECT pg_current_wal_lsn()")
    link.source.until(
        f"SELECT confirmed_flush_lsn >= '{position}' FROM pg_replication_slots WHERE slot_name = '{link.name}'"
    )
    assert link.status("slot_retained_bytes") >= 0


@pytest.mark.parametrize("fate, message", [("dropped", "does not exist"), ("made again", "has moved on")])
def test_a_lost_slot_is_an_error_with_a_way_out(link, fate, message):
    link.both(TABLE)
    link.start()
    link.call("disable_subscription")
    link.source.until(f"SELECT NOT active FROM pg_replication_slots WHERE slot_name = '{link.name}'")
    link.source.run(f"SELECT pg_drop_replication_slot('{link.name}')", "INSERT INTO t VALUES (1)")
    if fate == "made again":
        link.source.run(f"SELECT pg_create_logical_replication_slot('{link.name}', 'pgoutput')")
    link.call("enable_subscription")
    link.until(f"error_message ~ '{message}' AND error_hint ~ 'restart_subscription'")
    link.call("restart_subscription")
    link.assert_same("t")


def test_an_invalidated_slot_is_an_error(own_link):
    link = own_link({"max_slot_wal_keep_size": "1MB"})
    link.start()
    link.call("disable_subscription")
    link.source.run(*["SELECT pg_logical_emit_message(true, 'x', 'x')", "SELECT pg_switch_wal()", "CHECKPOINT"] * 3)
    link.call("enable_subscription")
    assert eventually(lambda: link.status("error_message")).endswith("changes are lost")


def test_a_dropped_publication_is_an_error(link):
    link.start()
    link.backlog("DROP PUBLICATION pub")
    assert link.until("error_sqlstate") == "42704"


def test_a_database_or_the_extension_is_not_dropped_from_under_a_slot(link):
    link.start()
    with fails("55006", "drop_subscription"):
        link.target.drop()
    with fails("55006", "drop_subscription"):
        link.target.run("DROP EXTENSION pg_inflow")
    link.wait()
    link.call("drop_subscription")
    link.target.run("DROP EXTENSION pg_inflow", "CREATE EXTENSION pg_inflow")
    assert slots(link.source) == []
