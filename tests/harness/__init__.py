"""Throwaway PostgreSQL servers, for the tests, the benchmark and the demo."""

from .amcheck import Corruption, check_database, check_server
from .dumps import schema_dump
from .link import Link
from .server import OLD_PG_CONFIG, Database, Server, eventually, first_alarm, on_loopback

__all__ = [
    "OLD_PG_CONFIG",
    "Corruption",
    "Database",
    "Link",
    "Server",
    "check_database",
    "check_server",
    "first_alarm",
    "eventually",
    "on_loopback",
    "schema_dump",
]
