"""The rollout buffer: groups are drawn while the ledger has room, and sealed into steps as it allows."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Sequence, Set
from typing import Any

from kuberl.algorithms.functions import advantage_of
from kuberl.algorithms.schedules import step_settings
from kuberl.coordinator import shaping
from kuberl.coordinator.failures import FailureWatch
from kuberl.coordinator.ledger import Ledger
from kuberl.data import order
from kuberl.data.tasks import TaskRows
from kuberl.episodes import Episode, GroupId
from kuberl.runs.journal import Batch
from kuberl.spec.job import JobSpec

_EPISODES_AT_ONCE = 64

# Runs this many episodes of a group, on weights no older than this version.
RunGroup = Callable[[TaskRows, GroupId, int, int], Coroutine[Any, Any, list[Episode]]]


class RolloutBuffer:
    def __init__(
        self,
        spec: JobSpec,
        tasks: Sequence[TaskRows],
        settled: Set[GroupId],
        journalled: int,
        run_group: RunGroup,
        on_news: Callable[[], None],
    ) -> None:
        algorithm = spec.algorithm
        training = spec.training
        self._spec = spec
        self._run_group = run_group
        self._on_news = on_news
        # A KL penalty is known only in the trainer, which then works out the advantages.
        self._advantage = advantage_of(algorithm) if tasks and not algorithm.kl_in_reward else None
        self._filter = shaping.GroupFilter(algorithm.filters, algorithm.groups_per_step) if algorithm.filters else None
        self._tasks = {source.task.name: source for source in tasks}
        rows = {name: source.rows.indices for name, source in self._tasks.items()}
        weights = {task.name: task.weight for task in spec.tasks}
        unshuffled = {task.name for task in spec.tasks if not task.data.shuffle}
        self._draws = order.draw(rows, weights, training.epochs, training.seed, settled, unshuffled)
        self._upcoming = next(self._draws, None)
        steps = training.steps or journalled + math.ceil(
            order.remaining(rows, training.epochs or 0, settled) / algorithm.groups_per_step
        )
        self.ledger = Ledger[GroupId](
            algorithm.groups_per_step, spec.max_staleness, journalled + 1, steps if tasks else 0
        )
        self.groups = order.remaining(rows, training.epochs or 0, set())
        self.schedule_steps = self.ledger.last_step
        self._step_episodes = algorithm.groups_per_step * algorithm.group_size
        self._failures = FailureWatch(training.max_failed_fraction, max(200, 4 * self._step_episodes))
        self._running: dict[GroupId, asyncio.Task[list[Episode]]] = {}
        self._ended: list[GroupId] = []
        self._finished: dict[GroupId, list[Episode]] = {}
        self._dropped: list[Episode] = []  # journalled with the next step

    @property
    def ended(self) -> bool:
        """Whether the last batch has been sealed."""
        ran_out = self._upcoming is None and not len(self.ledger) and not self._dropped
        return ran_out or self.ledger.next_step > self.ledger.last_step

    def admit(self) -> None:
        """Starts a few groups, and then asks for another turn. Thousands at once would delay heartbeats."""
        for _ in range(math.ceil(_EPISODES_AT_ONCE / self._spec.algorithm.group_size)):
            if not (self._upcoming and self.ledger.has_room()):
                return
            group = self._upcoming
            self._upcoming = next(self._draws, None)
            self._start(group, self.ledger.admit(group))
        asyncio.get_running_loop().call_later(0.01, self._on_news)

    def _start(self, group: GroupId, min_version: int) -> None:
        def done(_: object) -> None:
            self._ended.append(group)
            self._on_news()

        size = 1 if self._spec.algorithm.supervised else self._spec.algorithm.group_size
        self._running[group] = asyncio.create_task(self._run_group(self._tasks[group.task], group, size, min_version))
        self._running[group].add_done_callback(done)

    def collect(self) -> None:
        """Settles the groups that have come back."""
        ended, self._ended = self._ended, []
        for group in ended:
            episodes = self._running.pop(group).result()
            self._failures.add(episodes)
            if any(episode.failed for episode in episodes):
                self._failures.check(expected=self._step_episodes)
            if self._filter:
                episodes = self._filter.apply(episodes)
            if any(episode.trained for episode in episodes):
                self.ledger.finish(group)
                self._finished[group] = shaping.with_advantages(episodes, self._advantage)
            else:
                self.ledger.drop(group)
                self._dropped += episodes

    def seal(self) -> Batch | None:
        step = self.ledger.next_step
        if self.ended or (groups := self.ledger.seal(data_ran_out=self._upcoming is None)) is None:
            return None
        self._failures.check()
        episodes = [episode for group in groups for episode in self._finished.pop(group)] + self._dropped
        self._dropped = []
        if self._advantage and self._spec.algorithm.preset.whitened:
            episodes = shaping.with_whitened_advantages(episodes)
        return Batch(step, episodes, step_settings(self._spec, step, max(self.schedule_steps, step)))

    def cancel(self) -> None:
        for task in self._running.values():
            task.cancel()
