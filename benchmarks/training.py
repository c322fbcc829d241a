"""The trainer alone, on one rank and random weights of a published shape: `make bench-training`."""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from kuberl import host
from kuberl.memory.hardware import Hardware
from kuberl.memory.plan import Problem, TrainerPlan, plan, total
from kuberl.memory.shape import Lengths, ModelShape
from kuberl.models import onednn
from kuberl.trainer.gang import Gang, Rank
from kuberl.trainer.learner import Learner
from kuberl.trainer.staging import Staging, snapshot
from tests.support import ranks, shapes
from tests.support.jobs import Project

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
# Groups of 8, and tokens in a prompt and in a reply.
GPU_WORK = {"Qwen2.5-1.5B": [(16, 128, 512), (16, 2048, 128), (2, 128, 4096)], "Qwen3-0.6B": [(1, 1, 16_383)]}
CPU_WORK = {"SmolLM2-135M": [(4, 40, 8), (4, 90, 128), (4, 550, 32)]}
# Dense bfloat16 FLOP/s by NVIDIA's data sheets, for the SXM cards.
PEAKS = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12}


def matmul_rate(product=torch.matmul) -> float:
    """FLOP/s of this device on large matrices, in the precision that a job computes in."""
    size, options = (8192, {"device": DEVICE, "dtype": torch.bfloat16}) if GPU else (2048, {})
    matrix, seconds = torch.randn(size, size, **options), []
    for _ in range(8):
        started = time.monotonic()
        product(matrix, matrix)[0, 0].item()
        seconds.append(time.monotonic() - started)
    return 2 * size**3 / min(seconds)


def best_rate() -> float:
    """torch.matmul uses MKL, which leaves half of an AMD CPU unused."""
    has_onednn = not GPU and onednn.suited([torch.nn.Linear(2048, 2048)])
    return max(matmul_rate(), matmul_rate(onednn._product) if has_onednn else 0)


def forward_flops(config, prompt: float, reply: float) -> float:
    """For a group of 8: its prompt once, the head only where a token is sampled, and causal attention."""
    width, layers = config.hidden_size, config.num_hidden_layers
    head = getattr(config, "head_dim", None) or width // config.num_attention_heads
    queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
    body = layers * width * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    pairs = prompt**2 / 2 + 8 * (reply - 1) * (prompt + reply / 2)
    return 2 * (
        body * (prompt + 8 * (reply - 1)) + width * config.vocab_size * 8 * reply + 2 * layers * queries * pairs
    )


def batch(draw: np.random.Generator, vocabulary: int, groups: int, prompt: int, reply: int) -> list[ranks.Row]:
    mask, made = np.arange(prompt + reply) >= prompt, []
    for _ in range(groups):
        opening = draw.integers(vocabulary, size=prompt)
        for _ in range(8):
            tokens = np.concatenate([opening, draw.integers(vocabulary, size=reply)], dtype=np.int32)
            sampler = np.full(len(mask), -np.log(vocabulary), np.float32)
            made.append(ranks.Row(tokens, mask, sampler, draw.normal(), str(len(made))))
    return made


def turns(draw: np.random.Generator, vocabulary: int) -> list[ranks.Row]:
    """A group of 4 episodes of 8 turns. The template drops each reply's reasoning, so every turn is a sequence."""
    opening, made = draw.integers(vocabulary, size=200), []
    for episode in range(4):
        history, advantage = opening, draw.normal()
        for _ in range(8):
            reasoning, answer, observation = (draw.integers(vocabulary, size=size) for size in (32, 16, 48))
            tokens = np.concatenate([history, reasoning, answer], dtype=np.int32)
            sampler = np.full(len(tokens), -np.log(vocabulary), np.float32)
            made.append(ranks.Row(tokens, np.arange(len(tokens)) >= len(history), sampler, advantage, str(episode)))
            history = np.concatenate([history, answer, observation])
    return made


def measure_turns(device: torch.device, project: Project) -> None:
    config, draw = AutoConfig.from_pretrained(project.model), np.random.default_rng(0)
    spec = project.job().spec
    settings = planned_for(spec, config, host.gpu_memory(0) if GPU else None, 700).settings
    learner, seconds = Learner(spec, device, settings), []
    for _ in range(3):
        started = time.monotonic()
        ranks.step(learner, spec, turns(draw, config.vocab_size), settings.micro_batch_tokens)
        seconds.append(round(time.monotonic() - started, 2))
    print(f"4 episodes of 8 turns with rewritten history: steps of {seconds} s", flush=True)


