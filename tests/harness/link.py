"""A provider's database and a subscriber's, and a subscription between them."""

from __future__ import annotations

from typing import Any

from psycopg import sql

from .server import Database


class Link:
    def __init__(self, source: Database, target: Database, name: str | None = None) -> None:
        self.source, self.target, self.name = source, target, name or target.name
        target.as_user("postgres").run("CREATE EXTENSION IF NOT EXISTS pg_inflow")

    def both(self, *statements: str) -> None:
        self.source.run(*statements)
        self.target.run(*statements)

    def statement(self, function: str, *arguments: object, **options: object) -> str:
        given = [sql.quote(value) for value in (self.name, *arguments)]
        given += [f"{name} => {sql.quote(value)}" for name, value in options.items()]
        return f"SELECT * FROM inflow.{function}({', '.join(given)})"

    def call(self, function: str, *arguments: object, **options: object) -> Any:
        """Calls `inflow.<function>` with the subscription's name first."""
        return self.target.value(self.statement(function, *arguments, **options))

    def create(self, connection: str | None = None, publications: str = "{pub}", **options: object) -> None:
        self.call("create_subscription", connection or self.source.conninfo, publications, **options)

    def start(self, publish: str = "FOR ALL TABLES", **options: Any) -> None:
        """Publishes, subscribes and waits."""
        self.source.run(f"CREATE PUBLICATION pub {publish}")
        self.create(**options)
        self.wait()

    def wait(self, **options: object) -> None:
        self.call("wait_until_current", **options)

    def backlog(self, *statements: str) -> None:
        """Runs `statements` on the provider while the subscription is stopped, so that they arrive together."""
        self.call("disable_subscription")
        self.source.run(*statements)
        self.call("enable_subscription")

    def status(self, column: str) -> Any:
        return self.target.value(f"SELECT {column} FROM inflow.subscriptions WHERE name = %s", [self.name])

    def until(self, condition: str) -> Any:
        return self.target.until(f"SELECT {condition} FROM inflow.subscriptions WHERE name = {sql.quote(self.name)}")

    def assert_same(self, *tables: str, columns: str = "t.*") -> None:
        self.wait()
        for table in tables:
            theirs, ours = self.source.digest(table, columns), self.target.digest(table, columns)
            assert theirs == ours, f"{table}: the provider has {theirs}, and the subscriber {ours}"
