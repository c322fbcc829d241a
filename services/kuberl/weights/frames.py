"""Frames: ranges of a version, as their bytes or, where that is much smaller, as their changes from a base."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from kuberl.v1.weights_pb2 import Frame

FRAME_BYTES = 1 << 20
# With more of its words changed, a range goes as it is: encoding would cost more time than it saves.
MOST_CHANGED = 1 / 3
_SAMPLE_STRIDE = 257


def frames(data: Tensor, offset: int = 0) -> Iterator[Frame]:
    """`data` cut into frames, which place it at `offset`."""
    view = data.numpy().data
    for start in range(0, len(view), FRAME_BYTES):
        yield Frame(offset=offset + start, data=bytes(view[start : start + FRAME_BYTES]))


def delta(base: Tensor, data: Tensor, offset: int) -> Frame | None:
    """A frame that makes `data` out of `base`, or None if too much has changed."""
    old, new = base.numpy().view("<u2"), data.numpy().view("<u2")
    # In float32 nearly all of them change at every step, and a sample shows that.
    if len(sample := old[::_SAMPLE_STRIDE] != new[::_SAMPLE_STRIDE]) > 100 and sample.mean() > 1.2 * MOST_CHANGED:
        return None
    if len(places := np.flatnonzero(old != new)) > MOST_CHANGED * len(new):
        return None
    plain = _planes(np.diff(places, prepend=0).astype("<u4")) + _planes(new[places] - old[places])
    changes = pa.compress(plain, "zstd", asbytes=True) if plain else b""
    frame = Frame(offset=offset, length=len(data), changed=len(places), changes=changes)
    return frame if len(changes) < len(data) else None


def place(frame: Frame, data: Tensor, base: Tensor | None = None) -> tuple[int, int]:
    """Writes a frame to where it belongs, and returns that range. `base` may be `data` itself."""
    content = frame.data
    start, end = frame.offset, frame.offset + (frame.length or len(content))
    if not 0 <= start <= end <= len(data):
        raise ValueError(f"a frame of bytes {start} to {end} lies outside weights of {len(data)} bytes")
    target = data.numpy()[start:end]
    if not frame.length:
        target.data[:] = content
        return start, end
    if base is None or not 0 <= frame.changed <= frame.length:
        raise ValueError(f"the frame at byte {start} holds changes that fit no base")
    if base is not data:
        target[:] = base.numpy()[start:end]
    if count := frame.changed:
        planes = np.frombuffer(pa.decompress(frame.changes, 6 * count, "zstd"), np.uint8).reshape(6, count)
        gaps = planes[:4].T.copy().view("<u4")[:, 0]
        differences = planes[4:].T.copy().view("<u2")[:, 0]
        target.view("<u2")[gaps.cumsum(dtype=np.int64)] += differences
    return start, end


def write_frames(file: IO[bytes], parts: Iterable[Frame]) -> None:
    for frame in parts:
        file.write(frame.ByteSize().to_bytes(4, "little"))
        file.write(frame.SerializeToString())


def read_frames(file: IO[bytes]) -> Iterator[Frame]:
    while size := file.read(4):
        yield Frame.FromString(file.read(int.from_bytes(size, "little")))


def _planes(numbers: NDArray[Any]) -> bytes:
    """The high bytes of small numbers are alike, and compress to almost nothing once they are together."""
    return numbers.view(np.uint8).reshape(-1, numbers.itemsize).T.tobytes()
