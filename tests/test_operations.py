"""What the provider's settings, its publications and an operator's calls do to a running subscription."""

import contextlib
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from harness import Link, eventually
from support import TABLE, fails, needs, new_role, notices, one_by_one, slots

WALSENDERS = "FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'walsender'"


@contextlib.contextmanager
def open_transaction(database, statement="SELECT pg_current_xact_id()"):
    with database.connect() as session, session.transaction():
        session.execute(statement)
        yield session


@pytest.fixture(scope="module")
def locales():
    """Servers that start meanwhile have a locale with a decimal comma, and one with no decimals."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        Path(folder).chmod(0o755)
        for name in ("es_AR", "is_IS"):
            command = ["localedef", "-i", name, "-f", "UTF-8", f"{folder}/{name}.UTF-8"]
            if not shutil.which("localedef") or subprocess.run(command, check=False).returncode:
                pytest.skip("needs localedef and its sources")
        patch.setenv("LOCPATH", f"{folder}:/usr/lib/locale")
        yield


def test_money_keeps_its_value_under_any_locales(locales, new_server):
    server = new_server()
    for theirs, ours in [("es_AR.UTF-8", "C"), ("C", "es_AR.UTF-8"), ("is_IS.UTF-8", "is_IS.UTF-8")]:
        link = Link(server.new_database(), server.new_database())
        link.source.run(f"ALTER DATABASE {link.source.name} SET lc_monetary = '{theirs}'")
        link.target.run(f"ALTER DATABASE {link.target.name} SET lc_monetary = '{ours}'")
        link.both("CREATE TABLE t (id int PRIMARY KEY, m money, a money[])")
        insert = "INSERT INTO t SELECT {}, m, ARRAY[m] FROM CAST(-1234.56 AS money) AS m"
        link.source.run(insert.format(1))
        link.source.run("CREATE PUBLICATION pub FOR ALL TABLES")
        with link.target.connect() as session:
            warnings = notices(session)
            session.execute(link.statement("create_subscription", link.source.conninfo, "{pub}", on_error="quarantine"))
        assert any("0 decimals" in warning.message for warning in warnings) == ours.startswith("is_IS")
        link.wait()
        link.target.run("ALTER TABLE t ADD CONSTRAINT small CHECK (id < 3)")
        link.source.run(insert.format(2), insert.format(3))
        link.wait(allow_quarantined=True)
        link.target.run("ALTER TABLE t DROP CONSTRAINT small")
        assert link.call("replay_quarantined") == 1
        link.assert_same("t", columns="id, m::numeric, a[1]::numeric")
        assert link.target.rows(link.statement("verify"))[0][1:5] == (3, 0, 0, 0)


def test_money_that_an_earlier_version_stored_is_not_misread(locales, new_server):
    server = new_server()
    link = Link(server.new_database(), server.new_database())
    link.both("CREATE DOMAIN price AS money; CREATE TABLE t (id int PRIMARY KEY, m price[])")
    link.target.run("ALTER TABLE t ADD CONSTRAINT small CHECK (id < 0)")
    link.start(on_error="quarantine")
    link.source.run("INSERT INTO t VALUES (1, '{12.34}')")
    link.wait(allow_quarantined=True)
    link.call("disable_subscription")
    link.target.run(
        "UPDATE inflow.subscription_config SET provider_identity = NULL", "ALTER TABLE t DROP CONSTRAINT small"
    )
    link.source.run(f"ALTER DATABASE {link.source.name} SET lc_monetary = 'es_AR.UTF-8'")
    link.call("enable_subscription")
    link.until("error_message ~ 'lc_monetary'")
    with fails("55000", "lc_monetary"):
        link.call("replay_quarantined")
    link.source.run(f"ALTER DATABASE {link.source.name} RESET lc_monetary")
    assert link.call("replay_quarantined") == 1
    link.assert_same("t")


def test_the_providers_settings_reach_no_value_and_ours_stay(link):
    for setting in ("TimeZone = 'Asia/Tokyo'", "bytea_output = escape", "quote_all_identifiers = on"):
        link.source.run(f"ALTER DATABASE {link.source.name} SET {setting}")
    link.target.run(f"ALTER DATABASE {link.target.name} SET TimeZone = 'America/Lima'")
    link.source.run("CREATE TABLE t (at timestamptz, b bytea, r regclass)")
    link.target.run("CREATE TABLE t (at text, b text, r text, zone text DEFAULT current_setting('TimeZone'))")
    insert = "INSERT INTO t VALUES ('2020-01-01 00:00Z', 'a', 't')"
    link.source.run(insert)
    link.start()
    link.source.run(insert)
    link.wait()
    assert link.target.rows("TABLE t") == [("2020-01-01 00:00:00+00", "\\x61", "public.t", "America/Lima")] * 2


def test_what_the_provider_cannot_send_in_binary_comes_as_text(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, rights aclitem[])")
    link.source.run("INSERT INTO t VALUES (0, acldefault('r', 10))")
    link.start()
    link.source.run("INSERT INTO t VALUES (1, acldefault('r', 10))")
    link.assert_same("t")
    assert link.status("errors") == 0
    link.call("alter_subscription", format="binary")
    link.source.run("INSERT INTO t VALUES (2, acldefault('r', 10))")
    link.until("error_message ~ 'no binary output function'")


def test_a_publication_in_another_case_is_pointed_out(link):
    link.source.run('CREATE PUBLICATION Sales; CREATE PUBLICATION "Stock"')
    with fails("42704", 'has "Stock", "sales"'):
        link.create(publications="{Sales,stock}")


def test_synchronous_commit_takes_the_spellings_of_the_setting(link):
    link.start(synchronous_commit="TRUE")
    assert link.status("synchronous_commit") == "on"
    for given, meant in {"no": "off", "1": "on", "False": "off", "yes": "on", "0": "off", "LOCAL": "local"}.items():
        link.call("alter_subscription", synchronous_commit=given)
        assert link.status("synchronous_commit") == meant
    with fails("22023", "on_error"):
        link.call("alter_subscription", on_error="true")


def test_a_disabled_subscriptions_slot_follows_failover(link):
    needs(17, link.source)
    link.source.run("CREATE PUBLICATION pub")
    link.create(enabled=False, failover=True)
    link.target.until("SELECT slot_state = 'ready' FROM inflow.subscription_config")
    failover = "SELECT failover FROM pg_replication_slots WHERE database = current_database()"
    assert link.source.value(failover) is True
    link.call("alter_subscription", failover=False)
    assert link.source.value(failover) is False


@pytest.mark.parametrize("attribute, message", [("NOSUPERUSER", "password is required"), ("NOLOGIN", "log in")])
def test_the_worker_stops_when_its_owner_loses_a_right(link, attribute, message):
    owner = new_role(link.target, "LOGIN SUPERUSER")
    link.both(TABLE)
    link.target.run(f"ALTER TABLE t OWNER TO {owner}")
    link.start()
    link.call("alter_subscription", owner=owner)
    link.wait()
    link.target.run(f"ALTER ROLE {owner} {attribute}")
    link.source.run("INSERT INTO t VALUES (1)")
    link.until(f"error_message ~ '{message}'")
    assert link.target.value("SELECT count(*) FROM t") == 0
    link.target.run(f"ALTER ROLE {owner} LOGIN SUPERUSER")
    link.assert_same("t")


def test_a_savepoint_that_rolls_back_starts_no_worker_early(link, new_link):
    link.both(TABLE)
    link.source.run("INSERT INTO t VALUES (1)", "CREATE PUBLICATION pub FOR ALL TABLES")
    with open_transaction(link.target, link.statement("create_subscription", link.source.conninfo, "{pub}")) as session:
        session.execute(f"SAVEPOINT s; {link.statement('refresh_subscription')}; ROLLBACK TO s")
        # The launcher has been round by the time that another subscription runs.
        new_link().start()
    link.assert_same("t")


def test_a_current_subscription_is_released_with_its_skip(link):
    link.both(TABLE)
    link.start()
    link.call("resync_table", "t")
    link.wait()
    link.call("skip_transaction", "FF/0")
    link.call("release_subscription")
    if link.target.server.major >= 15:
        assert (
            link.target.value("SELECT subskiplsn::text FROM pg_subscription WHERE subname = %s", [link.name]) == "FF/0"
        )
    link.call("adopt_subscription")
    link.source.run("INSERT INTO t VALUES (1)")
    link.assert_same("t")


def test_making_a_slot_holds_no_snapshot_and_is_cancelled_when_given_up(link):
    link.source.run("CREATE PUBLICATION pub")
    with open_transaction(link.source):
        link.create()
        link.source.until(f"SELECT count(*) = 1 {WALSENDERS} AND wait_event = 'transactionid'")
        worker = "SELECT backend_xmin IS NULL FROM pg_stat_activity JOIN inflow.subscriptions USING (pid)"
        assert link.target.value(worker) is True
        link.call("drop_subscription")
        link.source.until(f"SELECT count(*) = 0 {WALSENDERS}")
        assert slots(link.source) == []


def test_copies_that_time_out_leave_no_slots(link):
    link.both(TABLE)
    link.start()
    link.target.server.reload(wal_receiver_timeout="200ms")
    try:
        with open_transaction(link.source):
            link.call("resync_table", "t")
            link.target.until("SELECT error_message ~ 'has not answered' FROM inflow.tables")
            link.call("disable_subscription")
            eventually(lambda: slots(link.source) == [link.name])
    finally:
        link.target.server.reload(wal_receiver_timeout="1min")


@pytest.mark.parametrize(
    "call", ["SELECT inflow.wait_until_current(%s)", "SELECT * FROM inflow.wait_for_lsn(%s, 'FF/0')"]
)
def test_waiting_does_not_block_a_concurrent_reindex(link, call):
    link.both(TABLE)
    link.target.run("CREATE TABLE other (id int PRIMARY KEY)")
    link.source.run("CREATE PUBLICATION pub FOR ALL TABLES")
    with open_transaction(link.source), link.target.connect() as session, ThreadPoolExecutor() as pool:
        link.create()
        waiting = pool.submit(session.execute, call, [link.name])
        link.target.until(
            f"SELECT wait_event = 'Extension' FROM pg_stat_activity WHERE pid = {session.info.backend_pid}"
        )
        link.target.run("SET lock_timeout = '30s'", "REINDEX TABLE CONCURRENTLY other")
        session.cancel()
        assert isinstance(waiting.exception(), psycopg.errors.QueryCanceled)


def test_a_statement_that_waits_and_reads_keeps_its_snapshot(link):
    link.both(TABLE)
    link.start()
    with link.target.connect() as session, ThreadPoolExecutor() as pool:
        with open_transaction(link.target, "LOCK t IN SHARE MODE"):
            link.source.run("INSERT INTO t VALUES (1)")
            query = "SELECT inflow.wait_until_current(%s), (SELECT count(*) FROM t)"
            waiting = pool.submit(session.execute, query, [link.name])
            activity = f"FROM pg_stat_activity WHERE pid = {session.info.backend_pid}"
            link.target.until(f"SELECT wait_event = 'Extension' AND backend_xmin IS NOT NULL {activity}")
        assert waiting.result().fetchone()[1] == 0


def test_figures_stay_fresh_while_blocked_and_known_while_idle(new_link):
    idle, blocked = new_link(), new_link()
    for link in (idle, blocked):
        link.both(TABLE)
        link.start()
    with open_transaction(blocked.target, "LOCK t"):
        blocked.source.run("INSERT INTO t VALUES (1)")
        blocked.until("blocked_by <> '{}'")
        blocked.source.run("INSERT INTO t SELECT generate_series(2, 20000)")
        blocked.until("lag > '0' AND lag_bytes > 1e6 AND slot_retained_bytes > 1e6")
        assert idle.status("num_nulls(lag, lag_bytes, slot_retained_bytes)") == 0
    blocked.until("lag_bytes < 1e6")


def test_as_a_synchronous_standby_it_does_not_answer_its_own_commits(new_server):
    server = new_server()
    link = Link(server.new_database(), server.new_database())
    link.both(TABLE)
    link.source.run("CREATE TABLE unpublished (n int)")
    link.start("FOR TABLE t")
    link.call("disable_subscription")
    server.reload(synchronous_standby_names=link.name)
    link.target.run("SET synchronous_commit = local", link.statement("enable_subscription"))
    link.source.until("SELECT sync_state = 'sync' FROM pg_stat_replication WHERE application_name !~ 'pg_inflow'")
    next_xid = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::int8"
    before = link.source.value(next_xid)
    link.source.run("SET statement_timeout = '60s'", one_by_one(20, "INSERT INTO unpublished VALUES (i)"))
    # Each of these is a chance for the worker to run away.
    for _ in range(50):
        link.status("state")
    assert link.source.value(next_xid) - before < 80
    server.reload(synchronous_standby_names="")


@pytest.mark.parametrize("function", ["pg_terminate_backend", "pg_cancel_backend"])
def test_nothing_is_confirmed_that_our_synchronous_standby_lacks(new_server, provider, function):
    link = Link(provider.new_database(), new_server().new_database())
    link.both(TABLE)
    link.start(synchronous_commit="on")
    waiting = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'pg_inflow worker' AND wait_event = 'SyncRep'"
    link.target.server.reload(synchronous_standby_names="absent")
    before = link.source.value("INSERT INTO t VALUES (1) RETURNING pg_current_wal_insert_lsn()")
    link.target.run(f"SELECT {function}({link.target.until(waiting)})")
    link.target.until("SELECT count(*) = 1 FROM t")
    link.target.until(waiting)
    confirmed = f"SELECT confirmed_flush_lsn > '{before}' FROM pg_replication_slots WHERE slot_name = '{link.name}'"
    assert link.source.value(confirmed) is False
    link.target.server.reload(synchronous_standby_names="")
    link.source.until(confirmed)
    link.call("drop_subscription")
