"""Logs of JSON lines. A line that a crash cut short does not count."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from kuberl.errors import InputError
from kuberl.runs import files
from kuberl.text import excerpt

Line = dict[str, Any]


class LineReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read_new(self) -> list[Line]:
        new = whole(files.read_from(self._path, self._offset))
        self._offset += len(new)
        try:
            return [json.loads(line) for line in new.splitlines()]
        except ValueError as error:
            raise InputError(
                f"{self._path}: damaged; remove the line {excerpt(getattr(error, 'doc', error))}"
            ) from None


class LineWriter:
    """The one writer. `fence` raises if a newer one has taken over, and a newer one makes the file anew.

    So an old writer that wakes up between its fence and its write only writes to a file that no longer has a name.
    In an object store it may put back an older log, which the newer writer's next line undoes.
    """

    def __init__(self, path: Path, fence: Callable[[], None]) -> None:
        self._path = path
        self._fence = fence
        content = whole(files.read_from(path, 0))
        self._content = content if files.is_remote(path) else b""
        if path.exists():
            fence()
            files.replace(path, content)

    def append(self, line: Mapping[str, Any]) -> None:
        if files.is_remote(self._path):
            self._fence()
            self._content += encode([line])
            files.replace(self._path, self._content)
            return
        with self._path.open("ab") as file:
            self._fence()
            file.write(encode([line]))
            file.flush()
            os.fsync(file.fileno())


def read(path: Path) -> list[Line]:
    return LineReader(path).read_new()


def encode(lines: Iterable[Mapping[str, Any]]) -> bytes:
    return b"".join(json.dumps(line, allow_nan=False).encode() + b"\n" for line in lines)


def whole(content: bytes) -> bytes:
    return content[: content.rfind(b"\n") + 1]
