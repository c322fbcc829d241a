"""The `code` reward. The model's code runs in the sandbox; the tests run here, and see only plain data from it."""

import builtins
import functools
import inspect
import json
import re
import signal
import textwrap
from typing import Any

from kuberl import executions
from kuberl.chat import reasoning
from kuberl.episodes import Message
from kuberl.executions import Process, Sandbox
from kuberl.reward import candidate
from kuberl.reward.code_tests import Assertions, Pairs, tests_of

_FENCE = re.compile(r"^([ \t]*)```[^`\n]*\n(.*?)(?:^\1```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)


class OutOfTime(BaseException):
    """Not an Exception, so that no test's own `except` takes it for an answer."""


class _Broken(BaseException):
    """The code has died, or sent something that is no answer."""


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
        with _start(sandbox, ["python", "run.py"], {"run.py": inspect.getsource(candidate)}, seconds) as process:
            failure = _failure_on_assertions(code, tests, process, seconds)
    return {"score": 1.0} if failure is None else {"score": 0.0, "failure": failure[:300]}


def _start(sandbox: Sandbox, command: str | list[str], files: dict[str, str], seconds: float) -> Process:
    return Process(sandbox, command, files=files, seconds=seconds, scratch=True, output_bytes=64 << 20)


def _failure_on_pairs(code: str, tests: Pairs, sandbox: Sandbox, seconds: float) -> str | None:
    def lines(text: str) -> list[str]:
        return [line.rstrip() for line in text.rstrip().splitlines()]

    for index, (given, wanted) in enumerate(tests.cases):
        # From a file, as on a contest's judge, since fast readers ask for its size.
        files = {"solution.py": code, ".input": given}
        with _start(sandbox, "exec python -X utf8 solution.py < .input", files, seconds) as process:
            result = process.finish().result()
        if result.limit == "seconds" or (seconds := seconds - result.seconds) <= 0:
            raise OutOfTime
        if result.limit or result.exit_code:
            return f"test {index}: {str(result).splitlines()[-1]}"
        if lines(result.stdout) != lines(wanted):
            return f"test {index}: wrong output"
    return None


def _failure_on_assertions(code: str, tests: Assertions, process: Process, seconds: float) -> str | None:
    broken: list[BaseException] = []  # kept, in case a test catches everything
    calls = 0

    def call(name: str, *args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        calls += 1
        try:
            return _ask(process, {"name": name, "args": candidate.encode(args), "kwargs": candidate.encode(kwargs)})
        except (OutOfTime, _Broken) as error:
            broken.append(error)
            raise

    namespace: dict[str, Any] = {"__name__": "tests"}
    exec(tests.given, namespace)
    namespace |= {name: functools.partial(call, name) for name in tests.functions}
    try:
        # An indented block that does not stand alone is the body that the prompt's last function lacks.
        is_body = tests.given and code.lstrip("\n")[:1].isspace() and not _defines(code, tests.functions)
        for source in [f"{tests.given}\n{code}"] if is_body else [tests.given, textwrap.dedent(code)]:
            _ask(process, {"source": source})
        # The sandbox times the model's code. This alarm stops tests that loop for long on a wrong answer.
        signal.signal(signal.SIGALRM, _raise_out_of_time)
        signal.setitimer(signal.ITIMER_REAL, seconds + 1)
        exec(compile(tests.source, "tests.py", "exec"), namespace)
        if broken:
            raise broken[0]
    except (_Broken, Exception, SystemExit) as error:
        if isinstance(error, ImportError | NameError) and not hasattr(error, "from_the_code"):
            raise  # the tests themselves cannot run
        return f"{type(error).__name__.strip('_')}: {error}".encode(errors="replace").decode().removesuffix(": ")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return None if calls else "the tests never called it"


def _defines(code: str, names: frozenset[str]) -> bool:
    return any(re.match(rf"\s*def {re.escape(name)}\b", code) for name in names)


def _raise_out_of_time(*_: object) -> None:
    raise OutOfTime


def _ask(process: Process, request: dict[str, Any]) -> Any:
    process.write(json.dumps(request).encode() + b"\n")
    try:
        line = process.read_line()
    except executions.SandboxLostError as error:
        raise _Broken(str(error)) from None
    if not line and process.finish().result().limit == "seconds":
        raise OutOfTime
    try:
        reply = json.loads(line)
        if "raised" not in reply:
            return candidate.decode(reply["value"])
        kind = getattr(builtins, reply["raised"], Exception)
        plain = isinstance(kind, type) and issubclass(kind, Exception) and not issubclass(kind, StopIteration)
        raised = (kind if plain else Exception)(str(reply["message"]))
    except Exception:
        raise _Broken("it sent something that is no answer" if line else "it ended before it had answered") from None
    vars(raised)["from_the_code"] = True
    raise raised
