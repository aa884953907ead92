"""What keeps a worker from running shows in the view, and the subscription goes on once it is gone."""

import copy

from harness import Link, eventually
from support import TABLE, new_role


def assert_shows(link, sqlstate, message, hint):
    link.until(
        f"state = 'retrying' AND error_sqlstate = '{sqlstate}' AND error_message ~ '{message}' AND error_hint ~ '{hint}'"
    )


def assert_goes_on(link):
    link.source.run("INSERT INTO t SELECT count(*) FROM t")
    link.assert_same("t")
    link.until("state = 'streaming' AND error_message IS NULL")


def started(link):
    link.both(TABLE)
    link.start()
    return link


def test_an_owner_who_cannot_connect(link):
    started(link)
    owner = new_role(link.target, "SUPERUSER LOGIN")
    link.call("alter_subscription", owner=owner, enabled=False)
    link.target.run(f"ALTER ROLE {owner} NOLOGIN")
    link.call("enable_subscription")
    assert_shows(link, "28000", f"{owner}. is not permitted to log in", "LOGIN")
    assert link.status("error_at BETWEEN now() - interval '1 minute' AND now() + interval '1 minute'")
    id = link.target.value("SELECT id FROM inflow.subscription_config")
    assert link.target.as_user(new_role(link.target)).rows("SELECT inflow.worker_failure(%s)", [id]) == []

    link.target.run(f"REVOKE CONNECT ON DATABASE {link.name} FROM PUBLIC", f"ALTER ROLE {owner} NOSUPERUSER LOGIN")
    assert_shows(link, "42501", "permission denied for database", "CONNECT")
    link.target.run(f"ALTER ROLE {owner} SUPERUSER")
    assert_goes_on(link)


def test_a_copier_that_cannot_connect(link):
    started(link)
    owner = new_role(link.target, "SUPERUSER LOGIN")
    link.call("alter_subscription", owner=owner)
    link.wait()
    link.target.run(f"ALTER ROLE {owner} NOLOGIN")
    link.call("resync_table", "t")
    assert_shows(link, "28000", "not permitted to log in", "LOGIN")
    link.target.run(f"ALTER ROLE {owner} LOGIN")
    assert_goes_on(link)


def test_a_library_that_does_not_match_the_installed_sql(link):
    started(link)
    version = "UPDATE pg_extension SET extversion = '{}' WHERE extname = 'pg_inflow'"
    installed = link.target.value("SELECT extversion FROM pg_extension WHERE extname = 'pg_inflow'")
    link.target.run(version.format("0.0.1"), "SELECT pg_terminate_backend(pid) FROM inflow.subscriptions")
    assert_shows(link, "55000", "has version 0.0.1", "ALTER EXTENSION")
    link.target.run(version.format(installed))
    assert_goes_on(link)


def test_a_database_that_is_closed_when_the_server_starts(provider, new_server):
    server = new_server()
    link = started(Link(provider.new_database(), server.new_database()))
    admin, alter = server.database("postgres"), f"ALTER DATABASE {link.name} "
    admin.run(alter + "ALLOW_CONNECTIONS false CONNECTION LIMIT 0")
    server.restart()
    admin.until("SELECT pg_read_file('../log') ~ 'worker FATAL: .* is not currently accepting connections'")
    admin.run(alter + "ALLOW_CONNECTIONS true")
    assert_goes_on(link)

    with link.target.connect() as session:
        admin.run(alter + "ALLOW_CONNECTIONS false")
        session.execute("SELECT pg_terminate_backend(pid) FROM inflow.subscriptions")
        shown = "SELECT error_sqlstate = '55000' AND error_hint ~ 'allows connections' FROM inflow.subscriptions"
        eventually(lambda: session.execute(shown).fetchone()[0])
    admin.run(alter + "ALLOW_CONNECTIONS true")
    assert_goes_on(link)
    link.call("drop_subscription")


def test_a_server_that_starts_without_what_subscriptions_need(provider, new_server):
    server = new_server()
    links = [started(Link(provider.new_database(), server.new_database())) for _ in range(2)]

    def restart(**settings):
        server.configure(**settings)
        server.restart()

    restart(shared_preload_libraries="")
    assert_shows(links[0], "55000", "preloaded", "shared_preload_libraries")

    # The built-in launcher takes one. So there is no room for our launcher, and then none for a scout.
    for workers in ("1", "2"):
        restart(shared_preload_libraries="pg_inflow", max_worker_processes=workers)
        assert_shows(links[0], "53400", "no background worker", "max_worker_processes")

    for settings, hint in [
        ({"max_worker_processes": "3"}, "max_worker_processes"),
        ({"max_worker_processes": "8", "inflow.max_subscriptions": "1"}, "inflow.max_subscriptions"),
    ]:
        restart(**settings)
        running = eventually(lambda: next((link for link in links if link.status("state") == "streaming"), None))
        (waiting,) = (link for link in links if link is not running)
        assert_shows(waiting, "53400", "", hint)
    running.call("drop_subscription")
    assert_goes_on(waiting)

    standby = copy.copy(waiting)
    standby.target = new_server(primary=server).database(waiting.name)
    assert_shows(standby, "55000", "standby", "promoted")
    waiting.call("drop_subscription")


def test_a_scout_that_meets_a_lock_keeps_no_other_database_waiting(provider, new_server):
    server = new_server()
    free, locked = (started(Link(provider.new_database(), server.new_database())) for _ in range(2))
    locked.target.run("BEGIN; LOCK inflow.subscription_config; PREPARE TRANSACTION 'in the way'")
    server.restart()
    assert_goes_on(free)
    locked.target.run("COMMIT PREPARED 'in the way'")
    assert_goes_on(locked)
    for link in (free, locked):
        link.call("drop_subscription")
