"""Slurm as a launcher: each keeper is a step of the allocation, and is spoken to through `srun`'s input and output."""

import asyncio
import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from kuberl import host
from kuberl.errors import InputError, JobError
from kuberl.launch import allocation
from kuberl.launch.allocation import NodeKind, Seat
from kuberl.launch.keeper import Keeper
from kuberl.launch.launcher import Line, Replica

# A site's prolog may print too, so answers are marked. The second mark also says that Slurm has sent SIGTERM.
_ANSWER, _TOLD_TO_STOP = "kuberl>", "kuberl!"
# The allocation's counts, which a step of one task on one node must not inherit.
_TOTALS = re.compile("SLURM_(GPUS|GPUS_PER_.*|GRES|NTASKS|NPROCS|NTASKS_PER_.*|CPUS_PER_TASK|TRES_PER_TASK)")
_STEP = ("srun", "--overlap", "--whole", "--cpu-bind=none", "--export=ALL", "--quiet")


class Slurm:
    """The allocation that this process runs in."""

    def __init__(self) -> None:
        if "SLURM_JOB_ID" not in os.environ:
            raise InputError(
                "--launcher slurm: this is not inside an allocation; use `kuberl submit JOB --launcher slurm`"
            )
        self.job = os.environ["SLURM_JOB_ID"]
        self.told_to_stop = self._out_of_time = False
        signal.signal(signal.SIGUSR1, self._time_is_up)
        self._seats: dict[Replica, Seat] = {}
        self._nodes: dict[str, int] = {}  # the job's GPUs on each
        details = call("scontrol", "--details", "show", "job", self.job)
        for names, gres in re.findall(r"^ +Nodes=(\S+) .* GRES=(\S*)", details, re.MULTILINE):
            self._nodes |= dict.fromkeys(call("scontrol", "show", "hostnames", names).split(), allocation.gpus_in(gres))
        shown = call("scontrol", "--oneliner", "show", "node", ",".join(self._nodes))
        self._addresses = dict(re.findall(r"NodeName=(\S+).*? NodeAddr=(\S+)", shown))

    def _time_is_up(self, *_: object) -> None:
        self.told_to_stop = self._out_of_time = True

    def reserve(self, replicas: Sequence[Replica]) -> None:
        if (seats := allocation.place(replicas, self._nodes, self._seats)) is None:
            used = Counter(seat.node for seat in self._seats.values() for _ in seat.gpus)
            free = ", ".join(f"{gpus - used[node]} on {node}" for node, gpus in self._nodes.items())
            wanted = ", ".join(f"{each.gpus} for {each.name}" for each in replicas if each.gpus)
            raise InputError(f"the allocation has too few GPUs. Needed: {wanted}. Free: {free}")
        self._seats |= seats

    def release(self, replica: Replica) -> None:
        del self._seats[replica]

    async def start_keeper(self, replica: Replica) -> Line:
        seat = self._seats[replica]
        peer = next((address for node, address in self._addresses.items() if node != seat.node), "")
        # Each step gets all of the job's GPUs on its node, since NCCL cannot pair those of different steps.
        count = self._nodes[seat.node]
        step = _Step(self)
        await step.start(
            *("--nodes=1", "--ntasks=1", f"--nodelist={seat.node}", f"--job-name={replica.name}"),
            *([f"--gres=gpu:{count}"] if count else []),
            *(sys.executable, "-P", "-m", "kuberl.launch.slurm", peer, *map(str, seat.gpus)),
        )
        return step

    def should_requeue(self, *, progressed: bool) -> bool:
        """Whether it was stopped for its time limit or for another job, and Slurm has not yet ended it."""
        shown = dict(re.findall(r"(\w+)=(\S*)", call("scontrol", "show", "job", self.job)))
        preempted = shown.get("PreemptTime", "None") != "None"
        if (shown["JobState"], shown["BatchFlag"], shown["Requeue"]) != ("RUNNING", "1", "1"):
            return False
        if self._out_of_time and not (progressed or preempted):
            raise JobError("the time limit came before any step was done, and would again; raise --time")
        return preempted or self._out_of_time

    def requeue(self) -> None:
        call("scontrol", "requeue", self.job)


