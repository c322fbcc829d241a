"""Processes for tests, forked from one that has imported torch. That saves each about ten seconds."""

import multiprocessing
import os
import subprocess
import sys

from kuberl.cli.main import main
from kuberl.launch.forks import ROLES

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([*(f"kuberl.{role}.main" for role in ROLES), "kuberl.cli.check", "peft"])


class Command:
    """`kuberl ARGUMENTS`, with as much of subprocess.Popen as the tests use. Its output goes to files, by name."""

    def __init__(self, arguments, cwd, patch, stdout, stderr):
        """`patch` is code that runs first. The services that the launcher forks inherit what it changes."""
        self._process = CONTEXT.Process(target=_run, args=(arguments, cwd, dict(os.environ), patch, stdout, stderr))
        self._process.start()
        self.kill = self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("kuberl", timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self._process.pid, number)


def _run(arguments, cwd, env, patch, *outputs):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for stream, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream)
    sys.argv = ["kuberl", *arguments]
    exec(patch, {})
    main()
