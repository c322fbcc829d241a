"""The `code` reward. The model's code and the tests run apart in the sandbox. Only plain data passes between."""

import inspect
import json
import re
import textwrap
from typing import Any

from kuberl.chat import reasoning
from kuberl.episodes import Message
from kuberl.executions import Process, Sandbox
from kuberl.reward import candidate, examiner
from kuberl.reward.code_tests import Assertions, Pairs, tests_of

_FENCE = re.compile(r"^([ \t]*)```[^`\n]*\n(.*?)(?:^\1```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)


class OutOfTimeError(Exception):
    pass


class BrokenTestsError(Exception):
    """The row's tests cannot run, whatever the code."""


class _EndedError(Exception):
    """The code has died."""


def last_block(reply: str, in_reasoning: bool = False) -> str:
    """Of the answer, which follows the reasoning. All of that, if it has no code block."""
    answer = reasoning.split(reply, in_reasoning).answer.replace("\r\n", "\n")
    if blocks := [
        block for block in _FENCE.findall(re.sub(r"(?<=\S)[ \t]*(```\w+[ \t]*\n)", r"\n\1", answer)) if block[1].strip()
    ]:
        indent, text = blocks[-1]
        return textwrap.dedent(text) if indent else str(text)
    return answer


def grade(
    messages: list[Message], row: dict[str, Any], sandbox: Sandbox, seconds: float, in_reasoning: bool = False
) -> dict[str, Any]:
    code = last_block(messages[-1]["content"], in_reasoning)
    tests = tests_of(row)
    if isinstance(tests, Pairs):
        failure = _failure_on_pairs(code, tests, sandbox, seconds)
    else:
        try:
            failure = _failure_on_assertions(code, tests, sandbox, seconds)
        except _EndedError:
            failure = "Broken: it ended before it had answered"
    return {"score": 1.0} if failure is None else {"score": 0.0, "failure": failure[:300]}


def _start(
    sandbox: Sandbox, command: str | list[str], files: dict[str, str], seconds: float, *, shares_turn: bool = False
) -> Process:
    return Process(
        sandbox, command, files=files, seconds=seconds, scratch=True, output_bytes=64 << 20, shares_turn=shares_turn
    )


def _failure_on_pairs(code: str, tests: Pairs, sandbox: Sandbox, seconds: float) -> str | None:
    def lines(text: str) -> list[str]:
        return [line.rstrip() for line in text.rstrip().splitlines()]

    for index, (given, wanted) in enumerate(tests.cases):
        # From a file, as on a contest's judge, since fast readers ask for its size.
        files = {"solution.py": code, ".input": given}
        with _start(sandbox, "exec python -X utf8 solution.py < .input", files, seconds) as process:
            result = process.finish().result()
        if result.limit == "seconds" or (seconds := seconds - result.seconds) <= 0:
            raise OutOfTimeError
        if result.limit or result.exit_code:
            return f"test {index}: {str(result).splitlines()[-1]}"
        if lines(result.stdout) != lines(wanted):
            return f"test {index}: wrong output"
    return None


def _failure_on_assertions(code: str, tests: Assertions, sandbox: Sandbox, seconds: float) -> str | None:
    files = {"candidate.py": inspect.getsource(candidate)}
    with _start(sandbox, ["python", "candidate.py"], files, seconds) as solution:
        # An indented block that does not stand alone is the body that the prompt's last function lacks.
        is_body = tests.given and code.lstrip("\n")[:1].isspace() and not _defines(code, tests.functions)
        for source in [f"{tests.given}\n{code}"] if is_body else [tests.given, textwrap.dedent(code)]:
            answer = _ask(solution, _line({"source": source}))
            try:
                _, raised = examiner.understood(answer)
            except Exception:
                return examiner.NO_ANSWER
            if raised:
                return examiner.described(raised)
        files |= {"examiner.py": inspect.getsource(examiner)}
        with _start(sandbox, ["python", "examiner.py"], files, seconds + 1, shares_turn=True) as testing:
            return _verdict(tests, testing, solution)


def _verdict(tests: Assertions, testing: Process, solution: Process) -> str | None:
    """Passes the tests' calls to the code, and its answers back."""
    testing.write(_line({"given": tests.given, "source": tests.source, "functions": sorted(tests.functions)}))
    while (line := testing.read_line()) and not line.startswith(examiner.VERDICT.encode()):
        testing.write(_ask(solution, line))
    if not line:
        # A wrong answer can make tests loop for long, or fill their memory.
        if (result := testing.finish().result()).limit:
            raise OutOfTimeError
        raise BrokenTestsError(f"their process ended: {result}")
    verdict: dict[str, str | None] = json.loads(line.removeprefix(examiner.VERDICT.encode()))
    if "error" in verdict:
        raise BrokenTestsError(verdict["error"])
    return verdict["failure"]


def _defines(code: str, names: frozenset[str]) -> bool:
    return any(re.match(rf"\s*def {re.escape(name)}\b", code) for name in names)


def _line(content: dict[str, Any]) -> bytes:
    return json.dumps(content).encode() + b"\n"


def _ask(solution: Process, request: bytes) -> bytes:
    solution.write(request)
    if answer := solution.read_line():
        return answer
    raise OutOfTimeError if solution.finish().result().limit == "seconds" else _EndedError
