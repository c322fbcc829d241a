"""A process that grades one episode at a time. It speaks JSON lines, and may be killed at any moment."""

import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kuberl import usercode
from kuberl.errors import InputError, excerpt
from kuberl.executions import Sandbox
from kuberl.reward import code, graders
from kuberl.spec.tasks import Reward
from kuberl.usercode import UserFunction

OWN_NAMES = ("row", "prompt", "messages", "answer", "completion", "ending")
VERL_NAMES = ("solution_str", "ground_truth", "data_source", "extra_info")
TRL_NAMES = ("prompts", "completions", "completion_ids")


def is_batched(function: UserFunction) -> bool:
    return any(name in function.declared for name in TRL_NAMES)


def offer(episode: Mapping[str, Any], task: str) -> dict[str, Any]:
    row = episode["row"]
    return {name: episode[name] for name in OWN_NAMES} | {
        "solution_str": episode["response"],
        "ground_truth": episode["answer"],
        "data_source": row.get("data_source", task),
        "extra_info": row.get("extra_info") or {},
    }


def offer_batch(episode: Mapping[str, Any]) -> dict[str, Any]:
    """TRL's form, as a batch of one: every column, and replies as messages where the prompt is messages."""
    reply = episode["completion"]
    return {name: [value] for name, value in episode["row"].items() if name not in ("prompt", "completion")} | {
        "prompts": [episode["prompt"]],
        "completions": [reply if isinstance(episode["prompt"], str) else [{"role": "assistant", "content": reply}]],
        "completion_ids": [episode["completion_ids"]],
    }


def grade(function: UserFunction, request: Mapping[str, Any], on_wait: Callable[[bool], None]) -> dict[str, Any]:
    """{score, numbers, details}, where score is None if the reward does not apply; or {error}, {timeout} or {lost}."""
    place = request.get("sandbox")
    sandbox = Sandbox(Path(place["identity"]), place["address"], place["lease"], on_wait) if place else None
    handle = {"sandbox": sandbox} if "sandbox" in function.declared else {}
    result = _call(function, request["episode"], request["task"], handle)
    return {"lost": True} if sandbox and sandbox.lost else result


def _call(function: UserFunction, episode: Mapping[str, Any], task: str, handle: dict[str, Any]) -> dict[str, Any]:
    try:
        if not is_batched(function):
            return _understand(function(offer(episode, task) | handle))
        results = function(offer_batch(episode) | handle, pass_all=True)
        if not hasattr(results, "__len__") or isinstance(results, str | dict) or len(results) != 1:
            return {"error": f"was given a batch of one, and should return a list of one, not {excerpt(results)}"}
        return _understand(results[0])
    except code.OutOfTime:
        return {"timeout": True}
    except (Exception, SystemExit) as error:
        return {"error": f"raised:\n{usercode.describe(error)}"}


def _understand(result: Any) -> dict[str, Any]:
    if isinstance(result, Mapping) and "score" not in result:
        return {"error": f"returned a dict without 'score': {excerpt(result)}"}
    extras = {str(key): value for key, value in result.items()} if isinstance(result, Mapping) else {"score": result}
    score = extras.pop("score")
    if score is not None and usercode.number(score) is None:
        return {"error": f"returned {excerpt(score)}; a score is a finite number, or None if it does not apply"}
    measured = {key: number for key, value in extras.items() if (number := usercode.number(value)) is not None}
    details = {key: value for key, value in extras.items() if key not in measured}
    return {"score": usercode.number(score), "numbers": measured, "details": details}


def _load(place: str, reward: Mapping[str, Any]) -> UserFunction:
    if reward["python"]:
        return usercode.load(reward["python"], reward["args"], place)
    if reward["builtin"] == "code":
        return UserFunction(code.grade, {"seconds": Reward.model_validate(reward).seconds})
    if reward["builtin"] == "math":
        # It warns that its time-outs are off. And its first use is slow, which must not count against an episode.
        logging.getLogger("math_verify").setLevel(logging.ERROR)
        graders.math("$\\frac{1}{2}$ or 1", "x")
    return UserFunction(getattr(graders, reward["builtin"]), reward["args"])


def _exit_with(parent: int) -> None:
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
            if not is_batched(function):
                names = [*OWN_NAMES, *VERL_NAMES]
            else:
                names = [*TRL_NAMES, *(function.required if columns is None else columns)]
            function.check([*names, *["sandbox"] * has_sandbox], place)
    except InputError as error:
        return reply({"error": str(error), "no_sandbox": isinstance(error, usercode.NoSandboxError)})
    reply({})
    for line in requests:
        request = json.loads(line)
        reply(grade(functions[request["place"]], request, lambda waiting: reply({"waiting": waiting})))
    return None


if __name__ == "__main__":
    main()
