"""Generates whole situations, plays them on real servers, and judges how they end.

A seed gives a script (`plan`), which is plain data (`script`). Its steps act on a `world`, on servers that all seeds
share (`lab`). The `oracle` judges the end, and `shrink` cuts a failing script down. Each of the `features` brings its
own steps, and its part of the drawing.
"""

from .features import FEATURES, MIGRATION_FEATURES, MOVE_FEATURES, SUITES
from .lab import Lab
from .oracle import Outcome, play
from .plan import draw
from .script import Script, parse, render
from .shrink import shrink

__all__ = [
    "FEATURES",
    "MIGRATION_FEATURES",
    "MOVE_FEATURES",
    "SUITES",
    "Lab",
    "Outcome",
    "Script",
    "draw",
    "parse",
    "play",
    "render",
    "shrink",
]
