"""Bringing replicas to a version: together over a collective, or one at a time by frames, streamed or in a file."""

import asyncio
import dataclasses
import io
import logging
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kuberl.broadcast.assembly import Version
from kuberl.mesh.client import Link, PeerError, calling
from kuberl.mesh.node import Node
from kuberl.runs import files
from kuberl.v1.coordinator_pb2 import Member, WeightsId
from kuberl.v1.rollout_pb2 import LoadHeader, LoadPart, Seat
from kuberl.v1.rollout_pb2_grpc import RolloutStub
from kuberl.v1.weights_pb2 import Frame
from kuberl.weights.collective import TIMEOUT, Collective, host_rendezvous
from kuberl.weights.frames import frames, read_frames, write_frames
from kuberl.weights.layout import transfer_seconds

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WeightUpdate:
    """A version in the form in which it is sent."""

    version: Version
    as_delta: bool
    file: str = ""  # where the storage transport has put it

    @classmethod
    def for_replicas(cls, version: Version, replicas: Sequence["Replica"]) -> "WeightUpdate":
        return cls(version, version.base is not None and all(each.holds == version.base for each in replicas))

    @property
    def size(self) -> int:
        return len(self.version.delta if self.as_delta else self.version.data)

    def header(self, seat: Seat | None) -> LoadHeader:
        version = self.version
        (base, size) = (self.version.base, self.size) if self.as_delta else (None, 0)
        manifest = version.layout.manifest()
        return LoadHeader(weights=version.id, manifest=manifest, seat=seat, file=self.file, base=base, frame_bytes=size)

    def frames(self) -> Iterator[Frame]:
        return read_frames(io.BytesIO(self.version.delta)) if self.as_delta else frames(self.version.data)

    def for_collective(self) -> Tensor:
        return (
            torch.frombuffer(bytearray(self.version.delta), dtype=torch.uint8) if self.as_delta else self.version.data
        )


class Replica:
    """A rollout replica, and the version that it is known to hold."""

    def __init__(self, member: Member, link: Link) -> None:
        self.id = member.id
        self.name = member.name
        self.link = link
        self.holds: WeightsId | None = member.weights if member.HasField("weights") else None
        self.catching_up: asyncio.Task[None] | None = None
        # After a failed load it is sent streams until one succeeds, so that it cannot stall the collective again.
        self.suspect = False

    async def load(self, update: WeightUpdate, seat: Seat | None = None) -> None:
        def parts() -> Iterator[LoadPart]:
            yield LoadPart(header=update.header(seat))
            if seat is None and not update.file:
                yield from (LoadPart(frame=frame) for frame in update.frames())

        # A load that is cut short may leave the replica's staging half written, and so no base for the next.
        version = update.version
        self.holds = None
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


def store(update: WeightUpdate, folder: Path) -> WeightUpdate:
    """Leaves the files of the version before it too, which a slow replica may still be reading."""
    weights = update.version.id
    name = f"version-{weights.version:06d}-{weights.checksum:016x}" + ("-delta" if update.as_delta else "")
    if not (folder / name).exists():
        with files.replacing(folder / name) as file:
            write_frames(file, update.frames())
    for path in folder.iterdir():
        if not any(f"version-{weights.version - back:06d}-" in path.name for back in (0, 1)):
            path.unlink(missing_ok=True)
    return dataclasses.replace(update, file=name)


class Fanout:
    """The collective, kept from one version to the next while its members stay the same."""

    def __init__(self, node: Node, backend: str) -> None:
        self._host = node.placement.host
        self._backend = backend
        self._collective: Collective | None = None
        self._members: list[str] = []

    async def push(self, update: WeightUpdate, replicas: Sequence[Replica]) -> bool:
        """Returns whether every replica now serves the version. The first failure ends the push for all."""
        collective = self._collective_of(replicas)

        async def send() -> None:
            started = time.monotonic()
            await collective.transfer(update.for_collective())
            log.info("sent %d bytes in %.3f s", update.size, time.monotonic() - started)

        tasks = [asyncio.create_task(send())]
        for rank, replica in enumerate(replicas, 1):
            seat = Seat()
            seat.CopyFrom(collective.seat)
            seat.rank = rank
            tasks.append(asyncio.create_task(replica.load(update, seat)))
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
            self._collective = Collective(seat, self._host, store)
            self._members = members
            log.info("built a %s collective with %s", self._backend, ", ".join(replica.name for replica in replicas))
        return self._collective
