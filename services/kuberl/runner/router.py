"""Choosing a replica for each request: the one that served its group before, or else the least loaded."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from kuberl.mesh.client import Link, PeerError, calling
from kuberl.mesh.node import Node
from kuberl.v1.coordinator_pb2 import Member

# A group during which this many processes of one role die may be what kills them.
SUSPECT_LOSSES = 2


class SuspectError(Exception):
    """The group must stop, and be tried alone. The message is the role."""


class Losses:
    """The replicas that died during one group's calls."""

    def __init__(self) -> None:
        self._replicas: defaultdict[str, set[str]] = defaultdict(set)

    def note(self, role: str, replica: str) -> None:
        self._replicas[role].add(replica)

    def check(self) -> None:
        for role, replicas in self._replicas.items():
            if len(replicas) >= SUSPECT_LOSSES:
                raise SuspectError(role)


@dataclass
class Route:
    """Shared by a group's requests, so that they meet in one prefix cache."""

    min_version: int | None = None
    last_replica: str | None = None
    losses: Losses = field(default_factory=Losses)


@dataclass(eq=False)
class _Replica:
    member: Member
    link: Link
    capacity: int = 1
    load: int = 0
    healthy: bool = True  # False from a failed call until its next heartbeat

    def serves(self, route: Route) -> bool:
        if route.min_version is None:
            return True
        return self.member.HasField("weights") and self.member.weights.version >= route.min_version


class Router:
    def __init__(
        self, node: Node, role: str, capacity: int, worker: int = 0, workers: int = 1, model: str = ""
    ) -> None:
        """Beyond a replica's capacity, requests wait here, where any replica can still take them.

        `capacity` is that of a replica that does not state its own. Each of several workers has its share of it.
        `model` picks one teacher's replicas.
        """
        self._node = node
        self._role = role
        self._model = model
        self._capacity = capacity
        self._worker = worker
        self._workers = workers
        self._replicas: dict[str, _Replica] = {}
        self._waiting: deque[tuple[Route, asyncio.Future[_Replica]]] = deque()

    async def follow(self, members: Sequence[Member]) -> None:
        own = [member for member in members if member.role == self._role and member.model == self._model]
        # Each heartbeat makes a new Member object, so identity tells who has sent one since the last call.
        self.heard_from(*(m for m in own if m.id not in self._replicas or self._replicas[m.id].member is not m))
        await self.keep_only(own)

    def heard_from(self, *members: Member) -> None:
        for member in members:
            if member.id not in self._replicas:
                self._replicas[member.id] = _Replica(member, self._node.connect(self._role, member.address))
            replica = self._replicas[member.id]
            if not replica.healthy and self._node.is_outdated(replica.link):
                replica.link = self._node.connect(self._role, member.address)
            share = len(range(self._worker, member.capacity or self._capacity, self._workers))
            replica.member = member
            replica.capacity = max(share, 1)
            replica.healthy = True
        self._dispatch()

    async def keep_only(self, members: Sequence[Member]) -> None:
        """Calls to all others fail now, and so move elsewhere."""
        gone = [self._replicas.pop(each) for each in self._replicas.keys() - {member.id for member in members}]
        for replica in gone:
            await replica.link.close()

    def busy(self) -> set[str]:
        return {name for name, replica in self._replicas.items() if replica.load}

    @asynccontextmanager
    async def lease(self, route: Route) -> AsyncIterator[Link]:
        """A replica for one call, whose failure comes out as PeerError. Raises SuspectError."""
        route.losses.check()
        granted: asyncio.Future[_Replica] = asyncio.get_running_loop().create_future()
        self._waiting.append((route, granted))
        self._dispatch()
        try:
            replica = await granted
            route.losses.check()
            with calling():
                yield replica.link
        except PeerError as error:
            # An episode holds its sandbox around its other leases, and the innermost is the one that failed.
            if not error.replica:
                replica.healthy = False
                route.last_replica = None
                error.replica = replica.member.id
                error.role = self._role
            raise
        finally:
            if granted.done() and not granted.cancelled():
                granted.result().load -= 1
                self._dispatch()

    def _dispatch(self) -> None:
        # First in, first out. A request that needs newer weights blocks the rest until a replica has them.
        while self._waiting:
            route, granted = self._waiting[0]
            if not granted.cancelled():
                if (replica := self._choose(route)) is None:
                    return
                replica.load += 1
                route.last_replica = replica.member.id
                granted.set_result(replica)
            self._waiting.popleft()

    def _choose(self, route: Route) -> _Replica | None:
        def fit(replica: _Replica) -> bool:
            return replica.healthy and replica.load < replica.capacity and replica.serves(route)

        if (last := self._replicas.get(route.last_replica or "")) and fit(last):
            return last
        # Workers see only their own load, so each begins at a different replica.
        replicas = deque(self._replicas.values())
        replicas.rotate(len(replicas) * self._worker // self._workers)
        return min(filter(fit, replicas), key=lambda replica: replica.load, default=None)
