"""Catching up in batches: when they are used, and that a switch loses and repeats nothing."""

import pytest

from harness import Link, eventually
from support import needs, one_by_one, slots

# A table with no key shows a change that is repeated.
LOG = "CREATE TABLE t (n int)"
WRITES = one_by_one(3000, "INSERT INTO t VALUES (i)")
SOON = {"inflow.batch_threshold": "64kB"}


@pytest.fixture
def eager(provider, new_server):
    link = Link(provider.new_database(), new_server(**SOON).new_database())
    link.both(LOG)
    yield link
    link.call("drop_subscription")


def batches(link):
    link.assert_same("t")
    assert link.status("errors") == 0
    return link.status("batches")


def test_a_backlog_comes_in_batches_and_then_the_stream_takes_over(eager):
    eager.start()
    eager.backlog(WRITES)
    assert batches(eager) > 2
    eager.source.until(f"SELECT active FROM pg_replication_slots WHERE slot_name = '{eager.name}'")
    eventually(lambda: slots(eager.source) == [eager.name])
    eager.source.run("INSERT INTO t VALUES (0)")
    eager.assert_same("t")


def test_what_lies_between_the_slot_and_the_origin_does_not_come_again(eager):
    eager.start()
    eager.source.run(f"SELECT pg_copy_logical_replication_slot('{eager.name}', 'old_{eager.name}')", WRITES)
    eager.wait()
    eager.call("disable_subscription")
    eager.source.until(f"SELECT NOT active FROM pg_replication_slots WHERE slot_name = '{eager.name}'")
    eager.source.run(
        f"SELECT pg_drop_replication_slot('{eager.name}')",
        f"SELECT pg_copy_logical_replication_slot('old_{eager.name}', '{eager.name}')",
        f"SELECT pg_drop_replication_slot('old_{eager.name}')",
        WRITES,
    )
    before = eager.status("batches")
    eager.call("enable_subscription")
    assert batches(eager) > before


def test_a_transaction_that_is_open_across_batches_comes_once(eager):
    eager.start()
    eager.call("disable_subscription")
    with eager.source.connect() as connection, connection.transaction():
        connection.execute("INSERT INTO t VALUES (-1)")
        eager.source.run(WRITES)
        connection.execute("INSERT INTO t VALUES (-2)")
    eager.source.run(WRITES)
    eager.call("enable_subscription")
    assert batches(eager) > 2


def test_a_worker_that_falls_behind_on_the_stream_switches(eager):
    eager.start()
    with eager.target.connect() as connection, connection.transaction():
        connection.execute("LOCK t")
        # More than is read ahead, and old by the time that the provider can send it.
        eager.source.run(one_by_one(150, "INSERT INTO t SELECT generate_series(1, 2000)"))
        eager.target.until("SELECT max(now() - waitstart) > '2.5 s' FROM pg_locks")
    assert batches(eager) > 0


@pytest.mark.parametrize("option", ["streaming", "two_phase", "failover"])
def test_some_options_stay_on_the_stream(eager, option):
    eager.start()
    needs({"streaming": 14, "two_phase": 15, "failover": 17}[option], eager.source)
    eager.call("alter_subscription", **{option: True})
    before = eager.status("batches")
    eager.backlog(WRITES)
    assert batches(eager) == before


@pytest.mark.parametrize(
    "there, here",
    [
        ({"max_replication_slots": "2"}, {}),
        ({"temp_file_limit": "64kB", "work_mem": "512kB"}, {}),
        ({"synchronous_standby_names": "*", "synchronous_commit": "local"}, {}),
        ({}, {"inflow.max_batch_wal": "0"}),
    ],
    ids=["one free slot", "no temporary files", "a synchronous standby", "turned off"],
)
def test_where_batches_are_refused_the_stream_is_used_with_no_error(own_link, there, here):
    link = own_link(there, SOON | here)
    link.both(LOG)
    link.start()
    link.backlog("INSERT INTO t SELECT generate_series(1, 20000)", "SELECT txid_current(); CHECKPOINT")
    count = batches(link)
    has_given_up = "gives up batches" in link.target.server.log_text()
    assert has_given_up if "work_mem" in there else count == 0


def test_a_publication_that_was_missing_is_an_error_as_on_the_stream(eager):
    eager.start()
    eager.backlog("DROP PUBLICATION pub", WRITES, "CREATE PUBLICATION pub FOR ALL TABLES", WRITES)
    assert "publication did not exist" in eager.until("error_message")
    assert eager.target.value("SELECT count(*) FROM t") == 0


def test_a_role_with_only_replication_and_a_name_that_needs_quotes_will_do(eager):
    name = 'it\'s \\ a, "b"'
    quoted = name.replace('"', '""')
    eager.source.run(f"CREATE ROLE {eager.name} LOGIN REPLICATION", f'CREATE PUBLICATION "{quoted}" FOR TABLE t')
    eager.create(eager.source.as_user(eager.name).conninfo, [name], copy_data=False)
    eager.wait()
    eager.backlog(WRITES)
    assert batches(eager) > 0


def test_the_real_slot_moves_while_a_slow_trigger_works_through_the_batches(eager):
    eager.start()
    eager.target.run(
        "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_sleep(0.05); RETURN NEW; END $$",
        "CREATE TRIGGER slow BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION slow()",
        "ALTER TABLE t ENABLE ALWAYS TRIGGER slow",
    )
    eager.backlog(WRITES)
    eager.target.until("SELECT count(*) > 10 FROM t")
    position = eager.status("applied_lsn")
    eager.source.until(
        f"SELECT confirmed_flush_lsn >= '{position}' FROM pg_replication_slots WHERE slot_name = '{eager.name}'"
    )
    assert len(slots(eager.source)) == 2
