"""Waiting on state that other tasks change."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any


class Changes:
    """A condition variable without a lock, for the tasks of one event loop."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], object], seconds: float | None) -> bool:
        """Waits until `condition` holds, or `seconds` have passed. Returns whether it holds."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._event.wait()
        return bool(condition())


async def first_of(*loops: Coroutine[Any, Any, object]) -> None:
    """Runs loops side by side until one returns or raises, and then cancels the rest."""
    tasks = [asyncio.create_task(loop) for loop in loops]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=5)
