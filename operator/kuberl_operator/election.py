"""Which of the operator's replicas acts. The others wait for its Lease to lapse.

The client library has an election of its own, but in version 37 that cannot create its Lease.
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

import aiohttp

from kuberl.cluster.api import KINDS, Api, ApiError, Object
from kuberl.mesh.waiting import first_of

log = logging.getLogger(__name__)

LEASE_SECONDS = 20
# With one more try and its pause, this still ends before another replica may take the Lease.
_RENEW_WITHIN_SECONDS = 10
_RETRY_SECONDS = 4
_FAILURES = (ApiError, aiohttp.ClientError, TimeoutError)


class Election:
    def __init__(self, cluster: Api, namespace: str, name: str) -> None:
        self._api = cluster
        self._names = {"namespace": namespace, "name": name}
        self._holder = socket.gethostname()
        # A version of the Lease, and when we first saw it. Clocks may differ, so its own time is not trusted.
        self._seen = ("", 0.0)

    async def lead(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Waits for the Lease, and does `work` until that ends or the Lease is lost."""
        while not await self._holds():
            await asyncio.sleep(_RETRY_SECONDS)
        log.info("%s leads", self._holder)
        try:
            await first_of(self._keep(), work())
        finally:
            # The next replica then need not wait for it to lapse.
            with contextlib.suppress(*_FAILURES):
                if (lease := await self._read()) and self._is_ours(lease):
                    await self._api.delete(lease)

    async def _keep(self) -> None:
        renewed = time.monotonic()
        while time.monotonic() - renewed < _RENEW_WITHIN_SECONDS:
            await asyncio.sleep(_RETRY_SECONDS)
            asked = time.monotonic()
            renewed = asked if await self._holds() else renewed
        log.warning("the Lease could not be renewed, so this replica stops")

    async def _holds(self) -> bool:
        try:
            return await asyncio.wait_for(self._take(), _RETRY_SECONDS)
        except _FAILURES as error:
            log.warning("cannot take the Lease: %r", error)
            return False

    async def _take(self) -> bool:
        """Of two replicas that write at once, one gets a conflict."""
        renewed = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": self._holder, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": renewed}
        if (lease := await self._read()) is None:
            await self._api.create(
                {"apiVersion": KINDS["Lease"][0], "kind": "Lease", "metadata": self._names, "spec": spec}
            )
            return True
        if (version := lease["metadata"]["resourceVersion"]) != self._seen[0]:
            self._seen = (version, time.monotonic())
        if not self._is_ours(lease) and time.monotonic() - self._seen[1] < LEASE_SECONDS:
            return False
        await self._api.replace(lease | {"spec": spec})
        return True

    async def _read(self) -> Object | None:
        return await self._api.get("Lease", **self._names)

    def _is_ours(self, lease: Object) -> bool:
        return bool(lease["spec"].get("holderIdentity") == self._holder)
