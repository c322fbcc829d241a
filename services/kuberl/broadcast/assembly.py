"""Putting the trainer ranks' shards together into one whole version."""

import asyncio
import io
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import grpc
import torch
import xxhash
from torch import Tensor

from kuberl.mesh.guard import Context, RefusedError
from kuberl.v1.broadcast_pb2 import PublishPart, ShardHeader, SharedMemory
from kuberl.v1.broadcast_pb2_grpc import BroadcastServicer
from kuberl.v1.coordinator_pb2 import WeightsId
from kuberl.v1.weights_pb2 import Frame
from kuberl.weights import shared
from kuberl.weights.frames import frames, place, write_frames
from kuberl.weights.layout import Layout, checksum, covers


@dataclass(frozen=True)
class Version:
    """Any number of transfers may read it. The next version takes over its memory only if none does."""

    id: WeightsId
    layout: Layout
    data: Tensor
    first_shard_time: float
    # The delta from the version before, as frames. Set only if it is under a quarter of the full size.
    base: WeightsId | None = None
    delta: bytes = b""


class _Assembly:
    def __init__(self, header: ShardHeader, base: str, before: Version | None, *, in_place: bool) -> None:
        """`base` is the publication that `before` came from."""
        self.publication = header.publication
        self.base = base
        self.before = before
        self.layout = Layout.from_manifest(header.manifest)
        self.data = before.data if before and in_place else torch.empty(self.layout.size, dtype=torch.uint8)
        self.started = time.monotonic()
        self.ranges: dict[int, list[tuple[int, int]]] = {}
        # None if it was given up.
        self.result: asyncio.Future[WeightsId | None] = asyncio.get_running_loop().create_future()
        self._deltas: list[Frame] = []
        self._whole: list[tuple[int, int]] = []

    def take(self, part: PublishPart, memory: Tensor | None) -> tuple[int, int]:
        if memory is not None and part.HasField("shared"):
            span = (part.shared.offset, part.shared.offset + part.shared.length)
            source = part.shared.source
            self.data.numpy()[slice(*span)] = memory.numpy()[source : source + part.shared.length]
        else:
            span = place(part.frame, self.data, self.before.data if self.before else None)
        if part.frame.length:
            self._deltas.append(part.frame)
        else:
            self._whole.append(span)
        return span

    def version(self, header: ShardHeader) -> Version:
        one_run = header.ranks == 1 and self.ranges[0] == sorted(self.ranges[0])
        digest = header.checksum if one_run else checksum(self.data)
        made = (WeightsId(version=header.version, checksum=digest), self.layout, self.data, self.started)
        before = self.before
        deltas = self._deltas
        size = sum(frame.ByteSize() for frame in deltas) + sum(end - start for start, end in self._whole)
        if before is None or size > len(self.data) / 4:  # a byte of them costs several times a plain one
            return Version(*made)
        write_frames(file := io.BytesIO(), deltas)
        for start, end in self._whole:
            write_frames(file, frames(self.data[start:end], start))
        return Version(*made, before.id, file.getvalue())

    def end(self, result: WeightsId | None) -> None:
        if not self.result.done():
            self.result.set_result(result)
        self.before = None  # frees its memory
        self._deltas = []


class BroadcastService(BroadcastServicer):
    def __init__(self, on_version: Callable[[Version], None], reclaim_memory: Callable[[], bool]) -> None:
        """`reclaim_memory` returns True if the last version has no reader, and its memory may now be overwritten."""
        self._on_version = on_version
        self._reclaim_memory = reclaim_memory
        self._assembly: _Assembly | None = None
        self._newest: tuple[str, Version | None] = ("", None)  # with its publication
        self._memories: dict[int, tuple[SharedMemory, Tensor]] = {}  # by rank; mapping anew would cost page faults

    async def Publish(self, request_iterator: AsyncIterator[PublishPart], context: Context) -> WeightsId:
        parts = aiter(request_iterator)
        header = (await anext(parts)).header
        assembly = self._assembly_for(header)
        try:
            if header.base not in ("", assembly.base):
                raise RefusedError(grpc.StatusCode.FAILED_PRECONDITION, "the base of these frames is not here")
            memory = self._memory_of(header)
            ranges = []
            digest = xxhash.xxh3_64()
            async for part in parts:
                if assembly.result.done():
                    raise RefusedError(grpc.StatusCode.UNAVAILABLE, "another rank's shards did not arrive")
                ranges.append(span := assembly.take(part, memory))
                digest.update(assembly.data.numpy()[slice(*span)].data)  # while it is still in the cache
            if digest.intdigest() != header.checksum:
                raise RefusedError(grpc.StatusCode.DATA_LOSS, f"the shards of rank {header.rank} fail their checksum")
            assembly.ranges[header.rank] = ranges
            if len(assembly.ranges) == header.ranks:
                await self._complete(assembly, header)
            result = await asyncio.shield(assembly.result)
        finally:
            # If one rank fails, the publication fails for all.
            assembly.end(None)
        if result is None:
            raise RefusedError(grpc.StatusCode.UNAVAILABLE, "another rank's shards did not arrive")
        return result

    def _assembly_for(self, header: ShardHeader) -> _Assembly:
        if self._assembly is None or self._assembly.publication != header.publication:
            if self._assembly:
                self._assembly.end(None)
            base, before = self._newest
            fits = before is not None and before.layout == Layout.from_manifest(header.manifest)
            if in_place := fits and self._reclaim_memory():
                self._newest = ("", None)
            self._assembly = _Assembly(header, base, before, in_place=in_place)
        return self._assembly

    def _memory_of(self, header: ShardHeader) -> Tensor | None:
        if not header.HasField("memory"):
            return None
        if header.rank not in self._memories or self._memories[header.rank][0] != header.memory:
            try:
                self._memories[header.rank] = (header.memory, shared.attach(header.memory))
            except (OSError, RuntimeError) as error:
                raise RefusedError(grpc.StatusCode.NOT_FOUND, f"its memory cannot be shared: {error}") from None
        return self._memories[header.rank][1]

    async def _complete(self, assembly: _Assembly, header: ShardHeader) -> None:
        if not covers((span for ranges in assembly.ranges.values() for span in ranges), len(assembly.data)):
            raise RefusedError(grpc.StatusCode.DATA_LOSS, "the ranks' shards do not hold every byte exactly once")
        version = await asyncio.to_thread(assembly.version, header)
        if not assembly.result.done():
            self._newest = (assembly.publication, version)
            self._on_version(version)
            assembly.end(version.id)
