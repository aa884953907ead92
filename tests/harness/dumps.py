"""Comparing schemas."""

from __future__ import annotations

import re

from .server import Database, Server


def schema_dump(server: Server, database: Database) -> str:
    """The application's schema, by the `pg_dump` of `server`."""
    left_out = ("--no-publications", "--no-subscriptions", "--exclude-schema=inflow")
    script = server.program("pg_dump", "--schema-only", *left_out, database.conninfo)
    # From 18 a NOT NULL has a name, which a rename leaves as it was.
    script = re.sub(r" CONSTRAINT \S+ NOT NULL", " NOT NULL", script)
    noise = re.compile(r"--|\\(un)?restrict|$|.*EXTENSION.* pg_inflow|.* SET \(pg_attver=")
    return "\n".join(line for line in script.splitlines() if not noise.match(line))
