"""Two servers that follow each other with newest_wins end with the same rows."""

import random

import pytest

from harness import Link
from support import fails, needs

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL"
WRITES = [
    "INSERT INTO t VALUES ({id}, '{n}', repeat(md5('{n}'), 99)) ON CONFLICT DO NOTHING",
    "INSERT INTO t VALUES ({id}, '{n}') ON CONFLICT DO NOTHING",
    "UPDATE t SET v = '{n}' WHERE id = {id}",
    "UPDATE t SET big = repeat(md5('{n}'), 99) WHERE id = {id}",
    "DELETE FROM t WHERE id = {id}",
]


@pytest.fixture
def links(new_server):
    one, other = (new_server(track_commit_timestamp="on").new_database() for _ in range(2))
    needs(16, one)
    both = Link(one, other), Link(other, one)
    both[0].both(TABLE)
    for link in both:
        link.start("FOR TABLE t", origin="none", on_conflict="newest_wins", copy_data=False)
    return both


def assert_equal(links):
    for link in (*links, *links):
        link.wait()
    rows = "SELECT id, v, md5(big) FROM t ORDER BY id"
    assert links[0].source.rows(rows) == links[0].target.rows(rows)


@pytest.mark.parametrize("seed", range(3))
def test_random_writes_crashes_rewrites_and_resyncs_end_equal(links, seed):
    rng = random.Random(seed)
    events = {
        "write": lambda link, n: link.target.run(rng.choice(WRITES).format(id=rng.randrange(8), n=n)),
        "pause": lambda link, _: link.call("disable_subscription"),
        "resume": lambda link, _: link.call("enable_subscription"),
        "crash": lambda link, _: link.target.server.crash(),
        "rewrite": lambda link, _: link.target.run(
            rng.choice(["VACUUM FULL t", "ALTER TABLE t ALTER v TYPE text USING v || ''"])
        ),
        "resync": lambda link, _: link.call("resync_table", "t"),
    }
    for n, event in enumerate(rng.choices(list(events), [90, 4, 4, 1, 1, 1], k=300)):
        events[event](rng.choice(links), n)
    for link in links:
        link.call("enable_subscription")
    assert_equal(links)
    assert sum(link.target.value("SELECT count(*) FROM inflow.conflicts") for link in links) > 0


@pytest.mark.parametrize("order, left", [((0, 1), 1), ((1, 0), 0)])
def test_the_later_of_a_delete_and_an_update_wins_on_both(links, order, left):
    links[0].source.run(WRITES[0].format(id=1, n=0))
    assert_equal(links)
    for link in links:
        link.call("disable_subscription")
    for side in order:
        links[side].source.run(["DELETE FROM t", "UPDATE t SET v = 'new'"][side])
    for link in links:
        link.call("enable_subscription")
    assert_equal(links)
    assert links[0].source.value("SELECT count(big) FROM t") == left


def test_what_the_last_writer_cannot_settle_is_shown_until_it_is_seen_to(links):
    links[0].both("CREATE UNIQUE INDEX ON t (v)")
    for link in links:
        link.call("disable_subscription")
    for id, link in enumerate(links):
        link.target.run(f"INSERT INTO t VALUES ({id}, 'same')")
    link = links[0]
    link.call("enable_subscription")
    link.target.until("SELECT fix ~ 'verify' FROM inflow.health() WHERE kind = 'may_diverge'")
    link.call("reset_counts")
    assert link.target.rows("SELECT kind FROM inflow.health()") == []


def test_a_repair_does_not_undo_writes_that_are_on_their_way_and_two_phase_is_refused(links):
    links[1].call("disable_subscription")
    links[0].target.run("INSERT INTO t VALUES (1)")
    with fails("57014", "own writes"):
        links[0].call("verify", repair=True, timeout="2 s")
    with fails("55000", "two_phase.*newest_wins"):
        links[0].call("alter_subscription", two_phase=True)
    links[1].call("enable_subscription")
    assert_equal(links)
    assert links[0].target.value("SELECT count(*) FROM t") == 1


def test_a_new_partition_leaves_tombstones(links):
    link = links[0]
    link.both("CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id)")
    link.source.run("CREATE PUBLICATION parted FOR TABLE p WITH (publish_via_partition_root)")
    link.call("alter_subscription", publications="{pub,parted}")
    link.target.run(
        "CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); CREATE TABLE p2 (LIKE p); ALTER TABLE p ATTACH PARTITION p2 DEFAULT",
        "INSERT INTO p VALUES (1), (2); DELETE FROM p1; DELETE FROM p2",
    )
    assert link.target.value("SELECT count(*) FROM inflow.tombstone WHERE is_delete") == 2


@pytest.mark.parametrize("later", ["UPDATE t SET v = '2'", "DELETE FROM t"])
def test_a_handler_sees_large_values_and_no_row_that_was_deleted_later(links, later):
    links[0].source.run("INSERT INTO t VALUES (1, '0', repeat('o', 9000))")
    assert_equal(links)
    for link in links:
        link.target.run(
            """CREATE FUNCTION higher(regclass, text, jsonb, jsonb) RETURNS jsonb LANGUAGE sql
               AS $$ SELECT CASE WHEN $3 ->> 'v' > ($4 ->> 'v') THEN $3 ELSE $4 END $$"""
        )
        link.call("alter_subscription", conflict_handler="higher", enabled=False)
    links[0].source.run("UPDATE t SET v = '1', big = repeat('a', 9000)")
    links[1].source.run(later)
    for link in links:
        link.call("enable_subscription")
    assert_equal(links)


def test_a_column_that_one_side_omits_keeps_its_values_on_the_other(links):
    link, _ = links
    link.source.run("INSERT INTO t VALUES (1, 'mine')")
    assert_equal(links)
    link.call("alter_subscription", mapping='{"tables": {"public.t": {"omit": ["v"]}}}')
    for each in (*links, *links):
        each.wait()
    assert [side.value("SELECT v FROM t") for side in (link.source, link.target)] == ["mine", None]
