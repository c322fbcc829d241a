"""Where the trainer's time goes: to its own work, or to whatever it is waiting for. No I/O here."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable

# The activity of a job whose current step is overdue. The step's longest phase is appended.
LONG_STEP = "a long step, mostly "


class PhaseTimer:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._since = clock()
        self._work: str | None = None
        self._cause: str | None = None
        self._syncing = False
        self.episodes: Counter[str] = Counter()
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def trainer_begins(self, work: str | None) -> None:
        """None when it is idle."""
        self._advance()
        self._work = work

    def set_wait(self, cause: str | None, *, syncing: bool) -> None:
        """`cause` is what keeps any batch from coming, such as an evaluation."""
        self._advance()
        self._cause = cause
        self._syncing = syncing

    def set_episodes(self, by_phase: Counter[str]) -> None:
        self._advance()
        self.episodes = by_phase

    def totals(self) -> dict[str, float]:
        self._advance()
        return {phase: seconds for phase, seconds in self._seconds.items() if seconds}

    def _advance(self) -> None:
        now = self._clock()
        seconds = now - self._since
        self._since = now
        if cause := self._work or self._cause:
            self._seconds[cause] += seconds
        elif total := self.episodes.total():
            # A wait for episodes is divided among their phases.
            for phase, count in self.episodes.items():
                self._seconds[phase] += seconds * count / total
        else:
            self._seconds["sync" if self._syncing else "other"] += seconds
