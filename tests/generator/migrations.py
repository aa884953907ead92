"""The migrations that an application may run, each written for the provider's catalog as it is at that moment.

Every table has `id`, `part` and `v`, which keep their names so that writers and consumers need not follow the others.
A migration that the provider refuses is simply not made.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass

from .lab import Session
from .world import Skip

CHECK = "CONSTRAINT polite CHECK (v <> 'rude')"
COLUMNS = f"id int NOT NULL, part int NOT NULL, v text, a int, b varchar(12), m mood, h home, {CHECK}"
TYPES = ["int", "bigint", "numeric(9, 3)", "numeric(7, 1)", "real", "float8", "text", "varchar(20)", "char(14)", "mood"]
# Few names, so that they are used again.
NAMES = ["a", "b", "c", "d", "Odd name"]
LABELS = ["low", "high", "it's", "calm", "wild"]
PARTS = range(6)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def bare(table: str) -> str:
    return table.rpartition(".")[2]


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def definition(name: str, partitioned: bool) -> str:
    if not partitioned:
        return f"CREATE TABLE {name} ({COLUMNS}, PRIMARY KEY (id))"
    return f"""CREATE TABLE {name} ({COLUMNS}, PRIMARY KEY (id, part)) PARTITION BY LIST (part);
        CREATE TABLE {name}_0 PARTITION OF {name} FOR VALUES IN (0, 1);
        CREATE TABLE {name}_rest PARTITION OF {name} DEFAULT"""


@dataclass
class Catalog:
    """Picks things from the provider's catalog. A pick from nothing raises `Skip`."""

    session: Session
    rng: random.Random
    unused_name: Callable[[str], str]

    def pick(self, query: str, *parameters: object) -> str:
        if not (found := sorted(self.session.column(query, parameters or None))):
            raise Skip
        return str(self.rng.choice(found))

    def table(self, kinds: str = "rp") -> str:
        query = "SELECT oid::regclass::text FROM pg_class WHERE oid >= 16384 AND NOT relispartition AND strpos(%s, relkind::text) > 0"
        return self.pick(query, kinds)

    def partition(self, table: str) -> str:
        return self.pick("SELECT inhrelid::regclass::text FROM pg_inherits WHERE inhparent = %s::regclass", table)

    def columns(self, table: str) -> list[tuple[str, str]]:
        """The names and types of those that migrations play with."""
        query = """SELECT quote_ident(attname), format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = %s::regclass
            AND attnum > 0 AND NOT attisdropped AND attname NOT IN ('id', 'part', 'v') ORDER BY attnum"""
        return [(name, data_type) for name, data_type in self.session.rows(query, [table])]

    def column(self, table: str) -> str:
        if not (columns := self.columns(table)):
            raise Skip
        return self.rng.choice(columns)[0]

    def label(self) -> str:
        return literal(self.pick("SELECT enumlabel FROM pg_enum WHERE enumtypid = 'mood'::regtype"))

    def value(self, data_type: str) -> str:
        """An expression over `id`."""
        number = f"(id + {self.rng.randrange(1000)})"
        if data_type.startswith("mood"):
            labels = f"enum_range(NULL::{data_type})"
            return f"({labels})[1 + {number} % cardinality({labels})]"
        if data_type == "home":
            fields = f"json_build_object('f0', {number}, 'f1', id, 'f2', id, 'f3', id)"
            return f"json_populate_record(NULL::home, {fields})"
        return f"({number} * 1.125)::numeric(9, 3)::{data_type}"

    def key(self, table: str) -> str:
        return self.pick(
            "SELECT quote_ident(conname) FROM pg_constraint WHERE conrelid = %s::regclass AND contype = 'p'", table
        )

    def publishing(self, table: str) -> list[str]:
        lists_tables = not self.session.value("SELECT puballtables FROM pg_publication")
        return [f"ALTER PUBLICATION pub ADD TABLE {table}"] * lists_tables

    def rows(self, table: str, part: str = "id % 6") -> str:
        columns = [("id", "id"), ("part", part), ("v", "'v' || id")]
        columns += [(name, self.value(data_type)) for name, data_type in self.columns(table)]
        names, values = (", ".join(side) for side in zip(*columns, strict=True))
        return f"({names}) SELECT {values} FROM (SELECT nextval('ids') AS id FROM generate_series(1, 6)) AS new"


