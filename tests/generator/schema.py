"""A table, as the provider and the subscriber each define it."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, Literal

Side = Literal["provider", "local"]

# Every database has these, so they are made once and not for each seed.
KINDS = """
    CREATE SCHEMA kinds;
    CREATE TYPE kinds.mood AS ENUM ('low', 'high');
    CREATE TYPE kinds.pair AS (n int, note text);
    CREATE DOMAIN kinds.amount AS int CHECK (VALUE > 0);
    CREATE FUNCTION kinds.large(n int) RETURNS text LANGUAGE sql
        AS 'SELECT string_agg(md5((i + n)::text), '''') FROM generate_series(1, 200) AS i'"""
# Each type's values. `kinds.large` gives one that is stored out of line, which an update may leave unsent.
# In WIN1252 and SQL_ASCII, `chr(129)` has no equivalent in UTF-8.
VALUES = {
    "int": ["-5", "0", "7", "49"],
    "numeric(6, 2)": ["0.5", "12.34", "99.99"],
    "numeric": ["1.0", "1.00", "'NaN'"],
    "float8": ["0.1", "'-0'", "1e300", "'Infinity'"],
    "text": ["''", "E'a\\tb'", "'é'", "chr(129)", "'42'", "kinds.large(1)", "kinds.large(2)"],
    "bytea": ["''", "'\\x00ff'"],
    "timestamptz": ["'2024-01-05'", "'2024-07-01 12:00:00.5+02'", "'infinity'"],
    "interval": ["'1 day'", "'24 hours'", "'-1 mon 2 sec'"],
    "int[]": ["'{}'", "'{1,NULL}'", "'[0:1]={3,4}'"],
    "jsonb": ["'null'", "'[1, 2.50]'"],
    "json": ["'[1]'", "'[ 1 ]'"],
    "point": ["'(1,2)'", "'(0,0)'"],
    "kinds.mood": ["'low'", "'high'"],
    "kinds.pair": ["'(1,a)'", "'(,)'"],
    "kinds.amount": ["1", "20"],
}
# Under REPLICA IDENTITY FULL, the built-in subscriber needs an equality that tells every two values apart.
WITHOUT_EXACT_EQUALITY = {"json", "point", "numeric", "float8", "interval", "jsonb"}
# The `code` of the rows that a wider local key keeps for another source. The provider never writes it.
OTHER_SOURCE = -1


@dataclass
class Table:
    """Every table has the columns `id` and `code`. Each default is the plainest choice, which shrinking falls back on."""

    name: str
    # The types of the columns c0, c1 and so on.
    types: tuple[str, ...] = ()
    # primary, composite, index, full (with a primary key), deferrable (and full), keyless (and full), or none.
    key: str = "primary"
    # same, primary (on `id` alone), deferrable, wider, none, or created (by `create_tables`).
    local_key: str = "same"
    # A second unique index, on `code`: immediate or deferrable.
    unique: str = ""
    # The `id` at which the second partition starts, on each side.
    split: int = 0
    local_split: int = 0
    # Which sides have a generated column: local or both.
    generated: str = ""
    # These are for the local side alone.
    reordered: bool = False
    extra_column: bool = False
    bigint_code: bool = False
    indexed: str = ""

    def choices(self) -> dict[str, Any]:
        """What differs from the plainest table."""
        return {f.name: getattr(self, f.name) for f in fields(self)[1:] if getattr(self, f.name) != f.default}

    @property
    def payload(self) -> dict[str, str]:
        return {f"c{n}": type for n, type in enumerate(self.types)}

    @property
    def compared(self) -> str:
        return ", ".join(["id", "code", *self.payload, *["twice"] * (self.generated == "both")])

    def key_on(self, side: Side) -> str:
        if side == "local" and self.local_key not in ("same", "created"):
            return self.local_key
        return self.key

    def definition(self, side: Side, name: str, unused_name: str) -> str:
        """The statements that make it as `name`. `unused_name` is for an index."""
        local, key = side == "local", self.key_on(side)
        columns = ["id int NOT NULL", "code bigint" if local and self.bigint_code else "code int"]
        columns += [f"{column} {type}" for column, type in self.payload.items()]
        columns += ["part int NOT NULL DEFAULT 0"] * (self.key == "composite")
        columns += ["source text NOT NULL DEFAULT 'provider'"] * (key == "wider")
        columns += ["extra text DEFAULT 'local'"] * (local and self.extra_column)
        if self.generated == "both" or (local and self.generated):
            columns.append("twice int GENERATED ALWAYS AS (id * 2) STORED")
        if local and self.reordered:
            columns.reverse()
        columns += {
            "primary": ["PRIMARY KEY (id)"],
            "full": ["PRIMARY KEY (id)"],
            "composite": ["PRIMARY KEY (part, id)"],
            "deferrable": ["PRIMARY KEY (id) DEFERRABLE"],
            "wider": ["PRIMARY KEY (source, id)"],
        }.get(key, [])
        if self.unique:
            columns.append("UNIQUE (code)" + " DEFERRABLE" * (self.unique == "deferrable"))
        # The provider's rows must fit a local key that the provider lacks. This index is not its replica identity.
        if not local and key in ("keyless", "none") and self.local_key not in ("same", "none"):
            columns.append("UNIQUE (id)")

        split = self.local_split if local else self.split
        statements = [f"CREATE TABLE {name} ({', '.join(columns)})" + " PARTITION BY RANGE (id)" * bool(split)]
        relations = [name]
        if split:
            relations += [f"{name}_low", f"{name}_high"]
            statements.append(f"CREATE TABLE {name}_low PARTITION OF {name} FOR VALUES FROM (MINVALUE) TO ({split})")
            statements.append(f"CREATE TABLE {name}_high PARTITION OF {name} DEFAULT")
        if key == "index":
            statements.append(f"CREATE UNIQUE INDEX {unused_name} ON {name} (id)")
            statements.append(f"ALTER TABLE {name} REPLICA IDENTITY USING INDEX {unused_name}")
        # A local table may be published in turn, and then it needs an identity too.
        if key in ("full", "deferrable", "keyless") or (local and key == "none"):
            statements += [f"ALTER TABLE {relation} REPLICA IDENTITY FULL" for relation in relations]
        if local and self.indexed:
            statements.append(f"CREATE INDEX ON {name} {self.indexed}")
        return "; ".join(statements)
