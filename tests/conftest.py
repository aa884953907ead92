import contextlib
import re

import pytest

from harness import Link, Server

# What a sound server never logs. The tests kill with signal 9 only. The built-in worker has leaks of its own.
ALARMS = re.compile(
    r"^(?!.*\] logical replication [a-z ]*worker WARNING)"
    r".*(terminated by signal (?!9)|TRAP:|PANIC:|leak|was not closed|still active|non-empty SPI).*",
    re.MULTILINE,
)
SUBSCRIBER = {"shared_preload_libraries": "pg_inflow", "inflow.max_retry_interval": "300ms"}


@contextlib.contextmanager
def watched(server):
    start = len(server.log_text())
    yield server
    log = server.log_text()[start:]
    print(log[-6000:])
    assert not ALARMS.search(log), ALARMS.search(log)[0]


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
    """Makes pairs of new databases on the servers that tests share."""
    links = []

    def make(source="TEMPLATE template0", target="TEMPLATE template0"):
        links.append(Link(provider.new_database(source), subscriber.new_database(target)))
        return links[-1]

    with watched(subscriber):
        yield make
    for link in links:
        link.target.run("SELECT inflow.drop_subscription(name) FROM inflow.subscriptions")
        for name in link.target.column(
            "SELECT subname FROM pg_subscription JOIN pg_database d ON d.oid = subdbid WHERE datname = current_database()"
        ):
            link.target.run(f"DROP SUBSCRIPTION {name}")
        link.target.drop()


@pytest.fixture
def link(new_link):
    return new_link()


@pytest.fixture
def db(link):
    return link.target


@pytest.fixture
def new_server():
    """Starts servers of the test's own, with pg_inflow preloaded."""
    with contextlib.ExitStack() as stack:

        def start(primary=None, **settings):
            server = stack.enter_context(Server(primary=primary, **SUBSCRIBER | settings))
            return stack.enter_context(watched(server))

        yield start


@pytest.fixture
def own_link(new_server):
    """Makes a link between two servers of the test's own."""

    def make(provider=None, subscriber=None):
        return Link(new_server(**provider or {}).new_database(), new_server(**subscriber or {}).new_database())

    return make