Migration = Callable[[Catalog], list[str]]
MIGRATIONS: dict[str, Migration] = {}


def migration(function: Migration) -> Migration:
    MIGRATIONS[function.__name__] = function
    return function


@migration
def add_column(at: Catalog) -> list[str]:
    default = at.rng.choice(["", "DEFAULT 7", "NOT NULL DEFAULT 8", "DEFAULT random() * 100", "DEFAULT nextval('ids')"])
    return [f"ALTER TABLE {at.table()} ADD {quoted(at.rng.choice(NAMES))} {at.rng.choice(TYPES)} {default}"]


@migration
def drop_column(at: Catalog) -> list[str]:
    return [f"ALTER TABLE {(table := at.table())} DROP {at.column(table)}"]


@migration
def rename_column(at: Catalog) -> list[str]:
    return [f"ALTER TABLE {(table := at.table())} RENAME {at.column(table)} TO {quoted(at.rng.choice(NAMES))}"]


@migration
def trade_column_names(at: Catalog) -> list[str]:
    table = at.table()
    one, other = at.column(table), at.column(table)
    return [f"ALTER TABLE {table} RENAME {a} TO {b}" for a, b in [(one, "x"), (other, one), ("x", other)]]


@migration
def retype(at: Catalog) -> list[str]:
    table, data_type = at.table(), at.rng.choice(TYPES)
    using = at.rng.choice(["", f"USING {at.value(data_type)}"])
    column = at.column(table)
    return [f"ALTER TABLE {table} ALTER {column} DROP DEFAULT, ALTER {column} TYPE {data_type} {using}"]


@migration
def rewrite_values(at: Catalog) -> list[str]:
    change = at.rng.choice(["v TYPE text USING v || '!'", "id TYPE bigint", "id TYPE bigint USING -id"])
    return [f"ALTER TABLE {at.table()} ALTER {change}"]


@migration
def change_not_null(at: Catalog) -> list[str]:
    table = at.table()
    column = at.column(table)
    loosen = [
        f"ALTER TABLE {table} ALTER {column} DROP NOT NULL",
        f"UPDATE {table} SET {column} = NULL WHERE id % 3 = 0",
    ]
    return at.rng.choice([loosen, [f"ALTER TABLE {table} ALTER {column} SET NOT NULL"]])


@migration
def change_enum(at: Catalog) -> list[str]:
    new, one, other = literal(at.rng.choice(LABELS)), at.label(), at.label()
    trade = [f"RENAME VALUE {a} TO {b}" for a, b in [(one, "'x'"), (other, one), ("'x'", other)]]
    changes = at.rng.choice([[f"ADD VALUE {new} BEFORE {one}"], [f"RENAME VALUE {one} TO {new}"], trade])
    return [f"ALTER TYPE mood {change}" for change in changes]


@migration
def replace_enum(at: Catalog) -> list[str]:
    labels = ", ".join(map(literal, at.rng.sample(LABELS, 3)))
    return [f"ALTER TYPE mood RENAME TO {at.unused_name('mood')}", f"CREATE TYPE mood AS ENUM ({labels})"]


@migration
def change_composite(at: Catalog) -> list[str]:
    one, other = (f"f{at.rng.randrange(4)}" for _ in range(2))
    change = at.rng.choice([f"ADD ATTRIBUTE {one} int", f"DROP ATTRIBUTE {one}", f"RENAME ATTRIBUTE {one} TO {other}"])
    return [f"ALTER TYPE home {change}"]


