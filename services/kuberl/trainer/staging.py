"""This rank's one copy of its shards on the host. Each version is written over the last, and its changes noted."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from kuberl.v1.weights_pb2 import Frame
from kuberl.weights import blocks, shared
from kuberl.weights.collective import BUCKET_BYTES
from kuberl.weights.frames import delta

_FRAMES_AHEAD = BUCKET_BYTES // blocks.BLOCK_BYTES // 2
_MOST_THREADS = 8


@dataclass(frozen=True)
class Piece:
    offset: int  # in the version
    source: int  # in the copy
    length: int
    delta: Frame | None
    checksum: int


class Staging:
    def __init__(self, size: int) -> None:
        self.data, self.memory = shared.allocate(size)

    def update(self, shards: Iterable[tuple[int, Tensor]], *, compare: bool) -> list[Piece]:
        """`shards` are bytes on the host, each with its offset, and come in the same order every time."""
        pieces = list[Future[Piece]]()
        source = 0
        with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as threads:
            for offset, data in shards:
                for start, new in blocks.cut(offset, data):
                    pieces.append(threads.submit(self._write, new, start, source, compare))
                    source += len(new)
                    if len(pieces) > _FRAMES_AHEAD:
                        pieces[-1 - _FRAMES_AHEAD].result()
        return [piece.result() for piece in pieces]

    def _write(self, new: Tensor, offset: int, source: int, compare: bool) -> Piece:
        old = self.data[source : source + len(new)]
        frame = delta(old, new, offset) if compare else None
        if frame is None or frame.changed:
            old.numpy()[:] = new.numpy()
        return Piece(offset, source, len(new), frame, blocks.checksum(blocks.Bytes(offset, old.numpy().data)))


def snapshot(shards: Iterable[tuple[int, Tensor]]) -> list[tuple[int, Tensor]]:
    """A copy on the host. From a GPU it goes to pinned memory at the speed of the bus, with one wait at the end."""
    copies = [
        (offset + start, data[start : start + BUCKET_BYTES].to("cpu", non_blocking=True, copy=True))
        for offset, data in shards
        for start in range(0, len(data), BUCKET_BYTES)
    ]
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return copies
