"""Watching a launched job's processes: starting them again when they die or freeze, and stopping them all."""

import asyncio
import contextlib
import json
import signal
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import aiohttp

from kuberl import restarts
from kuberl.errors import InputError, JobError
from kuberl.launch.local import LocalJob
from kuberl.launch.process import Process as LocalProcess
from kuberl.launch.spread import RemoteProcess, SpreadJob
from kuberl.mesh.client import Link, PeerError, calling, connect
from kuberl.mesh.waiting import first_of
from kuberl.restarts import Cause, Exit, Verdict
from kuberl.runs import files
from kuberl.runs.folder import RunFolder
from kuberl.v1.coordinator_pb2 import JobStatus, StatusRequest
from kuberl.v1.coordinator_pb2_grpc import CoordinatorStub

# Restarts of one process with no step in between.
MAX_RESTARTS = 5
DRAIN_SECONDS = 5

Process = LocalProcess | RemoteProcess


class Display(Protocol):
    def note(self, text: str) -> None: ...

    def show(self, status: JobStatus | None) -> None: ...


class Supervisor:
    def __init__(self, job: LocalJob | SpreadJob, run: RunFolder, progress: Display, inherit: Sequence[int]) -> None:
        self._job = job
        self._run = run
        self._progress = progress
        self._inherit = inherit
        self._coordinator = job.processes[0]
        self._signals = 0
        self._complete = False
        self._last_turn = time.monotonic()
        self._crashes: Counter[str] = Counter()
        self._step = self._rows_left_out = self._wanted = 0
        self._live: dict[str, Any] = {"activity": "starting", "steps": 0, "restarts": 0, "last_restart": None}
        self._ever_ready: set[str] = set()
        self._last_answer: dict[str, float] = {}  # of those that have been ready since their latest start
        self._last_work: dict[str, tuple[float, float]] = {}  # CPU seconds, and when they last rose
        self._ended: dict[str, tuple[float, str]] = {}  # when it was found dead or frozen, and why
        self._listed: list[dict[str, Any]] | None = None
        self._draining: dict[str, float] = {}  # replicas that were scaled away, each with its deadline to exit

    async def run(self) -> bool:
        """Returns whether the job is complete, as opposed to interrupted. No process outlives this."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._interrupt)
        try:
            self._start(self._job.processes)
            await first_of(self._supervise(), self._probe(), self._report())
            if not self._complete:
                await self._wind_down()
        finally:
            await self._job.close()
            self._write_processes()
            self._write_live()
            self._progress.show(None)
        return self._complete

    def _interrupt(self) -> None:
        self._signals += 1

    async def _supervise(self) -> None:
        while not (self._signals or self._job.told_to_stop):
            self._write_processes()
            self._follow_scale()
            self._excuse_own_pause()
            for process in [each for each in self._job.processes if each.name in self._draining]:
                self._retire(process)
            if self._coordinator.status() == 0:
                self._complete = True
                return
            # The trainer's ranks live and die together.
            ranks = [each for each in self._job.processes if each.role == "trainer"]
            others = [[each] for each in self._job.processes if each not in ranks and each.name not in self._draining]
            for gang in filter(None, [*others, ranks]):
                exits = [found for process in gang if (found := self._exit_of(process))]
                if verdict := restarts.judge(exits, len(gang) - len(exits), self._crashes[gang[0].name], MAX_RESTARTS):
                    self._carry_out(verdict, gang)
            await asyncio.sleep(0.1)

    def _excuse_own_pause(self) -> None:
        """While the launcher is stopped, as by Ctrl-Z, it asks nothing. That time is nobody's silence."""
        now = time.monotonic()
        if (pause := now - self._last_turn) > 1:
            self._last_answer = {name: min(last + pause, now) for name, last in self._last_answer.items()}
            self._last_work.clear()
        self._last_turn = now

    def _exit_of(self, process: Process) -> Exit | None:
        name = process.name
        status = process.status()
        now = time.monotonic()
        if status == 0:
            return None  # the coordinator has told it that the job is over
        if name not in self._last_answer and process.has_been_ready():
            self._note_ready(name)
        if name not in self._ended and (reason := self._freeze_reason(process) if status is None else process.error()):
            self._ended[name] = (now, reason)
        if name not in self._ended:
            return None
        return Exit(name, status, process.message(), now - self._ended[name][0], was_ready=name in self._ever_ready)

    def _note_ready(self, name: str) -> None:
        self._ever_ready.add(name)
        self._last_answer[name] = time.monotonic()

    def _freeze_reason(self, process: Process) -> str | None:
        """None unless the process is frozen."""
        now = self._last_turn  # not the present, since the launcher may have been stopped within this turn
        silent = now - self._last_answer.get(process.name, now)
        # While it starts, only a stopped process is sure to be frozen: one that waits for a download is idle too.
        if silent <= 1 and (process.name in self._last_answer or not process.is_stopped()):
            self._last_work.pop(process.name, None)
            return None
        used = process.cpu_seconds()
        if used != self._last_work.get(process.name, (-1, now))[0]:
            self._last_work[process.name] = (used, now)
        idle = now - self._last_work[process.name][1]
        return f"it has not answered for {max(silent, idle):.0f} s" if restarts.is_frozen(silent, idle) else None

    def _follow_scale(self) -> None:
        # A request waits while replicas drain, since their names and GPUs are not yet free.
        if self._draining or not self._run.scale_request.exists():
            return
        try:
            wanted, *role = self._run.scale_request.read_text().split()
            self._scale(int(wanted), *role)
        except InputError as refusal:
            files.replace(self._run.scale_refusal, str(refusal).encode())
        except FileNotFoundError:
            return
        self._run.scale_request.unlink(missing_ok=True)

    def _scale(self, of_each: int, role: str = "rollout") -> None:
        replicas = [process for process in self._job.processes if process.role == role]
        wanted = of_each * (self._job.teachers if role == "teacher" else 1)
        self._start(self._job.add_replicas(role, range(len(replicas), wanted)))
        for process in replicas[wanted:]:
            process.terminate()
            self._draining[process.name] = time.monotonic() + DRAIN_SECONDS
        self._progress.note(f"Scaling from {len(replicas)} to {wanted} {role} replicas")

    def _autoscale(self, wanted: int) -> None:
        self._wanted = wanted
        try:
            if wanted:
                self._scale(wanted)
        except InputError as refusal:
            self._progress.note(f"Not scaling to {wanted} rollout replicas: {refusal}")

    def _retire(self, process: Process) -> None:
        if process.status() is not None or time.monotonic() > self._draining[process.name]:
            process.kill()
            self._job.remove(process.name)
            del self._draining[process.name]
            self._last_answer.pop(process.name, None)

    def _carry_out(self, verdict: Verdict, gang: Sequence[Process]) -> None:
        blamed = next(process for process in gang if process.name == verdict.blamed.name)
        reason = self._ended[blamed.name][1]
        if verdict.action == "fail":
            raise (InputError if verdict.blamed.cause is Cause.INVALID_INPUT else JobError)(reason)
        if verdict.action != "restart":
            how = "failed to start" if verdict.action == "fail to start" else "keeps failing"
            raise JobError(f"{blamed.name} {how}: {reason}\nIts log is {blamed.log}")
        self._crashes[gang[0].name] = verdict.crashes
        self._progress.note(f"Restarting {blamed.name}: {reason}")
        self._live |= {"restarts": self._live["restarts"] + 1, "last_restart": f"{blamed.name}: {reason}"}
        for process in gang:
            process.kill()
            for notes in (self._last_answer, self._last_work, self._ended):
                notes.pop(process.name, None)
        self._start(gang)

    def _start(self, processes: Sequence[Process]) -> None:
        gang = uuid.uuid4().hex
        for process in processes:
            process.start(gang, self._inherit)
        self._write_processes()

    def _write_processes(self) -> None:
        listed = [
            {"role": each.role, "index": each.rank, "pid": each.pid, "metrics_url": each.url("metrics")}
            for each in self._job.processes
            if each.pid
        ]
        if listed != self._listed:
            with contextlib.suppress(OSError):  # a service will say what is wrong with the disk
                files.replace(self._run.local / "processes.json", json.dumps(listed, indent=2).encode() + b"\n")
                self._listed = listed

    def _write_live(self) -> None:
        """For `kuberl status`, which has no key with which to ask the coordinator."""
        with contextlib.suppress(OSError):  # not synced to the disk, since it is written so often
            (staged := self._run.live.with_suffix(".new")).write_text(json.dumps(self._live | {"time": time.time()}))
            staged.replace(self._run.live)

    async def _probe(self) -> None:
        async def ask(process: Process) -> None:
            pid = process.pid
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with session.get(process.url("readyz")) as response:
                    if response.ok and process.pid == pid:
                        self._note_ready(process.name)

        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(2)) as session:
            while True:
                await asyncio.gather(*(ask(process) for process in self._job.processes if process.pid))
                await asyncio.sleep(0.5)

    async def _report(self) -> None:
        link: Link | None = None
        address = ""
        try:
            while True:
                # On a cluster the coordinator may have no node yet, or get another.
                if self._job.coordinator_address not in ("", address):
                    if link:
                        await link.close()
                    link = connect(self._job.observer, "coordinator", address := self._job.coordinator_address)
                status = None
                with contextlib.suppress(PeerError), calling():
                    status = await CoordinatorStub(link.channel).Status(StatusRequest(), timeout=2) if link else None
                # Finding the row that caused the crashes is progress too.
                if status and (status.step > self._step or status.rows_left_out > self._rows_left_out):
                    self._crashes.clear()
                if status:
                    self._step = max(status.step, self._step)
                    self._rows_left_out = status.rows_left_out
                if status and not self._draining and status.wanted_rollouts != self._wanted:
                    self._autoscale(status.wanted_rollouts)
                self._live["activity"] = status.activity if status else "waiting for coordinator"
                self._live["steps"] = status.steps if status else self._live["steps"]
                self._write_live()
                await asyncio.to_thread(self._progress.show, status)  # an object store may keep it waiting
                await asyncio.sleep(0.5)
        finally:
            if link:
                await link.close()

    async def _wind_down(self) -> None:
        if self._coordinator.name not in self._last_answer:
            return
        self._progress.note(
            "Stopping after a checkpoint. Interrupt again to stop now; no finished step is lost either way."
        )
        self._coordinator.terminate()
        deadline = time.monotonic() + self._job.stop_seconds + 5
        while self._coordinator.status() is None and self._signals < 2 and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
