"""Tools that are Python functions: users', and the two built-in ones."""

import inspect
import logging
import re
import typing
from collections.abc import Collection, Mapping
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

log = logging.getLogger(__name__)

# What KubeRL fills in. The model fills in all other parameters.
OFFERED = ("row", "prompt", "messages", "answer", "sandbox")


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


class FunctionTool:
    def __init__(self, settings: Tool, place: str, offered: Collection[str]) -> None:
        if settings.python:
            self._function = usercode.load(settings.python, settings.args, place)
        else:
            self._function = usercode.UserFunction(python if settings.builtin == "python" else shell, {})
        self.name = settings.name or settings.builtin or str(settings.python).rpartition(":")[2]
        self._logged: set[type] = set()  # each kind of error is logged once
        # Without the annotation it is a parameter like any other, which the model fills in.
        self._takes_images = _has_pillow_images(self._function.function)
        ours = (*OFFERED, *settings.args, *["images"] * self._takes_images)
        asked = [name for name in self._function.declared if name not in ours]
        self._function.check([*offered, *asked], place)
        words = docstring_parser.parse(inspect.getdoc(self._function.function) or "")
        described = {each.arg_name: each.description for each in words.params}
        if not words.description:
            raise InputError(f"{place}.python: the function needs a docstring, which is what the model is told of it")
        # A tool like submit(answer: str) would be given the row's label, and so score every episode as right.
        spelt_out = {*described, *getattr(self._function.function, "__annotations__", ())}
        if not asked and (name := next((name for name in ("answer", "prompt") if name in spelt_out), None)):
            raise InputError(
                f"{place}.python: the parameter {name!r} is given the row's own {name}, and never the model's; "
                "rename it for the model to fill in, or else take `row`"
            )
        try:
            self._arguments = _model_of(self._function.function, asked, described)
            self.schema = schema(self.name, words.description.strip(), _untitled(self._arguments.model_json_schema()))
        except (pydantic.PydanticUserError, NameError, TypeError) as error:
            raise InputError(
                f"{place}.python: its parameters need types that JSON can hold: {str(error).splitlines()[0]}"
            ) from None

    async def call(self, arguments_json: str, offered: Mapping[str, Any]) -> list[Piece]:
        """Raises ImageError."""
        try:
            given = self._arguments.model_validate_json(arguments_json)
        except pydantic.ValidationError as invalid:
            problems = [f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in invalid.errors()[:5]]
            return [f"{WRONG_ARGUMENTS} for {self.name}: {'; '.join(problems)}"]
        offered = {name: value for name, value in offered.items() if name != "images" or self._takes_images}
        chosen = {str(type(given).model_fields[key].alias): getattr(given, key) for key in given.model_fields_set}
        try:
            result = await threads.call(self._function.function, self._function.arguments(offered) | chosen)
        except threads.UserError as error:
            cause = error.__cause__ or error
            if type(cause) not in self._logged:
                self._logged.add(type(cause))
                log.warning("the tool %s raised, and the model is shown that:\n%s", self.name, usercode.describe(cause))
            return [f"{TOOL_ERROR} {type(cause).__name__}: {cause}"]
        return pieces_of(result) or [as_text(result)]


def _has_pillow_images(function: Any) -> bool:
    """Whether it has a parameter `images: list[Image]`."""
    parameter = inspect.signature(function).parameters.get("images")
    written = parameter and parameter.annotation
    if isinstance(written, str):  # the name may be imported only for type checkers
        return bool(re.search(r"\bImage\.Image\b", written)) or (
            "[Image]" in written and getattr(inspect.getmodule(function), "Image", None) in (None, PIL.Image.Image)
        )
    return "PIL.Image" in str(written)


def _model_of(function: Any, names: list[str], described: Mapping[str, str | None]) -> type[pydantic.BaseModel]:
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
