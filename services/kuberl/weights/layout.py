"""A version of the weights is one run of bytes, so a shard, a frame and a bucket are each just a range of it."""

import bisect
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kuberl.v1.weights_pb2 import Manifest, TensorEntry

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int64": torch.int64}


@dataclass(frozen=True)
class Layout:
    dtype: str
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    # Tensors that must not be rounded, each with its own dtype.
    exact: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls, tensors: Iterable[tuple[str, Tensor]], dtype: str, exact: Iterable[tuple[str, Tensor]] = ()
    ) -> "Layout":
        # The widest come first, so that every tensor is aligned.
        first = sorted(exact, key=lambda pair: pair[1].is_floating_point())
        dtypes = {name: "float32" if tensor.is_floating_point() else "int64" for name, tensor in first}
        return cls(dtype, tuple((name, tuple(tensor.shape)) for name, tensor in (*first, *tensors)), dtypes)

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "Layout":
        shapes = tuple((entry.name, tuple(entry.shape)) for entry in manifest.tensors)
        return cls(manifest.dtype, shapes, {entry.name: entry.dtype for entry in manifest.tensors if entry.dtype})

    def manifest(self) -> Manifest:
        entries = [TensorEntry(name=name, shape=shape, dtype=self.exact.get(name, "")) for name, shape in self.shapes]
        return Manifest(dtype=self.dtype, tensors=entries)

    @property
    def torch_dtype(self) -> torch.dtype:
        return _DTYPES[self.dtype]

    def dtype_of(self, name: str) -> torch.dtype:
        return _DTYPES[self.exact.get(name, self.dtype)]

    @functools.cached_property
    def size(self) -> int:
        return sum(end - start for _, _, start, end in self.ranges())

    def ranges(self) -> Iterator[tuple[str, tuple[int, ...], int, int]]:
        """Each tensor's name, shape, first byte and end."""
        start = 0
        for name, shape in self.shapes:
            end = start + math.prod(shape) * self.dtype_of(name).itemsize
            yield name, shape, start, end
            start = end

    @functools.cached_property
    def _ranges(self) -> list[tuple[str, tuple[int, ...], int, int]]:
        return list(self.ranges())

    def slices(self, offset: int, data: Tensor) -> Iterator[tuple[str, slice, Tensor]]:
        """For each tensor that these bytes of a version reach into: which of its flat elements they hold, and those."""
        first = bisect.bisect(self._ranges, offset, key=lambda each: each[3])
        for name, _, start, end in self._ranges[first:]:
            low, high = max(start, offset), min(end, offset + len(data))
            if low > high:
                return
            if low < high:
                values = data[low - offset : high - offset].view(self.dtype_of(name))
                index = (low - start) // values.itemsize
                yield name, slice(index, index + len(values)), values

    def views(self, data: Tensor) -> Iterator[tuple[str, Tensor]]:
        for name, shape, start, end in self.ranges():
            yield name, data[start:end].view(self.dtype_of(name)).view(shape)

    def difference(self, other: "Layout") -> str | None:
        """In what `other` differs from this, if anything."""
        if other.dtype != self.dtype:
            return f"they are {other.dtype}, not {self.dtype}"
        mine, theirs = dict(self.shapes), dict(other.shapes)
        for name in mine | theirs:
            if mine.get(name) != theirs.get(name):
                return f"{name} is {theirs.get(name, 'missing')}, and should be {mine.get(name, 'absent')}"
        return None if other == self else "their tensors come in another order or precision"


def transfer_seconds(size: int) -> float:
    """The deadline for moving this many bytes: anything under 20 MB/s is taken for stuck."""
    return 120 + size / 20e6


def covers(ranges: Iterable[tuple[int, int]], size: int) -> bool:
    """Whether the ranges hold every byte exactly once."""
    reached = 0
    for start, end in sorted(ranges):
        if start != reached:
            return False
        reached = end
    return reached == size
