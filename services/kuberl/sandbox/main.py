"""The sandbox service. It calls nobody and reads no manifest: each lease brings its own limits."""

import asyncio
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from kuberl.mesh.guard import Context, RefusedError
from kuberl.mesh.leases import Leases
from kuberl.mesh.node import Node
from kuberl.mesh.waiting import first_of
from kuberl.sandbox import usage
from kuberl.sandbox.launcher import Execution
from kuberl.sandbox.runner import Runner
from kuberl.telemetry import metrics
from kuberl.v1.lease_pb2 import Lease
from kuberl.v1.sandbox_pb2 import ExecutePart, Limits, OpenFolder, OutputPart
from kuberl.v1.sandbox_pb2_grpc import SandboxServicer, add_SandboxServicer_to_server

# The one variable that a shell command gets. Without it, Python does not find its own packages.
_WITH_PATH = 'export PATH=$1:/usr/bin:/bin; command=$2; shift 2; eval "$command"'


@dataclass
class _Folder:
    path: str
    limits: Limits
    # Limits one episode's concurrent commands, so that it cannot starve the others.
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))
    calls: set[asyncio.Task[Any]] = field(default_factory=set)


class SandboxService(SandboxServicer):
    def __init__(self, runner: Runner, at_once: int) -> None:
        self._runner = runner
        self._turns = asyncio.Semaphore(at_once)
        self.leases = Leases[_Folder](self._free)
        metrics.SANDBOX_FOLDERS().set_function(lambda: len(self.leases))

    async def Open(self, request: OpenFolder, context: Context) -> Lease:
        self.leases.add(request.lease, lambda: _Folder(tempfile.mkdtemp(dir=self._runner.root), request.limits))
        return request.lease

    async def Renew(self, request: Lease, context: Context) -> Lease:
        return await self.leases.renew(request)

    async def Execute(
        self, request_iterator: AsyncIterator[ExecutePart], context: Context
    ) -> AsyncIterator[OutputPart]:
        parts = aiter(request_iterator)
        command = (await anext(parts)).command
        if not command.argv:
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, "there is no command")
        folder = self.leases.get(command.lease)
        # A task of its own, which the end of the lease can cancel wherever this call stands.
        output: asyncio.Queue[OutputPart | None] = asyncio.Queue()  # the limit on output bounds it
        running = asyncio.create_task(self._run(folder, command, (part.stdin async for part in parts), output))
        folder.calls.add(running)
        running.add_done_callback(folder.calls.discard)
        running.add_done_callback(lambda _: output.put_nowait(None))
        try:
            while part := await output.get():
                yield part
            if running.cancelled():
                raise RefusedError(grpc.StatusCode.NOT_FOUND, "the lease has ended")
            running.result()
        finally:
            if not running.cancelling():
                running.cancel()

    async def _run(
        self, folder: _Folder, command: Any, stdin: AsyncIterator[bytes], output: asyncio.Queue[OutputPart | None]
    ) -> None:
        limits = folder.limits
        async with nullcontext() if command.shares_turn else self._turn(folder, output):
            path = tempfile.mkdtemp(dir=self._runner.root) if command.scratch else folder.path
            # Only the code reward sets output_bytes, and with it both limits are its own.
            seconds = (
                command.seconds if command.output_bytes else min(command.seconds or limits.seconds, limits.seconds)
            )
            bounds = (seconds, limits.memory_bytes, limits.processes, limits.disk_bytes)
            execution = Execution(_resolved(list(command.argv)), dict(command.files), path, *bounds)
            try:
                async with aclosing(
                    self._runner.execute(execution, stdin, command.output_bytes or limits.output_bytes)
                ) as parts:
                    async for part in parts:
                        output.put_nowait(part)
            finally:
                if command.scratch:
                    await asyncio.to_thread(usage.remove, path)

    @asynccontextmanager
    async def _turn(self, folder: _Folder, output: asyncio.Queue[OutputPart | None]) -> AsyncIterator[None]:
        """Tells the caller of a wait, so that the wait does not count against the episode's time."""
        async with folder.turns:
            if waits := self._turns.locked():
                output.put_nowait(OutputPart(waiting=True))
            async with self._turns:
                if waits:
                    output.put_nowait(OutputPart(waiting=False))
                yield

    async def _free(self, folder: _Folder) -> None:
        for call in folder.calls:
            if not call.cancelling():
                call.cancel()
        await asyncio.gather(*folder.calls, return_exceptions=True)
        await asyncio.to_thread(usage.remove, folder.path)


def _resolved(argv: list[str]) -> list[str]:
    if argv[0] in ("python", "python3"):
        return [sys.executable, "-X", "utf8", *argv[1:]]
    if argv[:2] == ["sh", "-c"] and len(argv) == 3:
        return ["/bin/sh", "-c", _WITH_PATH, "sh", str(Path(sys.executable).parent), argv[2]]
    return argv


async def main(node: Node, cores: int, *, confined: bool) -> None:
    async def until_stopped() -> None:
        while not await node.changes.until(lambda: node.stopping, 60):
            pass

    runner = Runner(confined=confined)
    try:
        await runner.start()
        # Limits are in wall-clock time, so executions must not crowd one another much.
        service = SandboxService(runner, at_once=max(4, 2 * cores))
        add_SandboxServicer_to_server(service, node.server)
        await node.serve("kuberl.v1.Sandbox")
        await first_of(service.leases.expire(), runner.watch(), until_stopped())
    finally:
        await runner.close()
