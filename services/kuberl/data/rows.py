"""From a record of any source to the one form that the rest of the system knows."""

import contextlib
import dataclasses
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from kuberl import content, images, limits
from kuberl.data import image_columns, image_files, sources
from kuberl.data.formats import Record
from kuberl.data.image_columns import Choice
from kuberl.data.json_text import Written
from kuberl.data.row_images import RowImages
from kuberl.episodes import Message
from kuberl.errors import InputError
from kuberl.images import Image, ImageError
from kuberl.spec.tasks import Task
from kuberl.text import excerpt, literal, suggest

_ANSWER_FIELDS = ("answer", "reward_model.ground_truth")
_ABSENT = object()
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\{(\s*["'](role|content)["']\s*:|(?=.*["']role["']\s*:)(?=.*["']content["']\s*:).*\]\s*$)""", re.DOTALL
)


@dataclass(frozen=True, slots=True)
class Row:
    index: int
    where: str
    record: dict[str, Any]
    prompt: str | list[Message]
    messages: list[Message]
    answer: Any
    image_sources: Mapping[str, image_files.Source] = dataclasses.field(default_factory=dict)  # by hash

    def read_images(self) -> dict[str, Image]:
        """By hash. Raises ImageError, with a whole message."""
        found = {}
        for image in (each for message in self.messages for each in content.images_in(content.parts_of(message))):
            source = self.image_sources[image.hash]
            try:
                image.data = image_files.read(source)
                if images.hash_of(image.data) != image.hash:
                    raise ImageError("has changed since the job started")
            except ImageError as error:
                raise ImageError(f"{image_files.subject(source)} {error}") from None
            found[image.hash] = image
        return found

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The tools that a finished conversation was offered."""
        tools = self.record.get("tools") or []
        with contextlib.suppress(ValueError):
            tools = json.loads(tools) if isinstance(tools, str) else tools
        if not isinstance(tools, list) or not all(map(_has_function, tools)):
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
        in_reasoning: bool = False,
    ) -> dict[str, Any]:
        """All that a reward may ask about an episode. Of its `messages` the first are `given`; none means one reply."""
        if not messages:
            messages = [*self.messages, {"role": "assistant", "content": (task.prefill or "") + completion}]
            given = len(self.messages)
        return (
            self.for_user_code()
            | {
                "messages": list(messages),
                "given": given,
                "beside_calls": {},  # by a reply's place in `messages`: its text without its calls, if that differs
                "response": "\n".join(message["content"] for message in messages[given:]),
                "completion": completion,
                "completion_ids": completion_ids,
                "ending": ending,
                "in_reasoning": in_reasoning,
            }
        )


def read_rows(task: Task, place: str, evaluation: bool, run_seed: int) -> Iterator[Row]:
    records = read_records(task, place, evaluation, run_seed, whole=False)
    return (understand(task, index, record, whole=False) for index, record in enumerate(records))


def read_records(task: Task, place: str, evaluation: bool, run_seed: int, *, whole: bool) -> Iterator[Record]:
    """With `whole`, a row's messages are a finished conversation, and not a prompt."""
    # Hashed, since reasoning-gym seeds row i with seed + i, and held-out rows must not repeat training rows.
    data = task.data
    seed = xxhash.xxh32_intdigest(f"{run_seed}/{evaluation}/{task.name}".encode()) >> 1
    labels = [data.answer_field] if data.answer_field else _ANSWER_FIELDS
    fields = [data.prompt_field, *([data.messages_field] if whole else []), *labels]
    for record in itertools.islice(sources.records(data, f"{place}.data", seed, fields), data.limit):
        attached: dict[str, bytes] = {}
        yield record._replace(value=_plain_record(record.where, record.value, labels, attached), attached=attached)


def understand(task: Task, index: int, record: Record, *, whole: bool, why_text_only: str | None = None) -> Row:
    return understand_with_choice(task, index, record, whole=whole, why_text_only=why_text_only)[0]


def understand_with_choice(
    task: Task, index: int, record: Record, *, whole: bool, why_text_only: str | None
) -> tuple[Row, Choice]:
    found = RowImages(record, why_text_only)
    row = (_conversation if whole else _question)(task, index, record.where, record.value, found)
    choice = _add_images(task, row, found)
    return dataclasses.replace(row, image_sources=found.sources) if found.sources else row, choice


