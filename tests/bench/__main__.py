"""Times pg_inflow beside its peers, and prints Markdown."""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
from pathlib import Path

from harness import Server

from . import catch_up, chart, consumers, growth, moving, others, workloads
from .catch_up import BINARY, OURS, OURS_WITH_OPTION, TEXT
from .measure import Cost, median_cost
from .network import Site, cable

# WAL files are kept for reuse, as on a server that has been running, so that no engine pays for making them.
SETTINGS = {
    "fsync": "on",
    "shared_buffers": "1GB",
    "min_wal_size": "4GB",
    "max_wal_size": "16GB",
    "checkpoint_timeout": "1h",
}
OTHERS = {
    "latency": others.latency,
    "verify": others.verifying,
    "writer": others.writer,
    "drain": consumers.draining,
    "claim": consumers.claiming,
    "steady": consumers.steady_flow,
    "growth": growth.growth,
    "move": moving.moving,
}
WITH_PGLOGICAL = ("small", "tpcb", "bulk_insert", "bulk_update", "bulk_delete")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*headings: str) -> None:
    print()
    row(*headings)
    row(*["---"] * len(headings))


def shown(cost: Cost) -> str:
    return f"{cost.wall:.2f} / {cost.cpu:.2f}"


def catch_ups(
    provider: Server, subscriber: Server, chosen: list[workloads.Workload], rounds: int, has_goals: bool
) -> dict[str, dict[str, Cost]]:
    results = {}
    table("Workload", OURS, TEXT, BINARY, "Wall" + " (goal)" * has_goals, "CPU", "Peak MB")
    for workload in chosen:
        engines = [OURS, TEXT, BINARY] + [OURS_WITH_OPTION] * bool(workload.also_with)
        costs = results[workload.name] = catch_up.run(provider, subscriber, workload, engines, rounds)
        lines = {
            OURS: (f"`{workload.name}`", workload.goal),
            OURS_WITH_OPTION: (f"…with `{workload.also_with}`", workload.goal_with),
        }
        for engine in filter(costs.__contains__, lines):
            (label, goal), (wall, cpu) = lines[engine], gain(costs, engine)
            verdict = f" ({goal:g}{'' if wall >= goal else ', **missed**'})" if goal and has_goals else ""
            times = (shown(costs[each]) for each in (engine, TEXT, BINARY))
            row(label, *times, f"{wall:.2f}×{verdict}", f"{cpu:.2f}×", f"{costs[engine].megabytes:.0f}")
    return results


def gain(costs: dict[str, Cost], engine: str = OURS) -> tuple[float, float]:
    ours, text, binary = costs[engine], costs[TEXT], costs[BINARY]
    return min(text.wall, binary.wall) / ours.wall, min(text.cpu, binary.cpu) / ours.cpu


def scale(provider: Server, subscriber: Server, parts: list[str], rounds: int) -> None:
    for workload, base in workloads.SCALE:
        if "scale" not in parts and workload.name not in parts:
            continue
        if base:
            usual, cost = catch_up.ours_for_each(provider, subscriber, [base, workload], rounds)
            times = (cost.wall / workload.changes) / (usual.wall / base.changes)
            row(workload.name, f"{times:.2f}× the time for each change; {cost.megabytes:.0f} MB")
        else:
            row(workload.name, f"{catch_up.ours_for_each(provider, subscriber, [workload], 1)[0].megabytes:.0f} MB")


def options(provider: Server, subscriber: Server, parts: list[str], rounds: int) -> None:
    for workload in workloads.OPTIONS:
        if "options" in parts or workload.name in parts:
            plain, other = catch_up.run(provider, subscriber, workload, [OURS, OURS_WITH_OPTION], rounds).values()
            row(
                workload.name,
                f"{shown(other)}; without the option {shown(plain)}; {other.wall / plain.wall:.2f}× the time",
            )


def main() -> None:
    parts = [workload.name for workload in workloads.MAIN] + ["scale", "options", *OTHERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=parts, help=f"by default all of: {', '.join(parts)}; or one row of scale or options"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="where to draw the ratios, as SVG")
    route = parser.add_mutually_exclusive_group()
    route.add_argument(
        "--unix", action="store_true", help="use a Unix socket, not the cable with TLS, which needs root"
    )
    route.add_argument("--round-trip", type=float, default=0, metavar="MS", help="delay the cable")
    arguments = parser.parse_args()
    library = subprocess.check_output([os.environ["PG_CONFIG"], "--pkglibdir"], text=True).strip()
    chosen = [workload for workload in workloads.MAIN if workload.name in arguments.parts]

    provider = Site(None, None, **SETTINGS)
    subscriber = Site(None, None, shared_preload_libraries="pg_inflow", wal_level="replica", **SETTINGS)
    link = contextlib.nullcontext() if arguments.unix else cable(provider, subscriber, arguments.round_trip / 1000)
    with link, provider, subscriber:
        version = provider.database("postgres").value("SHOW server_version")
        print(
            f"PostgreSQL {version}, {os.cpu_count()} cores. Wall / CPU seconds, the median of {arguments.rounds} rounds."
        )
        results = catch_ups(
            provider, subscriber, chosen, arguments.rounds, not (arguments.unix or arguments.round_trip)
        )
        if arguments.chart:
            arguments.chart.write_text(chart.draw({name: gain(costs) for name, costs in results.items()}))
        table("Measure", "Result")
        scale(provider, subscriber, arguments.parts, min(arguments.rounds, 3))
        options(provider, subscriber, arguments.parts, arguments.rounds)
        for name in filter(arguments.parts.__contains__, OTHERS):
            for label, result in OTHERS[name](provider, subscriber):
                row(label, result)

    if arguments.unix and (Path(library) / "pglogical.so").exists():
        for workload in (each for each in chosen if each.name in WITH_PGLOGICAL):
            cost = median_cost([catch_up.with_pglogical(SETTINGS, workload) for _ in range(arguments.rounds)])
            times = cost.wall / results[workload.name][OURS].wall
            row(f"`{workload.name}` with pglogical", f"{shown(cost)}; ours is {times:.2f}× as fast")


main()
