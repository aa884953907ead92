"""Processes that end and servers that crash. No step waits first, so a fault meets whatever is under way."""

from __future__ import annotations

from ..plan import Feature
from ..script import Script, step
from ..world import World, action


@action
def terminate_workers(world: World) -> None:
    workers = "backend_type ~ '^pg_inflow' AND backend_type !~ 'launcher'"
    world.subscriber.admin.run(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {workers}")


@action
def terminate_walsenders(world: World) -> None:
    world.provider.admin.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE backend_type = 'walsender'")


@action
def crash(world: World, server: str) -> None:
    (world.provider if server == "provider" else world.subscriber).crash()


class Terminations(Feature):
    share, weight, suits_built_in = 0.4, 1.5, True

    def move(self) -> Script:
        return [step(self.rng.choice(["terminate_workers", "terminate_walsenders"]))]


class Crashes(Feature):
    """They are rare because each costs as much as a whole seed."""

    share, weight, suits_built_in = 0.1, 1, True

    def move(self) -> Script:
        return [step("crash", self.rng.choice(["provider", "subscriber"]))]
