"""Small helpers that several test files use."""

import collections
import contextlib
import itertools
import re
import threading
import uuid
from pathlib import Path

import psycopg
import pytest

ROOT = Path(__file__).parent.parent
TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text)"
SWAP = "ALTER TABLE t RENAME TO x; ALTER TABLE u RENAME TO t; ALTER TABLE x RENAME TO u"
MEMBERS = "FROM pg_depend WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'pg_inflow')"
Notice = collections.namedtuple("Notice", "severity message hint")
_roles = itertools.count()


@contextlib.contextmanager
def fails(sqlstate, pattern=""):
    """The block raises this SQLSTATE, with `pattern` in the error's message, detail or hint."""
    with pytest.raises(psycopg.Error) as caught:
        yield caught
    assert caught.value.sqlstate == sqlstate and re.search(pattern, str(caught.value), re.DOTALL), caught.value


def notices(session):
    """A list that gains the severity, message and hint of each notice and warning that the session gets."""
    heard = []
    session.add_notice_handler(lambda it: heard.append(Notice(it.severity, it.message_primary, it.message_hint)))
    return heard


def needs(major, *databases):
    if min(database.server.major for database in databases) < major:
        pytest.skip(f"needs PostgreSQL {major}")


def one_by_one(count, statement):
    """`statement` in a transaction of its own for each `i` from 1 to `count`."""
    return f"DO $$ BEGIN FOR i IN 1..{count} LOOP {statement}; COMMIT; END LOOP; END $$"


def through_index(database, table, order):
    """Counts the rows that the table's index with this order holds."""
    query = f"SELECT count(*) FROM (SELECT FROM {table} ORDER BY {order} OFFSET 0) AS ordered"
    with database.connect() as session:
        session.execute("SET enable_seqscan = off; SET enable_sort = off")
        plan = str(session.execute(f"EXPLAIN {query}").fetchall())
        assert "Index" in plan and "Sort " not in plan.replace("Sort Key", ""), plan
        return session.execute(query).fetchone()[0]


def new_role(database, attributes="LOGIN"):
    name = f"role_{next(_roles)}"
    database.run(f"CREATE ROLE {name} {attributes}")
    return name


def slots(database):
    return database.column("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()")


@contextlib.contextmanager
def repeatedly(*steps):
    """Runs each step over and over in a thread of its own, for the length of the block. A server may be away."""
    stop, errors = threading.Event(), []

    def loop(step):
        while not stop.is_set():
            try:
                step()
            except psycopg.OperationalError:
                stop.wait(0.02)
            except BaseException as error:
                errors.append(error)
                return

    threads = [threading.Thread(target=loop, args=[step]) for step in steps]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]


def crash_points(folder):
    """The names of the steps at which the source in `folder` can be made to crash."""
    texts = [file.read_text() for file in (ROOT / folder).rglob("*.rs")]
    steps = {f"switch_{name}" for text in texts for name in re.findall(r'diary\.note\(\s*"(\w+)"', text)}
    return steps | {name for text in texts for name in re.findall(r'reached\("(\w+)"\)', text)}


def install_release(database, version, library="MODULE_PATHNAME"):
    """Creates the extension from the script that a release shipped."""
    scripts = Path(database.value("SELECT setting FROM pg_config WHERE name = 'SHAREDIR'")) / "extension"
    # Tests that run at once share this directory.
    name = f"saved_{uuid.uuid4().hex}"
    saved = scripts / f"pg_inflow--{name}.sql"
    saved.write_text((ROOT / f"tests/releases/{version}.sql").read_text().replace("MODULE_PATHNAME", library))
    try:
        database.run("DROP EXTENSION IF EXISTS pg_inflow", f"CREATE EXTENSION pg_inflow VERSION '{name}'")
    finally:
        saved.unlink()
    database.run(f"UPDATE pg_extension SET extversion = '{version}' WHERE extname = 'pg_inflow'")
