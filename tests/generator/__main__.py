"""Runs seeds, or a saved script, on the PostgreSQL that PG_CONFIG names."""

from __future__ import annotations

import argparse
import signal
import sys
import textwrap
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from . import SUITES, Lab, Outcome, Script, draw, parse, play, render, shrink
from .lab import PATIENCE
from .plan import Feature

# Dropped tables bloat the catalogs, and each seed is then slower than the last.
SEEDS_FOR_EACH_LAB = 100


def seed_list(text: str) -> list[int]:
    first, colon, end = text.partition(":")
    return list(range(int(first), int(end)) if colon else map(int, text.split(",")))


def describe(outcome: Outcome) -> str:
    if outcome.failure:
        return f"FAILED, {outcome.failure}: {outcome.detail}"
    return f"stopped for {outcome.excuse}: {outcome.detail}" if outcome.excuse else "equal"


def shrunk(lab: Lab, script: Script, outcome: Outcome, seconds: float) -> tuple[Script, Outcome]:
    outcomes = [outcome]

    def fails(candidate: Script) -> bool:
        # Each try at a stall or a standing error takes all of its patience, so shrinking has less.
        again = play(lab, candidate, PATIENCE / 5)
        if again.failure == outcome.failure:
            outcomes.append(again)
        return again.failure == outcome.failure

    return shrink(script, fails, seconds), outcomes[-1]


def run(seeds: list[int], features: list[type[Feature]], shrink_seconds: float, verbose: bool) -> dict[int, Outcome]:
    # The servers are no children of ours, so only an orderly exit stops them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    outcomes = {}
    with Lab() as lab:
        for seed in seeds:
            script, start = draw(seed, features), time.monotonic()
            outcome = outcomes[seed] = play(lab, script)
            if outcome.failure or verbose:
                print(f"seed {seed}, {time.monotonic() - start:.1f} s: {describe(outcome)}", flush=True)
            if outcome.failure and shrink_seconds:
                script, outcome = shrunk(lab, script, outcome, shrink_seconds)
                print(
                    f"seed {seed}, shrunk: {describe(outcome)}\n{textwrap.indent(render(script), '    ')}", flush=True
                )
    return outcomes


def summarize(outcomes: dict[int, Outcome], seconds: float) -> str:
    excuses = Counter(outcome.excuse for outcome in outcomes.values() if outcome.excuse)
    failures = {seed: outcome.failure for seed, outcome in sorted(outcomes.items()) if outcome.failure}
    total, stopped = len(outcomes), excuses.total()
    lines = [
        f"{total} seeds in {seconds:.0f} s: {total - stopped - len(failures)} ended equal, "
        f"{stopped} ({stopped / total:.0%}) in an error that the script accounts for, and {len(failures)} failed"
    ]
    lines += [f"  stopped for {excuse}: {count}" for excuse, count in excuses.most_common()]
    for kind in sorted(set(failures.values())):
        lines.append(
            f"  failed with {kind}: seeds {', '.join(str(seed) for seed in failures if failures[seed] == kind)}"
        )
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m generator", description=__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "--seeds", type=seed_list, metavar="A:B", help="run the seeds from A up to but not B, or a list as in 3,8"
    )
    what.add_argument("--show", type=int, metavar="SEED", help="print a seed's script")
    what.add_argument("--replay", type=Path, metavar="FILE", help="run a script, and print the servers' logs")
    parser.add_argument("--suite", choices=SUITES, default="general", help="the kind of situations to draw")
    parser.add_argument("--jobs", type=int, default=1, help="processes, each with servers of its own")
    parser.add_argument("--shrink-for", type=float, default=120, metavar="SECONDS", help="the limit for each failure")
    parser.add_argument("--no-shrink", dest="shrink_for", action="store_const", const=0)
    parser.add_argument("--verbose", action="store_true", help="print how each seed ends")
    arguments = parser.parse_args()
    features = SUITES[arguments.suite]

    if arguments.show is not None:
        print(render(draw(arguments.show, features)), end="")
        return 0
    if arguments.replay:
        with Lab() as lab:
            outcome = play(lab, parse(arguments.replay.read_text()), log=print)
        print(describe(outcome))
        return bool(outcome.failure)
    seeds, start = arguments.seeds, time.monotonic()
    if not seeds or arguments.jobs < 1:
        parser.error("it takes at least one seed and one job")
    size = min(SEEDS_FOR_EACH_LAB, -(-len(seeds) // arguments.jobs))
    parts = [seeds[at : at + size] for at in range(0, len(seeds), size)]
    with ProcessPoolExecutor(arguments.jobs) as pool:
        results = pool.map(
            partial(run, features=features, shrink_seconds=arguments.shrink_for, verbose=arguments.verbose), parts
        )
        outcomes = {seed: outcome for result in results for seed, outcome in result.items()}
    print(summarize(outcomes, time.monotonic() - start))
    return any(outcome.failure for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
