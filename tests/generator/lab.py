"""The servers, databases and connections that all seeds share, because making them costs more than a seed does."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, Self

import psycopg

from harness import Database, Server

from .schema import KINDS

# No step needs more than a second on an idle machine. The rest is for a busy one.
PATIENCE = 20.0

# Little memory for decoding has a transaction of some hundred rows streamed or spilled.
PROVIDER = {"logical_decoding_work_mem": "64kB", "shared_buffers": "32MB"}
SUBSCRIBER = PROVIDER | {
    "shared_preload_libraries": "pg_inflow",
    "inflow.max_retry_interval": "50ms",
    "deadlock_timeout": "200ms",
}


class Session:
    """A connection that is opened at its first use, and again after `close`."""

    def __init__(self, database: Database, setup: str = "") -> None:
        self.database = database
        self._setup = (
            f"SET statement_timeout = '{2 * PATIENCE}s'; SET client_min_messages = error; SET jit = off; {setup}"
        )
        self._connection: psycopg.Connection[Any] | None = None

    def rows(self, statements: str, parameters: Sequence[object] | None = None) -> list[tuple[Any, ...]]:
        """Runs `statements` in one round trip. An error ends the transaction that they were in."""
        if self._connection is None or self._connection.closed:
            self._connection = self.database.connect()
            self._connection.execute(self._setup.encode())
        try:
            cursor = psycopg.ClientCursor(self._connection).execute(statements.encode(), parameters)
        except psycopg.Error:
            if not self._connection.closed:
                self._connection.rollback()
            raise
        return cursor.fetchall() if cursor.description else []

    def run(self, statements: str) -> None:
        self.rows(statements)

    def column(self, query: str, parameters: Sequence[object] | None = None) -> list[Any]:
        return [row[0] for row in self.rows(query, parameters)]

    def value(self, query: str, parameters: Sequence[object] | None = None) -> Any:
        return next(iter(self.column(query, parameters)), None)

    @property
    def in_transaction(self) -> bool:
        idle = psycopg.pq.TransactionStatus.IDLE
        return self._connection is not None and self._connection.info.transaction_status != idle

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None


class Site:
    """A server, with databases that are made when a seed first asks for them."""

    def __init__(self, server: Server, *, setup: str = "", new_database: str = "") -> None:
        self.server, self._setup, self._new_database = server, setup, new_database
        self.admin = Session(server.database("postgres"))
        self._sessions: dict[tuple[str, int], Session] = {}
        self._used: set[str] = set()
        # That of the databases which the present seed asks for.
        self.encoding = "UTF8"

    def session(self, database: str, number: int = 0) -> Session:
        database += f"_{self.encoding.lower()}" * (self.encoding != "UTF8")
        if (database, 0) not in self._sessions:
            self.admin.run(f"CREATE DATABASE {database} TEMPLATE template0 ENCODING {self.encoding}")
            self.server.database(database).run(f"{KINDS}; {self._new_database}")
        for key in {(database, 0), (database, number)} - self._sessions.keys():
            self._sessions[key] = Session(self.server.database(database), self._setup)
        self._used.add(database)
        return self._sessions[database, number]

    def used(self) -> list[Session]:
        """One session for each database that was asked for since `empty`."""
        return [self._sessions[database, 0] for database in sorted(self._used)]

    def empty(self) -> None:
        for session in self.used():
            names = session.column("SELECT pubname FROM pg_publication")
            drops = "".join(f"DROP PUBLICATION {name}; " for name in names)
            session.run(f"SET LOCAL lock_timeout = 0; {drops} DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        self._used.clear()
        # A crash in a later seed then has only that seed's WAL to replay.
        self.admin.run("CHECKPOINT")

    def disconnect(self) -> None:
        for session in (self.admin, *self._sessions.values()):
            session.close()

    def crash(self) -> None:
        self.server.crash()
        self.disconnect()


class Lab:
    def __init__(self) -> None:
        self._servers = contextlib.ExitStack()
        self._sites: dict[str, Site] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def discard(self) -> None:
        """Removes the servers. The next seed gets new ones."""
        for site in self._sites.values():
            site.disconnect()
        self._sites.clear()
        self._servers.close()

    def provider(self) -> Site:
        # One thread runs all of a script, so a write that meets the lock of a pending one can only give up.
        return self._site("provider", PROVIDER, setup="SET lock_timeout = '30ms'")

    def subscriber(self, **settings: str) -> Site:
        """One server for each combination of `settings`, which are those that need a restart."""
        name = f"subscriber {sorted(settings.items())}"
        return self._site(name, SUBSCRIBER | settings, new_database="CREATE EXTENSION pg_inflow")

    def _site(self, name: str, settings: dict[str, str], **options: str) -> Site:
        if name not in self._sites:
            self._sites[name] = Site(self._servers.enter_context(Server(None, None, **settings)), **options)
        return self._sites[name]
