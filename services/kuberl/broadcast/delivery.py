"""Bringing replicas to a version: together over a collective, or one at a time by frames, streamed or in a file."""

import asyncio
import dataclasses
import logging
import re
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
import torch
from torch import Tensor

from kuberl.broadcast.assembly import Version
from kuberl.mesh.client import Link, PeerError, calling
from kuberl.mesh.node import Node
from kuberl.runs import files
from kuberl.v1.coordinator_pb2 import Member, WeightsId
from kuberl.v1.rollout_pb2 import LoadHeader, LoadPart, Seat, UpdateProgress
from kuberl.v1.rollout_pb2_grpc import RolloutStub
from kuberl.v1.weights_pb2 import Frame
from kuberl.weights.blocks import serial_checksum
from kuberl.weights.collective import TIMEOUT, Collective, host_rendezvous
from kuberl.weights.frames import frames, take_frames, with_size
from kuberl.weights.layout import transfer_seconds

log = logging.getLogger(__name__)

_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class WeightUpdate:
    """A version in the form in which it is sent."""

    version: Version
    as_delta: bool
    file: str = ""  # where the storage transport has put it

    @classmethod
    def for_replicas(cls, version: Version, replicas: Sequence["Replica"]) -> "WeightUpdate":
        return cls(version, version.base is not None and all(each.has_base_of(version) for each in replicas))

    @property
    def size(self) -> int:
        return len(self.version.delta if self.as_delta else self.version.data)

    def header(self, seat: Seat | None) -> LoadHeader:
        version = self.version
        (base, size) = (self.version.base, self.size) if self.as_delta else (None, 0)
        return LoadHeader(
            weights=version.id,
            manifest=version.layout.manifest(),
            seat=seat,
            file=self.file,
            base=base,
            frame_bytes=size,
            part=version.part,
            publication=version.publication,
        )

    def frames(self) -> Iterator[Frame]:
        version = self.version
        if not self.as_delta:
            yield from frames(version.data, version.offset)
            return
        # A piece at a time, since each replica that is sent a stream would otherwise have a copy of its own.
        pending = bytearray()
        for start in range(0, len(version.delta), _PIECE_BYTES):
            pending += version.delta[start : start + _PIECE_BYTES]
            yield from take_frames(pending)

    def for_collective(self) -> Tensor:
        return torch.from_numpy(np.frombuffer(self.version.delta, np.uint8)) if self.as_delta else self.version.data


class Replica:
    """A rollout replica, and the version that it is known to hold."""

    def __init__(self, member: Member, link: Link) -> None:
        self.id = member.id
        self.name = member.name
        self.link = link
        self.catching_up: asyncio.Task[None] | None = None
        # After a failed load it is sent streams until one succeeds, so that it cannot stall the collective again.
        self.suspect = False
        self._staging = member.staging
        self._holds: WeightsId | None = member.weights if member.HasField("weights") else None
        self._publication = ""
        self._at_the_gate: grpc.aio.Call | None = None  # a call that still waits for the other parts' calls

    def holds(self, version: Version) -> bool:
        # An unchanged part is sent again, since the replica takes the other parts only together with it.
        return self._holds == version.id and (version.part.count == 1 or self._publication == version.publication)

    def has_base_of(self, version: Version) -> bool:
        return self._staging == "whole" and self._holds == version.base

    def stop_waiting(self) -> None:
        """Fails a load that the other broadcast replicas have not joined."""
        if self._at_the_gate:
            self._at_the_gate.cancel()

    async def load(self, update: WeightUpdate, seat: Seat | None = None, reading: asyncio.Event | None = None) -> None:
        """Sets `reading` once the replica has come to this part."""
        version = update.version
        header = update.header(seat)
        reading = reading or asyncio.Event()

        async def messages() -> AsyncIterator[LoadPart]:
            yield LoadPart(header=header)
            if seat is None and not update.file:
                await reading.wait()
                for frame in update.frames():
                    yield LoadPart(frame=frame)

        # A load that is cut short may leave the replica's staging half written, and so no base for the next.
        self._holds = None
        stub = RolloutStub(self.link.channel)
        seconds = transfer_seconds(version.layout.size)
        try:
            with calling():
                if self._staging:
                    call = self._at_the_gate = stub.Update(messages(), metadata=self.link.metadata, timeout=seconds)
                    await self._follow(call, reading)
                else:  # a replica of the first release
                    header.weights.checksum = await asyncio.to_thread(serial_checksum, [version.data])
                    reading.set()
                    await stub.Load(messages(), metadata=self.link.metadata, timeout=seconds)
        except PeerError as error:
            log.warning("%s did not load version %d: %s", self.name, version.id.version, error)
            self.suspect = True
            raise
        self._holds = version.id
        self._publication = version.publication
        self.suspect = False

    async def _follow(
        self, call: "grpc.aio.StreamStreamCall[LoadPart, UpdateProgress]", reading: asyncio.Event
    ) -> None:
        try:
            async for progress in call:
                self._at_the_gate = None
                if progress.stage == UpdateProgress.RECEIVING:
                    reading.set()
        finally:
            self._at_the_gate = None
            call.cancel()


