"""YAML as users mean it: `1e-6` is a number, `no` is a word, and a key given twice is an error."""

import json
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from kuberl import limits
from kuberl.errors import InputError

Location = tuple[str | int, ...]

# YAML 1.2's core schema. PyYAML's own is 1.1, which reads 010 as 8 and 1:30 as 90.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\.[0-9]+|[0-9]+\.[0-9]*)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)|\.nan",
    "merge": r"<<",
}


_LOOKALIKES = {"\t": "a tab, where YAML needs spaces", "\xa0": "a no-break space", "\u201c": "curly quotes"}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


class _Dumper(yaml.CSafeDumper):
    """Quotes any text that either YAML 1.1 or 1.2 would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _tag, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def parse(source: str) -> tuple[Any, dict[Location, int]]:
    """One YAML document, and the line of each key and item in it. Raises yaml.YAMLError."""
    loader = _Loader(source)
    depth = values = 0
    for event in yaml.parse(source, _Loader):  # first, since composing recurses
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > limits.NESTING:
            raise _too_deep(event.start_mark)
        if (values := values + isinstance(event, yaml.NodeEvent)) > limits.MANIFEST_VALUES:
            raise _too_many(event.start_mark)
    nodes = [node for node in yaml.compose_all(source, _Loader) if not node.tag.endswith(":null")]
    if len(nodes) > 1:
        raise yaml.MarkedYAMLError(
            problem="a second document; keep one job in a file", problem_mark=nodes[1].start_mark
        )
    if not nodes:
        return None, {}
    lines: dict[Location, int] = {}
    _index(nodes[0], (), lines, 2 * limits.MANIFEST_BYTES)
    return loader.construct_document(nodes[0]), lines


def read(path: Path, most: int | None = limits.MANIFEST_BYTES) -> tuple[Any, dict[Location, int]]:
    """As `parse`, with errors that name the line."""
    source = read_text(path, most)
    try:
        return parse(source)
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        # A key that is not closed shows only on the next line.
        near = reversed(list(enumerate(source.split("\n")[: number + 1], 1))[-2:])
        odd = (f"; line {n} has {name}" for n, text in near for char, name in _LOOKALIKES.items() if char in text)
        raise InputError(f"{path}:{number + 1}: {error.problem}{next(odd, '')}") from None
    except yaml.reader.ReaderError as error:
        line = f"{path}:{source.count(chr(10), 0, error.position) + 1}"
        raise InputError(f"{line}: not YAML text: it has the control character {error.character:#04x}") from None
    except ValueError as error:
        raise InputError(f"{path}: a value cannot be read: {error}") from None


def read_text(path: Path, most: int | None = limits.MANIFEST_BYTES) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(most + 1 if most else -1)
        if most and len(content) > most:
            raise InputError(f"{path}: is over the limit of {most >> 20} MiB; put long text or data in other files")
        return re.sub("\r\n?", "\n", content.decode(json.detect_encoding(content)))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _too_deep(mark: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=f"too deeply nested: the limit is {limits.NESTING} levels", problem_mark=mark)


def _too_many(mark: Any) -> yaml.YAMLError:
    problem = f"over the limit of {limits.MANIFEST_VALUES:,} keys and values; put long lists in other files"
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _index(node: yaml.Node, location: Location, lines: dict[Location, int], room: int) -> int:
    """Returns how much of `room`, in characters, is left. Aliases can make a short file endless."""
    if len(location) > limits.NESTING:
        raise _too_deep(node.start_mark)
    if (room := room - 16 - (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)) < 0:
        raise yaml.MarkedYAMLError(problem="too large once its aliases are written out", problem_mark=node.start_mark)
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
        room = _index(child, here, lines, room - len(str(name)))
    return room
