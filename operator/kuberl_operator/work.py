"""The queue of jobs to look at."""

import asyncio
import contextlib

# Namespace and name.
Key = tuple[str, str]


def about(key: Key) -> dict[str, object]:
    """The `extra` of a log line about this job."""
    return {"fields": {"namespace": key[0], "job": key[1]}}


class WorkQueue:
    """A key waits once however often it is added, and only one worker has it at a time."""

    def __init__(self) -> None:
        # Ordered sets. A user's change must not wait behind a resync.
        self._urgent: dict[Key, None] = {}
        self._routine: dict[Key, None] = {}
        self._taken: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._urgent) + len(self._routine) + len(self._taken)

    def add(self, key: Key, *, urgent: bool = False) -> None:
        if urgent:
            self._routine.pop(key, None)
            self._urgent[key] = None
        elif key not in self._urgent:
            self._routine[key] = None
        self._changed.set()

    async def take(self) -> Key:
        while True:
            for waiting in (self._urgent, self._routine):
                if key := next((key for key in waiting if key not in self._taken), None):
                    del waiting[key]
                    self._taken.add(key)
                    return key
            self._changed.clear()
            await self._changed.wait()

    def done(self, key: Key, again_in: float | None) -> None:
        self._taken.remove(key)
        with contextlib.suppress(KeyError):
            self._timers.pop(key).cancel()
        if again_in is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(again_in, self.add, key)
        self._changed.set()
