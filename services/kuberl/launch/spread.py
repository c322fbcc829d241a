"""A job's services spread over a launcher's nodes. To the supervisor they look like those of one machine."""

import asyncio
import contextlib
import datetime
import signal
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kuberl.errors import InputError
from kuberl.launch.keeper import Message, Offer, Order, Peers, Report, Setup, Start, Starts, State, stamp
from kuberl.launch.launcher import Launcher, Line, Replica, replica_of, replicas_of
from kuberl.launch.shipping import Shipment
from kuberl.mesh import identity
from kuberl.mesh.node import join_address
from kuberl.runs import files
from kuberl.runs.folder import RunFolder
from kuberl.spec import manifest, roles
from kuberl.spec.job import JobSpec, RLJob

# How long the coordinator gets for a checkpoint once it is told to stop.
STOP_SECONDS = 240
# A keeper that takes longer to answer counts as lost.
_ANSWER_SECONDS = 60
_SETUP_SECONDS = 600
_POLL_SECONDS = 0.2
_RETRY_SECONDS = 5
_LIFETIME = datetime.timedelta(days=3650)


@dataclass(eq=False)
class RemoteProcess:
    """What the supervisor wants of a process, and what its keeper last said of it."""

    role: str
    rank: int
    log: Path
    wake: Callable[[], None]  # has its keeper started, if there is none
    addresses: tuple[str, str] | None = None  # gRPC and HTTP, while it has a keeper
    gang: str = ""  # empty unless it should run
    peers: Peers | None = None  # those that it was started with
    terminating: bool = False
    state: State = field(default_factory=State)

    @property
    def name(self) -> str:
        return f"{self.role}-{self.rank}"

    @property
    def pid(self) -> int | None:
        return self.state.pid

    def url(self, path: str) -> str:
        return f"http://{self.addresses[1]}/{path}" if self.addresses else ""

    def start(self, gang: str, inherit: Sequence[int]) -> None:
        self.gang = gang
        self.wake()

    def status(self) -> int | None:
        return self.state.status

    def has_been_ready(self) -> bool:
        return self.state.has_been_ready

    def cpu_seconds(self) -> float:
        return self.state.cpu_seconds

    def is_stopped(self) -> bool:
        return self.state.is_stopped

    def terminate(self) -> None:
        self.terminating = True

    def kill(self) -> None:
        self.gang, self.peers, self.terminating, self.state = "", None, False, State()

    def message(self) -> str:
        return self.state.message

    def error(self) -> str:
        return self.state.error

    def end(self, status: int, error: str) -> None:
        """For a cause that its keeper cannot report."""
        if self.gang and self.state.status is None:
            self.gang, self.state = "", State(status=status, error=error, message=error if status > 0 else "")


