"""The sandbox's client: an episode's confined folder, and the handle with which users' functions run commands in it."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from kuberl.mesh.client import Link, PeerError, calling, connect
from kuberl.mesh.identity import Identity
from kuberl.mesh.leases import holding
from kuberl.spec.services import Limits, size_in_bytes
from kuberl.v1 import sandbox_pb2
from kuberl.v1.sandbox_pb2 import Command, ExecutePart
from kuberl.v1.sandbox_pb2_grpc import SandboxStub

_CHUNK = 1 << 20
# The service enforces the real time limit. This deadline covers the largest limit plus time in its queue.
_CALL_SECONDS = 2 * 86400


class SandboxLostError(Exception):
    """The sandbox service went away. The episode starts over, since the model is not at fault."""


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
        self._lock = threading.Lock()
        self._count = 0
        self._since = 0.0
        self._total = 0.0

    def __call__(self, waiting: bool) -> None:
        with self._lock:
            self._total = self.seconds()
            self._since = time.monotonic()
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
        self._identity = identity
        self._address = address
        self._lease = lease
        self._on_wait = on_wait
        self._loop = loop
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
        with Process(self, command, stdin=stdin, files=files, seconds=seconds, scratch=scratch) as process:
            return process.finish().result()

    async def arun(self, command: str | Sequence[str], **options: Any) -> Result:
        with Process(self, command, output_bytes=0, **options) as process:
            return await asyncio.wrap_future(process.finish())

    @functools.cached_property
    def _stub(self) -> Any:
        """A handle lasts one episode, so the next takes up a renewed certificate."""
        return _stub(Identity.read(self._identity), self._address, asyncio.get_running_loop())


class Process:
    """A running command. Its call is made on the sandbox's loop, and any thread may talk to it."""

    def __init__(
        self,
        sandbox: Sandbox,
        command: str | Sequence[str],
        *,
        stdin: str = "",
        files: Mapping[str, str | bytes] | None = None,
        seconds: float | None = None,
        scratch: bool = False,
        output_bytes: int = 0,  # in place of the job's limit
        shares_turn: bool = False,
    ) -> None:
        if not (argv := ["sh", "-c", command] if isinstance(command, str) else command):
            raise ValueError("the command is empty")
        encoded = {
            name: text.encode(errors="replace") if isinstance(text, str) else text
            for name, text in (files or {}).items()
        }
        if sum(map(len, encoded.values())) > 32 << 20:
            raise ValueError("files may hold 32 MiB in all")
        asked = Command(lease=sandbox._lease, argv=argv, files=encoded, seconds=seconds or 0, scratch=scratch)
        asked.output_bytes = output_bytes
        asked.shares_turn = shares_turn
        self._sandbox = sandbox
        self._loop = sandbox._loop or _own_loop()
        self._input: asyncio.Queue[ExecutePart | None] = asyncio.Queue()
        self._input.put_nowait(ExecutePart(command=asked))
        self._output: SimpleQueue[bytes | None] = SimpleQueue()
        self._unread = bytearray()
        self.write(stdin.encode(errors="replace"))
        self._result = asyncio.run_coroutine_threadsafe(self._run(), self._loop)
        self._result.add_done_callback(lambda _: self._output.put(None))

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.finish().cancel()

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), _CHUNK):
            self._loop.call_soon_threadsafe(self._input.put_nowait, ExecutePart(stdin=data[start : start + _CHUNK]))

    def read_line(self) -> bytes:
        """Empty once the command has ended."""
        searched = 0
        while (end := self._unread.find(b"\n", searched)) < 0:
            searched = len(self._unread)
            if (chunk := self._output.get()) is None:
                self._output.put(None)
                self._result.result()  # raises if the sandbox was lost
                return b""
            self._unread += chunk
        line = bytes(self._unread[: end + 1])
        del self._unread[: end + 1]
        return line

    def finish(self) -> Future[Result]:
        """Closes its input."""
        self._loop.call_soon_threadsafe(self._input.put_nowait, None)
        return self._result

    async def _run(self) -> Result:
        async def parts() -> AsyncIterator[ExecutePart]:
            while (part := await self._input.get()) is not None:
                yield part

        stdout, stderr = [], []
        waiting = False
        call = self._sandbox._stub.Execute(parts(), timeout=_CALL_SECONDS)
        try:
            with calling():
                async for part in call:
                    if part.waiting != waiting:
                        waiting = part.waiting
                        self._sandbox._on_wait(waiting)
                    stdout.append(chunk := part.stdout)
                    stderr.append(part.stderr)
                    self._output.put(chunk)
        except PeerError as error:
            self._sandbox.lost = True
            raise SandboxLostError(str(error)) from None
        finally:
            call.cancel()
            if waiting:
                self._sandbox._on_wait(False)
        out, err = (b"".join(chunks).decode(errors="replace") for chunks in (stdout, stderr))
        return Result(out, err, part.exit.code, part.exit.limit or None, part.exit.seconds)


@functools.cache
def _own_loop() -> asyncio.AbstractEventLoop:
    threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
    return loop


@functools.lru_cache(64)
def _stub(identity: Identity, address: str, loop: asyncio.AbstractEventLoop) -> Any:
    return SandboxStub(connect(identity, "sandbox", address).channel)
