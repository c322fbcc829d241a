"""Whose turn it is: the trainer's ranks', or the replicas'.

Each process locks a file of its own while it holds or wants the GPUs. The kernel drops the lock when the process
dies, as it does its GPU memory. So a crash leaves nothing to repair, and the coordinator has no part in it.
"""

import asyncio
import fcntl
from pathlib import Path
from typing import IO

POLL_SECONDS = 0.02


class Turn:
    def __init__(self, folder: Path, side: str, index: int) -> None:
        """`side` is "trainer" or "rollout"."""
        folder.mkdir(parents=True, exist_ok=True)
        self.held = False
        self._folder = folder
        self._side = side
        self._own = (folder / f"{side}-{index}").open("w")

    async def take(self) -> None:
        """If both come at once, the replica steps back. A rank keeps its lock, which asks the replicas to sleep."""
        while not self.held:
            # Another process's look at the file locks it for a moment.
            self.held = _lock(self._own, fcntl.LOCK_EX) and not self.is_wanted()
            if not self.held:
                if self._side == "rollout":
                    self.give_up()
                await asyncio.sleep(POLL_SECONDS)

    def give_up(self) -> None:
        fcntl.flock(self._own, fcntl.LOCK_UN)
        self.held = False

    def is_wanted(self) -> bool:
        """Whether a process of the other side holds the GPUs, or waits for them."""
        return any(map(_is_locked, self._folder.glob("rollout-*" if self._side == "trainer" else "trainer-*")))


def _lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_locked(path: Path) -> bool:
    with path.open() as file:
        return not _lock(file, fcntl.LOCK_SH)