class SpreadJob:
    stop_seconds = STOP_SECONDS

    def __init__(self, job: RLJob, fitted: JobSpec, manifest_folder: Path, run: RunFolder, launcher: Launcher) -> None:
        self._job = job
        self._spec = fitted
        self._folder = manifest_folder
        self._run = run
        self._launcher = launcher
        self._shipment = Shipment(fitted, manifest_folder)
        self._authority = identity.new_authority(now := datetime.datetime.now(datetime.UTC))
        self._replicas: dict[Replica, list[RemoteProcess]] = {}
        self._keeping: dict[Replica, asyncio.Task[None]] = {}
        self._leaving: list[asyncio.Task[None]] = []
        self.observer = identity.issue(self._authority, identity.OBSERVER, now, _LIFETIME)
        self.teachers = len(roles.teachers(fitted))
        run.logs.mkdir(parents=True, exist_ok=True)
        # A node that sees this new name shares the folder, and does not merely have one like it.
        for old in run.local.glob(".shared-*"):
            old.unlink()
        self._token = run.local.absolute() / f".shared-{uuid.uuid4().hex}"
        self._token.touch()
        self._add(replicas_of(fitted))

    @property
    def processes(self) -> list[RemoteProcess]:
        return [process for own in self._replicas.values() for process in own]

    @property
    def told_to_stop(self) -> bool:
        return self._launcher.told_to_stop

    @property
    def coordinator_address(self) -> str:
        return self._addresses("coordinator")[0]

    def add_replicas(self, role: str, indices: Sequence[int]) -> list[RemoteProcess]:
        workload = next((each for each in roles.pod_workloads(self._spec) if each.role == role), None)
        if workload is None:
            raise InputError(f"this run has no {role} replicas, or they take turns with the trainer")
        return self._add([replica_of(self._spec, workload, index) for index in indices])

    def remove(self, name: str) -> None:
        replica = next(each for each in self._replicas if each.name == name)
        del self._replicas[replica]
        self._launcher.release(replica)
        if task := self._keeping.pop(replica, None):
            task.cancel()
            self._leaving = [*(each for each in self._leaving if not each.done()), task]

    async def close(self) -> None:
        for process in self.processes:
            process.kill()
        for task in self._keeping.values():
            task.cancel()
        await asyncio.gather(*self._keeping.values(), *self._leaving, return_exceptions=True)
        self._token.unlink(missing_ok=True)

    def _add(self, replicas: Sequence[Replica]) -> list[RemoteProcess]:
        self._launcher.reserve(replicas)
        for replica in replicas:

            def wake(replica: Replica = replica) -> None:
                if replica not in self._keeping:
                    self._keeping[replica] = asyncio.create_task(self._keep(replica, self._replicas[replica]))

            self._replicas[replica] = [
                RemoteProcess(role, rank, self._run.logs / f"{role}-{rank}.log", wake)
                for role, rank in replica.processes
            ]
        return [process for replica in replicas for process in self._replicas[replica]]

    async def _keep(self, replica: Replica, processes: list[RemoteProcess]) -> None:
        """One keeper's life. However it ends, its processes have ended, and the supervisor judges that."""
        line = None
        try:
            line = await self._launcher.start_keeper(replica)
            await self._set_up(line, replica, processes)
            while True:
                await self._sync(line, processes)
                await asyncio.sleep(_POLL_SECONDS)
        except asyncio.CancelledError:
            if line and processes[0].addresses:
                with contextlib.suppress(OSError):  # for the last lines of the logs
                    async with asyncio.timeout(5):
                        await self._sync(line, processes)
            raise
        except InputError as error:
            status, reason = error.exit_status, str(error)
        except Exception as error:
            status, reason = -signal.SIGKILL, f"its node was lost: {error}"
            if not processes[0].addresses:
                reason = f"its keeper did not start: {error}"
                await asyncio.sleep(_RETRY_SECONDS)  # the cluster may only be busy
        finally:
            if line:
                await line.close()
        del self._keeping[replica]
        for process in processes:
            process.addresses = None
            process.end(status, reason)

    async def _set_up(self, line: Line, replica: Replica, processes: list[RemoteProcess]) -> None:
        uses_files = replica.role != "sandbox"
        shares = roles.uses_run_folder(self._spec, replica.role) and not files.is_remote(self._run.path)
        order = Order(
            processes=list(replica.processes),
            needed=[*([str(self._token)] if shares else []), *(self._shipment.elsewhere if uses_files else [])],
            stamps={str(path): stamp(path) for path in self._shipment.paths if uses_files},
        )
        offer = Offer.model_validate_json(await _ask(line, order, _SETUP_SECONDS))
        node = f"the node of {replica.name}, {offer.address},"
        if str(self._token) in offer.missing:
            raise InputError(
                f"{self._run.path}: {node} does not share this folder; "
                "give --dir a folder that all nodes share, or an s3:// or gs:// URI"
            )
        if offer.missing:
            raise InputError(f"{offer.missing[0]}: {node} cannot read it; put it where all nodes see it")
        now = datetime.datetime.now(datetime.UTC)
        setup = Setup(
            job=manifest.dump(self._job),
            fitted=manifest.dump(self._job.model_copy(update={"spec": self._spec})),
            manifest_folder=self._folder,
            run=str(self._run.path.absolute()),
            authority=self._authority.certificate,
            certificates={
                role: identity.certify(self._authority, role, key, now, _LIFETIME)
                for role, key in offer.public_keys.items()
            },
            files={} if offer.has_files else await asyncio.to_thread(self._shipment.contents),
        )
        await _ask(line, setup, _SETUP_SECONDS)
        for process in processes:
            grpc, http = offer.ports[process.name]
            process.addresses = join_address(offer.address, grpc), join_address(offer.address, http)

    async def _sync(self, line: Line, processes: list[RemoteProcess]) -> None:
        starts = {}
        for process in processes:
            peers = self._peers(process.role)
            if process.peers and peers and peers != process.peers:
                process.end(-signal.SIGKILL, "a service that it calls has moved")
            if process.gang and (peers := process.peers or peers):
                process.peers = peers
                starts[process.name] = Start(gang=process.gang, peers=peers, terminate=process.terminating)
        report = Report.model_validate_json(await _ask(line, Starts(starts=starts), _ANSWER_SECONDS))
        for process in processes:
            if new := report.logs.get(process.name):
                with contextlib.suppress(OSError), process.log.open("ab") as log:
                    log.write(new)
            # The supervisor may have started it anew while the keeper answered.
            if (state := report.states.get(process.name)) and state.gang == process.gang:
                process.state = state

    def _peers(self, role: str) -> Peers | None:
        """The addresses that such a process is started with, or None while one of them has no node."""
        if role == "sandbox":
            return Peers()
        coordinator = self._addresses("coordinator")
        environment = self._addresses("environment")[:1] if role == "coordinator" else []
        sandboxes = self._addresses("sandbox") if role == "coordinator" else []
        if not all([*coordinator, *environment, *sandboxes]):
            return None
        return Peers(coordinator=coordinator[0], environment="".join(environment), sandbox=sandboxes or None)

    def _addresses(self, role: str) -> list[str]:
        found = (own[0].addresses for replica, own in self._replicas.items() if replica.role == role)
        return [each[0] if each else "" for each in found]


async def _ask(line: Line, request: Message, seconds: float) -> str:
    try:
        # Not wait_for, which before Python 3.12 can swallow a cancellation.
        async with asyncio.timeout(seconds):
            return await line.ask(request.model_dump_json())
    except TimeoutError:
        raise ConnectionError(f"it has not answered for {seconds} s") from None
