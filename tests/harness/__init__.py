"""Throwaway PostgreSQL servers, for the tests, the benchmark and the demo."""

from .amcheck import Corruption, check_database, check_server
from .link import Link
from .server import Database, Server, eventually, first_alarm, on_loopback

__all__ = [
    "Corruption",
    "Database",
    "Link",
    "Server",
    "check_database",
    "check_server",
    "first_alarm",
    "eventually",
    "on_loopback",
]
