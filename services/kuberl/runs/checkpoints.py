"""Checkpoint folders: whole or absent. What is in them is the trainer's business."""

import json
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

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


def staging(run: RunFolder, step: int, incarnation: int) -> Path:
    return run.checkpoints / f".step-{step:06d}.{incarnation}"


def commit(run: RunFolder, staged: Path, step: int, updates: int, dtype: str) -> None:
    sizes = {path.name: path.stat().st_size for path in staged.iterdir()}
    files.create(
        staged / _INDEX, json.dumps({"step": step, "updates": updates, "dtype": dtype, "files": sizes}).encode()
    )
    # A rename never replaces a folder that has files in it.
    staged.rename(run.checkpoints / f"step-{step:06d}")
    files.sync(run.checkpoints)


def whole(run: RunFolder) -> list[Saved]:
    """Oldest first."""
    return [saved for path in sorted(run.checkpoints.glob("step-*")) if isinstance(saved := _inspect(path), Saved)]


def tidy(run: RunFolder) -> None:
    """Clears away what a crash left, so that those steps can be saved again."""
    for path in sorted(run.checkpoints.glob(".step-*")):
        log.warning("removing %s: it was never finished", path)
        shutil.rmtree(path, ignore_errors=True)
    for path in sorted(run.checkpoints.glob("step-*")):
        if isinstance(damage := _inspect(path), str):
            log.warning("setting %s aside: %s", path, damage)
            shutil.rmtree(aside := path.with_name(f"damaged-{path.name}"), ignore_errors=True)
            path.rename(aside)


def prune(run: RunFolder, keep: int) -> None:
    for saved in whole(run)[:-keep]:
        shutil.rmtree(saved.path.rename(saved.path.with_name(f".{saved.path.name}.pruned")))


def _inspect(path: Path) -> Saved | str:
    """The checkpoint, or what is wrong with it."""
    try:
        index = json.loads((path / _INDEX).read_bytes())
        for name, size in index["files"].items():
            if (found := (path / name).stat().st_size) != size:
                return f"{name} has {found} of its {size} bytes"
        return Saved(index["step"], path, index["updates"], index["dtype"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError) as error:
        return str(error)
