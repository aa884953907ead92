"""Batches for the least backlog, turned on and off while the subscription runs."""

from __future__ import annotations

from ..plan import Feature, Plan
from ..script import Script, step
from .writes import transaction


class Batches(Feature):
    share, weight, suits_built_in = 0.4, 2, True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        # Each of these keeps a subscription on the stream.
        for option in ("streaming", "two_phase", "failover"):
            plan.options.pop(option, None)

    def before_subscribing(self) -> Script:
        return [step("configure", "inflow.batch_threshold", self.rng.choice(["1kB", "16kB"]))]

    def move(self) -> Script:
        if self.plan.chance(0.25):
            return [step("configure", "inflow.max_batch_wal", self.rng.choice(["0", "256kB", "1GB", "1GB"]))]
        # A new worker looks at once how far behind it is.
        writes = [transaction(self.plan) for _ in range(self.rng.randrange(1, 12))]
        return [step("disable", "main"), *writes, step("enable", "main")]
