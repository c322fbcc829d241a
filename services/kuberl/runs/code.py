"""`code/`: the user's files at each start that changed them, and notices of those changes."""

import json
import os
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import xxhash

from kuberl.runs import files
from kuberl.runs.folder import RunFolder
from kuberl.spec import manifest, user_files
from kuberl.spec.job import JobSpec

# It is written last, so a copy counts only if it has one.
_INDEX = ".digests.json"


def keep(run: RunFolder, spec: JobSpec, folder: Path, columns: Mapping[str, int]) -> None:
    """`folder` is the manifest's, and `columns` are the digests of the rows' columns."""
    contents = _contents(spec, folder)
    digests = _digests(contents)
    now = {"files": digests, "columns": dict(columns)}
    before = _newest(run)
    if before == now or not (before or contents or columns):
        return
    step = run.last_step()
    if before and step:
        # A column that is new cannot have been read before.
        changed = [name for name, digest in before["columns"].items() if columns.get(name) != digest]
        if changed := [*_edited(before, digests), *changed]:
            run.add_notice(f"changed since the last start: {', '.join(changed)}")
    files.remove_tree(kept := run.code / f"step-{step + 1:06d}")
    for name, content in contents.items():
        files.replace(kept / name, content)
    files.replace(kept / _INDEX, json.dumps(now).encode())


def edited(run: RunFolder, spec: JobSpec, folder: Path) -> list[str]:
    """The files that differ from the run's newest copy."""
    before = _newest(run)
    return _edited(before, _digests(_contents(spec, folder))) if before else []


def newest_files(run: RunFolder) -> dict[str, bytes]:
    """By name, as they were at the run's last start."""
    index = _newest_index(run)
    return {name: files.read_from(index.parent / name, 0) for name in _newest(run)["files"]} if index else {}


def _edited(before: Mapping[str, Any], digests: Mapping[str, str]) -> list[str]:
    return [name for name, digest in digests.items() if before["files"].get(name) != digest]


def copy(source: RunFolder, target: RunFolder, through: int) -> None:
    for index in source.code.glob(f"step-*/{_INDEX}"):
        if int(index.parent.name.removeprefix("step-")) <= through:
            for name in [*json.loads(files.read(index))["files"], _INDEX]:
                files.copy(index.parent / name, target.code / index.parent.name / name)


def _newest(run: RunFolder) -> dict[str, Any]:
    index = _newest_index(run)
    return dict(json.loads(files.read(index))) if index else {}


def _newest_index(run: RunFolder) -> Path | None:
    return max(run.code.glob(f"step-*/{_INDEX}"), key=str, default=None)


def _contents(spec: JobSpec, folder: Path) -> dict[str, bytes]:
    return {name: path.read_bytes() for name, path in _sources(spec, folder) if path.is_file()}


def _digests(contents: Mapping[str, bytes]) -> dict[str, str]:
    return {name: xxhash.xxh3_64_hexdigest(content) for name, content in contents.items()}


def _sources(spec: JobSpec, folder: Path) -> Iterator[tuple[str, Path]]:
    """Each file, under its name in a copy."""
    for _, key, written, _ in manifest.local_paths(spec.model_dump(), folder):
        if key in (*user_files.CODE_KEYS, "chatTemplate"):
            path = Path(os.path.normpath(folder / Path(written).expanduser()))
            for each in user_files.with_imports(path) if path.is_file() else ():
                yield user_files.inside(each, folder), each
    for _, task, _ in spec.all_tasks():
        yield from ((user_files.inside(each, folder), each) for each in user_files.of_commands([task], folder))
        for part in filter(None, (*task.rewards, *task.tools, task.environment, task.agent)):
            module = (part.python or ".py:").rpartition(":")[0]
            if not module.endswith(".py") and (found := _module_file(module)):
                yield f"_modules/{module}.py", found


def _module_file(name: str) -> Path | None:
    """Found without importing it, since it may need another role's image."""
    places = None
    for part in name.split("."):
        if (found := PathFinder.find_spec(part, places)) is None:
            return None
        places = list(found.submodule_search_locations or ())
    return Path(found.origin) if found and found.origin and found.origin.endswith(".py") else None
