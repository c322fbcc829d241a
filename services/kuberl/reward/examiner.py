"""What runs a row's tests in the sandbox, apart from the model's code. Each call of that goes by the reward worker.

This file is sent there as text, beside candidate.py, so it uses the standard library alone.
"""

import builtins
import functools
import json
import os
import traceback
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING or __package__:
    from kuberl.reward import candidate
else:
    import candidate

# How its last line begins. All others are calls.
VERDICT = "verdict "
NO_ANSWER = "Broken: it sent something that is no answer"


class Examiner:
    def __init__(self) -> None:
        self._requests, self._replies = candidate.own_pipes()
        self._calls = 0

    def run(self) -> NoReturn:
        tests = json.loads(self._requests.readline())
        namespace: dict[str, Any] = {"__name__": "tests"}
        try:
            exec(tests["given"], namespace)
        except Exception:
            self._end(error=traceback.format_exc(-1))
        namespace |= {name: functools.partial(self._call, name) for name in tests["functions"]}
        try:
            exec(compile(tests["source"], "tests.py", "exec"), namespace)
        except (Exception, SystemExit) as error:
            if isinstance(error, ImportError | NameError) and not hasattr(error, "from_the_code"):
                self._end(error=traceback.format_exc(-1))  # the tests themselves cannot run
            self._end(failure=described(error))
        self._end(failure=None if self._calls else "the tests never called it")

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        request = {"name": name, "args": candidate.encode(args), "kwargs": candidate.encode(kwargs)}
        print(json.dumps(request), file=self._replies, flush=True)
        try:
            value, raised = understood(self._requests.readline())
        except Exception:
            # At once, since a test may catch everything.
            self._end(failure=NO_ANSWER)
        if raised:
            raise raised
        return value

    def _end(self, **verdict: str | None) -> NoReturn:
        print(VERDICT + json.dumps(verdict), file=self._replies, flush=True)
        os._exit(0)


def understood(line: str | bytes) -> tuple[Any, Exception | None]:
    """What the code returned, or raised. Raises if the line is neither."""
    reply = json.loads(line)
    if "raised" not in reply:
        return candidate.decode(reply["value"]), None
    kind = getattr(builtins, reply["raised"], Exception)
    plain = isinstance(kind, type) and issubclass(kind, Exception) and not issubclass(kind, StopIteration)
    raised = (kind if plain else Exception)(str(reply["message"]))
    vars(raised)["from_the_code"] = True
    return None, raised


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:1000].encode(errors="replace").decode().removesuffix(": ")


if __name__ == "__main__":
    Examiner().run()
