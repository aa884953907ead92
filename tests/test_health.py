"""Each trouble is caused, and must show in health(), in the figures, and as the shipped alert."""

import json
import math
import re

import pytest
import yaml

from harness import Link, eventually
from support import ROOT, SWAP, TABLE, fails, new_role, one_by_one

EXAMPLE = ROOT / "examples/monitoring"
QUERIES = yaml.safe_load((EXAMPLE / "queries.yaml").read_text())
RULES = yaml.safe_load((EXAMPLE / "alerts.yaml").read_text())["groups"][0]["rules"]
QUICK = {"inflow.probe_interval": "100ms", "deadlock_timeout": "100ms"}
# The tests cannot wait for the example's thresholds, nor fill a disk.
THRESHOLDS = "max_lag => '1 s', max_event_age => '1 s', max_retained_bytes => 30000000"


def scrape(db):
    """What postgres_exporter would report: each metric's labels and value."""
    samples = []
    for prefix, entry in QUERIES.items():
        usages = {name: it["usage"] for metric in entry["metrics"] for name, it in metric.items()}
        with db.as_user("monitor").connect() as session:
            cursor = session.execute(re.sub(r"health\(.*?\)", f"health({THRESHOLDS})", entry["query"]))
            assert [column.name for column in cursor.description] == list(usages)
            for row in (dict(zip(usages, values, strict=True)) for values in cursor):
                labels = {name: value for name, value in row.items() if usages[name] == "LABEL"}
                samples += [(f"{prefix}_{name}", labels, float(row[name])) for name in row.keys() - labels.keys()]
    return samples


def firing(db):
    """The rules have two forms, which this reads as Prometheus does."""
    samples, names = scrape(db), set()
    for rule in RULES:
        if absent := re.fullmatch(r"absent\((\w+)\)", rule["expr"]):
            fires = absent[1] not in [metric for metric, _, _ in samples]
        else:
            wanted = re.fullmatch(r'(\w+)\{kind="(\w+)"\} > 0', rule["expr"]).groups()
            fires = any((metric, labels.get("kind")) == wanted and value > 0 for metric, labels, value in samples)
        names |= {rule["alert"].removeprefix("Inflow")} if fires else set()
    return names


def await_alert(link, name):
    eventually(lambda: name in firing(link.target), name)


def paste_fix(link, kind):
    fix = link.target.value("SELECT fix FROM inflow.health() WHERE kind = %s", [kind])
    link.target.run(*re.findall(r"SELECT .*?\);", fix)[: 1 if kind == "disabled" else None])


@pytest.fixture
def watched(own_link):
    link = own_link(subscriber=QUICK | {"max_worker_processes": "6"})
    link.both(TABLE)
    link.target.run("CREATE ROLE monitor LOGIN IN ROLE pg_monitor")
    link.start()
    assert firing(link.target) == set()
    yield link
    link.wait()
    link.target.until("SELECT count(*) = 0 FROM inflow.health()")


@pytest.mark.parametrize("on_error", ["retry", "disable"])
def test_an_error_fires_and_its_fix_works(watched, on_error):
    watched.call("alter_subscription", on_error=on_error)
    watched.target.run("INSERT INTO t VALUES (1)")
    watched.source.run("INSERT INTO t VALUES (1)")
    await_alert(watched, "SubscriptionFailing")
    assert watched.target.as_user(new_role(watched.target)).rows("SELECT * FROM inflow.health()") == []
    paste_fix(watched, "failing")


def test_a_disabled_subscriptions_figures_stay_fresh_up_to_the_loss_of_its_slot(watched):
    def write(segments):
        for _ in range(segments):
            watched.source.run("INSERT INTO t SELECT count(*) FROM t", "SELECT pg_switch_wal()")

    watched.source.server.reload(max_slot_wal_keep_size="80MB")
    watched.call("disable_subscription")
    write(3)
    watched.until("lag_bytes > 30e6 AND slot_retained_bytes > 30e6 AND lag > '0' AND safe_wal_size < 70e6")
    assert firing(watched.target) >= {"SubscriptionDisabled", "SlotHoldsMuchWal"}
    write(2)
    await_alert(watched, "SlotNearLimit")
    write(3)
    watched.source.run("CHECKPOINT")
    await_alert(watched, "SlotLost")
    assert "SubscriptionDisabled" not in firing(watched.target)
    paste_fix(watched, "slot_lost")
    watched.call("enable_subscription")


