"""`kuberl score`: the first task's rewards, on completions from a file."""

import asyncio
import contextlib
import json
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kuberl.data import formats, json_text
from kuberl.data.rows import Row, read_rows
from kuberl.data.store import RowStore
from kuberl.errors import InputError
from kuberl.host import reward_workers
from kuberl.launch.local_sandbox import local_sandbox
from kuberl.reward import judge
from kuberl.reward.code_tests import check_tests
from kuberl.reward.scorer import Scorer
from kuberl.runs.folder import RunFolder
from kuberl.spec.job import JobSpec
from kuberl.spec.services import Sandbox
from kuberl.text import excerpt, printable
from kuberl.usercode import NoSandboxError
from kuberl.v1.reward_pb2 import Verdict

_AT_ONCE = 256


def score(spec: JobSpec, file: Path, run: RunFolder) -> None:
    place, task, _ = next(spec.all_tasks())
    if not task.rewards:
        why = "sft scores nothing" if spec.algorithm.supervised else "its environment or agent needs a whole episode"
        raise InputError(f"{place}.rewards: there are none; {why}")
    rows = RowStore()
    for row in read_rows(task, place, False, spec.training.seed):
        rows.add(row.index, pickle.dumps(row))
    check_tests(task, rows.values())
    try:
        with file.open("rb") as lines:
            records = json_text.values(str(file), formats.decoded(lines))
            completions = [_completion(where, record, rows) for where, record in records]
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    spec = spec.model_copy(update={"tasks": [task.model_copy(update={"tools": []})], "evaluation": None})
    spec = spec.model_copy(update={"reward": spec.reward.model_copy(update={"gpus": 0})})
    os.environ.update(spec.reward.plain_env)
    encode = _encoder(spec, run)
    judge.check_keys(spec)
    try:
        asyncio.run(_score(spec, completions, encode))
    except NoSandboxError:
        asyncio.run(_score(spec.model_copy(update={"sandbox": Sandbox()}), completions, encode))


def _completion(where: str, record: Any, rows: RowStore) -> tuple[str, Row, str]:
    if not isinstance(record, dict):
        raise InputError(f"{where}: should be an object with row and completion, not {excerpt(record)}")
    index = record.get("row")
    text = record.get("completion")
    if type(index) is not int or not 0 <= index < len(rows):
        raise InputError(f"{where}: field 'row': should be an index from 0 to {len(rows) - 1}, not {excerpt(index)}")
    if not isinstance(text, str):
        raise InputError(f"{where}: field 'completion': should be text, not {excerpt(text)}")
    return where, rows[index], text


async def _score(spec: JobSpec, completions: list[tuple[str, Row, str]], encode: Callable[[str], list[int]]) -> None:
    task = spec.tasks[0]
    async with contextlib.AsyncExitStack() as stack:
        scorer = await stack.enter_async_context(Scorer(spec, reward_workers()))
        folders = await stack.enter_async_context(local_sandbox(spec.sandbox_in_use)) if spec.sandbox_in_use else None

        async def verdict_on(row: Row, text: str) -> Verdict:
            episode = row.for_rewards(task, text, encode(text), "stop")
            episode["files"] = {name: image.data for name, image in row.read_images().items()}
            async with folders() if folders else contextlib.nullcontext() as folder:
                return await scorer.score(task.name, False, episode, folder)

        for start in range(0, len(completions), _AT_ONCE):
            batch = completions[start : start + _AT_ONCE]
            verdicts = await asyncio.gather(*(verdict_on(row, text) for _, row, text in batch))
            for (where, row, _), verdict in zip(batch, verdicts, strict=True):
                if failed := verdict.status not in (Verdict.OK, Verdict.TIMEOUT):
                    print(printable(f"{where}: {verdict.error}"), file=sys.stderr)
                status = "error" if failed else Verdict.Status.Name(verdict.status).lower()
                print(json.dumps({"row": row.index, "reward": None if failed else verdict.reward, "status": status}))


def _encoder(spec: JobSpec, run: RunFolder) -> Callable[[str], list[int]]:
    """Only a user's function can ask for token ids, so built-in rewards need no model."""
    if not any(reward.python for reward in spec.tasks[0].rewards):
        return lambda _: []
    from kuberl.chat.template import Chat
    from kuberl.runs import origin

    return Chat(origin.described(spec, run)).encode
