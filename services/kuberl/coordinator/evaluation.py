"""Evaluation. No step is sealed while one is due, so all of its episodes see the same weights."""

import asyncio
import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import xxhash

from kuberl.coordinator import prometheus, summaries
from kuberl.coordinator.buffer import RunGroup
from kuberl.coordinator.failures import FailureWatch
from kuberl.data.rows import Row
from kuberl.data.tasks import TaskRows
from kuberl.episodes import Episode, GroupId
from kuberl.errors import JobError
from kuberl.runs import evaluations, lines
from kuberl.runs.folder import RunFolder
from kuberl.samples import ROUTED_EXPERTS
from kuberl.spec.job import JobSpec
from kuberl.spec.tasks import Task

_OPEN_EPISODES = 2048
# Finished episodes go to the disk in parts of this many.
_PART_EPISODES = 256


class Evaluator:
    def __init__(
        self, spec: JobSpec, tasks: Sequence[TaskRows], run_group: RunGroup, run: RunFolder, fence: Callable[[], None]
    ) -> None:
        self._spec = spec
        self._tasks = tasks
        self._run_group = run_group
        self._run = run
        self._fence = fence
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
            with contextlib.closing(evaluations.Writer(self._run, step, source.task.name)) as writer:
                line = await self._evaluate(step, source, writer)
                digests = await asyncio.to_thread(_row_digests, source)
                await asyncio.to_thread(self._fence)
                await asyncio.to_thread(writer.commit, digests)
            await asyncio.to_thread(self._log.append, line)
            self._note(line)

    def _note(self, line: dict[str, Any]) -> None:
        self._done.add((line["step"], line["task"]))
        prometheus.show_evaluation(line)

    async def _evaluate(self, step: int, source: TaskRows, writer: evaluations.Writer) -> dict[str, Any]:
        settings = self._spec.evaluation
        assert settings
        started = time.monotonic()
        total = len(source.rows) * settings.samples
        failures = FailureWatch(self._spec.training.max_failed_fraction, total)
        rows = iter(source.rows)
        episodes = list[Episode]()  # without their tokens and messages
        gaps = list[tuple[float, int]]()
        unwritten = list[Episode]()
        writing = asyncio.Lock()

        async def write(least: int) -> None:
            async with writing:
                if len(part := unwritten.copy()) >= least:
                    unwritten.clear()
                    await asyncio.to_thread(writer.add, part)

        async def work() -> None:
            for row in rows:
                group = await self._run_group(source, GroupId(source.task.name, 0, row), settings.samples, step)
                if any((s.trained("versions") != step).any() for episode in group for s in episode.sequences):
                    raise JobError(f"the evaluation of step {step} was served by other weights")
                episodes.extend(dataclasses.replace(episode, sequences=(), messages=(), images={}) for episode in group)
                gaps.extend(map(summaries.teacher_gap, group))
                unwritten.extend(map(_as_kept, group))
                failures.add(group)
                if any(episode.failed for episode in group):
                    failures.check(expected=total)
                if len(unwritten) >= _PART_EPISODES:
                    await write(_PART_EPISODES)

        await asyncio.gather(*(work() for _ in range(max(1, _OPEN_EPISODES // settings.samples))))
        await write(1)
        figures = await asyncio.to_thread(summaries.of_evaluation, episodes, settings.samples)
        figures |= summaries.teacher_kl(gaps)
        return {"step": step, "task": source.task.name, **figures, "seconds": time.monotonic() - started}


def _as_kept(episode: Episode) -> Episode:
    """Routes are large, and only a trainer reads them."""
    samples = [
        dataclasses.replace(each, columns={name: each.columns[name] for name in each.columns if name != ROUTED_EXPERTS})
        for each in episode.sequences
    ]
    return dataclasses.replace(episode, sequences=samples, held_out=True)


def _row_digests(source: TaskRows) -> dict[int, str]:
    return {row.index: _digest(source.task, row) for row in source.rows.values()}


def _digest(task: Task, row: Row) -> str:
    """A row is the same problem under another system prompt, and at another place in its file."""
    own = row.messages[1:] if row.messages[0]["content"] == task.system_prompt else row.messages
    # Otherwise the problem may be in another column, such as an environment's seed.
    rest = row.answer if row.answer is not None and not task.interacts else row.record
    return xxhash.xxh3_64_hexdigest(json.dumps([own, rest], sort_keys=True, default=str).encode())
