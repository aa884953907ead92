"""What the provider does in each workload, and the ratios that we aim for."""

from __future__ import annotations

from dataclasses import dataclass

COLUMNS = "id bigint NOT NULL, account int, quantity int, amount numeric(12, 2), note text, at timestamptz"


def ordinary(name: str = "t") -> str:
    return f"CREATE TABLE {name} ({COLUMNS}, PRIMARY KEY (id)); CREATE INDEX ON {name} (account);"


def values(i: str = "i") -> str:
    return f"{i}, ({i}::int8 * 7919) % 100000, {i} % 50, {i} / 100.0, md5({i}::text), clock_timestamp()"


def rows(count: int, table: str = "t") -> str:
    return f"INSERT INTO {table} SELECT {values()} FROM generate_series(1, {count}) AS i;"


def transactions(count: int, body: str) -> str:
    return f"DO $$ BEGIN FOR i IN 1..{count} LOOP {body}; COMMIT; END LOOP; END $$"


@dataclass(frozen=True)
class Workload:
    name: str
    schema: str
    backlog: str
    changes: int
    # The least ratios to the better built-in mode, of wall time and of CPU time.
    goal: tuple[float, float] | None = None
    # Run on both sides, so it must give both the same rows.
    initial: str = ""
    tables: tuple[str, ...] = ("t",)
    publish: str = ""
    durable: bool = False
    copies: bool = False
    logged: bool = False
    # An option of ours for which this workload is run a second time.
    also_with: str = ""


def fixed(statement: str) -> str:
    return statement.replace("clock_timestamp()", "timestamptz '2026-01-01' + i * interval '1 s'")


def small(count: int, name: str = "small", **more: object) -> Workload:
    backlog = transactions(count, f"INSERT INTO t VALUES ({values()})")
    return Workload(name, ordinary(), backlog, count, **more)  # type: ignore[arg-type]


def in_bulk(count: int, statement: str) -> str:
    return transactions(count // 10_000, statement.replace("RANGE", "(i - 1) * 10000 + 1 AND i * 10000"))


def bulk_insert(count: int, name: str = "bulk_insert", goal: tuple[float, float] | None = None) -> Workload:
    insert = f"INSERT INTO t SELECT {values('j')} FROM generate_series((i - 1) * 10000 + 1, i * 10000) AS j"
    return Workload(name, ordinary(), in_bulk(count, insert), count, goal)


TPCB_SCHEMA = """
    CREATE TABLE branches (bid int PRIMARY KEY, balance int, filler char(88));
    CREATE TABLE tellers (tid int PRIMARY KEY, bid int, balance int, filler char(84));
    CREATE TABLE accounts (aid int PRIMARY KEY, bid int, balance int, filler char(84));
    CREATE TABLE history (tid int, bid int, aid int, delta int, mtime timestamp, filler char(22));"""
TPCB_ROWS = """
    INSERT INTO branches SELECT i, 0 FROM generate_series(1, 5) AS i;
    INSERT INTO tellers SELECT i, i % 5 + 1, 0 FROM generate_series(1, 50) AS i;
    INSERT INTO accounts SELECT i, i % 5 + 1, 0, '' FROM generate_series(1, 500000) AS i;"""
TPCB = """
    UPDATE accounts SET balance = balance + i % 100 WHERE aid = (i::int8 * 7919) % 500000 + 1;
    UPDATE tellers SET balance = balance + i % 100 WHERE tid = i * 7 % 50 + 1;
    UPDATE branches SET balance = balance + i % 100 WHERE bid = i % 5 + 1;
    INSERT INTO history VALUES (i * 7 % 50 + 1, i % 5 + 1, i, i % 100, clock_timestamp())"""

PARTITIONED = f"""
    CREATE TABLE t ({COLUMNS}, status text DEFAULT 'new', PRIMARY KEY (id), CHECK (quantity >= 0)) PARTITION BY HASH (id);
    CREATE INDEX ON t (account);
    {"".join(f"CREATE TABLE t_{n} PARTITION OF t FOR VALUES WITH (MODULUS 64, REMAINDER {n});" for n in range(64))}"""
MIXED = f"""
    INSERT INTO t VALUES ({values("(i + 200000)")});
    UPDATE t SET quantity = quantity + 1 WHERE id = i;
    DELETE FROM t WHERE id = i + 100000"""
ONE_UPDATE = "UPDATE t SET quantity = quantity + 1, at = clock_timestamp() WHERE id = i"

SMALL = small(300_000, goal=(1.25, 2), also_with="on_conflict => 'apply_remote'")
BULK_INSERT = bulk_insert(600_000, goal=(1.7, 1.7))
MAIN = [
    SMALL,
    Workload(
        "tpcb", TPCB_SCHEMA, transactions(75_000, TPCB), 300_000, (1.8, 2), TPCB_ROWS,
        ("branches", "tellers", "accounts", "history"), also_with="on_conflict => 'apply_remote'",
    ),
    BULK_INSERT,
    Workload(
        "bulk_update", ordinary(), in_bulk(300_000, "UPDATE t SET quantity = quantity + 1 WHERE id BETWEEN RANGE"),
        300_000, (1.5, 1.5), fixed(rows(300_000)),
    ),
    Workload(
        "bulk_delete", ordinary(), in_bulk(600_000, "DELETE FROM t WHERE id BETWEEN RANGE"), 600_000, (1.5, 1.5),
        fixed(rows(610_000)),
    ),
    Workload(
        "partitioned", PARTITIONED, transactions(100_000, MIXED), 300_000, (2, 2.5), fixed(rows(200_000)),
        publish="WITH (publish_via_partition_root)",
    ),
    Workload(
        "keyless", f"CREATE TABLE t ({COLUMNS}); ALTER TABLE t REPLICA IDENTITY FULL;",
        "UPDATE t SET quantity = quantity + 1 WHERE id % 100 = 0", 1000, (30, 30), fixed(rows(100_000)),
    ),
    Workload("inbox", ordinary(), transactions(150_000, ONE_UPDATE), 150_000, (2, 2), fixed(rows(150_000)), logged=True),
    small(30_000, "durable", goal=(5, 2), durable=True),
    Workload("copy", ordinary(), rows(1_500_000), 1_500_000, (1.5, 1.2), copies=True),
]  # fmt: skip

MANY = [f"t{n}" for n in range(2000)]
SPREAD = f"EXECUTE format('INSERT INTO t%s SELECT {values('$1').replace('%', '%%')}', i % 2000) USING i"

# Each is run for pg_inflow alone, and the first three are compared with the workload beside them.
SCALE = [
    (small(3_000_000, "small, 10 times the rows"), SMALL),
    (bulk_insert(6_000_000, "bulk_insert, 10 times the rows"), BULK_INSERT),
    (
        Workload(
            "small, over 2,000 tables", "\n".join(map(ordinary, MANY)), transactions(300_000, SPREAD), 300_000,
            tables=(MANY[0], MANY[-1]),
        ),
        SMALL,
    ),
    (
        Workload(
            "10 million rows in one transaction", "CREATE TABLE t (id int PRIMARY KEY, n int);",
            "INSERT INTO t SELECT i, i FROM generate_series(1, 10000000) AS i", 10_000_000,
        ),
        None,
    ),
    (
        Workload(
            "rows of 10 MB", "CREATE TABLE t (id int PRIMARY KEY, body text);",
            "INSERT INTO t SELECT i, repeat(md5(i::text), 327680) FROM generate_series(1, 30) AS i", 30,
        ),
        None,
    ),
]  # fmt: skip
