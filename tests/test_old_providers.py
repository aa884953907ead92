"""What differs with a provider before 14. With a newer one, these tests show the same results."""

import pytest

from support import TABLE, fails, needs

pytestmark = pytest.mark.any_provider


def test_values_arrive_and_verify_finds_only_true_differences(old_link):
    link = old_link()
    link.source.run(
        "CREATE DOMAIN ratio AS float8; CREATE TYPE mood AS ENUM ('low'); CREATE TYPE span AS RANGE (subtype = text)",
        "CREATE TABLE t (id serial PRIMARY KEY, a float4, b ratio, c float8[], d point, e mood, f span, g jsonb, h timestamptz)",
    )
    rows = "INSERT INTO t SELECT nextval('t_id_seq'), i / 7.0, i / 10.0, ARRAY[i / 10.0], point(i / 10.0, 1), 'low', '[a,b)', '[1.0]', now() FROM generate_series(1, 50) AS i"
    link.source.run(rows)
    link.start(create_tables=True, follow_schema=True)
    link.source.run(rows, "ALTER TABLE t ADD note text DEFAULT 'none'", "UPDATE t SET a = 0.1 WHERE id % 2 = 0")
    link.assert_same("t", columns="id, float4send(a), float8send(b), array_send(c), point_send(d), e, f, g, h, note")
    link.target.run("UPDATE t SET b = b + 1e-15 WHERE id = 3; DELETE FROM t WHERE id = 4")
    assert link.target.rows(link.statement("verify", repair=True))[0][1:] == (100, 1, 0, 1)
    assert link.target.rows(link.statement("verify"))[0][1:] == (100, 0, 0, 0)


def test_a_truncate_is_followed(old_link):
    link = old_link()
    link.source.run(TABLE, "INSERT INTO t VALUES (1)")
    link.start(create_tables=True, follow_schema=True)
    link.source.run("TRUNCATE t", "INSERT INTO t VALUES (2)")
    link.assert_same("t")


def test_an_option_that_the_provider_lacks_is_refused_by_name(old_link):
    link = old_link()
    link.start()
    options = [(14, "streaming", True), (14, "format", "binary"), (15, "two_phase", True), (16, "origin", "none")]
    for least, name, value in options:
        if link.source.server.major >= least:
            link.call("alter_subscription", **{name: value})
            continue
        with fails("0A000", f"{name}.* needs PostgreSQL {least}"):
            link.call("alter_subscription", **{name: value})
    link.wait()


def test_a_built_in_subscription_is_adopted_and_released(old_link):
    link = old_link()
    link.both(TABLE)
    link.source.run("CREATE PUBLICATION pub FOR TABLE t", "INSERT INTO t VALUES (1)")
    link.target.run(
        f"CREATE SUBSCRIPTION {link.name} CONNECTION '{link.source.conninfo}' PUBLICATION pub WITH (streaming = on)"
    )
    link.target.until("SELECT srsubstate = 'r' FROM pg_subscription_rel")
    link.call("adopt_subscription")
    link.source.run("INSERT INTO t VALUES (2)")
    link.assert_same("t")
    link.call("release_subscription")
    link.source.run("INSERT INTO t VALUES (3)")
    link.target.until("SELECT count(*) = 3 FROM t")


def test_a_backlog_outlasts_a_restart_of_both_servers(old_link):
    link = old_link(**{"inflow.batch_threshold": "64kB"})
    link.both("CREATE TABLE t (n int)")
    link.start()
    link.call("disable_subscription")
    link.source.run(*(f"INSERT INTO t SELECT generate_series({i}, {i} + 500)" for i in range(50)))
    link.source.server.restart()
    link.call("enable_subscription")
    link.target.server.crash()
    link.assert_same("t")


def test_all_sequences_move_with_a_margin(old_link):
    link = old_link()
    link.both("CREATE TABLE t (id serial PRIMARY KEY); CREATE SEQUENCE free INCREMENT -2")
    link.start()
    link.source.run("SELECT setval('t_id_seq', 10), setval('free', -7)")
    assert link.call("sync_sequences") == 1
    assert link.call("sync_sequences", all_sequences=True, margin=5) == 2
    assert link.target.rows("SELECT nextval('t_id_seq'), nextval('free')") == [(16, -19)]
    with fails("22023", "margin"):
        link.call("sync_sequences", margin=-1)


@pytest.mark.parametrize("separator", ["; COMMIT; ", "; "])
def test_a_root_that_is_not_described_does_not_stop_the_stream(old_link, separator):
    link = old_link()
    needs(13, link.source)
    link.source.run("CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE d PARTITION OF p DEFAULT")
    link.start(create_tables=True, follow_schema=True)
    switch = "ALTER PUBLICATION pub SET (publish_via_partition_root)"
    link.backlog(separator.join(["INSERT INTO p VALUES (1)", switch, "INSERT INTO p VALUES (2)"]))
    link.assert_same("p")
    link.source.run("INSERT INTO p VALUES (3)")
    link.assert_same("p")
