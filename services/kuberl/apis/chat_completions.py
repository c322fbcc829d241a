"""OpenAI's Chat Completions."""

import time
from collections.abc import Iterator
from typing import Any

from kuberl.apis import common
from kuberl.apis.common import ApiError, Delta, Json, Reply, Request, each_of, reading
from kuberl.chat import reasoning
from kuberl.chat.calls import ToolSchema
from kuberl.episodes import Message

_FIELDS = {"reasoning": "reasoning_content", "text": "content"}


class ChatCompletion:
    def __init__(self, body: Json, model: str) -> None:
        if body.get("n") not in (None, 1):
            raise ApiError("n: must be 1; make a call for each reply")
        self.request = Request(
            messages=[_message(each, place) for place, each in each_of(body, "messages", required=True)],
            tools=[_tool(each, place) for place, each in each_of(body, "tools")],
            stop=common.stop_strings(body, "stop"),
            reads_calls=body.get("tool_choice") != "none",
            ignored=common.ignored_in(body, ("messages", "tools", "stop", "n")),
        )
        options = body.get("stream_options")
        self._streams_usage = isinstance(options, dict) and options.get("include_usage")
        self._head = {"id": common.new_id("chatcmpl-"), "created": int(time.time()), "model": model}

    def whole(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": (reply.text or None) if reply.calls else reply.text}
        message |= {"tool_calls": [call.in_openai_form() for call in reply.calls]} if reply.calls else {}
        message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply), "logprobs": None}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def begin(self, prompt_tokens: int) -> Iterator[str]:
        yield self._choice({"role": "assistant", "content": ""})

    def delta(self, delta: Delta) -> Iterator[str]:
        yield self._choice({_FIELDS[delta.kind]: delta.text})

    def end(self, reply: Reply) -> Iterator[str]:
        for index, call in enumerate(reply.calls):
            yield self._choice({"tool_calls": [{"index": index, **call.in_openai_form()}]})
        yield self._choice({}, _finish_reason(reply))
        if self._streams_usage:
            yield self._chunk(choices=[], usage=_usage(reply))
        yield "data: [DONE]\n\n"

    def fail(self, error: ApiError) -> Iterator[str]:
        yield common.event(common.openai_error(error))

    def _choice(self, delta: Json, finish_reason: str | None = None) -> str:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _chunk(self, **fields: Any) -> str:
        return common.event(self._head | {"object": "chat.completion.chunk", **fields})


def models(name: str) -> Json:
    return {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "kuberl"}]}


def _message(given: Json, place: str) -> Message:
    with reading(place, given, "needs a known role, text, and JSON in its calls"):
        message: Message = {"role": common.role_of(given), "content": common.openai_parts(given.get("content"), place)}
        kept = ("name", "tool_call_id", *reasoning.FIELDS)
        message |= {key: given[key] for key in kept if isinstance(given.get(key), str)}
        if calls := given.get("tool_calls"):
            message["tool_calls"] = [
                common.call_of(call["function"]["name"], call["function"]["arguments"], call.get("id"))
                for call in calls
            ]
        return message


def _tool(given: Json, place: str) -> ToolSchema:
    with reading(place, given, "should be a function tool"):
        common.as_text(given["function"]["name"])
        return given


def _finish_reason(reply: Reply) -> str:
    return "tool_calls" if reply.calls else "length" if reply.is_cut else "stop"


def _usage(reply: Reply) -> Json:
    counts = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.sampled_tokens}
    details = {"reasoning_tokens": reply.reasoning_tokens}
    return counts | {"total_tokens": sum(counts.values()), "completion_tokens_details": details}
