"""From a record of any source to the one form that the rest of the system knows."""

import contextlib
import dataclasses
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

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The tools that a finished conversation was offered."""
        tools = self.record.get("tools") or []
        with contextlib.suppress(ValueError):
            tools = json.loads(tools) if isinstance(tools, str) else tools
        if not isinstance(tools, list) or not all(isinstance(each, dict) and "function" in each for each in tools):
            raise InputError(f"{self.where}: field 'tools': should be a list in OpenAI's form, not {excerpt(tools)}")
        return tools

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


def read_rows(task: Task, place: str, evaluation: bool, run_seed: int, *, whole: bool = False) -> Iterator[Row]:
    """With `whole`, each row's messages are a finished conversation, and not a prompt."""
    # Hashed, since reasoning-gym seeds row i with seed + i, and held-out rows must not repeat training rows.
    seed = xxhash.xxh32_intdigest(f"{run_seed}/{evaluation}/{task.name}".encode()) >> 1
    records = itertools.islice(sources.records(task.data, f"{place}.data", seed), task.data.limit)
    understand = _conversation if whole else _question
    return (understand(task, index, where, _record(where, record)) for index, (where, record) in enumerate(records))


def _record(where: str, record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise InputError(f"{where}: a row should be an object with named fields, not {excerpt(record)}")
    # Rows cross process boundaries as JSON, so every reader should see what that leaves of dates and the like.
    try:
        text = json.dumps(record, default=_plain, ensure_ascii=False)
        return dict(json.loads(text.encode()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{where}: the row is not plain data: {error}") from None


def _question(task: Task, index: int, where: str, record: dict[str, Any]) -> Row:
    field = task.data.prompt_field
    prompt = _prompt(_required(record, field, where, "promptField"), f"{where}: field {field!r}")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if messages[-1]["role"] == "assistant":
        cure = "remove it, or open the reply with the task's prefill"
        raise InputError(f"{where}: field {field!r}: ends with the assistant's turn; {cure}")
    return Row(index, where, record, prompt, _with_system_prompt(task, messages), _answer(task, record, where))


def _conversation(task: Task, index: int, where: str, record: dict[str, Any]) -> Row:
    field = task.data.messages_field
    if field == "messages" and record.get(field) is None and _find(record, task.data.prompt_field) is not _ABSENT:
        row, field = _question(task, index, where, record), answer_field(task, record)
        label = _required(record, field, where, "answerField")
        if isinstance(label, list):  # TRL's prompt and completion
            turns = _prompt(label, f"{where}: field {field!r}")
            if isinstance(turns, str) or turns[0]["role"] != "assistant":
                raise InputError(f"{where}: field {field!r}: should begin with the assistant's turn")
            return dataclasses.replace(row, messages=[*row.messages, *turns])
        if not isinstance(label, str | int | float) or not str(label).strip():
            raise InputError(f"{where}: field {field!r}: sft needs text or a number, not {excerpt(label)}")
        return dataclasses.replace(row, messages=[*row.messages, {"role": "assistant", "content": str(label)}])
    messages = _prompt(
        _required(record, field, where, "messagesField, or promptField and answerField"), f"{where}: field {field!r}"
    )
    roles = [] if isinstance(messages, str) else [message["role"] for message in messages]
    if isinstance(messages, str) or "assistant" not in roles or roles[0] == "assistant":
        raise InputError(f"{where}: field {field!r}: should be chat messages, with an assistant's turn after the first")
    return Row(index, where, record, messages, _with_system_prompt(task, messages), None)


def _with_system_prompt(task: Task, messages: list[Message]) -> list[Message]:
    if task.system_prompt and messages[0]["role"] != "system":
        return [{"role": "system", "content": task.system_prompt}, *messages]
    return messages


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
        if isinstance(message, dict) and message.get("tool_calls") and message.get("content") is None:
            message["content"] = ""
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise InputError(f"{where}: message {index} needs a role and a content, both text, not {excerpt(message)}")
        made = message.get("tool_calls") or []
        if not isinstance(made, list) or not all(isinstance(call, dict) and "function" in call for call in made):
            raise InputError(f"{where}: message {index}: tool_calls should be a list of calls, not {excerpt(made)}")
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
