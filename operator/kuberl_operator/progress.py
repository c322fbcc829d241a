"""Asking running coordinators how far they are. This costs the API server nothing."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from kuberl.mesh.client import Link, PeerError, calling, connect
from kuberl.mesh.identity import Identity
from kuberl.v1.coordinator_pb2 import JobStatus, StatusRequest
from kuberl.v1.coordinator_pb2_grpc import CoordinatorStub
from kuberl_operator.work import Key

log = logging.getLogger(__name__)

POLL_SECONDS = 2
_MISSES = 5


@dataclass
class _Followed:
    link: Link
    latest: JobStatus | None = None
    misses: int = 0


class Progress:
    def __init__(self, on_change: Callable[[Key], None]) -> None:
        self._on_change = on_change
        self._followed: dict[Key, _Followed] = {}

    async def follow(self, key: Key, address: str, identity: Identity) -> JobStatus | None:
        """The latest that this coordinator has said."""
        known = self._followed.get(key)
        if known is None or (known.link.address, known.link.identity) != (address, identity):
            await self.forget(key)
            known = self._followed[key] = _Followed(connect(identity, "coordinator", address))
        return known.latest

    async def forget(self, key: Key) -> None:
        if known := self._followed.pop(key, None):
            await known.link.close()

    async def run(self) -> None:
        while True:
            await asyncio.gather(asyncio.sleep(POLL_SECONDS), *(self._ask(*each) for each in self._followed.items()))

    async def _ask(self, key: Key, followed: _Followed) -> None:
        try:
            with calling():
                status = await CoordinatorStub(followed.link.channel).Status(StatusRequest(), timeout=POLL_SECONDS)
            followed.misses = 0
        except PeerError as error:
            log.debug("%s/%s: the coordinator does not answer: %s", *key, error)
            followed.misses += 1
            status = JobStatus(activity="the operator cannot reach the coordinator")
            if followed.misses < _MISSES:
                return
        if status != followed.latest:
            followed.latest = status
            self._on_change(key)
