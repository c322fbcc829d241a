"""Stopping the job when too many episodes cannot be scored."""

from collections import deque
from collections.abc import Iterable

from kuberl.episodes import Episode
from kuberl.errors import JobError


class FailureWatch:
    """The share of failed episodes in a sliding window."""

    def __init__(self, max_fraction: float, window: int) -> None:
        self._max_fraction = max_fraction
        self._recent: deque[str | None] = deque(maxlen=window)

    def add(self, episodes: Iterable[Episode]) -> None:
        self._recent.extend(episode.error for episode in episodes)

    def check(self, *, expected: int = 0) -> None:
        """Failures tend to come back first, so they are counted against at least `expected` episodes."""
        errors = [error for error in self._recent if error is not None]
        if len(errors) > self._max_fraction * max(len(self._recent), expected):
            same = errors[-1].partition(": ")[2] == errors[0].partition(": ")[2]
            last = "" if same else f"\nThe last:\n{errors[-1]}"
            raise JobError(
                f"{len(errors)} of the last {len(self._recent)} episodes failed, which is over "
                f"training.maxFailedFraction ({self._max_fraction:g}). The first error:\n{errors[0]}{last}"
            )
