"""A collective from the broadcast service to the replicas: the same code for NCCL and gloo.

It stands apart from any default process group, and is thrown away and rebuilt rather than repaired.
"""

import asyncio
import os
import socket
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kuberl.v1.rollout_pb2 import Seat

BUCKET_BYTES = 32 << 20
TIMEOUT = timedelta(seconds=60)


def host_rendezvous(host: str, timeout: timedelta) -> tuple[dist.TCPStore, str]:
    """A store that listens on `host` alone, and its address. Left to itself, TCPStore takes every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, f"{host}:{port}"


def join_rendezvous(address: str, timeout: timedelta) -> dist.TCPStore:
    host, _, port = address.rpartition(":")
    return dist.TCPStore(host, int(port), is_master=False, timeout=timeout)


class Collective:
    """Blocking calls run in a thread of its own, and write only to its buckets.

    So a caller can walk away from a collective that hangs, and at once use its memory for something else.
    """

    def __init__(self, seat: Seat, host: str, store: dist.Store | None = None) -> None:
        self.seat = seat
        self._device = torch.device("cuda", 0) if seat.backend == "nccl" else torch.device("cpu")
        self._buckets = torch.empty(2, BUCKET_BYTES, dtype=torch.uint8, device=self._device)
        self._thread = ThreadPoolExecutor(1, "collective")
        self._group: Any = None
        self._closed = False
        self._joined = self._thread.submit(self._join, host, store)

    async def transfer(self, data: Tensor) -> None:
        """Rank 0's `data` replaces everyone else's, a bucket at a time."""
        await asyncio.wrap_future(self._joined)
        sends, crossing = self.seat.rank == 0, deque[tuple[Future[None], Tensor, Tensor]]()
        for index, part in enumerate([*data.split(BUCKET_BYTES), None]):
            if part is not None:
                bucket = self._buckets[index % 2][: len(part)]
                if sends:
                    # A sender's data is only read, so gloo can have it as it is.
                    bucket = part if part.device == bucket.device else bucket.copy_(part)
                crossing.append((self._thread.submit(self._broadcast, bucket), part, bucket))
            # One bucket is copied while the other crosses.
            if index:
                crossed, target, bucket = crossing.popleft()
                await asyncio.wrap_future(crossed)
                if not sends:
                    target.copy_(bucket)

    def close(self) -> None:
        self._closed = True
        self._thread.submit(self._leave)
        self._thread.shutdown(wait=False)

    def _join(self, host: str, store: dist.Store | None) -> None:
        seat = self.seat
        store = dist.PrefixStore(seat.group, store or join_rendezvous(seat.rendezvous, TIMEOUT))
        if seat.backend == "nccl":
            # By default a time-out ends the whole process; 2 ends only the communicator.
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
            torch.cuda.set_device(self._device)
            nccl = dist.ProcessGroupNCCL.Options()
            nccl._timeout = TIMEOUT
            self._group = dist.ProcessGroupNCCL(store, seat.rank, seat.size, nccl)
        else:
            gloo = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            gloo._devices, gloo._timeout = [dist.ProcessGroupGloo.create_device(hostname=host)], TIMEOUT
            self._group = dist.ProcessGroupGloo(store, seat.rank, seat.size, gloo)

    def _broadcast(self, bucket: Tensor) -> None:
        if not self._closed:  # or one that was queued behind a failure would wait out a time-out of its own
            self._group.broadcast(bucket, 0).wait(TIMEOUT)

    def _leave(self) -> None:
        if self._group is not None:
            self._group.abort()
        self._group = None
