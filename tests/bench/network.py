"""Two network namespaces joined by a virtual cable, with a server in each and TLS between them. It needs root."""

from __future__ import annotations

import contextlib
import os
import pwd
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from harness import Database, Server
from harness.server import SYSTEM_USER

AS_ROOT = [] if os.geteuid() == 0 else ["sudo"]
# From the range that is reserved for benchmarks. Only the two namespaces can reach them.
PROVIDER_ADDRESS, SUBSCRIBER_ADDRESS = "198.18.0.1", "198.18.0.2"
RELAY_PORT = "6432"


def ip(command: str) -> None:
    subprocess.run([*AS_ROOT, "ip", *command.split()], check=True)


def inside(namespace: str) -> list[str]:
    """What to put before a command, to run it there as the user who runs servers."""
    user = pwd.getpwnam(SYSTEM_USER) if SYSTEM_USER else pwd.getpwuid(os.geteuid())
    return [*AS_ROOT, "nsenter", f"--net=/run/netns/{namespace}", f"-S{user.pw_uid}", f"-G{user.pw_gid}"]


class Site(Server):
    """A server that may stand in a namespace. We ourselves reach it through its Unix socket."""

    namespace: str | None = None
    # How the subscriber reaches it, if not as we do.
    route: str | None = None

    def start(self) -> None:
        prefix = inside(self.namespace) if self.namespace else []
        # libpq looks for certificates in the home directory, and fails if it may not read that.
        command = [*prefix, "env", f"HOME={self.home}", str(self.bin / "pg_ctl")]
        command += ["-D", str(self.data), "-l", str(self.log), "-w", "start"]
        user = None if prefix else SYSTEM_USER
        subprocess.run(command, user=user, cwd=self.home, stdout=subprocess.DEVNULL, check=True)

    def listen_with_tls(self) -> None:
        request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=provider -keyout server.key -out server.crt"
        subprocess.run(["openssl", *request.split()], user=SYSTEM_USER, cwd=self.data, capture_output=True, check=True)
        with (self.data / "pg_hba.conf").open("a") as file:
            file.write(f"hostssl all all {SUBSCRIBER_ADDRESS}/32 trust\n")
        self.configure(listen_addresses=PROVIDER_ADDRESS, ssl="on")
        self.route = f"host={PROVIDER_ADDRESS} sslmode=require"


def conninfo(database: Database) -> str:
    """For the subscriber."""
    route = database.server.route if isinstance(database.server, Site) else None
    return f"{route} dbname={database.name} user=postgres" if route else database.conninfo


@contextlib.contextmanager
def cable(provider: Site, subscriber: Site, round_trip: float) -> Iterator[None]:
    """Enter it before the servers start. With a round trip, in seconds, a relay delays what passes."""
    there, here = provider.namespace, subscriber.namespace = provider.home.name, subscriber.home.name
    with contextlib.ExitStack() as stack:
        for namespace in (there, here):
            ip(f"netns add {namespace}")
            stack.callback(ip, f"netns delete {namespace}")
        ip(f"link add cable netns {there} type veth peer name cable netns {here}")
        for namespace, address in ((there, PROVIDER_ADDRESS), (here, SUBSCRIBER_ADDRESS)):
            ip(f"-n {namespace} address add {address}/30 dev cable")
            ip(f"-n {namespace} link set cable up")
            ip(f"-n {namespace} link set lo up")
        provider.listen_with_tls()
        if round_trip:
            script = [sys.executable, str(Path(__file__).with_name("relay.py"))]
            command = [*AS_ROOT, "ip", "netns", "exec", here, *script, RELAY_PORT, PROVIDER_ADDRESS, str(round_trip)]
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
            provider.route = f"host=127.0.0.1 port={RELAY_PORT} sslmode=require"
        yield
