"""Tools that are Python functions: users', and the two built-in ones."""

import abc
import inspect
import json
import logging
import re
import typing
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

import docstring_parser
import PIL.Image
import pydantic

from kuberl import usercode
from kuberl.environment import threads
from kuberl.environment.observations import Piece, as_text, pieces_of
from kuberl.episodes import TOOL_ERROR, WRONG_ARGUMENTS
from kuberl.errors import InputError
from kuberl.executions import Sandbox
from kuberl.spec.tasks import Tool
from kuberl.usercode import UserFunction

log = logging.getLogger(__name__)

# What KubeRL fills in. The model fills in all other parameters.
OFFERED = ("row", "prompt", "messages", "answer", "sandbox")
# Each kind of error of each tool is logged once.
_logged: set[tuple[str, type]] = set()


def python(code: str, sandbox: Sandbox) -> str:
    """Runs a Python program and returns what it prints. Files last from one call to the next, but variables do not.

    Args:
        code: The whole program.
    """
    return str(sandbox.run(["python", "-u", "-"], stdin=code))


def shell(command: str, sandbox: Sandbox) -> str:
    """Runs a shell command and returns what it prints. Files last from one call to the next. There is no network.

    Args:
        command: The command.
    """
    return str(sandbox.run(command))


def schema(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


class Signature:
    """What the model is told of a function, and the check of what it passes."""

    def __init__(self, name: str, function: Callable[..., Any], asked: Sequence[str], place: str) -> None:
        """`asked` are the parameters that the model fills in."""
        self._name = name
        words = docstring_parser.parse(inspect.getdoc(function) or "")
        self.described = {each.arg_name: each.description for each in words.params}
        if not words.description:
            raise InputError(f"{place}: the function needs a docstring, which is what the model is told of it")
        try:
            self._arguments = _model_of(function, asked, self.described)
            self.schema = schema(name, words.description.strip(), _untitled(self._arguments.model_json_schema()))
        except (pydantic.PydanticUserError, NameError, TypeError) as error:
            raise InputError(
                f"{place}: its parameters need types that JSON can hold: {str(error).splitlines()[0]}"
            ) from None

    async def call(self, arguments_json: str, run: Callable[[dict[str, Any]], Awaitable[Any]]) -> list[Piece]:
        """Raises ImageError."""
        try:
            given = self._arguments.model_validate_json(arguments_json)
        except pydantic.ValidationError as invalid:
            problems = [f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in invalid.errors()[:5]]
            return [f"{WRONG_ARGUMENTS} for {self._name}: {'; '.join(problems)}"]
        chosen = {str(type(given).model_fields[key].alias): getattr(given, key) for key in given.model_fields_set}
        return await _shown(self._name, run(chosen))


class FunctionTool:
    def __init__(self, function: UserFunction, settings: Tool, place: str, offered: Collection[str]) -> None:
        self._function = function
        name = settings.name or settings.builtin or str(settings.python).rpartition(":")[2]
        # Without the annotation it is a parameter like any other, which the model fills in.
        self._takes_images = _has_pillow_images(function.function)
        ours = (*OFFERED, *settings.args, *["images"] * self._takes_images)
        asked = [name for name in function.declared if name not in ours]
        function.check([*offered, *asked], place)
        self._signature = Signature(name, function.function, asked, f"{place}.python")
        self.schema = self._signature.schema
        # A tool like submit(answer: str) would be given the row's label, and so score every episode as right.
        spelt_out = {*self._signature.described, *getattr(function.function, "__annotations__", ())}
        if not asked and (taken := next((each for each in ("answer", "prompt") if each in spelt_out), None)):
            raise InputError(
                f"{place}.python: the parameter {taken!r} is given the row's own {taken}, and never the model's; "
                "rename it for the model to fill in, or else take `row`"
            )

    async def call(self, arguments_json: str, offered: Mapping[str, Any]) -> list[Piece]:
        """Raises ImageError."""
        offered = {name: value for name, value in offered.items() if name != "images" or self._takes_images}
        fixed = self._function.arguments(offered)
        return await self._signature.call(
            arguments_json, lambda chosen: threads.call(self._function.function, fixed | chosen)
        )


class SchemaTool(abc.ABC):
    """A tool of another framework, which brings its own schema and checks its own arguments."""

    schema: dict[str, Any]

    @abc.abstractmethod
    async def run(self, arguments: dict[str, Any], row: Mapping[str, Any]) -> Any: ...

    async def call(self, arguments_json: str, offered: Mapping[str, Any]) -> list[Piece]:
        given = {"arguments": json.loads(arguments_json), "row": offered["row"]}
        return await _shown(self.schema["function"]["name"], threads.call(self.run, given))


def load(settings: Tool, place: str, offered: Collection[str]) -> FunctionTool | SchemaTool:
    if not settings.python:
        return FunctionTool(
            UserFunction(python if settings.builtin == "python" else shell, {}), settings, place, offered
        )
    loaded = usercode.load(settings.python, settings.args, place)
    if not (inspect.isclass(loaded.function) and issubclass(loaded.function, SchemaTool)):
        return FunctionTool(loaded, settings, place, offered)
    loaded.check((), place)
    try:
        tool: SchemaTool = loaded({})
    except InputError as error:
        raise InputError(f"{place}.args: {error}") from None
    except Exception as error:
        raise InputError(f"{place}: making the tool raised:\n{usercode.describe(error)}") from None
    tool.schema["function"]["name"] = settings.name or tool.schema["function"]["name"]
    return tool


async def _shown(name: str, result: Awaitable[Any]) -> list[Piece]:
    try:
        returned = await result
    except threads.UserError as error:
        cause = error.__cause__ or error
        if (name, type(cause)) not in _logged:
            _logged.add((name, type(cause)))
            log.warning("the tool %s raised, and the model is shown that:\n%s", name, usercode.describe(cause))
        return [f"{TOOL_ERROR} {type(cause).__name__}: {cause}"]
    return pieces_of(returned) or [as_text(returned)]


def _has_pillow_images(function: Any) -> bool:
    """Whether it has a parameter `images: list[Image]`."""
    parameter = inspect.signature(function).parameters.get("images")
    written = parameter and parameter.annotation
    if isinstance(written, str):  # the name may be imported only for type checkers
        return bool(re.search(r"\bImage\.Image\b", written)) or (
            "[Image]" in written and getattr(inspect.getmodule(function), "Image", None) in (None, PIL.Image.Image)
        )
    return "PIL.Image" in str(written)


def _model_of(function: Any, names: Sequence[str], described: Mapping[str, str | None]) -> type[pydantic.BaseModel]:
    parameters = inspect.signature(function).parameters
    fields = dict[str, Any]()
    for index, name in enumerate(names):
        parameter = parameters[name]
        # One at a time, since the types of the parameters that we fill in need not be importable.
        holder = type(
            "Holder",
            (),
            {"__annotations__": {name: Any if parameter.annotation is parameter.empty else parameter.annotation}},
        )
        kind = typing.get_type_hints(holder, vars(inspect.getmodule(function) or typing), include_extras=True)[name]
        words = {"description": described[name]} if described.get(name) else {}
        default = ... if parameter.default is parameter.empty else parameter.default
        # Under an alias, since a parameter may be named like one of pydantic's own attributes.
        fields[f"field{index}"] = (kind, pydantic.Field(default, alias=name, **words))  # type: ignore[call-overload]
    return pydantic.create_model("Arguments", __config__=pydantic.ConfigDict(extra="forbid"), **fields)


def _untitled(whole: dict[str, Any]) -> dict[str, Any]:
    """Titles only repeat the names, and cost tokens in every prompt."""
    properties = {name: {k: v for k, v in each.items() if k != "title"} for name, each in whole["properties"].items()}
    rest: dict[str, Any] = {key: whole[key] for key in ("required", "$defs") if key in whole}
    return {"type": "object", "properties": properties, **rest}
