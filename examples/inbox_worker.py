"""An inbox worker, as an application would write it. Run any number: python inbox_worker.py 'dbname=shop'"""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import psycopg
from psycopg.rows import dict_row

Event = dict[str, Any]
Connection = psycopg.Connection[Event]
Handler = Callable[[Connection, Event], None]

# A notification is only a hint. Retries that come due, and events of a worker that died, send none.
POLL_SECONDS = 1
LEASE = "1 minute"


def work_on(connection: Connection, event: Event, handle: Handler) -> None:
    """What `handle` writes here commits with the acknowledgement, so it happens exactly once.

    What it does elsewhere may be repeated. It should send `event["id"]` along as an idempotency key.
    """
    renew = "SELECT inflow.extend_lease(%(id)s, %(receipt)s, %(lease)s::interval) AS ours"
    acknowledge = "SELECT inflow.ack_events(ARRAY[%(id)s::bigint], receipts => ARRAY[%(receipt)s::bigint]) = 1 AS ours"
    fail = "SELECT inflow.fail_event(%(id)s, %(error)s, receipt => %(receipt)s)"

    def is_ours(call: str) -> bool:
        return connection.execute(call.encode(), event | {"lease": LEASE}).fetchone() == {"ours": True}

    # The events before it in the batch may have used up the lease.
    if not is_ours(renew):
        return
    try:
        with connection.transaction():
            handle(connection, event)
            if not is_ours(acknowledge):
                raise psycopg.Rollback
    except Exception as error:
        connection.execute(fail, event | {"error": repr(error)})


def work_once(connection: Connection, handle: Handler, stop: threading.Event) -> int:
    """Handles one batch. The lease is committed first, so an event that kills the worker uses up its attempts."""
    events = connection.execute("SELECT * FROM inflow.claim_events(100, %s::interval)", [LEASE]).fetchall()
    for event in events:
        if stop.is_set():
            connection.execute("SELECT inflow.release_event(%(id)s, receipt => %(receipt)s)", event)
        else:
            work_on(connection, event, handle)
    return len(events)


def serve(conninfo: str, handle: Handler, stop: threading.Event) -> None:
    """Works until `stop` is set, and then gives back what it has not begun."""
    while not stop.is_set():
        try:
            with psycopg.connect(conninfo, autocommit=True, row_factory=dict_row) as connection:
                # Listening comes first, so that no commit falls between a claim and the wait.
                connection.execute("LISTEN inflow_inbox")
                while not stop.is_set():
                    if work_once(connection, handle, stop) == 0:
                        list(connection.notifies(timeout=POLL_SECONDS, stop_after=1))
        except psycopg.OperationalError as error:
            print(f"connecting again: {error}", file=sys.stderr)
            stop.wait(POLL_SECONDS)


def print_event(_connection: Connection, event: Event) -> None:
    print(event["id"], event["operation"], event["table_name"], event["new_data"] or event["old_data"], flush=True)


if __name__ == "__main__":
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    serve(sys.argv[1] if len(sys.argv) > 1 else "", print_event, stopping)
