"""One process's place in the mesh: its servers, and its heartbeat to the coordinator."""

import asyncio
import contextlib
import dataclasses
import logging
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import grpc
from aiohttp import web
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kuberl.errors import SupersededError
from kuberl.mesh.client import CHANNEL_OPTIONS, Link, PeerError, calling, connect
from kuberl.mesh.guard import Guard
from kuberl.mesh.identity import Identity
from kuberl.mesh.probes import open_probes
from kuberl.mesh.waiting import Changes
from kuberl.telemetry import logs
from kuberl.v1.coordinator_pb2 import Member
from kuberl.v1.coordinator_pb2_grpc import CoordinatorStub

if TYPE_CHECKING:
    from kuberl.v1.coordinator_pb2_grpc import CoordinatorAsyncStub

log = logging.getLogger(__name__)

_SERVER_OPTIONS = (
    *CHANNEL_OPTIONS,
    ("grpc.so_reuseport", 0),
    # A fixed window. Left to itself, gRPC reads over 100 MB ahead of a stream of weights.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    ("grpc.http2.max_frame_size", 2 << 20),
)

T = TypeVar("T")

HEARTBEAT_SECONDS = 1.0


@dataclass(frozen=True)
class Placement:
    """What the launcher or the operator tells a process: its role, ports and peers."""

    role: str
    name: str
    host: str  # the only address that it listens on
    port: int  # 0 takes any
    http_port: int
    coordinator: str
    identity: Path
    ready_file: Path | None = None
    # For the coordinator.
    environment: str = ""
    sandboxes: Sequence[str] = ()
    agent_port: int = 0


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Node:
    """This process's gRPC server, probes, heartbeats and links to others."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.member = Member(id=uuid.uuid4().hex, role=placement.role, name=placement.name)
        self.peers: Sequence[Member] = ()
        self.changes = Changes()
        self.stopping = False
        self.finished = False  # whether it stops because the job is over
        self.ready = False
        self.server = grpc.aio.server(interceptors=[Guard()], options=_SERVER_OPTIONS)
        self._health = health.aio.HealthServicer()
        self._http: web.AppRunner | None = None
        self.incarnation = 0
        self._pace = HEARTBEAT_SECONDS
        self._served: Identity | None = None
        self.coordinator = self.connect("coordinator", placement.coordinator)
        self._announcing = asyncio.Lock()

    def stop(self) -> None:
        """Asks the role's main loop to wind down."""
        self.stopping = True
        self.changes.notify()

    def claim(self, incarnation: int) -> None:
        """Calls carry this number from now on, and peers refuse any lower one of this role."""
        self.incarnation = incarnation
        self.coordinator = dataclasses.replace(self.coordinator, incarnation=incarnation)

    def connect(self, role: str, address: str) -> Link:
        return connect(Identity.read(self.placement.identity), role, address, self.incarnation)

    def is_outdated(self, link: Link) -> bool:
        """Whether the link was made with a certificate that has since been renewed, and so may fail to reconnect."""
        return Identity.read(self.placement.identity) != link.identity

    async def open_probes(self, siblings: int = 0) -> None:
        place = self.placement
        labels = {"rljob": logs.FIELDS.get("job", ""), "role": place.role, "replica": place.name}
        others = [join_address(place.host, place.http_port + 1 + n) for n in range(siblings)]
        self._http = await open_probes(place.host, place.http_port, labels, lambda: self.ready, siblings=others)

    async def serve(self, *services: str, ready: bool = True) -> None:
        """Starts answering. The role has added its servicers, named in `services`, to `self.server`.

        A role that is not yet `ready` calls `become_ready` later.
        """
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        reflection.enable_server_reflection([*services, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server)
        # Read again at each handshake, so that a renewed certificate needs no restart.
        credentials = grpc.dynamic_ssl_server_credentials(self._certificate(), self._certificate, True)  # type: ignore[arg-type]
        port = self.server.add_secure_port(join_address(self.placement.host, self.placement.port), credentials)
        self.member.address = join_address(self.placement.host, port)
        await self.server.start()
        for service in services:
            await self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        if ready:
            self.become_ready()
        log.info("serving on %s", self.member.address)

    def become_ready(self) -> None:
        self.ready = True
        # Probes alone would miss a process that dies or freezes before the next one.
        if self.placement.ready_file:
            with contextlib.suppress(OSError):
                self.placement.ready_file.touch()

    def _certificate(self) -> grpc.ServerCertificateConfiguration | None:
        """None if unchanged. gRPC can crash when the certificate is swapped under handshakes in flight."""
        if (identity := Identity.read(self.placement.identity)) == self._served:
            return None
        self._served = identity
        return grpc.ssl_server_certificate_configuration([(identity.key, identity.certificate)], identity.authority)

    async def ask_coordinator(self, call: Callable[["CoordinatorAsyncStub"], Awaitable[T]]) -> T:
        """Tries again until it answers, since it may still be checking its rows."""
        while True:
            with contextlib.suppress(PeerError), calling():
                return await call(CoordinatorStub(self.coordinator.channel))
            await asyncio.sleep(0.5)

    async def heartbeats(self) -> None:
        """Keeps this process a member until it is told to stop. Raises if it has been replaced."""
        while not self.stopping:
            reached = await self.announce()
            await self.changes.until(lambda: self.stopping, self._pace if reached else 0.2)

    async def announce(self) -> bool:
        """Sends `self.member` now. The lock keeps an older state from overtaking a newer one."""
        async with self._announcing:
            link = self.coordinator
            try:
                with calling():
                    peers = await CoordinatorStub(link.channel).Heartbeat(
                        self.member, metadata=link.metadata, timeout=5
                    )
            except PeerError as error:
                log.log(logging.DEBUG if error.lost else logging.WARNING, "heartbeat failed: %s", error)
                if self.is_outdated(link):
                    self.coordinator = self.connect("coordinator", self.placement.coordinator)
                    await link.close()
                return False
        self.peers = list(peers.members)
        self._pace = peers.heartbeat_seconds or HEARTBEAT_SECONDS
        if peers.step:
            logs.FIELDS["step"] = peers.step
        if peers.finished:
            self.finished = self.stopping = True
        self.changes.notify()
        return True

    async def close(self) -> None:
        """Turns new calls away, and gives those in flight a moment to end."""
        self.ready = False
        with contextlib.suppress(grpc.aio.UsageError):
            await self._health.enter_graceful_shutdown()
            await self.server.stop(grace=1)
        # Leave last, since the coordinator then closes its connections to this process.
        if self.member.address and self.placement.role not in ("coordinator", "sandbox"):
            self.member.leaving = True
            with contextlib.suppress(SupersededError, TimeoutError):
                await asyncio.wait_for(self.announce(), 1)
        if self._http:
            await self._http.cleanup()
