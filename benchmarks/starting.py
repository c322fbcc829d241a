"""How long `kuberl run` takes to its first step, and `kuberl check` to an error: `make bench-starting`."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kuberl.runs import lines

QUICKSTART = Path(__file__).parents[1] / "examples/quickstart/job.yaml"
KUBERL = [sys.executable, "-m", "kuberl"]
REPEATS = 3


def until_the_first_step() -> float:
    with tempfile.TemporaryDirectory() as scratch:
        started = time.time()
        settings = ["--set=training.steps=1", "--set=evaluation=null"]
        subprocess.run([*KUBERL, "run", QUICKSTART, "--dir", scratch, *settings], capture_output=True, check=True)
        [line] = lines.read(Path(scratch, "metrics.jsonl"))
    return line["time"] - started


def until_an_error() -> float:
    started = time.time()
    result = subprocess.run([*KUBERL, "check", QUICKSTART, "--set=training.stepz=1"], capture_output=True, text=True)
    assert "stepz" in result.stderr, result.stderr
    return time.time() - started


if __name__ == "__main__":
    for name, measure in {"the end of step 1": until_the_first_step, "a manifest's error": until_an_error}.items():
        found = [measure() for _ in range(REPEATS)]
        print(f"Until {name}: median {statistics.median(found):.2f} s, from {min(found):.2f} to {max(found):.2f}")
