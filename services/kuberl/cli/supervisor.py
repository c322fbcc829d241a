"""Watching a local job's processes: starting them again when they die or freeze, and stopping them all."""

import asyncio
import contextlib
import json
import signal
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

import aiohttp

from kuberl.cli.processes import LocalJob, Process
from kuberl.cli.progress import Progress
from kuberl.cli.serve import STOP_SECONDS
from kuberl.errors import STOPPED, InputError, JobError
from kuberl.mesh.client import PeerError, calling, connect
from kuberl.mesh.waiting import first_of
from kuberl.runs import files
from kuberl.runs.folder import RunFolder
from kuberl.v1.coordinator_pb2 import StatusRequest
from kuberl.v1.coordinator_pb2_grpc import CoordinatorStub

# Restarts of one process with no step in between.
MAX_RESTARTS = 5
# How long a process may leave its probe unanswered: if it does nothing at all meanwhile, and if it is busy.
FROZEN_SECONDS, BUSY_SECONDS = 6, 60
DRAIN_SECONDS = 5


class Supervisor:
    def __init__(self, job: LocalJob, run: RunFolder, progress: Progress, inherit: Sequence[int]) -> None:
        self._job, self._run, self._progress, self._inherit = job, run, progress, inherit
        self._coordinator = job.processes[0]
        self._signals = 0
        self._complete = False
        self._restarts: Counter[str] = Counter()
        self._step = self._wanted = 0
        self._live: dict[str, Any] = {"activity": "starting", "steps": 0, "restarts": 0, "last_restart": None}
        self._ever_ready: set[str] = set()
        self._last_answer: dict[str, float] = {}  # of those that have been ready since their latest start
        self._last_work: dict[str, tuple[float, float]] = {}  # CPU seconds, and when they last rose
        self._draining: dict[str, float] = {}  # replicas that were scaled away, and until when they may take

    async def run(self) -> bool:
        """Returns whether the job is complete, as opposed to interrupted. No process outlives this."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._interrupt)
        try:
            self._start(self._job.processes)
            await first_of(self._supervise(), self._probe(), self._report())
            if self._signals and not self._complete:
                await self._wind_down()
        finally:
            self._job.close()
            self._write_processes()
            self._write_live()
            self._progress.show(None)
        return self._complete

    def _interrupt(self) -> None:
        self._signals += 1

    async def _supervise(self) -> None:
        while not self._signals:
            self._follow_scale()
            for process in list(self._job.processes):
                status = process.status()
                if process.name in self._draining:
                    self._retire(process)
                    continue
                if status == 0 and process is self._coordinator and self._run.state().state == "complete":
                    self._complete = True
                    return
                if status == 0 and process is not self._coordinator:
                    continue  # the coordinator has told it that the job is over
                if status is not None:
                    self._restart(process, process.error())
                elif seconds := self._frozen_for(process):
                    self._restart(process, f"it has not answered for {seconds} s")
            await asyncio.sleep(0.1)

    def _frozen_for(self, process: Process) -> int | None:
        now = time.monotonic()
        silent = now - self._last_answer.get(process.name, now)
        if silent > BUSY_SECONDS:
            return BUSY_SECONDS
        # While it starts, only a stopped process is sure to be frozen: one that waits for a download is idle too.
        if silent > 1 or (process.name not in self._last_answer and process.is_stopped()):
            cpu, since = self._last_work.get(process.name, (-1, now))
            if (used := process.cpu_seconds()) != cpu:
                self._last_work[process.name] = (used, now)
            elif now - since > FROZEN_SECONDS - 1:
                return FROZEN_SECONDS
        else:
            self._last_work.pop(process.name, None)
        return None

    def _follow_scale(self) -> None:
        # A request waits while replicas drain, since their names and GPUs are not yet free.
        if self._draining or not self._run.scale_request.exists():
            return
        try:
            self._scale(int(self._run.scale_request.read_text()))
        except InputError as refusal:
            files.replace(self._run.scale_refusal, str(refusal).encode())
        except FileNotFoundError:
            return
        self._run.scale_request.unlink(missing_ok=True)

    def _scale(self, wanted: int) -> None:
        replicas = [process for process in self._job.processes if process.role == "rollout"]
        self._start(self._job.add_replicas(range(len(replicas), wanted)))
        for process in replicas[wanted:]:
            process.terminate()
            self._draining[process.name] = time.monotonic() + DRAIN_SECONDS
        self._progress.note(f"Scaling from {len(replicas)} to {wanted} rollout replicas")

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
            self._job.processes.remove(process)
            del self._draining[process.name]
            self._last_answer.pop(process.name, None)
            self._write_processes()

    def _restart(self, process: Process, reason: str) -> None:
        status = process.status()
        if process.exit_file.exists() and status == InputError.exit_status:
            raise InputError(reason)
        if process.exit_file.exists() and status == JobError.exit_status:
            raise JobError(reason)
        if (
            process.name not in self._ever_ready
            and (status or 0) > 0
            and status != STOPPED
            and not self._is_effect(process)
        ):
            raise JobError(f"{process.name} failed to start: {reason}\nIts log is {process.log}")
        # The trainer's ranks live and die together.
        gang = [each for each in self._job.processes if each is process or each.role == process.role == "trainer"]
        self._restarts[gang[0].name] += 1
        if self._restarts[gang[0].name] > MAX_RESTARTS:
            raise JobError(f"{process.name} keeps failing: {reason}\nIts log is {process.log}")
        self._progress.note(f"Restarting {process.name}: {reason}")
        self._live |= {"restarts": self._live["restarts"] + 1, "last_restart": f"{process.name}: {reason}"}
        for each in gang:
            each.kill()
            self._last_answer.pop(each.name, None)
            self._last_work.pop(each.name, None)
        self._start(gang)

    def _is_effect(self, process: Process) -> bool:
        """Whether it is a rank that fell with another, which was killed."""
        ranks = [each for each in self._job.processes if each.role == process.role == "trainer"]
        return any((rank.status() or 0) < 0 or rank.status() == STOPPED for rank in ranks)

    def _start(self, processes: Sequence[Process]) -> None:
        gang = uuid.uuid4().hex
        for process in processes:
            process.start(gang, self._inherit)
        self._write_processes()

    def _write_processes(self) -> None:
        listed = [
            {"role": each.role, "index": each.index, "pid": each.child.pid, "metrics_url": each.url("metrics")}
            for each in self._job.processes
            if each.child
        ]
        with contextlib.suppress(OSError):  # a service will say what is wrong with the disk
            files.replace(self._run.local / "processes.json", json.dumps(listed, indent=2).encode() + b"\n")

    def _write_live(self) -> None:
        """For `kuberl status`, which has no key with which to ask the coordinator."""
        with contextlib.suppress(OSError):  # not synced to the disk, since it is written so often
            (staged := self._run.live.with_suffix(".new")).write_text(json.dumps(self._live | {"time": time.time()}))
            staged.replace(self._run.live)

    async def _probe(self) -> None:
        async def ask(process: Process) -> None:
            child = process.child
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with session.get(process.url("readyz")) as response:
                    if response.ok and process.child is child:
                        self._ever_ready.add(process.name)
                        self._last_answer[process.name] = time.monotonic()

        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(2)) as session:
            while True:
                await asyncio.gather(*map(ask, self._job.processes))
                await asyncio.sleep(0.5)

    async def _report(self) -> None:
        link = connect(self._job.observer, "coordinator", self._job.coordinator_address)
        try:
            while True:
                try:
                    with calling():
                        status = await CoordinatorStub(link.channel).Status(StatusRequest(), timeout=2)
                except PeerError:
                    status = None
                if status and status.step > self._step:
                    self._step = status.step
                    self._restarts.clear()
                if status and not self._draining and status.wanted_rollouts != self._wanted:
                    self._autoscale(status.wanted_rollouts)
                self._live["activity"] = status.activity if status else "waiting for coordinator"
                self._live["steps"] = status.steps if status else self._live["steps"]
                self._write_live()
                await asyncio.to_thread(self._progress.show, status)  # an object store may keep it waiting
                await asyncio.sleep(0.5)
        finally:
            await link.close()

    async def _wind_down(self) -> None:
        if self._coordinator.name not in self._last_answer:
            return
        self._progress.note(
            "Stopping after a checkpoint. Interrupt again to stop now; no finished step is lost either way."
        )
        self._coordinator.terminate()
        deadline = time.monotonic() + STOP_SECONDS + 5
        while self._coordinator.status() is None and self._signals == 1 and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
