"""`kuberl score`: the first task's rewards, on completions from a file."""

import asyncio
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kuberl.cli.machine import reward_workers
from kuberl.data.rows import Row, read_rows
from kuberl.data.sources import json_lines
from kuberl.errors import InputError, excerpt, printable
from kuberl.reward.scorer import Scorer
from kuberl.spec.job import JobSpec
from kuberl.v1.reward_pb2 import Verdict

_AT_ONCE = 256


def score(spec: JobSpec, file: Path) -> None:
    place, task, _ = next(spec.all_tasks())
    rows = list(read_rows(task, place, False, spec.training.seed))
    try:
        with file.open("rb") as lines:
            completions = [_completion(where, record, rows) for where, record in json_lines(str(file), lines)]
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    asyncio.run(_score(spec.model_copy(update={"tasks": [task], "evaluation": None}), completions))


def _completion(where: str, record: Any, rows: list[Row]) -> tuple[str, Row, str]:
    if not isinstance(record, dict):
        raise InputError(f"{where}: should be an object with row and completion, not {excerpt(record)}")
    index, text = record.get("row"), record.get("completion")
    if type(index) is not int or not 0 <= index < len(rows):
        raise InputError(f"{where}: field 'row': should be an index from 0 to {len(rows) - 1}, not {excerpt(index)}")
    if not isinstance(text, str):
        raise InputError(f"{where}: field 'completion': should be text, not {excerpt(text)}")
    return where, rows[index], text


async def _score(spec: JobSpec, completions: list[tuple[str, Row, str]]) -> None:
    task, encode = spec.tasks[0], _encoder(spec)
    async with Scorer(spec, reward_workers()) as scorer:
        for start in range(0, len(completions), _AT_ONCE):
            batch = completions[start : start + _AT_ONCE]
            episodes = (row.for_rewards(task, text, encode(text), "stop") for _, row, text in batch)
            verdicts = await asyncio.gather(*(scorer.score(task.name, False, episode) for episode in episodes))
            for (where, row, _), verdict in zip(batch, verdicts, strict=True):
                if failed := verdict.status == Verdict.ERROR:
                    print(printable(f"{where}: {verdict.error}"), file=sys.stderr)
                status = Verdict.Status.Name(verdict.status).lower()
                print(json.dumps({"row": row.index, "reward": None if failed else verdict.reward, "status": status}))


def _encoder(spec: JobSpec) -> Callable[[str], list[int]]:
    """Only a user's function can ask for token ids, so built-in rewards need no model."""
    if not any(reward.python for reward in spec.tasks[0].rewards):
        return lambda _: []
    from kuberl.chat.template import Chat

    return Chat(spec.model).encode
