"""Draws the script of a seed. It asks no server, so a seed gives the same script on every version."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .schema import Table
from .script import Script

# The share of seeds that keep to what the built-in subscriber can do, and run it beside us.
BESIDE_BUILT_IN = 0.2
# More moves find more for each start of a subscription, and take longer to shrink.
MOVES = range(10, 32)


@dataclass
class Plan:
    """What the features agree on while a script is drawn."""

    rng: random.Random
    beside_built_in: bool
    tables: list[Table] = field(default_factory=list)
    # Tables that come later, and are only written to.
    archives: list[Table] = field(default_factory=list)
    # The values from which each option of a subscription is drawn. A value that is listed twice is twice as likely.
    options: dict[str, list[Any]] = field(default_factory=dict)
    # Options that a feature needs the first subscription to start with.
    first_options: dict[str, Any] = field(default_factory=dict)
    subscriptions: list[str] = field(default_factory=lambda: ["main"])
    # Tables that a feature has to itself, because what it does to them would leave another's rows undefined.
    claimed: dict[str, str] = field(default_factory=dict)

    def chance(self, share: float) -> bool:
        return self.rng.random() < share

    def claim(self, feature: str, candidates: Sequence[Table]) -> Table | None:
        free = [table for table in candidates if table.name not in self.claimed]
        if not free:
            return None
        table = self.rng.choice(free)
        self.claimed[table.name] = feature
        return table

    def draw_options(self, share: float) -> dict[str, Any]:
        return {name: self.rng.choice(values) for name, values in self.options.items() if self.chance(share)}


class Feature:
    """One kind of thing that can happen. A seed has only some, so that each gets far without the others' errors.

    Each method is called for every feature of the seed, in the order of `FEATURES`, before the next method is.
    """

    # The share of seeds that have it.
    share = 1.0
    # How often it is asked for a move, against the others.
    weight = 0.0
    # Whether it can join a seed in which the built-in subscriber must give the same rows and trigger firings.
    suits_built_in = False

    def __init__(self, plan: Plan) -> None:
        """May add tables and options to the plan, or narrow them."""
        self.plan, self.rng = plan, plan.rng

    def before_subscribing(self) -> Script:
        return []

    def subscribing(self) -> Script:
        return []

    def move(self) -> Script:
        return []


def draw(seed: int, kinds: Sequence[type[Feature]]) -> Script:
    rng = random.Random(seed)
    plan = Plan(rng, beside_built_in=rng.random() < BESIDE_BUILT_IN)
    features = [
        kind(plan) for kind in kinds if plan.chance(kind.share) and (kind.suits_built_in or not plan.beside_built_in)
    ]
    script = [step for feature in features for step in feature.before_subscribing()]
    script += [step for feature in features for step in feature.subscribing()]
    for feature in rng.choices(features, [feature.weight for feature in features], k=rng.choice(MOVES)):
        script += feature.move()
    return script
