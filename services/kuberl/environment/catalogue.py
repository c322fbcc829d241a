"""Each task's tools, environment and agent, loaded and checked once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from kuberl import usercode
from kuberl.environment import classes, openenv
from kuberl.environment.mcp_tools import McpServer
from kuberl.environment.tools import OFFERED, FunctionTool
from kuberl.errors import InputError
from kuberl.spec.job import JobSpec
from kuberl.spec.tasks import Environment, Task
from kuberl.v1.environment_pb2 import Outcome


class Instance(Protocol):
    """One episode's environment."""

    async def reset(self, offered: Mapping[str, Any], seed: int) -> Outcome: ...
    async def step(self, offered: Mapping[str, Any]) -> Outcome: ...
    async def close(self, offered: Mapping[str, Any]) -> None: ...


@dataclass
class TaskCode:
    """One task's loaded tools, environment and agent."""

    tools: dict[str, FunctionTool | McpServer] = field(default_factory=dict)
    # In OpenAI's form, each with its limit on output beside it.
    schemas: list[dict[str, Any]] = field(default_factory=list)
    new_environment: Callable[[bool], Instance] | None = None  # given whether the model takes images
    agent: usercode.UserFunction | None = None


async def load(spec: JobSpec, folder: Path) -> dict[str, TaskCode]:
    """By a task's place in the manifest. `folder` is the manifest's."""
    offered = [name for name in (*OFFERED, "images") if name != "sandbox" or spec.sandbox_in_use]
    return {
        place: await _load_task(task, place, offered, folder) for place, task, _ in spec.all_tasks() if task.interacts
    }


async def _load_task(task: Task, place: str, offered: list[str], folder: Path) -> TaskCode:
    code = TaskCode()
    for index, settings in enumerate(task.tools):
        here = f"{place}.tools.{index}"
        tool = McpServer(settings, folder) if settings.mcp else FunctionTool(settings, here, offered)
        for schema in await tool.schemas(here) if isinstance(tool, McpServer) else [tool.schema]:
            if (name := schema["function"]["name"]) in code.tools:
                raise InputError(f"{here}: the task already has a tool named {name!r}; set `name`")
            code.tools[name] = tool
            code.schemas.append(schema | {"maxOutputTokens": settings.max_output_tokens})
    if task.environment:
        code.new_environment = await _environment(task.environment, f"{place}.environment", offered)
    if task.agent:
        code.agent = usercode.load(task.agent.python, task.agent.args, f"{place}.agent")
        code.agent.check([*offered, "base_url", "api_key"], f"{place}.agent")
        if not {"base_url", "api_key"} <= set(code.agent.declared):
            raise InputError(f"{place}.agent.python: the function must take base_url and api_key, to reach the model")
    return code


async def _environment(settings: Environment, place: str, offered: list[str]) -> Callable[[bool], Instance]:
    if settings.openenv:
        fields = await openenv.action_fields(settings, place)
        return lambda takes_images: openenv.OpenEnvSession(settings, fields, takes_images)
    kind = classes.load(settings, place, offered)
    return lambda _: classes.ClassEnvironment(kind)
