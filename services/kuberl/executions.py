"""The sandbox's client: an episode's confined folder, and the handle with which users' functions run commands in it."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kuberl.mesh.client import Link, PeerError, calling, connect
from kuberl.mesh.identity import Identity
from kuberl.mesh.leases import holding
from kuberl.spec.services import Limits, size_in_bytes
from kuberl.v1 import sandbox_pb2
from kuberl.v1.sandbox_pb2 import Command, ExecutePart, Exit, OutputPart
from kuberl.v1.sandbox_pb2_grpc import SandboxStub

T = TypeVar("T")

_CHUNK = 1 << 20
# The service keeps the real limit. This is for the longest that it allows, and a wait for its turn.
_CALL_SECONDS = 2 * 86400


class SandboxLostError(Exception):
    """Not the model's doing: its episode starts over."""


@dataclass(frozen=True)
class Result:
    stdout: str
    stderr: str
    exit_code: int  # negative for a signal
    limit: str | None  # the setting under sandbox.limits that ended it
    seconds: float

    def __str__(self) -> str:
        """As a model should be shown it."""
        reasons = {
            "seconds": "stopped: it ran out of time",
            "memory": "stopped: it ran out of memory",
            "disk": "stopped: it filled the disk, so all files were deleted",
            "outputBytes": "stopped: it printed too much",
        }
        ending = reasons[self.limit] if self.limit else f"exit status {self.exit_code}" if self.exit_code else ""
        parts = [self.stdout.rstrip(), self.stderr.rstrip(), f"[{ending}]" if ending else ""]
        return "\n".join(filter(None, parts)) or "[no output]"


@contextlib.asynccontextmanager
async def sandbox_folder(link: Link, limits: Limits) -> AsyncIterator[sandbox_pb2.SandboxPlace]:
    stub = SandboxStub(link.channel)
    bounds = sandbox_pb2.Limits(
        seconds=limits.seconds,
        memory_bytes=size_in_bytes(limits.memory),
        processes=limits.processes,
        disk_bytes=size_in_bytes(limits.disk),
        output_bytes=limits.output_bytes,
    )
    async with holding(link, stub.Renew) as lease:
        await stub.Open(sandbox_pb2.OpenFolder(lease=lease, limits=bounds), metadata=link.metadata, timeout=60)
        yield sandbox_pb2.SandboxPlace(address=link.address, lease=lease.id)


class Waits:
    """Adds up the time in which at least one command was waiting for its turn. Any thread may tell it."""

    def __init__(self) -> None:
        self._lock, self._count, self._since, self._total = threading.Lock(), 0, 0.0, 0.0

    def __call__(self, waiting: bool) -> None:
        with self._lock:
            self._total, self._since = self.seconds(), time.monotonic()
            self._count += 1 if waiting else -1

    def seconds(self) -> float:
        return self._total + (time.monotonic() - self._since if self._count else 0)


class Sandbox:
    def __init__(
        self,
        identity: Path,
        address: str,
        lease: str,
        on_wait: Callable[[bool], None],
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """`on_wait` hears when a command begins and ends to wait for its turn.

        Calls are made on `loop`, or else on one of this module's own. gRPC's blocking calls would each poll in a
        thread, and hundreds of those starve a service.
        """
        self._identity, self._address, self._lease, self._on_wait, self._loop = identity, address, lease, on_wait, loop
        # Kept here, since the user's code may catch the error.
        self.lost = False

    def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: str = "",
        files: Mapping[str, str | bytes] | None = None,
        seconds: float | None = None,
        scratch: bool = False,
    ) -> Result:
        """A string is a shell command. `files` are written first. With `scratch`, it gets an empty folder."""
        return self._submit(self._run(command, stdin, files, seconds, scratch)).result()

    async def arun(self, command: str | Sequence[str], **options: Any) -> Result:
        return await asyncio.wrap_future(self._submit(self._run(command, **options)))

    async def _run(
        self,
        command: str | Sequence[str],
        stdin: str = "",
        files: Mapping[str, str | bytes] | None = None,
        seconds: float | None = None,
        scratch: bool = False,
    ) -> Result:
        execution = await _Execution.start(self, self._command(command, files, seconds, scratch))
        try:
            await execution.write(stdin.encode(errors="replace"))
            return await execution.finish()
        finally:
            await execution.close()

    def _command(
        self,
        command: str | Sequence[str],
        files: Mapping[str, str | bytes] | None,
        seconds: float | None,
        scratch: bool,
    ) -> Command:
        if not (argv := ["sh", "-c", command] if isinstance(command, str) else command):
            raise ValueError("the command is empty")
        encoded = {
            name: text.encode(errors="replace") if isinstance(text, str) else text
            for name, text in (files or {}).items()
        }
        if sum(map(len, encoded.values())) > 32 << 20:
            raise ValueError("files may hold 32 MiB in all")
        return Command(lease=self._lease, argv=argv, files=encoded, seconds=seconds or 0, scratch=scratch)

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop or _own_loop())

    @functools.cached_property
    def _stub(self) -> Any:
        """A handle lasts one episode, so the next takes up a renewed certificate."""
        return _stub(Identity.read(self._identity), self._address, asyncio.get_running_loop())


