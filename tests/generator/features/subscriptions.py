"""The subscription, with its options and the server's settings in any combination."""

from __future__ import annotations

from typing import Any

from ..plan import Feature, Plan
from ..script import Script, step
from ..world import Skip, Subscription, World, action

OPTIONS: dict[str, list[Any]] = {
    "format": ["auto", "text", "binary"],
    "streaming": [True, True, True, False],
    "two_phase": [True],
    "origin": ["none", "any"],
    "failover": [True],
    "run_as_owner": [True, False],
    "synchronous_commit": ["on", "local", "off"],
    "group_transactions": [True, False],
    "group_through": ["{triggers,commit_times}", "{triggers,commit_times}", "{triggers}", "{}"],
    "apply_workers": [1, 2, 3, 4],
    "on_conflict": ["error", "apply_remote", "apply_remote", "keep_local", "newest_wins"],
    "on_error": ["retry", "disable", "quarantine"],
    "follow_schema": [True, False],
}
FIRST_VERSION = {"two_phase": 15, "origin": 16, "apply_workers": 16, "failover": 17}
SETTINGS = {"inflow.fast_paths": "off", "inflow.max_copy_workers": "1", "inflow.copy_range_size": "8kB"}
# The provider's and the subscriber's. In each pair, every value that is drawn has the same number on both sides.
ENCODINGS = [
    ("LATIN1", "UTF8"),
    ("UTF8", "LATIN1"),
    ("WIN1252", "WIN1252"),
    ("SQL_ASCII", "SQL_ASCII"),
    ("SQL_ASCII", "WIN1252"),
]


def accepted(options: dict[str, Any], major: int) -> dict[str, Any]:
    """Leaves out what this version lacks. Of two options that cannot be combined, one gets its default."""
    if (options.get("on_conflict"), options.get("origin")) == ("newest_wins", "none") and "two_phase" in options:
        options = options | {"two_phase": False}
    if (options.get("on_error"), options.get("format")) == ("quarantine", "binary"):
        options = options | {"format": "auto"}
    return {name: value for name, value in options.items() if major >= FIRST_VERSION.get(name, 0)}


def usable(world: World, options: dict[str, Any]) -> dict[str, Any]:
    """Also leaves out what needs commit times, if the subscriber has none."""
    options = accepted(options, world.provider.server.major)
    if options.get("on_conflict") == "newest_wins" and not world.subscriber_settings:
        del options["on_conflict"]
    return options


def create(world: World, subscription: Subscription, **options: Any) -> None:
    """Subscribes to the source's publication `pub`, until the end of the seed."""
    options = usable(world, options)
    world.call(subscription, "create_subscription", subscription.source.database.conninfo, "{pub}", **options)
    world.cleanups.append(lambda: world.call(subscription, "drop_subscription"))


@action
def commit_times(world: World) -> None:
    """Takes the subscriber that tracks them. It must be the first step."""
    world.subscriber_settings["track_commit_timestamp"] = "on"


@action
def encodings(world: World, theirs: str, ours: str) -> None:
    """Takes databases in these. It must come before the first table."""
    world.provider.encoding, world.subscriber_encoding = theirs, ours
    world.source = world.provider.session("source")


@action
def configure(world: World, name: str, value: str) -> None:
    def alter_system(clause: str) -> None:
        world.subscriber.admin.run(f"ALTER SYSTEM {clause}")
        world.subscriber.admin.run("SELECT pg_reload_conf()")

    alter_system(f"SET {name} = '{value}'")
    world.cleanups.append(lambda: alter_system(f"RESET {name}"))


@action
def subscribe(world: World, **options: Any) -> None:
    if not world.pairs:
        raise Skip
    world.source.run("CREATE PUBLICATION pub FOR ALL TABLES WITH (publish_via_partition_root)")
    # Without a copy, the rows can end equal only if there are none yet, and the slot is there before the first.
    if any(world.source.value(f"SELECT count(*) FROM {pair.provider_name}") for pair in world.pairs.values()):
        options = {name: value for name, value in options.items() if name not in ("copy_data", "create_slot")}
    if options.get("create_slot") is False:
        two_phase = usable(world, options).get("two_phase", False)
        world.source.run(f"SELECT pg_create_logical_replication_slot('given', 'pgoutput', false, {two_phase})")
        options |= {"slot_name": "given", "copy_data": False}
    missing = [pair for pair in world.pairs.values() if pair.oid is None]
    subscription = Subscription("main", world.source, world.target)
    create(world, subscription, create_tables=bool(missing), **options)
    world.subscriptions["main"] = subscription
    for pair in missing:
        pair.oid = world.target.value("SELECT %s::regclass::oid", [pair.provider_name])
    if options.get("copy_data") is False:
        world.call(subscription, "enable_subscription")
        world.catch_up()


@action
def alter(world: World, name: str, **options: Any) -> None:
    subscription, options = world.subscription(name), usable(world, options)
    if options:
        world.request(subscription, "alter_subscription", **options)


class Settings(Feature):
    suits_built_in = True

    def before_subscribing(self) -> Script:
        script = [step("commit_times")] * self.plan.chance(0.25)
        script += [step("encodings", *self.rng.choice(ENCODINGS))] * self.plan.chance(0.2)
        return script + [step("configure", *setting) for setting in SETTINGS.items() if self.plan.chance(0.1)]


class Subscribing(Feature):
    suits_built_in = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        plan.options |= OPTIONS
        # Binary values of one type are rightly refused for another.
        if any(table.bigint_code for table in plan.tables):
            plan.options["format"] = ["auto", "text"]
        # Triggers fire when a transaction is prepared, and the built-in beside us applies it at its commit.
        if plan.beside_built_in:
            del plan.options["two_phase"]

    def subscribing(self) -> Script:
        rare = {"copy_data": False, "create_slot": False, "enabled": False, "slot_name": "chosen"}
        options = self.plan.draw_options(0.4) | {name: value for name, value in rare.items() if self.plan.chance(0.1)}
        script = [step("subscribe", **options | self.plan.first_options)]
        return script + [step("enable", "main")] * ("enabled" in options) + [step("wait")] * self.plan.chance(0.6)


class Alterations(Feature):
    share, weight, suits_built_in = 0.4, 1, True

    def move(self) -> Script:
        return [step("alter", self.rng.choice(self.plan.subscriptions), **self.plan.draw_options(0.25))]
