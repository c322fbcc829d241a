"""Reading tool calls, as each family of models writes them.

A parser is given a reply's answer, without the reasoning and with the control tokens. It returns the text around the
calls, and the calls. A malformed call has a `problem`, and hides no other. Every pattern that looks for a closing tag
also accepts the end of the text, which keeps the time linear.
"""

# DeepSeek's tags have full-width bars.
# ruff: noqa: RUF001

import inspect
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kuberl import usercode
from kuberl.chat import arguments
from kuberl.chat.calls import Call, ToolSchema
from kuberl.errors import InputError
from kuberl.text import encodable, excerpt

Tools = Sequence[ToolSchema]
Parsed = tuple[str, list[Call]]

_MOST_CALLS = 100  # that are read of one reply

_TAGGED = re.compile(r"<tool_call>(.*?)(?:(</tool_call>)|(?=<tool_call>)|\Z)", re.DOTALL)
# Qwen3-Coder often leaves out the outer tags.
_FUNCTION = re.compile(
    r"(?:<tool_call>\s*+)?<function=(.*?)(?:(</function>)|\Z)(?:\s*+</tool_call>)?"
    r"|<tool_call>.*?(?:</tool_call>|(?=<function=)|\Z)",
    re.DOTALL,
)
_MISTRAL = re.compile(r"\[TOOL_CALLS\](.*?)(?=\[TOOL_CALLS\]|\Z)", re.DOTALL)
_MISTRAL_HEAD = re.compile(r"([^\[{]*)(?:\[CALL_ID\]([^\[{]*))?(?:\[ARGS\])?")
_ADDRESSED = re.compile(r"<\|channel\|>to=([^\s<]*+) <\|message\|>(.*?)(?:<\|end\|>|\Z)", re.DOTALL)
_GEMMA = re.compile(r"<\|tool_call>(.*?)(?:<tool_call\|>|(?=<\|tool_call>)|\Z)", re.DOTALL)
_GEMMA_QUOTE = '<|"|>'
_BARE_KEY = re.compile(r'([{,])\s*+([^{}\[\],:"]++):')
_DEEPSEEK = re.compile(
    r"<｜tool▁call▁begin｜>(?P<json>.*?)(?:<｜tool▁call▁end｜>|(?=<｜tool▁call▁begin｜>)|\Z)"
    r"|<｜DSML｜invoke(?P<tags>.*?)(?:(?P<closed></｜DSML｜invoke>)|\Z)",
    re.DOTALL,
)
_DEEPSEEK_LIST = re.compile(r"<｜tool▁calls▁(?:begin|end)｜>|</?｜DSML｜(?:function|tool)_calls>")


class ParserError(Exception):
    """A user's parser failed."""


def hermes(answer: str, tools: Tools) -> Parsed:
    return _each(_TAGGED, answer, lambda match: _json_calls(match[1]))


def llama3(answer: str, tools: Tools) -> Parsed:
    text = answer.strip().removeprefix("<|python_tag|>").lstrip()
    # Other JSON is an answer.
    if text.startswith("{") and '"name"' in text and re.search('"parameters"|"arguments"|^{\\s*"name"[^}]*$', text):
        return "", _first(_checked(_json_calls(text)))
    return answer, []


def qwen3_coder(answer: str, tools: Tools) -> Parsed:
    def read(match: re.Match[str]) -> Iterator[Call]:
        if not match[2]:
            raise ValueError("it should begin with <function=NAME> and end with </function>")
        name, _, body = match[1].partition(">")
        # One line break on each side belongs to the tags. Any other white space is the value's, as in indented code.
        pattern = r"<parameter=(?P<key>[^<>\n]++)>\n?(?P<value>.*?)\n?"
        yield _call(name.strip(), arguments.typed(body, pattern, "</parameter>", name.strip(), tools))

    return _each(_FUNCTION, answer, read)


