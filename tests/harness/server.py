"""One server in a temporary directory, on a private socket unless it is told to listen."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import psycopg

T = TypeVar("T")
Row = tuple[Any, ...]

# PostgreSQL refuses to run as root.
SYSTEM_USER = "postgres" if os.geteuid() == 0 else None

SETTINGS = {
    "listen_addresses": "",
    "wal_level": "logical",
    "max_worker_processes": "24",
    "max_replication_slots": "24",
    "max_wal_senders": "24",
    "max_prepared_transactions": "16",
    "wal_retrieve_retry_interval": "10ms",
    "log_line_prefix": "%m [%p] %b ",
    "timezone": "UTC",
    "fsync": "off",
}

# What a sound server never logs. The tests kill with signal 9 only. The built-in worker has leaks of its own.
ALARMS = re.compile(
    r"^(?!.*\] logical replication [a-z ]*worker WARNING)"
    r".*(terminated by signal (?!9)|TRAP:|PANIC:|leak|was not closed|still active|non-empty SPI).*",
    re.MULTILINE,
)


# The tests that suit any provider take this one for theirs.
OLD_PG_CONFIG = os.environ.get("INFLOW_OLD_PG_CONFIG")


def first_alarm(log: str) -> str | None:
    """The first line of `log` that a sound server would not have written."""
    found = ALARMS.search(log)
    return found[0] if found else None


def on_loopback() -> dict[str, str]:
    """The settings for a server that is reached over TCP, on a free port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        return {"listen_addresses": "127.0.0.1", "port": str(free.getsockname()[1])}


def eventually(condition: Callable[[], T], what: str = "the condition holds", seconds: float = 60) -> T:
    """Returns the first true value of `condition`. A server that is restarting counts as false."""
    deadline, pause = time.monotonic() + seconds, 0.005
    while True:
        with contextlib.suppress(psycopg.OperationalError):
            if result := condition():
                return result
        if time.monotonic() > deadline:
            raise TimeoutError(f"not within {seconds:g} s: {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)


class Server:
    def __init__(self, pg_config: str | None = None, primary: Server | None = None, **settings: str) -> None:
        """With `primary`, it is a standby of that server."""
        self.pg_config = pg_config or os.environ["PG_CONFIG"]
        self.bin = Path(subprocess.check_output([self.pg_config, "--bindir"], text=True).strip())
        self.home = Path(tempfile.mkdtemp(prefix="inflow-"))
        self.data, self.log = self.home / "data", self.home / "log"
        self.address = f"host=127.0.0.1 port={settings['port']}" if "port" in settings else f"host={self.home}"
        self._names = itertools.count()
        if SYSTEM_USER:
            shutil.chown(self.home, SYSTEM_USER)
        if primary:
            source = primary.database("postgres").conninfo
            self.program("pg_basebackup", "-D", self.data, "-d", source, "-R", "-c", "fast", "-N")
        else:
            # Checksums are the default from 18, and pg_upgrade needs them alike on both sides.
            options = ("-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--data-checksums", "--no-sync")
            self.program("initdb", "-D", self.data, *options)
        self.major = int((self.data / "PG_VERSION").read_text())
        self.configure(**SETTINGS | {"unix_socket_directories": str(self.home)} | settings)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if (self.data / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self.home)

    def configure(self, **settings: str) -> None:
        """Takes effect at the next start or reload."""
        with (self.data / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def reload(self, **settings: str) -> None:
        self.configure(**settings)
        admin = self.database("postgres")
        before = admin.value("SELECT pg_conf_load_time()")
        admin.run("SELECT pg_reload_conf()")
        eventually(lambda: admin.value("SELECT pg_conf_load_time()") > before)

    def program(self, name: str, *arguments: str | Path) -> str:
        command = [self.bin / name, *arguments]
        done = subprocess.run(command, user=SYSTEM_USER, cwd=self.home, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{name} failed:\n{done.stdout}{done.stderr}{self.log_text()[-2000:]}")
        return done.stdout

    def log_text(self, offset: int = 0) -> str:
        """The log from this byte on."""
        if not self.log.exists():
            return ""
        with self.log.open("rb") as file:
            file.seek(offset)
            return file.read().decode(errors="replace")

    def start(self) -> None:
        self.program("pg_ctl", "-D", self.data, "-l", self.log, "-w", "start")

    def stop(self, mode: str = "fast") -> None:
        self.program("pg_ctl", "-D", self.data, "-m", mode, "-w", "stop")

    def restart(self, mode: str = "fast") -> None:
        self.stop(mode)
        self.start()

    def restart_cold(self) -> None:
        """Also has the kernel forget its tables and indexes."""
        self.stop()
        for path in (self.data / "base").glob("*/*"):
            with path.open("rb") as file:
                os.fdatasync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.start()

    def crash(self) -> None:
        """Stops with no checkpoint, which loses the commits that were not written yet, and starts again."""
        self.restart("immediate")

    @property
    def pid(self) -> int:
        return int((self.data / "postmaster.pid").read_text().split()[0])

    def kill(self, pid: int) -> None:
        """Kills one of its processes outright, after which the server restarts them all."""
        os.kill(pid, signal.SIGKILL)

    def database(self, name: str, user: str = "postgres") -> Database:
        return Database(self, name, user)

    def new_database(self, options: str = "TEMPLATE template0") -> Database:
        name = f"db_{os.getpid()}_{self.home.name[-4:].lower()}_{next(self._names)}"
        self.database("postgres").run(f"CREATE DATABASE {name} {options}")
        return self.database(name)


class Database:
    """Each call has a connection of its own, and so outlives a restart."""

    def __init__(self, server: Server, name: str, user: str) -> None:
        self.server, self.name = server, name
        self.conninfo = f"{server.address} dbname={name} user={user}"

    def connect(self) -> psycopg.Connection[Row]:
        return psycopg.connect(self.conninfo, autocommit=True, client_encoding="UTF8", prepare_threshold=None)

    def as_user(self, user: str) -> Database:
        return self.server.database(self.name, user)

    def run(self, *statements: str) -> None:
        """Each of `statements` is a transaction."""
        with self.connect() as connection:
            for statement in statements:
                connection.execute(statement.encode())

    def rows(self, query: str, parameters: Sequence[object] | None = None) -> list[Row]:
        with self.connect() as connection:
            return psycopg.ClientCursor(connection).execute(query.encode(), parameters).fetchall()

    def column(self, query: str, parameters: Sequence[object] | None = None) -> list[Any]:
        return [row[0] for row in self.rows(query, parameters)]

    def value(self, query: str, parameters: Sequence[object] | None = None) -> Any:
        return next(iter(self.column(query, parameters)), None)

    def until(self, query: str, seconds: float = 60) -> Any:
        """Keeps one connection for as long as it lasts, since starting a backend costs more than most queries."""
        with contextlib.ExitStack() as stack:
            connection: psycopg.Connection[Row] | None = None

            def ask() -> Any:
                nonlocal connection
                if connection is None or connection.closed:
                    connection = stack.enter_context(contextlib.closing(self.connect()))
                row = connection.execute(query.encode()).fetchone()
                return row and row[0]

            return eventually(ask, query, seconds)

    def digest(self, table: str, columns: str = "t.*") -> Row:
        """Equal for tables with the same rows."""
        row = f"ROW({columns})::text"
        return self.rows(f"SELECT count(*), sum(('x' || left(md5({row}), 15))::bit(60)::int8) FROM {table} AS t")[0]

    def drop(self) -> None:
        self.server.database("postgres").run(f"DROP DATABASE {self.name} WITH (FORCE)")
