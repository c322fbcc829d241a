"""The trainer's ranks: how they find one another, and how rank 0 tells the rest what to do."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from kuberl.mesh.node import Node
from kuberl.runs.folder import RunFolder
from kuberl.weights.collective import host_rendezvous, join_rendezvous

T = TypeVar("T")

# The longest that a rank waits for the others: they may be downloading a model, or writing one.
TIMEOUT = timedelta(minutes=60)


@dataclass(frozen=True)
class Rank:
    gang: str  # the same for ranks that were started together, and new at every start
    index: int
    size: int
    device: torch.device


class Gang:
    """All of torch's work runs in one thread, which leaves the event loop free for heartbeats and shards."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.incarnation = 0
        self._thread = ThreadPoolExecutor(1, "trainer")
        self._control: Any = None

    @property
    def leads(self) -> bool:
        return self.rank.index == 0

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(function, *args))

    async def form(self, node: Node, run: RunFolder) -> None:
        """Rank 0 claims the gang's incarnation and hosts the rendezvous. The coordinator passes on its address."""

        def hosts() -> list[str]:
            return [peer.rendezvous for peer in node.peers if peer.gang == self.rank.gang and peer.rendezvous]

        node.member.gang = self.rank.gang
        # Wait for the coordinator to create the run folder. It would refuse one that already had files in it.
        while not await node.announce():
            await asyncio.sleep(0.2)
        if self.leads:
            store, node.member.rendezvous = host_rendezvous(node.placement.host, TIMEOUT)
            store.set("incarnation", str(await asyncio.to_thread(run.claim, "trainer")))
            await node.announce()
        elif await node.changes.until(hosts, TIMEOUT.total_seconds()):
            store = await self.call(join_rendezvous, hosts()[0], TIMEOUT)
        else:
            raise TimeoutError("rank 0 of the trainer never registered")
        self.incarnation = int(store.get("incarnation"))
        node.claim(self.incarnation)
        await self.call(self.join, store)

    def join(self, store: dist.Store) -> None:
        rank = self.rank
        if rank.device.type == "cuda":
            torch.cuda.set_device(rank.device)
        backend = "cpu:gloo,cuda:nccl" if rank.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank.index, world_size=rank.size, timeout=TIMEOUT)
        self._control = dist.new_group(backend="gloo", timeout=TIMEOUT)

    async def least(self, number: int) -> int:
        """The smallest of the ranks' numbers."""
        found = torch.tensor(number)
        await self.call(lambda: dist.all_reduce(found, dist.ReduceOp.MIN, self._control))
        return int(found)

    async def gather(self, item: T) -> list[T]:
        """Each rank gets the items of all."""
        received: list[Any] = [None] * self.rank.size
        await self.call(lambda: dist.all_gather_object(received, item, self._control))
        return received

    async def scatter(self, items: list[T] | None) -> T:
        """Each rank gets its own of rank 0's items."""
        received: list[Any] = [None]
        await self.call(lambda: dist.scatter_object_list(received, items, src=0, group=self._control))
        item: T = received[0]
        return item
