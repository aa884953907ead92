"""Stands between a subscriber and the test's own provider, on a private socket, to damage what passes."""

import contextlib
import os
import shutil
import socket
import struct
import tempfile
import threading

SOCKET = ".s.PGSQL.5432"


class Proxy:
    def __init__(self, database):
        self.upstream = str(database.server.home / SOCKET)
        self.home = tempfile.mkdtemp(prefix="inflow-proxy-")
        self.conninfo = f"host={self.home} dbname={database.name} user=postgres"
        # Given the body of each CopyData message from the provider, it returns the body to pass on.
        self.tamper = lambda body: body
        self.pairs, self.silenced = [], set()
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(f"{self.home}/{SOCKET}")
        os.chmod(self.home, 0o755)
        os.chmod(f"{self.home}/{SOCKET}", 0o777)
        self.listener.listen()
        threading.Thread(target=self.accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.cut()
        shutil.rmtree(self.home)

    def cut(self):
        for pair in list(self.pairs):
            self.close(pair)

    def silence(self):
        """The connections that are open now pass nothing more, and stay open."""
        self.silenced.update(self.pairs)

    def close(self, pair):
        with contextlib.suppress(ValueError):
            self.pairs.remove(pair)
        for end in pair:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                pair = (self.listener.accept()[0], socket.socket(socket.AF_UNIX))
                if pair[1].connect_ex(self.upstream):
                    self.close(pair)
                    continue
                self.pairs.append(pair)
                threading.Thread(target=self.pump, args=[pair, self.requests(pair[0]), 1], daemon=True).start()
                threading.Thread(target=self.pump, args=[pair, self.answers(pair[1]), 0], daemon=True).start()

    def pump(self, pair, pieces, to):
        with contextlib.suppress(OSError):
            for piece in pieces:
                if pair not in self.silenced:
                    pair[to].sendall(piece)
        # The subscriber must notice a silence by itself.
        if pair not in self.silenced or to == 1:
            self.close(pair)

    def requests(self, end):
        return iter(lambda: end.recv(65536), b"")

    def answers(self, end):
        with end.makefile("rb") as stream:
            while len(header := stream.read(5)) == 5:
                body = stream.read(struct.unpack(">I", header[1:])[0] - 4)
                if header[:1] == b"d":
                    body = self.tamper(body)
                yield header[:1] + struct.pack(">I", len(body) + 4) + body
