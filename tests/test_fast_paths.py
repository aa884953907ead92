"""The edges of each fast path: the change that must turn it off."""

import pytest

from harness import on_loopback
from support import TABLE, one_by_one, through_index


def local_transactions(link, count=200):
    link.backlog(one_by_one(count, "INSERT INTO t VALUES (i)"))
    link.assert_same("t")
    commits = link.target.value("SELECT count(DISTINCT xmin::text) FROM t")
    # Before 15, the provider also sends transactions that are empty.
    assert link.status("groups") == commits or link.source.server.major < 15
    return commits


@pytest.fixture(autouse=True)
def no_hidden_retry(request):
    """A shortcut that fails is retried without it, which would give the right rows and pass for one that works."""
    links = [request.getfixturevalue("link")] if "link" in request.fixturenames else []
    yield
    for link in links:
        assert (link.status("group_retries") > 0) == ("retries" in request.fixturenames)


@pytest.fixture
def retries():
    """Says that the test makes a group fail."""


TRIGGER = """CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER late AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION nothing()"""


@pytest.mark.parametrize(
    "setup, options, grouped",
    [
        (TRIGGER, {}, True),
        (f"{TRIGGER}; ALTER TABLE t ENABLE REPLICA TRIGGER late", {}, False),
        ("SELECT", {"group_transactions": False}, False),
    ],
)
def test_transactions_are_grouped_only_where_nothing_could_tell(link, setup, options, grouped):
    link.both(TABLE)
    link.target.run(setup)
    link.start(**options)
    assert (local_transactions(link) < 200) == grouped


@pytest.mark.parametrize("setting", [{"inflow.fast_paths": "off"}, {"track_commit_timestamp": "on"}])
def test_a_setting_gives_each_transaction_its_own_commit(own_link, setting):
    link = own_link(subscriber=setting)
    link.both(TABLE)
    link.start()
    assert local_transactions(link) == 200


@pytest.mark.parametrize(
    "place",
    [
        "ALTER TABLE t ADD seen int DEFAULT public.count_others()",
        "CREATE DOMAIN checked AS int CHECK (public.count_others() = 3); ALTER TABLE t ADD seen checked DEFAULT 3",
        "ALTER TABLE t ADD seen int DEFAULT 3, ADD CHECK (public.count_others() = 3)",
    ],
)
def test_a_function_in_an_expression_sees_the_rows_queued_before_it(link, place):
    link.both(TABLE, "CREATE TABLE other (id int)")
    link.target.run(
        "CREATE FUNCTION count_others() RETURNS int LANGUAGE sql AS 'SELECT count(*) FROM public.other'", place
    )
    link.start()
    link.source.run("INSERT INTO other VALUES (1), (2), (3); INSERT INTO t VALUES (1); INSERT INTO other VALUES (4)")
    link.wait()
    assert link.target.column("SELECT seen FROM t") == [3] and link.status("errors") == 0


@pytest.mark.parametrize(
    "setup, folded",
    [
        ("SELECT", True),
        ("CREATE UNIQUE INDEX ON t (v)", False),
        ("ALTER TABLE t ADD CHECK (v <> '')", False),
        ("SELECT inflow.enable_inbox('t')", False),
        ("SELECT pg_create_logical_replication_slot(current_database() || '_onward', 'pgoutput')", False),
    ],
)
def test_updates_of_a_hot_row_are_folded_only_where_nothing_could_tell(link, setup, folded):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1)")
    link.target.run(setup)
    link.start()
    link.source.run("DO $$ BEGIN FOR i IN 1..50 LOOP UPDATE t SET v = i; END LOOP; END $$")
    link.assert_same("t")
    # Each version that was written took the next place on the table's one page.
    assert link.target.value("SELECT ctid FROM t") == ("(0,3)" if folded else "(0,51)")


def test_a_folded_update_keeps_the_large_value_of_an_earlier_one(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int, body text)")
    link.start()
    large = "(SELECT string_agg(md5(i::text), '') FROM generate_series(1, 500) i)"
    link.source.run(f"INSERT INTO t VALUES (1); UPDATE t SET n = 1; UPDATE t SET body = {large}; UPDATE t SET n = 2")
    link.assert_same("t")


def test_an_update_waits_for_a_local_writer_and_keeps_its_local_column(link):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1)")
    link.target.run("ALTER TABLE t ADD mine text")
    link.start()
    with link.target.connect() as session, session.transaction():
        session.execute("SELECT FROM t FOR UPDATE")
        link.source.run("UPDATE t SET v = 'remote'")
        link.target.until("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted")
        session.execute("UPDATE t SET mine = 'local'")
    link.wait()
    assert link.target.rows("TABLE t") == [(1, "remote", "local")] and link.status("errors") == 0


def test_an_error_in_a_group_too_long_to_keep_is_still_blamed_rightly(link, retries):
    link.both(TABLE)
    link.start()
    link.target.run("INSERT INTO t VALUES (2000)")
    link.backlog(
        "INSERT INTO t VALUES (0)", "INSERT INTO t SELECT i, repeat('x', 6000) FROM generate_series(1, 2000) i"
    )
    assert link.until("error_key") == {"id": 2000}
    assert link.target.column("SELECT id FROM t ORDER BY 1") == [0, 2000]


