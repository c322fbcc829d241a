"""`kuberl check`: all that can be known to be wrong before any weights load."""

import asyncio
import json
import sys
from collections.abc import Sequence

from kuberl.chat.template import Chat
from kuberl.cli.machine import reward_workers
from kuberl.data.rows import answer_field
from kuberl.data.tasks import TaskRows, load_tasks
from kuberl.errors import InputError, excerpt
from kuberl.models.source import check_vllm_takes, skeleton
from kuberl.reward.scorer import Scorer
from kuberl.spec.job import JobSpec

_LABELS_AT_ONCE = 256


def check(spec: JobSpec, *, show_rows: bool) -> None:
    tasks = preflight(spec, uses_vllm=spec.rollout.engine == "vllm")
    for line in summary(tasks):
        print(line, file=sys.stderr if show_rows else sys.stdout)
    for each in tasks if show_rows else ():
        for row in each.rows.values():
            shown = {"task": each.task.name, "row": row.index, "messages": row.messages, "answer": row.answer}
            print(json.dumps(shown | ({"evaluation": True} if each.evaluation else {})))


def preflight(spec: JobSpec, *, uses_vllm: bool, evaluate_only: bool = False) -> list[TaskRows]:
    model = skeleton(spec.model)
    if uses_vllm:
        check_vllm_takes(model)
    tasks = load_tasks(spec, Chat(spec.model), evaluate_only=evaluate_only)
    asyncio.run(_check_rewards(spec, tasks))
    return tasks


def summary(tasks: Sequence[TaskRows]) -> list[str]:
    return [
        f"{'evaluation' if each.evaluation else 'task'} {each.task.name}: {len(each.rows)} rows, "
        f"prompts of up to {each.longest_prompt} tokens"
        + (f", {each.skipped} longer ones skipped" if each.skipped else "")
        for each in tasks
    ]


async def check_labels(spec: JobSpec, tasks: Sequence[TaskRows]) -> None:
    """Loads no user's reward, which may need the reward role's own image and variables."""
    async with Scorer(spec, 2, builtins_only=True) as scorer:
        for each in tasks:
            await _check_labels(scorer, each)


async def _check_rewards(spec: JobSpec, tasks: Sequence[TaskRows]) -> None:
    columns = {each.place: {name for row in each.rows.values() for name in row.record} for each in tasks}
    async with Scorer(spec, reward_workers(), columns) as scorer:
        for each in tasks:
            await _check_labels(scorer, each)


async def _check_labels(scorer: Scorer, source: TaskRows) -> None:
    task = source.task
    first_with_label = {repr(row.answer): row for row in reversed(source.rows.values())}
    rows = sorted(first_with_label.values(), key=lambda row: row.index)
    for start in range(0, len(rows), _LABELS_AT_ONCE):
        batch = rows[start : start + _LABELS_AT_ONCE]
        tries = (
            scorer.rejects_label(task.name, source.evaluation, row.for_rewards(task, "", [], "stop")) for row in batch
        )
        for row, grader in zip(batch, await asyncio.gather(*tries), strict=True):
            if grader:
                raise InputError(
                    f"{row.where}: field {answer_field(task, row.record)!r}: the {grader} reward does not accept "
                    f"the label {excerpt(row.answer)} as its own answer; write a number, LaTeX, or a solution "
                    "that ends in '#### N'"
                )
