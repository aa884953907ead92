"""The calls of an operator, at any moment."""

from __future__ import annotations

import psycopg

from ..plan import Feature
from ..script import Script, step
from ..world import Failure, Pair, Skip, World, action


@action
def wait(world: World) -> None:
    world.catch_up()


@action
def disable(world: World, name: str) -> None:
    world.call(world.subscription(name), "disable_subscription")


@action
def enable(world: World, name: str) -> None:
    world.call(world.subscription(name), "enable_subscription")


@action
def refresh(world: World, name: str) -> None:
    world.request(world.subscription(name), "refresh_subscription")


def copy_again(
    world: World, name: str, pairs: list[Pair], function: str, *arguments: str, delete_extra: bool | None = None
) -> None:
    subscription = world.subscription(name)
    shared = any(pair.other_sources for pair in pairs)
    # A copy that leaves extra rows alone rightly loses a delete that it overtakes.
    keeps = shared or delete_extra is False
    if (shared and delete_extra) or (keeps and (world.excuses or not world.catch_up())):
        raise Skip
    if not keeps:
        for pair in pairs:
            pair.kept_rows = None
    options = {} if delete_extra is None else {"delete_extra": delete_extra}
    if world.request(subscription, function, *arguments, **options) and function == "restart_subscription":
        world.roll_back_local_prepared()
    if keeps:
        world.catch_up()


@action
def resync(world: World, name: str, table: str, delete_extra: bool | None = None) -> None:
    pair = world.pair(table)
    if name != "main" and not pair.other_sources:
        raise Skip
    copy_again(world, name, [pair], "resync_table", world.local_oid(pair), delete_extra=delete_extra)


@action
def restart(world: World, name: str, delete_extra: bool | None = None) -> None:
    copy_again(world, name, list(world.pairs.values()), "restart_subscription", delete_extra=delete_extra)


@action
def verify(world: World, table: str, repair: bool = False) -> None:
    """It may come while the subscription is behind, and must then find no difference either."""
    subscription, pair = world.subscription("main"), world.pair(table)
    may_not_finish = bool(world.excuses) or world.has_pending()
    timeout = 0.3 if may_not_finish else world.patience
    if repair:
        pair.kept_rows = None
    try:
        found = world.call(subscription, "verify", world.local_oid(pair), repair=repair, timeout=f"{timeout} s")
    except psycopg.Error as error:
        if world.may_refuse(error) or (may_not_finish and isinstance(error, psycopg.errors.QueryCanceled)):
            return
        raise
    if not (world.excuses or pair.other_sources or world.status(subscription, "quarantined")[0]) and any(found[0][2:]):
        raise Failure("wrong rows", f"verify finds (missing, extra, different) = {found[0][2:]} in {table}")


@action
def damage_and_repair(world: World, table: str, id: int) -> None:
    subscription, pair = world.subscription("main"), world.pair(table)
    if world.excuses or pair.other_sources or not world.catch_up():
        raise Skip
    local = world.local_name(pair)
    world.target.run(
        f"""DELETE FROM {local} WHERE id = {id}; UPDATE {local} SET code = -10 - id WHERE id = {id + 1};
        INSERT INTO {local} (id) VALUES (-1)"""
    )
    world.call(subscription, "verify", local, repair=True, timeout=f"{world.patience} s")


class Pauses(Feature):
    weight, suits_built_in = 1.5, True

    def move(self) -> Script:
        action = self.rng.choice(["wait"] * 4 + ["disable", "enable", "enable"])
        return [step("wait") if action == "wait" else step(action, self.rng.choice(self.plan.subscriptions))]


class Refreshes(Feature):
    share, weight, suits_built_in = 0.3, 0.7, True

    def move(self) -> Script:
        return [step("refresh", self.rng.choice(self.plan.subscriptions))]


class Recopies(Feature):
    share, weight = 0.45, 1.5

    def move(self) -> Script:
        name = self.rng.choice(self.plan.subscriptions)
        options = {"delete_extra": self.plan.chance(0.5)} if self.plan.chance(0.3) else {}
        if self.plan.chance(0.25):
            return [step("restart", name, **options)]
        return [step("resync", name, self.rng.choice(self.plan.tables).name, **options)]


class Verifications(Feature):
    share, weight = 0.3, 1

    def move(self) -> Script:
        table = self.rng.choice(self.plan.tables).name
        if self.plan.chance(0.4):
            return [step("damage_and_repair", table, self.rng.randrange(4))]
        return [step("verify", table, repair=self.plan.chance(0.6))]
