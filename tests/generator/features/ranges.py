"""Tables that are large enough to be copied in ranges, and copies that are broken off."""

from __future__ import annotations

from ..plan import Feature
from ..script import Script, step
from ..world import World, action
from .writes import HUGE


@action
def break_off_copy(world: World) -> None:
    """The next copier that finishes a range ends there. Only a build for tests heeds this."""
    trap = world.subscriber.server.data / "crash_at_after_range"
    trap.write_text("worker")
    world.cleanups.append(lambda: trap.unlink(missing_ok=True))


class LargeTables(Feature):
    share, weight = 0.2, 0.5

    def before_subscribing(self) -> Script:
        rows = f"SELECT i FROM generate_series(100, {99 + 2 * HUGE}) AS i"
        fill = [f"INSERT INTO {it.name} (id) {rows} EXCEPT SELECT id FROM {it.name}" for it in self.plan.tables[:3]]
        settings = [step("configure", name, "8kB") for name in ("inflow.copy_range_size", "inflow.batch_threshold")]
        return [
            *settings,
            step("configure", "inflow.max_copy_workers", self.rng.choice("13")),
            step("write", *fill),
            *self.move(),
        ]

    def move(self) -> Script:
        return [step("break_off_copy")]
