"""A worker process: it loads users' code, and runs the sessions that the service gives it."""

import asyncio
import json
import logging
import multiprocessing
import os
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from kuberl.environment import catalogue, reaper, threads
from kuberl.environment.catalogue import TaskCode
from kuberl.environment.session import Session
from kuberl.errors import InputError
from kuberl.executions import Sandbox
from kuberl.forkserver import Channel
from kuberl.mesh.guard import RefusedError
from kuberl.mesh.tunnel import LOOPBACK
from kuberl.mesh.waiting import first_of
from kuberl.spec.job import JobSpec
from kuberl.telemetry import logs
from kuberl.v1 import environment_pb2 as pb
from kuberl.v1.lease_pb2 import Lease

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.2

# A Lease ends its session.
Request = pb.OpenSession | pb.ToolRequest | pb.StepRequest | pb.AgentRequest | pb.FinishRequest | Lease


@dataclass(frozen=True)
class WorkerSetup:
    spec: JobSpec
    folder: Path  # the manifest's
    identity: Path
    variables: dict[str, str]
    log_fields: dict[str, Any]
    json_logs: bool


class Call(NamedTuple):
    key: int
    request: Request
    episode: str  # for logs


class Cancel(NamedTuple):
    key: int


class Loaded(NamedTuple):
    tools_json: dict[str, str]  # by a task's place in the manifest


class Done(NamedTuple):
    key: int
    outcome: pb.Outcome | tuple[grpc.StatusCode, str]


class Waiting(NamedTuple):
    """A session's command has begun or ceased to wait for its turn in the sandbox."""

    lease: str
    waiting: bool


class Beat(NamedTuple):
    abandoned_seconds: float


class Worker:
    def __init__(self, channel: Channel, task_code: Mapping[str, TaskCode], identity: Path) -> None:
        self._channel = channel
        self._task_code = task_code
        self._identity = identity
        self._sessions: dict[str, Session] = {}
        self._calls: dict[int, asyncio.Task[None]] = {}

    async def take_calls(self) -> None:
        while True:
            match await self._channel.receive():
                case Call(key, _, _) as call:
                    self._calls[key] = asyncio.create_task(self._answer(call))
                case Cancel(key) if key in self._calls:
                    self._calls.pop(key).cancel()

    async def beat(self) -> None:
        while True:
            await threads.pause(BEAT_SECONDS)
            self._channel.send(Beat(threads.longest_abandoned()))

    async def _answer(self, call: Call) -> None:
        logs.EPISODE.set(call.episode)
        try:
            self._channel.send(Done(call.key, await self._run(call.request)))
        except RefusedError as refusal:
            self._channel.send(Done(call.key, (refusal.code, str(refusal))))
        except Exception as error:
            log.exception("a call failed")
            self._channel.send(Done(call.key, (grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}"[:2000])))
        finally:
            self._calls.pop(call.key, None)

    async def _run(self, request: Request) -> pb.Outcome:
        if isinstance(request, pb.OpenSession):
            session = self._sessions[request.lease.id] = self._open(request)
            return await session.reset(request.seed)
        if isinstance(request, Lease):
            if request.id in self._sessions:
                await self._sessions.pop(request.id).close()
            return pb.Outcome()
        session = self._sessions[request.lease]
        match request:
            case pb.ToolRequest():
                return await session.call_tool(request.name, request.arguments_json, request.messages_json)
            case pb.StepRequest():
                return await session.step(request.reply, request.messages_json)
            case pb.AgentRequest():
                return await session.run_agent(request.base_url, request.api_key)
            case pb.FinishRequest():
                return await session.finish(request.episode_json)

    def _open(self, request: pb.OpenSession) -> Session:
        def on_wait(waiting: bool) -> None:
            self._channel.send(Waiting(request.lease.id, waiting))

        place = request.sandbox
        loop = asyncio.get_running_loop()
        sandbox = Sandbox(self._identity, place.address, place.lease, on_wait, loop) if place.lease else None
        return Session(self._task_code[request.task], request, sandbox)


async def _serve(end: socket.socket, given: WorkerSetup) -> None:
    channel = await Channel.open(end)
    try:
        task_code = await catalogue.load(given.spec, given.folder)
    except InputError as error:
        channel.send(str(error))
        return
    channel.send(Loaded({place: json.dumps(code.schemas) for place, code in task_code.items()}))
    worker = Worker(channel, task_code, given.identity)
    await first_of(worker.take_calls(), worker.beat())


def main(end: socket.socket, lifeline: socket.socket, given: WorkerSetup, index: int) -> None:
    reaper.guard(lifeline.detach(), closing=(end.fileno(),))
    # The fork server has variables of its own, which users' commands must not inherit.
    os.environ.clear()
    os.environ.update(given.variables)
    # Agents reach the model on loopback, which must not go by a proxy.
    if (direct := os.environ.get("no_proxy") or os.environ.get("NO_PROXY")) != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{direct},{LOOPBACK}" if direct else LOOPBACK
    # Users' own pools should start as in any program, and not as this process did.
    multiprocessing.set_start_method(None, force=True)
    logs.FIELDS.update(given.log_fields, worker=index)
    logs.configure("kuberl", as_json=given.json_logs)
    # A worker is killed, which would lose what users' code has printed to a buffer.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        asyncio.new_event_loop().run_until_complete(_serve(end, given))
    except (EOFError, ConnectionError):
        pass  # the service has gone
    except Exception:
        log.exception("the worker failed")
    os._exit(0)