def test_a_blocked_worker_names_its_blocker_and_its_lag_grows(watched):
    with watched.target.connect() as blocker:
        blocker.execute("BEGIN; LOCK t")
        watched.source.run("INSERT INTO t VALUES (0)")
        await_alert(watched, "SubscriptionBlocked")
        assert watched.status("blocked_by") == [blocker.info.backend_pid]
        watched.source.run("INSERT INTO t SELECT generate_series(1, 20000)")
        watched.until("lag_bytes > 1e6 AND eta IS NULL")
        await_alert(watched, "SubscriptionBehind")
        paste_fix(watched, "blocked")
        watched.until("eta = '0'")
        blocker.close()


def test_a_copy_that_waits_for_the_provider_fires_and_hides_no_lag(watched):
    watched.both("CREATE TABLE later (id int)")
    with watched.source.connect() as long, watched.target.connect() as blocker:
        long.execute("BEGIN; SELECT txid_current()")
        watched.call("refresh_subscription")
        await_alert(watched, "SubscriptionBlocked")
        assert "open transactions" in watched.target.value("SELECT problem FROM inflow.health() WHERE kind = 'blocked'")
        blocker.execute("BEGIN; LOCK t")
        watched.source.run("INSERT INTO t VALUES (0)")
        await_alert(watched, "SubscriptionBehind")
        assert watched.status("state") == "copying"


@pytest.mark.parametrize("table, unknown", [("event_inbox", ["pending", "oldest"]), ("dead_events", ["dead"])])
def test_a_locked_inbox_fires_and_hides_nothing(watched, table, unknown):
    with watched.target.connect() as blocker:
        blocker.execute(f"BEGIN; LOCK inflow.{table}")
        assert firing(watched.target) == {"SubscriptionBlocked"}
        figures = [value for metric, _, value in scrape(watched.target) if re.search("|".join(unknown), metric)]
        assert len(figures) == len(unknown) and all(map(math.isnan, figures))
        paste_fix(watched, "blocked")
        watched.target.until("SELECT pending + dead = 0 FROM inflow.inboxes")
        blocker.close()


@pytest.mark.parametrize(
    "here, there, problem",
    [
        ("SELECT", "DROP TABLE t", "no longer published"),
        ("SELECT", f"DROP TABLE t; {TABLE}", "made again"),
        ("SELECT", f"DROP TABLE t; {TABLE}; INSERT INTO t VALUES (2)", "made again"),
        ("SELECT", SWAP, "traded names"),
        ("CREATE TABLE x (LIKE t)", "ALTER TABLE t RENAME TO x; INSERT INTO x VALUES (2)", "not subscribed"),
    ],
)
def test_health_is_not_empty_until_a_table_that_changed_hands_is_equal(watched, here, there, problem):
    watched.both("CREATE TABLE u (LIKE t INCLUDING ALL)")
    watched.source.run("INSERT INTO t VALUES (1)")
    watched.call("refresh_subscription")
    watched.wait()
    watched.target.run(here)
    watched.source.run(there)
    watched.wait()
    watched.target.until(f"SELECT bool_or(problem ~ '{problem}') FROM inflow.health() WHERE kind = 'unsubscribed'")
    paste_fix(watched, "unsubscribed")
    watched.wait()
    if "ServersMayDiffer" in firing(watched.target):
        paste_fix(watched, "may_diverge")
    watched.assert_same(*watched.source.column("SELECT tablename FROM pg_publication_tables"))


