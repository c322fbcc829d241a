"""Rows on disk, so that memory does not grow with their size."""

import os
import pickle
import shutil
import tempfile
import weakref
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from kuberl.data.rows import Row


class RowStore(Mapping[int, Row]):
    """By index in the source. Without a `path` its file has no name, and so goes with the process."""

    def __init__(self, path: Path | None = None, indices: Iterable[int] = (), ends: Iterable[int] = (0,)) -> None:
        self.path = path
        self._file = path.open("rb") if path else tempfile.TemporaryFile(prefix="kuberl-rows-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.indices = array("q", indices)
        self.ends = array("q", ends)

    def add(self, index: int, pickled: bytes) -> None:
        self.indices.append(index)
        self.ends.append(self.ends[-1] + self._file.write(pickled))

    def copy_to(self, file: IO[bytes]) -> None:
        self._file.seek(0)
        shutil.copyfileobj(self._file, file)

    def __getitem__(self, index: int) -> Row:
        if (place := bisect_left(self.indices, index)) == len(self) or self.indices[place] != index:
            raise KeyError(index)
        self._file.flush()
        start, end = self.ends[place : place + 2]
        row: Row = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return row

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)
