"""`code/`: the user's files at each start that changed them, and notices of those changes."""

import json
import os
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path

import xxhash

from kuberl.runs import files
from kuberl.runs.folder import RunFolder
from kuberl.spec import manifest, user_files
from kuberl.spec.job import JobSpec

# It is written last, so a copy counts only if it has one.
_INDEX = ".digests.json"


def keep(run: RunFolder, spec: JobSpec, folder: Path, columns: Mapping[str, int]) -> None:
    """`folder` is the manifest's, and `columns` are the digests of the rows' columns."""
    contents = {name: path.read_bytes() for name, path in _sources(spec, folder) if path.is_file()}
    now: dict[str, Mapping[str, object]] = {
        "files": {name: xxhash.xxh3_64_hexdigest(content) for name, content in contents.items()},
        "columns": dict(columns),
    }
    newest = max(run.code.glob(f"step-*/{_INDEX}"), key=str, default=None)
    before = json.loads(files.read(newest)) if newest else None
    if before == now or not (newest or contents or columns):
        return
    step = run.last_step()
    if before and step:
        changed = [name for name, digest in now["files"].items() if before["files"].get(name) != digest]
        # A column that is new cannot have been read before.
        changed += [name for name, digest in before["columns"].items() if columns.get(name) != digest]
        if changed:
            run.add_notice(f"changed since the last start: {', '.join(changed)}")
    files.remove_tree(copy := run.code / f"step-{step + 1:06d}")
    for name, content in contents.items():
        files.replace(copy / name, content)
    files.replace(copy / _INDEX, json.dumps(now).encode())


def _sources(spec: JobSpec, folder: Path) -> Iterator[tuple[str, Path]]:
    """Each file, under its name in a copy."""
    for _, key, written, _ in manifest.local_paths(spec.model_dump(), folder):
        if key in (*user_files.CODE_KEYS, "chatTemplate"):
            path = Path(os.path.normpath(folder / Path(written).expanduser()))
            for each in user_files.with_imports(path) if path.is_file() else ():
                yield user_files.inside(each, folder), each
    for _, task, _ in spec.all_tasks():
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