@pytest.mark.parametrize("order", ["n", "n DESC NULLS LAST, id", "word", "(n % 7)", "n) INCLUDE (word"])
def test_an_index_holds_every_row_whose_entries_were_batched(link, order):
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int, word text)")
    link.target.run(f"CREATE INDEX ON t ({order})")
    link.start()
    # More entries than one batch takes, and for words, more than it keeps in memory.
    link.source.run(
        """INSERT INTO t SELECT i, nullif(i * 7919 % 1000, 0), repeat(md5(i::text), 5) FROM generate_series(1, 34000) i;
           UPDATE t SET n = -n, word = upper(word) WHERE id <= 500; DELETE FROM t WHERE id BETWEEN 400 AND 599"""
    )
    link.assert_same("t")
    assert through_index(link.target, "t", order.split(") INCLUDE")[0]) == 33800 and link.status("errors") == 0


@pytest.mark.parametrize("streaming", [False, True])
def test_a_stream_over_tcp_arrives_whole_from_far_behind(own_link, streaming):
    link = own_link(on_loopback() | {"logical_decoding_work_mem": "64kB"})
    link.both(TABLE)
    link.start(streaming=streaming)
    link.call("disable_subscription")
    link.source.run(
        one_by_one(3000, "INSERT INTO t VALUES (i, 'small')"),
        "INSERT INTO t SELECT i, repeat('x', i % 3 * 40000) FROM generate_series(3001, 3300) i",
    )
    link.source.until(f"SELECT now() > '{link.source.value('SELECT now()')}'::timestamptz + '1 s'")
    link.call("enable_subscription")
    link.assert_same("t")
    assert link.status("ARRAY[errors, group_retries, inserts]") == [0, 0, 3300]


def test_every_partition_has_the_entries_that_were_batched(link):
    # More indexes than may wait at once, and more rows for one partition than its batch takes.
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int, word text) PARTITION BY RANGE (id)")
    link.both(*(f"CREATE TABLE t{n} PARTITION OF t FOR VALUES FROM ({n * 20}) TO ({n * 20 + 20})" for n in range(70)))
    link.both("CREATE TABLE rest PARTITION OF t DEFAULT")
    link.target.run("CREATE INDEX ON t (n)", "CREATE INDEX ON t (word)")
    link.start("FOR TABLE t WITH (publish_via_partition_root)")
    link.source.run(
        """INSERT INTO t SELECT i, i * 7919 % 1000, repeat(md5(i::text), 8) FROM generate_series(6000, 1, -1) i;
           UPDATE t SET n = -n WHERE id % 3 = 0; UPDATE t SET id = -id WHERE id % 7 = 0; DELETE FROM t WHERE id % 10 = 0"""
    )
    link.assert_same("t")
    assert [through_index(link.target, "t", order) for order in ("n", "word")] == [5400, 5400]
    assert link.status("errors") == 0


COUNT_THROUGH_INDEX = """
    CREATE TABLE seen (n int);
    CREATE FUNCTION count_rows() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$ BEGIN
        INSERT INTO public.seen SELECT count(*) FROM public.t WHERE v = 'new'; RETURN NULL; END $$"""


def counting_trigger(table, event="INSERT"):
    return f"""CREATE TRIGGER counts AFTER {event} ON {table} FOR EACH ROW EXECUTE FUNCTION count_rows();
        ALTER TABLE {table} ENABLE ALWAYS TRIGGER counts"""


@pytest.mark.parametrize("table, event", [("other", "INSERT"), ("t", "UPDATE")])
def test_a_trigger_finds_every_earlier_row_through_an_index(link, table, event):
    link.both(TABLE, "CREATE INDEX ON t (v)", "CREATE TABLE other (id int)")
    link.target.run(COUNT_THROUGH_INDEX, counting_trigger(table, event))
    link.start()
    link.source.run(
        "INSERT INTO t SELECT generate_series(1, 300); UPDATE t SET v = 'new'; INSERT INTO other VALUES (1)"
    )
    link.wait()
    assert link.target.value("SELECT max(n) FROM seen") == 300


def test_a_row_is_found_through_an_index_whose_entries_were_waiting(link):
    link.both("CREATE TABLE t (id int, v text); ALTER TABLE t REPLICA IDENTITY FULL; CREATE INDEX ON t (id)")
    link.start()
    link.source.run("INSERT INTO t SELECT generate_series(1, 500); DELETE FROM t WHERE id > 250")
    link.assert_same("t")
    assert link.status("ARRAY[errors, conflicts]") == [0, 0]