class _Step:
    def __init__(self, slurm: Slurm) -> None:
        self._slurm = slurm
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115

    async def start(self, *arguments: str) -> None:
        """In a session of its own, so that Ctrl-C reaches only the launcher."""
        self._srun = await asyncio.create_subprocess_exec(
            *_STEP,
            *arguments,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env={name: value for name, value in os.environ.items() if not _TOTALS.fullmatch(name)},
            start_new_session=True,
            limit=1 << 26,
        )
        self._unanswered = 0

    async def ask(self, request: str) -> str:
        assert self._srun.stdin and self._srun.stdout
        self._srun.stdin.write(f"{request}\n".encode())
        self._unanswered += 1
        while line := (await self._srun.stdout.readline()).decode(errors="replace"):
            mark, _, answer = line.partition(" ")
            if mark in (_ANSWER, _TOLD_TO_STOP) and line.endswith("\n"):
                self._slurm.told_to_stop |= mark == _TOLD_TO_STOP
                self._unanswered -= 1
                if not self._unanswered:  # else it answers a call that was cancelled
                    return answer
        await self._srun.wait()
        self._errors.seek(0)
        said = self._errors.read()[-2000:].decode(errors="replace").strip()
        raise ConnectionError(said or f"srun ended with status {self._srun.returncode}")

    async def close(self) -> None:
        assert self._srun.stdin
        self._srun.stdin.close()
        with self._errors, contextlib.suppress(ProcessLookupError):
            try:
                async with asyncio.timeout(5):
                    await self._srun.wait()
            except TimeoutError:
                self._srun.terminate()  # at which it kills the step


def room_for(replicas: Sequence[Replica], flags: Sequence[str]) -> list[str]:
    """The flags of `sbatch` that these need, beside the user's own."""
    return allocation.sbatch_flags(replicas, _node_kind(allocation.given(flags).partition), flags)


def submit(name: str, command: Sequence[str], log: Path, flags: Sequence[str]) -> str:
    """Queues `command`, and returns the job's id."""
    output = str(log).replace("%", "%%")
    # With exec, the signal before the time limit reaches the launcher and not a shell.
    script = f"#!/bin/sh\nexec {shlex.join(command)}\n"
    answer = call("sbatch", "--parsable", f"--job-name={name}", f"--output={output}", *flags, stdin=script)
    return answer.strip().partition(";")[0]


def _node_kind(partition: str | None) -> NodeKind:
    """The kind that most of the partition's nodes are, of those with GPUs if there are any."""
    partition = partition or os.environ.get("SBATCH_PARTITION")
    chosen = [f"--partition={partition}"] if partition else []
    rows = [
        line.split() for line in call("sinfo", "--noheader", "--Node", "--format=%P %G %c %m", *chosen).splitlines()
    ]
    kinds = [
        NodeKind(allocation.gpus_in(gres), int(cpus), int(memory))
        for name, gres, cpus, memory in rows
        if partition or name.endswith("*")
    ]
    if not kinds:
        raise InputError(f"Slurm has no {f'partition {partition}' if partition else 'default partition'}; see sinfo")
    return Counter([each for each in kinds if each.gpus] or kinds).most_common(1)[0][0]


def call(*command: str, stdin: str = "") -> str:
    # What an enclosing allocation says of memory and CPUs would clash with the new job's.
    env = {name: value for name, value in os.environ.items() if not re.match("SLURM_(MEM|CPUS)_PER_", name)}
    try:
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, env=env)
    except FileNotFoundError:
        raise InputError(f"--launcher slurm: there is no `{command[0]}` on this machine") from None
    if result.returncode:
        raise (InputError if command[0] == "sbatch" else JobError)(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout


def _own_address(peer: str) -> str:
    """The one by which this node reaches another. Its own name may resolve to loopback. Nothing is sent."""
    family, kind, _, _, target = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def _be_keeper(peer: str, *places: str) -> None:
    """Runs on the node, until the launcher closes its input or is gone. Its GPUs have these places among the step's."""
    marks = [_ANSWER]
    signal.signal(signal.SIGTERM, lambda *_: marks.append(_TOLD_TO_STOP))
    address = _own_address(peer or os.environ["SLURM_LAUNCH_NODE_IPADDR"])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [visible.split(",")[int(place)] for place in places] if visible else None
    memory = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) << 20 or host.memory()
    with contextlib.closing(Keeper(address, gpus, len(visible.split(",")) if visible else 0, memory)) as keeper:
        for request in sys.stdin.buffer:
            answer = keeper.answer(request.decode())
            sys.stdout.buffer.write(f"{marks[-1]} {answer}\n".encode())
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _be_keeper(*sys.argv[1:])
