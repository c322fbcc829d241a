"""The trainer alone, on one rank and random weights of a published shape: `make bench-training`."""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from kuberl.trainer.gang import Gang, Rank
from kuberl.trainer.learner import Learner
from kuberl.trainer.packing import Sample
from kuberl.trainer.staging import Staging
from tests.support import ranks
from tests.support.jobs import Project

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "SmolLM2-135M": ("llama", 49152, (576, 1536, 30, 9, 3)),
    "Qwen2.5-1.5B": ("qwen2", 151936, (1536, 8960, 28, 12, 2)),
}
# Groups of 8, and tokens in a prompt and in a reply.
WORK = [(16, 128, 512), (16, 2048, 128), (2, 128, 4096)] if GPU else [(4, 40, 8), (4, 90, 128), (4, 550, 32)]


def matmul_rate() -> float:
    """FLOP/s of this device on large matrices, in the precision that a job computes in."""
    size, options = (8192, {"device": DEVICE, "dtype": torch.bfloat16}) if GPU else (2048, {})
    matrix, seconds = torch.randn(size, size, **options), []
    for _ in range(8):
        started = time.monotonic()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.monotonic() - started)
    return 2 * size**3 / min(seconds)


def forward_flops(config, prompt: float, reply: float) -> float:
    """For a group of 8: its prompt once, the head only where a token is sampled, and causal attention."""
    width, layers = config.hidden_size, config.num_hidden_layers
    keys = width * config.num_key_value_heads // config.num_attention_heads
    body = layers * width * (2 * width + 2 * keys + 3 * config.intermediate_size)
    pairs = prompt**2 / 2 + 8 * (reply - 1) * (prompt + reply / 2)
    return 2 * (body * (prompt + 8 * (reply - 1)) + width * config.vocab_size * 8 * reply + 2 * layers * width * pairs)


def batch(draw: np.random.Generator, vocabulary: int, groups: int, prompt: int, reply: int) -> list[Sample]:
    mask, made = np.arange(prompt + reply) >= prompt, []
    for _ in range(groups):
        opening = draw.integers(vocabulary, size=prompt)
        for _ in range(8):
            tokens = np.concatenate([opening, draw.integers(vocabulary, size=reply)], dtype=np.int32)
            sampler = np.full(len(mask), -np.log(vocabulary), np.float32)
            made.append(Sample(tokens, mask, sampler, draw.normal(), None, str(len(made))))
    return made


def measure(folder: Path, options: argparse.Namespace) -> None:
    kind, vocabulary, sizes = SHAPES[options.shape]
    settings = dict(zip(_SIZES, sizes, strict=True))
    config = AutoConfig.for_model(kind, vocab_size=vocabulary, tie_word_embeddings=True, **settings)
    with DEVICE:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    project = Project(folder, folder / "model")
    gpus = {"gpus": int(GPU)}
    project.manifest(trainer=gpus, rollout=gpus, training={"steps": 1, "learningRate": 1e-6}, sampling={})
    spec, draw, rate = project.job(*options.set).spec, np.random.default_rng(0), matmul_rate()
    Gang(Rank("", 0, 1, DEVICE)).join(dist.HashStore())
    learner = Learner(spec, DEVICE)
    (staging := Staging(learner.shard_bytes)).update(learner.shards(), compare=False)
    for work in WORK[: 1 if options.profile else None]:
        steps, stalls = [], []
        for step in range(4):
            samples, profiles = batch(draw, vocabulary, *work), options.profile and step == 3
            with torch.profiler.profile() if profiles else contextlib.nullcontext() as profile:
                started = time.monotonic()
                ranks.step(learner, spec, samples, spec.training.max_tokens_per_micro_batch)
                steps.append(time.monotonic() - started)
            started = time.monotonic()
            pieces = staging.update(learner.shards(), compare=True)
            stalls.append(time.monotonic() - started)
        seconds, flops = statistics.median(steps[1:]), 3 * work[0] * forward_flops(config, *work[1:])
        figures = {
            "seconds": seconds,
            "sampled tokens/s": 8 * work[0] * work[2] / seconds,
            "TFLOP/s": flops / seconds / 1e12,
            "of the matmul rate": flops / seconds / rate,
            "stall": statistics.median(stalls[1:]),
            "times fewer bytes": learner.shard_bytes / sum(p.delta.ByteSize() if p.delta else p.length for p in pieces),
        } | ({"peak GiB": torch.cuda.max_memory_allocated() / 2**30} if GPU else {})
        print(f"{work[0]} x 8 x ({work[1]} + {work[2]}):", json.dumps({k: round(v, 3) for k, v in figures.items()}))
        if profile:
            order = "self_device_time_total" if GPU else "self_cpu_time_total"
            print(profile.key_averages().table(sort_by=order, row_limit=40, max_name_column_width=70))
    print(f"{options.shape} on {torch.cuda.get_device_name() if GPU else 'CPU'}, at {rate / 1e12:.3g} TFLOP/s")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default=list(SHAPES)[GPU])
    parser.add_argument("--set", action="append", default=[], metavar="PATH=VALUE")
    parser.add_argument("--profile", action="store_true", help="show where the first kind of step spends its time")
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), parser.parse_args())
