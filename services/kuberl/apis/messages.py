"""Anthropic's Messages."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from kuberl.apis import common
from kuberl.apis.common import ApiError, Delta, ImageUrl, Json, Kind, Reply, Request, each_of, reading
from kuberl.chat.calls import Call, ToolSchema
from kuberl.episodes import Message
from kuberl.text import excerpt

# Clients need one on each thinking block. Nothing checks it.
_SIGNATURE = "kuberl"
# Claude Code begins its system prompt with such a block, which differs in every call.
_BILLING = "x-anthropic-billing-header"
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 424: "api_error"}
_NOT_PARTS = ("tool_use", "tool_result", "thinking", "redacted_thinking")


class Thread(NamedTuple):
    """What a later call of the episode may go on from, by the id of its last reply."""

    messages: list[Message]
    tools: list[ToolSchema]


class AnthropicMessage:
    def __init__(self, body: Json, model: str, threads: dict[str, Thread], *, only_counts: bool = False) -> None:
        if body.get("compaction"):
            raise ApiError("compaction: is not supported; ask for a summary in a call of your own")
        turns = [turn for place, each in each_of(body, "messages", required=True) for turn in _messages(each, place)]
        if turns[-1]["role"] == "assistant" and not only_counts:
            raise ApiError("messages: the last must be the user's; to open the first reply, set the task's prefill")
        tools = [
            common.function_tool(each, at, [None, "custom"], "input_schema") for at, each in each_of(body, "tools")
        ]
        before = _continued(body.get("thread"), threads) or Thread(_system(body.get("system")), tools)
        self.request = Request(
            messages=common.with_tool_names([*before.messages, *turns]),
            tools=before.tools,
            stop=common.stop_strings(body, "stop_sequences"),
            reads_calls=body.get("tool_choice") != {"type": "none"},
            ignored=common.ignored_in(body, ("messages", "system", "tools", "stop_sequences", "thread")),
        )
        self._threads = threads if body.get("thread") else {}
        self._head = {"id": common.new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._index = -1  # of the block that is being streamed
        self._open: Kind | None = None

    def whole(self, reply: Reply) -> Json:
        blocks = [_block("reasoning", reply.reasoning) | {"signature": _SIGNATURE}] if reply.reasoning else []
        # Even an empty reply has text, so that a client which drops thinking still repeats the turn.
        blocks += [_block("text", reply.text)] if reply.text or not reply.calls else []
        blocks += map(_tool_use, reply.calls)
        said = _messages({"role": "assistant", "content": blocks}, "reply")
        self._threads[self._head["id"]] = Thread([*self.request.messages, *said], self.request.tools)
        return self._head | {"content": blocks, **_ending(reply), "usage": _usage(reply)}

    def begin(self, prompt_tokens: int) -> Iterator[str]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield common.event({"type": "message_start", "message": message})

    def delta(self, delta: Delta) -> Iterator[str]:
        yield from self._switch_to(delta.kind)
        name = _block(delta.kind, "")["type"]
        yield self._event("delta", delta={"type": f"{name}_delta", name: delta.text})

    def end(self, reply: Reply) -> Iterator[str]:
        if not reply.calls:
            yield from self._switch_to("text")
        yield from self._switch_to(None)
        for call in reply.calls:
            self._index += 1
            yield self._event("start", content_block=_tool_use(call) | {"input": {}})
            yield self._event("delta", delta={"type": "input_json_delta", "partial_json": call.arguments_json})
            yield self._event("stop")
        whole = self.whole(reply)  # which also keeps it for the thread
        yield common.event({"type": "message_delta", "delta": _ending(reply), "usage": whole["usage"]})
        yield common.event({"type": "message_stop"})

    def fail(self, error: ApiError) -> Iterator[str]:
        yield common.event(anthropic_error(error))

    def _switch_to(self, kind: Kind | None) -> Iterator[str]:
        if kind == self._open:
            return
        if self._open == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        if self._open:
            yield self._event("stop")
        self._open = kind
        if kind:
            self._index += 1
            yield self._event("start", content_block=_block(kind, ""))

    def _event(self, stage: str, **fields: Any) -> str:
        return common.event({"type": f"content_block_{stage}", "index": self._index, **fields})


def anthropic_error(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def count(tokens: int) -> Json:
    return {"input_tokens": tokens}


def models(name: str) -> Json:
    model = {"type": "model", "id": name, "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {"data": [model | {"lifecycle": "active"}], "has_more": False, "first_id": name, "last_id": name}


def _continued(given: Any, threads: dict[str, Thread]) -> Thread | None:
    """Anthropic's tool runner sends only the new messages, and expects the server to hold the rest."""
    with reading("thread", given, "should be of the type create, or continue from a reply of this episode's thread"):
        if given is None or given["type"] == "create":
            return None
        return threads[given["previous_message_id"]]


def _system(given: Any) -> list[Message]:
    with reading("system", given, "should be text, or a list of text blocks"):
        texts = [block["text"] for block in _blocks(given) if not block["text"].startswith(_BILLING)]
        return [{"role": "system", "content": ["\n".join(texts)]}] if any(texts) else []


def _messages(given: Json, place: str) -> list[Message]:
    """A user's message may hold tools' results, each of which becomes a message of its own."""
    with reading(place, given, "needs a known role, and text or a list of blocks"):
        blocks = _blocks(given["content"])
        message: Message = {"role": common.role_of(given), "content": _parts(blocks, place)}
        if thought := "".join(each["thinking"] for each in blocks if each["type"] == "thinking"):
            message["reasoning_content"] = thought
        if uses := [each for each in blocks if each["type"] == "tool_use"]:
            message["tool_calls"] = [common.call_of(use["name"], json.dumps(use["input"]), use["id"]) for use in uses]
        results = [_result(each, place) for each in blocks if each["type"] == "tool_result"]
        return [*results, message] if message["content"] or not results else results


def _result(block: Json, place: str) -> Message:
    parts = _parts(_blocks(block.get("content")), place)
    return {"role": "tool", "tool_call_id": common.as_text(block["tool_use_id"]), "content": parts}


def _blocks(said: Any) -> list[Json]:
    return [{"type": "text", "text": said}] if isinstance(said, str) else list(said or ())


def _parts(blocks: list[Json], place: str) -> list[str | ImageUrl]:
    parts: list[str | ImageUrl] = []
    for block in blocks:
        if block["type"] == "text":
            parts.append("\n" * bool(parts and isinstance(parts[-1], str)) + block["text"])
        elif block["type"] == "image":
            source = block["source"]
            url = f"data:{source['media_type']};base64,{source['data']}" if "data" in source else source.get("url")
            parts.append(ImageUrl(str(url), place))
        elif block["type"] not in _NOT_PARTS:
            raise ApiError(f"{place}: a block is {excerpt(block['type'])}, and only text and images are trained")
    return parts


def _block(kind: Kind, text: str) -> Json:
    return {"type": "text", "text": text} if kind == "text" else {"type": "thinking", "thinking": text, "signature": ""}


def _tool_use(call: Call) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments_json)}


def _ending(reply: Reply) -> Json:
    if reply.stop_string and not reply.calls:
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
    reason = "tool_use" if reply.calls else "max_tokens" if reply.is_cut else "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(reply: Reply) -> Json:
    return {"input_tokens": reply.prompt_tokens, "output_tokens": reply.sampled_tokens}
