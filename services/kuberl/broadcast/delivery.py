"""Bringing replicas to a version: together over a collective, or one at a time by frames, streamed or in a file."""

import asyncio
import dataclasses
import logging
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from kuberl.broadcast.assembly import Version
from kuberl.mesh.client import Link, PeerError, calling
from kuberl.mesh.node import Node
from kuberl.runs import files
from kuberl.v1.coordinator_pb2 import Member, WeightsId
from kuberl.v1.rollout_pb2 import LoadHeader, LoadPart, Seat
from kuberl.v1.rollout_pb2_grpc import RolloutStub
from kuberl.weights.collective import TIMEOUT, Collective, host_rendezvous
from kuberl.weights.layout import frames, transfer_seconds, write_frames

log = logging.getLogger(__name__)


class Replica:
    def __init__(self, member: Member, link: Link) -> None:
        self.id, self.name, self.link = member.id, member.name, link
        self.holds: WeightsId | None = member.weights if member.HasField("weights") else None
        self.catching_up: asyncio.Task[None] | None = None
        # After a failure it gets streams until one works, so that it cannot hold up the others again.
        self.suspect = False

    async def load(self, version: Version, seat: Seat | None = None) -> None:
        def parts() -> Iterator[LoadPart]:
            manifest = version.layout.manifest()
            yield LoadPart(header=LoadHeader(weights=version.id, manifest=manifest, seat=seat, file=version.file))
            if seat is None and not version.file:
                yield from (LoadPart(frame=frame) for frame in frames(version.data))

        try:
            with calling():
                stub = RolloutStub(self.link.channel)
                self.holds = await stub.Load(
                    parts(), metadata=self.link.metadata, timeout=transfer_seconds(len(version.data))
                )
        except PeerError as error:
            log.warning("%s did not load version %d: %s", self.name, version.id.version, error)
            self.suspect = True
            raise
        self.suspect = False


def store(version: Version, folder: Path) -> Version:
    """Leaves the file before it too, which a slow replica may still be reading."""
    name = f"version-{version.id.version:06d}-{version.id.checksum:016x}"
    with files.replacing(folder / name) as file:
        write_frames(file, frames(version.data))
    others = sorted((path for path in folder.iterdir() if path.name != name), key=lambda path: path.name)
    for path in others[:-1]:
        path.unlink(missing_ok=True)
    return dataclasses.replace(version, file=name)


class Fanout:
    """The collective, kept from one version to the next while its members stay the same."""

    def __init__(self, node: Node, backend: str) -> None:
        self._host, self._backend = node.placement.host, backend
        self._collective: Collective | None = None
        self._members: list[str] = []

    async def push(self, version: Version, replicas: Sequence[Replica]) -> bool:
        """Returns whether every replica now serves the version. The first failure ends the push for all."""
        collective = self._collective_of(replicas)
        tasks = [asyncio.create_task(collective.transfer(version.data))]
        for rank, replica in enumerate(replicas, 1):
            seat = Seat()
            seat.CopyFrom(collective.seat)
            seat.rank = rank
            tasks.append(asyncio.create_task(replica.load(version, seat)))
        # Not a TaskGroup: before Python 3.13 one that fails can leave its parent marked as cancelled.
        try:
            await asyncio.gather(*tasks)
        except (PeerError, RuntimeError) as error:
            log.warning("the %s collective failed, so replicas catch up by stream: %s", self._backend, error)
            collective.close()
            self._collective = None
            return False
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return True

    def _collective_of(self, replicas: Sequence[Replica]) -> Collective:
        members = [replica.id for replica in replicas]
        if self._collective is None or members != self._members:
            if self._collective:
                self._collective.close()
            store, address = host_rendezvous(self._host, TIMEOUT)
            seat = Seat(group=uuid.uuid4().hex, backend=self._backend, rendezvous=address, size=len(members) + 1)
            self._collective, self._members = Collective(seat, self._host, store), members
            log.info("built a %s collective with %s", self._backend, ", ".join(replica.name for replica in replicas))
        return self._collective
