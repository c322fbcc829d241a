"""A loop that answers heartbeats waits for no store and for no tokeniser."""

import re

from tests.support.store import Store

# Notes each call to the store that is made on a running event loop. A write of a journal file waits for the file `go`.
SLOW_STORE = """
import asyncio, os, pathlib, sys, time, traceback
import fsspec.asyn, s3fs.core

here, sync = pathlib.Path.cwd(), fsspec.asyn.sync

def watched(loop, function, *args, **kwargs):
    if asyncio._get_running_loop() and "serve" in sys.argv:
        with (here / "on-a-loop").open("a") as file:
            print(sys.argv[2], *traceback.format_stack()[-12:], file=file)
    if function.__name__ == "_pipe_file" and "step-000002.parquet" in args[0]:
        (here / "waiting").touch()
        while not (here / "go").exists():
            time.sleep(0.05)
    return sync(loop, function, *args, **kwargs)

fsspec.asyn.sync = s3fs.core.sync = watched
"""
# Tokenising a huge text waits for the file `go`.
SLOW_TOKENISER = """
import pathlib, time
from kuberl.chat.template import Chat

here, encode = pathlib.Path.cwd(), Chat.tokenise

def waiting(self, text):
    if len(text) > 3_000_000:
        (here / "waiting").touch()
        while not (here / "go").exists():
            time.sleep(0.05)
    return encode(self, text)

Chat.tokenise = waiting
"""
FLOOD = """
import itertools
episodes = itertools.count()

class Flood:
    def reset(self): ...
    def step(self, reply):
        return ("éé x" * 1_200_000, 0, False) if next(episodes) == 0 else (None, len(set(reply)), True)
"""


def assert_heartbeats_are_answered_while_waiting(project):
    def heartbeats():
        page = project.get("coordinator-0", "/metrics") or ""
        return sum(map(float, re.findall(r'^kuberl_rpc_requests_total{code="OK".*Heartbeat.*} (\S+)', page, re.M)))

    project.wait_for((project.folder / "waiting").exists)
    before = project.wait_for(heartbeats)
    project.wait_for(lambda: heartbeats() >= before + 8)
    (project.folder / "go").touch()
    project.finish()
    assert "gone silent" not in project.log("coordinator-0")
    assert "Restarting" not in (project.folder / "launcher.log").read_text()


def test_a_slow_store_holds_up_no_event_loop(project, monkeypatch):
    project.manifest(
        evaluation={"tasks": [project.task()]},
        checkpoint={"everySteps": 1, "keep": 1, "journalSteps": 1},
        broadcast={"transport": "storage"},
    )
    with Store(project.folder / "store") as store:
        for name, value in store.env.items():
            monkeypatch.setenv(name, value)
        project.uri = "s3://runs/team/slow"
        project.run = project.folder / "runs/s3-runs-team-slow"
        project.patch = SLOW_STORE
        project.start()
        assert_heartbeats_are_answered_while_waiting(project)
    found = project.folder / "on-a-loop"
    assert not found.exists(), found.read_text()


def test_an_observation_of_7_mb_holds_up_no_heartbeat(project):
    project.write("flood.py", FLOOD)
    project.manifest(tasks=[project.task(environment={"python": "flood.py:Flood"}, rewards=[])], training={"steps": 1})
    project.patch = SLOW_TOKENISER
    project.start()
    assert_heartbeats_are_answered_while_waiting(project)
    assert [row["outcome"] for row in project.journal()[1]] == ["trained"] * 8
