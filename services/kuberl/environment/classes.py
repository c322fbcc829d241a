"""An environment that is a user's class."""

import inspect
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kuberl import usercode
from kuberl.environment import threads
from kuberl.environment.observations import observation, pieces_of
from kuberl.environment.tools import OFFERED
from kuberl.errors import InputError
from kuberl.text import excerpt
from kuberl.usercode import UserFunction
from kuberl.v1.environment_pb2 import Outcome

# Each method's main argument. The user's method may give that parameter any name.
_MAIN = {"reset": "row", "step": "reply", "close": None}


def check(kind: UserFunction, place: str, offered: Collection[str]) -> None:
    if not callable(getattr(kind.function, "reset", None)):
        raise InputError(f"{place}.python: it should be a class with the methods reset and step")
    kind.check(offered, place)
    for name in _MAIN:
        if method := getattr(kind.function, name, None):
            # Bound to a stand-in, which takes `self` out of the signature.
            plain = inspect.isfunction(inspect.getattr_static(kind.function, name))
            function = UserFunction(method.__get__(object()) if plain else method, {})
            function.check(
                [*offered, *_own_name(function, name), *(["reply"] if name == "step" else [])], f"{place}.{name}"
            )
            if name == "step" and not ({"reply", "messages"} & set(function.declared) or _own_name(function, name)):
                raise InputError(
                    f"{place}.python: step never gets the model's reply; name that parameter `reply`, "
                    "since `answer` and `prompt` are the row's own"
                )


def _own_name(function: UserFunction, method: str) -> list[str]:
    if _MAIN[method] is None or _MAIN[method] in function.declared:
        return []
    return [name for name in function.declared[:1] if name not in (*OFFERED, "images")]


class ClassEnvironment:
    def __init__(self, kind: UserFunction) -> None:
        self._kind = kind
        self._instance: Any = None
        # All of an instance's sync code runs in one thread, as sqlite and the like require.
        self._thread = ThreadPoolExecutor(1, "environment")

    async def reset(self, offered: Mapping[str, Any], seed: int) -> Outcome:
        self._instance = await threads.call(self._kind.function, self._kind.arguments(offered), self._thread)
        if (seen := await self._call("reset", offered)) is None:
            return Outcome()
        if pieces := [seen] if isinstance(seen, str) else pieces_of(seen):
            return await observation(pieces)
        return Outcome(error=f"reset returned {excerpt(seen)}; return text, an image, a list of these, or None")

    async def step(self, offered: Mapping[str, Any]) -> Outcome:
        result = await self._call("step", offered)
        if isinstance(result, tuple | list) and len(result) in (3, 4):
            seen, reward, done, metrics = (*result, None)[:4]
            pieces = [seen or ""] if isinstance(seen, str) or (seen is None and done) else pieces_of(seen)
            if (
                pieces
                and usercode.number(reward) is not None
                and usercode.number(done) in (0, 1)
                and isinstance(metrics or {}, Mapping)
            ):
                # The model is not shown the last observation.
                outcome = await observation([] if done else pieces)
                figures = usercode.numbers_in(metrics or {})
                outcome.MergeFrom(Outcome(reward=usercode.number(reward), done=bool(done), metrics=figures))
                return outcome
        return Outcome(error=f"step returned {excerpt(result)}; return (observation: str, reward: float, done: bool)")

    async def close(self, offered: Mapping[str, Any]) -> None:
        try:
            if hasattr(self._instance, "close"):
                await self._call("close", offered)
        finally:
            self._thread.shutdown(wait=False)

    async def _call(self, name: str, offered: Mapping[str, Any]) -> Any:
        function = UserFunction(getattr(self._instance, name), {})
        renamed = {own: offered[str(_MAIN[name])] for own in _own_name(function, name)}
        return await threads.call(function.function, function.arguments({**offered, **renamed}), self._thread)
