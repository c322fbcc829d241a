"""A collective from the broadcast service to the replicas: the same code for NCCL and gloo.

It stands apart from any default process group, and is thrown away and rebuilt rather than repaired.
"""

import asyncio
import os
import socket
from concurrent.futures import ThreadPoolExecutor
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
    """Blocking calls run in a thread of its own, and touch only its bucket.

    So a caller can walk away from a collective that hangs, and at once use its memory for something else.
    """

    def __init__(self, seat: Seat, host: str, store: dist.Store | None = None) -> None:
        self.seat = seat
        self._device = torch.device("cuda", 0) if seat.backend == "nccl" else torch.device("cpu")
        self._bucket = torch.empty(BUCKET_BYTES, dtype=torch.uint8, device=self._device)
        self._thread = ThreadPoolExecutor(1, "collective")
        self._group: Any = None
        self._joined = self._thread.submit(self._join, host, store)

    async def transfer(self, data: Tensor) -> None:
        """Rank 0's `data` replaces everyone else's, a bucket at a time."""
        await asyncio.wrap_future(self._joined)
        for part in data.split(len(self._bucket)):
            bucket = self._bucket[: len(part)]
            if self.seat.rank == 0:
                bucket.copy_(part)
            await asyncio.wrap_future(self._thread.submit(self._broadcast, bucket))
            if self.seat.rank != 0:
                part.copy_(bucket)

    def close(self) -> None:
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
        self._group.broadcast(bucket, 0).wait(TIMEOUT)

    def _leave(self) -> None:
        if self._group is not None:
            self._group.abort()
        self._group = None
