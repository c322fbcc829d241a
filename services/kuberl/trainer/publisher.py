"""Sending this rank's shards to the broadcast replicas, in the background. Each gets those of its part."""

import asyncio
import logging
from collections.abc import Iterable, Iterator, Sequence

import grpc
from torch import Tensor

from kuberl.mesh.client import Link, PeerError, calling
from kuberl.mesh.members import ids_of
from kuberl.mesh.node import Node
from kuberl.trainer.staging import Piece, Staging, snapshot
from kuberl.v1.broadcast_pb2 import PublishPart, ShardHeader, SharedRange
from kuberl.v1.coordinator_pb2 import Member
from kuberl.v1.weights_pb2 import Part
from kuberl.weights import blocks, wire
from kuberl.weights.layout import Layout, transfer_seconds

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
        # By a broadcast replica's id, its publication that is in our staging.
        self._taken = dict[str, str]()
        self._bases = dict[str, str]()
        self._links = dict[int, Link]()  # by part

    def sent_to(self, version: int) -> str:
        """The ids of the broadcast replicas that have this version or are being sent it, if any."""
        return self._sent[1] if self._sent and self._sent[0] == version else ""

    async def wait(self) -> None:
        """Until the staging may be written again."""
        if self._sending:
            await self._sending

    def stage(self, broadcasts: Sequence[Member], shards: Iterable[tuple[int, Tensor]]) -> None:
        """Blocks. It is all that training waits for."""
        self._bases = {each.id: self._taken[each.id] for each in broadcasts if each.id in self._taken}
        self._taken = {}
        if self._snapshots:
            self._snapshot = snapshot(shards)
        else:
            self._pieces = self._staging.update(shards, compare=bool(self._bases))

    def start(self, broadcasts: Sequence[Member], version: int, publication: str) -> None:
        self._sent = (version, ids_of(broadcasts))
        self._sending = asyncio.create_task(self._send(broadcasts, version, publication))

    async def _send(self, broadcasts: Sequence[Member], version: int, publication: str) -> None:
        if self._snapshots:
            self._pieces = await asyncio.to_thread(self._staging.update, self._snapshot, compare=bool(self._bases))
            self._snapshot = []
        calls = []
        for index, broadcast in enumerate(broadcasts):
            beside = broadcast.address.rpartition(":")[0].strip("[]") == self._node.placement.host
            header = ShardHeader(
                version=version,
                manifest=self._layout.manifest(),
                rank=self._rank,
                ranks=self._ranks,
                publication=publication,
                base=self._bases.get(broadcast.id, ""),
                memory=self._staging.memory if beside and self._shares_memory else None,
                part=Part(index=index, count=len(broadcasts)),
            )
            calls.append(self._send_part(broadcast, header))
        await asyncio.gather(*calls)
        if len(self._taken) < len(broadcasts):
            # The coordinator then asks for it again. The pause keeps that from becoming a busy loop.
            await asyncio.sleep(1)
            self._sent = None

    async def _send_part(self, broadcast: Member, header: ShardHeader) -> None:
        index = header.part.index
        span = blocks.span(header.part, self._layout.size)
        pieces = [piece for piece in self._pieces if piece.offset in span]
        header.checksum = blocks.total(piece.checksum for piece in pieces)
        if index in self._links and self._links[index].address != broadcast.address:
            await self._links.pop(index).close()
        link = self._links[index] = self._links.get(index) or self._node.connect("broadcast", broadcast.address)
        publish = link.channel.stream_unary(wire.METHOD, wire.encode, bytes)
        try:
            with calling():
                seconds = transfer_seconds(self._layout.size)
                await publish(self._messages(header, pieces), metadata=link.metadata, timeout=seconds)
            self._taken[broadcast.id] = header.publication
        except PeerError as error:
            log.warning("version %d was not published to %s: %s", header.version, broadcast.name, error)
            self._shares_memory &= error.code is not grpc.StatusCode.NOT_FOUND
            await self._links.pop(index).close()  # a new link has any new certificate

    def _messages(self, header: ShardHeader, pieces: Iterable[Piece]) -> Iterator[PublishPart | blocks.Bytes]:
        yield PublishPart(header=header)
        staged = self._staging.data.numpy().data
        for piece in pieces:
            if piece.delta and header.base:
                yield PublishPart(frame=piece.delta)
            elif header.HasField("memory"):
                yield PublishPart(shared=SharedRange(offset=piece.offset, length=piece.length, source=piece.source))
            else:
                yield blocks.Bytes(piece.offset, staged[piece.source : piece.source + piece.length])
