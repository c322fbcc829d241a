"""Rows that kill the process that runs them, and processes that must end or must not."""

import json
import signal
import time

import psutil
import pytest

from tests.support import audit
from tests.support.jobs import alive, until

CODE = """
import os, pathlib, re

class Fatal:
    def reset(self): ...
    def step(self, reply, answer):
        if answer == 3:
            os._exit(1)
        return None, len(set(reply)), True

def fatal(completion, answer):
    if answer == 3:
        os.kill(os.getppid(), 9)
    return len(set(completion))

class Stuck:
    def reset(self): ...
    def step(self, reply):
        pathlib.Path(__file__).with_name("stuck").touch()
        re.match("(a+)+b", "a" * 99)
"""
FATAL_PROMPT = """
import os
from kuberl.rollout.embedded import EmbeddedEngine
from tests.support import tiny
real, mark = EmbeddedEngine.generate, tiny.tokenizer().encode("3")[0]
EmbeddedEngine.generate = lambda self, asked: os._exit(1) if mark in asked.token_ids else real(self, asked)
"""


@pytest.mark.parametrize(("role", "workers"), [("environment", 1), ("environment", 4), ("reward", 1), ("rollout", 1)])
def test_only_the_row_that_kills_a_process_is_left_out(project, role, workers):
    project.write("code.py", CODE)
    tasks = {
        "environment": project.task(environment={"python": "code.py:Fatal"}, rewards=[]),
        "reward": project.task(rewards=[{"python": "code.py:fatal"}]),
        "rollout": project.task(),
    }
    project.patch = FATAL_PROMPT if role == "rollout" else ""
    project.manifest(
        tasks=[tasks[role]],
        algorithm={"groupSize": 4, "groupsPerStep": 6, "maxStaleness": 1},
        training={"epochs": 2, "learningRate": 1e-3},
        coordinator={"workers": 2 if workers > 1 else 0},
        environment={"workers": workers},
    )
    said = project.train().stderr
    assert f"train.jsonl:4: it kills the {role} process even alone" in said and said.count("it kills") == 1
    failed = [row["row"] for rows in project.journal().values() for row in rows if row["outcome"] == "failed"]
    assert failed == [3] * 8
    audit.assert_each_row_once(project, rows=12, epochs=2, group_size=4)


def test_code_that_holds_the_interpreter_ends_with_the_launcher(project):
    project.write("code.py", CODE)
    project.manifest(tasks=[project.task(environment={"python": "code.py:Stuck"}, rewards=[])])
    project.patch = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)"  # the suite may run under nohup
    launcher = project.start()
    project.wait_for((project.folder / "stuck").exists)
    pids = project.pids()
    assert str(pids["environment-0"]) in project.train(status=2).stderr.partition("(pid ")[2]
    launcher.send_signal(signal.SIGHUP)
    try:
        until(lambda: not any(map(alive, pids.values())), 60)
    finally:
        for pid in filter(alive, pids.values()):
            psutil.Process(pid).kill()


def test_a_launcher_that_was_suspended_restarts_nothing(project):
    project.patch = """
from kuberl import restarts
restarts.is_frozen = lambda silent, idle: silent > 9
"""
    project.hold_at(1)
    launcher = project.start()
    project.wait_for(lambda: project.lines() and json.loads((project.run / ".live.json").read_text())["steps"])
    launcher.send_signal(signal.SIGSTOP)
    time.sleep(10)
    launcher.send_signal(signal.SIGCONT)
    project.hold_at(None)
    project.finish()
    assert "Restarting" not in (project.folder / "launcher.log").read_text()
