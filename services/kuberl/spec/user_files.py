"""The files that a manifest names, and those that they import."""

import ast
import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from kuberl.spec.tasks import Task

# The settings that name Python files.
CODE_KEYS = ("python", "mcp", "toolParser")


def matching(path: Path) -> Iterator[Path]:
    for match in [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True)):  # noqa: PTH207
        for each in match.rglob("*") if match.is_dir() else [match]:
            hidden = any(part.startswith(".") or part == "__pycache__" for part in each.relative_to(match).parts)
            if each.is_file() and not hidden:
                yield each


def inside(path: Path, folder: Path) -> str:
    return "/".join("_up" if part == ".." else part for part in Path(os.path.relpath(path, folder)).parts)


def of_commands(tasks: Iterable[Task], folder: Path) -> Iterator[Path]:
    """The files that agents' commands name by a relative path. An interpreter's link, as in a venv, is not one."""
    for word in (word for task in tasks if task.agent for word in task.agent.argv):
        path = Path(os.path.normpath(folder / word))
        # os.path's check allows for a word that is too long to be a name.
        if not Path(word).is_absolute() and os.path.isfile(path) and not path.is_symlink():  # noqa: PTH113
            yield from with_imports(path)


def with_imports(script: Path) -> list[Path]:
    """A file, and the modules and packages beside it that it imports, however indirectly."""
    found = [script]
    for source in found:
        try:
            nodes = list(ast.walk(ast.parse(source.read_bytes()))) if source.suffix == ".py" else []
        except (SyntaxError, ValueError):
            continue  # loading it gives the better message
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
        for name in sorted({name.partition(".")[0] for name in names}):
            package = [each for each in matching(script.parent / name) if each.suffix == ".py"]
            found += [each for each in (*matching(script.parent / f"{name}.py"), *package) if each not in found]
    return found
