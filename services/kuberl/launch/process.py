"""One service of a job as a process of this machine."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from kuberl.errors import STOPPED
from kuberl.launch import forks
from kuberl.mesh.node import join_address
from kuberl.spec.flags import ServeFlags


@dataclass(eq=False)
class Process:
    flags: ServeFlags
    env: dict[str, str]
    log: Path
    exit_file: Path
    gpus: list[str]
    template: forks.Template | None = None
    child: subprocess.Popen[bytes] | forks.Forked | None = field(default=None, repr=False)
    _stdin: int = -1  # the launcher holds it open, and the process exits when it closes

    @property
    def role(self) -> str:
        return self.flags.role

    @property
    def rank(self) -> int:
        return self.flags.rank

    @property
    def name(self) -> str:
        return f"{self.role}-{self.rank}"

    @property
    def pid(self) -> int | None:
        return self.child.pid if self.child else None

    @property
    def _ready_file(self) -> Path:
        return self.exit_file.with_suffix(".ready")

    def url(self, path: str) -> str:
        return f"http://{join_address(self.flags.host, self.flags.http_port)}/{path}"

    def start(self, gang: str, inherit: Sequence[int]) -> None:
        """In a session of its own, so that Ctrl-C reaches only the launcher and a kill reaches all that it started."""
        self.exit_file.unlink(missing_ok=True)
        self._ready_file.unlink(missing_ok=True)
        arguments = self.flags.but(gang=gang, exit_file=self.exit_file, ready_file=self._ready_file).arguments()
        stdin, self._stdin = os.pipe()
        with self.log.open("ab") as log:
            if self.template:
                with contextlib.suppress(OSError):  # the template was killed
                    self.child = self.template.start(arguments, self.env, [stdin, log.fileno(), *inherit])
            self.child = self.child or subprocess.Popen(
                [sys.executable, "-P", "-m", "kuberl", *arguments],
                env=self.env,
                stdin=stdin,
                stdout=log,
                stderr=log,
                start_new_session=True,
                pass_fds=inherit,
            )
        os.close(stdin)

    def status(self) -> int | None:
        """Its exit status, once it has ended."""
        return self.child.poll() if self.child else None

    def has_been_ready(self) -> bool:
        """Since its latest start."""
        return self._ready_file.exists()

    def cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            return float(sum(psutil.Process(self.child.pid).cpu_times()[:2])) if self.child else 0
        return 0

    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return self.child is not None and psutil.Process(self.child.pid).status() == psutil.STATUS_STOPPED
        return False

    def terminate(self) -> None:
        if self.child:
            self.child.terminate()

    def kill(self) -> None:
        if self.child:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()
            os.close(self._stdin)
            self.child = None

    def message(self) -> str:
        """What it wrote as it exited."""
        return self.exit_file.read_text(errors="replace") if self.exit_file.exists() else ""

    def error(self) -> str:
        """Why it ended, for people."""
        if self.status() == STOPPED:
            return "it was told to stop"
        if message := self.message():
            return message
        if (status := self.status() or 0) < 0:
            hint = ", perhaps for want of memory" if status == -signal.SIGKILL else ""
            return f"it was ended by {signal.Signals(-status).name}{hint}"
        tail = self.log.read_bytes()[-4000:].decode(errors="replace").splitlines()[-15:]
        return "\n".join([f"it ended with status {status}", *tail])


class Ports:
    """Linux lets a child listen on a port that we keep bound, so nobody takes it before a start or a restart."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._reserved: list[socket.socket] = []

    def reserve(self) -> int:
        reserved = socket.socket(socket.AF_INET6 if ":" in self._host else socket.AF_INET)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind((self._host, 0))
        port = int(reserved.getsockname()[1])
        if sys.platform == "linux":
            self._reserved.append(reserved)
        else:
            reserved.close()
        return port

    def close(self) -> None:
        for reserved in self._reserved:
            reserved.close()
