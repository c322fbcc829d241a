"""Logs of JSON lines. A line that a crash cut short does not count.

An object cannot be appended to, and writing a long log anew for each line would take quadratic time. So in a store the
newest lines are in pieces, `NAME.tail/OFFSET`, which are folded into the log whenever they have doubled it.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from kuberl.errors import InputError
from kuberl.runs import files
from kuberl.text import excerpt

Line = dict[str, Any]

PIECE_BYTES = 64 << 10


class LineReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read_new(self) -> list[Line]:
        new = _content(self._path, self._offset)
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
        content = _content(path)
        self._objects = _ObjectLog(path, content) if files.is_remote(path) else None
        if path.exists():
            fence()
            files.replace(path, content)
            files.remove_tree(_tail(path))

    def append(self, line: Mapping[str, Any]) -> None:
        if self._objects:
            self._fence()
            self._objects.append(encode([line]))
            return
        with self._path.open("ab") as file:
            self._fence()
            file.write(encode([line]))
            file.flush()
            os.fsync(file.fileno())


class _ObjectLog:
    def __init__(self, path: Path, content: bytes) -> None:
        self._path = path
        self._content = bytearray(content)
        # With 0 the first line is folded in, so the log reaches past any piece that an older writer may still write.
        self._folded = 0
        self._starts: list[int] = []  # of the pieces

    def append(self, line: bytes) -> None:
        start = len(self._content)
        self._content += line
        is_due = len(self._content) >= 2 * self._folded or len(self._content) <= PIECE_BYTES
        # Another size means that an older writer has put its own log back.
        if is_due or self._path.stat().st_size != self._folded:
            files.replace(self._path, bytes(self._content))
            self._folded = len(self._content)
            while self._starts:
                files.remove(self._piece(self._starts.pop()))
            return
        if not self._starts or start - self._starts[-1] >= PIECE_BYTES:
            self._starts.append(start)
        files.replace(self._piece(self._starts[-1]), bytes(self._content[self._starts[-1] :]))

    def _piece(self, start: int) -> Path:
        return _tail(self._path) / f"{start:012d}"


def fold(path: Path) -> None:
    """Makes the log one file again."""
    if _pieces(path):
        files.replace(path, _content(path))
        files.remove_tree(_tail(path))


def rewrite(path: Path, lines: Iterable[Mapping[str, Any]]) -> None:
    fold(path)
    files.replace(path, encode(lines))


def read(path: Path) -> list[Line]:
    return LineReader(path).read_new()


def encode(lines: Iterable[Mapping[str, Any]]) -> bytes:
    return b"".join(json.dumps(line, allow_nan=False).encode() + b"\n" for line in lines)


def whole(content: bytes) -> bytes:
    return content[: content.rfind(b"\n") + 1]


def _tail(path: Path) -> Path:
    return path.with_name(f"{path.name}.tail")


def _pieces(path: Path) -> dict[int, Path]:
    """By their offsets. A folder that was copied out of a store may have some too."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return {int(piece.name): piece for piece in _tail(path).iterdir() if piece.name.isdecimal()}
    return {}


def _content(path: Path, offset: int = 0) -> bytes:
    """The whole lines from `offset` on."""
    found = _pieces(path)
    first = max((start for start in found if start <= offset), default=0)
    pieces = {start: files.read_from(found[start], 0) for start in sorted(found) if start >= first}
    # The log is read last, since a piece goes only once the log has its lines.
    content = files.read_from(path, offset)
    for start, piece in pieces.items():
        if start == offset + len(content) or (start < offset and not content):
            content += piece[max(offset - start, 0) :]
    return whole(content)
