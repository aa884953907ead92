"""What the built-in subscriber does, and the things that it gets wrong."""

import pytest

from harness import Link, eventually
from support import TABLE, fails, needs, new_role, one_by_one, repeatedly


def test_columns_match_by_name_and_may_differ_in_type(link):
    link.source.run(
        "CREATE TYPE mood AS ENUM ('low'); CREATE TABLE t (id int PRIMARY KEY, m mood, n int, g int GENERATED ALWAYS AS (n * 2) STORED)"
    )
    link.target.run(
        "CREATE TABLE t (mine serial, g int GENERATED ALWAYS AS (n * 2) STORED, n numeric, m text, id int8 GENERATED ALWAYS AS IDENTITY PRIMARY KEY)"
    )
    link.source.run("INSERT INTO t VALUES (1, 'low', 1)")
    link.start()
    link.source.run("INSERT INTO t VALUES (2, 'low', 2)", "UPDATE t SET n = n + 1")
    link.assert_same("t", columns="id, m, n, g")
    assert link.target.column("SELECT mine FROM t ORDER BY id") == [1, 2] and link.status("errors") == 0


def test_published_and_virtual_generated_columns(link):
    needs(18, link.source)
    link.source.run(
        "CREATE TABLE t (id int PRIMARY KEY, s int GENERATED ALWAYS AS (id * 2) STORED, v int GENERATED ALWAYS AS (id * 3))"
    )
    link.target.run("CREATE TABLE t (id int PRIMARY KEY, s int, v int GENERATED ALWAYS AS (id * 3) NOT NULL)")
    link.source.run("INSERT INTO t VALUES (1)")
    link.start("FOR TABLE t WITH (publish_generated_columns = stored)")
    link.source.run("INSERT INTO t VALUES (2)", "UPDATE t SET id = id + 10")
    link.assert_same("t")


def test_inheritance_and_partitions_published_by_leaf(link):
    link.both(
        f"{TABLE}; CREATE TABLE child (more int, PRIMARY KEY (id)) INHERITS (t)",
        "CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); CREATE TABLE p2 PARTITION OF p DEFAULT",
    )
    link.source.run("INSERT INTO t VALUES (1); INSERT INTO child VALUES (1, 'c', 1); INSERT INTO p VALUES (1)")
    link.start("FOR TABLE t, p")
    link.source.run("UPDATE t SET v = 'x'; UPDATE p SET id = 2; TRUNCATE ONLY t")
    link.assert_same("t", "child", "p1", "p2")


def test_the_subscriber_may_partition_by_a_column_outside_the_key(link):
    link.source.run(TABLE)
    link.target.run(
        "CREATE TABLE t (id int, v text) PARTITION BY LIST (v); CREATE TABLE a PARTITION OF t FOR VALUES IN ('a'); CREATE TABLE b PARTITION OF t DEFAULT"
    )
    link.start("FOR TABLE t")
    link.source.run(
        "INSERT INTO t VALUES (1, 'a'), (2, 'a'), (3, 'b')",
        "UPDATE t SET v = 'b' WHERE id = 1",
        "DELETE FROM t WHERE id = 2",
    )
    link.assert_same("t")


@pytest.mark.parametrize("index", ["SELECT", "CREATE INDEX ON t (n)"])
def test_identity_full_finds_the_very_row(link, index):
    link.both("CREATE TABLE t (n numeric, j json, p point); ALTER TABLE t REPLICA IDENTITY FULL")
    link.target.run("ALTER TABLE t ADD arrived timestamptz DEFAULT clock_timestamp()", index)
    link.source.run("INSERT INTO t SELECT n, '{}', '(1,2)' FROM unnest('{1.0,1.00,1.00,1.000,NULL}'::numeric[]) n")
    link.start()
    link.source.run("UPDATE t SET j = '[]' WHERE n::text = '1.000' OR n IS NULL", "DELETE FROM t WHERE ctid = '(0,2)'")
    link.assert_same("t", columns="n, j, p")


