"""Writing frames into a version on all cores, while more arrive. A block is checksummed as soon as it is whole."""

import asyncio
import functools
import itertools
import threading
from collections import Counter, defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor, wait

from torch import Tensor

from kuberl import host
from kuberl.v1.weights_pb2 import Frame
from kuberl.weights import blocks, frames
from kuberl.weights.blocks import BLOCK_BYTES, Bytes
from kuberl.weights.layout import covers

# Frames that wait for a thread. It is half a bucket.
_FRAMES_AHEAD = 16


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(host.cores(), _FRAMES_AHEAD), "weights")


async def checksum_of(offset: int, data: Tensor) -> int:
    """Of whole blocks that need no writing."""
    pieces = (Bytes(start, block.numpy().data) for start, block in blocks.cut(offset, data))
    jobs = [asyncio.wrap_future(_threads().submit(blocks.checksum, piece)) for piece in pieces]
    return blocks.total(await asyncio.gather(*jobs))


class Writer:
    def __init__(self, offset: int, data: Tensor, base: Tensor | None = None) -> None:
        """`data` lies at `offset`, where a block begins. `base` is for deltas, and may be `data` itself."""
        self.ranges = defaultdict[int, list[tuple[int, int]]](list)  # within `data`, by sender
        self._offset = offset
        self._data = data.numpy()
        self._base = self._data if base is data else None if base is None else base.numpy()
        self._jobs = deque[Future[None]]()
        # The threads change these under the lock.
        self._lock = threading.Lock()
        self._sent = Counter[int]()  # each sender's checksum
        self._written = Counter[int]()  # bytes of each block
        self._checksum = 0

    async def write(self, piece: Frame | Bytes, sender: int = 0) -> tuple[int, int]:
        """Returns its range within `data`. The piece's memory is in use until `flush` returns."""
        start = piece.offset - self._offset
        end = start + (len(piece.data) if isinstance(piece, Bytes) else piece.length)
        if not 0 <= start <= end <= len(self._data):
            raise ValueError(f"a frame of {end - start} bytes at {piece.offset} lies outside the weights")
        if isinstance(piece, Frame) and (self._base is None or not 0 <= piece.changed <= piece.length):
            raise ValueError(f"the frame at byte {piece.offset} holds changes that fit no base")
        self.ranges[sender].append((start, end))
        self._jobs.append(_threads().submit(self._write, piece, start, end, sender))
        await self._wait_until(_FRAMES_AHEAD)
        return start, end

    async def flush(self) -> None:
        await self._wait_until(0)

    def close(self) -> None:
        """Waits for the frames that threads have begun, so that none is written later."""
        wait([job for job in self._jobs if not job.cancel()])
        self._jobs.clear()
        self._base = None

    def checksum_from(self, sender: int) -> int:
        return blocks.total([self._sent[sender]])

    def checksum(self) -> int | None:
        """None unless every byte has been written exactly once."""
        whole = covers(itertools.chain(*self.ranges.values()), len(self._data))
        return blocks.total([self._checksum]) if whole else None

    async def _wait_until(self, unfinished: int) -> None:
        while len(self._jobs) > unfinished:
            if self._jobs[0].done():
                self._jobs.popleft().result()
            else:
                await asyncio.wait([asyncio.wrap_future(self._jobs[0])])

    def _write(self, piece: Frame | Bytes, start: int, end: int, sender: int) -> None:
        target = self._data[start:end]
        if isinstance(piece, Bytes):
            target[:] = piece.data
        else:
            if self._base is not self._data and self._base is not None:
                target[:] = self._base[start:end]
            frames.apply(piece, target)
        own = blocks.checksum(Bytes(piece.offset, target.data))
        whole = []
        with self._lock:
            self._sent[sender] += own
            for low in range(start - start % BLOCK_BYTES, end, BLOCK_BYTES):
                high = min(low + BLOCK_BYTES, len(self._data))
                self._written[low] += min(end, high) - max(start, low)
                whole += [(low, high)] * (self._written[low] == high - low)
        for low, high in whole:
            block = Bytes(self._offset + low, self._data[low:high].data)
            found = own if (low, high) == (start, end) else blocks.checksum(block)
            with self._lock:
                self._checksum += found
