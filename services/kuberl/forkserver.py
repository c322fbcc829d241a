"""Child processes for a process that has threads, and so may not fork."""

import asyncio
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import socket
from multiprocessing.context import ForkServerContext
from typing import Any


def context(module: str) -> ForkServerContext:
    """Children are forked from a fresh process that has imported `module`, and share that import."""
    found = multiprocessing.get_context("forkserver")
    found.set_forkserver_preload([module])
    before = os.environ.get("PYTHONSAFEPATH", "")
    os.environ["PYTHONSAFEPATH"] = "1"  # or a random.py in the working folder would shadow Python's
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        os.environ["PYTHONSAFEPATH"] = before
    return found


class Channel:
    """Pickled messages over a socket pair, whose ends only a process and its child hold."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, end: socket.socket) -> "Channel":
        return cls(*await asyncio.open_connection(sock=end, limit=1 << 22))

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._writer.write(len(data).to_bytes(8) + data)

    async def receive(self) -> Any:
        """Raises EOFError or OSError once the other process has gone."""
        size = int.from_bytes(await self._reader.readexactly(8))
        return pickle.loads(await self._reader.readexactly(size))

    def close(self) -> None:
        self._writer.transport.abort()
