"""Which of the operator's replicas acts. The others wait for its Lease to lapse."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Coroutine
from typing import Any

import aiohttp
from kubernetes.aio.leaderelection.electionconfig import Config
from kubernetes.aio.leaderelection.leaderelection import LeaderElection
from kubernetes.aio.leaderelection.resourcelock.leaselock import LeaseLock

from kuberl.cluster.api import Api, ApiError
from kuberl.mesh.waiting import first_of

log = logging.getLogger(__name__)

LEASE_SECONDS = 20
_RENEW_WITHIN_SECONDS = 12
_RETRY_SECONDS = 4


class _Election(LeaderElection):
    async def try_acquire_or_renew(self) -> bool:
        """The library's own call has no time limit, and raises if the API server is away."""
        try:
            return await asyncio.wait_for(super().try_acquire_or_renew(), _RETRY_SECONDS)
        except (aiohttp.ClientError, TimeoutError) as error:
            log.warning("cannot reach the Lease: %r", error)
            return False


async def lead(cluster: Api, namespace: str, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Waits for the Lease, and does `work` until that ends or the Lease is lost."""
    lock = LeaseLock(name, namespace, holder := socket.gethostname(), cluster.client)
    election = _Election(Config(lock, LEASE_SECONDS, _RENEW_WITHIN_SECONDS, _RETRY_SECONDS, work, work))
    await election.acquire()
    log.info("%s leads", holder)
    try:
        await first_of(election.renew_loop(), work())
    finally:
        # The next replica then need not wait for it to lapse.
        with contextlib.suppress(ApiError, aiohttp.ClientError, TimeoutError):
            lease = await asyncio.wait_for(cluster.get("Lease", namespace, name), _RETRY_SECONDS)
            if lease and lease["spec"].get("holderIdentity") == holder:
                await cluster.delete(lease)
