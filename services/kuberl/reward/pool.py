"""Worker processes, each killed and replaced when a grading passes its time or memory limit."""

import asyncio
import contextlib
import json
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

import psutil

from kuberl.errors import InputError
from kuberl.executions import Waits
from kuberl.mesh.client import MAX_MESSAGE_BYTES
from kuberl.usercode import NoSandboxError

START_SECONDS = 300
# How much one grading may add to its worker. Watched from outside, as an address-space limit would break torch.
MEMORY_BYTES = 2 << 30


class OverLimitError(Exception):
    """The grading took too much time or memory."""


class WorkerLostError(Exception):
    """The worker died by itself."""


class Pool:
    def __init__(self, rewards: Mapping[str, Any], size: int) -> None:
        """What each worker loads: by place in the manifest, the reward, its rows' columns and if there is a sandbox."""
        self._rewards = rewards
        self._workers = [_Worker() for _ in range(size)]
        # Last in, first out: a worker starts only when all that are running are busy.
        self._idle: asyncio.LifoQueue[_Worker] = asyncio.LifoQueue()
        for worker in reversed(self._workers):
            self._idle.put_nowait(worker)

    async def start(self) -> None:
        """Starts one worker, so that code that cannot load fails now."""
        try:
            await self._workers[0].start(self._rewards)
        except (OverLimitError, WorkerLostError) as error:
            raise InputError(f"{', '.join(self._rewards)}: loading the rewards failed: {error}") from None

    async def grade(self, request: Mapping[str, Any], seconds: float) -> dict[str, Any]:
        worker = await self._idle.get()
        try:
            try:
                await worker.start(self._rewards)
            except (OverLimitError, InputError) as error:
                raise WorkerLostError(f"a new worker did not start: {error}") from None
            return await worker.ask(request, seconds, MEMORY_BYTES)
        except BaseException:
            worker.kill()
            raise
        finally:
            self._idle.put_nowait(worker)

    async def close(self) -> None:
        for process in [worker.kill() for worker in self._workers]:
            if process:
                await process.wait()


class _Worker:
    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None

    async def start(self, rewards: Mapping[str, Any]) -> None:
        if self._process is not None and self._process.returncode is None:
            return
        pipe = asyncio.subprocess.PIPE
        self._process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",
            "-m",
            "kuberl.reward.worker",
            str(os.getpid()),
            stdin=pipe,
            stdout=pipe,
            limit=MAX_MESSAGE_BYTES // 2,
        )
        if "error" in (loaded := await self.ask(rewards, START_SECONDS, sys.maxsize)):
            raise (NoSandboxError if loaded["no_sandbox"] else InputError)(loaded["error"])

    async def ask(self, request: Mapping[str, Any], seconds: float, memory: int) -> dict[str, Any]:
        process = self._process
        assert process and process.stdin and process.stdout
        deadline = time.monotonic() + seconds
        ceiling = self._memory() + memory
        process.stdin.write(json.dumps(request).encode() + b"\n")
        waits = Waits()  # for a turn in the sandbox, which is not the grading's own time
        while True:
            reading = asyncio.create_task(process.stdout.readline())
            try:
                while not (await asyncio.wait([reading], timeout=min(0.2, seconds)))[0]:
                    if time.monotonic() > deadline + waits.seconds():
                        raise OverLimitError(f"it took over {seconds:g} s")
                    if self._memory() > ceiling:
                        raise OverLimitError(f"it took over {memory >> 20} MiB")
                line = reading.result()
            except ValueError:
                raise WorkerLostError("its result is too large") from None
            finally:
                reading.cancel()
            if not line.endswith(b"\n"):
                raise WorkerLostError(f"its process ended with status {await process.wait()}")
            if "waiting" not in (said := dict(json.loads(line))):
                return said
            waits(said["waiting"])

    def kill(self) -> asyncio.subprocess.Process | None:
        process, self._process = self._process, None
        if process is not None and process.returncode is None:
            with contextlib.suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                for member in [parent, *parent.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        member.kill()
        return process

    def _memory(self) -> int:
        with contextlib.suppress(psutil.Error):
            return int(psutil.Process(self._process.pid).memory_info().rss) if self._process else 0
        return 0