class Process:
    """A command in a scratch folder that is talked to, with the caller's own limits of time and output."""

    def __init__(self, sandbox: Sandbox, argv: str | Sequence[str], files: Mapping[str, str], seconds: float) -> None:
        command, self._submit = sandbox._command(argv, files, seconds, True), sandbox._submit
        command.output_bytes = 64 << 20
        self._execution = self._submit(_Execution.start(sandbox, command)).result()

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self._submit(self._execution.close()).result()

    @property
    def exit(self) -> Exit | None:
        return self._execution.exit

    def write(self, data: bytes) -> None:
        self._submit(self._execution.write(data)).result()

    def read_line(self) -> bytes:
        return self._submit(self._execution.read_line()).result()

    def finish(self) -> Result:
        return self._submit(self._execution.finish()).result()


@functools.cache
def _own_loop() -> asyncio.AbstractEventLoop:
    threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
    return loop


@functools.lru_cache(64)
def _stub(identity: Identity, address: str, loop: asyncio.AbstractEventLoop) -> Any:
    return SandboxStub(connect(identity, "sandbox", address).channel)


class _Execution:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._waiting = sandbox, False
        self._stdout, self._stderr = bytearray(), bytearray()
        self.exit: Exit | None = None
        self._input: asyncio.Queue[ExecutePart | None] = asyncio.Queue()
        self._call = sandbox._stub.Execute(self._parts(), timeout=_CALL_SECONDS)

    @classmethod
    async def start(cls, sandbox: Sandbox, command: Command) -> "_Execution":
        (execution := cls(sandbox))._input.put_nowait(ExecutePart(command=command))
        return execution

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), _CHUNK):
            self._input.put_nowait(ExecutePart(stdin=data[start : start + _CHUNK]))

    async def read_line(self) -> bytes:
        """Empty once the command has ended."""
        searched = 0
        while self._stdout.find(b"\n", searched) < 0 and self.exit is None:
            searched = len(self._stdout)
            await self._receive()
        line = bytes(self._stdout[: self._stdout.find(b"\n") + 1])
        del self._stdout[: len(line)]
        return line

    async def finish(self) -> Result:
        self._input.put_nowait(None)
        while self.exit is None:
            await self._receive()
        stdout, stderr = (each.decode(errors="replace") for each in (self._stdout, self._stderr))
        return Result(stdout, stderr, self.exit.code, self.exit.limit or None, self.exit.seconds)

    async def close(self) -> None:
        self._input.put_nowait(None)
        self._call.cancel()
        self._set_waiting(False)

    async def _parts(self) -> AsyncIterator[ExecutePart]:
        while (part := await self._input.get()) is not None:
            yield part

    async def _receive(self) -> None:
        try:
            with calling():
                part: OutputPart = await self._call.read()
                if part.HasField("exit"):
                    self.exit = part.exit
                    await self._call.read()  # its status, so that the call ends as OK
        except PeerError as error:
            self._sandbox.lost = True
            raise SandboxLostError(str(error)) from None
        self._set_waiting(part.waiting)
        self._stdout += part.stdout
        self._stderr += part.stderr

    def _set_waiting(self, waiting: bool) -> None:
        if waiting != self._waiting:
            self._waiting = waiting
            self._sandbox._on_wait(waiting)
