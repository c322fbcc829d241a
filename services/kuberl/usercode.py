"""Loading users' functions, and calling them with just the names that they declare."""

import asyncio
import copy
import importlib
import importlib.util
import inspect
import math
import numbers
import sys
import traceback
from collections.abc import Awaitable, Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from kuberl.errors import InputError
from kuberl.text import suggest


class NoSandboxError(InputError):
    """A manifest does not show that its code wants a sandbox. Commands that load the code add one for it."""


class Deferred(NamedTuple):
    """An argument that is made only for a function that takes it."""

    make: Callable[[], Any]


def made(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.make() if isinstance(value, Deferred) else value for name, value in arguments.items()}


class UserFunction:
    def __init__(self, function: Callable[..., Any], args: Mapping[str, Any]) -> None:
        self.function = function
        self._args = args
        self._wait_for: Callable[[Awaitable[Any]], Any] = wait_for
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.declared = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty and p.name not in args]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def check(self, offered: Collection[str], place: str) -> None:
        for name in self._args:
            if name not in self.declared and not self.takes_any:
                raise InputError(
                    f"{place}.args.{name}: the function has no such parameter; {suggest(name, self.declared)}"
                )
        for name in self.required:
            if name == "sandbox" and name not in offered:
                raise NoSandboxError(
                    f"{place}: it takes `sandbox`, but the job has none; add `sandbox: {{}}` to the spec"
                )
            if name not in offered:
                raise InputError(
                    f"{place}: nothing supplies the parameter {name!r}; add it to args, or {suggest(name, offered)}"
                )

    def arguments(self, offered: Mapping[str, Any], *, pass_all: bool = False) -> dict[str, Any]:
        """With `pass_all`, a function that takes **kwargs also gets the names that it does not declare."""
        chosen = {
            name: value for name, value in offered.items() if name in self.declared or (pass_all and self.takes_any)
        }
        return {**chosen, **self._args}

    def __call__(self, offered: Mapping[str, Any], *, pass_all: bool = False) -> Any:
        result = self.function(**made(self.arguments(offered, pass_all=pass_all)))
        return self._wait_for(result) if inspect.isawaitable(result) else result

    def waiting_by(self, wait: Callable[[Awaitable[Any]], Any]) -> "UserFunction":
        """The same function, for a process that has an event loop of its own for users' code."""
        other = copy.copy(self)
        other._wait_for = wait
        return other


# One loop for the life of the process, since users' async clients are bound to the loop that first used them.
_runner = asyncio.Runner()


def wait_for(awaitable: Awaitable[Any]) -> Any:
    async def result() -> Any:
        return await awaitable

    return _runner.run(result())


def load(reference: str, args: Mapping[str, Any], place: str) -> UserFunction:
    source, _, name = reference.rpartition(":")
    if source.endswith(".py") and not Path(source).is_file():
        near = suggest(Path(source).name, [path.name for path in Path(source).parent.glob("*.py")])
        raise InputError(f"{place}.python: {source}: no such file; {near}")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise InputError(f"{place}.python: no module {source!r}; install it, or name a file.py") from None
        raise InputError(f"{place}.python: importing {source} raised:\n{describe(error)}") from None
    if not callable(getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value) or inspect.isclass(value)]
        raise InputError(f"{place}.python: {source} has no function {name!r}; {suggest(name, functions)}")
    return UserFunction(getattr(module, name), args)


def _import_file(path: Path) -> ModuleType:
    name = f"kuberl_user_{path.resolve().with_suffix('').as_posix().replace('/', '_').replace('.', '_')}"
    if name not in sys.modules:
        # Last, so that the file finds its siblings but a math.py among them shadows nothing.
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        found = importlib.util.spec_from_file_location(name, path)
        assert found and found.loader
        sys.modules[name] = importlib.util.module_from_spec(found)
        try:
            found.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def number(value: Any) -> float | None:
    """What a user's function returned, if it is a finite number."""
    if getattr(value, "shape", None) == ():  # a numpy or torch scalar
        value = value.item()
    return float(value) if isinstance(value, numbers.Number) and math.isfinite(value) else None  # type: ignore[arg-type]


def numbers_in(values: Mapping[Any, Any]) -> dict[str, float]:
    return {str(key): found for key, value in values.items() if (found := number(value)) is not None}


def describe(error: BaseException) -> str:
    """The traceback of an error in users' code, without our frames or the machinery between."""
    report = traceback.TracebackException.from_exception(error)
    ours = (
        str(Path(__file__).parent),
        str(Path(asyncio.__file__).parent),
        str(Path(importlib.__file__).parent),
        "<frozen",
    )
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format()).strip()[-4000:]
