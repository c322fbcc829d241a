"""What an episode holds on other services: a session for its tools, environment or agent, and a sandbox."""

import asyncio
import contextlib
import json
import logging
import socket
from collections.abc import AsyncIterator, Sequence
from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kuberl.chat.calls import Call, ToolSchema
from kuberl.coordinator.play import Clock, EpisodeError
from kuberl.coordinator.router import Route, Router
from kuberl.episodes import Message
from kuberl.mesh.client import Link, PeerError, calling
from kuberl.mesh.leases import holding
from kuberl.mesh.node import Node, join_address
from kuberl.v1 import environment_pb2 as pb
from kuberl.v1.coordinator_pb2 import Member
from kuberl.v1.environment_pb2_grpc import EnvironmentStub
from kuberl.v1.lease_pb2 import Lease

log = logging.getLogger(__name__)

# Folders open on one sandbox replica.
SANDBOX_CAPACITY = 4096


class Session:
    """Its calls raise PeerError if the service fails, EpisodeError if the user's code does, and TimeoutError."""

    def __init__(self, link: Link, lease: str, seconds: float) -> None:
        self._link, self._lease, self._stub = link, lease, EnvironmentStub(link.channel)
        self.clock = Clock(seconds, self._delay)
        self.first_observation = ""

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, router: Router, request: pb.OpenSession, seconds: float) -> AsyncIterator["Session"]:
        async with router.lease(Route()) as link, holding(link, EnvironmentStub(link.channel).Renew) as lease:
            session = cls(link, lease.id, seconds)
            request.lease.CopyFrom(lease)
            try:
                # With time of its own: the model has done nothing yet, so this is never held against it.
                async with asyncio.timeout(max(seconds, 60)):
                    session.first_observation = (await session._call(session._stub.Open, request)).observation
            except TimeoutError:
                raise EpisodeError(f"the environment's reset took over {max(seconds, 60):g} s") from None
            yield session

    async def step(self, reply: str, messages: Sequence[Message]) -> pb.Outcome:
        request = pb.StepRequest(lease=self._lease, reply=reply, messages_json=json.dumps(messages))
        async with self.clock.running():
            return await self._call(self._stub.Step, request)

    async def call_tool(self, call: Call, messages: Sequence[Message]) -> str:
        """Calls may run side by side, so the caller runs the clock."""
        request = pb.ToolRequest(
            lease=self._lease, name=call.name, arguments_json=call.arguments_json, messages_json=json.dumps(messages)
        )
        return (await self._call(self._stub.CallTool, request)).observation

    async def run_agent(self, base_url: str, api_key: str) -> pb.Outcome:
        request = pb.AgentRequest(lease=self._lease, base_url=base_url, api_key=api_key)
        async with self.clock.running():
            return await self._call(self._stub.RunAgent, request)

    async def _delay(self) -> float:
        with calling():
            return float(
                (await self._stub.GetDelay(Lease(id=self._lease), metadata=self._link.metadata, timeout=30)).seconds
            )

    async def _call(self, method: Any, request: Any) -> pb.Outcome:
        with calling():
            outcome: pb.Outcome = await method(request, metadata=self._link.metadata)
        if outcome.error:
            raise EpisodeError(outcome.error)
        return outcome


async def describe_tools(node: Node, address: str) -> dict[str, list[ToolSchema]]:
    """Waits for the environment service, which alone loads users' tools. Prompts cannot be measured without them."""
    log.info("asking the environment service for its tools")
    while True:
        link = node.connect("environment", address)
        try:
            with calling():
                found = await EnvironmentStub(link.channel).Describe(pb.DescribeRequest(), timeout=10)
            return {place: json.loads(text) for place, text in found.tools_json.items()}
        except PeerError as error:
            if not error.lost:
                raise
            await asyncio.sleep(0.5)
        finally:
            await link.close()


async def find_sandboxes(node: Node, router: Router) -> None:
    """A sandbox may call nobody, so it cannot register. Each name stands for any number of them."""
    links: dict[str, Link] = {}
    addresses: dict[str, set[str]] = {}

    async def healthy(address: str) -> bool:
        if address not in links or node.is_outdated(links[address]):
            links[address] = node.connect("sandbox", address)
        with contextlib.suppress(PeerError), calling():
            check = HealthCheckRequest(service="kuberl.v1.Sandbox")
            answer = await HealthStub(links[address].channel).Check(check, timeout=20)  # type: ignore[attr-defined]
            return bool(answer.status == HealthCheckResponse.SERVING)
        return False

    while True:
        for name in node.placement.sandboxes:
            host, _, port = name.rpartition(":")
            with contextlib.suppress(socket.gaierror):  # what it stood for before will do
                found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
                addresses[name] = {join_address(str(each[4][0]), int(port)) for each in found}
        known = sorted(set().union(*addresses.values()))
        for gone in links.keys() - known:
            await links.pop(gone).close()
        sound = await asyncio.gather(*map(healthy, known))
        members = [Member(id=each, role="sandbox", address=each) for each, ok in zip(known, sound, strict=True) if ok]
        await router.keep_only(members)
        for member in members:
            router.heard_from(member)
        await asyncio.sleep(1)
