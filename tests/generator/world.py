"""What the steps of one script act on, and what they leave for the oracle."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

import psycopg
from psycopg import sql

from .lab import Lab, Session, Site
from .schema import Table

# An error of these classes is a fault's echo, which the worker gets past by itself.
PASSING = ("08", "40", "57", "55006", "55P03")
# A call may decline in so many words, as long as the rows end right.
DECLINED = ("55000", "55006", "0A000")
# The worker retries every 50 ms, so an error that has stood for this many seconds will not go.
STANDING = 0.4

Action = TypeVar("Action", bound=Callable[..., None])
ACTIONS: dict[str, Callable[..., None]] = {}


def action(function: Action) -> Action:
    """Makes a function of a world into a step of that name.

    Shrinking removes steps and options. So an action must be right whatever came before it: it raises `Skip` if what it
    needs is not there, and does by itself all that keeps the expected rows defined.
    """
    ACTIONS[function.__name__] = function
    return function


class Skip(Exception):
    """The step makes no sense in this world."""


class Failure(Exception):
    """The product is at fault. Shrinking keeps the `kind`."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind, self.detail = kind, detail


@dataclass
class Subscription:
    name: str
    source: Session
    target: Session


@dataclass
class Pair:
    """A local table, and the provider's whose rows it must end with."""

    table: Table
    provider_name: str
    # The local table is known by its OID, because following the schema may rename it.
    oid: int | None = None
    # Further sessions whose table of that name feeds it.
    other_sources: list[Session] = field(default_factory=list)
    # How many rows of another source it must still have, or None once a step was entitled to remove them.
    kept_rows: int | None = None


@dataclass(frozen=True)
class Stop:
    """An error that stands in a view."""

    sqlstate: str
    message: str
    table: str | None = None


@dataclass(frozen=True)
class Excuse:
    """The errors that a step may cause. With `about`, an error must also name one of those tables."""

    sqlstates: Collection[str]
    about: Collection[Pair] = ()

    def covers(self, stop: Stop) -> bool:
        names = [name for pair in self.about for name in (pair.table.name, pair.provider_name)]
        named = any(re.search(rf"\b{name}(?!\d)", f"{stop.table} {stop.message}") for name in names)
        return stop.sqlstate in self.sqlstates and (named or not self.about)


