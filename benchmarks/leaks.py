"""Each process's memory and open files over a long run of a tiny model: `make bench-leaks`."""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import psutil

from tests.support import tiny
from tests.support.jobs import Project, own_memory, until

EVERY, PARTS = 10, 5


def main(project: Project, steps: int) -> None:
    seen = defaultdict(list)
    project.command = [sys.executable, "-m", "kuberl"]
    # torch keeps a record of its last 2,000 collectives, which would take the whole run to fill.
    os.environ["TORCH_FR_BUFFER_SIZE"] = "200"
    project.write("rewards.py", "def letters(completion):\n    return sum(map(str.islower, completion))")
    project.manifest(
        algorithm={"groupSize": 4, "groupsPerStep": 2, "maxStaleness": 1},
        training={"steps": 2 * steps, "learningRate": 1e-5},
        evaluation={"tasks": [project.task()], "everySteps": 50},
        checkpoint={"everySteps": 50, "keep": 2},
    )
    launcher = project.start()
    project.wait_for(project.lines)
    processes = {name: psutil.Process(pid) for name, pid in (project.pids() | {"launcher": launcher.pid}).items()}
    for step in range(EVERY, steps + 1, EVERY):
        until((project.run / f"journal/step-{step:06d}.parquet").exists)
        for name, process in processes.items():
            # The reward service's workers count with it.
            family = [process, *(process.children(recursive=True) if name == "reward-0" else ())]
            memory, files = sum(map(own_memory, family)), sum(p.num_fds() for p in family)
            seen[name].append((memory / 2**20, files, sum(p.num_threads() for p in family)))
    print(f"Medians over each {steps // PARTS} steps. The first are the warm-up.")
    for name, samples in seen.items():
        size = len(samples) // PARTS
        for column, unit in enumerate(("MiB", "open files", "threads")):
            parts = (samples[start : start + size] for start in range(0, size * PARTS, size))
            print(name, unit, *(f"{statistics.median(each[column] for each in part):.1f}" for part in parts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        contextlib.closing(Project(Path(scratch), tiny.save(Path(scratch, "model")))) as made,
    ):
        main(made, parser.parse_args().steps)
