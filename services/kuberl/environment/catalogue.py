"""Each task's tools, environment and agent, loaded and checked once."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from kuberl import usercode
from kuberl.environment import classes, openenv, tool_classes, tools
from kuberl.environment.commands import CommandAgent
from kuberl.environment.mcp_tools import McpServer
from kuberl.environment.tool_classes import ToolClass, ToolEnvironment
from kuberl.environment.tools import OFFERED, FunctionTool, SchemaTool, Signature
from kuberl.errors import InputError
from kuberl.spec.job import JobSpec
from kuberl.spec.tasks import Agent, Task
from kuberl.v1.environment_pb2 import Outcome

# TRL does not cut what a tool gives. The context still bounds it.
_UNCUT = 1 << 30


class Instance(Protocol):
    """One episode's environment."""

    async def reset(self, offered: Mapping[str, Any], seed: int) -> Outcome: ...
    async def step(self, offered: Mapping[str, Any]) -> Outcome: ...
    async def close(self, offered: Mapping[str, Any]) -> None: ...


@dataclass
class TaskCode:
    """One task's loaded tools, environment and agent."""

    # A Signature stands for one of the environment's methods.
    tools: dict[str, FunctionTool | SchemaTool | McpServer | Signature] = field(default_factory=dict)
    # In OpenAI's form, each with its limit on output beside it.
    schemas: list[dict[str, Any]] = field(default_factory=list)
    new_environment: Callable[[bool], Instance | ToolEnvironment] | None = None  # given whether the model takes images
    environment_has_tools: bool = False
    agent: usercode.UserFunction | CommandAgent | None = None


async def load(spec: JobSpec, folder: Path) -> dict[str, TaskCode]:
    """By a task's place in the manifest. `folder` is the manifest's."""
    # Last, so that a module which is named by its dotted name may lie there, and shadows nothing.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    offered = [name for name in (*OFFERED, "images") if name != "sandbox" or spec.sandbox_in_use]
    return {
        place: await _load_task(task, place, offered, folder) for place, task, _ in spec.all_tasks() if task.interacts
    }


async def _load_task(task: Task, place: str, offered: list[str], folder: Path) -> TaskCode:
    code = TaskCode()
    for index, settings in enumerate(task.tools):
        here = f"{place}.tools.{index}"
        tool = McpServer(settings, folder) if settings.mcp else tools.load(settings, here, offered)
        for schema in await tool.schemas(here) if isinstance(tool, McpServer) else [tool.schema]:
            if (name := schema["function"]["name"]) in code.tools:
                raise InputError(f"{here}: the task already has a tool named {name!r}; set `name`")
            code.tools[name] = tool
            code.schemas.append(schema | {"maxOutputTokens": settings.max_output_tokens})
    if task.environment:
        await _add_environment(code, task, place, offered)
    if task.agent:
        code.agent = _agent(task.agent, f"{place}.agent", offered, folder)
    return code


async def _add_environment(code: TaskCode, task: Task, place: str, offered: list[str]) -> None:
    settings = task.environment
    assert settings
    here = f"{place}.environment"
    if settings.openenv:
        fields = await openenv.action_fields(settings, here)
        code.new_environment = lambda takes_images: openenv.OpenEnvSession(settings, fields, takes_images)
        return
    factory = usercode.load(str(settings.python), settings.args, here)
    if not tool_classes.is_one(factory.function):
        classes.check(factory, here, offered)
        code.new_environment = lambda _: classes.ClassEnvironment(factory)
        return
    kind = ToolClass(factory, task, place)
    code.new_environment = lambda _: ToolEnvironment(kind)
    code.environment_has_tools = True
    for name, method in kind.tools.items():
        if name in code.tools:
            raise InputError(f"{here}: the task already has a tool named {name!r}; set that tool's `name`")
        code.tools[name] = method
        code.schemas.append(method.schema | {"maxOutputTokens": _UNCUT})


def _agent(settings: Agent, place: str, offered: list[str], folder: Path) -> usercode.UserFunction | CommandAgent:
    if not settings.python:
        return CommandAgent(settings.argv, folder, place)
    agent = usercode.load(settings.python, settings.args, place)
    agent.check([*offered, "base_url", "api_key"], place)
    if not {"base_url", "api_key"} <= set(agent.declared):
        raise InputError(f"{place}.python: the function must take base_url and api_key, to reach the model")
    return agent
