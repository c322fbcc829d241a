"""`kuberl serve ROLE`: one process of a job, wherever it runs."""

import argparse
import asyncio
import contextlib
import functools
import logging
import os
import resource
import signal
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from kuberl.cli import pod
from kuberl.errors import CRASHED, STOPPED, InputError, JobError
from kuberl.host import cores, keep_freed_memory, return_freed_memory, reward_workers, visible_gpus
from kuberl.memory.hardware import Hardware
from kuberl.runs import files, space
from kuberl.runs.folder import RunFolder
from kuberl.spec import manifest, roles
from kuberl.spec.job import JobSpec
from kuberl.telemetry import logs

if TYPE_CHECKING:
    from kuberl.mesh.node import Node

log = logging.getLogger(__name__)

# How long the coordinator waits for a checkpoint once it is told to stop.
STOP_SECONDS = 25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("role", choices=roles.ROLES, metavar="ROLE", help=", ".join(roles.ROLES))
    add("--job", type=Path, help="the manifest, for every role but the sandbox")
    add("--identity", type=Path, required=True, help="a folder with this role's ca.crt, tls.crt and tls.key")
    add("--coordinator", default="", metavar="HOST:PORT", help="the coordinator's address; the sandbox needs none")
    add("--environment", default="", metavar="HOST:PORT", help="for the coordinator: any environment replica")
    add("--sandbox", action="append", default=[], metavar="HOST:PORT", help="for the coordinator: sandbox replicas")
    add("--agent-port", type=int, default=0, help="for the coordinator: the agents' endpoint (default: any)")
    add("--unconfined", action="store_true", help="for the sandbox: run code without Landlock and seccomp")
    add("--dir", help="the run folder or its URI, for the coordinator, the trainer and the storage transport")
    add("--name", help="the place that this process fills (default: ROLE-0)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=0, help="the gRPC port (default: any)")
    add("--http-port", type=int, default=0, help="the port of /healthz, /readyz and /metrics (default: any)")
    add("--rank", type=int, default=0, help="the trainer's rank")
    add("--gang", default="0", help="the same for trainer ranks that start together, and new at each start")
    add("--exit-file", type=Path, help="where to write the error that ends it, or the coordinator's last status")
    add("--job-name", default="", metavar="NAME", help="for logs and metrics")
    add("--json-logs", action="store_true", help="log JSON lines")
    # Between `kuberl run` or the operator and the processes that they start.
    add("--pod", action="store_true", help=argparse.SUPPRESS)
    add("--neighbours", type=Path, help=argparse.SUPPRESS)
    add("--fitted", type=Path, help=argparse.SUPPRESS)
    add("--manifest-folder", type=Path, help=argparse.SUPPRESS)
    add("--mode", default="train", help=argparse.SUPPRESS)
    add("--shared-gpu", action="store_true", help=argparse.SUPPRESS)
    add("--exit-with-stdin", action="store_true", help=argparse.SUPPRESS)


def serve(args: argparse.Namespace) -> NoReturn:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    logs.FIELDS.update(job=args.job_name, role=args.role)
    logs.configure("kuberl", as_json=args.json_logs)
    if args.exit_with_stdin:
        threading.Thread(target=_exit_with_stdin, daemon=True).start()
    # Thousands of episodes may be open, each with a connection or a pipe.
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (min((most := resource.getrlimit(resource.RLIMIT_NOFILE)[1]), 1 << 20), most)
        )
    # A container's first process ignores a signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(STOPPED))
    try:
        if args.pod:
            pod.start(args)
        status, message = asyncio.new_event_loop().run_until_complete(_serve(args))
    except JobError as error:
        log.error("%s", error)
        status, message = error.exit_status, str(error)
    except (Exception, asyncio.CancelledError) as error:
        log.exception("%s crashed", args.role)
        status, message = CRASHED, f"{type(error).__name__}: {error}"
        if args.role in ("coordinator", "trainer") and args.dir and (full := space.full_disk(error, args.dir)):
            status, message = full.exit_status, str(full)
    if message and args.exit_file:
        with contextlib.suppress(OSError):
            args.exit_file.write_bytes(_shortened(message.encode(errors="replace")))
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    # A thread may be blocked in a collective, and the interpreter would wait for it.
    os._exit(status)


