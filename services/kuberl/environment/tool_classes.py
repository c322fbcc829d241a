"""An environment as TRL has it: a class whose public methods are the tools."""

import asyncio
import contextlib
import inspect
import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kuberl import conventions, usercode
from kuberl.environment import threads
from kuberl.environment.observations import observation, pieces_of
from kuberl.environment.tools import Signature
from kuberl.errors import InputError
from kuberl.spec.tasks import Reward, Task
from kuberl.text import excerpt
from kuberl.usercode import UserFunction
from kuberl.v1.environment_pb2 import Outcome


def is_one(factory: Callable[..., Any]) -> bool:
    """Our own environments are classes with a `step` that returns a tuple. In TRL, `step` would be a tool."""
    if not inspect.isclass(factory) or not callable(step := getattr(factory, "step", None)):
        return True
    return inspect.signature(step).return_annotation in (str, "str")


class ToolClass:
    """One task's class, and its idle instances. As in TRL, they are made once and reset often."""

    def __init__(self, factory: UserFunction, task: Task, place: str) -> None:
        here = f"{place}.environment"
        factory.check((), here)
        self.factory = factory
        self.task = task
        self.idle: list[tuple[Any, ThreadPoolExecutor]] = []
        kind = factory.function if inspect.isclass(factory.function) else self._type_of_one(here)
        methods = dict(inspect.getmembers(kind, inspect.isfunction))
        names = [name for name in methods if name not in ("reset", "get_reward") and not name.startswith("_")]
        if "reset" not in methods or not (names or "get_reward" in methods or task.rewards):
            raise InputError(
                f"{here}.python: it should be a class with the methods reset and step, or with reset and tools"
            )
        self.tools: dict[str, Signature] = {}
        for name in names:
            is_static = isinstance(inspect.getattr_static(kind, name), staticmethod)
            # Bound to a stand-in, which takes `self` out of the signature.
            method = methods[name] if is_static else methods[name].__get__(object())
            self.tools[name] = Signature(name, method, UserFunction(method, {}).declared, f"{here}.python: {name}")
        loaded = {
            index: usercode.load(reward.python, reward.args, f"{place}.rewards.{index}")
            for index, reward in enumerate(task.rewards)
            if reward.python
        }
        self.rewards = {index: each for index, each in loaded.items() if conventions.may_read_environment(each)}

    def _type_of_one(self, place: str) -> type:
        """A function that makes them, which TRL allows too."""
        thread = ThreadPoolExecutor(1, "environment")
        try:
            self.idle.append((thread.submit(self.factory.function, **self.factory.arguments({})).result(), thread))
        except Exception as error:
            problem = (
                f"it should be a class, or a function that makes an environment; it raised:\n{usercode.describe(error)}"
            )
            raise InputError(f"{place}.python: {problem}") from None
        return type(self.idle[0][0])


class ToolEnvironment:
    """One episode's."""

    def __init__(self, kind: ToolClass) -> None:
        self._kind = kind
        self._instance: Any
        # All of an instance's sync code runs in one thread, as sqlite and the like require.
        self._instance, self._thread = kind.idle.pop() if kind.idle else (None, ThreadPoolExecutor(1, "environment"))
        self._is_sound = False  # whether it has come through to the end, so that another episode may have it

    async def reset(self, offered: Mapping[str, Any], seed: int) -> Outcome:
        factory = self._kind.factory
        if self._instance is None:
            self._instance = await threads.call(factory.function, factory.arguments({}), self._thread)
        row = {**offered["row"], "prompt": offered["prompt"]}
        seen = await self.call("reset", UserFunction(self._instance.reset, {}).arguments(row, pass_all=True))
        blank: dict[str, object] = {"score": None, "numbers": {}, "details": {}}
        unscored = dict.fromkeys(self._kind.rewards, blank)
        opened = Outcome(has_tools=True, graded_json=json.dumps(unscored))
        if seen is None:
            return opened
        if not isinstance(seen, str | list):
            problem = "return text, a list of content parts, or None"
            return Outcome(error=f"reset returned {excerpt(seen)}; {problem}")
        texts = (
            [seen]
            if isinstance(seen, str)
            else [each.get("text", "") if isinstance(each, dict) else str(each) for each in seen]
        )
        opened.MergeFrom(await observation(pieces_of(seen) or texts))
        return opened

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        return await threads.call(getattr(self._instance, name), arguments, self._thread)

    async def finish(self, episode: Mapping[str, Any]) -> tuple[Outcome, dict[int, dict[str, Any]]]:
        """Its own reward, and the results of the rewards that may read it."""
        reward = await self.call("get_reward", {}) if hasattr(self._instance, "get_reward") else None
        if reward is not None and usercode.number(reward) is None:
            return Outcome(error=f"get_reward returned {excerpt(reward)}; return a finite number"), {}
        settings = self._kind.task.rewards
        graded = {
            index: await self._grade(each, settings[index], episode) for index, each in self._kind.rewards.items()
        }
        self._is_sound = not any("timeout" in result for result in graded.values())
        return Outcome(reward=usercode.number(reward)), graded

    async def close(self, offered: Mapping[str, Any]) -> None:
        if self._is_sound:
            self._kind.idle.append((self._instance, self._thread))
        else:
            self._thread.shutdown(wait=False)

    async def _grade(self, function: UserFunction, settings: Reward, episode: Mapping[str, Any]) -> dict[str, Any]:
        def grade() -> dict[str, Any]:
            handle = {"environments": [self._instance]}
            return conventions.call(function.waiting_by(threads.wait_for), episode, self._kind.task.name, handle)

        try:
            with contextlib.suppress(TimeoutError):
                return dict(await asyncio.wait_for(threads.call(grade, {}, self._thread), settings.seconds))
        except threads.UserError as error:
            return {"error": f"raised:\n{usercode.describe(error.__cause__ or error)}"}
        return {"timeout": True}
