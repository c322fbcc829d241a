"""Tool calls as each family writes them, well and badly."""

# ruff: noqa: RUF001

import json
import random
import time

import pytest

from kuberl.chat import parsers, reasoning
from kuberl.chat.calls import Call, with_ids
from kuberl.chat.parsers import PARSERS, ParserError
from kuberl.errors import InputError
from kuberl.spec.model import TOOL_PARSERS
from tests.support.families import FAMILIES


def read(name, reply, schema=None):
    """As a conversation does it."""
    parameters = {"properties": {"x": schema or {"type": "integer"}}, "$defs": {"Point": {"type": "object"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    return PARSERS[name].read(reasoning.marks_in(PARSERS[name].example).as_tags(reply), tools)


def arguments(name, reply, schema=None):
    return [(call.name, call.problem or json.loads(call.arguments_json)) for call in read(name, reply, schema)[1]]


F, G = ("f", {"x": 1}), ("g", {})
DEEPSEEK = "<｜tool▁call▁begin｜>%s<｜tool▁sep｜>%s<｜tool▁call▁end｜>"
DSML = '<｜DSML｜invoke name="f">\n<｜DSML｜parameter name="x" string="false">1</｜DSML｜parameter>\n</｜DSML｜invoke>'


@pytest.mark.parametrize(
    ("name", "reply", "found"),
    [
        ("hermes", '<tool_call>{"name":"f","arguments":{"x":"1\n2"}}</tool_call>', [("f", {"x": "1\n2"})]),
        ("hermes", '<tool_call>{"name":"g"}<tool_call>{"name":"g","arguments":"{}"}', [G, G]),
        ("llama3", '<|python_tag|>{"name":"f","parameters":{"x":1}}; {"name":"g","parameters":{}}', [F, G]),
        ("qwen3-coder", "<function=f><parameter=x>1</parameter></function><function=g>\n</function>", [F, G]),
        ("qwen3-coder", "<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>", [F]),
        (
            "glm",
            "<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call><tool_call>g\n</tool_call>",
            [F, G],
        ),
        ("mistral", '[TOOL_CALLS] [{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {}}]', [F, G]),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"x": 1}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}', [F, G]),
        ("gpt-oss", ' to=functions.f<|channel|>commentary json<|message|>{"x": 1}', [F]),
        ("gpt-oss", '<|channel|>analysis to=functions.f<|constrain|>json<|message|>{"x": 1}', [F]),
        ("gemma", "<|tool_call>call:f{x:1}<tool_call|><|tool_call>call:g{}<tool_call|>", [F, G]),
        (
            "gemma",
            '<|tool_call>call:f{x:[<|"|>"a",b:\\<|"|>,true], y-z:{k:null}}<tool_call|>',
            [("f", {"x": ['"a",b:\\', True], "y-z": {"k": None}})],
        ),
        ("deepseek", f"<｜tool▁calls▁begin｜>{DEEPSEEK}{DEEPSEEK}" % ("f", '{"x": 1}', "g", "{}"), [F, G]),
        ("deepseek", DEEPSEEK % ("function", 'f\n```json\n{"x": 1}\n```'), [F]),
        ("deepseek", f"<｜DSML｜function_calls>{DSML}</｜DSML｜function_calls>", [F]),
    ],
)
def test_calls(name, reply, found):
    assert arguments(name, reply) == found
    assert read(name, reply)[0] == ""


@pytest.mark.parametrize("name", TOOL_PARSERS[1:])
def test_a_parser_reads_its_own_example_and_finds_no_call_in_an_answer(name):
    assert arguments(name, PARSERS[name].example) == [("NAME", {"PARAMETER": "VALUE"})]
    assert read(name, '{"name": "Ada", "age": 36}') == ('{"name": "Ada", "age": 36}', [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "21", "21"),
        ({"type": "string"}, "\n    if a < b:\n\n", "    if a < b:\n"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "number"}, "12345678901234567891", 12345678901234567891),
        ({"type": "number"}, "nan", "nan"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"$ref": "#/$defs/Point"}, '{"a": 1}', {"a": 1}),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"type": ["integer", "string"]}, "007", "007"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"anyOf": 5, "description": "An agent's schema may be anything."}, "1", 1),
    ],
)
def test_bare_text_takes_the_type_in_the_tools_schema(schema, text, value):
    ((_, found),) = arguments("qwen3-coder", f"<function=f><parameter=x>{text}</parameter></function>", schema)
    assert repr(found) == repr({"x": value})