def _shortened(message: bytes) -> bytes:
    """The kubelet would keep only the last 4 KiB, and the place of an error comes first."""
    return message if len(message) <= 4000 else message[:1500] + b"\n...\n" + message[-2400:]


def _exit_with_stdin() -> None:
    """The launcher holds the other end, so this returns however the launcher ends."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


async def _serve(args: argparse.Namespace) -> tuple[int, str]:
    """Returns the exit status, and what goes in the exit file."""
    from kuberl.mesh.node import Node, Placement

    needed = {"sandbox": (), "coordinator": ("job",)}
    for flag in needed.get(args.role, ("job", "coordinator")):
        if not getattr(args, flag):
            raise InputError(f"the {args.role} needs --{flag}")
    name = args.name or f"{args.role}-{args.rank}"
    peers = (args.coordinator, args.identity, args.environment, args.sandbox, args.agent_port)
    node = Node(Placement(args.role, name, args.host, args.port, args.http_port, *peers))
    # Until it serves, it has nothing to wind down.
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGTERM, lambda: node.stop() if node.member.address else os._exit(STOPPED)
    )
    await node.open_probes()
    try:
        last_words = await _run_role(node, args)
    finally:
        await node.close()
    return 0 if node.finished else STOPPED, last_words


def _check_gpus(role: str, spec: JobSpec) -> None:
    if wanted := roles.gpus(spec, role):
        found = len(visible_gpus())
        # Not bad input: another node may do better.
        if found < wanted:
            raise RuntimeError(
                f"{role}.gpus is {wanted}, but torch finds {found}; check the image and the node's driver"
            )


async def _run_role(node: "Node", args: argparse.Namespace) -> str:
    if args.role == "sandbox":
        from kuberl.sandbox import main as sandbox

        await sandbox.main(node, cores(), confined=not args.unconfined)
        return ""
    folder = args.manifest_folder or args.job.parent.resolve()
    job = manifest.with_absolute_paths(manifest.read(args.job), folder)
    spec = manifest.read(args.fitted).spec if args.fitted else job.spec
    _check_gpus(args.role, spec)
    if args.role in ("trainer", "rollout") and not getattr(spec, args.role).gpus:
        if args.role == "trainer" and spec.trainer.ranks > 1:
            return_freed_memory()
        else:
            keep_freed_memory()
    run = None
    if roles.uses_run_folder(spec, args.role) or args.mode == "evaluate":
        if not args.dir:
            raise InputError(f"the {args.role} needs --dir")
        run = RunFolder(files.locate(args.dir, patient=args.fitted is not None), args.neighbours)
    around = Hardware(shared=args.shared_gpu, local=args.fitted is not None)
    match args.role:
        case "coordinator" if run:
            from google.protobuf.json_format import MessageToJson

            from kuberl.cli.preflight import check_labels
            from kuberl.coordinator import main as coordinator

            # `kuberl run` has checked the labels, and sets the time to stop in. For a pod its grace period does.
            launched = args.fitted is not None
            status = await coordinator.main(
                node,
                job,
                spec,
                run,
                folder,
                mode=args.mode,
                stop_seconds=STOP_SECONDS if launched else 3600,
                check_labels=None if launched else functools.partial(check_labels, spec),
            )
            return MessageToJson(status, indent=None)
        case "trainer" if run:
            import torch

            from kuberl.rollout.choice import choose_engine
            from kuberl.trainer import main as trainer
            from kuberl.trainer.gang import Rank

            gpus = spec.trainer.gpus
            device = torch.device("cuda", args.rank % gpus) if gpus else torch.device("cpu")
            rank = Rank(args.gang, args.rank, spec.trainer.ranks, device)
            vllm = around.local and args.mode == "train" and choose_engine(spec) == "vllm"
            await trainer.main(node, spec, run, rank, around, vllm=vllm)
        case "broadcast":
            from kuberl.broadcast import main as broadcast

            await broadcast.main(node, roles.transport(spec), run.weights if run else None)
        case "rollout":
            from kuberl.rollout import main as rollout

            await rollout.main(node, spec, run, args.mode, around)
        case "reward":
            from kuberl.reward import main as reward

            await reward.main(node, spec, reward_workers())
        case "environment":
            from kuberl.environment import main as environment

            await environment.main(node, spec, folder)
    return ""
