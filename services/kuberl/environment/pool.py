"""The workers of one replica. One that dies, stands still or runs abandoned code is replaced."""

import asyncio
import contextlib
import itertools
import logging
import socket
import time
from dataclasses import dataclass, field

import grpc

from kuberl import forkserver
from kuberl.environment import worker
from kuberl.environment.session import CLOSE_SECONDS
from kuberl.errors import InputError, JobError
from kuberl.executions import Waits
from kuberl.mesh.guard import RefusedError
from kuberl.mesh.waiting import Changes, first_of
from kuberl.telemetry import logs
from kuberl.v1.environment_pb2 import Outcome
from kuberl.v1.lease_pb2 import Lease

log = logging.getLogger(__name__)

# A worker that is silent for longer gets no new episodes, and the time counts against none of its own.
STALL_SECONDS = 0.5 + worker.BEAT_SECONDS
# After this long it is killed, and its episodes start over.
STUCK_SECONDS = 120.0
# How long a worker may run code for episodes that have ended.
ABANDONED_SECONDS = 10.0
_EXIT_SECONDS = 2


@dataclass(eq=False)
class Placed:
    """An episode's session, as the service knows it."""

    worker: "Worker"
    lease: str
    group: int  # the seed that its group shares
    waits: Waits = field(default_factory=Waits)
    stalled: float = 0.0  # seconds

    def delay(self) -> float:
        return self.waits.seconds() + self.stalled + self.worker.shared_stall()

    async def close(self) -> None:
        del self.worker.sessions[self.lease]
        closing = self.worker.send(Lease(id=self.lease))
        # A worker that stands still closes it when it goes on.
        if not self.worker.stall():
            await asyncio.wait([closing], timeout=CLOSE_SECONDS + 1)


class Worker:
    """The service's end of a worker process."""

    def __init__(self, channel: forkserver.Channel, lifeline: socket.socket) -> None:
        self.sessions: dict[str, Placed] = {}
        self.retired = False  # it gets no more episodes, and is killed after its last
        self._channel = channel
        self._lifeline = lifeline
        self._calls: dict[int, asyncio.Future[Outcome | RefusedError]] = {}
        self._keys = itertools.count()
        self._heard = time.monotonic()
        self._has_ended = False

    async def loaded(self) -> worker.Loaded:
        try:
            said: worker.Loaded | str = await self._channel.receive()
        except (EOFError, OSError):
            raise JobError("an environment worker died as it loaded your code; it may lack memory") from None
        if isinstance(said, str):
            raise InputError(said)
        self._heard = time.monotonic()
        return said

    def send(self, request: worker.Request) -> asyncio.Future[Outcome | RefusedError]:
        """Cancelling the future cancels the call."""

        def forget(done: asyncio.Future[Outcome | RefusedError]) -> None:
            if self._calls.pop(key, None) and done.cancelled() and not self._has_ended:
                self._channel.send(worker.Cancel(key))

        future = self._calls[key := next(self._keys)] = asyncio.get_running_loop().create_future()
        future.add_done_callback(forget)
        if self._has_ended:
            future.set_result(_crashed())
        else:
            self._channel.send(worker.Call(key, request, logs.EPISODE.get()))
        return future

    async def call(self, request: worker.Request) -> Outcome:
        if isinstance(answer := await self.send(request), RefusedError):
            raise answer
        return answer

    def stall(self) -> float:
        """For how many seconds it has now stood still."""
        return silence if (silence := time.monotonic() - self._heard) > STALL_SECONDS else 0.0

    def shared_stall(self) -> float:
        """The same, unless it has one episode, which must then be the cause."""
        return self.stall() if len(self.sessions) > 1 and not self._has_ended else 0.0

    async def listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                match await self._channel.receive():
                    case worker.Done(key, outcome) if key in self._calls and not self._calls[key].done():
                        self._calls[key].set_result(outcome if isinstance(outcome, Outcome) else RefusedError(*outcome))
                    case worker.Waiting(lease, waiting) if lease in self.sessions:
                        self.sessions[lease].waits(waiting)
                    case worker.Beat(abandoned_seconds):
                        self._note_beat(abandoned_seconds)
        if not self._has_ended:
            log.warning("a worker has died; its %d episodes start over", len(self.sessions))

    async def watch(self) -> None:
        """Returns when the worker should be killed."""
        silent = 0.0
        while silent < (STUCK_SECONDS if self.sessions else ABANDONED_SECONDS):
            # By ticks, so that time in which this process itself stood still is not counted.
            await asyncio.sleep(worker.BEAT_SECONDS)
            silent = silent + worker.BEAT_SECONDS if self.stall() else 0.0
            if self.retired and not self.sessions and not self._calls:
                return
        log.warning(
            "users' code has blocked a worker for %.0f s; its %d episodes start over", silent, len(self.sessions)
        )

    def kill(self) -> None:
        """With all that it has started."""
        self._has_ended = True
        self._lifeline.close()
        self._channel.close()
        for future in self._calls.values():
            if not future.done():
                future.set_result(_crashed())

    def _note_beat(self, abandoned_seconds: float) -> None:
        if (seconds := self.shared_stall()) > 2:
            message = "users' code held up a worker's %d episodes for %.0f s; raise environment.workers to hold fewer"
            log.warning(message, len(self.sessions), seconds)
        for session in self.sessions.values() if seconds else ():
            session.stalled += seconds
        self._heard = time.monotonic()
        if abandoned_seconds > ABANDONED_SECONDS and not self.retired:
            log.warning("users' code still runs for an episode that has ended, so its worker is replaced")
            self.retired = True