def glm(answer: str, tools: Tools) -> Parsed:
    def read(match: re.Match[str]) -> Iterator[Call]:
        if not match[2]:
            raise ValueError("it should end with </tool_call>")
        name, tag, body = match[1].partition("<")
        pattern = r"<arg_key>(?P<key>[^<>]++)</arg_key>\s*+<arg_value>(?P<value>.*?)"
        yield _call(name.strip(), arguments.typed(tag + body, pattern, "</arg_value>", name.strip(), tools))

    return _each(_TAGGED, answer, read)


def mistral(answer: str, tools: Tools) -> Parsed:
    def read(match: re.Match[str]) -> Iterator[Call]:
        text = match[1].strip()
        if text.startswith(("[", "{")):  # the older models list all their calls as JSON
            value = _json(text)[0]
            for each in value if isinstance(value, list) and value else [value]:
                call = _object_call(each)
                yield call if call.problem else replace(call, id=str(each.get("id", "")))
        elif head := _MISTRAL_HEAD.match(text):
            yield replace(_call(head[1].strip(), _json(text[head.end() :])[0]), id=(head[2] or "").strip())

    return _each(_MISTRAL, answer, read)


def gpt_oss(answer: str, tools: Tools) -> Parsed:
    """The reasoning's reader has already brought each header into one form."""

    def read(match: re.Match[str]) -> Iterator[Call]:
        yield _call(match[1].removeprefix("functions."), _json(match[2])[0])

    return _each(_ADDRESSED, answer, read)


def gemma(answer: str, tools: Tools) -> Parsed:
    def read(match: re.Match[str]) -> Iterator[Call]:
        name, brace, body = match[1].strip().removeprefix("call:").partition("{")
        # JSON but for its bare keys and its quotes. transformers takes quadratic time over many such strings.
        pieces = (brace + body).split(_GEMMA_QUOTE)
        pieces[::2] = [_BARE_KEY.sub(lambda key: f'{key[1]}"{key[2].strip()}":', each) for each in pieces[::2]]
        pieces[1::2] = map(json.dumps, pieces[1::2])
        yield _call(name.strip(), _json("".join(pieces))[0])

    return _each(_GEMMA, answer, read)


def deepseek(answer: str, tools: Tools) -> Parsed:
    def read(match: re.Match[str]) -> Iterator[Call]:
        if match["json"] is not None:
            name, _, body = match["json"].partition("<｜tool▁sep｜>")
            if name == "function" and not body.lstrip().startswith("{"):  # V3 and R1 put the name second
                name, _, body = body.partition("\n")
            yield _call(name.strip(), _json(body.strip().removeprefix("```json"))[0])
        elif match["closed"] and (head := re.match(r' name="([^"]*)">', match["tags"])):  # from V3.2 on
            pattern = r'<｜DSML｜parameter name="(?P<key>[^"<>]++)"[^<>]*+>(?P<value>.*?)'
            body = match["tags"][head.end() :]
            yield _call(head[1], arguments.typed(body, pattern, "</｜DSML｜parameter>", head[1], tools))
        else:
            raise ValueError('it should begin with <｜DSML｜invoke name="NAME"> and end with </｜DSML｜invoke>')

    text, calls = _each(_DEEPSEEK, answer, read)
    return _DEEPSEEK_LIST.sub("", text), calls


@dataclass(frozen=True)
class Parser:
    read: Callable[[str, Tools], Parsed]
    example: str = ""  # of a call, for a model whose template does not tell it of the tools
    # A call begins with one of these, so a stream holds its text back from there. A user's may begin anywhere.
    openings: Sequence[str] = ("",)


