"""A version's parts as they reach a replica: each in a call of its own, and by a collective, a file or a stream."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import torch
from torch import Tensor

from kuberl.mesh.guard import RefusedError
from kuberl.v1.rollout_pb2 import LoadHeader, LoadPart, UpdateProgress
from kuberl.v1.weights_pb2 import Frame
from kuberl.weights import blocks, collective, frames
from kuberl.weights.blocks import Bytes
from kuberl.weights.collective import Bucket, Collective
from kuberl.weights.writer import Writer

_READ_BYTES = 8 << 20


@dataclass(eq=False)
class Delivery:
    """One broadcast replica's call."""

    header: LoadHeader
    messages: AsyncIterator[LoadPart]
    span: range
    progress: asyncio.Queue[UpdateProgress | None] = field(default_factory=asyncio.Queue)  # None ends the call
    update: asyncio.Task[None] | None = None  # once all parts are there

    def report(self, stage: UpdateProgress.Stage.ValueType) -> None:
        self.progress.put_nowait(UpdateProgress(stage=stage))

    def verify(self, checksum: int | None) -> None:
        if checksum is None:
            raise RefusedError(grpc.StatusCode.DATA_LOSS, "the frames do not hold every byte exactly once")
        if checksum != self.header.weights.checksum:
            raise RefusedError(grpc.StatusCode.DATA_LOSS, "the weights fail their checksum")


class Gate:
    """Holds calls until there is one for each part of the same publication."""

    def __init__(self) -> None:
        self._waiting: dict[int, Delivery] = {}

    def arrive(self, delivery: Delivery) -> list[Delivery]:
        """All the parts in order, if this was the last."""
        header = delivery.header
        if replaced := self._waiting.get(header.part.index):
            replaced.progress.put_nowait(None)
        self._waiting[header.part.index] = delivery
        indices = range(header.part.count or 1)
        if all(
            index in self._waiting and self._waiting[index].header.publication == header.publication
            for index in indices
        ):
            return [self._waiting.pop(index) for index in indices]
        return []

    def release(self, publication: str) -> None:
        """Ends the wait of this publication's parts."""
        for delivery in self._waiting.values():
            if delivery.header.publication == publication:
                delivery.progress.put_nowait(None)

    def leave(self, delivery: Delivery) -> None:
        if self._waiting.get(index := delivery.header.part.index) is delivery:
            del self._waiting[index]


class Receiver:
    def __init__(self, host: str, folder: Path | None) -> None:
        """`folder` is where the storage transport leaves its files."""
        self._host = host
        self._folder = folder
        self._collectives: dict[int, Collective] = {}  # by part
        self._spare: list[Bucket] = []  # shared by the parts, which come one after another

    async def stage(self, delivery: Delivery, staging: Tensor) -> None:
        """Writes the part to its place in a whole copy, and verifies it."""
        header, span = delivery.header, delivery.span
        data = staging[span.start : span.stop]
        writer = Writer(span.start, data, data if header.HasField("base") else None)
        try:
            if header.HasField("seat") and not header.HasField("base"):
                async with aclosing(self.buckets(delivery)) as buckets:
                    async for offset, bucket in buckets:
                        for start, block in blocks.cut(offset, bucket.on_host):
                            await writer.write(Bytes(start, block.numpy().data))
                        await writer.flush()
            else:
                async with aclosing(self._frames(delivery)) as pieces:
                    async for piece in pieces:
                        await writer.write(piece)
                await writer.flush()
        finally:
            writer.close()
        checksum = writer.checksum()
        if checksum is not None and not header.HasField("part"):
            checksum = await asyncio.to_thread(blocks.serial_checksum, [data])
        delivery.verify(checksum)

    async def buckets(self, delivery: Delivery) -> AsyncGenerator[tuple[int, Bucket], None]:
        """In order, each with its offset. A bucket is the caller's until it asks for the next."""
        span = delivery.span
        offset = span.start
        source = self._collective(delivery, len(span)) if delivery.header.HasField("seat") else self._filled(delivery)
        async with aclosing(source):
            async for bucket in source:
                yield offset, bucket
                offset += len(bucket.on_host)
        if offset != span.stop:
            delivery.verify(None)

    async def _filled(self, delivery: Delivery) -> AsyncGenerator[Bucket, None]:
        """Buckets made of frames, which must come in order."""
        span = delivery.span
        bucket = torch.empty(min(collective.BUCKET_BYTES, len(span)), dtype=torch.uint8)
        reached = span.start
        async with aclosing(self._frames(delivery)) as pieces:
            async for piece in pieces:
                start = (reached - span.start) % collective.BUCKET_BYTES
                end = start + len(piece.data)
                if not isinstance(piece, Bytes) or piece.offset != reached or end > len(bucket):
                    raise RefusedError(grpc.StatusCode.DATA_LOSS, "the frames do not fill the buckets in order")
                bucket.numpy()[start:end] = piece.data
                reached += len(piece.data)
                if end == len(bucket) or reached == span.stop:
                    yield Bucket(bucket[:end], bucket[:end])

    async def _frames(self, delivery: Delivery) -> AsyncGenerator[Frame | Bytes, None]:
        header = delivery.header
        if not (header.HasField("seat") or header.file):
            delivery.report(UpdateProgress.RECEIVING)
            async for message in delivery.messages:
                yield frames.opened(message.frame)
            return
        pending = bytearray()
        source = self._collective(delivery, header.frame_bytes) if header.HasField("seat") else self._file(header.file)
        async with aclosing(source):
            async for chunk in source:
                pending += chunk.on_host.numpy().data if isinstance(chunk, Bucket) else chunk
                for frame in frames.take_frames(pending):
                    yield frames.opened(frame)

    async def _file(self, name: str) -> AsyncGenerator[bytes, None]:
        if not self._folder:
            raise RefusedError(grpc.StatusCode.FAILED_PRECONDITION, "this replica has no run folder to read from")
        with await asyncio.to_thread(lambda path: path.open("rb"), self._folder / Path(name).name) as file:
            while chunk := await asyncio.to_thread(file.read, _READ_BYTES):
                yield chunk

    async def _collective(self, delivery: Delivery, size: int) -> AsyncGenerator[Bucket, None]:
        index, seat = delivery.header.part.index, delivery.header.seat
        if index in self._collectives and self._collectives[index].seat != seat:
            self._collectives.pop(index).close()
        if index not in self._collectives:
            self._collectives[index] = Collective(seat, self._host)
        delivery.report(UpdateProgress.RECEIVING)
        try:
            async for bucket in self._collectives[index].receive(size, self._spare):
                yield bucket
        except BaseException:
            self._collectives.pop(index).close()
            raise
