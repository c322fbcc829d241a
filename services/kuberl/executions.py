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

from kuberl.mesh.client import connect_blocking
from kuberl.mesh.identity import Identity
from kuberl.v1.sandbox_pb2 import Command, ExecutePart, Exit
from kuberl.v1.sandbox_pb2_grpc import SandboxStub

_CHUNK = 1 << 20
# To one replica. gRPC's blocking calls poll, and a thousand of them would starve the rest of the process.
_CALLS_AT_ONCE = 64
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
    def __init__(self, identity: Path, address: str, lease: str, on_wait: Callable[[bool], None]) -> None:
        """`on_wait` hears when a command begins and ends to wait for its turn."""
        self._on_wait = on_wait
        self._identity, self._address, self._lease = identity, address, lease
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
        with self._start(command, files or {}, seconds, scratch) as process:
            process.write(stdin.encode(errors="replace"))
            return process.finish()

    async def arun(self, command: str | Sequence[str], **options: Any) -> Result:
        return await asyncio.to_thread(self.run, command, **options)

    @contextlib.contextmanager
    def _start(
        self,
        command: str | Sequence[str],
        files: Mapping[str, str | bytes],
        seconds: float | None,
        scratch: bool,
        output_bytes: int = 0,
    ) -> Iterator["Process"]:
        argv = ["sh", "-c", command] if isinstance(command, str) else command
        if not argv:
            raise ValueError("the command is empty")
        encoded = {
            name: text.encode(errors="replace") if isinstance(text, str) else text for name, text in files.items()
        }
        if sum(map(len, encoded.values())) > 32 << 20:
            raise ValueError("files may hold 32 MiB in all")
        first = Command(
            lease=self._lease,
            argv=argv,
            files=encoded,
            seconds=seconds or 0,
            scratch=scratch,
            output_bytes=output_bytes,
        )
        stub, calls = _connection(Identity.read(self._identity), self._address)
        if not calls.acquire(blocking=False):
            self._on_wait(True)
            calls.acquire()
            self._on_wait(False)
        try:
            with contextlib.closing(Process(self, stub, first)) as process:
                yield process
        finally:
            calls.release()


def converse(
    sandbox: Sandbox, argv: str | Sequence[str], files: Mapping[str, str], seconds: float
) -> contextlib.AbstractContextManager["Process"]:
    """A command in a scratch folder, with the caller's own limits. It is no part of the users' handle."""
    return sandbox._start(argv, files, seconds, True, 64 << 20)


@functools.lru_cache(64)
def _connection(identity: Identity, address: str) -> tuple[Any, threading.Semaphore]:
    return SandboxStub(connect_blocking(identity, "sandbox", address)), threading.Semaphore(_CALLS_AT_ONCE)


class Process:
    def __init__(self, sandbox: Sandbox, stub: Any, command: Command) -> None:
        self._sandbox, self._waiting = sandbox, False
        self._input: queue.SimpleQueue[ExecutePart | None] = queue.SimpleQueue()
        self._input.put(ExecutePart(command=command))
        self._call = stub.Execute(iter(self._input.get, None), timeout=_CALL_SECONDS)
        self._stdout, self._stderr = bytearray(), bytearray()
        self.exit: Exit | None = None

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), _CHUNK):
            self._input.put(ExecutePart(stdin=data[start : start + _CHUNK]))

    def read_line(self) -> bytes:
        """Empty once the command has ended."""
        searched = 0
        while self._stdout.find(b"\n", searched) < 0 and self.exit is None:
            searched = len(self._stdout)
            self._receive()
        line = bytes(self._stdout[: self._stdout.find(b"\n") + 1])
        del self._stdout[: len(line)]
        return line

    def finish(self) -> Result:
        self._input.put(None)
        while self.exit is None:
            self._receive()
        stdout, stderr = (each.decode(errors="replace") for each in (self._stdout, self._stderr))
        return Result(stdout, stderr, self.exit.code, self.exit.limit or None, self.exit.seconds)

    def close(self) -> None:
        self._input.put(None)
        if self.exit is None:
            self._call.cancel()
        self._wait(False)

    def _wait(self, waiting: bool) -> None:
        if waiting != self._waiting:
            self._waiting = waiting
            self._sandbox._on_wait(waiting)

    def _receive(self) -> None:
        try:
            part = next(self._call)
        except grpc.RpcError as error:
            self._sandbox.lost = True
            raise SandboxLostError(f"{error.code().name}: {error.details()}") from None
        if part.HasField("waiting"):
            self._wait(part.waiting)
        self._stdout += part.stdout
        self._stderr += part.stderr
        if part.HasField("exit"):
            self.exit = part.exit
            with contextlib.suppress(grpc.RpcError):
                next(self._call, None)  # its status, so that it ends as OK
