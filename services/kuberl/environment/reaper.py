"""Ending a whole tree of processes, even those that have left their session or lost their parent.

As a program it guards a command: `python reaper.py LIFELINE PROGRAM [ARGUMENT...]`.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def guard(lifeline: int, closing: tuple[int, ...] = ()) -> None:
    """Forks, and returns in the child. The parent closes the descriptors in `closing`, and waits.

    When the child ends, or the lifeline's other end is closed, it kills all below it and exits with the child's status.
    """
    # A session of its own, so that it lives to clear up after whatever kills its service's process group.
    os.setsid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if not (child := os.fork()):
        os.setpgid(0, 0)
        return os.close(lifeline)
    for descriptor in closing:
        os.close(descriptor)
    status = _wait(child, lifeline)
    with contextlib.suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    # Orphans become this process's children, so none is left once it has no child.
    with contextlib.suppress(ChildProcessError):
        while True:
            for each in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    each.kill()
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(status if status >= 0 else 128 - status)


def _wait(child: int, lifeline: int) -> int:
    woken, waking = os.pipe()
    os.set_blocking(waking, False)
    signal.set_wakeup_fd(waking)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    watched = select.poll()
    for descriptor in (woken, lifeline):
        watched.register(descriptor, select.POLLIN)
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])
        if lifeline in dict(watched.poll()):
            return -signal.SIGKILL
        os.read(woken, 4096)


if __name__ == "__main__":
    guard(int(sys.argv[1]), closing=(0,))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    try:
        os.execvp(sys.argv[2], sys.argv[2:])
    except OSError as error:
        sys.exit(f"{sys.argv[2]} cannot be run: {error.strerror}")