@pytest.mark.parametrize("theirs, ours", [("LATIN1", "UTF8"), ("UTF8", "LATIN1"), ("SQL_ASCII", "UTF8")])
def test_any_pair_of_encodings_and_any_names(new_link, theirs, ours):
    link = new_link(f"TEMPLATE template0 ENCODING {theirs}", f"TEMPLATE template0 ENCODING {ours}")
    table, link.name = '"é; ""s"."it\'s \\ ü"', "Größe '" + link.name
    link.source.run(f'CREATE SCHEMA "é; ""s"; CREATE TABLE {table} ("größe" text PRIMARY KEY, tags text[])')
    link.source.run(f"INSERT INTO {table} VALUES ('señor', '{{é}}')", 'CREATE PUBLICATION "it\'s, ""é" FOR ALL TABLES')
    link.create(publications='{"it\'s, \\"é"}', create_tables=True)
    link.wait()
    link.target.run(f"INSERT INTO {table} VALUES ('Å')")
    link.source.run(f"INSERT INTO {table} VALUES ('Å', '{{ß}}')")
    assert link.until("error_key") == {"größe": "Å"} and "Å" in link.status("error_detail")
    link.target.run(f"DELETE FROM {table} WHERE tags IS NULL")
    link.wait()
    assert link.target.rows(f"TABLE {table} ORDER BY 1") == [("señor", ["é"]), ("Å", ["ß"])]


def test_publications_add_up_with_their_filters_and_operations(link):
    needs(15, link.source)
    link.both("CREATE SCHEMA s; CREATE TABLE s.log (id int PRIMARY KEY)")
    link.source.run("CREATE TABLE t (id int PRIMARY KEY, secret text); INSERT INTO t SELECT generate_series(1, 9)")
    link.source.run(
        "CREATE PUBLICATION low FOR TABLE t (id) WHERE (id < 3); CREATE PUBLICATION high FOR TABLE t (id) WHERE (id > 8)"
    )
    link.source.run(
        "CREATE PUBLICATION whole FOR TABLE t; CREATE PUBLICATION logs FOR TABLES IN SCHEMA s WITH (publish = 'insert')"
    )
    link.target.run("CREATE TABLE t (id int PRIMARY KEY)")
    with fails("0A000", "different columns"):
        link.create(publications="{low,whole}")
    link.create(publications="{low,high,logs}")
    link.wait()
    link.source.run(
        "UPDATE t SET id = id * 10 WHERE id IN (5, 1); DELETE FROM t WHERE id = 2",
        "INSERT INTO s.log VALUES (1); DELETE FROM s.log",
    )
    link.wait()
    assert link.target.column("SELECT id FROM t UNION ALL TABLE s.log ORDER BY 1") == [1, 9, 10, 50]


def test_a_large_value_that_a_row_filter_withholds_is_not_lost_silently(link):
    needs(15, link.source)
    link.both(TABLE)
    link.source.run("INSERT INTO t SELECT 1, string_agg(md5(i::text), '') FROM generate_series(1, 500) i")
    link.start("FOR TABLE t WHERE (id > 5)")
    link.source.run("UPDATE t SET id = 9")
    link.until("error_hint ~ 'resync_table'")
    link.call("resync_table", "t")
    link.assert_same("t")


def test_the_providers_settings_neither_end_nor_thin_a_copy(link):
    reader = new_role(link.source, "LOGIN REPLICATION")
    link.both("CREATE TABLE t (id int, d date, f float8)")
    link.source.run(
        "INSERT INTO t SELECT i, '2024-03-04', 1 / 3::float8 FROM generate_series(1, 200000) i",
        f"GRANT SELECT ON t TO {reader}",
    )
    link.source.run(
        *(
            f"ALTER ROLE {reader} SET {s}"
            for s in ("statement_timeout = 30", "datestyle = 'SQL, DMY'", "extra_float_digits = -5")
        )
    )
    link.source.run(
        "ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (id < 5); CREATE PUBLICATION pub FOR TABLE t"
    )
    link.create(link.source.as_user(reader).conninfo, format="text")
    link.until("error_message ~ 'row-level security'")
    link.source.run(f"ALTER ROLE {reader} BYPASSRLS")
    link.assert_same("t")


def test_a_copy_fires_statement_triggers_as_the_built_in_does(link):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1, E'a\\n'), (2, NULL)")
    link.target.run(
        "CREATE TABLE fired (n int); CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.fired SELECT count(*) FROM added; RETURN NULL; END'",
        "CREATE TRIGGER s AFTER INSERT ON t REFERENCING NEW TABLE AS added EXECUTE FUNCTION note(); ALTER TABLE t ENABLE ALWAYS TRIGGER s",
    )
    link.start("FOR TABLE t")
    link.source.run("INSERT INTO t VALUES (3)")
    link.assert_same("t")
    assert link.target.column("TABLE fired") == [2]


