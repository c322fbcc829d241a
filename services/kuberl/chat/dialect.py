"""How a chat template takes tools, calls and reasoning. Each trait is found by rendering a small conversation."""

import functools
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kuberl.chat import calls, parsers, reasoning
from kuberl.chat.calls import Call, ToolSchema
from kuberl.chat.parsers import PARSERS, Parser, ParserError
from kuberl.chat.reasoning import Marks
from kuberl.episodes import Message
from kuberl.errors import InputError

PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}},
    },
}
_CALL = Call("probe_tool", '{"a": 1}', id="a" * 9)
PROBE_CALL = {"role": "assistant", "content": "", "tool_calls": [calls.with_parsed_arguments(_CALL.in_openai_form())]}
PROBE_RESULT = {"role": "tool", "name": _CALL.name, "tool_call_id": _CALL.id, "content": "PROBE"}
_QUESTION = {"role": "user", "content": "Question"}
_THOUGHT = dict.fromkeys(reasoning.FIELDS, "THOUGHT")

# Messages, tools and whether to open the next reply, to text. That is empty if the template refuses them.
Probe = Callable[[Sequence[Message], Sequence[ToolSchema], bool], str]


@dataclass(frozen=True)
class Tokens:
    """Patterns for the text of a tokenizer's added tokens."""

    control: re.Pattern[str]
    control_or_tag: re.Pattern[str]
    stop: re.Pattern[str]


@dataclass(frozen=True)
class _Written:
    """A call as the template writes it."""

    text: str
    parser: Parser  # that can read it
    arguments_as_text: bool  # whether the template wants JSON text, and not an object