@pytest.mark.parametrize("is_repaired", [False, True])
def test_a_table_that_left_and_returned_fires_until_it_is_mended(watched, is_repaired):
    watched.source.run("CREATE PUBLICATION listed FOR TABLE t")
    watched.call("alter_subscription", publications="{listed}")
    watched.source.run("ALTER PUBLICATION listed DROP TABLE t", "INSERT INTO t VALUES (1)")
    await_alert(watched, "TableNotSubscribed")
    watched.source.run("ALTER PUBLICATION listed ADD TABLE t")
    await_alert(watched, "ServersMayDiffer")
    if is_repaired:
        watched.call("verify", repair=True)
        watched.call("reset_counts")
    else:
        paste_fix(watched, "may_diverge")
    watched.assert_same("t")


def test_a_mapping_that_no_longer_fits_is_no_silent_provider(watched):
    watched.target.run("CREATE TABLE kept (LIKE t INCLUDING ALL)")
    watched.call("alter_subscription", mapping='{"tables": {"public.t": {"into": "public.kept"}}}')
    watched.wait()
    watched.source.run("ALTER TABLE t RENAME TO u", "INSERT INTO u VALUES (1)")
    await_alert(watched, "TableNotSubscribed")
    assert watched.target.rows("SELECT kind, problem ~ 'mapping' FROM inflow.health()") == [("unsubscribed", True)]
    watched.source.run("ALTER TABLE u RENAME TO t")


def test_a_probe_with_no_worker_fires(own_link):
    link = own_link(subscriber=QUICK | {"max_worker_processes": "4"})
    link.both(TABLE)
    link.start()
    idle = Link(link.source, link.target, "idle")
    link.source.run("CREATE PUBLICATION nothing")
    idle.create(publications="{nothing}", enabled=False)
    link.source.until("SELECT confirmed_flush_lsn IS NOT NULL FROM pg_replication_slots WHERE slot_name = 'idle'")
    idle.until("last_contact_at IS NOT NULL")
    # One is the built-in launcher's, one is our launcher's, and one streams.
    link.target.server.configure(max_worker_processes="3")
    link.target.server.configure(**{"inflow.probe_interval": "2s"})
    link.target.server.restart()
    link.target.until(
        "SELECT problem ~ 'no background worker' FROM inflow.health() WHERE (object, kind) = ('idle', 'no_contact')"
    )


def test_probes_take_turns_with_the_last_free_worker(own_link):
    link = own_link(subscriber=QUICK | {"max_worker_processes": "3"})
    link.source.run("CREATE PUBLICATION pub")
    for name in "abc":
        Link(link.source, link.target, name).create(enabled=False)
    link.source.until("SELECT count(confirmed_flush_lsn) = 3 FROM pg_replication_slots")
    # After a restart, all are due at once.
    link.target.server.restart()
    for _ in range(3):
        now = link.target.value("SELECT now()")
        link.target.until(f"SELECT count(*) = 3 FROM inflow.subscriptions WHERE last_contact_at > '{now}'", 20)


def test_a_silent_provider_fires_and_its_figures_are_unknown_rather_than_zero(watched):
    watched.call("disable_subscription")
    watched.source.server.stop()
    watched.target.server.restart()
    await_alert(watched, "ProviderSilent")
    figures = [value for metric, _, value in scrape(watched.target) if re.search("lag|retained", metric)]
    assert len(figures) == 3 and all(map(math.isnan, figures))
    watched.source.server.start()
    paste_fix(watched, "disabled")


def test_a_new_table_a_quarantine_and_an_inbox_fire_and_their_fixes_work(watched):
    db = watched.target
    watched.both("CREATE TABLE later (id int PRIMARY KEY)")
    await_alert(watched, "TableNotSubscribed")
    paste_fix(watched, "unsubscribed")
    watched.call("alter_subscription", on_error="quarantine")
    db.run(
        "ALTER TABLE t ADD CHECK (id > 0); SELECT inflow.enable_inbox('t'), inflow.alter_inbox('inflow.event_inbox', 1)"
    )
    watched.source.run("INSERT INTO t VALUES (0)")
    await_alert(watched, "ChangesQuarantined")
    db.run("ALTER TABLE t DROP CONSTRAINT t_id_check")
    paste_fix(watched, "quarantined")
    await_alert(watched, "InboxNotDrained")
    db.run("SELECT inflow.fail_event(id, 'no') FROM inflow.claim_events()")
    await_alert(watched, "DeadEvents")
    paste_fix(watched, "dead_events")
    db.run("SELECT inflow.ack_events(array_agg(id)) FROM inflow.claim_events()")
    if db.server.major >= 16:
        watched.call("alter_subscription", apply_workers=9)
        await_alert(watched, "TooFewWorkers")
        paste_fix(watched, "few_workers")