def test_tables_are_copied_at_once_with_their_indexes(own_link):
    link = own_link(subscriber={"inflow.max_copy_workers": "3"})
    link.both(*(f"CREATE TABLE {name} (id int PRIMARY KEY, v text)" for name in "abc"))
    link.source.run(*(f"INSERT INTO {name} SELECT i, md5(i::text) FROM generate_series(1, 20000) i" for name in "abc"))
    link.source.run("CREATE PUBLICATION pub FOR ALL TABLES")
    link.create(enabled=False)
    with link.target.connect() as session, session.transaction():
        session.execute("LOCK a, b, c")
        link.call("enable_subscription")
        link.target.until("SELECT count(*) = 3 FROM pg_locks WHERE NOT granted")
    link.assert_same("a", "b", "c")
    assert link.target.column("SELECT count(*) FROM a JOIN b USING (id) WHERE id = 19999") == [1]


def test_others_stream_while_a_table_is_copied_again_and_readers_see_its_old_rows(link):
    link.both(TABLE, "CREATE TABLE child (id int REFERENCES t); CREATE TABLE log (n int)")
    link.source.run("INSERT INTO t VALUES (1, 'right'); INSERT INTO child VALUES (1)")
    link.start()
    link.target.run("UPDATE t SET v = 'wrong'")
    with link.target.connect() as session, session.transaction():
        session.execute("SELECT FROM t FOR UPDATE")
        link.target.run(f"DO $$ BEGIN PERFORM inflow.resync_table('{link.name}', 't'); END $$")
        link.target.until("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted")
        link.source.run(
            "INSERT INTO t VALUES (2)", "TRUNCATE t, child", "INSERT INTO t VALUES (3); INSERT INTO log VALUES (1)"
        )
        link.target.until("SELECT count(*) = 1 FROM log")
        link.target.run("SELECT pg_terminate_backend(pid) FROM inflow.subscriptions")
        assert link.target.column("SELECT v FROM t") == ["wrong"]
    link.assert_same("t", "child", "log")


def test_tables_come_and_go_under_load(link):
    link.both("CREATE TABLE a (n int); CREATE TABLE b (n int); CREATE TABLE c (n int)")
    link.start("FOR TABLE a, c")
    with repeatedly(lambda: link.source.run(one_by_one(20, "INSERT INTO a VALUES (i); INSERT INTO b VALUES (i)"))):
        link.source.run("ALTER PUBLICATION pub SET TABLE a, b")
        link.call("refresh_subscription")
        for table in "abab":
            link.wait()
            link.call("resync_table", table)
    link.assert_same("a", "b")
    assert link.target.column("SELECT relation::text FROM inflow.tables ORDER BY 1") == ["a", "b"]


def test_a_streamed_transaction_drops_its_aborted_subtransactions(link):
    link.both(TABLE)
    link.start(streaming=True)
    rows = "INSERT INTO t SELECT i, md5(i::text) FROM generate_series({}, {} + 5000) i"
    with link.source.connect() as large, large.transaction():
        large.execute(rows.format(1, 1) + "; SAVEPOINT s; DELETE FROM t; SAVEPOINT u; " + rows.format(9000, 9000))
        link.source.run("INSERT INTO t VALUES (0)")
        link.assert_same("t")
        large.execute("ROLLBACK TO s; UPDATE t SET v = 'kept' WHERE id % 3 = 1")
    link.assert_same("t")
    link.source.until(f"SELECT stream_txns > 0 FROM pg_stat_replication_slots WHERE slot_name = '{link.name}'")


def test_a_streamed_transaction_names_its_types_and_its_origin(link):
    link.both("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (id int PRIMARY KEY, m mood)")
    link.start(streaming=True)
    link.source.run(
        f"SELECT pg_replication_origin_create('{link.name}'), pg_replication_origin_session_setup('{link.name}')",
        "INSERT INTO t SELECT i, 'ok' FROM generate_series(1, 5000) i",
    )
    link.assert_same("t")
    link.source.until(f"SELECT stream_txns > 0 FROM pg_stat_replication_slots WHERE slot_name = '{link.name}'")


def test_prepared_transactions_are_prepared_here_or_wait_for_a_copy(link):
    needs(15, link.source)
    link.both(TABLE)
    link.start(two_phase=True)
    prepared = "SELECT count(*) FROM pg_prepared_xacts WHERE database = current_database()"
    link.source.run(*(f"BEGIN; INSERT INTO t VALUES ({id}); PREPARE TRANSACTION 'p{id}'" for id in (1, 2)))
    link.wait()
    assert link.target.value(prepared) == 2
    link.call("resync_table", "t")
    link.source.run(*(f"BEGIN; INSERT INTO t VALUES ({id}); PREPARE TRANSACTION 'p{id}'" for id in (3, 4)))
    link.target.until("SELECT count(*) = 2 FROM inflow.held_transaction")
    link.source.run("COMMIT PREPARED 'p1'", "ROLLBACK PREPARED 'p2'", "COMMIT PREPARED 'p3'", "ROLLBACK PREPARED 'p4'")
    link.assert_same("t")
    assert (link.target.value(prepared), link.target.value("SELECT count(*) FROM inflow.held_transaction")) == (0, 0)


