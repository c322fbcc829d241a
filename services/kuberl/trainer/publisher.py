"""Sending this rank's shards to the broadcast service, in the background."""

import asyncio
import logging
from collections.abc import Iterator

from torch import Tensor

from kuberl.mesh.client import PeerError, calling
from kuberl.mesh.node import Node
from kuberl.v1.broadcast_pb2 import PublishPart, ShardHeader
from kuberl.v1.broadcast_pb2_grpc import BroadcastStub
from kuberl.v1.coordinator_pb2 import Member
from kuberl.weights.layout import Layout, checksum, frames, transfer_seconds

log = logging.getLogger(__name__)


class Publisher:
    def __init__(self, node: Node, layout: Layout, rank: int, ranks: int) -> None:
        self._node, self._layout, self._rank, self._ranks = node, layout, rank, ranks
        self._sending: asyncio.Task[None] | None = None
        self._sent: tuple[int, str] | None = None

    def sent_to(self, version: int) -> str:
        """The id of the broadcast service that has this version or is being sent it, if any."""
        return self._sent[1] if self._sent and self._sent[0] == version else ""

    async def wait(self) -> None:
        """One snapshot at a time is all the memory that publishing takes."""
        if self._sending:
            await self._sending

    def start(self, broadcast: Member, version: int, publication: str, shards: list[tuple[int, Tensor]]) -> None:
        header = ShardHeader(
            version=version,
            manifest=self._layout.manifest(),
            rank=self._rank,
            ranks=self._ranks,
            publication=publication,
        )
        self._sent = (version, broadcast.id)
        self._sending = asyncio.create_task(self._send(broadcast.address, header, shards))

    async def _send(self, address: str, header: ShardHeader, shards: list[tuple[int, Tensor]]) -> None:
        def parts() -> Iterator[PublishPart]:
            yield PublishPart(header=header)
            for offset, data in shards:
                yield from (PublishPart(frame=frame) for frame in frames(data, offset))

        header.checksum = await asyncio.to_thread(checksum, [data for _, data in shards])
        link = self._node.connect("broadcast", address)
        try:
            with calling():
                await BroadcastStub(link.channel).Publish(
                    parts(), metadata=link.metadata, timeout=transfer_seconds(self._layout.size)
                )
        except PeerError as error:
            log.warning("version %d was not published: %s", header.version, error)
            # The coordinator orders it again once it sees this; the pause keeps that from spinning.
            await asyncio.sleep(1)
            self._sent = None
        finally:
            await link.close()
