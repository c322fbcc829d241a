"""KubeRL and then TRL's GRPOTrainer, on the same work and the same cores or GPU: `make bench-trl`.

SmolLM2-135M-Instruct, 4 prompts x 8 samples, synchronous, with a random reward. The first step is left out.
`counting` is the example of that name, with SmolVLM-256M-Instruct and its tower frozen on both sides.
"""

import argparse
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoConfig

from benchmarks.training import GPU, forward_flops, matmul_rate
from kuberl.spec import manifest
from tests.support.jobs import Project

COUNTING = Path(__file__).parents[1] / "examples/counting"
SHOTS = (1, 4, 5)  # with a question, about 550 tokens
# New tokens, and steps that are timed.
WORKLOADS = {"sums": (8, 3), "gsm8k": (128, 2), "few-shot": (32, 2)}


def prompts(workload: str, gsm8k: Path) -> list[str]:
    if workload == "sums":
        return [f"What is {a} + {b}?" for a, b in itertools.product(range(10, 20), repeat=2)]
    rows = [json.loads(line) for line in gsm8k.read_text().splitlines()[:400]]
    # Of about one length, so that the two sides have alike work whichever rows they draw.
    questions = [row["question"] for row in rows[10:] if 225 <= len(row["question"]) <= 265]
    shots = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in map(rows.__getitem__, SHOTS))
    return questions if workload == "gsm8k" else [f"{shots}Question: {each}\nAnswer:" for each in questions]


def pace(lines: list[dict]) -> tuple[float, float]:
    """Sampled tokens a second, and seconds a step."""
    seconds = lines[-1]["time"] - lines[0]["time"]
    return sum(line["sampled_tokens"] for line in lines[1:]) / seconds, seconds / (len(lines) - 1)


def compare(folder: Path, workload: str, options: argparse.Namespace) -> None:
    project, (new_tokens, steps) = Project(folder, options.model), WORKLOADS[workload]
    project.command, steps = [sys.executable, "-m", "kuberl"], 1 + (5 if GPU else steps)
    project.rows(
        "train.jsonl", [{"prompt": [{"role": "user", "content": p}]} for p in prompts(workload, options.gsm8k)]
    )
    project.write("noise.py", "import os\ndef score():\n    return os.urandom(1)[0] / 255")
    project.manifest(
        tasks=[project.task(rewards=[{"python": "noise.py:score"}])],
        algorithm={"groupSize": 8, "groupsPerStep": 4, "maxStaleness": 0},
        sampling={"maxNewTokens": new_tokens},
        training={"steps": steps, "learningRate": 1e-6},
        **({"trainer": {"gpus": 1}, "rollout": {"gpus": 1}} if GPU else {}),
    )
    rate = matmul_rate()
    project.train()
    ours, step = pace(lines := project.lines())
    prompt, sampled, training, sync = (
        statistics.mean(line[name] for line in lines[1:])
        for name in ("prompt_tokens", "sampled_tokens", "train_seconds", "sync_seconds")
    )
    # For one pass. Training makes three.
    floor = 4 * forward_flops(AutoConfig.from_pretrained(options.model), prompt / 32, sampled / 32) / rate
    print(
        f"{workload}, {prompt / 32:.0f} + {sampled / 32:.0f} tokens: {ours:.1f} tokens/s, {step:.2f} s a step;",
        f"generation and the rest {step - training - sync:.2f} (floor {floor:.2g}),",
        f"training {training:.2f} (floor {3 * floor:.2g}), sync {sync:.2f};",
        f"model FLOP utilisation {4 * floor / step:.1%} of {rate / 1e9:.0f} GFLOP/s",
        flush=True,
    )
    beside_trl(folder, options, ours, options.model, new_tokens, steps)


def compare_counting(folder: Path, options: argparse.Namespace) -> None:
    shutil.copytree(COUNTING, folder / "example")
    project, steps = Project(folder, None), 6
    project.command, settings = [sys.executable, "-m", "kuberl"], [f"training.steps={steps}", "evaluation=null"]
    settings += ["trainer.gpus=1", "rollout.gpus=1"] if GPU else []
    project.kuberl("run", "example/job.yaml", "--dir=run", *(f"--set={each}" for each in settings))
    ours, step = pace(lines := project.lines())
    training, sync = (statistics.mean(line[name] for line in lines[1:]) for name in ("train_seconds", "sync_seconds"))
    print(f"counting: {ours:.1f} tokens/s, {step:.2f} s a step; training {training:.2f}, sync {sync:.2f}", flush=True)
    spec = manifest.load(COUNTING / "job.yaml").spec
    (folder / "processor.json").write_text(json.dumps(spec.model.processor_args))
    beside_trl(folder, options, ours, str(spec.model.name), spec.sampling.max_new_tokens, steps)


def beside_trl(folder: Path, options: argparse.Namespace, ours: float, model: str, new_tokens: int, steps: int) -> None:
    if not options.trl:
        return
    command = [options.trl, "-P", Path(__file__).with_name("trl_side.py"), folder, model, str(new_tokens), str(steps)]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(result.stderr)
    theirs, step = pace(json.loads((folder / "trl.json").read_text()))
    print(
        f"  TRL: {theirs:.1f} tokens/s, {step:.2f} s a step. KubeRL is {ours / theirs:.2f} times as fast.", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join([*WORKLOADS, "counting"]))
    parser.add_argument("--gsm8k", type=Path, required=True, help="its train.jsonl")
    parser.add_argument("--trl", help="a Python that has TRL; without it, only KubeRL runs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    for name in arguments.workloads or [*WORKLOADS, "counting"]:
        with tempfile.TemporaryDirectory() as scratch:
            if name == "counting":
                compare_counting(Path(scratch), arguments)
            else:
                compare(Path(scratch), name, arguments)