def _add_images(task: Task, row: Row, found: RowImages) -> Choice:
    record = row.record
    field = task.data.image_field
    if field == "":
        if found.has_empty_parts:
            raise InputError(f'{row.where}: the messages have an image part with no image, and data.imageField is ""')
        return Choice()
    # The task's system prompt may speak of the marker.
    messages = row.messages[1:] if row.messages[0]["content"] == task.system_prompt else row.messages
    image_columns.refuse_untrained(record, messages, row.where)
    if field:
        found.add(messages, _required(record, field, row.where, "imageField"), f"{row.where}: field {field!r}")
        return Choice()
    choice = image_columns.choose(record, messages, found, row.where)
    if choice.column:
        found.add(messages, record[choice.column], f"{row.where}: field {choice.column!r}")
    return choice


def _plain_record(where: str, record: Any, labels: Sequence[str], attached: dict[str, bytes]) -> dict[str, Any]:
    """Files of media go into `attached`."""

    def plain_or_attached(value: Any) -> Any:
        if (data := image_files.media_bytes(value)) is None:
            return _plain(value)
        attached[name := image_files.ATTACHED + images.hash_of(data)] = data
        return name

    encode = json.JSONEncoder(default=plain_or_attached, ensure_ascii=False).encode
    if not isinstance(record, dict):
        raise InputError(f"{where}: a row should be an object with named fields, not {excerpt(record)}")
    # Rows cross processes as JSON. Convert now, so that every reader sees dates and the like in the same form.
    try:
        text = encode(record)
        if len(text.encode()) > limits.ROW_BYTES:
            largest = max(record, key=lambda key: len(encode(record[key])))
            raise InputError(f"{where}: field {largest!r}: the row is over the limit of {limits.ROW_BYTES >> 20} MiB")
        plain: dict[str, Any] = json.loads(text)
    except ImageError as error:
        raise InputError(f"{where}: field {_failing_field(record, encode)!r}: the image {error}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where}: the row is not plain data: {error}") from None
    if text.count("[") + text.count("{") > limits.NESTING and _is_deeper(plain, limits.NESTING):
        raise InputError(f"{where}: the row is nested over {limits.NESTING} deep")
    for field in labels:
        if isinstance(label := _find(record, field), Written):
            plain[field] = label.text
    return plain


def _failing_field(record: dict[str, Any], encode: Callable[[Any], str]) -> str | None:
    for key, value in record.items():
        try:
            encode(value)
        except ImageError:
            return key
    return None


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(child, levels - 1) for child in children)


def _question(task: Task, index: int, where: str, record: dict[str, Any], found: RowImages) -> Row:
    field = task.data.prompt_field
    prompt = _prompt(_required(record, field, where, "promptField"), f"{where}: field {field!r}", found)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if messages[-1]["role"] == "assistant":
        fix = "remove it, or open the reply with the task's prefill"
        raise InputError(f"{where}: field {field!r}: ends with the assistant's turn; {fix}")
    return Row(index, where, record, prompt, _with_system_prompt(task, messages), _answer(task, record, where))


