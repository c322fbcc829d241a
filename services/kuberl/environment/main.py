"""The environment service. Users' code runs in its workers."""

import os
from collections.abc import Awaitable
from pathlib import Path

from kuberl.environment.pool import Placed, Pool
from kuberl.environment.worker import WorkerSetup
from kuberl.episodes import TOOL_ERROR
from kuberl.mesh.guard import Context
from kuberl.mesh.leases import Leases
from kuberl.mesh.node import Node
from kuberl.mesh.tunnel import Tunnels
from kuberl.mesh.waiting import first_of
from kuberl.spec.job import JobSpec
from kuberl.telemetry import logs, metrics
from kuberl.v1 import environment_pb2 as pb
from kuberl.v1.environment_pb2_grpc import EnvironmentServicer, add_EnvironmentServicer_to_server
from kuberl.v1.lease_pb2 import Lease


class EnvironmentService(EnvironmentServicer):
    def __init__(self, pool: Pool, tunnels: Tunnels) -> None:
        self._pool = pool
        self._tunnels = tunnels
        self.sessions = Leases[Placed](Placed.close)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.Description:
        return pb.Description(tools_json=self._pool.tools_json)

    async def Open(self, request: pb.OpenSession, context: Context) -> pb.Outcome:
        worker = await self._pool.choose(request.seed)
        placed = Placed(worker, request.lease.id, request.seed)
        worker.sessions[request.lease.id] = self.sessions.add(request.lease, lambda: placed)
        return await worker.call(request)

    async def Renew(self, request: Lease, context: Context) -> Lease:
        return await self.sessions.renew(request)

    async def CallTool(self, request: pb.ToolRequest, context: Context) -> pb.Outcome:
        return await _measured(request.name, self.sessions.get(request.lease).worker.call(request))

    async def Step(self, request: pb.StepRequest, context: Context) -> pb.Outcome:
        return await _measured("(step)", self.sessions.get(request.lease).worker.call(request))

    async def RunAgent(self, request: pb.AgentRequest, context: Context) -> pb.Outcome:
        request.base_url = await self._tunnels.local_url(request.base_url)
        return await self.sessions.get(request.lease).worker.call(request)

    async def Finish(self, request: pb.FinishRequest, context: Context) -> pb.Outcome:
        return await self.sessions.get(request.lease).worker.call(request)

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
    identity = node.placement.identity
    pool = Pool(WorkerSetup(spec, manifest_folder, identity, dict(os.environ), dict(logs.FIELDS), logs.is_json()))
    tunnels = Tunnels(identity, "coordinator")
    try:
        await pool.start()
        service = EnvironmentService(pool, tunnels)
        add_EnvironmentServicer_to_server(service, node.server)
        await node.serve("kuberl.v1.Environment")
        await first_of(service.sessions.expire(), pool.keep(), node.heartbeats())
    finally:
        pool.close()
        await tunnels.close()
