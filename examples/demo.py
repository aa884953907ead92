"""The whole story on two throwaway servers. Run it with `make demo`."""

from __future__ import annotations

import signal
import sys
import threading

import inbox_worker

from harness import Database, Server

SCHEMA = """
    CREATE TABLE users (id int PRIMARY KEY, name text NOT NULL);
    CREATE TABLE groups (id int PRIMARY KEY, name text NOT NULL);
    CREATE TABLE groups_users (group_id int REFERENCES groups, user_id int REFERENCES users, PRIMARY KEY (group_id, user_id))"""
MEMBERS = """SELECT u.id, u.name, string_agg(g.name, ', ' ORDER BY g.name) AS groups
    FROM users u LEFT JOIN groups_users ON user_id = u.id LEFT JOIN groups g ON g.id = group_id GROUP BY u.id ORDER BY u.id"""
EVENTS = "SELECT id, table_name, operation, old_data, new_data FROM inflow.event_inbox ORDER BY id"


def say(text: str) -> None:
    print(f"\n== {text}\n", flush=True)


def run(side: str, database: Database, *statements: str) -> None:
    for statement in statements:
        print(f"{side}> {statement};", flush=True)
        database.run(statement)


def show(database: Database, query: str) -> None:
    print(database.server.program("psql", "-X", "-c", query, database.conninfo), end="", flush=True)


def story(source: Database, target: Database) -> None:
    source.run(SCHEMA)
    target.run(SCHEMA, "CREATE EXTENSION pg_inflow")
    say("The provider has users and groups, and publishes them.")
    source.run(
        "INSERT INTO users VALUES (1, 'ada'), (2, 'grace')", "INSERT INTO groups VALUES (1, 'staff'), (2, 'admins')"
    )
    source.run("INSERT INTO groups_users VALUES (1, 1)")
    run("provider", source, "CREATE PUBLICATION directory FOR TABLE users, groups, groups_users")

    say("The subscriber asks for an event for each change, and subscribes.")
    wait = "SELECT inflow.wait_until_current('directory')"
    run(
        "subscriber",
        target,
        *(f"SELECT inflow.enable_inbox('{table}')" for table in ("users", "groups", "groups_users")),
    )
    run(
        "subscriber",
        target,
        f"SELECT inflow.create_subscription('directory', '{source.conninfo}', '{{directory}}')",
        wait,
    )

    say("The rows were copied, and the copy made no event.")
    show(target, MEMBERS)
    show(target, EVENTS)

    say("Users change, and join groups.")
    run("provider", source, "UPDATE users SET name = 'Ada' WHERE id = 1", "INSERT INTO users VALUES (3, 'edsger')")
    run(
        "provider",
        source,
        "INSERT INTO groups_users VALUES (1, 3), (2, 2)",
        "DELETE FROM groups_users WHERE user_id = 1",
    )
    run("subscriber", target, wait)

    say("The changes have arrived, each with its event.")
    show(target, MEMBERS)
    show(target, EVENTS)

    say("A worker (examples/inbox_worker.py) drains the inbox.")
    stop = threading.Event()
    worker = threading.Thread(target=inbox_worker.serve, args=[target.conninfo, inbox_worker.print_event, stop])
    worker.start()
    try:
        target.until("SELECT NOT EXISTS (TABLE inflow.event_inbox)")
    finally:
        stop.set()
        worker.join()
    print()
    show(target, "SELECT inbox, pending, dead FROM inflow.inboxes")
    show(target, "SELECT name, state, inserts, updates, deletes, lag_bytes FROM inflow.subscriptions")


def move(old: Database, new: Database) -> None:
    old.run(SCHEMA, "CREATE SEQUENCE tickets", "INSERT INTO users VALUES (1, 'ada')", "SELECT setval('tickets', 41)")
    new.run("CREATE EXTENSION pg_inflow")
    say("Now a whole database moves, into one that is empty.")
    start = f"SELECT inflow.migrate('shop', '{old.conninfo}')"
    run("new", new, start, "SELECT inflow.wait_until_current('shop')")
    run("old", old, "INSERT INTO users VALUES (2, 'grace')")
    show(new, "TABLE inflow.migrations")

    say("One more call makes the new database the live one. The old one is read-only, and follows it.")
    show(new, f"SELECT * FROM inflow.cut_over('shop', fall_back => '{new.conninfo}')")
    run("new", new, "INSERT INTO users VALUES (nextval('tickets'), 'edsger')")
    old.until("SELECT count(*) = 3 FROM users")
    show(old, "SELECT *, current_setting('transaction_read_only') AS read_only FROM users")
    run("new", new, "SELECT inflow.finish_migration('shop')")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Server() as provider, Server(shared_preload_libraries="pg_inflow") as subscriber:
            story(provider.database("postgres"), subscriber.database("postgres"))
            move(provider.new_database(), subscriber.new_database())
    except KeyboardInterrupt:
        sys.exit("Stopped. Both servers are removed.")
    print("Both servers are removed.")