_JSON = '{"PARAMETER": "VALUE"}'
PARSERS = {
    "hermes": Parser(hermes, f'<tool_call>\n{{"name": "NAME", "arguments": {_JSON}}}\n</tool_call>', ["<tool_call>"]),
    "llama3": Parser(llama3, f'{{"name": "NAME", "parameters": {_JSON}}}', ["{", "<|python_tag|>"]),
    "qwen3-coder": Parser(
        qwen3_coder,
        "<tool_call>\n<function=NAME>\n<parameter=PARAMETER>\nVALUE\n</parameter>\n</function>\n</tool_call>",
        ["<tool_call>", "<function="],
    ),
    "glm": Parser(
        glm,
        "<tool_call>NAME\n<arg_key>PARAMETER</arg_key>\n<arg_value>VALUE</arg_value>\n</tool_call>",
        ["<tool_call>"],
    ),
    "mistral": Parser(mistral, f"[TOOL_CALLS]NAME[ARGS]{_JSON}", ["[TOOL_CALLS]"]),
    "gpt-oss": Parser(gpt_oss, f"<|channel|>commentary to=functions.NAME<|message|>{_JSON}", ["<|channel|>", "to="]),
    "gemma": Parser(gemma, '<|tool_call>call:NAME{PARAMETER:<|"|>VALUE<|"|>}<tool_call|>', ["<|tool_call>"]),
    "deepseek": Parser(
        deepseek,
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ["<｜tool▁call", "<｜DSML｜"],
    ),
}


def named(setting: str) -> Parser:
    """One of ours, or a user's function."""
    if setting in PARSERS:
        return PARSERS[setting]
    place = "spec.model.toolParser"
    try:
        loaded = usercode.load(setting, {}, place)
    except InputError as error:
        raise InputError(str(error).replace(f"{place}.python", place, 1)) from None
    if inspect.iscoroutinefunction(loaded.function) or not loaded.declared or set(loaded.required[1:]) - {"tools"}:
        raise InputError(f"{place}: {setting} should take the reply, and perhaps `tools`, and not be async")

    def read(answer: str, tools: Tools) -> Parsed:
        try:
            result = loaded.function(answer, **loaded.arguments({"tools": list(tools)}))
        except ValueError as error:
            return answer, [_malformed(error)]
        except (Exception, SystemExit) as error:
            raise ParserError(f"{place}: {setting} raised:\n{usercode.describe(error)}") from None
        match result:
            case (str(text), list(found)):
                return encodable(text), _first(_checked(map(_object_call, found)))
        raise ParserError(f"{place}: {setting} should return the text and a list of calls, not {excerpt(result)}")

    return Parser(read)


def _each(pattern: re.Pattern[str], answer: str, read: Callable[[re.Match[str]], Iterator[Call]]) -> Parsed:
    calls = _first(call for match in pattern.finditer(answer) for call in _checked(read(match)))
    return pattern.sub("", answer), calls


def _first(calls: Iterable[Call]) -> list[Call]:
    return list(itertools.islice(calls, _MOST_CALLS))


def _checked(calls: Iterator[Call]) -> Iterator[Call]:
    try:
        yield from calls
    except (ValueError, TypeError, RecursionError) as error:
        yield _malformed(error)


def _malformed(error: Exception) -> Call:
    kind = "not valid JSON" if isinstance(error, json.JSONDecodeError) else "malformed"
    return Call(problem=encodable(f"the call is {kind}: {str(error)[:200]}"))


def _json(text: str) -> tuple[Any, str]:
    """The value that the text begins with, and the rest."""
    text = text.lstrip()
    # Not strict, since code often comes with real line breaks in it.
    value, end = json.JSONDecoder(strict=False).raw_decode(text)
    return value, text[end:]


def _json_calls(text: str) -> Iterator[Call]:
    while True:
        value, rest = _json(text)
        yield _object_call(value)
        if not (text := rest.lstrip("; \t\r\n")).startswith("{"):
            return


def _object_call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        return Call(problem='a call must be a JSON object with "name" and "arguments"')
    given = value.get("arguments", value.get("parameters", {}))
    return _call(name, json.loads(given) if isinstance(given, str) else given)


def _call(name: str, given: Any) -> Call:
    if not name or not name.isprintable():
        return Call(problem="a call must name its tool")
    if not isinstance(given, dict):
        return Call(name, problem="the arguments must be a JSON object, with a key for each parameter")
    return Call(name, encodable(json.dumps(given, allow_nan=False, ensure_ascii=False)))
