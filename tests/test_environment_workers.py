"""One episode's code holds up, or takes down, no more than its own worker."""

import asyncio
import os

import pytest

from kuberl.environment import pool
from tests.support.jobs import alive, until

CODE = """
import asyncio, itertools, multiprocessing, os, pathlib, re, socket, subprocess, time

here = pathlib.Path(__file__).parent
if (here / "port").exists():
    (taken := socket.socket(socket.AF_UNIX)).bind(f"\\0{os.environ['TAKEN']}")

def first(path):
    return not path.exists() and path.write_text(str(os.getpid()))

class Doing:
    def reset(self): ...
    async def step(self, reply):
        if reply == "hold":
            first(here / "pid")
            re.match("(a+)+b", "a" * 99)
        if reply == "hold once" and first(here / "pid"):
            time.sleep(600)
        if reply == "die once" and first(here / "pid"):
            (here / "child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
            os._exit(1)
        if reply == "loop":
            first(here / "pid")
            await asyncio.to_thread(time.sleep, 600)
        if reply == "pool":
            with multiprocessing.Pool(1) as others:
                assert others.map(first, [here / "pid"])
        return None, os.getpid(), True

class Counting(Doing):
    count = itertools.count()
    async def step(self, reply):
        return None, next(self.count), True

class Looping(Doing):
    def step(self, reply):
        while reply == "loop":
            first(here / "pid")
            time.sleep(0.1)
        return None, os.getpid(), True
"""


async def start(stage, name="Doing", workers=2, **task):
    stage.project.write("code.py", CODE)
    await stage.start({"environment": {"python": f"code.py:{name}"}} | task, environment={"workers": workers})


async def noted_pid(project, name="pid"):
    path = project.folder / name
    return int(await asyncio.to_thread(until, lambda: path.exists() and path.read_text()))


async def test_episodes_share_a_modules_variables_unless_workers_are_set(stage):
    stage.project.write("code.py", CODE)
    await stage.start({"environment": {"python": "code.py:Counting"}})
    stage.model.pause = 1
    groups = await asyncio.gather(*(stage.group(lambda _: "go", 4, row) for row in range(3)))
    assert sorted(each.reward for group in groups for each in group) == list(range(12))


async def test_episodes_are_spread_and_may_have_pools_of_their_own(stage):
    await start(stage, workers=4)
    stage.model.pause = 1
    groups = await asyncio.gather(*(stage.group(lambda _: "go", 6, row) for row in range(4)))
    pids = {each.reward for group in groups for each in group}
    assert len(pids) == 4 and os.getpid() not in pids
    assert all(len({each.reward for each in group}) <= 2 for group in groups)
    assert (await stage.play("pool")).reward in pids


async def test_code_that_holds_the_interpreter_times_out_while_others_go_on(stage, project, monkeypatch):
    monkeypatch.setattr(pool, "ABANDONED_SECONDS", 1)
    await start(stage, timeoutSeconds=5)
    holding = asyncio.create_task(stage.play("hold"))
    pid = await noted_pid(project)
    await asyncio.sleep(2 * pool.STALL_SECONDS)
    others = await stage.group(lambda _: "go", 6)
    assert {each.ending for each in others} == {"stop"} and pid not in {each.reward for each in others}
    assert (await holding).ending == "timeout"
    await asyncio.to_thread(until, lambda: not alive(pid), 60)


@pytest.mark.parametrize("reply", ["hold once", "die once"])
async def test_a_worker_that_is_stuck_or_dead_is_replaced_and_its_episodes_start_over(
    stage, project, monkeypatch, reply
):
    monkeypatch.setattr(pool, "STUCK_SECONDS", 3)
    await start(stage, workers=1)
    episodes = await stage.group(lambda _: reply, 3)
    assert {each.ending for each in episodes} == {"stop"} and await noted_pid(project) not in {
        each.reward for each in episodes
    }
    gone = await noted_pid(project, "child" if reply == "die once" else "pid")
    await asyncio.to_thread(until, lambda: not alive(gone), 60)


@pytest.mark.parametrize("name", ["Looping", "Doing"])
async def test_sync_code_that_outlives_its_episode_is_ended(stage, project, monkeypatch, name):
    monkeypatch.setattr(pool, "ABANDONED_SECONDS", 1)
    await start(stage, name, workers=1, timeoutSeconds=1)
    assert (await stage.play("loop")).ending == "timeout"
    pid = await noted_pid(project)
    await asyncio.to_thread(until, lambda: not alive(pid), 60)
    assert (await stage.play("go")).reward not in (0, pid)


async def test_code_that_can_load_only_once_still_runs(stage, project, monkeypatch, caplog):
    monkeypatch.setenv("TAKEN", str(project.write("port", "")))
    await start(stage)
    assert len({each.reward for each in await stage.group(lambda _: "go", 4)}) == 1
    assert "set environment.workers" in caplog.text


@pytest.mark.exhaustive
async def test_such_code_gets_a_new_worker_once_the_old_one_has_gone(stage, project, monkeypatch):
    monkeypatch.setenv("TAKEN", str(project.write("port", "")))
    monkeypatch.setattr(pool, "ABANDONED_SECONDS", 0.5)
    await start(stage, workers=1, timeoutSeconds=1)
    assert (await stage.play("loop")).ending == "timeout"
    stage.model.pause = 6  # which keeps the old worker
    old = (await stage.play("go")).reward
    await asyncio.to_thread(until, lambda: not alive(int(old)), 60)
    stage.model.pause = 0
    assert (await stage.play("go")).reward not in (None, old)
