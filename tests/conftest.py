import contextlib

import pytest

from harness import OLD_PG_CONFIG, Link, Server, check_database, check_server, first_alarm

SUBSCRIBER = {"shared_preload_libraries": "pg_inflow", "inflow.max_retry_interval": "300ms"}


@contextlib.contextmanager
def watched(server):
    start = server.log.stat().st_size
    yield server
    log = server.log_text(start)
    print(log[-6000:])
    assert first_alarm(log) is None


def drop_with_subscriptions(database):
    database.run("SELECT inflow.drop_subscription(name) FROM inflow.subscriptions")
    for name in database.column(
        "SELECT subname FROM pg_subscription JOIN pg_database d ON d.oid = subdbid WHERE datname = current_database()"
    ):
        database.run(f"DROP SUBSCRIPTION {name}")
    database.drop()


@pytest.fixture(scope="session")
def provider():
    with Server(logical_decoding_work_mem="64kB") as server:
        yield server


@pytest.fixture(scope="session")
def subscriber():
    with Server(**SUBSCRIBER) as server:
        yield server


@pytest.fixture
def new_link(provider, subscriber):
    """Makes pairs of new databases on the servers that tests share. The subscriber's get amcheck at the end."""
    with contextlib.ExitStack() as databases, watched(subscriber), contextlib.ExitStack() as checks:

        def make(source="TEMPLATE template0", target="TEMPLATE template0"):
            link = Link(provider.new_database(source), subscriber.new_database(target))
            databases.callback(drop_with_subscriptions, link.target)
            checks.callback(check_database, link.target)
            return link

        yield make


@pytest.fixture
def link(new_link):
    return new_link()


@pytest.fixture
def db(link):
    return link.target


@pytest.fixture
def new_server():
    """Starts servers of the test's own, with pg_inflow preloaded. Their databases get amcheck at the end."""
    with contextlib.ExitStack() as stack:

        def start(primary=None, **settings):
            server = stack.enter_context(Server(primary=primary, **SUBSCRIBER | settings))
            stack.enter_context(watched(server))
            stack.callback(check_server, server)
            return server

        yield start


@pytest.fixture
def own_link(new_server):
    """Makes a link between two servers of the test's own."""

    def make(provider=None, subscriber=None):
        return Link(new_server(**provider or {}).new_database(), new_server(**subscriber or {}).new_database())

    return make


@pytest.fixture
def old_link(new_server):
    """Makes a link between two servers of the test's own, of which the provider may be older and has no pg_inflow."""
    with contextlib.ExitStack() as stack:

        def make(provider=None, **subscriber):
            old = stack.enter_context(Server(OLD_PG_CONFIG, **provider or {}))
            return Link(old.new_database(), new_server(**subscriber).new_database())

        yield make
