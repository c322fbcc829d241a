"""KubeRL and then TRL's GRPOTrainer, on the same work and the same cores or GPU: `make bench-trl`.

SmolLM2-135M-Instruct, 4 prompts x 8 samples, synchronous, with a random reward. The first step is left out.
`counting` is the example of that name, with SmolVLM-256M-Instruct and its tower frozen on both sides.
`tools` has the calculator example's rows and tool, with a chat template whose calls TRL can read.
"""

import argparse
import itertools
import json
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoConfig

from benchmarks.training import GPU, best_rate, forward_flops, matmul_rate
from kuberl.spec import manifest
from tests.support.jobs import Project

EXAMPLES = Path(__file__).parents[1] / "examples"
COUNTING = EXAMPLES / "counting"
SHOTS = (1, 4, 5)  # with a question, about 550 tokens
# New tokens, and steps that are timed.
WORKLOADS = {"sums": (8, 3), "gsm8k": (128, 2), "few-shot": (32, 2)}
# TRL refuses the example's own, which does not describe its arguments.
TOOL = '''
def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: A number.
        b: A number.
    """
    return a * b
'''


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


def job(folder: Path, model: dict, chats: list[list[dict]], new_tokens: int, steps: int, **task: object) -> Project:
    project = Project(folder, model["name"])
    project.command = [sys.executable, "-m", "kuberl"]
    project.rows("train.jsonl", [{"prompt": each} for each in chats])
    project.write("noise.py", "import os\ndef score():\n    return os.urandom(1)[0] / 255")
    project.manifest(
        model=model,
        tasks=[project.task(rewards=[{"python": "noise.py:score"}], **task)],
        algorithm={"groupSize": 8, "groupsPerStep": 4, "maxStaleness": 0},
        sampling={"maxNewTokens": new_tokens},
        training={"steps": steps, "learningRate": 1e-6},
        **({"environment": {"workers": 4}} if "tools" in task else {}),
        **({"trainer": {"gpus": 1}, "rollout": {"gpus": 1}} if GPU else {}),
    )
    return project


def compare(folder: Path, workload: str, options: argparse.Namespace) -> None:
    new_tokens, timed = WORKLOADS[workload]
    steps = 1 + (5 if GPU else timed)
    chats = [[{"role": "user", "content": each}] for each in prompts(workload, options.gsm8k)]
    project = job(folder, {"name": options.model}, chats, new_tokens, steps)
    usual, rate = matmul_rate(), best_rate()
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
        f"model FLOP utilisation {4 * floor / step:.1%} of {rate / 1e9:.0f} GFLOP/s,",
        f"and {4 * floor / step * rate / usual:.1%} of torch.matmul's {usual / 1e9:.0f}",
        flush=True,
    )
    beside_trl(folder, options, ours, options.model, new_tokens, steps)


def compare_tools(folder: Path, options: argparse.Namespace) -> None:
    if not options.trl:
        sys.exit("tools: it needs --trl, which has the chat template")
    code = "from trl.chat_template_utils import qwen2_5_chat_template as text; print(text, end='')"
    (folder / "template.jinja").write_bytes(subprocess.check_output([options.trl, "-c", code]))
    (folder / "multiply.py").write_text(TOOL)
    rows = runpy.run_path(str(EXAMPLES / "calculator/calculator.py"))["rows"](100, held_out=False)
    chats, new_tokens, steps = [row["prompt"] for row in rows], 44, 6 if GPU else 3
    for call in (call for message in chats[0] for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])  # TRL would quote the text
    model, tools = {"name": options.model, "chatTemplate": "template.jinja"}, [{"python": "multiply.py:multiply"}]
    project = job(folder, model, chats, new_tokens, steps, tools=tools, maxTurns=2)
    project.train()
    ours, step = pace(lines := project.lines())
    print(f"tools: {ours:.1f} tokens/s, {step:.2f} s a step{calls(lines)}", flush=True)
    beside_trl(folder, options, ours, options.model, new_tokens, steps)


def calls(lines: list[dict]) -> str:
    count = sum(line["tool_calls"] for line in lines[1:])
    return f", {count} tool calls" if count else ""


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
    theirs, step = pace(lines := json.loads((folder / "trl.json").read_text()))
    print(f"  TRL: {theirs:.1f} tokens/s, {step:.2f} s a step{calls(lines)}.", end=" ")
    print(f"KubeRL is {ours / theirs:.2f} times as fast.", flush=True)


if __name__ == "__main__":
    others = {"counting": compare_counting, "tools": compare_tools}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join([*WORKLOADS, *others]))
    parser.add_argument("--gsm8k", type=Path, required=True, help="its train.jsonl")
    parser.add_argument("--trl", help="a Python that has TRL; without it, only KubeRL runs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    for name in arguments.workloads or [*WORKLOADS, *others]:
        with tempfile.TemporaryDirectory() as scratch:
            if name in others:
                others[name](Path(scratch), arguments)
            else:
                compare(Path(scratch), name, arguments)
