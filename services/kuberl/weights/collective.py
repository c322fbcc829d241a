"""A collective from the broadcast service to the replicas: the same code for NCCL and gloo.

It stands apart from any default process group, and is thrown away and rebuilt rather than repaired.
"""

import asyncio
import os
import socket
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Any, NamedTuple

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


class Bucket(NamedTuple):
    on_host: Tensor
    arrived: Tensor  # the same bytes where they came in, which with NCCL is on the GPU


class Collective:
    """All that can block, every use of a GPU included, runs in a thread of its own and writes only to its own buckets.

    So heartbeats go on while a collective hangs, and a caller can walk away from it and at once reuse its memory.
    """

    def __init__(self, seat: Seat, host: str, store: dist.Store | None = None) -> None:
        self.seat = seat
        self._thread = ThreadPoolExecutor(1, "collective")
        self._group: Any = None
        self._outgoing: Tensor | None = None  # for NCCL
        self._closed = False
        self._joined = self._thread.submit(self._join, host, store)

    async def send(self, data: Tensor) -> None:
        """Only rank 0 sends."""
        await asyncio.wrap_future(self._joined)
        for start in range(0, len(data), BUCKET_BYTES):
            await asyncio.wrap_future(self._thread.submit(self._send, data[start : start + BUCKET_BYTES]))

    async def receive(self, size: int, spare: list[Bucket]) -> AsyncGenerator[Bucket, None]:
        """A bucket is the caller's until it asks for the next, which crosses meanwhile.

        It takes its two buckets from `spare`, and puts them back only if nothing can still write to them.
        """
        await asyncio.wrap_future(self._joined)
        sizes = [min(BUCKET_BYTES, size - start) for start in range(0, size, BUCKET_BYTES)]
        pair = [
            spare.pop() if spare else await asyncio.wrap_future(self._thread.submit(self._bucket)) for _ in range(2)
        ]

        def ask(index: int) -> Future[Bucket] | None:
            if index == len(sizes):
                return None
            return self._thread.submit(self._receive, pair[index % 2], sizes[index])

        index = 0
        crossing = ask(index)
        while crossing:
            bucket = await asyncio.wrap_future(crossing)
            crossing = ask(index := index + 1)
            yield bucket
        spare += pair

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
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = TIMEOUT
            self._group = dist.ProcessGroupNCCL(store, seat.rank, seat.size, options)
        else:
            gloo = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            gloo._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
            gloo._timeout = TIMEOUT
            self._group = dist.ProcessGroupGloo(store, seat.rank, seat.size, gloo)
        self._outgoing = None if seat.rank else self._on_device()

    def _on_device(self) -> Tensor | None:
        return torch.empty(BUCKET_BYTES, dtype=torch.uint8, device="cuda") if self.seat.backend == "nccl" else None

    def _bucket(self) -> Bucket:
        on_host = torch.empty(BUCKET_BYTES, dtype=torch.uint8, pin_memory=self.seat.backend == "nccl")
        return Bucket(on_host, on_host if (on_device := self._on_device()) is None else on_device)

    def _send(self, bucket: Tensor) -> None:
        self._broadcast(bucket if self._outgoing is None else self._outgoing[: len(bucket)].copy_(bucket))

    def _receive(self, into: Bucket, size: int) -> Bucket:
        on_host, arrived = (each[:size] for each in into)
        self._broadcast(arrived)
        if into.arrived is not into.on_host:
            on_host.copy_(arrived)  # which also waits until the broadcast has ended on the GPU
        return Bucket(on_host, arrived)

    def _broadcast(self, bucket: Tensor) -> None:
        if self._closed:  # else a broadcast queued behind a failed one would wait for its own time-out
            raise RuntimeError("the collective was closed")
        self._group.broadcast(bucket, 0).wait(TIMEOUT)

    def _leave(self) -> None:
        wait([self._joined])
        if self._group is not None:
            self._group.abort()
        self._thread.shutdown()
        self._group = self._outgoing = None
