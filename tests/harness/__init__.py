"""Throwaway PostgreSQL servers, for the tests, the benchmark and the demo."""

from .link import Link
from .server import Database, Server, eventually, on_loopback

__all__ = ["Database", "Link", "Server", "eventually", "on_loopback"]