@migration
def change_key(at: Catalog) -> list[str]:
    table, key = at.table(), at.rng.choice(["id", "id, part", "part, id"])
    twins = (
        f"INSERT INTO {table} (id, part) SELECT id, (part + 1) % 6 FROM {table} WHERE id % 5 = 0 ON CONFLICT DO NOTHING"
    )
    alone = f"DELETE FROM {table} AS t WHERE EXISTS (SELECT FROM {table} WHERE id = t.id AND part < t.part)"
    return [alone, f"ALTER TABLE {table} DROP CONSTRAINT {at.key(table)}, ADD PRIMARY KEY ({key})", twins]


@migration
def swap_key(at: Catalog) -> list[str]:
    table, column = at.table(), quoted(at.rng.choice(NAMES[2:]))
    return [
        f"ALTER TABLE {table} ADD {column} bigint NOT NULL DEFAULT nextval('ids')",
        f"ALTER TABLE {table} DROP CONSTRAINT {at.key(table)}, ADD PRIMARY KEY ({column}, part)",
    ]


@migration
def drop_check(at: Catalog) -> list[str]:
    table = at.table()
    rude = f"UPDATE {table} SET v = 'rude' WHERE id = (SELECT max(id) FROM {table})"
    return [f"ALTER TABLE {table} DROP CONSTRAINT polite", rude]


@migration
def change_identity(at: Catalog) -> list[str]:
    table, index = at.table("r"), at.unused_name("identity")
    by_index = [
        f"CREATE UNIQUE INDEX {index} ON {table} (id, part)",
        f"ALTER TABLE {table} REPLICA IDENTITY USING INDEX {index}",
    ]
    return at.rng.choice(
        [by_index, *([f"ALTER TABLE {table} REPLICA IDENTITY {word}"] for word in ("FULL", "DEFAULT"))]
    )


@migration
def add_index(at: Catalog) -> list[str]:
    table, name = at.table(), at.unused_name("index")
    unique = [f"UPDATE {table} SET v = 'u' || id", f"CREATE UNIQUE INDEX {name} ON {table} (v, part)"]
    return at.rng.choice([unique, [f"CREATE INDEX {name} ON {table} ({at.column(table)} DESC)"]])


@migration
def drop_index(at: Catalog) -> list[str]:
    index = at.pick("SELECT oid::regclass::text FROM pg_class WHERE relname ~ '^index_' AND NOT relispartition")
    table = at.pick("SELECT indrelid::regclass::text FROM pg_index WHERE indexrelid = %s::regclass", index)
    return [f"DROP INDEX {index}", f"UPDATE {table} SET v = 'same'"]


def creation(at: Catalog, name: str, partitioned: bool = False) -> list[str]:
    rows = f"INSERT INTO {name} (id, part) SELECT nextval('ids'), generate_series(0, 5)"
    return [definition(name, partitioned or name == "two"), rows, *at.publishing(name)]


@migration
def create_table(at: Catalog) -> list[str]:
    return creation(at, at.rng.choice(["one", "two", "three", "four"]))


@migration
def make_table_again(at: Catalog) -> list[str]:
    name = at.rng.choice(["one", "two"])
    return [f"DROP TABLE {name}", *creation(at, name)]


@migration
def partition_or_flatten(at: Catalog) -> list[str]:
    name = at.rng.choice(["three", "four"])
    return [f"DROP TABLE {name}", *creation(at, name, partitioned=at.rng.random() < 0.7)]


@migration
def drop_table(at: Catalog) -> list[str]:
    return [f"DROP TABLE {at.table('r')}"]


@migration
def rename_table(at: Catalog) -> list[str]:
    table = at.table()
    table = at.rng.choice(
        [table, at.pick("SELECT relid::text FROM pg_partition_tree(%s) UNION SELECT %s", table, table)]
    )
    move = at.rng.choice(
        [f"RENAME TO {at.unused_name('renamed')}", "RENAME TO four", "SET SCHEMA elsewhere", "SET SCHEMA public"]
    )
    return [f"ALTER TABLE {table} {move}"]


@migration
def trade_table_names(at: Catalog) -> list[str]:
    one, other = at.table("r"), at.table("r")
    return [f"ALTER TABLE {a} RENAME TO {bare(b)}" for a, b in [(one, "x"), (other, one), ("x", other)]]


