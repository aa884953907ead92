"""Pages are announced ahead only while they come from a disk, and the rows are the same either way."""

from pathlib import Path

import pytest

from support import one_by_one

ROWS, UPDATES = 60_000, 3000
COLUMNS = "(id text PRIMARY KEY, n int, label name, padding char(300))"
TABLES = {
    "plain": f"CREATE TABLE t {COLUMNS}",
    "partitioned": f"""
        CREATE TABLE t {COLUMNS} PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF t FOR VALUES FROM ('0') TO ('8'); CREATE TABLE high PARTITION OF t DEFAULT""",
}
INDEXES = """
    CREATE INDEX ON t (n DESC NULLS LAST, label) INCLUDE (id); CREATE INDEX ON t (lower(id));
    CREATE INDEX ON t (n) WHERE n < 10; CREATE INDEX ON t USING hash (n)"""
# A key this long gives its index three levels.
KEY = "repeat(md5(({})::text), 3)"
CHANGES = f"""
    UPDATE t SET n = nullif(i, 7) WHERE id = {KEY.format(f"i * 7919 % {ROWS}")};
    INSERT INTO t VALUES ({KEY.format("-i")}, nullif(i % 5, 0), 'new');
    DELETE FROM t WHERE id = {KEY.format(f"i * 104729 % {ROWS}")}"""
SEARCHES = "SELECT sum(idx_scan) FROM pg_stat_user_indexes WHERE schemaname = 'public'"


@pytest.mark.parametrize("kind, is_cold", [("plain", True), ("partitioned", True), ("plain", False)])
def test_a_key_is_looked_up_ahead_only_in_a_cold_table(own_link, kind, is_cold):
    link = own_link()
    link.both(TABLES[kind], f"INSERT INTO t SELECT {KEY.format('i')}, i, 'old', '' FROM generate_series(1, {ROWS}) i")
    link.target.run(INDEXES)
    link.start("FOR ALL TABLES WITH (publish_via_partition_root)", copy_data=False)
    link.call("disable_subscription")
    link.source.run(one_by_one(UPDATES, CHANGES))
    if is_cold:
        link.target.server.restart_cold()
    link.call("enable_subscription")
    link.wait()
    read = int(Path(f"/proc/{link.status('pid')}/io").read_text().split("read_bytes:")[1].split()[0])
    if is_cold != (read > 5 << 20):
        pytest.skip("the kernel's cache is not in our hands here")
    found = link.status("updates + deletes")
    assert link.status("group_retries") == 0
    link.assert_same("t")
    link.call("disable_subscription")
    searches = link.target.until(f"SELECT nullif(({SEARCHES}), 0)")
    assert (searches > found + 200) == is_cold
