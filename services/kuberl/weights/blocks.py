"""A version is cut into blocks of 1 MiB. They are the unit of its checksum, and of its parts."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import xxhash
from torch import Tensor

from kuberl.v1.weights_pb2 import Part

BLOCK_BYTES = 1 << 20


class Bytes(NamedTuple):
    """A range of a version as it is, in memory that is not its own."""

    offset: int
    data: memoryview


def span(part: Part, size: int) -> range:
    """The bytes of a part. A model of fewer blocks than parts leaves some empty."""
    blocks = -(-size // BLOCK_BYTES)
    start, end = (blocks * index // (part.count or 1) * BLOCK_BYTES for index in (part.index, part.index + 1))
    return range(start, min(end, size))


def cut(offset: int, data: Tensor) -> Iterator[tuple[int, Tensor]]:
    """`data`, which lies at `offset`, in pieces that each stay within one block."""
    start = 0
    while start < len(data):
        end = start + BLOCK_BYTES - (offset + start) % BLOCK_BYTES
        yield offset + start, data[start:end]
        start = end


def checksum(piece: Bytes) -> int:
    """The checksums of pieces add up, so they can be worked out in any order and on any thread."""
    return xxhash.xxh3_64(piece.data, seed=piece.offset).intdigest()


def total(checksums: Iterable[int]) -> int:
    return sum(checksums) % (1 << 64)


def serial_checksum(pieces: Iterable[Tensor]) -> int:
    """For a header with no part."""
    digest = xxhash.xxh3_64()
    for piece in pieces:
        digest.update(piece.numpy().data)
    return digest.intdigest()
