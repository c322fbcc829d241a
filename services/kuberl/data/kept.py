"""The result of checking a large task's rows, in a file, so that the coordinator and a restart need not check again.

A file has the rows, then their index and a summary, and last the length of the rows.
"""

import contextlib
import json
import os
import pickle
import shutil
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from kuberl import __version__
from kuberl.chat.template import Chat
from kuberl.data import sources
from kuberl.data.inspector import Inspector
from kuberl.data.store import RowStore

# Smaller data is checked in about the time that the tokenizer takes to be hashed.
LEAST_BYTES = 1 << 20
# Of the disk's free space. Checkpoints need the rest.
_MOST_SHARE = 0.1


def name_for(inspector: Inspector, chat: Chat) -> str | None:
    """It changes with all that the result depends on. None for a task that is not to be kept."""
    files = sources.stamps(inspector.task.data)
    if sum(size for size, _ in files.values()) < LEAST_BYTES or not (tokenising := chat.fingerprint()):
        return None
    settings = vars(inspector) | {"task": inspector.task.model_dump(mode="json")}
    parts = [__version__, version("transformers"), files, tokenising, settings]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def read(path: Path) -> tuple[RowStore, Any] | None:
    try:
        with path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            file.seek(int.from_bytes(file.read()))
            indices, ends, summary = pickle.load(file)
        return RowStore(path, indices, ends), summary
    except (OSError, ValueError, EOFError, pickle.UnpicklingError):
        return None


def write(folder: Path, results: Mapping[str, tuple[RowStore, Any]]) -> None:
    """Leaves only these in the folder. A failure costs only time, so it is passed over."""
    with contextlib.suppress(OSError):
        for stale in (each for each in folder.glob("*") if each.name not in results):
            stale.unlink()
        for name, (rows, summary) in results.items():
            folder.mkdir(parents=True, exist_ok=True)
            if rows.path != folder / name and rows.ends[-1] <= _MOST_SHARE * shutil.disk_usage(folder).free:
                _write_one(folder / name, rows, summary)


def _write_one(path: Path, rows: RowStore, summary: Any) -> None:
    partial = path.with_suffix(f".{os.urandom(4).hex()}")
    try:
        with partial.open("wb") as file:
            rows.copy_to(file)
            pickle.dump((rows.indices, rows.ends, summary), file)
            file.write(rows.ends[-1].to_bytes(8))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
