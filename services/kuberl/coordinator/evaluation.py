"""Evaluation. No step is sealed while one is due, so all of its episodes see the same weights."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

from kuberl.coordinator import prometheus, summaries
from kuberl.coordinator.buffer import RunGroup
from kuberl.coordinator.failures import FailureWatch
from kuberl.data.tasks import TaskRows
from kuberl.episodes import Episode, GroupId
from kuberl.errors import JobError
from kuberl.runs import lines
from kuberl.runs.folder import RunFolder
from kuberl.spec.job import JobSpec

_OPEN_EPISODES = 2048


class Evaluator:
    def __init__(
        self, spec: JobSpec, tasks: Sequence[TaskRows], run_group: RunGroup, run: RunFolder, fence: Callable[[], None]
    ) -> None:
        self._spec = spec
        self._tasks = tasks
        self._run_group = run_group
        self._log = lines.LineWriter(run.evaluations, fence)
        self._done: set[tuple[int, str]] = set()
        for line in lines.read(run.evaluations):
            self._note(line)

    def owed(self, step: int, *, final: bool) -> list[TaskRows]:
        every = self._spec.evaluation.every_steps if self._spec.evaluation else None
        due = step == 0 or final or (every is not None and step % every == 0)
        return [source for source in self._tasks if due and (step, source.task.name) not in self._done]

    async def run(self, step: int, tasks: Sequence[TaskRows]) -> None:
        for source in tasks:
            line = await self._evaluate(step, source)
            await asyncio.to_thread(self._log.append, line)
            self._note(line)

    def _note(self, line: dict[str, Any]) -> None:
        self._done.add((line["step"], line["task"]))
        prometheus.show_evaluation(line)

    async def _evaluate(self, step: int, source: TaskRows) -> dict[str, Any]:
        settings = self._spec.evaluation
        assert settings
        started = time.monotonic()
        total = len(source.rows) * settings.samples
        failures = FailureWatch(self._spec.training.max_failed_fraction, total)
        rows = iter(source.rows)
        episodes = list[Episode]()

        async def work() -> None:
            for row in rows:
                group = await self._run_group(source, GroupId(source.task.name, 0, row), settings.samples, step)
                if any((s.trained("versions") != step).any() for episode in group for s in episode.sequences):
                    raise JobError(f"the evaluation of step {step} was served by other weights")
                episodes.extend(dataclasses.replace(episode, sequences=(), messages=(), images={}) for episode in group)
                failures.add(group)
                if any(episode.failed for episode in group):
                    failures.check(expected=total)

        await asyncio.gather(*(work() for _ in range(max(1, _OPEN_EPISODES // settings.samples))))
        return {
            "step": step,
            "task": source.task.name,
            **summaries.of_rewards(episodes),
            "seconds": time.monotonic() - started,
        }
