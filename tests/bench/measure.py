"""Wall time, CPU time and memory of a server's processes, from Linux's /proc."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from harness import Database, Server


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float = 0
    megabytes: float = 0


def median_cost(costs: list[Cost]) -> Cost:
    return Cost(*(median(getattr(cost, field) for cost in costs) for field in ("wall", "cpu", "megabytes")))


def children(server: Server) -> list[int]:
    def parent(stat: Path) -> int | None:
        with contextlib.suppress(OSError):
            return int(stat.read_text().rpartition(")")[2].split()[1])
        return None

    postmaster = server.pid
    return [int(stat.parent.name) for stat in Path("/proc").glob("[0-9]*/stat") if parent(stat) == postmaster]


def cpu_of(pid: int) -> float:
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
    return 0


def private_megabytes(pid: int) -> float:
    with contextlib.suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1024
    return 0


def server_cpu(server: Server, but: int) -> float:
    """Of every process that the server has or had, but one."""

    def exited() -> float:
        fields = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")

    # A process that exits in between would be counted in neither sum.
    while True:
        before, running = exited(), sum(cpu_of(pid) for pid in children(server) if pid != but)
        if exited() == before:
            return before + running


def until(database: Database, start: str, done: str) -> Cost:
    """Runs `start`, and polls until `done` is true. The backend that polls is left out of the CPU time."""
    workers = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND backend_type <> 'client backend'"
    with database.connect() as connection:
        own = connection.info.backend_pid
        connection.execute(done.encode(), prepare=False)
        cpu, began, peak, polls = server_cpu(database.server, own), time.monotonic(), 0.0, 0
        connection.execute(start.encode())
        while connection.execute(done.encode()).fetchone() != (True,):
            elapsed, polls = time.monotonic() - began, polls + 1
            if elapsed > 600:
                raise TimeoutError(database.server.log_text()[-2000:])
            if polls % 5 == 0:
                peak = max([peak, *(private_megabytes(pid) for (pid,) in connection.execute(workers))])
            time.sleep(min(0.002 + elapsed / 100, 0.02))
        return Cost(time.monotonic() - began, server_cpu(database.server, own) - cpu, peak)
