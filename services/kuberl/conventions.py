"""Calling a reward in its own convention, which is ours, verl's or TRL's, and reading what it returns."""

import base64
import contextlib
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

from kuberl import usercode
from kuberl.chat.calls import with_parsed_arguments
from kuberl.text import excerpt, literal, suggest
from kuberl.usercode import Deferred, UserFunction

OWN_NAMES = ("row", "prompt", "messages", "answer", "completion", "ending", "in_reasoning")
VERL_NAMES = ("solution_str", "ground_truth", "data_source", "extra_info")
VERL_BATCH_NAMES = tuple(f"{name}s" for name in VERL_NAMES)
TRL_NAMES = ("prompts", "completions", "completion_ids")
ENVIRONMENTS = "environments"  # TRL's too, but only where the environment's methods are tools
_TRL_EXTRAS = ("trainer_state", "log_metric", "log_extra")
_NOT_COLUMNS = ("prompt", "completion")  # TRL passes these on only in the plural


def names_for(function: UserFunction, columns: Collection[str] | None) -> list[str]:
    """What it may ask for. `columns` are its rows', if they are known."""
    if _is_trls(function):
        given = function.required if columns is None else columns
        return [*TRL_NAMES, *_TRL_EXTRAS, *(name for name in given if name not in _NOT_COLUMNS)]
    return [*VERL_BATCH_NAMES] if _declares(function, VERL_BATCH_NAMES) else [*OWN_NAMES, "images", *VERL_NAMES]


def may_read_environment(function: UserFunction) -> bool:
    """By name, or among its **kwargs. One that wants the sandbox was not written for TRL."""
    takes_all = _is_trls(function) and function.takes_any and "sandbox" not in function.declared
    return ENVIRONMENTS in function.declared or takes_all


def call(function: UserFunction, episode: Mapping[str, Any], task: str, handle: dict[str, Any]) -> dict[str, Any]:
    """{score, numbers, details}, where score is None if the reward does not apply; or {error}."""
    logged: dict[str, Any] = {}
    if _is_trls(function):
        # A row may lack a column that others have. One that no row has is a mistake.
        known = [*names_for(function, episode.get("columns")), *handle]
        if unknown := [name for name in function.required if name not in known]:
            return {"error": f"takes {unknown[0]!r}, which no row has; add it to args, or {suggest(unknown[0], known)}"}
        results = function(dict.fromkeys(function.required, [None]) | _for_trl(episode, logged) | handle, pass_all=True)  # noqa: RUF024
    elif _declares(function, VERL_BATCH_NAMES):
        batch = {f"{name}s": [value] for name, value in _for_verl(episode, task).items()}
        results = function(batch | handle, pass_all=True)
    else:
        results = [_call_singly(function, episode, task, handle)]
    if not hasattr(results, "__len__") or isinstance(results, str | dict) or len(results) != 1:
        return {"error": f"was given a batch of one, and should return a list of one, not {excerpt(results)}"}
    return _understand(results[0], logged)


def _is_trls(function: UserFunction) -> bool:
    return _declares(function, TRL_NAMES) or ENVIRONMENTS in function.required


def _declares(function: UserFunction, names: Collection[str]) -> bool:
    return any(name in function.declared for name in names)


def _call_singly(function: UserFunction, episode: Mapping[str, Any], task: str, handle: dict[str, Any]) -> Any:
    own = {name: episode[name] for name in OWN_NAMES}
    # With no images, a parameter of that name keeps its default.
    if "images" in (function.declared if episode.get("files") else function.required):
        handle = handle | {"images": Deferred(lambda: _images(episode, episode["messages"]))}
    verls = _for_verl(episode, task)
    if "solution_str" not in function.declared and (function.declared or not function.takes_any):
        return function(own | verls | handle)
    # One written for verl may have a parameter of its own with one of our names, and its default stands.
    own = {name: value for name, value in own.items() if name in function.required}
    if "data_source" not in episode["row"] and "data_source" in set(function.declared) - set(function.required):
        del verls["data_source"]
    return function(own | verls | handle, pass_all=True)


def _for_verl(episode: Mapping[str, Any], task: str) -> dict[str, Any]:
    row = episode["row"]
    if isinstance(extra := row.get("extra_info") or {}, str) and extra.startswith("{"):  # as a CSV file holds it
        with contextlib.suppress(ValueError):
            extra = literal(extra)
    values = (episode["response"], episode["answer"], row.get("data_source", task), extra)
    return dict(zip(VERL_NAMES, values, strict=True))


def _for_trl(episode: Mapping[str, Any], logged: dict[str, Any]) -> dict[str, Any]:
    """A batch of one: every column, and the turns as messages where the prompt is messages."""
    turns = _turns(episode)
    text = episode["response"] if len(turns) > 1 else episode["completion"]
    columns = {name: [value] for name, value in episode["row"].items() if name not in _NOT_COLUMNS}
    if episode.get("files") and (shown := _images(episode, episode["messages"][: episode["given"]])):
        columns |= {
            name: [value] for name, value in (("image", shown[0]), ("images", shown)) if columns.get(name, [0])[0]
        }
    return columns | {
        "prompts": [episode["prompt"]],
        "completions": [text if isinstance(episode["prompt"], str) else turns],
        "completion_ids": [episode["completion_ids"]],
        "trainer_state": SimpleNamespace(global_step=episode.get("steps_done", 0), max_steps=episode.get("steps") or 1),
        "log_metric": lambda name, value: logged.update({str(name): value}),
        "log_extra": lambda column, values: logged.update({str(column): next(iter(values), None)}),
    }


def _images(episode: Mapping[str, Any], messages: list[dict[str, Any]]) -> list[Any]:
    from kuberl import content, images  # most workers need no Pillow

    return [images.pixels(base64.b64decode(episode["files"][name])) for name in content.hashes_in(messages)]


def _turns(episode: Mapping[str, Any]) -> list[dict[str, Any]]:
    """All after the prompt. In TRL a call is no part of the content, and its arguments are a dict."""
    turns = list(enumerate(episode["messages"]))[episode.get("given", len(episode["messages"])) :]
    if len(turns) < 2 and not any("tool_calls" in message for _, message in turns):
        return [{"role": "assistant", "content": episode["completion"]}]
    return [
        message
        | {"content": episode["beside_calls"].get(str(index), message["content"])}
        | ({"tool_calls": list(map(with_parsed_arguments, message["tool_calls"]))} if "tool_calls" in message else {})
        for index, message in turns
    ]


def _understand(result: Any, logged: dict[str, Any]) -> dict[str, Any]:
    if callable(result):
        return {"error": "returned a function; call it in a file of yours, as in `reward = get_...()`, and name that"}
    if isinstance(result, Mapping) and "score" not in result:
        return {"error": f"returned a dict without 'score': {excerpt(result)}"}
    extras = {str(key): value for key, value in result.items()} if isinstance(result, Mapping) else {"score": result}
    score = extras.pop("score")
    extras = logged | extras
    if score is not None and usercode.number(score) is None:
        return {"error": f"returned {excerpt(score)}; a score is a finite number, or None if it does not apply"}
    measured = usercode.numbers_in(extras)
    details = {key: value for key, value in extras.items() if key not in measured}
    return {"score": usercode.number(score), "numbers": measured, "details": details}
