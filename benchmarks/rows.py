"""The time and memory that `kuberl check` takes over many rows: `make bench-rows`."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.jobs import Project

QUESTION = "A shop has {} apples, and sells some of them on every day of the week. " * 3


def measure(folder: Path, rows: int) -> None:
    project = Project(folder, "HuggingFaceTB/SmolLM2-135M-Instruct")
    with (folder / "train.jsonl").open("w") as file:
        for n in range(rows):
            print(
                json.dumps({"prompt": QUESTION.format(n, n, n), "answer": n, "solution": "So it goes. " * 60}),
                file=file,
            )
    project.manifest(tasks=[project.task(rewards=[{"builtin": "math"}])])
    started, peak = time.monotonic(), 0
    with psutil.Popen([sys.executable, "-m", "kuberl", "check", project.path], stdout=subprocess.DEVNULL) as check:
        while check.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_full_info().pss for each in (check, *check.children(recursive=True))))
            time.sleep(1)
    assert check.returncode == 0
    size = (folder / "train.jsonl").stat().st_size
    print(f"{rows:,} rows, {size >> 20} MiB: {time.monotonic() - started:.0f} s, and {peak >> 20} MiB in all processes")


if __name__ == "__main__":
    for count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), count)
