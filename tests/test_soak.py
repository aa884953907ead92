"""Transfers between accounts, under one fault after another. `make soak` runs many more of them."""

import collections
import itertools
import os
import random

import psycopg

from generator.features.subscriptions import OPTIONS, accepted
from harness import eventually
from proxy import Proxy
from support import repeatedly

FAULTS = int(os.environ.get("INFLOW_FAULTS", "24"))
SEED = int(os.environ.get("INFLOW_SEED", "1"))
ACCOUNTS, TOTAL = 5000, 100_000
TRANSFERS = """
    DO $$ DECLARE a int; b int; BEGIN FOR i IN 1..{count} LOOP
        a := floor(random() ^ 2 * 5000) + 1; b := floor(random() ^ 2 * 5000) + 1;
        UPDATE accounts SET balance = balance - i WHERE id = a;
        INSERT INTO transfers VALUES (a, b, i);
        UPDATE accounts SET balance = balance + i WHERE id = b;
        IF i < {commits} THEN COMMIT; END IF;
    END LOOP; END $$"""
TERMINATE_ONE = """SELECT pg_terminate_backend(pid)
    FROM (SELECT pid FROM pg_stat_activity WHERE backend_type = 'pg_inflow parallel worker' LIMIT 1) AS one"""
NEWEST_EVENT = "SELECT coalesce(max(id), 0) FROM inflow.event_inbox"
FAR_BEHIND = "SELECT pg_current_wal_lsn() - confirmed_flush_lsn > 2e6 FROM pg_replication_slots"
# Each of these keeps batches away, so the soak has them off more often than on.
STREAM_OPTIONS = {"streaming": False, "two_phase": False, "failover": False}


def available(options, major):
    """Before 18, `two_phase` could not be turned off again."""
    return accepted({name: value for name, value in options.items() if name != "two_phase" or major >= 18}, major)


def draw_options(rng, major):
    choices = OPTIONS | {name: [True, False, False] for name in STREAM_OPTIONS}
    return available({name: rng.choice(values) for name, values in choices.items()}, major)


def test_a_reader_always_sees_the_right_total(own_link):
    rng, writer = random.Random(SEED), random.Random(SEED)
    here = {"wal_receiver_timeout": "1s", "wal_writer_delay": "1s", "inflow.batch_threshold": "8kB"}
    link = own_link({"logical_decoding_work_mem": "64kB"}, here | {"track_commit_timestamp": "on"})
    source, target, major = link.source, link.target, link.target.server.major
    link.both(
        "CREATE TABLE accounts (id int PRIMARY KEY, balance int); CREATE TABLE transfers (a int, b int, amount int)"
    )
    source.run(f"INSERT INTO accounts SELECT i, {TOTAL // ACCOUNTS} FROM generate_series(1, {ACCOUNTS}) i")
    target.run("SELECT inflow.enable_inbox('transfers')")
    done, reads = collections.Counter(), itertools.count()

    def transfer():
        # Unchecked, the writer leaves the subscriber ever further behind, and no fault finds it current.
        if source.value(FAR_BEHIND):
            return source.run("SELECT pg_sleep(0.05)")
        count, commits = writer.choice([(20, 20)] * 15 + [(300, 0)])
        source.run(
            f"SELECT setseed({writer.random()})",
            TRANSFERS.format(count=count, commits=commits),
            "SELECT pg_sleep(0.01)",
        )

    def read():
        with target.connect() as connection:
            for _ in range(20):
                assert connection.execute("SELECT sum(balance) FROM accounts").fetchone() == (TOTAL,)
                next(reads)
                connection.execute("SELECT pg_sleep(0.01)")

    def hold_a_lock():
        with target.connect() as connection, connection.transaction():
            connection.execute("LOCK transfers")
            target.until("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted")

    def alter():
        link.call("alter_subscription", **draw_options(rng, major))
        target.server.reload(**{"inflow.fast_paths": rng.choice(["on", "on", "on", "off"])})

    def crash_while_prepared():
        source.run("BEGIN", "INSERT INTO transfers VALUES (0, 0, -1)", "PREPARE TRANSACTION 'soak'")
        try:
            rng.choice([source, target]).server.crash()
        finally:
            source.run(f"{rng.choice(['COMMIT', 'ROLLBACK'])} PREPARED 'soak'")
        link.wait()

    def switch_batches():
        target.server.reload(**{"inflow.max_batch_wal": rng.choice(["0", "1GB", "1GB"])})

    def stay_in_a_transaction():
        with source.connect() as connection, connection.transaction():
            connection.execute("INSERT INTO transfers VALUES (0, 0, 0)")
            # It holds the slot's restart back, and spans batches on both sides of a stop.
            link.call("alter_subscription", **available(STREAM_OPTIONS, major))
            link.backlog(TRANSFERS.format(count=100, commits=100), "CHECKPOINT")
            link.wait()

    def kill_the_worker_outright():
        pid = link.until("pid")
        target.server.kill(pid)
        target.until(f"SELECT pid <> {pid} FROM inflow.subscriptions")

    with Proxy(source) as proxy:
        link.start(connection=proxy.conninfo, group_through="{commit_times}", **available({"apply_workers": 4}, major))
        faults = {
            "subscriber crashes": target.server.crash,
            "provider crashes": source.server.crash,
            "worker is killed": kill_the_worker_outright,
            "worker is terminated": lambda: target.run("SELECT pg_terminate_backend(pid) FROM inflow.subscriptions"),
            "a parallel worker is terminated": lambda: target.run(TERMINATE_ONE),
            "connection is cut": proxy.cut,
            "connection goes silent": proxy.silence,
            "lock is held": hold_a_lock,
            "subscription is altered": alter,
            "batches are switched": switch_batches,
            "a transaction stays open": stay_in_a_transaction,
            "a crash finds a transaction prepared": crash_while_prepared,
        }
        with repeatedly(transfer, read):
            first = list(faults)
            while done.total() < FAULTS:
                name = first.pop(0) if first else rng.choice(list(faults))
                try:
                    faults[name]()
                except (psycopg.OperationalError, ProcessLookupError):
                    continue
                done[name] += 1
                seen = eventually(lambda: target.rows(NEWEST_EVENT))[0][0]
                target.until(f"SELECT ({NEWEST_EVENT}) > {seen}")
        link.assert_same("accounts", "transfers")
    transfers = source.value("SELECT count(*) FROM transfers")
    event = "(new_data->>'a')::int, (new_data->>'b')::int, (new_data->>'amount')::int"
    assert target.digest("inflow.event_inbox", event) == source.digest("transfers")
    starts = target.server.log_text().count("catches up in batches")
    assert starts > 0
    print(f"SOAK: {transfers} transfers, {next(reads)} reads, {starts} starts in batches, {dict(done)}")
