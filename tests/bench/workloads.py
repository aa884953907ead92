"""What the provider does in each workload, and the ratios that we aim for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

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
    # The least ratio of the better built-in mode's wall time to ours, over the cable.
    goal: float | None = None
    # Run on both sides, so it must give both the same rows.
    initial: str = ""
    tables: tuple[str, ...] = ("t",)
    publish: str = ""
    durable: bool = False
    copies: bool = False
    logged: bool = False
    # Run on the subscriber alone, for every engine.
    local: str = ""
    tracks_commit_times: bool = False
    # Nothing of the subscriber's database is in memory when it starts.
    is_cold: bool = False
    # A check that only our subscriber has. It refuses the backlog's first transaction, which is replayed at the end.
    refusing: str = ""
    options: str = ""
    # An option of ours with which this workload is run a second time, and the goal for that.
    also_with: str = ""
    goal_with: float | None = None
    # Run on the subscriber before that second run.
    local_with: str = ""
    # Run on the subscriber after any run, to make its tables comparable again.
    undo: str = ""


def fixed(statement: str) -> str:
    return statement.replace("clock_timestamp()", "timestamptz '2026-01-01' + i * interval '1 s'")


def small(count: int, name: str = "small", **more: Any) -> Workload:
    backlog = transactions(count, f"INSERT INTO t VALUES ({values()})")
    return Workload(name, ordinary(), backlog, count, **more)


def in_bulk(count: int, statement: str) -> str:
    return transactions(count // 10_000, statement.replace("RANGE", "(i - 1) * 10000 + 1 AND i * 10000"))


def bulk_insert(count: int, name: str = "bulk_insert", goal: float | None = None) -> Workload:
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

# 7919 is a prime, so this visits each of a table's ids once, far from the last.
SHUFFLED = "(j::int8 * 7919) % {count} + 1"
SHUFFLED_UPDATE = f"""
    UPDATE t SET quantity = quantity + 1 FROM generate_series((i - 1) * 10000 + 1, i * 10000) AS j
    WHERE id = {SHUFFLED}"""
# A join by any other method would meet the rows in the order in which they are stored.
IN_THAT_ORDER = "SET enable_hashjoin = off; SET enable_mergejoin = off"

SHOP_SCHEMA = """
    CREATE TYPE status AS ENUM ('new', 'paid', 'shipped');
    CREATE TABLE customers (id uuid PRIMARY KEY, email text, spent numeric(12, 2), seen timestamptz);
    CREATE TABLE orders (id uuid PRIMARY KEY, customer uuid, status status, details jsonb, at timestamptz);
    CREATE TABLE items (id uuid PRIMARY KEY, order_id uuid, product int, quantity int, price numeric(12, 2));
    CREATE INDEX ON customers (email); CREATE INDEX ON orders (customer); CREATE INDEX ON orders (status, at);
    CREATE INDEX ON items (order_id); CREATE INDEX ON items (product);"""
SHOP_ROWS = (
    "INSERT INTO customers SELECT md5('c' || i)::uuid, i || '@example.com', 0 FROM generate_series(0, 49999) AS i;"
)
SHOP = """
    INSERT INTO orders VALUES (md5('o' || i)::uuid, md5('c' || i * 31 % 50000)::uuid, 'new',
        jsonb_build_object('channel', 'web', 'coupon', i % 7, 'note', md5(i::text)), clock_timestamp());
    INSERT INTO items SELECT md5(j || 'i' || i)::uuid, md5('o' || i)::uuid, i * j % 5000, j, 9.99
        FROM generate_series(1, 3) AS j;
    UPDATE customers SET spent = spent + 59.94, seen = clock_timestamp() WHERE id = md5('c' || i * 31 % 50000)::uuid;
    UPDATE orders SET status = 'paid' WHERE id = md5('o' || greatest(i - 100, 1))::uuid"""
AUDIT = """
    CREATE TABLE audit (id bigint, before int, after int, at timestamptz DEFAULT now());
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO public.audit VALUES (NEW.id, OLD.quantity, NEW.quantity); RETURN NULL; END $$;
    CREATE TRIGGER audit AFTER UPDATE ON t FOR EACH ROW EXECUTE FUNCTION audit();
    ALTER TABLE t ENABLE ALWAYS TRIGGER audit"""


def shop(name: str, goal: float, **more: Any) -> Workload:
    tables = ("customers", "orders", "items")
    return Workload(name, SHOP_SCHEMA, transactions(30_000, SHOP), 180_000, goal, SHOP_ROWS, tables, **more)


def one_row_updates(name: str, goal: float, first: str = "", **more: Any) -> Workload:
    backlog = transactions(150_000, f"{first}{ONE_UPDATE}")
    return Workload(name, ordinary(), backlog, 150_000, goal, fixed(rows(150_001)), **more)


SMALL = small(300_000, goal=3, also_with="on_conflict => 'apply_remote'")
BULK_INSERT = bulk_insert(600_000, goal=1.8)
MAIN = [
    SMALL,
    Workload(
        "tpcb", TPCB_SCHEMA, transactions(75_000, TPCB), 300_000, 2.5, TPCB_ROWS,
        ("branches", "tellers", "accounts", "history"), also_with="on_conflict => 'apply_remote'",
    ),
    BULK_INSERT,
    Workload(
        "bulk_update", ordinary(), in_bulk(300_000, "UPDATE t SET quantity = quantity + 1 WHERE id BETWEEN RANGE"),
        300_000, 1.8, fixed(rows(300_000)),
    ),
    Workload(
        "shuffled_update", ordinary(), in_bulk(300_000, f"{IN_THAT_ORDER}; {SHUFFLED_UPDATE.format(count=300_000)}"),
        300_000, 1.8, fixed(rows(300_000)),
    ),
    Workload(
        "bulk_delete", ordinary(), in_bulk(600_000, "DELETE FROM t WHERE id BETWEEN RANGE"), 600_000, 1.5,
        fixed(rows(610_000)),
    ),
    shop("shop", 2),
    one_row_updates("inbox", 2.2, logged=True),
    one_row_updates(
        "held", 2, "IF i = 1 THEN UPDATE t SET quantity = -1 WHERE id = 150001; COMMIT; END IF; ",
        refusing="quantity >= 0", options="on_error => 'quarantine'",
    ),
    one_row_updates("trigger", 1.3, local=AUDIT, also_with="group_through => '{triggers}'", goal_with=2),
    shop(
        "tracked", 1.3, tracks_commit_times=True, options="on_conflict => 'newest_wins'",
        also_with="group_through => '{commit_times}'", goal_with=2,
    ),
    Workload(
        "cold", ordinary(), transactions(50_000, ONE_UPDATE.replace("id = i", "id = hashint4(i) % 1000000 + 1000000")),
        50_000, 1.8, fixed(rows(2_000_000)), is_cold=True,
    ),
    Workload(
        "partitioned", PARTITIONED, transactions(100_000, MIXED), 300_000, 2, fixed(rows(200_000)),
        publish="WITH (publish_via_partition_root)",
    ),
    Workload(
        "keyless", f"CREATE TABLE t ({COLUMNS}); ALTER TABLE t REPLICA IDENTITY FULL;",
        "UPDATE t SET quantity = quantity + 1 WHERE id % 100 = 0", 1000, 30, fixed(rows(100_000)),
    ),
    small(30_000, "durable", goal=5, durable=True),
    Workload("copy", ordinary(), rows(1_500_000), 1_500_000, 1.5, copies=True),
]  # fmt: skip

TEXT_SEARCH = """
    ALTER TABLE t ADD words tsvector GENERATED ALWAYS AS (to_tsvector('english', body)) STORED;
    CREATE INDEX ON t USING gist (words)"""
PROSE = "(SELECT string_agg('word' || (i * j * 7919::int8) % 5003 || ' running', ' ') FROM generate_series(1, 30) AS j)"
FOR_EACH_SHOP_TABLE = """DO $$ DECLARE t text; BEGIN FOREACH t IN ARRAY '{{customers,orders,items}}'::text[] LOOP
    EXECUTE format($f$ {} $f$, t, t || '_pkey'); END LOOP; END $$"""
BY_NAME = {workload.name: workload for workload in MAIN}

# Each is run for pg_inflow alone, without its option and with it.
OPTIONS = [
    Workload(
        "heavy", "CREATE TABLE t (id int PRIMARY KEY, body text);",
        transactions(60_000, f"INSERT INTO t VALUES (i, {PROSE})"), 60_000,
        local=TEXT_SEARCH, undo="ALTER TABLE t DROP words", also_with="apply_workers => 2",
    ),
    replace(BY_NAME["tpcb"], name="tpcb_in_parallel", also_with="apply_workers => 2"),
    replace(BY_NAME["bulk_update"], name="bulk_update_in_parallel", also_with="apply_workers => 2"),
    replace(SMALL, name="small_in_parallel", also_with="apply_workers => 2"),
    replace(
        BY_NAME["shop"], name="shop_mapped",
        also_with="""mapping => '{"schemas": {"public": "eu"}, "source": {"region": "eu"}}'""",
        local_with="CREATE SCHEMA eu; ALTER TABLE finished ADD region text, DROP CONSTRAINT finished_pkey, "
        "ADD PRIMARY KEY (region, id); ALTER TABLE finished SET SCHEMA eu; "
        "CREATE VIEW finished AS TABLE eu.finished; " + FOR_EACH_SHOP_TABLE.format(
            "ALTER TABLE %1$I ADD region text DEFAULT 'eu', DROP CONSTRAINT %2$I, ADD PRIMARY KEY (region, id); "
            # After a copy each row holds its source. A default alone would make it grow with its first update.
            "ALTER TABLE %1$I ALTER region TYPE text USING region || ''; ALTER TABLE %1$I SET SCHEMA eu"
        ),
        undo=FOR_EACH_SHOP_TABLE.format(
            "ALTER TABLE IF EXISTS eu.%1$I DROP region; ALTER TABLE IF EXISTS eu.%1$I SET SCHEMA public"
        ),
    ),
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
