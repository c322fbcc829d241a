"""The sandbox's overhead, and many episodes open at once: `make bench-episodes`."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import tiny
from tests.support.jobs import Project, family_memory
from tests.support.services import Mesh
from tests.support.stage import call
from tests.test_sandbox import Service

RUNS, EPISODES = 200, 1000

# Episodes are counted in a file, since the environment service has several workers.
CODE = '''
import asyncio, pathlib

HERE = pathlib.Path(__file__).parent

async def meet(sandbox):
    """Returns only when all episodes are in here at once, each with a file in its own folder."""
    await sandbox.arun("echo 1 > mine")
    with (HERE / "inside").open("a") as file:
        file.write(".")
    while not (HERE / "measured").exists():
        await asyncio.sleep(1)
    return (await sandbox.arun("cat mine")).stdout

def met(messages):
    return float(messages[2]["content"].strip() == "1")
'''


def overhead(folder: Path) -> None:
    mesh, times = Mesh(folder), {"bare": [], "confined": []}
    with mesh.process("sandbox", "none") as address:
        box = Service(mesh, address, folder).open()
        ways = {
            "bare": lambda: subprocess.run([sys.executable, "-c", "print(1)"], capture_output=True, text=True),
            "confined": lambda: box.python("print(1)"),
        }
        for _ in range(RUNS):
            for name, run in ways.items():
                started = time.perf_counter()
                assert run().stdout == "1\n"
                times[name].append(1000 * (time.perf_counter() - started))
    bare, confined = (statistics.median(each) for each in times.values())
    print(f"python -c 'print(1)', median of {RUNS}: {bare:.1f} ms bare, {confined:.1f} ms through the sandbox service")


def many(folder: Path) -> None:
    project = Project(folder, tiny.save(folder / "model", max_position_embeddings=1024))
    project.write("code.py", CODE)
    project.rows("train.jsonl", [{"prompt": f"question {n}"} for n in range(EPISODES // 8)])
    # The prefill makes a random model call the tool.
    task = project.task(tools=[{"python": "code.py:meet"}], prefill=call("meet"), rewards=[{"python": "code.py:met"}])
    project.manifest(
        tasks=[task], algorithm={"groupsPerStep": EPISODES // 8}, training={"steps": 1}, environment={"workers": 4}
    )
    (inside := folder / "inside").touch()
    project.start()
    try:
        project.wait_for(lambda: inside.stat().st_size == EPISODES)
        memory = {name: family_memory(psutil.Process(pid)) >> 20 for name, pid in project.pids().items()}
        (folder / "measured").touch()
        project.finish()
    finally:
        project.close()
    (line,) = project.lines()
    print("{episodes} episodes open at once, reward {reward_mean}, in a step of {step_seconds:.0f} s".format(**line))
    assert "not renewed" not in project.logs()
    print(f"MiB with all open: {json.dumps(memory)}")


if __name__ == "__main__":
    for measure in (overhead, many):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))
