"""Stopping the job when too many episodes cannot be scored."""

from collections import deque
from collections.abc import Sequence

from kuberl.episodes import Episode
from kuberl.errors import JobError

_FEWEST_GROUPS = 50
_EPISODES_KEPT = 32


class TooManyFailuresError(JobError):
    def __init__(self, message: str, episodes: Sequence[Episode]) -> None:
        super().__init__(message)
        self.episodes = episodes


class FailureWatch:
    """The share of failed episodes in a sliding window."""

    def __init__(self, max_fraction: float, window: int) -> None:
        self._max_fraction = max_fraction
        self._window = window
        self._group_size = 1
        self._recent: deque[Episode | None] = deque(maxlen=window)  # None for one that was scored

    def add(self, group: Sequence[Episode]) -> None:
        self._group_size = len(group)
        self._recent.extend(episode if episode.failed else None for episode in group)

    def check(self, *, expected: int = 0) -> None:
        """Failures tend to come back first, so they are counted against at least `expected` episodes.

        A row that is left out counts once, and against at least fifty groups, or one such row would end a small job.
        """
        failed = list(filter(None, self._recent))
        left_out = {(each.group.task, each.group.row) for each in failed if each.killed}
        share = sum(not each.killed for each in failed) / max(len(self._recent), expected, 1)
        share += len(left_out) / max(self._window // self._group_size, _FEWEST_GROUPS)
        if share > self._max_fraction or len(failed) == self._window:
            errors = [str(each.error) for each in failed]
            same = errors[-1].partition(": ")[2] == errors[0].partition(": ")[2]
            last = "" if same else f"\nThe last:\n{errors[-1]}"
            raise TooManyFailuresError(
                f"{len(errors)} of the last {len(self._recent)} episodes failed, which is over "
                f"training.maxFailedFraction ({self._max_fraction:g}). The first error:\n{errors[0]}{last}",
                failed[:_EPISODES_KEPT],
            )
