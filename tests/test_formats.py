"""When the stream is in binary, and what `slow_because` says."""

import re

import pytest

from support import TABLE, new_role

TYPES = """CREATE EXTENSION citext; CREATE EXTENSION hstore; CREATE TYPE mood AS ENUM ('calm', 'très gai');
    CREATE DOMAIN known AS mood NOT NULL; CREATE DOMAIN amount AS int; CREATE DOMAIN count AS amount"""


def formats(link):
    """That of each stream so far."""
    pattern = f'subscription "{link.name}" streams from slot .* in (binary|text)'
    return re.findall(pattern, link.target.server.log_text())


def slow_because(database, table="t"):
    return database.value("SELECT slow_because FROM inflow.tables WHERE relation = %s::regclass", [table])


@pytest.mark.parametrize(
    "columns, last",
    [
        (
            [
                ("mood", "mood", "très gai"),
                ("known", "mood", "calm"),
                ("mood", "text", "très gai"),
                ("varchar", "known", "calm"),
                ("mood[]", "mood[]", '[0:1]={"très gai",NULL}'),
                ("citext", "citext", "Été"),
                ("count", "int", "7"),
            ],
            "binary",
        ),
        ([("hstore", "hstore", '"a"=>"b"')], "text"),
        ([("count", "text", "1633837924")], "text"),
        ([("citext", "int", "1234")], "text"),
        ([("mood[]", "text[]", "{calm}")], "text"),
    ],
)
def test_the_stream_stays_in_binary_where_that_gives_the_same_values(link, columns, last):
    link.both(TYPES)
    for side, database in enumerate([link.source, link.target]):
        database.run(f"CREATE TABLE t ({', '.join(f'c{n} {column[side]}' for n, column in enumerate(columns))})")
    link.start()
    link.source.run(f"INSERT INTO t VALUES ({', '.join(repr(value) for _, _, value in columns)})")
    link.assert_same("t")
    assert formats(link)[-1] == last and link.status("errors + group_retries") == 0
    assert slow_because(link.target) == (
        None if last == "binary" else "a column of public.t may read binary differently, so the stream is in text"
    )


def test_an_enum_that_is_made_later_is_learnt_and_one_that_is_not_is_no_enum(link):
    link.both("CREATE TYPE first AS ENUM ('a'); CREATE TABLE t (id first PRIMARY KEY)")
    link.start()
    link.source.run("INSERT INTO t VALUES ('a')")
    link.wait()
    later = "CREATE TYPE second AS ENUM ('b'); ALTER TABLE t ADD v second"
    link.target.run(later)
    link.source.run(later, "UPDATE t SET v = 'b'")
    link.assert_same("t")
    assert formats(link) == ["binary"]

    link.target.run("CREATE TYPE third AS ENUM ('(c)'); ALTER TABLE t ADD w third")
    link.source.run("CREATE TYPE third AS (word text); ALTER TABLE t ADD w third", "UPDATE t SET w = '(c)'")
    link.assert_same("t")
    assert formats(link) == ["binary", "text"] and link.status("errors") == 0


def test_the_quarantine_makes_the_stream_text_only_while_it_holds_something(link):
    link.both("CREATE TABLE t (id int PRIMARY KEY, n int)")
    link.target.run("ALTER TABLE t ADD CONSTRAINT picky CHECK (n < 100)")
    link.start(on_error="quarantine")
    link.source.run("INSERT INTO t VALUES (1, 1)")
    link.wait()
    assert formats(link) == ["binary"] and slow_because(link.target) is None

    link.source.run("INSERT INTO t VALUES (2, 500)", "UPDATE t SET n = 2 WHERE id = 1")
    link.wait(allow_quarantined=True)
    assert link.target.column("SELECT changes -> 0 -> 'new' FROM inflow.quarantine") == [{"id": "2", "n": "500"}]
    assert "quarantine" in slow_because(link.target) and link.status("errors") == 1

    link.target.run("ALTER TABLE t DROP CONSTRAINT picky, ALTER n TYPE bigint")
    link.call("replay_quarantined")
    link.target.until("SELECT slow_because IS NULL FROM inflow.tables")
    link.assert_same("t")
    assert formats(link) == ["binary", "text", "binary"]


def test_slow_because_names_the_code_that_runs_and_the_options(link):
    link.both(TABLE, "CREATE TABLE other (id int)")
    link.start()
    link.target.run(
        """SELECT inflow.enable_inbox('t');
        CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER audit AFTER UPDATE OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION nothing()"""
    )
    assert slow_because(link.target) is None
    link.target.run("ALTER TABLE t ENABLE REPLICA TRIGGER audit")
    assert re.match("a trigger fires on UPDATE, DELETE, .*group_through", slow_because(link.target))
    assert slow_because(link.target, "other") is None

    link.target.run("CREATE FUNCTION one() RETURNS int LANGUAGE sql AS 'SELECT 1'")
    link.target.run("ALTER TABLE other ALTER id SET DEFAULT one()")
    link.call("alter_subscription", group_through="{triggers}", group_transactions=False, format="text")
    monitor = link.target.as_user(new_role(link.target, "LOGIN IN ROLE pg_monitor"))
    assert slow_because(monitor, "other").split("; ") == [
        "a default, check, domain or index may call a function that reads tables, so rows are written one by one",
        "group_transactions is off",
        "format is 'text', so the stream is in text",
    ]
    with link.target.connect() as session, session.transaction():
        session.execute("LOCK other")
        assert slow_because(monitor, "other").startswith("group_transactions")
    id = link.target.value("SELECT id FROM inflow.subscription_config")
    assert link.target.as_user(new_role(link.target)).value("SELECT inflow.slow_because(%s, 't')", [id]) is None
