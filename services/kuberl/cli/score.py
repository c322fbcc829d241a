"""`kuberl score`: the first task's rewards, on completions or whole conversations from a file."""

import asyncio
import contextlib
import json
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

from kuberl.chat import reasoning
from kuberl.data import formats, json_text
from kuberl.data.rows import Row, messages_of, read_rows
from kuberl.data.store import RowStore
from kuberl.episodes import Ending, Message
from kuberl.errors import InputError
from kuberl.host import reward_workers
from kuberl.launch.local_sandbox import local_sandbox
from kuberl.reward import judge
from kuberl.reward.code_tests import check_tests
from kuberl.reward.scorer import Scorer
from kuberl.runs.folder import RunFolder
from kuberl.spec.job import JobSpec
from kuberl.spec.services import Sandbox
from kuberl.spec.tasks import Task
from kuberl.text import excerpt, printable, suggest
from kuberl.usercode import NoSandboxError
from kuberl.v1.reward_pb2 import Verdict

_AT_ONCE = 256


class _Line(NamedTuple):
    where: str
    row: Row
    completion: str
    messages: Sequence[Message] = ()  # none for one reply
    given: int = 0  # how many of them came before the first reply
    ending: str = "stop"
    in_reasoning: bool = False
    problem: str = ""  # why it cannot be scored


def score(spec: JobSpec, file: Path, run: RunFolder) -> None:
    place, task, _ = next(spec.all_tasks())
    if not task.rewards:
        runs_itself = task.environment or task.agent
        why = "its environment or agent scores only the episodes that it runs" if runs_itself else "it learns without"
        raise InputError(f"{place}.rewards: there are none; {why}")
    rows = RowStore()
    for row in read_rows(task, place, False, spec.training.seed):
        rows.add(row.index, pickle.dumps(row))
    check_tests(task, rows.values())
    try:
        with file.open("rb") as lines:
            records = json_text.values(str(file), formats.decoded(lines))
            completions = [_line(where, record, task, rows) for where, record in records]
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


def _line(where: str, record: Any, task: Task, rows: RowStore) -> _Line:
    if not isinstance(record, dict):
        raise InputError(f"{where}: should be an object with row, and completion or messages, not {excerpt(record)}")
    index = record.get("row")
    text = record.get("completion")
    if type(index) is not int or not 0 <= index < len(rows):
        raise InputError(f"{where}: field 'row': should be an index from 0 to {len(rows) - 1}, not {excerpt(index)}")
    if text is None and record.get("messages") is not None:
        return _conversation(where, record, task, rows[index])
    if not isinstance(text, str):
        raise InputError(f"{where}: field 'completion': should be text, not {excerpt(text)}; or give messages")
    return _Line(where, rows[index], text)


def _conversation(where: str, record: dict[str, Any], task: Task, row: Row) -> _Line:
    """It may be a line of `kuberl episodes --json`, whose row is of another task."""
    if record.get("task", task.name) != task.name or record.get("evaluation"):
        raise InputError(f"{where}: field 'task': only episodes of the training task {task.name} can be scored")
    if (ending := record.get("ending", "stop")) not in get_args(Ending):
        raise InputError(f"{where}: field 'ending': {excerpt(ending)}; {suggest(str(ending), get_args(Ending))}")
    # The journal names images by their hashes.
    listed = record["messages"] if isinstance(record["messages"], list) else []
    hashed = [index for index, each in enumerate(listed) if isinstance(each, dict) and each.pop("images", None)]
    messages = messages_of(record["messages"], f"{where}: field 'messages'")
    own = row.messages
    # The row's own messages, which may hold examples of replies and images, stand in for their copies.
    copied = next((count for count in (len(own), len(own) - 1) if count and _same(messages[:count], own[-count:])), 0)
    if hashed and hashed[-1] >= copied:
        return _Line(where, row, "", problem=f"message {hashed[-1]} has images; only the row's own are scored")
    if copied or messages[0]["role"] == "assistant":
        messages = [*own, *messages[copied:]]
    else:
        own = []
    replies = [index for index in range(len(own), len(messages)) if messages[index]["role"] == "assistant"]
    if not replies:
        return _Line(where, row, "", problem="the assistant has no turn after the prompt")
    completion = messages[replies[-1]]["content"]
    prefill = task.prefill if len(replies) == 1 and task.prefill and completion.startswith(task.prefill) else ""
    in_reasoning = reasoning.is_open(prefill, record.get("in_reasoning") is True)
    return _Line(where, row, completion.removeprefix(prefill), messages, replies[0], ending, in_reasoning)


def _same(these: Sequence[Message], those: Sequence[Message]) -> bool:
    return [(each["role"], each["content"]) for each in these] == [(each["role"], each["content"]) for each in those]


async def _score(spec: JobSpec, lines: list[_Line], encode: Callable[[str], list[int]]) -> None:
    task = spec.tasks[0]
    async with contextlib.AsyncExitStack() as stack:
        scorer = await stack.enter_async_context(Scorer(spec, reward_workers()))
        folders = await stack.enter_async_context(local_sandbox(spec.sandbox_in_use)) if spec.sandbox_in_use else None

        async def verdict_on(line: _Line) -> Verdict:
            _, row, text, messages, given, ending, in_reasoning, problem = line
            if problem:
                return Verdict(status=Verdict.ERROR, error=problem)
            token_ids = encode(
                "\n".join(each["content"] for each in messages[given:]) if messages[given + 1 :] else text
            )
            episode = row.for_rewards(task, text, token_ids, ending, messages, given, in_reasoning)
            episode["files"] = {name: image.data for name, image in row.read_images().items()}
            async with folders() if folders else contextlib.nullcontext() as folder:
                return await scorer.score(task.name, False, episode, folder)

        for start in range(0, len(lines), _AT_ONCE):
            batch = lines[start : start + _AT_ONCE]
            for line, verdict in zip(batch, await asyncio.gather(*map(verdict_on, batch)), strict=True):
                if failed := verdict.status not in (Verdict.OK, Verdict.TIMEOUT):
                    print(printable(f"{line.where}: {verdict.error}"), file=sys.stderr)
                status = "error" if failed else Verdict.Status.Name(verdict.status).lower()
                result = {"row": line.row.index, "reward": None if failed else verdict.reward, "status": status}
                print(json.dumps(result | {"scores": dict(sorted(verdict.scores.items()))}))


def _encoder(spec: JobSpec, run: RunFolder) -> Callable[[str], list[int]]:
    """Only a user's function can ask for token ids, so built-in rewards need no model."""
    if not any(reward.python for reward in spec.tasks[0].rewards):
        return lambda _: []
    from kuberl.chat.template import Chat
    from kuberl.runs import origin

    return Chat(origin.described(spec, run)).encode
