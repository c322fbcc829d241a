"""The quickstart's held-out accuracy before and after training, under other settings: `make bench-learning`."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from kuberl.runs import lines
from tests.vllm.on_cpu import ROLLOUT

QUICKSTART = Path(__file__).parents[1] / "examples/quickstart/job.yaml"
# The settings, and how many seeds.
VARIANTS = {
    "synchronous": ([], 3),
    "stale": (["algorithm.maxStaleness=2"], 3),
    "dapo": (["algorithm.name=dapo"], 1),
    "ppo": (["algorithm.name=ppo"], 1),
    "lora": (["model.lora.rank=16", "training.learningRate=2e-4"], 1),
    "vllm": ([f"rollout={json.dumps(ROLLOUT)}", f"rollout.engineArgs.kv_cache_memory_bytes={1 << 30}"], 1),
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
    gap, seconds = max(line["fresh_logprob_gap"] or 0 for line in steps), sum(line["step_seconds"] for line in steps)
    print(
        f"{name}, seed {seed}: {before:.3f} -> {after:.3f} in {seconds:.0f} s of steps; the largest fresh_logprob_gap "
        f"was {gap:.1g}, and a step's oldest token was {staleness:.1f} versions behind"
    )
    return after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", help=", ".join(VARIANTS))
    for variant in parser.parse_args().variants or [name for name in VARIANTS if name != "vllm"]:
        found = [measure(variant, seed) for seed in range(VARIANTS[variant][1])]
        if len(found) > 1:
            print(f"{variant}: mean {statistics.mean(found):.3f}, standard deviation {statistics.stdev(found):.3f}")
