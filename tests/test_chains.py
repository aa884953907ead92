"""A subscriber further down decodes what we write, and must get all of it."""

import pytest

from harness import Link, eventually

TABLES = """
    CREATE TABLE wide (id int PRIMARY KEY, v text); ALTER TABLE wide ALTER v SET STORAGE EXTERNAL; CREATE INDEX ON wide (length(v));
    CREATE TABLE parts (id int PRIMARY KEY, v text) PARTITION BY HASH (id);
    CREATE TABLE even PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE odd PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 1)"""
NAMES = ("wide", "parts")
PUBLISH = "FOR TABLE wide, parts WITH (publish_via_partition_root)"


def fill(first, last):
    rows = f"SELECT i, repeat(md5(i::text), CASE i % 50 WHEN 0 THEN 300 ELSE 2 END) FROM generate_series({first}, {last}) i"
    return "; ".join(f"INSERT INTO {table} {rows}" for table in NAMES)


@pytest.mark.parametrize("range_size", ["1GB", "128kB"])
def test_copies_repairs_and_groups_are_streamed_further_down(own_link, range_size):
    link = own_link(subscriber={"logical_decoding_work_mem": "64kB", "inflow.copy_range_size": range_size})
    source, middle = link.source, link.target
    built_in, ours = source.server.new_database(), Link(middle, source.server.new_database(), "ours")
    for database in (source, middle, built_in, ours.target):
        database.run(TABLES)
    source.run(fill(1, 5000), "ANALYZE")
    ours.start(PUBLISH, streaming=True)
    built_in.run(f"CREATE SUBSCRIPTION down CONNECTION '{middle.conninfo}' PUBLICATION pub WITH (streaming = on)")
    built_in.until("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel")

    def assert_all_same():
        link.assert_same(*NAMES)
        ours.assert_same(*NAMES)
        eventually(lambda: all(built_in.digest(table) == source.digest(table) for table in NAMES))

    link.start(PUBLISH)
    assert_all_same()
    middle.until("SELECT count(*) = 2 FROM pg_stat_replication_slots WHERE stream_txns > 0")
    link.backlog(fill(5001, 8000), "UPDATE wide SET id = -id WHERE id % 5 = 0", "DELETE FROM parts WHERE id % 3 = 0")
    assert_all_same()
    middle.run("DELETE FROM wide WHERE id % 2 = 0", "UPDATE parts SET v = 'local'")
    link.call("resync_table", "wide")
    link.wait()
    link.call("verify", "parts", repair=True)
    assert_all_same()
