"""Cuts a failing script down to what the failure needs."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from .script import Script, Step

T = TypeVar("T")


def fewest(items: Sequence[T], fails: Callable[[list[T]], bool]) -> list[T]:
    """Removes halves, then quarters and so on down to single items, from the end, while what is left fails."""
    kept = list(items)
    size = max(len(kept) // 2, 1)
    while size:
        end = len(kept)
        while end > 0:
            start = max(end - size, 0)
            if fails(kept[:start] + kept[end:]):
                del kept[start:end]
            end = start
        size //= 2
    return kept


def simplest(step: Step, fails: Callable[[Step], bool]) -> Step:
    """Removes a step's options, and the statements of a `write`."""
    if step.action == "write" and len(step.arguments) > 1:
        statements = fewest(step.arguments, lambda fewer: bool(fewer) and fails(replace(step, arguments=tuple(fewer))))
        step = replace(step, arguments=tuple(statements))
    options = fewest(list(step.options.items()), lambda fewer: fails(replace(step, options=dict(fewer))))
    return replace(step, options=dict(options))


def shrink(script: Script, fails: Callable[[Script], bool], seconds: float) -> Script:
    """The shortest script that was seen to fail within `seconds`. A race may leave steps that are not needed."""
    deadline = time.monotonic() + seconds

    def fails_in_time(candidate: Script) -> bool:
        return time.monotonic() < deadline and fails(candidate)

    def simplify(script: Script, at: int) -> Step:
        return simplest(script[at], lambda step: fails_in_time([*script[:at], step, *script[at + 1 :]]))

    script = fewest(script, fails_in_time)
    for at in reversed(range(len(script))):
        script[at] = simplify(script, at)
    return fewest(script, fails_in_time)