def _crashed() -> Outcome:
    return Outcome(error="the process that ran its code died, or was killed since it stood still", crashed=True)


class Pool:
    def __init__(self, given: worker.WorkerSetup) -> None:
        self._given = given
        self._workers: list[Worker] = []
        self._changes = Changes()
        self.tools_json: dict[str, str] = {}

    async def start(self) -> None:
        """Raises InputError if users' code does not load."""
        self._context = await asyncio.to_thread(forkserver.context, worker.__name__)
        await self._start_worker(0)
        others = map(self._start_worker, range(1, self._given.spec.environment.workers))
        for result in await asyncio.gather(*others, return_exceptions=True):
            if isinstance(result, InputError):  # as when the code takes a port as it is imported
                log.warning("your code loads in one worker but not in another; set environment.workers: %s", result)
            elif isinstance(result, BaseException):
                raise result

    async def keep(self) -> None:
        """Raises if a worker cannot be replaced."""
        await first_of(*(self._keep(index, first) for index, first in enumerate(self._workers)))

    async def choose(self, group: int) -> Worker:
        """A group keeps to half of the workers, so that a row which blocks or kills its own leaves the rest."""
        if not await self._changes.until(lambda: self._workers, STUCK_SECONDS):
            raise RefusedError(grpc.StatusCode.UNAVAILABLE, "this replica has no worker")
        used = [each for each in self._workers if any(session.group == group for session in each.sessions.values())]
        has_its_share = len(used) >= max(self._given.spec.environment.workers // 2, 1)

        def rank(each: Worker) -> tuple[bool, bool, bool, int]:
            return bool(each.stall()), each.retired, has_its_share and each not in used, len(each.sessions)

        return min(self._workers, key=rank)

    def close(self) -> None:
        for each in self._workers:
            each.kill()

    async def _keep(self, index: int, current: Worker) -> None:
        """A retired worker ends its episodes beside its successor, which is not replaced before that."""
        before: asyncio.Task[None] | None = None
        while True:
            life = asyncio.create_task(self._run(current))
            while not (life.done() or (current.retired and (before is None or before.done()))):
                await asyncio.wait([life], timeout=1)
            before = before if life.done() else life
            try:
                current = await self._start_worker(index)
            except InputError:
                # The code may take something as it loads, such as a port, that the last worker has yet to give up.
                await asyncio.wait([life])
                await asyncio.sleep(_EXIT_SECONDS)
                current = await self._start_worker(index)

    async def _run(self, current: Worker) -> None:
        await first_of(current.listen(), current.watch())
        self._workers.remove(current)
        current.kill()

    async def _start_worker(self, index: int) -> Worker:
        ours, theirs = socket.socketpair()
        held, lifeline = socket.socketpair()
        started = Worker(await forkserver.Channel.open(ours), held)
        try:
            with theirs, lifeline:
                process = self._context.Process(target=worker.main, args=(theirs, lifeline, self._given, index))
                await asyncio.to_thread(process.start)
            self.tools_json = (await started.loaded()).tools_json
        except BaseException:
            started.kill()
            raise
        self._workers.append(started)
        self._changes.notify()
        return started
