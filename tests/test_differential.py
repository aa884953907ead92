"""Random schemas and workloads, fed from one provider to us and to a built-in subscription. Also the edges of each
fast path: the change that must turn it off."""

import random

import pytest

from support import TABLE, one_by_one

TYPES = {
    "int": lambda rng: str(rng.randrange(-5, 50)),
    "numeric(6, 2)": lambda rng: f"{rng.random() * 100:.2f}",
    "text": lambda rng: rng.choice(
        [
            "''",
            "E'a\\tb'",
            f"'{rng.randrange(99)}'",
            "(SELECT string_agg(md5(i::text), '') FROM generate_series(1, 200) i)",
        ]
    ),
    "timestamptz": lambda rng: f"'2024-01-{rng.randrange(1, 28)}'",
    "int[]": lambda rng: f"'{{{rng.randrange(9)},NULL}}'",
}
SPY = """
    CREATE TABLE fired (n serial, what text);
    CREATE FUNCTION spy() RETURNS trigger LANGUAGE plpgsql AS $$ DECLARE seen text; BEGIN
        EXECUTE format('SELECT count(*) || '':'' || coalesce(sum(hashtext(t::text)), 0) FROM public.%I t', TG_ARGV[0]) INTO seen;
        INSERT INTO public.fired (what) VALUES (concat_ws(' ', TG_NAME, TG_TABLE_NAME, TG_OP, md5(OLD::text), md5(NEW::text), seen));
        RETURN coalesce(NEW, OLD); END $$"""


class Table:
    def __init__(self, name, rng):
        self.name, self.rng = name, rng
        self.columns = {f"c{n}": rng.choice(list(TYPES)) for n in range(rng.randrange(1, 4))}
        self.kind = rng.choice(["key", "key", "unique", "full", "keyless", "index"])

    def create(self, partitioned):
        columns = ["id int NOT NULL", "code int", *(f"{name} {type}" for name, type in self.columns.items())]
        self.rng.shuffle(columns)
        partitioned = partitioned and self.kind in ("key", "index")
        sql = f"CREATE TABLE {self.name} ({', '.join(columns)}) {'PARTITION BY RANGE (id)' * partitioned};"
        if partitioned:
            edge = self.rng.randrange(5, 25)
            sql += f"CREATE TABLE {self.name}_low PARTITION OF {self.name} FOR VALUES FROM (MINVALUE) TO ({edge});"
            sql += f"CREATE TABLE {self.name}_high PARTITION OF {self.name} DEFAULT;"
        key, full = f"ALTER TABLE {self.name} ADD PRIMARY KEY (id);", f"ALTER TABLE {self.name} REPLICA IDENTITY FULL;"
        index = f"CREATE UNIQUE INDEX {self.name}_i ON {self.name} (id); ALTER TABLE {self.name} REPLICA IDENTITY USING INDEX {self.name}_i;"
        unique = f"{key} CREATE UNIQUE INDEX ON {self.name} (code);"
        return (
            sql
            + {
                "key": key,
                "unique": unique,
                "full": key + full,
                "keyless": full,
                "index": key if partitioned else index,
            }[self.kind]
        )

    def change(self):
        rng, name = self.rng, self.name
        a, b = rng.randrange(4 if rng.random() < 0.5 else 30), rng.randrange(30)
        values = {column: rng.choice([TYPES[type](rng)] * 4 + ["NULL"]) for column, type in self.columns.items()}
        column = rng.choice(list(values))
        swap = f"UPDATE {name} SET code = NULL WHERE code = {a}; UPDATE {name} SET code = {a} WHERE id = {b}"
        weighted = {
            f"INSERT INTO {name} (id, {', '.join(values)}) VALUES ({a}, {', '.join(values.values())}) ON CONFLICT DO NOTHING": 30,
            f"UPDATE {name} SET {column} = {values[column]} WHERE id = {a}": 40,
            f"UPDATE {name} SET id = {b} WHERE id = {a} AND NOT EXISTS (SELECT FROM {name} WHERE id = {b})": 8,
            swap: 12,
            f"DELETE FROM {name} WHERE id = {a}": 8,
            f"SAVEPOINT s; DELETE FROM {name}; ROLLBACK TO s": 1,
            f"TRUNCATE {name}": 0.4,
        }
        return rng.choices(list(weighted), list(weighted.values()))[0]


@pytest.mark.parametrize("seed", range(12))
def test_we_give_the_same_rows_and_trigger_firings_as_the_built_in(new_link, seed):
    rng = random.Random(seed)
    link, reference = new_link(), new_link().target
    tables = [Table(f"t{n}", rng) for n in range(4)]
    link.source.run(*(table.create(rng.random() < 0.3) for table in tables))
    link.source.run("CREATE PUBLICATION pub FOR ALL TABLES WITH (publish_via_partition_root)")
    local = [SPY, *(table.create(rng.random() < 0.3) for table in tables)]
    for when in rng.sample(["BEFORE", "AFTER", "AFTER UPDATE OF c0"], seed % 3):
        table, other = rng.choice(tables), rng.choice(tables)
        events = when if "OF" in when else f"{when} INSERT OR UPDATE OR DELETE"
        trigger = when.replace(" ", "_")
        local.append(
            f"CREATE TRIGGER {trigger} {events} ON {table.name} FOR EACH ROW EXECUTE FUNCTION spy('{other.name}')"
        )
        local.append(f"ALTER TABLE {table.name} ENABLE ALWAYS TRIGGER {trigger}")
    for target in (link.target, reference):
        target.run(*local)
    link.create(format=rng.choice(["auto", "text"]), streaming=rng.random() < 0.5, copy_data=False)
    reference.run(
        f"CREATE SUBSCRIPTION {reference.name} CONNECTION '{link.source.conninfo}' PUBLICATION pub WITH (copy_data = false)"
    )
    link.wait()

    changes = [[rng.choice(tables).change() for _ in range(rng.choice([1, 1, 3, 20]))] for _ in range(250)]
    link.backlog(*(f"BEGIN; {'; '.join(transaction)}; COMMIT" for transaction in changes))
    position = link.source.value("SELECT pg_current_wal_lsn()")
    link.source.until(
        f"SELECT replay_lsn >= '{position}' FROM pg_stat_replication WHERE application_name = '{reference.name}'"
    )
    for table in tables:
        link.assert_same(table.name, columns=f"id, code, {', '.join(table.columns)}")
        assert link.target.digest(table.name) == reference.digest(table.name)
    assert link.target.rows("TABLE fired ORDER BY n") == reference.rows("TABLE fired ORDER BY n")
    assert link.status("ARRAY[errors, conflicts]") == [0, 0]


def local_transactions(link, count=200):
    link.backlog(one_by_one(count, "INSERT INTO t VALUES (i)"))
    link.assert_same("t")
    return link.target.value("SELECT count(DISTINCT xmin::text) FROM t")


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


def test_an_error_in_a_group_too_long_to_keep_is_still_blamed_rightly(link):
    link.both(TABLE)
    link.start()
    link.target.run("INSERT INTO t VALUES (2000)")
    link.backlog(
        "INSERT INTO t VALUES (0)", "INSERT INTO t SELECT i, repeat('x', 6000) FROM generate_series(1, 2000) i"
    )
    assert link.until("error_key") == {"id": 2000}
    assert link.target.column("SELECT id FROM t ORDER BY 1") == [0, 2000]
