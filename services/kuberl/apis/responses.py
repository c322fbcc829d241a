"""OpenAI's Responses."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kuberl.apis import common
from kuberl.apis.common import ApiError, Delta, Json, Kind, Reply, Request, each_of, reading
from kuberl.chat.calls import Call
from kuberl.episodes import Message
from kuberl.text import excerpt

# Each would bring messages that the endpoint does not have, or an answer that comes later.
_REFUSED = ("conversation", "prompt", "background")
_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}


@dataclass
class Stored:
    """What one episode's later calls may refer to, by id."""

    histories: dict[str, list[Message]] = field(default_factory=dict)  # through a response, without its instructions
    items: dict[str, Json] = field(default_factory=dict)


class Response:
    def __init__(self, body: Json, model: str, stored: Stored) -> None:
        for name in filter(body.get, _REFUSED):
            raise ApiError(f"{name}: is not supported; send the whole input, or previous_response_id")
        self._stored = stored
        self._history = _history(body, stored)
        with reading("instructions", instructions := body.get("instructions"), "should be text"):
            system = [{"role": "system", "content": [common.as_text(instructions)]}] if instructions else []
        self.request = Request(
            messages=common.with_tool_names([*system, *self._history]),
            tools=[common.function_tool(each, at, ["function"], "parameters") for at, each in each_of(body, "tools")],
            stop=[],
            reads_calls=body.get("tool_choice") != "none",
            ignored=common.ignored_in(body, ("input", "instructions", "previous_response_id", "tools")),
        )
        self._ids = {"reasoning": common.new_id("rs_"), "text": common.new_id("msg_")}
        self._head = {
            "id": common.new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **{name: body.get(name) for name in ("instructions", "previous_response_id", "metadata")},
            **dict.fromkeys(("error", "incomplete_details", "temperature", "top_p")),
            "tools": body.get("tools") or [],
            "tool_choice": "auto" if self.request.reads_calls else "none",
            "parallel_tool_calls": True,
        }
        self._numbers = itertools.count()
        self._index = -1  # of the item that is being streamed
        self._open: Kind | None = None
        self._said = ""

    def whole(self, reply: Reply) -> Json:
        output = [self._item("reasoning", reply.reasoning)] if reply.reasoning else []
        # Even an empty reply has a message, so that a client which drops reasoning still repeats the turn.
        output += [self._item("text", reply.text)] if reply.text or not reply.calls else []
        output += map(_call_item, reply.calls)
        history = list(self._history)
        for item in output:
            self._stored.items[item["id"]] = item
            _add(history, item, "output")
        self._stored.histories[str(self._head["id"])] = history
        is_cut = reply.is_cut and not reply.calls
        ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}} if is_cut else {}
        return self._head | {"status": "completed", "output": output, "usage": _usage(reply), **ending}

    def begin(self, prompt_tokens: int) -> Iterator[str]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._head | {"status": "in_progress", "output": []})

    def delta(self, delta: Delta) -> Iterator[str]:
        yield from self._switch_to(delta.kind)
        self._said += delta.text
        yield self._text_event(delta.kind, "delta", delta=delta.text)

    def end(self, reply: Reply) -> Iterator[str]:
        response = self.whole(reply)
        if not reply.calls:
            yield from self._switch_to("text")
        yield from self._switch_to(None)
        for index, item in enumerate(response["output"]):
            if item["type"] == "function_call":
                place = {"output_index": index, "item_id": item["id"]}
                begun = item | {"arguments": "", "status": "in_progress"}
                yield self._event("output_item.added", output_index=index, item=begun)
                yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
                yield self._event("function_call_arguments.done", **place, arguments=item["arguments"])
                yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> Iterator[str]:
        failure = {"status": "failed", "output": [], "error": {"code": "server_error", "message": str(error)}}
        yield self._event("failed", response=self._head | failure)

    def _switch_to(self, kind: Kind | None) -> Iterator[str]:
        if kind == self._open:
            return
        if self._open:
            item = self._item(self._open, self._said)
            yield self._text_event(self._open, "done", text=self._said)
            yield self._part_event(self._open, "content_part.done", part=item["content"][0])
            yield self._event("output_item.done", output_index=self._index, item=item)
        self._open = kind
        self._said = ""
        if kind:
            self._index += 1
            item = self._item(kind, "")
            begun = item | {"status": "in_progress", "content": []}
            yield self._event("output_item.added", output_index=self._index, item=begun)
            yield self._part_event(kind, "content_part.added", part=item["content"][0])

    def _item(self, kind: Kind, text: str) -> Json:
        part = {"type": _PART_TYPES[kind], "text": text}
        item = {"id": self._ids[kind], "status": "completed"}
        if kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        return item | {"type": "message", "role": "assistant", "content": [part | {"annotations": [], "logprobs": []}]}

    def _text_event(self, kind: Kind, stage: str, **fields: Any) -> str:
        fields |= {"logprobs": []} if kind == "text" else {}
        return self._part_event(kind, f"{_PART_TYPES[kind]}.{stage}", **fields)

    def _part_event(self, kind: Kind, name: str, **fields: Any) -> str:
        return self._event(name, item_id=self._ids[kind], output_index=self._index, content_index=0, **fields)

    def _event(self, name: str, **fields: Any) -> str:
        return common.event({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})


def count(tokens: int) -> Json:
    return {"object": "response.input_tokens", "input_tokens": tokens}


def _history(body: Json, stored: Stored) -> list[Message]:
    history: list[Message] = []
    if previous := body.get("previous_response_id"):
        if str(previous) not in stored.histories:
            problem = f"previous_response_id: this episode has had no response {excerpt(previous)}"
            raise ApiError(problem, "previous_response_not_found")
        history += stored.histories[previous]
    if isinstance(body.get("input"), str):
        return [*history, {"role": "user", "content": [body["input"]]}]
    for place, item in each_of(body, "input", required=not history):
        with reading(place, item, "should be a message, reasoning, a function's call or output, or a known item's id"):
            is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
            _add(history, stored.items[item["id"]] if is_reference else item, place)
    return history


def _add(history: list[Message], item: Json, place: str) -> None:
    """One reply is several items, which become one message: its reasoning, its text, and its calls."""
    is_open = history and history[-1]["role"] == "assistant"
    match item.get("type") or "message":
        case "reasoning":
            thought = "".join(part["text"] for part in item.get("content") or item.get("summary") or ())
            history.append({"role": "assistant", "content": [], "reasoning_content": thought})
        case "function_call":
            reply = history.pop() if is_open else {"role": "assistant", "content": []}
            call = common.call_of(item["name"], item["arguments"], item["call_id"])
            history.append(reply | {"tool_calls": [*reply.get("tool_calls", ()), call]})
        case "function_call_output":
            parts = common.openai_parts(item["output"], place)
            history.append({"role": "tool", "tool_call_id": common.as_text(item["call_id"]), "content": parts})
        case "message":
            joins = is_open and item["role"] == "assistant" and not history[-1]["content"]
            message = history.pop() if joins else {"role": common.role_of(item)}
            history.append(message | {"content": common.openai_parts(item["content"], place)})
        case _:
            raise ValueError


def _call_item(call: Call) -> Json:
    names = {"type": "function_call", "id": common.new_id("fc_"), "call_id": call.id, "name": call.name}
    return names | {"arguments": call.arguments_json, "status": "completed"}


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": reply.sampled_tokens,
        "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
        "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
    }
