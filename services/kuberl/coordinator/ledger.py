"""The ledger: which groups are open, when each is due, and when a batch may be sealed. A pure state machine.

A group is admitted, then finished or dropped; a finished one is sealed into a batch. Staleness is bounded at both
ends: a group is admitted only if a step within its bound has room for it, and no batch is sealed that would take
that room away. So the trainer waits for a slow group, and nothing is thrown away for being late.
"""

import itertools
from collections.abc import Hashable
from typing import Generic, TypeVar

G = TypeVar("G", bound=Hashable)


class Ledger(Generic[G]):
    def __init__(self, batch_size: int, max_staleness: int, next_step: int, last_step: int) -> None:
        self.next_step, self.last_step = next_step, last_step
        self.version: int | None = None  # the newest that has been published
        self._batch_size = batch_size
        self._max_staleness = max_staleness
        self._due: dict[G, int] = {}  # oldest first, which is also by due step
        self._finished: set[G] = set()

    def __len__(self) -> int:
        """The open groups, finished or not."""
        return len(self._due)

    def publish(self, version: int) -> None:
        self.version = max(version, self.version or 0)

    def has_room(self) -> bool:
        return self.version is not None and len(self) < self._batch_size * (self._next_due() - self.next_step + 1)

    def admit(self, group: G) -> int:
        """Returns the oldest version that may serve the group."""
        assert self.version is not None and self.has_room() and group not in self._due
        self._due[group] = self._next_due()
        return self.version

    def finish(self, group: G) -> None:
        assert group in self._due
        self._finished.add(group)

    def drop(self, group: G) -> None:
        """A group with nothing to train frees its place at once."""
        del self._due[group]

    def seal(self, *, data_ran_out: bool) -> list[G] | None:
        """The groups of the next step, or None if it must wait. It is short, even empty, only at the data's end."""
        short = len(self._finished) < self._batch_size
        if self.next_step > self.last_step or (short and not (data_ran_out and len(self._finished) == len(self))):
            return None
        batch = list(itertools.islice((group for group in self._due if group in self._finished), self._batch_size))
        chosen = set(batch)
        others = (due for group, due in self._due.items() if group not in chosen)
        if any(count > self._batch_size * (due - self.next_step) for count, due in enumerate(others, 1)):
            return None
        for group in batch:
            del self._due[group]
        self._finished -= chosen
        self.next_step += 1
        return batch

    def _next_due(self) -> int:
        return min((self.version or 0) + self._max_staleness + 1, self.last_step)
