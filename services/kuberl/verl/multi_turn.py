"""verl's tools and interactions, as a task's settings."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kuberl.errors import InputError
from kuberl.spec import document
from kuberl.verl.algorithm import Section
from kuberl.verl.config import Config
from kuberl.verl.key_table import ROLLOUT

_TURNS = f"{ROLLOUT}.multi_turn"
_LOOP = f"{ROLLOUT}.agent.default_agent_loop"
_ADAPTERS = "kuberl.verl.adapters"
_PARSERS = {
    **{name: name for name in ("hermes", "gpt-oss", "glm")},
    "qwen": "hermes",
    "llama3_json": "llama3",
    "qwen3_coder": "qwen3-coder",
    "deepseek_v4": "deepseek",
    "gemma4": "gemma",
}


def of_task(config: Config, longest: int) -> Section:
    """Empty for a job of one turn. `longest` is the response's length."""
    config.expect(_LOOP, ["single_turn_agent", "tool_agent"], "write that loop as an agent; see docs/agents.md")
    if not (config.get(f"{_TURNS}.enable", False) or config.get(_LOOP, "") == "tool_agent"):
        return {}
    section: Section = {}
    if tools := [*_class_tools(config), *_function_tools(config)]:
        length = config.size(f"{_TURNS}.max_tool_response_length", 256)
        cut = {"max_length": length, "truncate": config.get(f"{_TURNS}.tool_response_truncate_side", "middle")}
        # verl's limit is in characters, and the adapter holds it. Each is at most four tokens.
        section["tools"] = [
            {"python": f"{_ADAPTERS}:Tool", "args": args | cut, "maxOutputTokens": 4 * length + 32} for args in tools
        ]
        config.caveats.append("The tools need verl's files, and the packages that they import, such as Ray.")
        config.differ(f"{_TURNS}.max_parallel_calls", "all of a reply's calls run, and a malformed one gets an error")
    if interactions := _interactions(config):
        section["environment"] = {"python": f"{_ADAPTERS}:Interaction", "args": {"interactions": interactions}}
    if not section:
        config.drop(_TURNS, "with no tool and no interaction an episode has one turn")
        return {}
    config.differ(
        "tools and interactions",
        "every row has all tools, whatever its agent_name or tool_selection; a tool gets no agent_data, "
        "and a reward's extra_info has no tool_rewards or turn_scores",
    )
    replies = config.get(f"{_TURNS}.max_assistant_turns", 0) or longest
    return section | {"maxTurns": min(replies, (config.get(f"{_TURNS}.max_user_turns", 0) or longest) + 1)}


def tool_parser(config: Config) -> str:
    config.expect(f"{_TURNS}.format", list(_PARSERS), "remove it, and give model.toolParser a function of your own")
    return _PARSERS.get(config.get(f"{_TURNS}.format", "hermes"), "hermes")


def own_files(task: Section) -> list[str]:
    """The user's modules that the adapters import, which `kuberl submit` must send along."""
    named = [tool["args"] for tool in task.get("tools", ())]
    named += task["environment"]["args"]["interactions"].values() if "environment" in task else ()
    files = {Path(*each["name"].split(".")[:-1]).with_suffix(".py") for each in named}
    return sorted(str(file) for file in files if file.parts[0] != "verl" and file.is_file())


def _class_tools(config: Config) -> Iterator[Section]:
    key = f"{_TURNS}.tool_config_path"
    for entry in _entries(config, key, "tools"):
        if (entry.get("config") or {}).get("type") == "mcp":
            config.refuse(key, "for an MCP server, remove that tool and add {mcp: URL} to the task's tools")
        yield {"name": entry["class_name"]} | {name: entry[name] for name in ("config", "tool_schema") if name in entry}


def _function_tools(config: Config) -> list[Section]:
    if not (file := config.get(key := f"{_TURNS}.function_tool_path", "")):
        return []
    try:
        module = ".".join(Path(file).resolve().relative_to(Path.cwd()).with_suffix("").parts)
        tree = ast.parse(Path(file).read_bytes())
    except (OSError, ValueError, SyntaxError) as error:
        config.refuse(key, f"it should be a Python file below this folder: {error}")
        return []
    return [
        {"name": f"{module}.{node.name}"}
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        if any("function_tool" in ast.unparse(each) for each in node.decorator_list)
    ]


def _interactions(config: Config) -> Section:
    def name_of(entry: Section) -> str:
        return str(entry.get("name") or entry["class_name"].rpartition(".")[2].removesuffix("Interaction").lower())

    entries = _entries(config, f"{_TURNS}.interaction_config_path", "interaction")
    return {name_of(entry): {"name": entry["class_name"], "config": entry.get("config") or {}} for entry in entries}


def _entries(config: Config, key: str, section: str) -> list[Section]:
    """Of the YAML file that this key names."""
    if not (file := config.get(key, "")):
        return []
    try:
        content: Any = document.read(Path(file))[0]
    except InputError as error:
        config.refuse(key, f"{error}; import in the folder where you launch verl")
        return []
    entries = content.get(section) if isinstance(content, dict) else None
    if not isinstance(entries, list) or not all(map(_is_entry, entries)):
        config.refuse(key, f"it should have a list `{section}`, each with a dotted class_name and a mapping as config")
        return []
    if "${" in str(entries):
        config.refuse(key, "write out its ${...} references")
    return entries


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("config") or {}, dict):
        return False
    return bool(re.fullmatch(r"\w+(\.\w+)+", str(entry.get("class_name"))))
