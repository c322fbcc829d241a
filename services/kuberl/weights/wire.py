"""A published block, written and read as a PublishPart without protobuf's four copies of it.

Protobuf merges messages that follow one another. So a block goes as a frame with only its data, which always begins
with the same bytes, and then as a frame with only its offset. Any protobuf parser reads that as one frame.
"""

from kuberl.v1.broadcast_pb2 import PublishPart
from kuberl.v1.weights_pb2 import Frame
from kuberl.weights.blocks import BLOCK_BYTES, Bytes

METHOD = "/kuberl.v1.Broadcast/Publish"
_BEFORE = PublishPart(frame=Frame(data=bytes(BLOCK_BYTES))).SerializeToString()[:-BLOCK_BYTES]
_END = len(_BEFORE) + BLOCK_BYTES


def encode(part: PublishPart | Bytes) -> bytes:
    if isinstance(part, PublishPart):
        return part.SerializeToString()
    if len(part.data) != BLOCK_BYTES:
        return encode(PublishPart(frame=Frame(offset=part.offset, data=bytes(part.data))))
    return b"".join((_BEFORE, part.data, encode(PublishPart(frame=Frame(offset=part.offset)))))


def decode(message: bytes) -> PublishPart | Bytes:
    if not message.startswith(_BEFORE):
        return PublishPart.FromString(message)
    return Bytes(PublishPart.FromString(message[_END:]).frame.offset, memoryview(message)[len(_BEFORE) : _END])
