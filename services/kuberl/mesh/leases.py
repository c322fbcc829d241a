"""What a service keeps for an episode lasts only while the coordinator renews it."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Generic, TypeVar

import grpc

from kuberl.errors import SupersededError
from kuberl.mesh.client import Link, PeerError, calling
from kuberl.mesh.guard import RefusedError
from kuberl.v1.lease_pb2 import Lease

log = logging.getLogger(__name__)

T = TypeVar("T")

LEASE_SECONDS = 45.0
# Far above what a coordinator opens. It only keeps the table bounded.
_MOST = 100_000


class Leases(Generic[T]):
    """The server's side."""

    def __init__(self, free: Callable[[T], Awaitable[None]]) -> None:
        self._free = free
        self._held: dict[str, tuple[T, float]] = {}
        self._closed = False

    def __len__(self) -> int:
        return len(self._held)

    def add(self, lease: Lease, make: Callable[[], T]) -> T:
        if self._closed:
            raise RefusedError(grpc.StatusCode.UNAVAILABLE, "this replica is stopping")
        if lease.id in self._held or len(self) >= _MOST:
            raise RefusedError(grpc.StatusCode.RESOURCE_EXHAUSTED, "that lease is taken, or there are too many")
        self._held[lease.id] = (thing := make(), time.monotonic() + lease.seconds)
        return thing

    def get(self, lease_id: str) -> T:
        if lease_id not in self._held:
            raise RefusedError(grpc.StatusCode.NOT_FOUND, "the lease has ended")
        return self._held[lease_id][0]

    async def renew(self, lease: Lease) -> Lease:
        thing = self.get(lease.id)
        if lease.seconds > 0:
            self._held[lease.id] = (thing, time.monotonic() + lease.seconds)
        else:
            await asyncio.shield(self._end([lease.id]))
        return lease

    async def expire(self) -> None:
        """Runs until it is cancelled, and then frees all."""
        try:
            while True:
                await asyncio.sleep(0.5)
                now = time.monotonic()
                if late := [name for name, (_, deadline) in self._held.items() if deadline < now]:
                    log.warning("%d leases were not renewed", len(late))
                    await self._end(late)
        finally:
            self._closed = True
            await self._end(list(self._held))

    async def _end(self, names: list[str]) -> None:
        things = [self._held.pop(name)[0] for name in names if name in self._held]
        for result in await asyncio.gather(*map(self._free, things), return_exceptions=True):
            if isinstance(result, Exception):
                log.warning("freeing a lease failed: %r", result)


@contextlib.asynccontextmanager
async def holding(link: Link, renew: Any) -> AsyncIterator[Lease]:
    """The holder's side: a lease to open with, which `renew`, a service's Renew method, keeps and at last ends."""
    lease = Lease(id=uuid.uuid4().hex, seconds=LEASE_SECONDS)

    async def send(seconds: float) -> None:
        try:
            with calling():
                await renew(Lease(id=lease.id, seconds=seconds), metadata=link.metadata, timeout=LEASE_SECONDS / 3)
        except (PeerError, SupersededError) as error:
            # The next call that needs the lease finds out if it is gone.
            log.info("a lease on %s was not set to %g s: %s", link.address, seconds, error)

    async def keep() -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            await send(LEASE_SECONDS)

    keeping = asyncio.create_task(keep())
    try:
        yield lease
    finally:
        keeping.cancel()
        await send(0)
