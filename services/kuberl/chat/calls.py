"""Tool calls, as models write them."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kuberl.episodes import Message
from kuberl.text import encodable

ToolSchema = dict[str, Any]

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_INSTRUCTIONS = """\
You can call these tools:
{tools}

To call one, write its name and arguments as JSON, like this, and wait for the result:
<tool_call>
{{"name": "NAME", "arguments": {{"PARAMETER": "VALUE"}}}}
</tool_call>"""


@dataclass(frozen=True)
class Call:
    name: str = ""
    arguments_json: str = "{}"
    problem: str | None = None  # what to tell the model, if it is malformed

    def in_openai_form(self, call_id: str) -> dict[str, Any]:
        return {"id": call_id, "type": "function", "function": {"name": self.name, "arguments": self.arguments_json}}


def call_ids(reply: int, count: int) -> list[str]:
    """Nine letters and digits, which some templates insist on."""
    return [f"call{reply:03d}{index:02d}" for index in range(count)]


# From a reply to its text without the calls, and the calls.
Parser = Callable[[str], tuple[str, list[Call]]]


def hermes(reply: str) -> tuple[str, list[Call]]:
    thought, answer = _split_thinking(reply)
    calls = [call for text in _TAGGED.findall(answer) for call in _calls(text)]
    return thought + _TAGGED.sub("", answer), calls


def llama3(reply: str) -> tuple[str, list[Call]]:
    thought, answer = _split_thinking(reply)
    answer = answer.strip().removeprefix("<|python_tag|>").lstrip()
    # Other JSON is an answer.
    if (
        answer.startswith("{")
        and '"name"' in answer
        and re.search('"parameters"|"arguments"|^{\\s*"name"[^}]*$', answer)
    ):
        return thought, list(_calls(answer))
    return reply, []


PARSERS: dict[str, Parser] = {"hermes": hermes, "llama3": llama3}


def _split_thinking(reply: str) -> tuple[str, str]:
    """A call that the model only thinks about is not made."""
    thought, end, answer = reply.rpartition("</think>")
    return (reply, "") if not end and "<think>" in reply else (thought + end, answer)


def _calls(text: str) -> Iterator[Call]:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    # Not strict, since code often comes with real line breaks in it.
    decoder = json.JSONDecoder(strict=False, parse_constant=refuse)
    rest = text.strip()
    while True:
        try:
            value, end = decoder.raw_decode(rest)
            yield _call(value)
        except (ValueError, RecursionError) as error:
            yield Call(problem=f"the call is not valid JSON: {str(error)[:200]}")
            return
        if not (rest := rest[end:].lstrip("; \t\r\n")).startswith("{"):
            return


def _call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or not name.isprintable():
        return Call(problem='a call must be a JSON object with "name" and "arguments"')
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        return Call(name, problem="the arguments must be a JSON object, with a key for each parameter")
    return Call(name, encodable(json.dumps(arguments, allow_nan=False, ensure_ascii=False)))


def with_parsed_arguments(call: Any) -> Any:
    try:
        text = json.dumps(json.loads(call["function"]["arguments"]), ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": json.loads(encodable(text))}}
    except (LookupError, TypeError, ValueError):
        return call


def spelled_out(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> list[Message]:
    """For a template that knows no tools: their list, calls and results as the text of ordinary messages."""
    plain: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            text = f"{plain.pop()['content']}\n{result}" if before.get("role") == "tool" else result
            plain.append({"role": "user", "content": text})
        elif message.get("tool_calls"):
            calls = [json.dumps(call.get("function", call), ensure_ascii=False) for call in message["tool_calls"]]
            parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            plain.append({"role": message["role"], "content": "\n".join(filter(None, parts))})
        else:
            plain.append(message)
    if not tools:
        return plain
    listed = _INSTRUCTIONS.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    if plain[0]["role"] == "system":
        return [plain[0] | {"content": f"{plain[0]['content']}\n\n{listed}"}, *plain[1:]]
    return [{"role": "system", "content": listed}, *plain]
