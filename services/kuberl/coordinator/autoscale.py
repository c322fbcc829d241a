"""Sizing the rollout pool from how long the trainer waits and how idle the replicas are. No I/O here."""

import math
from dataclasses import dataclass

from kuberl.spec.services import Autoscale

# A decision needs at least this much history, all with the same number of replicas.
WINDOW_SECONDS = 20.0
WINDOW_STEPS = 3
# A change that was undone is not retried for this many windows. The number doubles each time.
_FIRST_BAN = 10


@dataclass
class Window:
    replicas: int
    steps: int = 0
    seconds: float = 0.0
    waiting: float = 0.0  # seconds in which the trainer had no batch
    busy: float = 0.0  # seconds, times the share of replicas that had work
    busy_while_waiting: float = 0.0

    def add(self, seconds: float, busy_replicas: int, trainer_waits: bool) -> None:
        busy = seconds * busy_replicas / self.replicas
        self.seconds += seconds
        self.busy += busy
        self.waiting += seconds * trainer_waits
        self.busy_while_waiting += busy * trainer_waits


class Autoscaler:
    def __init__(self, bounds: Autoscale) -> None:
        self._bounds = bounds
        self._window: Window | None = None
        self._step: int | None = None
        self._before: Window | None = None  # the window that led to the last change
        self._ban = (0, 0)  # the banned direction, and the windows left
        self._ban_length = _FIRST_BAN
        self.wanted = 0  # until the pool has that size

    def observe(self, seconds: float, step: int, replicas: int, busy_replicas: int, trainer_waits: bool) -> None:
        """What the last `seconds` were like. A window runs from one step's end to another's."""
        ended = step - (step if self._step is None else self._step)
        self._step = step
        if replicas == self.wanted:
            self.wanted = 0
        if self._window and self._window.replicas != replicas:
            self._window = None
        if window := self._window:
            window.add(seconds, busy_replicas, trainer_waits)
            window.steps += ended
            if not (ended and window.steps >= WINDOW_STEPS and window.seconds >= WINDOW_SECONDS):
                return
            self.wanted = size if (size := self.decide(window)) != replicas else 0
        self._window = Window(replicas) if ended and replicas else None

    def disturb(self) -> None:
        """Discards the window, since an evaluation or a recovery says nothing about the pool's size."""
        self._window = self._step = None

    def decide(self, window: Window) -> int:
        now = window.replicas
        (banned, left) = self._ban
        self._ban = (banned, max(left - 1, 0))
        before, self._before = self._before, None
        size = _size_for(window)
        if before and before.replicas < now and not _paid_off(before, window):
            size = before.replicas
        size = min(max(size, self._bounds.min_replicas), self._bounds.max_replicas)
        within = self._bounds.min_replicas <= now <= self._bounds.max_replicas
        if size == now or (within and left and _sign(size - now) == banned):
            return now
        if before and _sign(size - now) == -_sign(now - before.replicas):
            self._ban = (_sign(now - before.replicas), self._ban_length)
            self._ban_length = 2 * self._ban_length
        else:
            self._before = window
        return size


def _size_for(window: Window) -> int:
    replicas = window.replicas
    waiting = window.waiting / window.seconds
    # Add replicas only if they were busy while the trainer waited. Otherwise it waited for tools or rewards.
    busy = window.busy_while_waiting / window.waiting if waiting > 0.05 else window.busy / window.seconds
    if waiting > 0.2 and busy > 0.75:
        return math.ceil(replicas * 1.25)
    return replicas - 1 if busy * replicas < 0.6 * (replicas - 1) else replicas


def _paid_off(before: Window, after: Window) -> bool:
    """Whether steps became faster by a quarter of what the new replicas could give. A long tail gains nothing."""
    gain = (before.seconds / before.steps) / (after.seconds / after.steps)
    return gain - 1 >= (after.replicas / before.replicas - 1) / 4


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)
