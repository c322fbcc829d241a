"""A worker process: it runs the groups that the coordinator sends, and reports their episodes as they end."""

import asyncio
import gc
import os
import socket
import traceback
from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kuberl.chat.template import Chat
from kuberl.episodes import Episode
from kuberl.errors import JobError
from kuberl.forkserver import Channel
from kuberl.mesh.node import Node, Placement
from kuberl.mesh.waiting import Changes, first_of
from kuberl.runner.groups import GroupRunner
from kuberl.runner.interface import GroupRequest, Setup
from kuberl.spec.model import Model
from kuberl.telemetry import logs
from kuberl.v1.coordinator_pb2 import Member

# The longest wait between reports. The end of a group is reported at once.
REPORT_SECONDS = 0.25


class Run(NamedTuple):
    key: int
    request: GroupRequest


class Cancel(NamedTuple):
    key: int


class Follow(NamedTuple):
    heard: list[bytes]  # the members that have sent a heartbeat
    gone: set[str]
    step: int | None  # for logs


@dataclass
class Report:
    episodes: list[tuple[int, Episode]] = field(default_factory=list)  # each with its group's key
    phases: Counter[str] = field(default_factory=Counter)
    busy_replicas: set[str] = field(default_factory=set)
    error: Exception | None = None


@dataclass(frozen=True)
class WorkerSetup:
    setup: Setup
    model: Model  # for the tokenizer and the chat template
    placement: Placement
    incarnation: int
    log_fields: dict[str, Any]
    json_logs: bool


class Worker:
    def __init__(self, channel: Channel, given: WorkerSetup, index: int) -> None:
        node = Node(given.placement)
        node.claim(given.incarnation)
        self._channel = channel
        self._runner = GroupRunner(node, given.setup, Chat(given.model), self._note_phases, index)
        self._groups: dict[int, asyncio.Task[None]] = {}
        self._report = Report()
        self._urgent = False
        self._changes = Changes()

    async def run(self) -> None:
        await self._runner.start()
        await first_of(self._take_requests(), self._send_reports())

    async def _take_requests(self) -> None:
        members: dict[str, Member] = {}
        while True:
            match await self._channel.receive():
                case Run(key, request):
                    self._groups[key] = asyncio.create_task(self._run_group(key, request))
                case Cancel(key) if key in self._groups:
                    self._groups.pop(key).cancel()
                case Follow(heard, gone, step):
                    members |= {member.id: member for member in map(Member.FromString, heard)}
                    members = {name: member for name, member in members.items() if name not in gone}
                    logs.FIELDS["step"] = step
                    await self._runner.follow(list(members.values()))

    async def _run_group(self, key: int, request: GroupRequest) -> None:
        async def keep(episode: Awaitable[Episode]) -> None:
            ended = await episode
            self._report.episodes.append((key, ended))

        try:
            await asyncio.gather(*map(keep, self._runner.episodes(request)))
        except Exception as error:
            self._report.error = _sendable(error)
        self._groups.pop(key, None)
        self._report_now()

    def _note_phases(self, phases: Counter[str]) -> None:
        if not self._report.phases.total():
            self._report_now()
        self._report.phases = phases

    def _report_now(self) -> None:
        self._urgent = True
        self._changes.notify()

    async def _send_reports(self) -> None:
        while True:
            self._report.busy_replicas = self._runner.busy_replicas()
            self._channel.send(self._report)
            self._report = Report(phases=self._report.phases)
            self._urgent = False
            await self._changes.until(lambda: self._urgent, REPORT_SECONDS)


def _sendable(error: Exception) -> Exception:
    """Not every exception can be pickled."""
    return error if isinstance(error, JobError) else RuntimeError("".join(traceback.format_exception(error)))


def main(end: socket.socket, given: WorkerSetup, index: int) -> None:
    async def serve() -> None:
        channel = await Channel.open(end)
        try:
            worker = Worker(channel, given, index)
            gc.freeze()
            gc.set_threshold(50_000, 20, 20)
            await worker.run()
        except (EOFError, ConnectionError):
            pass  # the coordinator has gone
        except Exception as error:
            channel.send(Report(error=_sendable(error)))

    logs.FIELDS.update(given.log_fields, worker=index)
    logs.configure("kuberl", as_json=given.json_logs)
    asyncio.new_event_loop().run_until_complete(serve())
    os._exit(0)