@pytest.mark.parametrize(
    ("name", "reply"),
    [("hermes", f"<tool_call>{text}") for text in ("", '{"name": "f", "a', "[1]", '{"name": 1}', '{"name": "\\ud800"}')]
    + [
        ("hermes", f'<tool_call>{{"name": "f", "arguments": {value}}}')
        for value in ("null", "[]", '{"a": NaN}', '{"a": 1e999}', '"x"', "[" * 9999)
    ]
    + [
        ("qwen3-coder", "<function=f><parameter=x>rm -rf /tmp/a"),
        ("qwen3-coder", "<function=f><parameter=x>1</function>"),
        ("qwen3-coder", "<function=f>x=1</function>"),
        ("qwen3-coder", '<tool_call>{"name": "f"}</tool_call>'),
        ("glm", "<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value>"),
        ("glm", "<tool_call>f<arg_key>x</arg_key></tool_call>"),
        ("mistral", "[TOOL_CALLS][]"),
        ("mistral", "[TOOL_CALLS]f[ARGS]{"),
        ("gpt-oss", "<|channel|>commentary to=functions.f"),
        ("gemma", '<|tool_call>call:f{x:<|"|>cut'),
        ("deepseek", "<｜tool▁call▁begin｜>f"),
        ("deepseek", DSML[:-9]),
    ],
    ids=lambda text: text[:40],
)
def test_a_malformed_or_cut_call_is_a_problem_and_never_an_exception(name, reply):
    (found,) = read(name, reply)[1]
    assert found.problem.encode()


@pytest.mark.parametrize("name", PARSERS)
def test_no_reply_crashes_or_stalls_a_parser(name):
    chance = random.Random(0)
    examples = [PARSERS[name].example, *([DSML, FAMILIES[name].call] if name == "deepseek" else [])]
    for count in range(150):
        example = chance.choice(examples)
        start, end = sorted(chance.sample(range(len(example) + 1), 2))
        piece = chance.choice([example[start:end]] * 3 + [" ", "\n", "[", '"', ","])
        # One piece in ten fills 100,000 characters, over which a quadratic search takes many seconds.
        repeats = chance.randrange(3) if count % 10 else 100_000 // len(piece)
        began = time.process_time()
        for call in read(name, example[:start] + piece * repeats + chance.choice([example[end:], ""]))[1]:
            assert isinstance(json.loads(call.arguments_json), dict)
        assert time.process_time() - began < 2


def test_ids_that_the_model_wrote_stay_only_if_a_template_would_take_them():
    def ids(*written):
        return [call.id for call in with_ids([Call("f", id=each) for each in written], 7)]

    assert ids("abcDEF123") == ["abcDEF123"]
    assert ids("abcDEF123", "abcDEF123") == ids("abcDEF123", "short") == ["call00700", "call00701"]


OWN = """
def parse(text, tools):
    said, _, number = text.partition("CALL ")
    return said, [{"name": tools[0]["function"]["name"], "arguments": {"n": 42 // int(number)}}] if number else []
def listed(reply): return []
def needy(reply, row): ...
async def slow(reply): ...
"""


def test_a_users_parser(project):
    project.write("own.py", OWN)
    tools = [{"function": {"name": "f"}}]
    own = parsers.named(f"{project.folder}/own.py:parse")
    assert own.read("So CALL 2", tools) == ("So ", [Call("f", '{"n": 21}')])
    assert "malformed: invalid literal" in own.read("CALL me", tools)[1][0].problem
    with pytest.raises(ParserError, match=r"(?s)toolParser: .*own.py.*line 4.*ZeroDivisionError"):
        own.read("CALL 0", tools)
    with pytest.raises(ParserError, match=r"should return the text and a list of calls, not \[\]"):
        parsers.named(f"{project.folder}/own.py:listed").read("", tools)
    for name, message in {"needy": "should take the reply", "slow": "not be async", "prase": "mean 'parse'"}.items():
        with pytest.raises(InputError, match=f"spec.model.toolParser: .*{message}"):
            parsers.named(f"{project.folder}/own.py:{name}")
