"""A process that grades one episode at a time. It speaks JSON lines, and may be killed at any moment."""

import ctypes
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kuberl import conventions, usercode
from kuberl.errors import InputError
from kuberl.executions import Sandbox
from kuberl.reward import code, graders
from kuberl.usercode import UserFunction

_PR_SET_PDEATHSIG = 1


def grade(function: UserFunction, request: Mapping[str, Any], on_wait: Callable[[bool], None]) -> dict[str, Any]:
    """{score, numbers, details}, where score is None if the reward does not apply; or {error}, {timeout} or {lost}."""
    place = request.get("sandbox")
    sandbox = Sandbox(Path(place["identity"]), place["address"], place["lease"], on_wait) if place else None
    handle = {"sandbox": sandbox} if sandbox and "sandbox" in function.declared else {}
    try:
        result = conventions.call(function, request["episode"], request["task"], handle)
    except code.OutOfTimeError:
        result = {"timeout": True}
    except (Exception, SystemExit) as error:
        result = {"error": f"raised:\n{usercode.describe(error)}"}
    return {"lost": True} if sandbox and sandbox.lost else result


def _load(place: str, reward: Mapping[str, Any]) -> UserFunction:
    if reward["python"]:
        return usercode.load(reward["python"], reward["args"], place)
    if reward["builtin"] == "code":
        return UserFunction(code.grade, {"seconds": reward["timeoutSeconds"]})
    if reward["builtin"] == "math":
        # It warns that its time-outs are off. And its first use is slow, which must not count against an episode.
        logging.getLogger("math_verify").setLevel(logging.ERROR)
        graders.math("$\\frac{1}{2}$ or 1", "x")
    return UserFunction(getattr(graders, reward["builtin"]), reward["args"])


def _exit_with(parent: int) -> None:
    if sys.platform == "linux":  # the kernel can end it even while a regular expression holds the interpreter
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def main() -> None:
    # The pipes move to descriptors of their own, so that a reward may print.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    threading.Thread(target=_exit_with, args=(int(sys.argv[1]),), daemon=True).start()

    def reply(content: Mapping[str, Any]) -> None:
        try:
            line = json.dumps(content, default=str)
        except (TypeError, ValueError) as error:
            line = json.dumps({"error": f"returned something that JSON cannot hold: {error}"})
        replies.write(f"{line}\n")  # in one piece, since a reward may have threads
        replies.flush()

    try:
        functions = {}
        for place, (reward, columns, has_sandbox) in json.loads(requests.readline()).items():
            function = functions[place] = _load(place, reward)
            function.check([*conventions.names_for(function, columns), *(["sandbox"] if has_sandbox else [])], place)
    except InputError as error:
        return reply({"error": str(error), "no_sandbox": isinstance(error, usercode.NoSandboxError)})
    reply({})
    for line in requests:
        request = json.loads(line)
        reply(grade(functions[request["place"]], request, lambda waiting: reply({"waiting": waiting})))
    return None


if __name__ == "__main__":
    main()
