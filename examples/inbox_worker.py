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


def work_once(connection: Connection, handle: Handler) -> int:
    """Handles one batch. What `handle` writes here commits together with the acknowledgement."""
    with connection.transaction():
        events = connection.execute("SELECT * FROM inflow.claim_events(100)").fetchall()
        handled = []
        for event in events:
            try:
                with connection.transaction():
                    handle(connection, event)
                handled.append(event["id"])
            except Exception as error:
                connection.execute("SELECT inflow.fail_event(%s, %s)", [event["id"], repr(error)])
        connection.execute("SELECT inflow.ack_events(%s::bigint[])", [handled])
    return len(events)


def serve(conninfo: str, handle: Handler, stop: threading.Event) -> None:
    """Works until `stop` is set, and finishes the batch in hand."""
    while not stop.is_set():
        try:
            with psycopg.connect(conninfo, autocommit=True, row_factory=dict_row) as connection:
                # Listening comes first, so that no commit falls between a claim and the wait.
                connection.execute("LISTEN inflow_inbox")
                while not stop.is_set():
                    if work_once(connection, handle) == 0:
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
