"""What `maxStaleness` gains on a real model whose environment takes time: `make bench-asynchrony`.

SmolLM2-135M-Instruct, 4 prompts x 8 episodes of two turns, with a random reward.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

from tests.support.jobs import Project

ENVIRONMENT = """
import asyncio, random

class Slow:
    def reset(self, row):
        self.turns = 0

    async def step(self, reply):
        await asyncio.sleep(3 * random.lognormvariate(0, 0.5))
        self.turns += 1
        return "Are you sure?", random.random(), self.turns == 2
"""
TIMED_STEPS = 6


def measure(folder: Path, model: str, staleness: int) -> tuple[float, float]:
    """Seconds a step, and the share of them in which the trainer was training."""
    project = Project(folder, model)
    project.command = [sys.executable, "-m", "kuberl"]
    pairs = itertools.product(range(10, 20), repeat=2)
    project.rows("train.jsonl", [{"prompt": f"What is {a} + {b}?"} for a, b in pairs])
    project.write("slow.py", ENVIRONMENT)
    # The first steps fill the pipeline and the last ones drain it, so neither are timed.
    first = staleness + 2
    draining = staleness + 1 if staleness else 0
    project.manifest(
        tasks=[project.task(rewards=[], environment={"python": "slow.py:Slow"}, maxTurns=2)],
        algorithm={"groupSize": 8, "groupsPerStep": 4, "maxStaleness": staleness},
        sampling={"maxNewTokens": 8},
        environment={"workers": 4},
        training={"steps": first + TIMED_STEPS + draining, "learningRate": 1e-6},
    )
    project.train()
    lines = project.lines()[first : first + TIMED_STEPS]
    seconds = sum(line["step_seconds"] for line in lines)
    return seconds / len(lines), sum(line["train_seconds"] for line in lines) / seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments, paces = parser.parse_args(), []
    for most in (0, 1, 2, 4):
        with tempfile.TemporaryDirectory() as scratch:
            pace, busy = measure(Path(scratch), arguments.model, most)
        paces.append(pace)
        print(f"maxStaleness {most}: {pace:.1f} s a step, trainer {busy:.0%} busy, {paces[0] / pace:.2f}x", flush=True)
