"""A broadcast replica. It holds one part of the model, or all of it if it is alone.

trainer ranks --shards--> assembly --its part of a version--> collective --> replicas that are ready when it arrives
                                                          '-> frames -----> any that come later, or that failed
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path

from kuberl.broadcast.assembly import BroadcastService, Version
from kuberl.broadcast.delivery import Fanout, Replica, WeightUpdate, store
from kuberl.mesh.client import PeerError
from kuberl.mesh.node import Node
from kuberl.mesh.waiting import first_of
from kuberl.telemetry import metrics
from kuberl.v1.coordinator_pb2 import Sync

log = logging.getLogger(__name__)

# The coordinator hears of syncs by heartbeat, and may miss a few while it restarts.
_SYNCS_KEPT = 16
# How long a newer version waits for a load that the other broadcast replicas have not joined.
GATE_SECONDS = 3.0


class Broadcaster:
    def __init__(self, node: Node, transport: str, folder: Path | None) -> None:
        """`folder` is for the storage transport."""
        self._node = node
        self._transport = transport
        self._folder = folder
        self._fanout = Fanout(node, transport)
        self._storing = asyncio.Lock()
        self._newest: Version | None = None
        self._pushed: Version | None = None
        self._superseded = False  # a newer version waits for the memory of `_newest`
        self._pushing: tuple[Version, list[Replica]] | None = None
        self._replicas: dict[str, Replica] = {}

    def hold(self, version: Version) -> None:
        log.info("assembled version %d in %.3f s", version.id.version, time.monotonic() - version.first_shard_time)
        self._newest = version
        self._superseded = False
        metrics.BROADCAST_VERSION().set(version.id.version)
        self._node.changes.notify()

    async def reclaim_memory(self) -> bool:
        """Gives up the last version if nothing is sending it. A replica that joins then waits for the next.

        A model that is divided is too large to hold twice, so there it waits until nothing is.
        """

        def idle() -> bool:
            return self._newest is self._pushed and not any(each.catching_up for each in self._replicas.values())

        self._superseded = self._newest is not None and self._newest.part.count > 1
        while self._superseded and not await self._node.changes.until(idle, GATE_SECONDS):
            for replica in self._replicas.values():
                replica.stop_waiting()
        if free := idle():
            self._newest = self._pushed = None
        return free

    async def run(self) -> None:
        while True:
            await self._node.changes.until(lambda: self._newest is not self._pushed, 0.25)
            if self._newest is not self._pushed:
                await self._node.announce()  # for the replicas as they are now
            await self._follow_membership()
            if (version := self._newest) is not self._pushed and version:
                self._pushed = None  # frees its memory
                await self._push(version)
                self._pushed = version
                self._node.changes.notify()
            if self._pushed and self._pushed is self._newest:
                self._start_catching_up(self._pushed)

    async def watch_replicas(self) -> None:
        """Runs during a push too. Dropping a frozen replica fails its call, which ends the push that it stalled."""
        while True:
            await self._node.changes.until(self._gone, 1)
            await self._follow_membership()
            if self._pushing:
                # A replica that this push has left out may be in another part's, which then waits for this part.
                self._start_catching_up(*self._pushing)

    def _gone(self) -> set[str]:
        return self._replicas.keys() - {member.id for member in self._node.peers}

    async def _follow_membership(self) -> None:
        members = {member.id: member for member in self._node.peers}
        gone = [self._replicas.pop(each) for each in self._gone()]
        for member in members.values():
            if (known := self._replicas.get(member.id)) is None:
                self._replicas[member.id] = Replica(member, self._node.connect("rollout", member.address))
            elif known.suspect and self._node.is_outdated(known.link):
                known.link = self._node.connect("rollout", member.address)
        for replica in gone:
            await replica.link.close()

    async def _push(self, version: Version) -> None:
        """Gives a new version to every replica that is ready for it, and then tells the coordinator."""
        ready = [replica for replica in self._behind(version) if not replica.suspect]
        transport = self._transport
        update = WeightUpdate.for_replicas(version, ready)
        self._pushing = (version, ready)
        if ready and (transport in ("stream", "storage") or not await self._fanout.push(update, ready)):
            if self._folder:
                update = await self._stored(update, self._folder)
            transport = "storage" if update.file else "stream"
            for replica in self._behind(version):
                same = replica.has_base_of(version) or not update.as_delta
                replica.catching_up = asyncio.create_task(self._catch_up(replica, version, update if same else None))
            self._pushing = (version, [])
            if streams := [r.catching_up for r in ready if r.catching_up and not r.suspect]:
                await asyncio.wait(streams)
        self._pushing = None
        seconds = time.monotonic() - version.first_shard_time
        size = update.size if ready else 0
        log.info("version %d went to %d replicas by %s in %.2f s", version.id.version, len(ready), transport, seconds)
        metrics.SYNC_SECONDS(transport).observe(seconds)
        metrics.SYNC_BYTES().inc(size)
        syncs = self._node.member.syncs
        syncs.append(Sync(version=version.id.version, seconds=seconds, bytes=size, transport=transport))
        del syncs[:-_SYNCS_KEPT]
        await self._node.announce()

    def _behind(self, version: Version) -> list[Replica]:
        if self._superseded:
            return []
        return [r for r in self._replicas.values() if not r.holds(version) and r.catching_up is None]

    def _start_catching_up(self, version: Version, but: Sequence[Replica] = ()) -> None:
        for replica in self._behind(version):
            if replica not in but:
                replica.catching_up = asyncio.create_task(self._catch_up(replica, version))

    async def _stored(self, update: WeightUpdate, folder: Path) -> WeightUpdate:
        try:
            async with self._storing:
                return await asyncio.to_thread(store, update, folder)
        except Exception as error:
            log.warning("version %d was not stored, so it goes by stream: %r", update.version.id.version, error)
            return update

    async def _catch_up(self, replica: Replica, version: Version, update: WeightUpdate | None = None) -> None:
        if update is None:
            update = WeightUpdate.for_replicas(version, [replica])
            update = await self._stored(update, self._folder) if self._folder else update
        with contextlib.suppress(PeerError):
            await replica.load(update)
            log.info("%s caught up to version %d", replica.name, version.id.version)
        if replica.suspect:
            await asyncio.sleep(1)
        replica.catching_up = None
        self._node.changes.notify()


async def main(node: Node, transport: str, folder: Path | None = None) -> None:
    broadcaster = Broadcaster(node, transport, folder)
    BroadcastService(broadcaster.hold, broadcaster.reclaim_memory).add_to(node.server)
    await node.serve("kuberl.v1.Broadcast")
    await first_of(broadcaster.run(), broadcaster.watch_replicas(), node.heartbeats())
