"""A collective from the broadcast service to the replicas: the same code for NCCL and gloo.

It stands apart from any default process group, and is thrown away and rebuilt rather than repaired.
"""

import asyncio
import os
import socket
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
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
    """All that can block, every use of a GPU included, runs in a thread of its own and writes only to its own buckets.

    So heartbeats go on while a collective hangs, and a caller can walk away from it and at once reuse its memory.
    """

    def __init__(self, seat: Seat, host: str, store: dist.Store | None = None) -> None:
        self.seat = seat
        self._thread = ThreadPoolExecutor(1, "collective")
        self._group: Any = None
        self._buckets = torch.empty(0)  # on the host
        self._on_device: Tensor | None = None  # for NCCL
        self._closed = False
        self._joined = self._thread.submit(self._join, host, store)

    async def transfer(self, data: Tensor) -> None:
        """Rank 0's `data` replaces everyone else's, a bucket at a time."""
        await asyncio.wrap_future(self._joined)
        sends = self.seat.rank == 0
        crossing = deque[tuple[Future[None], Tensor, Tensor]]()
        for index, part in enumerate([*data.split(BUCKET_BYTES), None]):
            if part is not None:
                # A sender's data is only read, so the thread can have it as it is.
                bucket = part if sends else self._buckets[index % 2][: len(part)]
                crossing.append((self._thread.submit(self._broadcast, bucket), part, bucket))
            # One bucket is copied out while the other crosses.
            if index:
                crossed, target, bucket = crossing.popleft()
                await asyncio.wrap_future(crossed)
                if not sends:
                    target.copy_(bucket)

    def close(self) -> None:
        """Returns at once. The abort has a thread of its own, since the call that it ends holds the other."""
        self._closed = True
        threading.Thread(target=self._leave, name="collective-abort", daemon=True).start()

    def _join(self, host: str, store: dist.Store | None) -> None:
        seat = self.seat
        nccl = self.seat.backend == "nccl"
        store = dist.PrefixStore(seat.group, store or join_rendezvous(seat.rendezvous, TIMEOUT))
        if nccl:
            # By default a time-out ends the whole process; 2 ends only the communicator.
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
            torch.cuda.set_device(0)
            # On the default stream, an engine's kernels would wait for the broadcast too.
            torch.cuda.set_stream(torch.cuda.Stream())
            self._on_device = torch.empty(BUCKET_BYTES, dtype=torch.uint8, device="cuda")
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = TIMEOUT
            self._group = dist.ProcessGroupNCCL(store, seat.rank, seat.size, options)
        else:
            gloo = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            gloo._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
            gloo._timeout = TIMEOUT
            self._group = dist.ProcessGroupGloo(store, seat.rank, seat.size, gloo)
        if seat.rank:
            self._buckets = torch.empty(2, BUCKET_BYTES, dtype=torch.uint8, pin_memory=nccl)

    def _broadcast(self, bucket: Tensor) -> None:
        if self._closed:  # else a broadcast queued behind a failed one would wait for its own time-out
            raise RuntimeError("the collective was closed")
        if self._on_device is None:
            self._group.broadcast(bucket, 0).wait(TIMEOUT)
            return
        on_device = self._on_device[: len(bucket)]
        sends = self.seat.rank == 0
        if sends:
            on_device.copy_(bucket)
        self._group.broadcast(on_device, 0).wait(TIMEOUT)
        if not sends:
            bucket.copy_(on_device)

    def _leave(self) -> None:
        wait([self._joined])
        if self._group is not None:
            self._group.abort()
        self._thread.shutdown()
        self._group = self._on_device = None