@migration
def rotate_table(at: Catalog) -> list[str]:
    table, archive = at.table("r"), at.unused_name("archive")
    successor = f"CREATE TABLE {table} (LIKE {archive} INCLUDING ALL)"
    return [f"ALTER TABLE {table} RENAME TO {archive}", successor, *at.publishing(table)]


@migration
def swap_table_in(at: Catalog) -> list[str]:
    table, staging = at.table("r"), at.unused_name("staging")
    fill = [
        f"CREATE TABLE {staging} (LIKE {table} INCLUDING ALL)",
        f"INSERT INTO {staging} SELECT * FROM {table} WHERE id % 4 > 0",
    ]
    return [*fill, *at.publishing(staging), f"DROP TABLE {table}", f"ALTER TABLE {staging} RENAME TO {bare(table)}"]


@migration
def empty_or_pack(at: Catalog) -> list[str]:
    table = at.table("r")
    return [at.rng.choice([f"TRUNCATE {table}", f"CLUSTER {table} USING {at.key(table)}"])]


@migration
def add_partition(at: Catalog) -> list[str]:
    """It takes its rows out of the default partition, and may bring more."""
    table, name, part = at.table("p"), at.unused_name("part"), at.rng.choice(PARTS)
    if at.rng.random() < 0.5:
        return [
            f"DELETE FROM {table} WHERE part = {part}",
            f"CREATE TABLE {name} PARTITION OF {table} FOR VALUES IN ({part})",
        ]
    return [
        f"CREATE TABLE {name} (LIKE {table} INCLUDING ALL)",
        f"WITH moved AS (DELETE FROM {table} WHERE part = {part} RETURNING *) INSERT INTO {name} TABLE moved",
        f"INSERT INTO {name} {at.rows(table, str(part))}",
        f"ALTER TABLE {table} ATTACH PARTITION {name} FOR VALUES IN ({part})",
    ]


@migration
def remove_partition(at: Catalog) -> list[str]:
    table = at.table("p")
    partition = at.partition(table)
    if at.session.value("SELECT count(*) FROM pg_inherits WHERE inhparent = %s::regclass", [table]) < 2:
        raise Skip
    return [at.rng.choice([f"ALTER TABLE {table} DETACH PARTITION {partition}", f"DROP TABLE {partition}"])]


@migration
def reload_partition(at: Catalog) -> list[str]:
    table = at.table("p")
    partition = at.partition(table)
    bound = at.pick("SELECT pg_get_expr(relpartbound, oid) FROM pg_class WHERE oid = %s::regclass", partition)
    away = [f"ALTER TABLE {table} DETACH PARTITION {partition}", f"UPDATE {partition} SET v = v || '?'"]
    back = [*away, f"ALTER TABLE {table} ATTACH PARTITION {partition} {bound}"]
    by_root = at.session.value("SELECT pubviaroot FROM pg_publication")
    return at.rng.choice([back, [f"TRUNCATE {partition}"] if by_root else back])


@migration
def switch_root_and_leaves(at: Catalog) -> list[str]:
    by_root = at.session.value("SELECT pubviaroot FROM pg_publication")
    return [f"ALTER PUBLICATION pub SET (publish_via_partition_root = {not by_root})"]


@migration
def republish(at: Catalog) -> list[str]:
    table = at.table("r")
    some = ", ".join(["id", "part", "v", *(name for name, _ in at.columns(table) if at.rng.random() < 0.5)])
    how = at.rng.choice(["", "WHERE (id % 2 = 0)", "WHERE (id % 3 > 0)", f"({some})"])
    if at.session.column("SELECT current_setting('server_version_num')::int < 150000")[0]:
        how = ""
    leave = [f"ALTER PUBLICATION pub DROP TABLE {table}", f"UPDATE {table} SET v = v || '-'"]
    join = [f"ALTER PUBLICATION pub ADD TABLE {table} {how}"]
    return at.rng.choice([leave, join, leave + join, leave + join])