@pytest.mark.parametrize(
    "option, least", [({"two_phase": True}, 15), ({"origin": "none"}, 16), ({"failover": True}, 17)]
)
def test_an_option_works_or_says_that_the_provider_is_too_old(link, option, least):
    if link.source.server.major < least:
        with fails("0A000", f"needs PostgreSQL {least}"):
            link.start(**option)
    else:
        link.start(**option)
        assert link.status("state") == "streaming"


def test_we_can_be_a_synchronous_standby(own_link):
    link = own_link()
    link.both(TABLE)
    link.source.run("CREATE TABLE unpublished (n int)")
    link.source.server.reload(synchronous_standby_names=link.name, synchronous_commit="local")
    link.start("FOR TABLE t")
    for id in range(10):
        link.source.run(
            "SET synchronous_commit = remote_apply",
            f"INSERT INTO t VALUES ({id})",
            "INSERT INTO unpublished VALUES (1)",
        )
        assert link.target.value("SELECT max(id) FROM t") == id


def test_a_subscriber_can_publish_onward(link, subscriber):
    link.both(TABLE)
    link.start()
    onward = Link(link.target, subscriber.new_database())
    onward.start(create_tables=True)
    link.source.run(one_by_one(20, "INSERT INTO t VALUES (i); UPDATE t SET v = i"))
    link.wait()
    onward.assert_same("t")
    assert onward.target.column("SELECT relation::text FROM inflow.tables") == ["t"]
    onward.call("drop_subscription")


def test_a_subscription_is_adopted_and_released_under_load(link):
    link.both("CREATE TABLE log (n int)")
    link.source.run("CREATE PUBLICATION pub FOR ALL TABLES")
    link.target.run(
        f"CREATE SUBSCRIPTION {link.name} CONNECTION '{link.source.conninfo}' PUBLICATION pub WITH (streaming = on)"
    )
    link.target.until("SELECT srsubstate = 'r' FROM pg_subscription_rel")

    def flows():
        link.target.until(f"SELECT count(*) > {link.source.value('SELECT count(*) FROM log')} FROM log")

    with repeatedly(lambda: link.source.run(one_by_one(20, "INSERT INTO log VALUES (i)"), "SELECT pg_sleep(0.01)")):
        for function in ("adopt_subscription", "release_subscription", "adopt_subscription"):
            link.target.run(f"BEGIN; {link.statement(function)}; ROLLBACK")
            flows()
            link.call(function)
            flows()
    link.assert_same("log")
    assert link.status("streaming") and link.target.value("SELECT rows_copied FROM inflow.tables") == 0


def test_one_provider_is_split_over_subscribers_by_row_filters(link, subscriber):
    needs(15, link.source)
    link.source.run(TABLE, "INSERT INTO t SELECT generate_series(1, 10)")
    shards = [link, Link(link.source, subscriber.new_database())]
    for n, shard in enumerate(shards):
        link.source.run(f"CREATE PUBLICATION shard_{n} FOR TABLE t WHERE (id % 2 = {n})")
        shard.create(publications=f"{{shard_{n}}}", create_tables=True)
        shard.wait()
    link.source.run("UPDATE t SET id = id + 11")
    for n, shard in enumerate(shards):
        shard.wait()
        eventually(
            lambda shard=shard, n=n: shard.target.column("SELECT id FROM t ORDER BY 1") == list(range(12 + n, 22, 2))
        )
    shards[1].call("drop_subscription")


def test_a_trigger_may_catch_errors_in_a_copy_and_the_copy_may_be_stopped(link):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1), (2)", "CREATE PUBLICATION pub FOR ALL TABLES")
    link.target.run(
        """CREATE TABLE once (n int UNIQUE); CREATE FUNCTION try() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
           BEGIN INSERT INTO public.once VALUES (1); EXCEPTION WHEN unique_violation THEN PERFORM pg_advisory_xact_lock(1); END;
           RETURN NEW; END $$""",
        "CREATE TRIGGER try BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION try(); ALTER TABLE t ENABLE ALWAYS TRIGGER try",
    )
    with link.target.connect() as session:
        session.execute("SELECT pg_advisory_lock(1)")
        link.create()
        link.target.until("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted")
        link.call("disable_subscription")
    link.call("enable_subscription")
    link.assert_same("t")