class Dialect:
    def __init__(self, probe: Probe, setting: str, marks: Marks, tokens: Tokens) -> None:
        """`setting` is `model.toolParser`."""
        self._probe = probe
        self._setting = setting
        self._marks = marks
        self._tokens = tokens
        self._keeps_text = functools.cache(self._writes_text_before_calls)

    def adapted(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema]
    ) -> tuple[Sequence[Message], Sequence[ToolSchema]]:
        """The messages and tools to give the template."""
        messages = [self._with_reasoning(each) if each["role"] == "assistant" else each for each in messages]
        if not (tools or any(each["role"] == "tool" or each.get("tool_calls") for each in messages)):
            return messages, tools
        if self._takes_calls:
            messages = [self._with_calls(each) if each.get("tool_calls") else each for each in messages]
        else:
            messages = calls.spelled_out(messages)
        if tools and not self._lists_tools:
            return calls.with_tools_listed(messages, tools, self._instruction, system=self._takes_system), ()
        return messages, tools

    @functools.cached_property
    def parser(self) -> Parser:
        """The one that was named, or else the one that can read a call as the template writes it."""
        if self._named or not self._takes_calls:
            return self._named or PARSERS["hermes"]
        if self._written:
            return self._written.parser
        raise InputError(
            "spec.model.toolParser: the chat template writes tool calls in a form that no parser reads "
            f"({', '.join(PARSERS)}); name a function of yours as file.py:name, or the parser to use anyway, "
            "or set model.chatTemplate"
        )

    @functools.cached_property
    def needs_parsed_calls(self) -> bool:
        """Whether a reply's calls must go back to the template as `tool_calls`, since their text would not do."""
        if not (self._takes_calls and self._written):
            return False
        as_text = {"role": "assistant", "content": self._tokens.control.sub("", self._written.text)}
        parsed, spelled = (
            squeezed(self._probe([_QUESTION, reply, PROBE_RESULT], [PROBE_TOOL], True))
            for reply in (self._with_calls(PROBE_CALL), as_text)
        )
        return bool(parsed) and parsed != spelled

    def _with_reasoning(self, message: Message) -> Message:
        in_field = any(message.get(field) for field in reasoning.FIELDS)
        parts = reasoning.split(message["content"])
        as_tags = self._marks is reasoning.TAGS
        if not (in_field or parts.finished or (parts.unfinished and not as_tags)):
            return message
        thought, bare = reasoning.separated(message)
        if self._reads_reasoning_field:
            return bare | {"content": bare["content"].lstrip("\n")} | dict.fromkeys(reasoning.FIELDS, thought.strip())
        if as_tags and not in_field:
            return message
        if self._marks is reasoning.CHANNELS:  # a channel cannot stand inside a message's content
            return bare
        return bare | {"content": self._marks.open + thought + self._marks.close + bare["content"]}

    def _with_calls(self, message: Message) -> Message:
        if not self._written:
            return message
        # Given text that it has no place for, a template may refuse it, drop the calls, or end the turn too soon.
        if not self._keeps_text(any(field in message for field in reasoning.FIELDS)):
            message = message | {"content": ""}
        return _in_form(message, self._written.arguments_as_text)

    @functools.cached_property
    def _named(self) -> Parser | None:
        if self._setting == "auto":
            return None
        parser = parsers.named(self._setting)
        try:
            parser.read("An answer.", [PROBE_TOOL])
        except ParserError as error:
            raise InputError(str(error)) from None
        return parser

    @functools.cached_property
    def _written(self) -> _Written | None:
        for as_text in (False, True):
            text = self._turn(_in_form(PROBE_CALL, as_text))
            for parser in filter(None, (self._named, *PARSERS.values())):
                if _reads_probe(parser, text):
                    return _Written(text, parser, as_text)
        return None

    @functools.cached_property
    def _takes_calls(self) -> bool:
        """DeepSeek's templates write calls, and list no tools. Its distilled models lack the tokens for such calls."""
        if self._lists_tools or not (written := self._written):
            return self._lists_tools
        if self._named:
            return written.parser is self._named
        return bool(self._tokens.control_or_tag.match(written.text.lstrip()))

    @functools.cached_property
    def _instruction(self) -> str:
        """How to call a tool. The template's own call is the best example, since a family's versions differ."""
        example = self.parser.example
        if self._takes_calls and self._written:
            call = calls.with_arguments(Call("NAME", id=_CALL.id).in_openai_form(), {"PARAMETER": "VALUE"})
            example = self._turn(self._with_calls(PROBE_CALL | {"tool_calls": [call]}))
        what = "its name and arguments as JSON" if self.parser is PARSERS["hermes"] else "its name and arguments"
        return f"To call one, write {what}, like this, and wait for the result:\n{example}" if example else ""

    def _turn(self, reply: Message) -> str:
        """What the model would have to write for this reply, less its reasoning and the token that stops it."""
        opening = self._probe([_QUESTION], [PROBE_TOOL], True)
        whole = self._after(reply)
        turn = self._tokens.stop.split(whole[len(shared_start(opening, whole)) :], 1)[0]
        return reasoning.split(self._marks.as_tags(turn)).answer

    def _after(self, reply: Message) -> str:
        return self._probe([_QUESTION, reply], [PROBE_TOOL], False)

    @functools.cached_property
    def _lists_tools(self) -> bool:
        return _CALL.name in self._probe([_QUESTION], [PROBE_TOOL], True)

    @functools.cached_property
    def _takes_system(self) -> bool:
        return "PROBE" in self._probe([{"role": "system", "content": "PROBE"}, _QUESTION], [], True)

    @functools.cached_property
    def _reads_reasoning_field(self) -> bool:
        replies = ({"role": "assistant", "content": "Reply"}, PROBE_CALL)
        return any("THOUGHT" in self._after(reply | _THOUGHT) for reply in replies)

    def _writes_text_before_calls(self, with_reasoning: bool) -> bool:
        assert self._written
        reply = PROBE_CALL | {"content": "PROBE"} | (_THOUGHT if with_reasoning else {})
        return _CALL.name in self._after(_in_form(reply, self._written.arguments_as_text)).partition("PROBE")[2]


def squeezed(text: str) -> str:
    """For comparing renderings, since templates trim."""
    return "".join(text.split())


def shared_start(one: str, other: str) -> str:
    """It does not end inside a tag, as it would where one has <think> and the other <tool_call>."""
    shared = os.path.commonprefix([one, other])  # noqa: RUF071
    return shared if shared == one else re.sub(r"[<\[][^<>\[\]\s]*+\Z", "", shared)


def _reads_probe(parser: Parser, text: str) -> bool:
    try:
        found = parser.read(text, [PROBE_TOOL])[1]
    except ParserError:
        return False
    return [(call.name, call.arguments_json) for call in found] == [(_CALL.name, _CALL.arguments_json)]


def _in_form(reply: Message, arguments_as_text: bool) -> Message:
    def with_text(call: dict[str, Any]) -> dict[str, Any]:
        given = call["function"].get("arguments", {})
        return calls.with_arguments(call, given if isinstance(given, str) else json.dumps(given, ensure_ascii=False))

    return reply | {"tool_calls": list(map(with_text, reply["tool_calls"]))} if arguments_as_text else reply
