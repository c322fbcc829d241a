"""`kuberl serve ROLE`: one process of a job, wherever it runs."""

import asyncio
import contextlib
import fcntl
import functools
import logging
import os
import resource
import signal
import stat
import sys
import threading
from typing import TYPE_CHECKING, NoReturn

from kuberl.colocation.turn import Turn
from kuberl.errors import CRASHED, STOPPED, InputError, JobError
from kuberl.host import cores, keep_freed_memory, return_freed_memory, reward_workers, use_one_heap, visible_gpus
from kuberl.launch import pod
from kuberl.memory.hardware import Hardware
from kuberl.runs import space, stores
from kuberl.runs.folder import RunFolder
from kuberl.spec import manifest, roles
from kuberl.spec.flags import ServeFlags
from kuberl.spec.job import JobSpec
from kuberl.telemetry import logs

if TYPE_CHECKING:
    from kuberl.mesh.node import Node

log = logging.getLogger(__name__)

# How long the coordinator waits for a checkpoint once it is told to stop.
STOP_SECONDS = 25
_MODEL_ROLES = ("trainer", "rollout", "teacher")


def serve(flags: ServeFlags) -> NoReturn:
    if flags.role in _MODEL_ROLES:
        use_one_heap()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    logs.FIELDS.update(job=flags.job_name, role=flags.role)
    logs.configure("kuberl", as_json=flags.json_logs)
    if flags.exit_with_stdin:
        _be_killed_with_stdin()
        threading.Thread(target=_exit_with_stdin, daemon=True).start()
    # Thousands of episodes may be open, each with a connection or a pipe.
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min((most := resource.getrlimit(resource.RLIMIT_NOFILE)[1]), 1 << 20), most)
        )
    # A container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(STOPPED))
    try:
        status, message = _run(flags)
    except JobError as error:
        log.error("%s", error)
        status, message = error.exit_status, str(error)
    except (Exception, asyncio.CancelledError) as error:
        log.exception("%s crashed", flags.role)
        status, message = CRASHED, f"{type(error).__name__}: {error}"
        if flags.role in ("coordinator", "trainer") and flags.dir and (full := space.refused_write(error, flags.dir)):
            status, message = full.exit_status, str(full)
    if message and flags.exit_file:
        with contextlib.suppress(OSError):
            flags.exit_file.write_bytes(_shortened(message.encode(errors="replace")))
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    # A thread may be blocked in a collective, and the interpreter would wait for it.
    os._exit(status)


def _run(flags: ServeFlags) -> tuple[int, str]:
    if flags.pod:
        return pod.start(flags)
    if flags.check:
        from kuberl.launch import pod_check

        return 0, pod_check.check(flags)
    return asyncio.new_event_loop().run_until_complete(_serve(flags))


def _shortened(message: bytes) -> bytes:
    """The kubelet would keep only the last 4 KiB, and the place of an error comes first."""
    return message if len(message) <= 4000 else message[:1500] + b"\n...\n" + message[-2400:]


def _be_killed_with_stdin() -> None:
    """The kernel does it, since a regular expression that never ends lets no other Python thread run."""
    if sys.platform == "linux" and stat.S_ISFIFO(os.fstat(0).st_mode):
        fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)