def test_a_migration_that_is_left_open_fires(own_link):
    link = own_link(subscriber=QUICK)
    link.target.run("CREATE ROLE monitor LOGIN IN ROLE pg_monitor")
    link.source.run(TABLE)
    link.call("migrate", link.source.conninfo)
    link.wait()
    link.call("cut_over")
    assert firing(link.target) == {"MigrationUnfinished"}
    paste_fix(link, "migration")
    assert firing(link.target) == set()


def test_each_kind_of_problem_has_an_alert_and_each_panel_a_metric():
    kinds = set(re.findall(r"^\| `(\w+)` \| (?:error|warning) \|", (ROOT / "docs/reference.md").read_text(), re.M))
    assert kinds == {kind for rule in RULES for kind in re.findall(r'kind="(\w+)"', rule["expr"])}
    metrics = {f"{prefix}_{name}" for prefix, entry in QUERIES.items() for it in entry["metrics"] for name in it}
    panels = json.loads((EXAMPLE / "dashboard.json").read_text())["panels"]
    assert {re.search(r"pg_inflow\w+", panel["targets"][0]["expr"])[0] for panel in panels} <= metrics


def test_a_copy_shows_its_phase_and_a_share_that_needs_no_statistics(link):
    link.both("CREATE TABLE t (id int, v text) WITH (autovacuum_enabled = off)")
    link.source.run(
        "INSERT INTO t SELECT i, repeat('x', 200) FROM generate_series(1, 20000) AS i; CREATE PUBLICATION pub FOR TABLE t"
    )
    link.target.run(
        """CREATE FUNCTION halfway(n int) RETURNS bool LANGUAGE sql
           AS 'SELECT CASE n WHEN 10000 THEN pg_advisory_xact_lock_shared(1) IS NOT NULL END';
           ALTER TABLE t ADD CHECK (halfway(id))"""
    )
    with link.target.connect() as blocker:
        blocker.execute("SELECT pg_advisory_lock(1)")
        link.create()
        link.until("blocked_by <> '{}'")
        phase, percent, eta = link.target.rows("SELECT phase, percent_copied, eta FROM inflow.tables")[0]
        assert phase == "copying" and 25 < percent < 60 and eta is not None
        link.target.until(f"SELECT eta > interval '{eta}' FROM inflow.tables")
    link.wait()
    assert link.target.rows("SELECT phase, percent_copied, source_table FROM inflow.tables") == [
        ("streaming", 100, "public.t")
    ]


def test_counts_are_kept_for_each_table_through_a_refresh_until_they_are_reset(link):
    counts = "SELECT relation::text, inserts, updates, deletes FROM inflow.tables ORDER BY 1"
    link.both(TABLE)
    link.start()
    link.source.run(
        one_by_one(5, "INSERT INTO t VALUES (i)"), "UPDATE t SET v = 'x' WHERE id < 3; DELETE FROM t WHERE id = 5"
    )
    link.wait()
    link.both("CREATE TABLE u (id int)")
    link.call("refresh_subscription")
    link.wait()
    link.source.run("INSERT INTO u VALUES (1)")
    link.wait()
    assert link.target.rows(counts) == [("t", 5, 2, 1), ("u", 1, 0, 0)]
    with fails("42501"):
        link.target.as_user(new_role(link.target)).run(link.statement("reset_counts"))
    link.call("reset_counts")
    assert link.target.rows(counts) == [("t", 0, 0, 0), ("u", 0, 0, 0)] and link.status("transactions") == 0
