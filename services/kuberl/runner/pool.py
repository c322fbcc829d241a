"""Running groups in worker processes. A worker that dies or freezes is replaced, and its open episodes run again."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import psutil

from kuberl import forkserver, restarts
from kuberl.episodes import Episode
from kuberl.errors import JobError
from kuberl.mesh.node import Node
from kuberl.mesh.waiting import Changes, first_of
from kuberl.runner import worker
from kuberl.runner.interface import GroupRequest, PhaseListener, Setup
from kuberl.runner.router import SUSPECT_LOSSES
from kuberl.samples import SampleBuilder
from kuberl.spec.model import Model
from kuberl.telemetry import logs
from kuberl.v1.coordinator_pb2 import Member

log = logging.getLogger(__name__)

# How long a worker may send no report. Its first may have to wait for a tokenizer's download.
FROZEN_SECONDS = restarts.FROZEN_SECONDS
START_SECONDS = 300
START_RETRIES = 5


@dataclass
class _OpenGroup:
    size: int
    episodes: dict[int, Episode] = field(default_factory=dict)
    returned: asyncio.Event = field(default_factory=asyncio.Event)  # it is complete, or its worker has gone


@dataclass
class _Worker:
    channel: forkserver.Channel
    groups: dict[int, _OpenGroup] = field(default_factory=dict)
    report: worker.Report = field(default_factory=worker.Report)
    reports: int = 0


class WorkerPool:
    def __init__(self, node: Node, setup: Setup, model: Model, listener: PhaseListener, count: int) -> None:
        self._given = worker.WorkerSetup(
            setup, model, node.placement, node.incarnation, dict(logs.FIELDS), logs.is_json()
        )
        self._listener = listener
        self._count = count
        self._workers: dict[int, _Worker] = {}
        self._members: dict[str, Member] = {}
        self._keys = itertools.count()
        self._keepers: list[asyncio.Task[None]] = []
        self._error: Exception | None = None
        self._changes = Changes()

    async def start(self) -> None:
        if self._count:
            self._context = await asyncio.to_thread(forkserver.context, worker.__name__)
        self._keepers = [asyncio.create_task(self._keep_running(index)) for index in range(self._count)]

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def follow(self, members: Sequence[Member]) -> None:
        before = self._members
        self._members = {member.id: member for member in members}
        heard = [member.SerializeToString() for member in members if before.get(member.id) is not member]
        gone = before.keys() - self._members.keys()
        for each in self._workers.values() if heard or gone else ():
            each.channel.send(worker.Follow(heard, gone, logs.FIELDS.get("step")))

    def busy_replicas(self) -> set[str]:
        return {name for each in self._workers.values() for name in each.report.busy_replicas}

    async def run(self, request: GroupRequest) -> list[Episode]:
        group = _OpenGroup(len(request.numbers))
        for _ in range(SUSPECT_LOSSES):
            await self._changes.until(lambda: self._error or len(self._workers) == self._count, None)
            if not self._error:
                missing = [number for number in request.numbers if number not in group.episodes]
                await self._send(dataclasses.replace(request, numbers=missing), group)
            if self._error:
                raise self._error
            if len(group.episodes) == group.size:
                break
        return [group.episodes.get(number) or _abandoned(request, number) for number in request.numbers]

    async def _send(self, request: GroupRequest, group: _OpenGroup) -> None:
        chosen = min(self._workers.values(), key=lambda each: len(each.groups))
        key = next(self._keys)
        group.returned.clear()
        chosen.groups[key] = group
        chosen.channel.send(worker.Run(key, request))
        try:
            await group.returned.wait()
        except asyncio.CancelledError:
            chosen.channel.send(worker.Cancel(key))
            raise
        finally:
            del chosen.groups[key]

    async def _keep_running(self, index: int) -> None:
        try:
            failed_starts = 0
            while failed_starts <= START_RETRIES:
                failed_starts = 0 if await self._run_process(index) else failed_starts + 1
            raise JobError(f"episode worker {index} was lost {failed_starts} times as it started; it may lack memory")
        except Exception as error:
            self._error = error
            self._changes.notify()

    async def _run_process(self, index: int) -> bool:
        """Returns when the worker is lost, with whether it had started. Raises an error that it reports."""
        ours, theirs = socket.socketpair()
        current = self._workers[index] = _Worker(await forkserver.Channel.open(ours))
        current.channel.send(worker.Follow([each.SerializeToString() for each in self._members.values()], set(), None))
        self._changes.notify()
        process = self._context.Process(target=worker.main, args=(theirs, self._given, index))
        try:
            with theirs:
                await asyncio.to_thread(process.start)
            log.info("worker %d is process %d", index, process.pid)
            try:
                await first_of(self._take_reports(current), _watch_for_idleness(current, process.pid))
            except (EOFError, OSError) as error:
                how = "has frozen" if isinstance(error, TimeoutError) else "has died"
                log.warning("worker %d %s; the open episodes of %d groups run again", index, how, len(current.groups))
            finally:
                process.kill()
        finally:
            del self._workers[index]
            current.channel.close()
            for group in current.groups.values():
                group.returned.set()
        await asyncio.to_thread(process.join)  # its port is free only now
        return current.reports > 0

    async def _take_reports(self, current: _Worker) -> None:
        while True:
            async with asyncio.timeout(FROZEN_SECONDS if current.reports else START_SECONDS):
                current.report = await current.channel.receive()
            current.reports += 1
            if current.report.error:
                raise current.report.error
            for key, episode in current.report.episodes:
                if group := current.groups.get(key):
                    group.episodes[episode.number] = episode
                    if len(group.episodes) == group.size:
                        group.returned.set()
            self._listener(sum((each.report.phases for each in self._workers.values()), Counter[str]()))


async def _watch_for_idleness(current: _Worker, pid: int | None) -> None:
    """Raises once a worker has sent nothing and used no CPU for a while, which shows a freeze sooner."""
    before = None
    idle = 0
    while not restarts.is_frozen(0, idle):
        await asyncio.sleep(1)
        with contextlib.suppress(psutil.Error):
            now = (current.reports, psutil.Process(pid).cpu_times()[:2])
            idle = idle + 1 if current.reports and now == before else 0
            before = now
    raise TimeoutError


def _abandoned(request: GroupRequest, number: int) -> Episode:
    row = request.row
    episode = Episode(request.group, number, [SampleBuilder().build()], row.messages, "error", None)
    return dataclasses.replace(episode, error=f"{row.where}: episode workers died", killed="episode worker")
