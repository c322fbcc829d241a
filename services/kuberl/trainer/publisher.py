"""Sending this rank's shards to the broadcast service, in the background."""

import asyncio
import logging
from collections.abc import Iterable, Iterator

import grpc
from torch import Tensor

from kuberl.mesh.client import Link, PeerError, calling
from kuberl.mesh.node import Node
from kuberl.trainer.staging import Piece, Staging, snapshot
from kuberl.v1.broadcast_pb2 import PublishPart, ShardHeader, SharedRange
from kuberl.v1.broadcast_pb2_grpc import BroadcastStub
from kuberl.v1.coordinator_pb2 import Member
from kuberl.weights.layout import Layout, checksum, transfer_seconds

log = logging.getLogger(__name__)


class Publisher:
    def __init__(
        self, node: Node, layout: Layout, rank: int, ranks: int, size: int, *, snapshots: bool = False
    ) -> None:
        """`size` is that of this rank's shards, in bytes.

        With `snapshots`, training waits only for a copy of them, and they are compared in the background. That suits a
        GPU, which would stand idle meanwhile. On a CPU the comparison would take the same cores either way.
        """
        self._snapshots = snapshots
        self._snapshot = list[tuple[int, Tensor]]()
        self._node = node
        self._layout = layout
        self._rank = rank
        self._ranks = ranks
        self._staging = Staging(size)
        self._pieces = list[Piece]()
        self._shares_memory = self._staging.memory is not None
        self._sending: asyncio.Task[None] | None = None
        self._sent: tuple[int, str] | None = None
        self._taken = ("", "")  # a broadcast service's id, and its publication that is in our staging
        self._base = ""
        self._link: Link | None = None

    def sent_to(self, version: int) -> str:
        """The id of the broadcast service that has this version or is being sent it, if any."""
        return self._sent[1] if self._sent and self._sent[0] == version else ""

    async def wait(self) -> None:
        """Until the staging may be written again."""
        if self._sending:
            await self._sending

    def stage(self, broadcast: Member, shards: Iterable[tuple[int, Tensor]]) -> None:
        """Blocks. It is all that training waits for."""
        self._base = self._taken[1] if self._taken[0] == broadcast.id else ""
        self._taken = ("", "")
        if self._snapshots:
            self._snapshot = snapshot(shards)
        else:
            self._pieces = self._staging.update(shards, compare=bool(self._base))

    def start(self, broadcast: Member, version: int, publication: str) -> None:
        beside = self._shares_memory and broadcast.address.rpartition(":")[0].strip("[]") == self._node.placement.host
        header = ShardHeader(
            version=version,
            manifest=self._layout.manifest(),
            rank=self._rank,
            ranks=self._ranks,
            publication=publication,
            base=self._base,
            memory=self._staging.memory if beside else None,
        )
        self._sent = (version, broadcast.id)
        self._sending = asyncio.create_task(self._send(broadcast, header))

    def _parts(self, header: ShardHeader) -> Iterator[PublishPart]:
        yield PublishPart(header=header)
        for piece in self._pieces:
            if piece.delta:
                yield PublishPart(frame=piece.delta)
            elif header.HasField("memory"):
                yield PublishPart(shared=SharedRange(offset=piece.offset, length=piece.length, source=piece.source))
            else:
                # Filled in place, since each constructor would copy it again.
                (part := PublishPart()).frame.offset = piece.offset
                part.frame.data = self._staging.data.numpy()[piece.source : piece.source + piece.length].tobytes()
                yield part

    async def _send(self, broadcast: Member, header: ShardHeader) -> None:
        if self._snapshots:
            self._pieces = await asyncio.to_thread(self._staging.update, self._snapshot, compare=bool(self._base))
            self._snapshot = []
        header.checksum = await asyncio.to_thread(checksum, self._staging.data)
        if self._link and self._link.address != broadcast.address:
            await self._hang_up()
        link = self._link = self._link or self._node.connect("broadcast", broadcast.address)
        try:
            with calling():
                await BroadcastStub(link.channel).Publish(
                    self._parts(header), metadata=link.metadata, timeout=transfer_seconds(self._layout.size)
                )
            self._taken = (broadcast.id, header.publication)
        except PeerError as error:
            log.warning("version %d was not published: %s", header.version, error)
            self._shares_memory &= error.code is not grpc.StatusCode.NOT_FOUND
            await self._hang_up()  # a new link has any new certificate
            # The coordinator then asks for it again. The pause keeps that from becoming a busy loop.
            await asyncio.sleep(1)
            self._sent = None

    async def _hang_up(self) -> None:
        if link := self._link:
            self._link = None
            await link.close()
