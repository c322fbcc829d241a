"""The `sandbox` handle that users' functions get: commands, run in their episode's confined folder."""

import asyncio
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from kuberl.mesh.client import connect, connect_blocking
from kuberl.mesh.identity import Identity
from kuberl.v1.sandbox_pb2 import Command, ExecutePart, Exit, OutputPart
from kuberl.v1.sandbox_pb2_grpc import SandboxStub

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

        A service with many episodes gives its `loop` to make the calls on. gRPC's blocking calls poll in threads of
        their own, and hundreds of those would starve it.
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
        if self._loop:
            return asyncio.run_coroutine_threadsafe(
                self._run(command, stdin, files, seconds, scratch), self._loop
            ).result()
        with contextlib.closing(Process(self, self._command(command, files, seconds, scratch))) as process:
            process.write(stdin.encode(errors="replace"))
            return process.finish()

    async def arun(self, command: str | Sequence[str], **options: Any) -> Result:
        if self._loop:
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(self._run(command, **options), self._loop)
            )
        return await asyncio.to_thread(self.run, command, **options)

    async def _run(
        self,
        command: str | Sequence[str],
        stdin: str = "",
        files: Mapping[str, str | bytes] | None = None,
        seconds: float | None = None,
        scratch: bool = False,
    ) -> Result:
        first, output = ExecutePart(command=self._command(command, files, seconds, scratch)), _Output(self._on_wait)
        call = self._stub().Execute(iter([first, *_input(stdin.encode(errors="replace"))]), timeout=_CALL_SECONDS)
        try:
            with self._calling():
                async for part in call:
                    output.add(part)
            return output.result()
        finally:
            call.cancel()
            output.set_waiting(False)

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

    def _stub(self) -> Any:
        return _stub(Identity.read(self._identity), self._address, self._loop)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            self.lost = True
            raise SandboxLostError(f"{error.code().name}: {error.details()}") from None


def converse(
    sandbox: Sandbox, argv: str | Sequence[str], files: Mapping[str, str], seconds: float
) -> contextlib.AbstractContextManager["Process"]:
    """A command in a scratch folder, with the caller's own limits. It is no part of the users' handle."""
    command = sandbox._command(argv, files, seconds, True)
    command.output_bytes = 64 << 20
    return contextlib.closing(Process(sandbox, command))


@functools.lru_cache(64)
def _stub(identity: Identity, address: str, loop: asyncio.AbstractEventLoop | None) -> Any:
    if loop:
        return SandboxStub(connect(identity, "sandbox", address).channel)
    return SandboxStub(connect_blocking(identity, "sandbox", address))


def _input(data: bytes) -> Iterator[ExecutePart]:
    return (ExecutePart(stdin=data[start : start + _CHUNK]) for start in range(0, len(data), _CHUNK))


class _Output:
    def __init__(self, on_wait: Callable[[bool], None]) -> None:
        self._on_wait, self._waiting = on_wait, False
        self.stdout, self.stderr = bytearray(), bytearray()
        self.exit: Exit | None = None

    def add(self, part: OutputPart) -> None:
        self.set_waiting(part.waiting)
        self.stdout += part.stdout
        self.stderr += part.stderr
        self.exit = part.exit if part.HasField("exit") else None

    def set_waiting(self, waiting: bool) -> None:
        if waiting != self._waiting:
            self._waiting = waiting
            self._on_wait(waiting)

    def result(self) -> Result:
        assert self.exit is not None
        stdout, stderr = (each.decode(errors="replace") for each in (self.stdout, self.stderr))
        return Result(stdout, stderr, self.exit.code, self.exit.limit or None, self.exit.seconds)


class Process(_Output):
    """A command that is talked to by blocking calls."""

    def __init__(self, sandbox: Sandbox, command: Command) -> None:
        super().__init__(sandbox._on_wait)
        self._sandbox = sandbox
        self._input: queue.SimpleQueue[ExecutePart | None] = queue.SimpleQueue()
        self._input.put(ExecutePart(command=command))
        self._call = sandbox._stub().Execute(iter(self._input.get, None), timeout=_CALL_SECONDS)

    def write(self, data: bytes) -> None:
        for part in _input(data):
            self._input.put(part)

    def read_line(self) -> bytes:
        """Empty once the command has ended."""
        searched = 0
        while self.stdout.find(b"\n", searched) < 0 and self.exit is None:
            searched = len(self.stdout)
            self._receive()
        line = bytes(self.stdout[: self.stdout.find(b"\n") + 1])
        del self.stdout[: len(line)]
        return line

    def finish(self) -> Result:
        self._input.put(None)
        while self.exit is None:
            self._receive()
        return self.result()

    def close(self) -> None:
        self._input.put(None)
        self._call.cancel()
        self.set_waiting(False)

    def _receive(self) -> None:
        with self._sandbox._calling():
            self.add(next(self._call))
            if self.exit is not None:
                next(self._call, None)  # its status, so that the call ends as OK
