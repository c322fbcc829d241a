"""YAML as users mean it: `1e-6` is a number, `no` is a word, and a key given twice is an error."""

import re
from typing import Any, ClassVar

import yaml

Location = tuple[str | int, ...]

# YAML 1.2's core schema. PyYAML's own is 1.1, which reads 010 as 8 and 1:30 as 90.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\.[0-9]+|[0-9]+\.[0-9]*)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)|\.nan",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


class _Dumper(yaml.SafeDumper):
    """Quotes any text that either YAML 1.1 or 1.2 would take for something else."""


for _tag, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def parse(source: bytes | str) -> tuple[Any, dict[Location, int]]:
    """One YAML document, and the line of each key and item in it. Raises yaml.YAMLError."""
    loader = _Loader(source)
    nodes = [node for node in yaml.compose_all(source, _Loader) if not node.tag.endswith(":null")]
    if len(nodes) > 1:
        raise yaml.MarkedYAMLError(
            problem="a second document; keep one job in a file", problem_mark=nodes[1].start_mark
        )
    if not nodes:
        return None, {}
    lines: dict[Location, int] = {}
    _index(nodes[0], (), lines)
    return loader.construct_document(nodes[0]), lines


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _index(node: yaml.Node, location: Location, lines: dict[Location, int]) -> None:
    # Aliases can make a short file endless.
    if len(location) > 50 or len(lines) > 100_000:
        raise yaml.MarkedYAMLError(problem="too deeply nested or too large", problem_mark=node.start_mark)
    children: list[tuple[str | int, yaml.Node, yaml.Node]] = []
    if isinstance(node, yaml.MappingNode):
        children = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    for name, start, child in children:
        here = (*location, name)
        if here in lines:
            problem = f"{'.'.join(map(str, here))}: given twice, first on line {lines[here]}; remove one"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=start.start_mark)
        lines[here] = start.start_mark.line + 1
        _index(child, here, lines)
