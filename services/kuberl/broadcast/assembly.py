"""Putting the trainer ranks' shards together into this broadcast replica's part of a version."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

import grpc
import torch
from torch import Tensor

from kuberl.mesh.guard import Context, RefusedError
from kuberl.v1.broadcast_pb2 import PublishPart, ShardHeader, SharedMemory
from kuberl.v1.coordinator_pb2 import WeightsId
from kuberl.v1.weights_pb2 import Frame, Part
from kuberl.weights import blocks, frames, shared, wire
from kuberl.weights.blocks import Bytes
from kuberl.weights.layout import Layout
from kuberl.weights.writer import Writer


@dataclass(frozen=True)
class Version:
    """One part of a version. Any number of transfers may read it, and the next takes its memory only if none does."""

    id: WeightsId
    publication: str
    layout: Layout
    part: Part
    data: Tensor
    first_shard_time: float
    # The delta from the version before, as frames. Set only if it is under a quarter of the full size.
    base: WeightsId | None
    delta: bytearray

    @property
    def offset(self) -> int:
        return blocks.span(self.part, self.layout.size).start


class _Assembly:
    def __init__(self, header: ShardHeader, before: Version | None, *, in_place: bool) -> None:
        self.publication = header.publication
        self.base = before.publication if before else ""
        self.whole_ranks = set[int]()
        # None if it was given up.
        self.result: asyncio.Future[WeightsId | None] = asyncio.get_running_loop().create_future()
        self._base_id = before.id if before else None
        self._layout = Layout.from_manifest(header.manifest)
        self._part = _part_of(header)
        self._span = blocks.span(self._part, self._layout.size)
        self._data = before.data if before and in_place else torch.empty(len(self._span), dtype=torch.uint8)
        self._writer = Writer(self._span.start, self._data, before.data if before else None)
        self._started = time.monotonic()
        self._delta = bytearray()
        self._plain: list[tuple[int, int]] = []  # the ranges that did not come as deltas
        self._delta_size = 0

    async def take(self, piece: Frame | Bytes, rank: int) -> None:
        self._delta_size += len(piece.data) if isinstance(piece, Bytes) else piece.ByteSize()
        if self._delta_size > len(self._data) / 4:  # a byte of deltas costs several times a plain one
            self._base_id = None
            self._delta.clear()
        span = await self._writer.write(piece, rank)
        if self._base_id is None:
            return
        if isinstance(piece, Bytes):
            self._plain.append(span)
        else:
            self._delta += frames.with_size(piece)

    async def checksum_from(self, header: ShardHeader) -> int:
        await self._writer.flush()
        if header.HasField("part"):
            return self._writer.checksum_from(header.rank)
        pieces = (self._data[start:end] for start, end in self._writer.ranges[header.rank])
        return await asyncio.to_thread(blocks.serial_checksum, pieces)

    def version(self, number: int) -> Version:
        if (checksum := self._writer.checksum()) is None:
            raise RefusedError(grpc.StatusCode.DATA_LOSS, "the ranks' shards do not hold every byte exactly once")
        for start, end in self._plain if self._base_id else ():
            for frame in frames.frames(self._data[start:end], self._span.start + start):
                self._delta += frames.with_size(frame)
        weights = WeightsId(version=number, checksum=checksum)
        held = (self._layout, self._part, self._data, self._started)
        return Version(weights, self.publication, *held, self._base_id, self._delta)

    def end(self, result: WeightsId | None) -> None:
        if not self.result.done():
            self.result.set_result(result)
        self._writer.close()


class BroadcastService:
    def __init__(self, on_version: Callable[[Version], None], reclaim_memory: Callable[[], Awaitable[bool]]) -> None:
        """`reclaim_memory` returns True if the last version has no reader, and its memory may now be overwritten."""
        self._on_version = on_version
        self._reclaim_memory = reclaim_memory
        self._beginning = asyncio.Lock()
        self._assembly: _Assembly | None = None
        self._newest: Version | None = None
        self._memories: dict[int, tuple[SharedMemory, Tensor]] = {}  # by rank; mapping anew would cost page faults

    def add_to(self, server: grpc.aio.Server) -> None:
        _, service, method = wire.METHOD.split("/")
        handler = grpc.stream_unary_rpc_method_handler(self.Publish, wire.decode, WeightsId.SerializeToString)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, {method: handler})])

    async def Publish(self, request_iterator: AsyncIterator[PublishPart | Bytes], context: Context) -> WeightsId:
        messages = aiter(request_iterator)
        if not isinstance(first := await anext(messages), PublishPart):
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, "the header must come first")
        header = first.header
        async with self._beginning:
            assembly = await self._assembly_for(header)
        try:
            if header.base not in ("", assembly.base):
                raise RefusedError(grpc.StatusCode.FAILED_PRECONDITION, "the base of these frames is not here")
            memory = self._memory_of(header)
            async for message in messages:
                if assembly.result.done():
                    break
                await assembly.take(_piece_in(message, memory), header.rank)
            if await assembly.checksum_from(header) != header.checksum and not assembly.result.done():
                raise RefusedError(grpc.StatusCode.DATA_LOSS, f"the shards of rank {header.rank} fail their checksum")
            assembly.whole_ranks.add(header.rank)
            if len(assembly.whole_ranks) == header.ranks and not assembly.result.done():
                await self._complete(assembly, header)
            result = await asyncio.shield(assembly.result)
        finally:
            # If one rank fails, the publication fails for all.
            assembly.end(None)
        if result is None:
            raise RefusedError(grpc.StatusCode.UNAVAILABLE, "another rank's shards did not arrive")
        return result

    async def _assembly_for(self, header: ShardHeader) -> _Assembly:
        if self._assembly is None or self._assembly.publication != header.publication:
            if self._assembly:
                self._assembly.end(None)
            before = self._newest
            if in_place := await self._reclaim_memory():
                self._newest = None
            fits = before and (before.layout, before.part) == (Layout.from_manifest(header.manifest), _part_of(header))
            self._assembly = _Assembly(header, before if fits else None, in_place=in_place)
        return self._assembly

    def _memory_of(self, header: ShardHeader) -> memoryview | None:
        if not header.HasField("memory"):
            return None
        if header.rank not in self._memories or self._memories[header.rank][0] != header.memory:
            try:
                self._memories[header.rank] = (header.memory, shared.attach(header.memory))
            except (OSError, RuntimeError) as error:
                raise RefusedError(grpc.StatusCode.NOT_FOUND, f"its memory cannot be shared: {error}") from None
        return self._memories[header.rank][1].numpy().data

    async def _complete(self, assembly: _Assembly, header: ShardHeader) -> None:
        version = await asyncio.to_thread(assembly.version, header.version)
        if not assembly.result.done():
            self._newest = version
            self._on_version(version)
            assembly.end(version.id)


def _part_of(header: ShardHeader) -> Part:
    return Part(index=header.part.index, count=header.part.count or 1)


def _piece_in(message: PublishPart | Bytes, memory: memoryview | None) -> Frame | Bytes:
    if isinstance(message, Bytes):
        return message
    if memory is not None and message.HasField("shared"):
        where = message.shared
        return Bytes(where.offset, memory[where.source : where.source + where.length])
    return frames.opened(message.frame)
