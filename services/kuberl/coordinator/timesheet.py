"""Where the trainer's time goes: to its own work, or to whatever it is waiting for. No I/O here."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

EPISODE_PHASES = ("generation", "environment", "reward")
# The activity of a job whose open step is overdue, before the phase that has had most of it.
LONG_STEP = "a long step, mostly "


class Timesheet:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._since = clock, clock()
        self._work: str | None = None
        self._obstacle: str | None = None
        self._syncing = False
        self.episodes: Counter[str] = Counter()
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def trainer_begins(self, work: str | None) -> None:
        """None when it is idle."""
        self._advance()
        self._work = work

    def job_stands(self, obstacle: str | None, *, syncing: bool) -> None:
        """`obstacle` is what keeps any batch from coming, such as an evaluation."""
        self._advance()
        self._obstacle, self._syncing = obstacle, syncing

    @contextlib.contextmanager
    def during(self, phases: list[str], phase: str) -> Iterator[None]:
        """`phases` are one episode's. Its innermost counts, as when an agent waits for the model."""
        self._advance()
        self.episodes.subtract(phases[-1:])
        phases.append(phase)
        self.episodes[phase] += 1
        try:
            yield
        finally:
            self._advance()
            self.episodes[phases[-1]] -= 1
            phases.remove(phase)
            self.episodes.update(phases[-1:])

    def totals(self) -> dict[str, float]:
        self._advance()
        return {phase: seconds for phase, seconds in self._seconds.items() if seconds}

    def _advance(self) -> None:
        seconds, self._since = (now := self._clock()) - self._since, now
        if cause := self._work or self._obstacle:
            self._seconds[cause] += seconds
        elif total := self.episodes.total():
            # A wait for episodes is shared out by where they stand.
            for phase, count in self.episodes.items():
                self._seconds[phase] += seconds * count / total
        else:
            self._seconds["sync" if self._syncing else "other"] += seconds
