"""Backlogs of many small transactions, which several workers share out, and the loss of one worker."""

from __future__ import annotations

from ..plan import Feature, Plan
from ..script import Script, step
from ..world import World, action
from .writes import transaction


@action
def terminate_parallel_worker(world: World) -> None:
    one = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'pg_inflow parallel worker' LIMIT 1"
    world.subscriber.admin.run(f"SELECT pg_terminate_backend(pid) FROM ({one}) AS one")


class SeveralWorkers(Feature):
    share, weight, suits_built_in = 0.3, 1, True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        plan.first_options["apply_workers"] = self.rng.randint(2, 4)

    def move(self) -> Script:
        writes = [transaction(self.plan, may_truncate=False) for _ in range(self.rng.randint(20, 60))]
        loss = [step("terminate_parallel_worker")] * self.plan.chance(0.3)
        return [step("disable", "main"), *writes, step("enable", "main"), *loss]
