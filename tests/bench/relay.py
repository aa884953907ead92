"""Passes TCP connections on with a delay, until its input ends. Not every kernel can delay packets itself.

Usage: relay.py PORT PROVIDER_ADDRESS ROUND_TRIP_SECONDS
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
import time

# At most this many pieces are on their way in each direction, as a TCP window would have it.
WINDOW, PIECE = 64, 1 << 18


async def pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    pieces: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(WINDOW)

    async def take() -> None:
        with contextlib.suppress(OSError):
            while piece := await reader.read(PIECE):
                await pieces.put((time.monotonic() + delay, piece))
        await pieces.put((0, b""))

    taking = asyncio.create_task(take())
    with contextlib.suppress(OSError):
        while (next_piece := await pieces.get())[1]:
            await asyncio.sleep(next_piece[0] - time.monotonic())
            writer.write(next_piece[1])
            await writer.drain()
    taking.cancel()
    writer.close()


async def main(port: int, provider: str, delay: float) -> None:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(provider, 5432, limit=PIECE)
        await asyncio.gather(pass_on(reader, far_writer, delay), pass_on(far_reader, writer, delay))

    async with await asyncio.start_server(serve, "127.0.0.1", port):
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]) / 2))
