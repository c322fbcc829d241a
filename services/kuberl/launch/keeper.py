"""A keeper runs one replica's processes on a node, for a launcher that is elsewhere. It decides nothing.

The launcher sends an Order, then a Setup, and then again and again the Starts that should be running.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

import psutil
from pydantic import BaseModel, ConfigDict, TypeAdapter

from kuberl.host import default_environment
from kuberl.launch.process import Ports, Process
from kuberl.mesh import identity
from kuberl.spec import manifest
from kuberl.spec.flags import ServeFlags
from kuberl.spec.job import JobSpec, RLJob

_LOG_BYTES = 1 << 18  # of each process, in one answer
_PREFIX = "kuberl-keeper-"


class Message(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class Order(Message):
    processes: list[tuple[str, int]]  # each one's role and rank
    needed: list[str]  # paths that the node must have
    stamps: dict[str, str]  # of the files that can be sent, by path


class Offer(Message):
    address: str
    ports: dict[str, tuple[int, int]]  # gRPC and HTTP, by process
    public_keys: dict[str, bytes]  # by role; the private keys never leave the node
    missing: list[str]
    has_files: bool


class Setup(Message):
    job: str
    fitted: str
    manifest_folder: Path
    run: str
    authority: bytes
    certificates: dict[str, bytes]
    files: dict[str, tuple[int, bytes]]  # mode and content, by path in the manifest's folder


class Peers(Message):
    coordinator: str = ""
    environment: str = ""
    sandbox: list[str] | None = None


class Start(Message):
    gang: str  # a new one starts the process anew
    peers: Peers
    terminate: bool = False


class Starts(Message):
    starts: dict[str, Start]  # by process; any other is killed


class State(Message):
    gang: str = ""
    pid: int | None = None
    status: int | None = None
    message: str = ""
    error: str = ""
    cpu_seconds: float = 0.0
    is_stopped: bool = False
    has_been_ready: bool = False


class Report(Message):
    states: dict[str, State] = {}
    logs: dict[str, bytes] = {}  # what is new in each


_REQUEST: TypeAdapter[Order | Setup | Starts] = TypeAdapter(Order | Setup | Starts)


def stamp(path: Path) -> str:
    """The same on two nodes only if they share the file."""
    return f"{path.stat().st_size} {path.stat().st_mtime_ns}" if os.access(path, os.R_OK) else ""


class Keeper:
    def __init__(self, address: str, gpus: list[str] | None, all_gpus: int, memory: int) -> None:
        """`gpus` are the replica's, or None on a node that has none. The job may use `all_gpus` and `memory` here."""
        self._all_gpus = all_gpus
        self._memory = memory
        self._address = address
        self._gpus = gpus
        self._private = _private_folder()
        self._ports = Ports(address)
        self._flags: dict[str, ServeFlags] = {}
        self._keys: dict[str, bytes] = {}
        self._processes: dict[str, Process] = {}
        self._running: dict[str, Start] = {}
        self._sent: dict[str, int] = {}  # bytes of each log

    def answer(self, line: str) -> str:
        match request := _REQUEST.validate_json(line):
            case Order():
                return self._offer(request).model_dump_json()
            case Setup():
                self._set_up(request)
            case Starts():
                self._follow(request.starts)
        return self._report().model_dump_json()

    def close(self) -> None:
        self._follow({})
        self._ports.close()
        shutil.rmtree(self._private, ignore_errors=True)

    def _offer(self, order: Order) -> Offer:
        for role, rank in order.processes:
            self._keys[role] = identity.new_key()
            self._flags[f"{role}-{rank}"] = ServeFlags(
                role, rank=rank, host=self._address, port=self._ports.reserve(), http_port=self._ports.reserve()
            )
        return Offer(
            address=self._address,
            ports={name: (flags.port, flags.http_port) for name, flags in self._flags.items()},
            public_keys={role: identity.public_half(key) for role, key in self._keys.items()},
            missing=[path for path in order.needed if not os.access(path, os.R_OK)],
            has_files=all(stamp(Path(path)) == theirs for path, theirs in order.stamps.items()),
        )

    def _set_up(self, setup: Setup) -> None:
        private = self._private
        for role, key in self._keys.items():
            identity.Identity(setup.authority, setup.certificates[role], key).write(private / role)
        for name, (mode, content) in setup.files.items():
            (path := private / "files" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            path.chmod(mode)
        (private / "job.yaml").write_text(setup.job, "utf-8")
        (private / "fitted.yaml").write_text(setup.fitted, "utf-8")
        fitted = manifest.read(private / "fitted.yaml")
        if setup.files:
            fitted = moved(fitted, setup.manifest_folder, private / "files")
            (private / "fitted.yaml").write_text(manifest.dump(fitted), "utf-8")
        spec = fitted.spec
        for name, own in self._flags.items():
            flags = own.but(
                identity=private / own.role,
                job=private / "job.yaml",
                fitted=private / "fitted.yaml",
                manifest_folder=setup.manifest_folder,
                files=private / "files" if setup.files else None,
                dir=setup.run,
                turns=private / "turns" if spec.rollout.colocate else None,
                spread=True,
                exit_with_stdin=True,
                job_name=fitted.metadata.name,
            )
            if own.role == "sandbox":
                flags = flags.but(job=None, dir=None, unconfined=bool(spec.sandbox and spec.sandbox.unconfined))
            env = self._environment(spec, own)
            self._processes[name] = Process(flags, env, private / f"{name}.log", private / f"{name}.exit", [])

    def _environment(self, spec: JobSpec, flags: ServeFlags) -> dict[str, str]:
        gpus = self._gpus or []
        if flags.role == "rollout" and spec.rollout.colocate:
            gpus = gpus[flags.rank * spec.rollout.gpus :][: spec.rollout.gpus]
        alike = sum(each.role == flags.role for each in self._flags.values())
        defaults = default_environment(flags.role, alike, len(gpus))
        # Engines can do with less host memory, so they plan for the share that goes with their GPUs.
        share = len(gpus) / self._all_gpus if gpus and flags.role != "trainer" and not spec.rollout.colocate else 1
        defaults["KUBERL_MEMORY_LIMIT"] = str(int(share * self._memory))
        # Left to themselves, gloo and NCCL may choose an interface that the other nodes cannot reach.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(each.address == self._address for each in addresses):
                defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
        devices = {} if self._gpus is None else {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        settings = getattr(spec, flags.role)
        return {**defaults, **os.environ, **devices, **(settings.plain_env if settings else {})}

    def _follow(self, starts: dict[str, Start]) -> None:
        for name, process in self._processes.items():
            old, new = self._running.get(name), starts.get(name)
            if old and not (new and new.gang == old.gang):
                process.kill()
                old = None
            if new and not old:
                process.flags = process.flags.but(**new.peers.model_dump())
                process.start(new.gang, ())
            if new and new.terminate and not (old and old.terminate):
                process.terminate()
        self._running = starts

    def _report(self) -> Report:
        report = Report()
        for name, process in self._processes.items():
            if start := self._running.get(name):
                state = report.states[name] = State(gang=start.gang, pid=process.pid, status=process.status())
                state.has_been_ready = process.has_been_ready()
                if state.status is None:
                    state.cpu_seconds, state.is_stopped = process.cpu_seconds(), process.is_stopped()
                else:
                    state.message, state.error = process.message(), process.error()
            if process.log.exists():
                with process.log.open("rb") as log:
                    log.seek(self._sent.get(name, 0))
                    report.logs[name] = log.read(_LOG_BYTES)
                    self._sent[name] = log.tell()
        return report


def _private_folder() -> Path:
    """A new one. Those of keepers that were killed are removed: a live keeper holds a lock on its own."""
    for old in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), (old / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(old)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    fcntl.flock(os.open(folder / "lock.new", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    (folder / "lock.new").rename(folder / "lock")
    return folder


def moved(job: RLJob, folder: Path, copy: Path) -> RLJob:
    """The job with its paths in `folder` turned to the copy. An earlier run is never copied."""
    settings = job.spec.model_dump()
    for holder, key, written, suffix in manifest.local_paths(settings, folder):
        if key != "run" and Path(written).is_relative_to(folder):
            holder[key] = str(copy / Path(written).relative_to(folder)) + suffix
    return job.model_copy(update={"spec": JobSpec.model_validate(settings)})
