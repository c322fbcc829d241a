"""What a request and a reply are, whichever API they came by."""

import contextlib
import json
import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from kuberl import content
from kuberl.chat.calls import Call, ToolSchema
from kuberl.episodes import Message
from kuberl.text import excerpt

Json = dict[str, Any]
Kind = Literal["reasoning", "text"]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# These change nothing about a reply.
_HARMLESS = (
    *("model", "stream", "stream_options", "metadata", "user", "store", "include", "service_tier"),
    *("safety_identifier", "cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# Values that ask for what the endpoint does anyway.
_USUAL: dict[str, Sequence[Any]] = {
    "tool_choice": ("auto", "none", {"type": "auto"}, {"type": "none"}),
    "parallel_tool_calls": (True,),
    "response_format": ({"type": "text"},),
    "text": ({"format": {"type": "text"}},),
    "truncation": ("disabled",),
    "logprobs": (False,),
    "background": (False,),
}


class ApiError(Exception):
    """Each API gives it its own shape."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


class ImageUrl(NamedTuple):
    url: str
    place: str  # in the request


@dataclass(frozen=True)
class Request:
    messages: list[Message]  # in OpenAI's form, but each content is a list of text and ImageUrl
    tools: list[ToolSchema]
    stop: list[str]
    reads_calls: bool
    ignored: list[str]  # the names of parameters


class Begun(NamedTuple):
    prompt_tokens: int


class Delta(NamedTuple):
    kind: Kind
    text: str


@dataclass(frozen=True)
class Reply:
    reasoning: str
    text: str
    calls: Sequence[Call]
    is_cut: bool
    stop_string: str | None
    prompt_tokens: int
    sampled_tokens: int
    reasoning_tokens: int


class Exchange(Protocol):
    """One call. A stream has the events of `begin`, of each `delta`, and then of `end` or `fail`."""

    request: Request

    def whole(self, reply: Reply) -> Json: ...
    def begin(self, prompt_tokens: int) -> Iterator[str]: ...
    def delta(self, delta: Delta) -> Iterator[str]: ...
    def end(self, reply: Reply) -> Iterator[str]: ...
    def fail(self, error: ApiError) -> Iterator[str]: ...


def event(data: Json) -> str:
    """A server-sent event, named after its type if it has one."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def openai_error(error: ApiError) -> Json:
    return {"error": {"message": str(error), "type": "invalid_request_error", "code": error.code, "param": None}}


@contextlib.contextmanager
def reading(place: str, value: Any, should: str) -> Iterator[None]:
    """Turns whatever a value of the wrong shape raises into an error that names its place."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError):
        raise ApiError(f"{place}: {should}, not {excerpt(value, 200)}") from None


def each_of(body: Json, key: str, *, required: bool = False) -> Iterator[tuple[str, Any]]:
    """The items of a list, each with its place."""
    items = body.get(key) or []
    if not isinstance(items, list) or (required and not items):
        raise ApiError(f"{key}: should be a list{' of at least one' if required else ''}")
    return ((f"{key}.{index}", item) for index, item in enumerate(items))


def as_text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def role_of(message: Json) -> str:
    return _ROLES[message["role"]]


def openai_parts(said: Any, place: str) -> list[str | ImageUrl]:
    return [said] if isinstance(said, str) else [_openai_part(part, place) for part in said or ()]


def _openai_part(part: Json, place: str) -> str | ImageUrl:
    if (kind := part.get("type")) in content.IMAGE_PARTS:
        return ImageUrl(content.url_of(part), place)
    if other := content.untrained_kind(str(kind)) or ("a file" if kind in ("file", "input_file") else None):
        raise ApiError(f"{place}: a part is {other}, and only text and images are trained")
    return as_text(part["refusal" if kind == "refusal" else "text"])


def call_of(name: Any, arguments_json: Any, call_id: Any) -> Json:
    return Call(as_text(name), json.dumps(json.loads(arguments_json or "{}")), id=str(call_id or "")).in_openai_form()


def function_tool(tool: Json, place: str, kinds: Collection[str | None], schema_key: str) -> ToolSchema:
    with reading(place, tool, "should be a tool with a name and a schema"):
        if tool.get("type") not in kinds:
            raise ApiError(f"{place}: the endpoint has no {excerpt(tool.get('type'))} tool; give a function's schema")
        function = {"name": as_text(tool["name"]), "description": as_text(tool.get("description") or "")}
        parameters = {**(tool.get(schema_key) or {"type": "object", "properties": {}})}
        return {"type": "function", "function": function | {"parameters": parameters}}


def with_tool_names(messages: Sequence[Message]) -> list[Message]:
    """Some templates name the tool that a result came from."""
    names = {call["id"]: call["function"]["name"] for each in messages for call in each.get("tool_calls", ())}
    return [
        each | {"name": names[each["tool_call_id"]]} if each.get("tool_call_id") in names else each for each in messages
    ]


def stop_strings(body: Json, key: str) -> list[str]:
    stop = body.get(key) or []
    stop = [stop] if isinstance(stop, str) else stop
    if not isinstance(stop, list) or not all(isinstance(text, str) and text for text in stop):
        raise ApiError(f"{key}: should be text, or a list of texts")
    return stop


def ignored_in(body: Json, honoured: Iterable[str]) -> list[str]:
    settled = {*_HARMLESS, *honoured}
    return [
        name
        for name, value in body.items()
        if name not in settled and value not in (None, [], {}, *_USUAL.get(name, ()))
    ]
