"""The quickstart's held-out accuracy before and after training, under other settings: `make bench-learning`."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from kuberl.runs import lines

QUICKSTART = Path(__file__).parents[1] / "examples/quickstart/job.yaml"
# The settings, and how many seeds.
VARIANTS = {
    "synchronous": ([], 3),
    "stale": (["algorithm.maxStaleness=2"], 3),
    "dapo": (["algorithm.name=dapo"], 1),
    "ppo": (["algorithm.name=ppo"], 1),
    "lora": (["model.lora.rank=16", "training.learningRate=2e-4"], 1),
}


def measure(name: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        settings = [f"--set={each}" for each in (*VARIANTS[name][0], f"training.seed={seed}")]
        command = [sys.executable, "-m", "kuberl", "run", QUICKSTART, "--dir", scratch, *settings]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            sys.exit(result.stderr)
        before, after = (line["reward_mean"] for line in lines.read(Path(scratch, "evaluations.jsonl")))
        steps = lines.read(Path(scratch, "metrics.jsonl"))
    staleness = statistics.mean(line["staleness_max"] for line in steps)
    print(
        f"{name}, seed {seed}: {before:.3f} -> {after:.3f}; a step's oldest token was {staleness:.1f} versions behind"
    )
    return after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", help=", ".join(VARIANTS))
    for variant in parser.parse_args().variants or VARIANTS:
        found = [measure(variant, seed) for seed in range(VARIANTS[variant][1])]
        if len(found) > 1:
            print(f"{variant}: mean {statistics.mean(found):.3f}, standard deviation {statistics.stdev(found):.3f}")