def _conversation(task: Task, index: int, where: str, record: dict[str, Any], found: RowImages) -> Row:
    field = task.data.messages_field
    if (
        field == "messages"
        and _find(record, field) in (_ABSENT, None, "")
        and _find(record, task.data.prompt_field) is not _ABSENT
    ):
        row = _question(task, index, where, record, found)
        field = answer_field(task, record)
        label = _required(record, field, where, "answerField")
        if isinstance(label, list) or _MESSAGES_AS_TEXT.match(str(label)):  # TRL's prompt and completion
            turns = _prompt(label, f"{where}: field {field!r}", found)
            if isinstance(turns, str) or turns[0]["role"] != "assistant":
                raise InputError(f"{where}: field {field!r}: should begin with the assistant's turn")
            return dataclasses.replace(row, messages=[*row.messages, *turns])
        if not isinstance(label, str | int | float) or not str(label).strip():
            raise InputError(f"{where}: field {field!r}: sft needs text or a number, not {excerpt(label)}")
        return dataclasses.replace(row, messages=[*row.messages, {"role": "assistant", "content": str(label)}])
    messages = _prompt(
        _required(record, field, where, "messagesField, or promptField and answerField"),
        f"{where}: field {field!r}",
        found,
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
    if isinstance(value, bytes):  # as some writers of parquet store text
        return value.decode(errors="backslashreplace")
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _find(record: Any, field: str) -> Any:
    """In any case, if just one name fits. Dots reach inside, into JSON text too."""
    if isinstance(record, str) and record.startswith("{"):
        with contextlib.suppress(ValueError):
            record = literal(record)
    if not isinstance(record, dict):
        return _ABSENT
    if field in record:
        return record[field]
    if len(alike := [key for key in record if str(key).strip().casefold() == field.casefold()]) == 1:
        return record[alike[0]]
    head, dot, rest = field.partition(".")
    return _find(_find(record, head), rest) if dot else _ABSENT


def _required(record: dict[str, Any], field: str, where: str, setting: str) -> Any:
    if (value := _find(record, field)) is _ABSENT:
        inner = [f"{key}.{name}" for key, child in record.items() if isinstance(child, dict) for name in child]
        raise InputError(f"{where}: no field {field!r}; set data.{setting}: {suggest(field, [*record, *inner])}")
    return value


def messages_of(value: Any, where: str) -> list[Message]:
    """Chat messages from outside a data set, held to the same rules. They can bring no images."""
    record = Record(where, {})
    messages = _prompt(value, where, RowImages(record, "only the row's own images are scored"))
    if isinstance(messages, str):
        raise InputError(f"{where}: should be a list of chat messages, not {excerpt(value)}")
    return messages


def _prompt(value: Any, where: str, found: RowImages) -> str | list[Message]:
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
        try:
            value = literal(value)
        except ValueError as error:
            raise InputError(f"{where}: looks like chat messages as JSON text, but is broken: {error}") from None
    if isinstance(value, str) and value.strip():
        return _within_limit(value, where)
    if (
        isinstance(value, list)
        and value
        and all(isinstance(part, dict) and "type" in part and "role" not in part for part in value)
    ):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list) or not value:
        raise InputError(f"{where}: should be text or a list of chat messages, not {excerpt(value)}")
    for index, message in enumerate(value):
        if isinstance(message, dict) and message.get("tool_calls") and message.get("content") is None:
            message["content"] = ""
        if isinstance(message, dict) and isinstance(message.get("content"), str | list):
            _read_content(message, f"{where}: message {index}", found)
        if not isinstance(message, dict) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
            raise InputError(f"{where}: message {index} needs a role and a content, both text, not {excerpt(message)}")
        if (role := message["role"]) in ("human", "gpt") or not role.islower():  # a template would show it as it is
            raise InputError(f"{where}: message {index}: write system, user, assistant or tool, not {excerpt(role)}")
        made = message.get("tool_calls") or []
        if not isinstance(made, list) or not all(map(_has_function, made)):
            raise InputError(f"{where}: message {index}: tool_calls should be a list of calls, not {excerpt(made)}")
    # Parquet gives every message the keys of all the others, as nulls.
    return [{key: part for key, part in message.items() if part is not None} for message in value]


def _has_function(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("function"), dict)


def _read_content(message: Message, where: str, found: RowImages) -> None:
    """Leaves the message with text for its content."""
    beside = message.pop("images") if message.get("images") else None  # as Ollama has them
    if isinstance(message["content"], list):
        message |= content.joined(found.parts(message["content"], where))
    if beside and "role" in message:
        found.add([message], beside, where)
    if message.get("images") and message.get("role") == "assistant":
        raise InputError(f"{where}: the assistant's turn holds an image, and a model writes only text")
    _within_limit(message["content"], where)


def _within_limit(text: str, where: str) -> str:
    if len(text) > limits.MESSAGE_CHARACTERS:
        raise InputError(f"{where}: is over the limit of {limits.MESSAGE_CHARACTERS:,} characters for a message")
    return text


def _answer(task: Task, record: dict[str, Any], where: str) -> Any:
    field = answer_field(task, record)
    graders = [reward.score_name for reward in task.rewards if reward.needs_answer]
    if not graders and task.data.answer_field is None:
        return None if (value := _find(record, field)) is _ABSENT else value
    value = _required(record, field, where, "answerField")
    if graders and not _is_label(value):
        needs = "a list of accepted answers as text" if isinstance(value, list) else "text or a number"
        raise InputError(f"{where}: field {field!r}: the {graders[0]} reward needs {needs}, not {excerpt(value)}")
    return value


def _is_label(value: Any) -> bool:
    if isinstance(value, list):  # a list of numbers could as well be an interval
        return bool(value) and all(isinstance(each, str) and each.strip() for each in value)
    if isinstance(value, str):
        return bool(value.strip())
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
