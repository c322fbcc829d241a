"""verl's tools and interactions, run as they are written. An imported manifest names these classes as its own."""

import importlib
import importlib.util
import inspect
import sys
import types
import uuid
from collections.abc import Mapping
from typing import Any, ClassVar

from kuberl.environment.tools import SchemaTool
from kuberl.episodes import Message
from kuberl.errors import InputError
from kuberl.text import excerpt


class Tool(SchemaTool):
    """A subclass of verl's BaseTool, or a function with its `function_tool` decorator."""

    def __init__(
        self,
        name: str,
        max_length: int,
        truncate: str,
        config: dict[str, Any] | None = None,
        tool_schema: dict[str, Any] | None = None,
    ) -> None:
        """`name` is dotted, and `truncate` is verl's side: left, middle or right."""
        found = _imported(name)
        self._max_length = max_length
        # The side was the one to keep until about when verl gained function tools. Since then it is the one to cut.
        left, right = ("end", "start") if importlib.util.find_spec("verl.tools.function_tool") else ("start", "end")
        self._kept = {"left": left, "right": right}.get(truncate, "both")
        self._is_class = inspect.isclass(found)
        if self._is_class:
            schema = _imported("verl.tools.schemas.OpenAIFunctionToolSchema")
            self._tool = found(config=config or {}, tool_schema=tool_schema and schema.model_validate(tool_schema))
        else:
            registry = _imported("verl.tools.function_tool.FUNCTION_TOOL_REGISTRY")
            self._tool = next(each for each in registry.values() if each.fn is found)
        self.schema = self._tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True)

    async def run(self, arguments: dict[str, Any], row: Mapping[str, Any]) -> Any:
        tool = self._tool
        if self._is_class:
            # As in verl's agent loop, an instance lasts for one call.
            of_row = (_extra(row, "tools_kwargs").get(tool.name) or {}).get("create_kwargs") or {}
            instance, _ = await tool.create(create_kwargs=of_row)
            try:
                response, _, _ = await tool.execute(instance, arguments)
            finally:
                await tool.release(instance)
        else:
            normalised = _imported("verl.tools.function_tool.normalize_function_tool_return")
            response, _, _ = normalised(await tool.call(arguments))
        text = self._shortened(response.text or "")
        return [*response.image, {"type": "text", "text": text}] if response.image else text

    def _shortened(self, text: str) -> str:
        if len(text) <= (most := self._max_length):
            return text
        head = {"end": 0, "start": most}.get(self._kept, most // 2)
        tail = head if self._kept == "both" else most - head
        return "...".join(filter(None, [text[:head], "(truncated)", text[len(text) - tail :]]))


class Interaction:
    """An environment in which one of verl's interactions plays the user. Its scores are measured, as in verl."""

    # verl makes each once, and tells episodes apart by an id.
    _made: ClassVar[dict[str, Any]] = {}

    def __init__(self, interactions: dict[str, Any]) -> None:
        """By the name with which a row picks it: each one's dotted `name`, and its `config`."""
        self._settings = interactions
        self._id = uuid.uuid4().hex
        self._interaction: Any = None

    async def reset(self, row: Mapping[str, Any]) -> None:
        self._arguments = _extra(row, "interaction_kwargs")
        if (chosen := self._arguments.get("name")) not in self._settings:
            known = ", ".join(self._settings)
            raise ValueError(
                f"the row's extra_info.interaction_kwargs.name is {excerpt(chosen)}, and not one of {known}"
            )
        settings = self._settings[chosen]
        if (key := repr((chosen, settings))) not in self._made:
            self._made[key] = _imported(settings["name"])(config=settings["config"] | {"name": chosen})
        await self._made[key].start_interaction(self._id, **self._arguments)
        self._interaction = self._made[key]

    async def step(self, messages: list[Message]) -> tuple[str, float, bool, dict[str, Any]]:
        done, said, score, _ = await self._interaction.generate_response(self._id, messages, **self._arguments)
        return said, 0.0, done, {"turn_score": score}

    async def close(self) -> None:
        if self._interaction:
            finalize = self._interaction.finalize_interaction
            # The base class's takes no id.
            await (finalize(self._id) if inspect.signature(finalize).parameters else finalize())


def _extra(row: Mapping[str, Any], key: str) -> dict[str, Any]:
    return dict((row.get("extra_info") or {}).get(key) or {})


def _imported(dotted: str) -> Any:
    if "verl" not in sys.modules:
        _open_verl()
    module, _, name = dotted.rpartition(".")
    return getattr(importlib.import_module(module), name)


def _open_verl() -> None:
    """Tools need only a few of verl's modules. This skips its packages' own imports, which need Ray."""
    if (found := importlib.util.find_spec("verl")) is None:
        raise InputError(
            "the tool needs verl's files: run `pip install --no-deps verl`, or put them beside the manifest"
        )
    sys.modules["verl"] = importlib.util.module_from_spec(found)
    helpers = importlib.util.find_spec("verl.utils")
    assert helpers
    sys.modules["verl.utils"] = importlib.util.module_from_spec(helpers)
    tracing = sys.modules["verl.utils.rollout_trace"] = types.ModuleType("verl.utils.rollout_trace")
    vars(tracing)["rollout_trace_op"] = lambda method: method
