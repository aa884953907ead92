"""What local sessions, and whoever decodes the subscriber, get from the apply worker."""

import pytest

from support import TABLE, needs

WAITS = "SELECT count(*) > 0 FROM pg_locks WHERE NOT granted"


def test_a_group_gives_way_before_it_makes_the_application_a_deadlocks_victim(link):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1), (2)")
    link.start()
    with link.target.connect() as session, session.transaction():
        session.execute("SELECT FROM t WHERE id = 2 FOR UPDATE")
        link.backlog("UPDATE t SET v = 'a' WHERE id = 1", "UPDATE t SET v = 'b' WHERE id = 2")
        # Once the worker's own check is past, the application's would be the one to find a deadlock.
        link.target.until(f"{WAITS} AND waitstart < now() - interval '1.2 s'")
        assert session.execute("SELECT v FROM t WHERE id = 1 FOR UPDATE").fetchone() == ("a",)
    link.assert_same("t")
    assert link.status("errors") == 0


def test_a_wait_for_our_own_prepared_transaction_becomes_an_error(link):
    needs(15, link.source)
    link.both(TABLE)
    link.target.run(f"CREATE UNIQUE INDEX ON t (v); ALTER DATABASE {link.target.name} SET deadlock_timeout = '20ms'")
    link.start(two_phase=True)
    link.source.run(
        "BEGIN; INSERT INTO t VALUES (1, 'a'); PREPARE TRANSACTION 'first'", "INSERT INTO t VALUES (2, 'a')"
    )
    try:
        assert "has prepared" in link.until("error_hint") and link.status("error_sqlstate") == "55P03"
    finally:
        link.source.run("ROLLBACK PREPARED 'first'")
    gid = link.target.value("SELECT gid FROM pg_prepared_xacts WHERE database = current_database()")
    link.target.run(f"ROLLBACK PREPARED '{gid}'")
    link.assert_same("t")


@pytest.mark.parametrize("partitioned", [False, True])
def test_a_decoder_gets_the_changes_in_the_providers_order(link, partitioned):
    link.both(TABLE, "CREATE TABLE u (id int PRIMARY KEY, v text)" + " PARTITION BY LIST (id)" * partitioned)
    if partitioned:
        link.both("CREATE TABLE u2 PARTITION OF u FOR VALUES IN (2, 5); CREATE TABLE u3 PARTITION OF u DEFAULT")
    link.start("FOR ALL TABLES WITH (publish_via_partition_root)")
    slot = f"{link.name}_onward"
    link.target.run(f"SELECT pg_create_logical_replication_slot('{slot}', 'test_decoding')")
    order = [("t", 1), ("u", 2), ("u", 3), ("t", 4), ("u", 5), ("u", 6), ("u", 7)]
    link.source.run("".join(f"INSERT INTO {table} VALUES ({id});" for table, id in order))
    link.wait()
    link.target.run("CHECKPOINT")
    decoded = (
        rf"SELECT substring(data FROM 'id\[integer\]:(\d)')::int FROM pg_logical_slot_get_changes('{slot}', NULL, NULL)"
    )
    assert [id for id in link.target.column(decoded) if id] == [id for _, id in order]


def test_a_function_that_misses_a_table_gets_a_hint_about_search_path(link):
    link.both(TABLE)
    link.target.run(
        "CREATE TABLE audit (id int)",
        "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO audit VALUES (1); RETURN NULL; END'",
        "CREATE TRIGGER note AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION note(); ALTER TABLE t ENABLE ALWAYS TRIGGER note",
    )
    link.start()
    link.source.run("INSERT INTO t VALUES (1)")
    assert "search_path" in link.until("error_hint")
    link.target.run("ALTER FUNCTION note SET search_path = public")
    link.assert_same("t")
