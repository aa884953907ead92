"""Runs a page of the manual as its reader would."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Callable

from harness import Server, eventually
from support import ROOT

STEP = re.compile(r"```sql\n-- On (\w+)\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)


def psql(server: Server, statements: str) -> list[str]:
    options = ["--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", "--pset=footer=off"]
    command = [str(server.bin / "psql"), *options, server.database("shop").conninfo]
    done = subprocess.run(command, input=statements, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [line.rstrip() for line in done.stdout.splitlines() if line]


def follow(page: str, new_server: Callable[[], Server]) -> None:
    text = (ROOT / page).read_text()
    steps = STEP.findall(text)
    assert len(steps) == text.count("```sql") > 0
    servers = {name: new_server() for name in {step[0] for step in steps}}
    for server in servers.values():
        server.database("postgres").run("CREATE DATABASE shop")
    for name, statements, shown in steps:
        statements = re.sub(r"host=(\w+)", lambda host: servers[host[1]].address, statements)
        if not shown:
            psql(servers[name], statements)
            continue
        # A reader takes a moment between two steps, in which changes arrive.
        try:
            eventually(lambda: psql(servers[name], statements) == shown.splitlines(), seconds=20)  # noqa: B023
        except TimeoutError:
            assert psql(servers[name], statements) == shown.splitlines()
