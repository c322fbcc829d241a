"""Putting the trainer ranks' shards together into one whole version."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import grpc
import torch
from torch import Tensor

from kuberl.mesh.guard import Context, RefusedError
from kuberl.v1.broadcast_pb2 import PublishPart, ShardHeader
from kuberl.v1.broadcast_pb2_grpc import BroadcastServicer
from kuberl.v1.coordinator_pb2 import WeightsId
from kuberl.weights.layout import Layout, checksum, covers, place


@dataclass(frozen=True)
class Version:
    """Never written again once made, so any number of transfers may read it."""

    id: WeightsId
    layout: Layout
    data: Tensor
    first_shard_time: float
    file: str = ""  # where the storage transport has put it


class _Assembly:
    def __init__(self, header: ShardHeader) -> None:
        self.publication = header.publication
        self.layout = Layout.from_manifest(header.manifest)
        self.data = torch.empty(self.layout.size, dtype=torch.uint8)
        self.started = time.monotonic()
        self.ranges: dict[int, list[tuple[int, int]]] = {}
        # None if it was given up.
        self.result: asyncio.Future[WeightsId | None] = asyncio.get_running_loop().create_future()

    def end(self, result: WeightsId | None) -> None:
        if not self.result.done():
            self.result.set_result(result)


class BroadcastService(BroadcastServicer):
    def __init__(self, on_version: Callable[[Version], None]) -> None:
        self._on_version = on_version
        self._assembly: _Assembly | None = None

    async def Publish(self, request_iterator: AsyncIterator[PublishPart], context: Context) -> WeightsId:
        parts = aiter(request_iterator)
        header = (await anext(parts)).header
        assembly = self._assembly_for(header)
        try:
            ranges = [place(part.frame, assembly.data) async for part in parts]
            if (
                await asyncio.to_thread(checksum, (assembly.data[start:end] for start, end in ranges))
                != header.checksum
            ):
                raise RefusedError(grpc.StatusCode.DATA_LOSS, f"the shards of rank {header.rank} fail their checksum")
            assembly.ranges[header.rank] = ranges
            if len(assembly.ranges) == header.ranks:
                await self._complete(assembly, header.version)
            result = await asyncio.shield(assembly.result)
        finally:
            # One rank's failure is every rank's.
            assembly.end(None)
        if result is None:
            raise RefusedError(grpc.StatusCode.UNAVAILABLE, "another rank's shards did not arrive")
        return result

    def _assembly_for(self, header: ShardHeader) -> _Assembly:
        if self._assembly is None or self._assembly.publication != header.publication:
            if self._assembly:
                self._assembly.end(None)
            self._assembly = _Assembly(header)
        return self._assembly

    async def _complete(self, assembly: _Assembly, version: int) -> None:
        if not covers((span for ranges in assembly.ranges.values() for span in ranges), len(assembly.data)):
            raise RefusedError(grpc.StatusCode.DATA_LOSS, "the ranks' shards do not hold every byte exactly once")
        weights = WeightsId(version=version, checksum=await asyncio.to_thread(checksum, [assembly.data]))
        if not assembly.result.done():
            self._on_version(Version(weights, assembly.layout, assembly.data, assembly.started))
            assembly.end(weights)
