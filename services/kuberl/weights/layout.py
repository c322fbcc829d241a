"""A version of the weights is one run of bytes, so a shard, a frame and a bucket are each just a range of it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from kuberl.v1.weights_pb2 import Manifest, TensorEntry


@dataclass(frozen=True)
class Layout:
    dtype: str
    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @classmethod
    def of(cls, tensors: Iterable[tuple[str, Tensor]], dtype: str) -> "Layout":
        return cls(dtype, tuple((name, tuple(tensor.shape)) for name, tensor in tensors))

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "Layout":
        return cls(manifest.dtype, tuple((entry.name, tuple(entry.shape)) for entry in manifest.tensors))

    def manifest(self) -> Manifest:
        return Manifest(dtype=self.dtype, tensors=[TensorEntry(name=name, shape=shape) for name, shape in self.shapes])

    @property
    def torch_dtype(self) -> torch.dtype:
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[self.dtype]

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes) * self.torch_dtype.itemsize

    def ranges(self) -> Iterator[tuple[str, tuple[int, ...], int, int]]:
        """Each tensor's name, shape, first byte and end."""
        start = 0
        for name, shape in self.shapes:
            end = start + math.prod(shape) * self.torch_dtype.itemsize
            yield name, shape, start, end
            start = end

    def views(self, data: Tensor) -> Iterator[tuple[str, Tensor]]:
        for name, shape, start, end in self.ranges():
            yield name, data[start:end].view(self.torch_dtype).view(shape)

    def difference(self, other: "Layout") -> str | None:
        """In what `other` differs from this, if anything."""
        if other.dtype != self.dtype:
            return f"they are {other.dtype}, not {self.dtype}"
        mine, theirs = dict(self.shapes), dict(other.shapes)
        for name in mine | theirs:
            if mine.get(name) != theirs.get(name):
                return f"{name} is {theirs.get(name, 'missing')}, and should be {mine.get(name, 'absent')}"
        return None if other == self else "their tensors come in another order"


def checksum(data: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(data.numpy().data)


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
