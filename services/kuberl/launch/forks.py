"""Starting services from a process that has already imported torch, which saves each start and restart many seconds.

launcher --fork, before any threads--> template --fork--> waiter --fork--> service
"""

import contextlib
import gc
import importlib
import os
import pickle
import runpy
import select
import signal
import socket
import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn

from kuberl.host import TUNING

if TYPE_CHECKING:
    from kuberl.models import trial

# The roles that are forked, and the module of each.
ROLES = {role: f"kuberl.{role}.main" for role in ("coordinator", "trainer", "broadcast", "rollout")}
ROLES["teacher"] = "kuberl.rollout.teacher"


class Forked:
    """As much of subprocess.Popen as the launcher uses."""

    def __init__(self, status_pipe: int) -> None:
        self._status_pipe = status_pipe
        self._status: int | None = None
        self.pid = _read_number(status_pipe)

    def poll(self) -> int | None:
        return (
            self.wait() if self._status is None and select.select([self._status_pipe], [], [], 0)[0] else self._status
        )

    def wait(self) -> int:
        if self._status is None:
            try:
                self._status = _read_number(self._status_pipe)
            except BrokenPipeError:  # its waiter was killed
                self._status = -signal.SIGKILL
            os.close(self._status_pipe)
        return self._status

    def terminate(self) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)


class Template:
    """Make it before users' code is loaded or a GPU is touched: neither survives a fork."""

    def __init__(self) -> None:
        os.environ.update({**TUNING, **os.environ})  # libraries read these as they load
        gc.disable()  # imports make much that lasts, and little garbage
        for module in ROLES.values():
            importlib.import_module(module)
        gc.freeze()
        gc.enable()
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        sys.stdout.flush()
        if not os.fork():
            try:
                self._socket.close()
                _take_requests(theirs)
            finally:
                os._exit(0)
        theirs.close()

    def start(self, arguments: Sequence[str], env: Mapping[str, str], descriptors: Sequence[int]) -> Forked:
        """Runs `kuberl ARGUMENTS`. `descriptors` are its input, its output and any others. Raises OSError."""
        from kuberl.models import trial

        status_pipe, theirs = os.pipe()
        try:
            changed = {name: value for name, value in env.items() if os.environ.get(name) != value}
            socket.send_fds(self._socket, [pickle.dumps((arguments, changed, trial.PATHS))], [theirs, *descriptors])
        finally:
            os.close(theirs)
        return Forked(status_pipe)


def _take_requests(requests: socket.socket) -> None:
    os.setsid()
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that waiters leave no zombies
    while (received := socket.recv_fds(requests, 1 << 20, 16))[0]:
        status_pipe, *descriptors = received[1]
        if not os.fork():
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if not (service := os.fork()):
                _become_service(status_pipe, descriptors, *pickle.loads(received[0]))
            for each in descriptors:
                os.close(each)
            _write_number(status_pipe, os.waitstatus_to_exitcode(os.waitpid(service, 0)[1]))
            return
        for each in received[1]:
            os.close(each)


def _become_service(
    status_pipe: int, descriptors: list[int], arguments: list[str], env: dict[str, str], paths: dict[str, "trial.Path"]
) -> NoReturn:
    os.setsid()
    _write_number(status_pipe, os.getpid())
    os.close(status_pipe)
    for stream, source in enumerate((descriptors[0], descriptors[1], descriptors[1])):
        os.dup2(source, stream)
    os.environ.update(env)
    try:
        import torch

        from kuberl.models import trial

        trial.PATHS.update(paths)
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))
        sys.argv = ["kuberl", *arguments]
        runpy.run_module("kuberl", run_name="__main__")
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _write_number(pipe: int, number: int) -> None:
    os.write(pipe, number.to_bytes(4, signed=True))


def _read_number(pipe: int) -> int:
    if not (data := os.read(pipe, 4)):
        raise BrokenPipeError
    return int.from_bytes(data, signed=True)
