"""The process that starts executions. It has no threads and no gRPC, so it can fork.

service --a socket and three pipes--> launcher --fork--> monitor --fork, confine, exec--> the command

The monitor holds the command to its limits, and ends all that it started when it exits or the socket closes. So nothing
is left behind even if the service is killed.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import pickle
import resource
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from kuberl.sandbox import usage

_WATCH_SECONDS = 0.05
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_NOTIFICATION_RECEIVE = 0xC0502100
_NOTIFICATION_SEND = 0xC0182101
_CONTINUE = 1
_libc = ctypes.CDLL(None)

# Confines the calling process to a folder, and returns the descriptor on which its forks are asked for.
Confine = Callable[[str], int]


class Execution(NamedTuple):
    argv: list[str]
    files: dict[str, bytes]
    folder: str
    seconds: float
    memory: int
    processes: int
    disk: int


def main() -> None:
    root = sys.argv[1]
    channel = socket.socket(fileno=os.dup(0))
    confine = None
    if sys.argv[2] == "confined":
        try:
            from kuberl.sandbox.confinement import Confinement

            confine = Confinement().enter
        except Exception as error:
            channel.send(f"{type(error).__name__}: {error}".encode())
            return usage.remove(root)
    channel.send(b"ready")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(channel, 1, 4)[1]:
        with contextlib.suppress(OSError):  # the service sees the socket close, and says so
            if os.fork() == 0:
                channel.close()
                _run_and_exit(_monitor, socket.socket(fileno=descriptors[0]), descriptors[1:], confine)
        for descriptor in descriptors:
            os.close(descriptor)
    with contextlib.suppress(ChildProcessError):
        os.wait()  # for all the monitors
    return usage.remove(root)


def _run_and_exit(function: Callable[..., None], *arguments: Any) -> NoReturn:
    try:
        function(*arguments)
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _monitor(service: socket.socket, stdio: list[int], confine: Confine | None) -> None:
    with service.makefile("rb") as reader:
        if not reader.peek(1):
            return None  # called off already
        execution = Execution(*pickle.load(reader))
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    exits, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    ours, theirs = socket.socketpair()
    started = time.monotonic()
    if (child := os.fork()) == 0:
        _run_and_exit(_become, execution, stdio, theirs, confine)
    for descriptor in (*stdio, theirs.detach()):
        os.close(descriptor)
    try:
        said, forks, _, _ = socket.recv_fds(ours, 4096, 1)
        if said != b"ready":
            return service.sendall(pickle.dumps(said.decode() or "it died before it was confined"))
        code, limit = _watch(execution, child, service.fileno(), exits, forks, started + execution.seconds)
    finally:
        _end_all(child)
    if limit == "disk" or usage.overfills(execution.folder, (), execution.disk):
        # Or each later command would add a little more before it was stopped.
        limit = "disk"
        usage.remove(execution.folder)
        Path(execution.folder).mkdir(exist_ok=True)
    with contextlib.suppress(OSError):
        service.sendall(pickle.dumps((code, limit, time.monotonic() - started)))
    return None


def _become(execution: Execution, stdio: list[int], monitor: socket.socket, confine: Confine | None) -> None:
    try:
        os.setsid()
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        for target, descriptor in enumerate(stdio):
            os.dup2(descriptor, target)
        os.chdir(execution.folder)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        # Two cores, which is also what keeps numpy from starting a thread for each of the machine's.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[(os.getpid() // 2 + offset) % len(cores)] for offset in (0, 1)})
        forks = [confine(execution.folder)] if confine else []
    except Exception as error:
        monitor.send(f"{type(error).__name__}: {error}".encode())
        raise
    socket.send_fds(monitor, [b"ready"], forks)
    os.closerange(3, 1024)
    # From here on a failure is the command's own. Files are written now, so that no link can lead them outside.
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (execution.disk, execution.disk))
        for name, content in execution.files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content)
        for kind, most in (
            (resource.RLIMIT_CORE, 0),
            (resource.RLIMIT_NOFILE, 256),
            (resource.RLIMIT_AS, execution.memory),
        ):
            resource.setrlimit(kind, (most, most))
        os.execvpe(execution.argv[0], execution.argv, {})
    except (OSError, ValueError) as error:
        os.write(2, f"{execution.argv[0]}: {error}\n".encode(errors="replace"))
        os._exit(127)


def _watch(
    execution: Execution, child: int, service: int, exits: int, forks: list[int], deadline: float
) -> tuple[int, str]:
    """The command's exit code, and the limit that ended it, if any."""
    killed = -signal.SIGKILL
    has_forked = not forks
    next_look = time.monotonic() + _WATCH_SECONDS
    waiting = select.poll()
    for descriptor in (service, exits, *forks):
        waiting.register(descriptor, select.POLLIN)
    while True:
        events = dict(waiting.poll(max(min(next_look, deadline) - time.monotonic(), 0) * 1000))
        if service in events:
            return killed, ""
        if exits in events:
            os.read(exits, 4096)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1]), ""
        if forks and events.get(forks[0], 0) & select.POLLIN:
            has_forked = True
            _answer_fork(
                forks[0], sum(usage.status(pid, "Threads") for pid in usage.members(child)) < execution.processes
            )
        if (now := time.monotonic()) >= deadline:
            return killed, "seconds"
        if now >= next_look:
            members = usage.members(child) if has_forked else [child]
            if sum(usage.status(pid, "RssAnon", "RssShmem") for pid in members) * 1024 > execution.memory:
                return killed, "memory"
            if usage.overfills(execution.folder, members, execution.disk):
                return killed, "disk"
            next_look = time.monotonic() + _WATCH_SECONDS


def _answer_fork(listener: int, allowed: bool) -> None:
    """RLIMIT_NPROC would not do: it counts all of a user's processes, and never root's."""
    notification = bytearray(80)
    with contextlib.suppress(OSError):  # the caller has died
        fcntl.ioctl(listener, _NOTIFICATION_RECEIVE, notification)
        verdict = (0, _CONTINUE) if allowed else (-errno.EAGAIN, 0)
        fcntl.ioctl(listener, _NOTIFICATION_SEND, bytes(notification[:8]) + struct.pack("=qiI", 0, *verdict))


def _end_all(child: int) -> None:
    """Orphans become our children, so when we have none, none is left."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.002)
                # Only unconfined code can have left its group.
                for pid in usage.pids():
                    if usage.status(pid, "PPid") == os.getpid():
                        os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
