"""From a record of any source to the one form that the rest of the system knows."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from kuberl.data import sources
from kuberl.episodes import Message
from kuberl.errors import InputError, excerpt, suggest
from kuberl.spec.tasks import Task

_ANSWER_FIELDS = ("answer", "reward_model.ground_truth")
_ABSENT = object()


@dataclass(frozen=True, slots=True)
class Row:
    index: int
    where: str
    record: dict[str, Any]
    prompt: str | list[Message]
    messages: list[Message]
    answer: Any

    def for_user_code(self) -> dict[str, Any]:
        return {"row": self.record, "prompt": self.prompt, "answer": self.answer, "messages": self.messages}

    def for_rewards(
        self,
        task: Task,
        completion: str,
        completion_ids: list[int],
        ending: str,
        messages: Sequence[Message] = (),
        given: int = 0,
    ) -> dict[str, Any]:
        """All that a reward may ask about an episode. Of its `messages` the first are `given`; none means one reply."""
        if not messages:
            messages = [*self.messages, {"role": "assistant", "content": (task.prefill or "") + completion}]
            given = len(self.messages)
        return self.for_user_code() | {
            "messages": list(messages),
            "response": "\n".join(message["content"] for message in messages[given:]),
            "completion": completion,
            "completion_ids": completion_ids,
            "ending": ending,
        }


def read_rows(task: Task, place: str, evaluation: bool, run_seed: int) -> Iterator[Row]:
    # Hashed, since reasoning-gym seeds row i with seed + i, and held-out rows must not repeat training rows.
    seed = xxhash.xxh32_intdigest(f"{run_seed}/{evaluation}/{task.name}".encode()) >> 1
    records = itertools.islice(sources.records(task.data, f"{place}.data", seed), task.data.limit)
    return (_understand(task, index, where, record) for index, (where, record) in enumerate(records))


def _understand(task: Task, index: int, where: str, record: Any) -> Row:
    if not isinstance(record, dict):
        raise InputError(f"{where}: a row should be an object with named fields, not {excerpt(record)}")
    # Rows cross process boundaries as JSON, so every reader should see what that leaves of dates and the like.
    try:
        text = json.dumps(record, default=_plain, ensure_ascii=False)
        record = json.loads(text.encode())
    except (TypeError, ValueError) as error:
        raise InputError(f"{where}: the row is not plain data: {error}") from None
    field = task.data.prompt_field
    prompt = _prompt(_required(record, field, where, "promptField"), f"{where}: field {field!r}")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if task.system_prompt and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": task.system_prompt}, *messages]
    return Row(index, where, record, prompt, messages, _answer(task, record, where))


def answer_field(task: Task, record: dict[str, Any]) -> str:
    found = (field for field in _ANSWER_FIELDS if _find(record, field) not in (_ABSENT, None))
    return task.data.answer_field or next(found, _ANSWER_FIELDS[0])


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _find(record: Any, field: str) -> Any:
    if isinstance(record, dict) and field in record:
        return record[field]
    head, dot, rest = field.partition(".")
    return _find(record[head], rest) if dot and isinstance(record, dict) and head in record else _ABSENT


def _required(record: dict[str, Any], field: str, where: str, setting: str) -> Any:
    if (value := _find(record, field)) is _ABSENT:
        inner = [f"{key}.{name}" for key, child in record.items() if isinstance(child, dict) for name in child]
        raise InputError(f"{where}: no field {field!r}; set data.{setting}: {suggest(field, [*record, *inner])}")
    return value


def _prompt(value: Any, where: str) -> str | list[Message]:
    if isinstance(value, str) and "".join(value[:64].split()).startswith(('[{"role"', '[{"content"')):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise InputError(f"{where}: looks like chat messages as JSON text, but is broken: {error}") from None
    if isinstance(value, str) and value.strip():
        return value
    if not isinstance(value, list) or not value:
        raise InputError(f"{where}: should be text or a list of chat messages, not {excerpt(value)}")
    for index, message in enumerate(value):
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise InputError(f"{where}: message {index} needs a role and a content, both text, not {excerpt(message)}")
    if value[-1]["role"] == "assistant":
        raise InputError(
            f"{where}: ends with the assistant's turn; remove it, or open the reply with the task's prefill"
        )
    # Parquet gives every message the keys of all the others, as nulls.
    return [{key: part for key, part in message.items() if part is not None} for message in value]


def _answer(task: Task, record: dict[str, Any], where: str) -> Any:
    field = answer_field(task, record)
    graders = [reward.score_name for reward in task.rewards if reward.needs_answer]
    if not graders and task.data.answer_field is None:
        return None if (value := _find(record, field)) is _ABSENT else value
    value = _required(record, field, where, "answerField")
    usable = (
        value.strip()
        if isinstance(value, str)
        else isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    )
    if graders and not usable:
        raise InputError(
            f"{where}: field {field!r}: the {graders[0]} reward needs text or a number, not {excerpt(value)}"
        )
    return value
