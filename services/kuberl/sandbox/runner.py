"""The service's end of the launcher: one execution, as a stream of its output."""

import asyncio
import contextlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path

from kuberl.errors import InputError
from kuberl.sandbox.launcher import Execution
from kuberl.v1.sandbox_pb2 import Exit, OutputPart

_CHUNK = 1 << 16


class SetupError(Exception):
    """The command could not be confined, so it was not run."""


class Runner:
    def __init__(self, *, confined: bool) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="kuberl-sandbox-"))
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [
            sys.executable,
            "-P",
            "-m",
            "kuberl.sandbox.launcher",
            str(self.root),
            "confined" if confined else "open",
        ]
        with theirs:
            # In a session of its own, so that it lives to clear up after whatever kills the service.
            self._launcher = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)

    async def start(self) -> None:
        """Tries one execution, so that a machine that cannot confine is found out now."""

        async def nothing() -> AsyncIterator[bytes]:
            yield b""

        try:
            if (said := await asyncio.to_thread(self._channel.recv, 4096)) != b"ready":
                raise SetupError(said.decode())
            trial = Execution([sys.executable, "-c", ""], {}, str(self.root), 120, 1 << 30, 1, 1 << 30)
            *output, last = [part async for part in self.execute(trial, nothing(), _CHUNK)]
            if last.exit.code:
                raise SetupError(
                    f"Python fails there: {b''.join(part.stderr for part in output).decode(errors='replace')}"
                )
        except SetupError as error:
            raise InputError(
                f"spec.sandbox: the model's code cannot be confined here ({error}). That needs Linux 5.13+ with "
                "Landlock enabled, and libseccomp. To run it with no confinement, set sandbox.unconfined to true."
            ) from None

    async def watch(self) -> None:
        while self._launcher.poll() is None:
            await asyncio.sleep(1)
        raise RuntimeError(f"the launcher ended with status {self._launcher.returncode}")

    async def close(self) -> None:
        self._channel.close()
        await asyncio.to_thread(self._launcher.wait, 30)

    async def execute(
        self, execution: Execution, stdin: AsyncIterator[bytes], most_output: int
    ) -> AsyncGenerator[OutputPart, None]:
        """Ends with an Exit. However it ends, nothing that the command started is alive by then."""
        ours, theirs = socket.socketpair()
        (child_in, to_child), (from_out, child_out), (from_err, child_err) = os.pipe(), os.pipe(), os.pipe()
        with theirs:
            socket.send_fds(self._channel, [b"x"], [theirs.fileno(), child_in, child_out, child_err])
        for descriptor in (child_in, child_out, child_err):
            os.close(descriptor)
        parts: asyncio.Queue[OutputPart | None] = asyncio.Queue(4)
        pumps = [_feed(to_child, stdin), _drain(from_out, "stdout", parts), _drain(from_err, "stderr", parts)]
        tasks = [asyncio.create_task(pump) for pump in pumps]
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            writer.write(pickle.dumps(tuple(execution)))
            room = most_output
            open_pipes = 2
            while open_pipes and room >= 0:
                if (part := await parts.get()) is None:
                    open_pipes -= 1
                    continue
                yield OutputPart(stdout=part.stdout[:room]) if part.stdout else OutputPart(stderr=part.stderr[:room])
                room -= len(part.stdout or part.stderr)
            if room < 0:
                writer.write_eof()
            result = pickle.loads(said) if (said := await reader.read()) else "its monitor died"
            if isinstance(result, str):
                raise SetupError(result)
            code, limit, seconds = result
            yield OutputPart(exit=Exit(code=code, limit=limit or ("outputBytes" if room < 0 else ""), seconds=seconds))
        finally:
            for task in tasks:
                task.cancel()
            try:
                with contextlib.suppress(OSError):
                    writer.write_eof()
                    await reader.read()
            finally:
                writer.close()
                await asyncio.wait(tasks)


async def _ready(descriptor: int, *, writing: bool) -> None:
    loop = asyncio.get_running_loop()
    event = asyncio.Event()
    (loop.add_writer if writing else loop.add_reader)(descriptor, event.set)
    try:
        await event.wait()
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(descriptor)


async def _feed(descriptor: int, chunks: AsyncIterator[bytes]) -> None:
    os.set_blocking(descriptor, False)
    try:
        with contextlib.suppress(BrokenPipeError):
            async for chunk in chunks:
                rest = memoryview(chunk)
                while rest:
                    await _ready(descriptor, writing=True)
                    with contextlib.suppress(BlockingIOError):
                        rest = rest[os.write(descriptor, rest) :]
    finally:
        os.close(descriptor)


async def _drain(descriptor: int, stream: str, parts: asyncio.Queue[OutputPart | None]) -> None:
    os.set_blocking(descriptor, False)
    try:
        while True:
            await _ready(descriptor, writing=False)
            with contextlib.suppress(BlockingIOError):
                if not (data := os.read(descriptor, _CHUNK)):
                    return await parts.put(None)
                await parts.put(OutputPart(stdout=data) if stream == "stdout" else OutputPart(stderr=data))
    finally:
        os.close(descriptor)
