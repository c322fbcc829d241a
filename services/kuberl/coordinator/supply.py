"""The supply of batches: groups are drawn while the ledger has room, and sealed into steps as it allows."""

import asyncio
import math
from collections.abc import Callable, Sequence, Set

from kuberl.algorithms.schedules import learning_rate
from kuberl.coordinator.failures import FailureWatch
from kuberl.coordinator.generation import Decoding
from kuberl.coordinator.groups import GroupRunner, with_advantages
from kuberl.coordinator.ledger import Ledger
from kuberl.data import order
from kuberl.data.tasks import TaskRows
from kuberl.episodes import Episode, GroupId
from kuberl.runs.journal import Batch
from kuberl.spec.job import JobSpec


class Supply:
    def __init__(
        self,
        spec: JobSpec,
        tasks: Sequence[TaskRows],
        settled: Set[GroupId],
        journalled: int,
        runner: GroupRunner,
        decoding: Decoding,
        on_finish: Callable[[], None],
    ) -> None:
        algorithm, training = spec.algorithm, spec.training
        self._spec, self._runner, self._decoding, self._on_finish = spec, runner, decoding, on_finish
        self._tasks = {source.task.name: source for source in tasks}
        rows = {name: list(source.rows) for name, source in self._tasks.items()}
        self._draws = order.draw(
            rows, {task.name: task.weight for task in spec.tasks}, training.epochs, training.seed, settled
        )
        self._upcoming = next(self._draws, None)
        steps = training.steps or journalled + math.ceil(
            order.remaining(rows, training.epochs or 0, settled) / algorithm.groups_per_step
        )
        self.ledger = Ledger[GroupId](
            algorithm.groups_per_step, algorithm.max_staleness, journalled + 1, steps if tasks else 0
        )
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
        while self._upcoming and self.ledger.has_room():
            group, self._upcoming = self._upcoming, next(self._draws, None)
            self._start(group, self.ledger.admit(group))

    def _start(self, group: GroupId, min_version: int) -> None:
        def done(_: object) -> None:
            self._ended.append(group)
            self._on_finish()

        run = self._runner.run(
            self._tasks[group.task], group, self._spec.algorithm.group_size, self._decoding, min_version
        )
        self._running[group] = asyncio.create_task(run)
        self._running[group].add_done_callback(done)

    def collect(self) -> None:
        """Settles the groups that have come back."""
        ended, self._ended = self._ended, []
        for group in ended:
            episodes = with_advantages(self._running.pop(group).result())
            self._failures.add(episodes)
            if any(episode.failed for episode in episodes):
                self._failures.check(expected=self._step_episodes)
            if all(episode.failed for episode in episodes):
                self.ledger.drop(group)
                self._dropped += episodes
            else:
                self.ledger.finish(group)
                self._finished[group] = episodes

    def seal(self) -> Batch | None:
        step, training = self.ledger.next_step, self._spec.training
        if self.ended or (groups := self.ledger.seal(data_ran_out=self._upcoming is None)) is None:
            return None
        self._failures.check()
        episodes = [episode for group in groups for episode in self._finished.pop(group)] + self._dropped
        self._dropped = []
        settings = {
            "learning_rate": learning_rate(training, step, self.ledger.last_step),
            "weight_decay": training.weight_decay,
            "max_grad_norm": training.max_grad_norm,
            "temperature": self._spec.sampling.temperature,
            "behavior_weight_cap": self._spec.algorithm.behavior_weight_cap,
        }
        return Batch(step, episodes, settings)

    def cancel(self) -> None:
        for task in self._running.values():
            task.cancel()