@pytest.mark.parametrize(
    "meddling, missing",
    [
        ("UPDATE t SET id = -5 WHERE id = 5", 1),
        ("DELETE FROM t WHERE id = 5", 1),
        ("UPDATE t SET id = id WHERE id = 5", 0),
    ],
)
def test_the_next_stored_row_is_taken_only_if_it_is_live_and_has_the_key(link, meddling, missing):
    link.both(TABLE)
    link.source.run("INSERT INTO t SELECT generate_series(1, 9)")
    link.start()
    with link.target.connect() as session, session.transaction():
        session.execute(meddling)
        link.source.run("UPDATE t SET v = 'new'")
        link.target.until("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted")
    link.wait()
    assert link.target.value("SELECT count(*) FROM t WHERE v = 'new' AND id > 0") == 9 - missing
    assert link.status("ARRAY[errors, conflicts]") == [0, missing]


@pytest.fixture
def crowded(link):
    """Returns a statement after which so many tables are open that the changes of `t` and `other` are postponed."""
    fillers = [f"filler{n}" for n in range(40)]
    link.both(TABLE, *(f"CREATE TABLE {name} (id int)" for name in [*fillers, "other"]))
    link.target.run(COUNT_THROUGH_INDEX)
    link.start()
    fill = "".join(f"INSERT INTO {name} VALUES (1);" for name in fillers)
    link.source.run(f"{fill} INSERT INTO t VALUES (0); INSERT INTO other VALUES (0)")
    link.wait()
    return fill


AROUND_OTHER = "INSERT INTO t VALUES (1, 'new'); INSERT INTO other VALUES (1); INSERT INTO t VALUES (2, 'new')"


def test_changes_of_many_tables_are_applied_table_by_table(link, crowded):
    link.source.run(crowded + AROUND_OTHER)
    link.assert_same("t", "other")
    # Each opening of a table starts a command.
    assert link.target.value("SELECT count(DISTINCT cmin::text) FROM t WHERE id > 0") == 1
    commands = [link.target.value(f"SELECT cmin::text::int FROM {name} WHERE id = 1") for name in ("t", "other")]
    assert commands[0] < commands[1]


def test_a_table_that_has_gained_a_trigger_sees_just_the_changes_before_its_own(link, crowded, retries):
    link.target.run(counting_trigger("other"))
    for _ in range(2):
        link.source.run("DELETE FROM t", crowded + AROUND_OTHER)
    link.assert_same("t", "other")
    assert link.target.column("TABLE seen") == [1, 1] and link.status("errors") == 0


def test_postponed_changes_keep_the_columns_that_they_were_sent_with(link, crowded):
    link.target.run("ALTER TABLE t ADD extra int")
    link.source.run(f"{crowded} INSERT INTO t VALUES (1); ALTER TABLE t ADD extra int; UPDATE t SET extra = id")
    link.assert_same("t")
    assert link.status("ARRAY[errors, conflicts]") == [0, 0]


def test_a_postponed_change_is_blamed_for_its_own_error(link, crowded, retries):
    link.target.run("INSERT INTO t VALUES (2)")
    link.source.run(crowded + "INSERT INTO t VALUES (1)", crowded + "INSERT INTO t VALUES (2)", crowded)
    assert link.until("error_key") == {"id": 2}
    assert link.target.column("SELECT id FROM t ORDER BY 1") == [0, 1, 2]


CACHING_FUNCTIONS = """
    CREATE TABLE calls (n serial);
    CREATE FUNCTION tick() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET work_mem = '1MB' AS $$ BEGIN
        INSERT INTO public.calls DEFAULT VALUES; RETURN coalesce(NEW, OLD); END $$;
    CREATE FUNCTION same(int) RETURNS int LANGUAGE sql IMMUTABLE SECURITY DEFINER AS 'SELECT $1';
    CREATE DOMAIN checked AS int CHECK (same(VALUE) = VALUE)"""


@pytest.mark.parametrize("partitioned", [False, True])
@pytest.mark.parametrize("when", ["BEFORE", "AFTER"])
def test_functions_keep_their_caches_from_one_change_to_the_next(link, when, partitioned):
    link.source.run("CREATE TABLE t (id int PRIMARY KEY, n int)")
    link.target.run(
        CACHING_FUNCTIONS,
        f"""CREATE TABLE t (
                id int PRIMARY KEY, n checked CHECK (same(n) = n), filled int DEFAULT same(1),
                made int GENERATED ALWAYS AS (same(id)) STORED
            ) {"PARTITION BY HASH (id); CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 1, REMAINDER 0)" * partitioned};
            CREATE INDEX ON t (same(n)) WHERE same(id) > 0;
            CREATE INDEX ON t USING gin ((ARRAY[id])); CREATE INDEX ON t USING brin (id);
            CREATE INDEX ON t USING gist (point(id, id));
            CREATE TRIGGER tick {when} INSERT OR UPDATE OR DELETE ON t FOR EACH ROW WHEN (same(1) = 1) EXECUTE FUNCTION tick();
            ALTER TABLE t ENABLE ALWAYS TRIGGER tick""",
    )
    link.start()
    link.source.run("INSERT INTO t SELECT generate_series(1, 30), 0; UPDATE t SET n = id; DELETE FROM t WHERE id > 10")
    link.assert_same("t", columns="id, n")
    assert link.target.value("SELECT count(*) FROM calls") == 80 and link.status("errors") == 0
