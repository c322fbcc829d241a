"""The environment service."""

import asyncio
import json
from collections.abc import Awaitable, Mapping
from pathlib import Path

from kuberl.environment import catalogue
from kuberl.environment.catalogue import TaskCode
from kuberl.environment.session import Session
from kuberl.environment.threads import Stalls
from kuberl.episodes import TOOL_ERROR
from kuberl.executions import Sandbox, Waits
from kuberl.mesh.guard import Context
from kuberl.mesh.leases import Leases
from kuberl.mesh.node import Node
from kuberl.mesh.waiting import first_of
from kuberl.spec.job import JobSpec
from kuberl.telemetry import metrics
from kuberl.v1 import environment_pb2 as pb
from kuberl.v1.environment_pb2_grpc import EnvironmentServicer, add_EnvironmentServicer_to_server
from kuberl.v1.lease_pb2 import Lease


class EnvironmentService(EnvironmentServicer):
    def __init__(self, task_code: Mapping[str, TaskCode], identity: Path) -> None:
        self._task_code = task_code
        self._identity = identity
        self.sessions = Leases[Session](Session.close)
        self.stalls = Stalls()

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.Description:
        return pb.Description(tools_json={place: json.dumps(code.schemas) for place, code in self._task_code.items()})

    async def Open(self, request: pb.OpenSession, context: Context) -> pb.Outcome:
        place = request.sandbox
        waits = Waits()
        stalled = self.stalls.seconds()
        sandbox = (
            Sandbox(self._identity, place.address, place.lease, waits, asyncio.get_running_loop())
            if place.lease
            else None
        )

        def delay() -> float:
            return waits.seconds() + self.stalls.seconds() - stalled

        session = self.sessions.add(
            request.lease, lambda: Session(self._task_code[request.task], request, sandbox, delay)
        )
        return await session.reset(request.seed)

    async def Renew(self, request: Lease, context: Context) -> Lease:
        return await self.sessions.renew(request)

    async def CallTool(self, request: pb.ToolRequest, context: Context) -> pb.Outcome:
        session = self.sessions.get(request.lease)
        return await _measured(
            request.name, session.call_tool(request.name, request.arguments_json, request.messages_json)
        )

    async def Step(self, request: pb.StepRequest, context: Context) -> pb.Outcome:
        return await _measured("(step)", self.sessions.get(request.lease).step(request.reply, request.messages_json))

    async def RunAgent(self, request: pb.AgentRequest, context: Context) -> pb.Outcome:
        return await self.sessions.get(request.lease).run_agent(request.base_url, request.api_key)

    async def GetDelay(self, request: Lease, context: Context) -> pb.Delay:
        return pb.Delay(seconds=self.sessions.get(request.id).delay())


async def _measured(tool: str, call: Awaitable[pb.Outcome]) -> pb.Outcome:
    metrics.TOOL_CALLS.begin([tool], ("ok", "error"))
    with metrics.TOOL_SECONDS(tool).time():
        outcome = await call
    # What a tool raises is shown to the model in this form.
    metrics.TOOL_CALLS(tool, "error" if outcome.error or outcome.observation.startswith(TOOL_ERROR) else "ok").inc()
    return outcome


async def main(node: Node, spec: JobSpec, manifest_folder: Path) -> None:
    service = EnvironmentService(await catalogue.load(spec, manifest_folder), node.placement.identity)
    add_EnvironmentServicer_to_server(service, node.server)
    await node.serve("kuberl.v1.Environment")
    await first_of(service.sessions.expire(), service.stalls.watch(), node.heartbeats())