class World:
    def __init__(self, lab: Lab, patience: float) -> None:
        self.lab, self.patience = lab, patience
        self.provider = lab.provider()
        self.provider.encoding = self.subscriber_encoding = "UTF8"
        self.source = self.provider.session("source")
        self.subscriber_settings: dict[str, str] = {}
        self.pairs: dict[str, Pair] = {}
        self.subscriptions: dict[str, Subscription] = {}
        # What the subscriptions of a mapped seed are given.
        self.mapping: object = None
        # Each local trigger's relation and events, and the table that it reads.
        self.triggers: list[tuple[str, str, str]] = []
        # Why an error may stand, by the reason that the summary gives.
        self.excuses: dict[str, Excuse] = {}
        # What the operator does before the end; further checks of the end; and what undoes a step for the next seed.
        self.remedies: list[Callable[[], None]] = []
        self.checks: list[Callable[[], None]] = []
        self.cleanups: list[Callable[[], object]] = []
        self.log_starts = {self.provider: self.provider.server.log.stat().st_size}
        self._numbers = itertools.count()

    @property
    def subscriber(self) -> Site:
        site = self.lab.subscriber(**self.subscriber_settings)
        site.encoding = self.subscriber_encoding
        if site not in self.log_starts:
            self.log_starts[site] = site.server.log.stat().st_size
        return site

    @property
    def target(self) -> Session:
        return self.subscriber.session("target")

    def unused_name(self, prefix: str) -> str:
        return f"{prefix}_{next(self._numbers)}"

    def pair(self, name: str) -> Pair:
        if name not in self.pairs:
            raise Skip
        return self.pairs[name]

    def subscription(self, name: str) -> Subscription:
        if name not in self.subscriptions:
            raise Skip
        return self.subscriptions[name]

    def local_oid(self, pair: Pair) -> str:
        if pair.oid is None:
            raise Skip
        return str(pair.oid)

    def local_name(self, pair: Pair) -> str:
        return str(self.target.value("SELECT %s::oid::regclass::text", [self.local_oid(pair)]))

    def with_present_names(self, statement: str) -> str:
        """A script calls a table by its first name, so that it still runs when a rename is taken out."""
        return re.sub(r"\bt\d+\b", lambda name: self.pair(name[0]).provider_name, statement)

    def has_pending(self) -> bool:
        """Whether a transaction is open or prepared on the provider. A new slot, and so a copy, waits for those."""
        prepared = self.source.value("SELECT count(*) FROM pg_prepared_xacts")
        return bool(prepared) or self.provider.session("source", 1).in_transaction

    def finish_pending(self, verb: str = "COMMIT") -> None:
        if (session := self.provider.session("source", 1)).in_transaction:
            session.run(verb)
        for gid in self.source.column("SELECT gid FROM pg_prepared_xacts ORDER BY prepared"):
            self.source.run(f"{verb} PREPARED '{gid}'")

    def local_prepared(self) -> list[str]:
        return self.target.column("SELECT gid FROM pg_prepared_xacts WHERE database = current_database()")

    def roll_back_local_prepared(self) -> None:
        """A drop or a restart leaves these to the operator, with a warning."""
        for gid in self.local_prepared():
            self.target.run(f"ROLLBACK PREPARED '{gid}'")

    def excuse_for(self, stop: Stop) -> str | None:
        return next((reason for reason, excuse in self.excuses.items() if excuse.covers(stop)), None)

    def may_refuse(self, error: psycopg.Error) -> bool:
        return error.sqlstate in DECLINED or self.excuse_for(Stop(str(error.sqlstate), str(error))) is not None

    def status(self, subscription: Subscription, columns: str) -> tuple[Any, ...]:
        query = f"SELECT {columns} FROM inflow.subscriptions WHERE name = %s"
        return subscription.target.rows(query, [subscription.name])[0]

    def call(self, subscription: Subscription, function: str, *arguments: object, **options: object) -> list[Any]:
        """Calls `inflow.<function>` with the subscription's name first."""
        given = [sql.quote(value) for value in (subscription.name, *arguments)]
        given += [f"{name} => {sql.quote(value)}" for name, value in options.items()]
        try:
            return subscription.target.rows(f"SELECT * FROM inflow.{function}({', '.join(given)})")
        except psycopg.errors.QueryCanceled as error:
            if "statement timeout" in str(error):
                raise Failure("stall", f"{function} did not return") from None
            raise

    def request(self, subscription: Subscription, function: str, *arguments: object, **options: object) -> bool:
        """Like `call`, but the answer is False if the function declines, or fails for a reason that the script gave."""
        try:
            self.call(subscription, function, *arguments, **options)
        except psycopg.Error as error:
            if self.may_refuse(error):
                return False
            raise
        return True

    def reaches_provider(self, subscription: Subscription, seconds: float) -> bool:
        try:
            self.call(subscription, "wait_until_current", timeout=f"{seconds:.3f} s", allow_quarantined=True)
        except (psycopg.errors.QueryCanceled, psycopg.errors.ObjectNotInPrerequisiteState):
            return False
        return True

    def settle(self, subscription: Subscription, standing: float = STANDING, pause: float = 0.1) -> Stop | None:
        """Waits until the subscription is current, or an error stands. To be neither in time is a failure."""
        start = time.monotonic()
        first_seen: dict[str, float] = {}
        while not self.reaches_provider(subscription, pause):
            now, pause = time.monotonic(), min(pause * 1.5, 2)
            enabled, state, sqlstate, message, table = self.status(
                subscription, "enabled, state, error_sqlstate, error_message, error_table::text"
            )
            overdue = now - start > self.patience
            if sqlstate is None:
                if overdue or not enabled:
                    raise Failure("stall", f"{subscription.name} is {state}, not current, and shows no error")
                continue
            stop = Stop(sqlstate, message, table)
            # An error with no excuse fails the seed, so it gets longer to go: its cause may just have been removed.
            limit = standing if self.excuse_for(stop) else self.patience / 5
            has_stood = now - first_seen.setdefault(sqlstate, now) >= limit and not sqlstate.startswith(PASSING)
            if overdue or has_stood or not enabled:
                return stop
        return None

    def catch_up(self) -> bool:
        """Gives the subscriptions time. Returns whether they now have every change, with none in quarantine."""
        current = True
        for subscription in self.subscriptions.values():
            if not self.status(subscription, "enabled")[0]:
                current = False
            elif self.has_pending():
                self.reaches_provider(subscription, 0.1)
                current = False
            elif stop := self.settle(subscription, standing=0):
                if self.status(subscription, "enabled")[0]:
                    self.judge(stop)
                current = False
            else:
                current &= self.status(subscription, "quarantined")[0] == 0
        return current

    def judge(self, stop: Stop) -> str:
        """The reason that the script gave for this error."""
        if reason := self.excuse_for(stop):
            return reason
        raise Failure(f"needless error {stop.sqlstate}", stop.message)
