"""Rows on disk, so that memory does not grow with their size."""

import os
import pickle
import tempfile
import weakref
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping

from kuberl.data.rows import Row


class RowStore(Mapping[int, Row]):
    """By index in the source. Its file has no name, and so goes with the process."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="kuberl-rows-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.indices = array("q")
        self._ends = array("q", [0])

    def add(self, index: int, pickled: bytes) -> None:
        self.indices.append(index)
        self._ends.append(self._ends[-1] + self._file.write(pickled))

    def __getitem__(self, index: int) -> Row:
        if (place := bisect_left(self.indices, index)) == len(self) or self.indices[place] != index:
            raise KeyError(index)
        self._file.flush()
        start, end = self._ends[place : place + 2]
        row: Row = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return row

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)