def _exit_with_stdin() -> None:
    """The launcher holds the other end, so this returns however the launcher ends."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


async def _serve(flags: ServeFlags) -> tuple[int, str]:
    """Returns the exit status, and what goes in the exit file."""
    from kuberl.mesh.node import Node, Placement

    needed = {"sandbox": (), "coordinator": ("job",)}
    for flag in needed.get(flags.role, ("job", "coordinator")):
        if not getattr(flags, flag):
            raise InputError(f"the {flags.role} needs --{flag}")
    placement = Placement(
        role=flags.role,
        name=flags.name or f"{flags.role}-{flags.rank}",
        host=flags.host,
        port=flags.port,
        http_port=flags.http_port,
        coordinator=flags.coordinator,
        identity=flags.identity,
        ready_file=flags.ready_file,
        environment=flags.environment,
        sandboxes=flags.sandbox or (),
        agent_port=flags.agent_port,
    )
    node = Node(placement)
    # Until it serves, it has nothing to wind down.
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGTERM, lambda: node.stop() if node.member.address else os._exit(STOPPED)
    )
    await node.open_probes(flags.siblings)
    try:
        message = await _run_role(node, flags)
    finally:
        await node.close()
    return 0 if node.finished else STOPPED, message


def _check_gpus(role: str, spec: JobSpec) -> None:
    if wanted := roles.gpus(spec, role):
        found = len(visible_gpus())
        # Not bad input: another node may do better.
        if found < wanted:
            raise RuntimeError(
                f"{role}.gpus is {wanted}, but torch finds {found}; check the image and the node's driver"
            )


def _turn(flags: ServeFlags) -> Turn | None:
    if flags.role not in ("trainer", "rollout"):
        return None
    if not flags.turns:
        raise InputError(f"with rollout.colocate, the {flags.role} needs --turns")
    return Turn(flags.turns, flags.role, flags.rank)


async def _run_role(node: "Node", flags: ServeFlags) -> str:
    if flags.role == "sandbox":
        from kuberl.sandbox import main as sandbox

        await sandbox.main(node, cores(), confined=not flags.unconfined)
        return ""
    assert flags.job
    folder = flags.manifest_folder or flags.job.parent.resolve()
    job = manifest.with_absolute_paths(manifest.read(flags.job), folder)
    spec = manifest.read(flags.fitted).spec if flags.fitted else job.spec
    _check_gpus(flags.role, spec)
    if flags.role in _MODEL_ROLES and not getattr(spec, flags.role).gpus:
        if flags.role == "trainer" and spec.trainer.ranks > 1:
            return_freed_memory()
        else:
            keep_freed_memory()
    run = None
    if roles.uses_run_folder(spec, flags.role) or flags.mode == "evaluate":
        if not flags.dir:
            raise InputError(f"the {flags.role} needs --dir")
        place = await asyncio.to_thread(stores.locate, flags.dir, patient=flags.fitted is not None)
        run = RunFolder(place, flags.neighbours)
    around = Hardware(shared=flags.shared_gpu, local=flags.fitted is not None and not flags.spread)
    turn = _turn(flags) if roles.colocates(spec, flags.mode) else None
    match flags.role:
        case "coordinator" if run:
            from google.protobuf.json_format import MessageToJson

            from kuberl.coordinator import main as coordinator
            from kuberl.launch.preflight import check_labels

            # `kuberl run` has checked the labels. On a cluster, whoever stops the coordinator limits its time.
            launched = flags.fitted is not None
            status = await coordinator.main(
                node,
                job,
                spec,
                run,
                folder,
                copy=flags.files,
                mode=flags.mode,
                stop_seconds=STOP_SECONDS if around.local else 3600,
                check_labels=None if launched else functools.partial(check_labels, spec),
            )
            return MessageToJson(status, indent=None)
        case "trainer" if run:
            import torch

            from kuberl.rollout.engine_selection import PAGED, choose_engine
            from kuberl.trainer import main as trainer
            from kuberl.trainer.gang import Rank

            gpus = spec.trainer.gpus
            device = torch.device("cuda", flags.rank % gpus) if gpus else torch.device("cpu")
            rank = Rank(flags.gang, flags.rank, spec.trainer.ranks, device)
            paged = bool(around.local or turn) and flags.mode == "train" and choose_engine(spec) in PAGED
            await trainer.main(node, spec, run, rank, around, turn, paged=paged)
        case "broadcast":
            from kuberl.broadcast import main as broadcast

            await broadcast.main(node, roles.transport(spec), run.weights if run else None)
        case "rollout":
            from kuberl.rollout import main as rollout

            await rollout.main(node, spec, run, flags.mode, around, turn)
        case "teacher":
            from kuberl.rollout import teacher

            await teacher.main(node, spec, roles.teacher_of(spec, flags.rank, flags.mode), around)
        case "reward":
            from kuberl.reward import main as reward

            await reward.main(node, spec, reward_workers())
        case "environment":
            from kuberl.environment import main as environment

            await environment.main(node, spec, flags.files or folder)
    return ""
