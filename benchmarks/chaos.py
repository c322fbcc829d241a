"""One run of a tiny model through many seeded faults, then held to plain transformers: `make chaos`.

A fault's pause is the longest gap between two steps, from the fault until five steps after its process is back.
"""

import argparse
import atexit
import contextlib
import itertools
import json
import os
import random
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from tests.support import audit, tiny
from tests.support.jobs import Project
from tests.support.stage import call

ROLES = ("coordinator", "trainer", "broadcast", "rollout", "reward", "environment", "sandbox", "worker")
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP)
STEPS_PER_EPOCH = 6


def pids(project: Project) -> dict[str, int]:
    """With the episode workers, which are the coordinator's own."""
    started = re.findall(r"worker (\d+) is process (\d+)", project.log("coordinator-0"))
    return project.pids() | {f"worker-{index}": int(pid) for index, pid in started}


def main(folder: Path, faults: int, seed: int) -> None:
    project = Project(folder, tiny.save(folder / "model", max_position_embeddings=4096))
    draw, pauses = random.Random(seed), defaultdict(list)
    # A random model calls no tool, so the prefill does it.
    task = project.task(tools=[{"builtin": "shell"}], prefill=call("shell", command="echo . >> calls; cat calls"))
    project.manifest(
        tasks=[task],
        coordinator={"workers": 2},
        environment={"workers": 4},
        algorithm={"groupSize": 4, "groupsPerStep": 2, "maxStaleness": 1},
        # In bfloat16 at this rate, weights go as deltas except after a fault.
        model={"name": str(project.model), "dtype": "bfloat16"},
        training={"epochs": 100_000, "learningRate": 1e-5},
        evaluation={"tasks": [project.task()], "everySteps": 7},
        checkpoint={"everySteps": 5, "keep": 2},
        trainer={"processes": 2},
        rollout={"replicas": 2},
    )
    project.command = [sys.executable, "-m", "kuberl"]
    launcher = project.start()
    atexit.register(project.close)
    project.wait_for(project.lines)
    journal: dict[Path, bytes] = {}
    for number in range(1, faults + 1):
        time.sleep(draw.random())
        role, harm = draw.choice(ROLES), draw.choice(SIGNALS)
        name = draw.choice([name for name in pids(project) if name.startswith(role)])
        journal = {
            path: path.read_bytes() for path in project.run.glob("journal/step-*") if path not in journal
        } | journal
        pid, done = pids(project)[name], len(project.lines())
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, harm)
        project.wait_for(lambda done=done: len(project.lines()) >= done + 5)
        project.wait_for(lambda name=name, pid=pid: pids(project).get(name) != pid)
        project.wait_for(lambda name=name: name.startswith("worker") or project.is_ready(name))
        back = len(project.lines())
        project.wait_for(lambda back=back: len(project.lines()) >= back + 5)
        times = [line["time"] for line in project.lines()[done - 1 :]]
        pauses[role, harm.name].append(max(after - before for before, after in itertools.pairwise(times)))
        print(f"{number}: {harm.name} {name} at step {done}: {pauses[role, harm.name][-1]:.1f} s", flush=True)

    # The run is given an end, so that every epoch is whole.
    launcher.send_signal(signal.SIGINT)
    project.finish(status=130)
    epochs = len(project.journal()) // STEPS_PER_EPOCH + 3
    project.train(f"training.epochs={epochs}")
    assert all(path.read_bytes() == content for path, content in journal.items()), "a step was generated again"
    assert max(line["staleness_max"] for line in project.lines()) <= 1
    evaluated = [line["step"] for line in project.lines("evaluations.jsonl")]
    assert evaluated == sorted({*range(0, epochs * STEPS_PER_EPOCH, 7), epochs * STEPS_PER_EPOCH})
    for row in (row for rows in project.journal().values() for row in rows):
        assert row["outcome"] == "trained" and json.loads(row["messages"])[2]["content"] == ".", row
    assert not any(line["failed_episodes"] for line in project.lines("evaluations.jsonl"))
    audit.assert_each_row_once(project, rows=12, epochs=epochs, group_size=4)
    audit.assert_replay_gives_the_same_bits(project)
    print(f"{faults} faults in {len(project.lines())} steps: each step and row once, no failed episode, the same bits")
    for (role, harm), seconds in sorted(pauses.items()):
        print(
            f"{role} {harm}: {len(seconds)} times, median {statistics.median(seconds):.1f} s, most {max(seconds):.1f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), options.faults, options.seed)
