"""The tests in a row, whichever of three forms it has."""

import ast
import builtins
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kuberl.errors import InputError
from kuberl.spec.tasks import Task
from kuberl.text import excerpt, literal

if TYPE_CHECKING:
    from kuberl.data.rows import Row

# What tests use without an import, counting on the reference solution's.
_HELPERS = dict.fromkeys(("Counter", "OrderedDict", "defaultdict"), "collections") | {
    "isclose": "math",
    "Fraction": "fractions",
}


@dataclass(frozen=True)
class Assertions:
    """Python that calls the model's functions, and raises if they are wrong."""

    source: str
    functions: frozenset[str]  # the names that it takes from the model's code. All others are its own.
    given: str = ""  # code that both sides start from


@dataclass(frozen=True)
class Pairs:
    cases: list[tuple[str, str]]  # stdin, and the stdout that it must give


def tests_of(row: dict[str, Any]) -> Assertions | Pairs:
    """Raises ValueError, naming the field."""
    if row.get("test_list") is not None:
        return _mbpp(row)
    if row.get("test") is not None:
        return _humaneval(row)
    for field in ("tests", "input_output"):
        if row.get(field) is not None:
            return _pairs(field, _unpacked(row, field))
    if row.get("inputs") is not None:
        return _pairs("inputs", {field: _unpacked(row, field) for field in ("inputs", "outputs")})
    raise ValueError("the code reward needs test and entry_point, or test_list, or tests, or inputs and outputs")


def _unpacked(row: dict[str, Any], field: str) -> Any:
    """A CSV file holds a list as text."""
    try:
        return literal(value) if isinstance(value := row.get(field), str) and value else value
    except ValueError as error:
        raise ValueError(f"field {field!r}: not JSON: {error}") from None


def _parsed(field: str, source: Any) -> ast.Module:
    if not isinstance(source, str):
        raise ValueError(f"field {field!r}: should be Python source, not {excerpt(source)}")
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"field {field!r}: not Python: {error}") from None


def _humaneval(row: dict[str, Any]) -> Assertions:
    name = row.get("entry_point")
    tree = _parsed("test", row["test"])
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"field 'entry_point': should be a function's name, not {excerpt(name)}")
    if not any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body):
        raise ValueError("field 'test': should define check(candidate)")
    given = ""
    for ending in ("", "\n    pass"):
        try:
            _parsed("prompt", row.get("prompt") and f"{row['prompt']}{ending}")
            given = f"{row['prompt']}{ending}"
            break
        except ValueError:
            continue  # a signature with no body yet, or words
    return Assertions(f"{row['test']}\ncheck({name})", frozenset([name]), given if "def " in given else "")


def _mbpp(row: dict[str, Any]) -> Assertions:
    tests = _unpacked(row, "test_list")
    if not isinstance(tests, list) or not tests or not all(isinstance(test, str) for test in tests):
        raise ValueError(f"field 'test_list': should be a list of assert statements, not {excerpt(tests)}")
    source = "\n".join([*map(str, _unpacked(row, "test_imports") or ()), str(row.get("test_setup_code") or ""), *tests])
    nodes = list(ast.walk(_parsed("test_list", source)))
    own = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    own |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    bases = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    called = [name for name in _called(nodes) if name not in own]
    # Only what is under test is the code's to define: never set() or the like, nor what builds an expected value.
    expected = _called(
        [each for n in nodes if isinstance(n, ast.Compare) for side in n.comparators for each in ast.walk(side)]
    )
    free = [name for name in called if not hasattr(builtins, name)]
    tested = [name for name in free if called.count(name) > expected.count(name)] or free
    if not (functions := {name for name in tested if name not in _HELPERS} or set((tested or called)[:1])):
        raise ValueError("field 'test_list': calls no function that the model could write")
    imports = [f"import {name}" for name in sorted((bases - own) & sys.stdlib_module_names)]
    imports += [f"from {_HELPERS[name]} import {name}" for name in sorted(set(free) - functions) if name in _HELPERS]
    return Assertions("\n".join([*imports, source]), frozenset(functions))


def _called(nodes: list[ast.AST]) -> list[str]:
    return [node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]


def _pairs(field: str, value: Any) -> Pairs:
    cases: list[tuple[Any, Any]] = []
    if isinstance(value, list) and all(isinstance(case, dict) for case in value):
        cases = [(case.get("input", case.get("stdin")), case.get("output", case.get("stdout"))) for case in value]
    elif isinstance(value, dict) and not value.get("fn_name"):
        inputs, outputs = value.get("inputs"), value.get("outputs")
        if isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs):
            cases = list(zip(inputs, outputs, strict=True))
    if not cases or not all(isinstance(text, str) for case in cases for text in case):
        raise ValueError(f"field {field!r}: should hold at least one input and the output of each, all as text")
    return Pairs(cases)


def check_tests(task: Task, rows: Iterable["Row"]) -> None:
    for row in rows if any(reward.builtin == "code" for reward in task.rewards) else ():
        try:
            tests_of(row.record)
        except ValueError as error:
            raise InputError(f"{row.where}: {error}") from None
