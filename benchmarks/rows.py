"""The time and memory that `kuberl check` takes over many rows: `make bench-rows`."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from kuberl.images import data_url
from tests.support.jobs import Project, family_memory
from tests.support.vision import drawn

QUESTION = "A shop has {} apples, and sells some of them on every day of the week. " * 3


def write_text(project: Project, rows: int) -> None:
    with (project.folder / "train.jsonl").open("w") as file:
        for n in range(rows):
            row = {"prompt": QUESTION.format(n, n, n), "answer": n, "solution": "So it goes. " * 60}
            print(json.dumps(row), file=file)


def write_images(project: Project, rows: int) -> None:
    """Each is different, and its bytes are in the row."""
    project.model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    with (project.folder / "train.jsonl").open("w") as file:
        for n in range(rows):
            row = {"prompt": "What is it?", "answer": n, "image": data_url(drawn(n, (320, 240), "JPEG"))}
            print(json.dumps(row), file=file)


def measure(folder: Path, write: Callable[[Project, int], None], rows: int) -> None:
    write(project := Project(folder, "HuggingFaceTB/SmolLM2-135M-Instruct"), rows)
    project.manifest(tasks=[project.task(rewards=[{"builtin": "math"}])])
    started, peak = time.monotonic(), 0
    with psutil.Popen([sys.executable, "-m", "kuberl", "check", project.path], stdout=subprocess.DEVNULL) as check:
        while check.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, family_memory(check))
            time.sleep(0.2)
    assert check.returncode == 0
    size = (folder / "train.jsonl").stat().st_size
    print(f"{rows:,} rows, {size >> 20} MiB: {time.monotonic() - started:.0f} s, and {peak >> 20} MiB in all processes")


if __name__ == "__main__":
    for writer, counts in ((write_text, (100_000, 1_000_000)), (write_images, (1_000, 100_000))):
        for count in counts:
            with tempfile.TemporaryDirectory() as scratch:
                measure(Path(scratch), writer, count)
