"""Random schemas and workloads, fed from one provider to us and to a built-in subscription."""

import random

import pytest

from support import through_index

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
        sql += f"CREATE INDEX ON {self.name} (c0{self.rng.choice(['', ' DESC, id'])});" * (self.columns["c0"] != "text")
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
            f"INSERT INTO {name} (id, {column}) SELECT i, {values[column]}::{self.columns[column]} FROM generate_series(100, 350) i"
            f" WHERE NOT EXISTS (SELECT FROM {name} WHERE id = i)": 1,
            f"UPDATE {name} SET {column} = {values[column]} WHERE id >= 100": 1,
            f"DELETE FROM {name} WHERE id >= 100 + {b}": 0.5,
            f"SAVEPOINT s; DELETE FROM {name}; ROLLBACK TO s": 1,
            f"TRUNCATE {name}": 0.4,
        }
        return rng.choices(list(weighted), list(weighted.values()))[0]


@pytest.mark.parametrize("seed", range(12))
def test_we_give_the_same_rows_and_trigger_firings_as_the_built_in(new_link, seed):
    rng = random.Random(seed)
    link, reference = new_link(), new_link().target
    tables = [Table(f"t{n}", rng) for n in range(50 if seed % 4 == 3 else 4)]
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
        if table.columns["c0"] != "text":
            assert through_index(link.target, table.name, "c0") == reference.digest(table.name)[0]
    assert link.target.rows("TABLE fired ORDER BY n") == reference.rows("TABLE fired ORDER BY n")
    assert link.status("ARRAY[errors, conflicts]") == [0, 0]
