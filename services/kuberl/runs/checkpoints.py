"""Checkpoint folders: whole or absent. What is in them is the trainer's business.

On a disk a checkpoint is written aside and renamed. An object store cannot rename, so there each attempt has a folder
inside the step's, and the index, which is created last and only once, says which attempt counts.
"""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from kuberl.errors import InputError, SupersededError
from kuberl.runs import files
from kuberl.runs.folder import RunFolder

log = logging.getLogger(__name__)

_INDEX = "checkpoint.json"


@dataclass(frozen=True)
class Saved:
    step: int
    path: Path
    updates: int  # the optimiser's own count, which leaves out skipped steps
    dtype: str  # the precision in which these weights were served
    checksums: Mapping[str, str] = field(default_factory=dict)  # by file; the first release kept none


def for_torch(path: Path) -> Path | str:
    return str(path) if files.is_remote(path) else path


def staging(run: RunFolder, step: int, incarnation: int) -> Path:
    if files.is_remote(run.path):
        return _folder(run, step) / str(incarnation)
    return run.checkpoints / f".step-{step:06d}.{incarnation}"


def checksums(paths: Iterable[Path]) -> dict[str, str]:
    found = {}
    for path in paths:
        digest = xxhash.xxh3_64()
        with path.open("rb") as file:
            while block := file.read(16 << 20):
                digest.update(block)
        found[path.name] = digest.hexdigest()
    return found


def damage(saved: Saved, share: slice = slice(None)) -> str | None:
    """What is wrong with its content, or with this share of its files. It reads them whole."""
    found = checksums(saved.path / name for name in sorted(saved.checksums)[share])
    return next((f"{name} fails its checksum" for name in found if found[name] != saved.checksums[name]), None)


def verify(saved: Saved) -> None:
    if problem := damage(saved):
        raise InputError(f"{saved.path}: damaged: {problem}; choose an earlier step, or run the job to replay this one")


def commit(run: RunFolder, staged: Path, step: int, updates: int, dtype: str, sums: Mapping[str, str]) -> None:
    sizes = {path.name: path.stat().st_size for path in staged.iterdir()}
    index = {"step": step, "updates": updates, "dtype": dtype, "files": sizes, "checksums": dict(sums)}
    if files.is_remote(run.path):
        try:
            files.create(_folder(run, step) / _INDEX, json.dumps(index | {"folder": staged.name}).encode())
        except FileExistsError:
            raise SupersededError(f"another trainer has saved step {step}") from None
        return
    files.create(staged / _INDEX, json.dumps(index).encode())
    # A rename never replaces a folder that has files in it.
    staged.rename(_folder(run, step))
    files.sync(run.checkpoints)


def whole(run: RunFolder) -> list[Saved]:
    """Oldest first."""
    return [saved for path in sorted(run.checkpoints.glob("step-*")) if isinstance(saved := _inspect(path), Saved)]


def newest_step(run: RunFolder) -> int:
    newest_first = map(_inspect, sorted(run.checkpoints.glob("step-*"), reverse=True))
    return next((saved.step for saved in newest_first if isinstance(saved, Saved)), 0)


def choose(run: RunFolder, step: int | None) -> Saved:
    """The newest, unless a step is given."""
    if not (saved := {each.step: each for each in whole(run)}):
        raise InputError(f"{run.path}: has no checkpoint yet")
    if step is not None and step not in saved:
        raise InputError(f"{run.path}: has no checkpoint of step {step}; it has {', '.join(map(str, saved))}")
    return saved[step or max(saved)]


def copy(saved: Saved, run: RunFolder) -> None:
    staged = staging(run, saved.step, 0)
    for leftover in (_folder(run, saved.step), staged):
        files.remove_tree(leftover)
    for path in saved.path.iterdir():
        if path.name != _INDEX:
            files.copy(path, staged / path.name)
    commit(run, staged, saved.step, saved.updates, saved.dtype, saved.checksums)


def tidy(run: RunFolder) -> None:
    """Clears away what a crash left, so that those steps can be saved again."""
    for path in sorted(run.checkpoints.glob(".step-*")):
        log.warning("removing %s: it was never finished", path)
        files.remove_tree(path)
    for path in sorted(run.checkpoints.glob("step-*")):
        if isinstance(problem := _inspect(path), str):
            _discard(run, path, problem)


def discard(run: RunFolder, saved: Saved, problem: str) -> None:
    _discard(run, _folder(run, saved.step), problem)


def _discard(run: RunFolder, path: Path, problem: str) -> None:
    if files.is_remote(path) and not (path / _INDEX).exists():
        log.warning("removing %s: it was never finished", path)
        files.remove_tree(path)
        return
    log.warning("setting %s aside: %s", path, problem)
    run.add_notice(f"checkpoint {path.name} is damaged, and is not used: {problem}")
    files.remove_tree(aside := path.with_name(f"damaged-{path.name}"))
    files.move_tree(path, aside)


def prune(run: RunFolder, keep: int) -> None:
    for path in (_folder(run, saved.step) for saved in whole(run)[:-keep]):
        files.remove_tree(path if files.is_remote(path) else path.rename(path.with_name(f".{path.name}.pruned")))


def _folder(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step:06d}"


def _inspect(path: Path) -> Saved | str:
    """The checkpoint, or what is wrong with it."""
    try:
        index = json.loads((path / _INDEX).read_bytes())
        folder = path / index["folder"] if "folder" in index else path
        for name, size in index["files"].items():
            if (found := (folder / name).stat().st_size) != size:
                return f"{name} has {found} of its {size} bytes"
        return Saved(index["step"], folder, index["updates"], index["dtype"], index.get("checksums", {}))
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError) as error:
        return str(error)
