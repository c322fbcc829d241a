"""Reaching the environment and the sandboxes by their addresses, without waiting for a heartbeat."""

import asyncio
import contextlib
import json
import logging
import socket

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kuberl.chat.calls import ToolSchema
from kuberl.coordinator.state import JobState
from kuberl.mesh.client import Link, PeerError, calling
from kuberl.mesh.node import Node, join_address
from kuberl.v1.coordinator_pb2 import Member
from kuberl.v1.environment_pb2 import DescribeRequest
from kuberl.v1.environment_pb2_grpc import EnvironmentStub

log = logging.getLogger(__name__)


async def describe_tools(node: Node, address: str) -> dict[str, list[ToolSchema]]:
    """Waits for the environment service, which alone loads users' tools. Prompts cannot be measured without them."""
    log.info("asking the environment service for its tools")
    while True:
        link = node.connect("environment", address)
        try:
            with calling():
                found = await EnvironmentStub(link.channel).Describe(DescribeRequest(), timeout=10)
            return {place: json.loads(text) for place, text in found.tools_json.items()}
        except PeerError as error:
            if not error.lost:
                raise
            await asyncio.sleep(0.5)
        finally:
            await link.close()


async def find_sandboxes(node: Node, state: JobState) -> None:
    """A sandbox may call nobody, so it cannot register. Each name may resolve to several sandboxes."""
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
            with contextlib.suppress(socket.gaierror):  # keep the last known addresses
                found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
                addresses[name] = {join_address(str(each[4][0]), int(port)) for each in found}
        known = sorted(set().union(*addresses.values()))
        for gone in links.keys() - known:
            await links.pop(gone).close()
        answers = zip(known, await asyncio.gather(*map(healthy, known)), strict=True)
        state.sandboxes = [Member(id=each, role="sandbox", address=each) for each, ok in answers if ok]
        await asyncio.sleep(1)
