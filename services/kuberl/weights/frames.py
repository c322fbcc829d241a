"""Frames: ranges of a version, as their bytes or, where that is much smaller, as their changes from a base."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from kuberl.v1.weights_pb2 import Frame
from kuberl.weights.blocks import Bytes, cut

# With more of its words changed, a range goes as it is: encoding would cost more time than it saves.
MOST_CHANGED = 1 / 3
_SAMPLE_STRIDE = 257


def frames(data: Tensor, offset: int = 0) -> Iterator[Frame]:
    """`data` cut into frames, which place it at `offset`."""
    return (Frame(offset=start, data=piece.numpy().tobytes()) for start, piece in cut(offset, data))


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


def opened(frame: Frame) -> Frame | Bytes:
    """Its bytes, unless it is a delta."""
    return frame if frame.length else Bytes(frame.offset, memoryview(frame.data))


def apply(delta: Frame, target: NDArray[np.uint8]) -> None:
    """`target` holds the base's bytes of the delta's range."""
    if count := delta.changed:
        planes = np.frombuffer(pa.decompress(delta.changes, 6 * count, "zstd"), np.uint8).reshape(6, count)
        gaps = planes[:4].T.copy().view("<u4")[:, 0]
        differences = planes[4:].T.copy().view("<u2")[:, 0]
        target.view("<u2")[gaps.cumsum(dtype=np.int64)] += differences


def with_size(frame: Frame) -> bytes:
    """As frames lie in a file, or in a collective's buckets."""
    encoded = frame.SerializeToString()
    return len(encoded).to_bytes(4, "little") + encoded


def take_frames(pending: bytearray) -> Iterator[Frame]:
    """Removes each whole frame from the front of such bytes."""
    while len(pending) >= (end := 4 + int.from_bytes(pending[:4], "little")):
        yield Frame.FromString(bytes(pending[4:end]))
        del pending[:end]


def _planes(numbers: NDArray[Any]) -> bytes:
    """The high bytes of small numbers are alike, and compress to almost nothing once they are together."""
    return numbers.view(np.uint8).reshape(-1, numbers.itemsize).T.tobytes()
