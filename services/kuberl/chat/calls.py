"""Tool calls, and how they are shown to a model whose template has no place for them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kuberl.episodes import Message
from kuberl.text import encodable

ToolSchema = dict[str, Any]


@dataclass(frozen=True)
class Call:
    name: str = ""
    arguments_json: str = "{}"
    problem: str | None = None  # what to tell the model, if it is malformed
    id: str = ""

    def in_openai_form(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments_json}}


def with_ids(calls: Sequence[Call], reply: int) -> list[Call]:
    """Nine letters and digits, which some templates insist on. Ids that the model wrote stay, if they are such."""
    written = [call.id for call in calls]
    if len(set(written)) == len(written) and all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in written):
        return list(calls)
    return [replace(call, id=f"call{reply:03d}{index:02d}") for index, call in enumerate(calls)]


def with_parsed_arguments(call: Any) -> Any:
    try:
        text = json.dumps(json.loads(call["function"]["arguments"]), ensure_ascii=False)
        return with_arguments(call, json.loads(encodable(text)))
    except (LookupError, TypeError, ValueError):
        return call


def with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": arguments}}


def spelled_out(messages: Sequence[Message]) -> list[Message]:
    """Calls and their results as the text of ordinary messages."""
    plain: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            text = f"{plain.pop()['content']}\n{result}" if before.get("role") == "tool" else result
            plain.append({"role": "user", "content": text})
        elif message.get("tool_calls"):
            calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message["tool_calls"]]
            parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(rest | {"content": "\n".join(filter(None, parts))})
        else:
            plain.append(message)
    return plain


def with_tools_listed(
    messages: Sequence[Message], tools: Sequence[ToolSchema], instruction: str, *, system: bool
) -> list[Message]:
    """In the system message or, without `system`, at the start of the first user turn."""
    schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    listed = f"You can call these tools:\n{schemas}\n\n{instruction}".rstrip()
    if system and messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{listed}"}, *messages[1:]]
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if system or first is None:
        return [{"role": "system" if system else "user", "content": listed}, *messages]
    asked = messages[first] | {"content": f"{listed}\n\n{messages[first]['content']}"}
    return [*messages[:first], asked, *messages[first + 1 :]]