def planned_for(spec, config, card: int | None, longest: int) -> TrainerPlan:
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    return plan(Problem(ModelShape.of(skeleton), spec, Lengths(longest, longest), Hardware(card), paged=False)).trainer


def measure(device: torch.device, project: Project, work: tuple[int, int, int], options: argparse.Namespace) -> None:
    config, draw, rate = AutoConfig.from_pretrained(project.model), np.random.default_rng(0), best_rate()
    spec = project.job(f"algorithm.groupsPerStep={work[0]}", *options.set).spec
    planned = planned_for(spec, config, host.gpu_memory(0) if GPU else None, sum(work[1:]))
    learner, steps, stalls, comparisons = Learner(spec, device, planned.settings), [], [], []
    (staging := Staging(learner.shard_bytes)).update(snapshot(learner.shards()), compare=False)
    for step in range(4):
        samples, profiles = batch(draw, config.vocab_size, *work), options.profile and step == 3
        with torch.profiler.profile() if profiles else contextlib.nullcontext() as profile:
            started = time.monotonic()
            ranks.step(learner, spec, samples, planned.settings.micro_batch_tokens)
            if GPU:
                torch.cuda.synchronize()
            steps.append(time.monotonic() - started)
        # As the publisher does: on a GPU, training waits only for the snapshot.
        started = time.monotonic()
        shards = snapshot(learner.shards()) if GPU else learner.shards()
        copied = time.monotonic()
        pieces = staging.update(shards, compare=True)
        comparisons.append(time.monotonic() - copied)
        stalls.append((copied if GPU else time.monotonic()) - started)
        del shards
    seconds, flops = statistics.median(steps[1:]), 3 * work[0] * forward_flops(config, *work[1:])
    figures = {
        "seconds": seconds,
        "first step": steps[0],
        "sampled tokens/s": 8 * work[0] * work[2] / seconds,
        "TFLOP/s": flops / seconds / 1e12,
        "of the matmul rate": flops / seconds / rate,
        "stall": statistics.median(stalls[1:]),
        "comparison": statistics.median(comparisons[1:]),
        "times fewer bytes": learner.shard_bytes / sum(p.delta.ByteSize() if p.delta else p.length for p in pieces),
    }
    if GPU:
        figures |= {"peak GiB": torch.cuda.max_memory_reserved() / 2**30, "planned GiB": total(planned.device) / 2**30}
        if peak := PEAKS.get(torch.cuda.get_device_name()):
            figures["MFU"] = flops / seconds / peak
    name = torch.cuda.get_device_name() if GPU else "CPU"
    print(f"{work[0]} x 8 x ({work[1]} + {work[2]}) on {name}, at {rate / 1e12:.3g} TFLOP/s, with {planned.settings}:")
    print(" ", json.dumps({key: round(value, 3) for key, value in figures.items()}), flush=True)
    if profile:
        order = "self_device_time_total" if GPU else "self_cpu_time_total"
        print(profile.key_averages().table(sort_by=order, row_limit=40, max_name_column_width=70))


def in_a_process(function, *args) -> None:
    if not GPU:  # as `kuberl serve` does for a trainer of one rank
        host.use_one_heap()
        host.keep_freed_memory()
    Gang(Rank("", 0, 1, DEVICE)).join(dist.HashStore())
    function(DEVICE, *args)
    dist.destroy_process_group()


def main(folder: Path, shape: str, options: argparse.Namespace) -> None:
    print(shape, flush=True)
    AutoModelForCausalLM.from_config(shapes.config(shape), dtype=torch.bfloat16).save_pretrained(folder / "model")
    project, gpus = Project(folder, folder / "model"), {"gpus": int(GPU)}
    project.manifest(trainer=gpus, rollout=gpus, algorithm={}, training={"steps": 1}, sampling={})
    # Each kind of step has a plan of its own, and so a process with the memory and variables that a trainer would have.
    os.environ.update(host.default_environment("trainer", 1, int(GPU)) | os.environ)
    works = [(measure, project, work, options) for work in (GPU_WORK | CPU_WORK)[shape]]
    works = [*([] if options.turns else works), (measure_turns, project)]
    for work in works[: 1 if options.profile else None]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(in_a_process, *work).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=GPU_WORK | CPU_WORK, help="default: all that suit this machine")
    parser.add_argument("--set", action="append", default=[], metavar="PATH=VALUE")
    parser.add_argument("--profile", action="store_true", help="show where the first kind of step spends its time")
    parser.add_argument("--turns", action="store_true", help="only the episodes of eight turns")
    arguments = parser.parse_args()
    for chosen in [arguments.shape] if arguments.shape else GPU_WORK if GPU else CPU_WORK:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch), chosen, arguments)
