"""Writing files so that a crash leaves each one whole or absent."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def replace(path: Path, content: bytes) -> None:
    with _staged(path, content) as staged:
        staged.replace(path)


def create(path: Path, content: bytes) -> None:
    """Raises FileExistsError if another writer got there first."""
    with _staged(path, content) as staged:
        path.hardlink_to(staged)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _staged(path: Path, content: bytes) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        staged.write_bytes(content)
        sync(staged)
        yield staged
        sync(path.parent)
    finally:
        staged.unlink(missing_ok=True)


class LineLog:
    """JSON lines with one writer. A line that a crash cut short does not count, and is written over."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read_new(self) -> list[dict[str, Any]]:
        """The whole lines that this object has not yet read or written."""
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            content = file.read()
        whole = content[: content.rfind(b"\n") + 1]
        self._offset += len(whole)
        return [json.loads(line) for line in whole.splitlines()]

    def append(self, line: Mapping[str, Any]) -> None:
        self.read_new()
        with self._path.open("ab") as file:
            file.truncate(self._offset)
            self._offset += file.write(json.dumps(line, allow_nan=False).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