def store(update: WeightUpdate, folder: Path) -> WeightUpdate:
    """Leaves the files of the version before it too, which a slow replica may still be reading."""
    weights = update.version.id
    name = f"version-{weights.version:06d}-{update.version.part.index}-{weights.checksum:016x}"
    if update.as_delta and (base := update.version.base):
        name += f"-delta-{base.checksum:016x}"
    if not (folder / name).exists():
        with files.replacing(folder / name) as file:
            for frame in update.frames():
                file.write(with_size(frame))
    for path in folder.iterdir():
        if (found := re.search(r"version-(\d+)-", path.name)) and int(found[1]) < weights.version - 1:
            files.remove(path)
    return dataclasses.replace(update, file=name)


class Fanout:
    """The collective, kept from one version to the next while its members stay the same."""

    def __init__(self, node: Node, backend: str) -> None:
        self._host = node.placement.host
        self._backend = backend
        self._members: list[str] = []
        self._seat = Seat()
        self._store: torch.distributed.Store | None = None
        self._collective: Collective | None = None

    async def push(self, update: WeightUpdate, replicas: Sequence[Replica]) -> bool:
        """Returns whether every replica now serves the version. The first failure ends the push for all."""
        self._seat_all(replicas)
        reading = [asyncio.Event() for _ in replicas]

        async def send() -> None:
            # The parts before this one may take longer than the collective's time-out.
            for each in reading:
                await each.wait()
            started = time.monotonic()
            self._collective = self._collective or Collective(self._seat, self._host, self._store)
            await self._collective.send(update.for_collective())
            log.info("sent %d bytes in %.3f s", update.size, time.monotonic() - started)

        tasks = [asyncio.create_task(send())]
        for rank, replica in enumerate(replicas, 1):
            seat = Seat()
            seat.CopyFrom(self._seat)
            seat.rank = rank
            tasks.append(asyncio.create_task(replica.load(update, seat, reading[rank - 1])))
        # Not a TaskGroup: before Python 3.13 one that fails can leave its parent marked as cancelled.
        try:
            await asyncio.gather(*tasks)
        except (PeerError, RuntimeError) as error:
            log.warning("the %s collective failed, so replicas catch up by stream: %s", self._backend, error)
            self._close()
            return False
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return True

    def _seat_all(self, replicas: Sequence[Replica]) -> None:
        if (members := [replica.id for replica in replicas]) != self._members:
            self._close()
            self._store, address = host_rendezvous(self._host, TIMEOUT)
            self._seat = Seat(group=uuid.uuid4().hex, backend=self._backend, rendezvous=address, size=len(members) + 1)
            self._members = members
            log.info("built a %s collective with %s", self._backend, ", ".join(replica.name for replica in replicas))

    def _close(self) -> None:
        if self._collective:
            self._collective.close()
        self._collective = self._store = None
        self._members = []
