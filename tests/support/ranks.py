"""Runs the real Learner on some number of ranks, each a process, and reports what it computed."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from kuberl.spec import manifest
from kuberl.trainer import policy
from kuberl.trainer.gang import Gang, Rank
from kuberl.trainer.learner import Learner
from kuberl.trainer.packing import Sample, divide
from kuberl.v1.coordinator_pb2 import StepSettings
from tests.support import tiny

SETTINGS = StepSettings(
    learning_rate=1e-3, weight_decay=0.1, max_grad_norm=0.05, temperature=0.7, behavior_weight_cap=2
)
MICRO_BATCHES = (1, 40, 4096)


def samples():
    """Shared prompts, a one-token reply, untrained tokens within replies, and a group with no advantage."""
    draw, made = random.Random(0), []
    for group, prompt_length in enumerate((9, 1, 17, 5)):
        prompt = [draw.randrange(tiny.VOCABULARY) for _ in range(prompt_length)]
        for mask in ([1], [1, 1, 0, 0, 0, 1, 1], [1] * draw.randint(2, 20)):
            token_ids = prompt + [draw.randrange(tiny.VOCABULARY) for _ in mask]
            mask = np.array([0] * prompt_length + mask, np.bool_)
            sampler = np.where(mask, [draw.uniform(-8, -5) for _ in mask], np.nan).astype(np.float32)
            made.append(Sample(np.array(token_ids, np.int32), mask, sampler, 0.0 if group == 3 else draw.gauss()))
    return made


def run(job, folder, ranks, checkpoint=""):
    folder.mkdir()
    command = [sys.executable, "-m", "tests.support.ranks", str(job), str(folder), str(checkpoint), str(ranks)]
    children = [subprocess.Popen([*command, str(rank)], cwd=Path(__file__).parents[2]) for rank in range(ranks)]
    try:
        assert [child.wait(240) for child in children] == [0] * ranks
    finally:
        for child in children:
            child.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]


def main(job, folder, checkpoint, ranks, rank):
    spec = manifest.load(job).spec
    device = torch.device("cuda", rank) if spec.trainer.gpus else torch.device("cpu")
    Gang(Rank("", rank, ranks, device)).join(dist.FileStore(str(folder / "store"), ranks))
    learner, report = Learner(spec, device), {}
    policy.CHUNK_LOGITS = tiny.VOCABULARY * 16

    def whole(pick):
        return {
            name: pick(parameter).full_tensor().detach().cpu().clone() for name, parameter in learner.parameters.items()
        }

    cases = {size: (samples(), size) for size in MICRO_BATCHES} | {"one sample": (samples()[:1], 4096)}
    for name, (batch, size) in cases.items():
        metrics = learner.backward(divide(batch, ranks, size)[rank], SETTINGS)
        report[name] = (metrics, whole(lambda parameter: parameter.grad))
        for parameter in learner.parameters.values():
            parameter.grad = None

    if checkpoint:
        learner.load(Path(checkpoint), 2)
    else:
        # The second step has no advantage, and so no backward pass.
        report["steps"] = [
            learner.step(divide(batch, ranks, 40)[rank], SETTINGS) for batch in (samples(), samples()[9:])
        ]
        learner.save(folder / "checkpoint")
    poisoned = [
        Sample(s.token_ids, s.loss_mask, s.logprobs, float("inf") if n == 0 else s.advantage)
        for n, s in enumerate(samples())
    ]
    report["poisoned"] = learner.step(divide(poisoned, ranks, 40)[rank], SETTINGS)
    learner.step(divide([], ranks, 40)[rank], SETTINGS)
    learner.step(divide(samples(), ranks, 40)[rank], SETTINGS)
    report |= {"weights": whole(lambda parameter: parameter), "shards": learner.snapshot()}
    torch.save(report, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def reference_gradient(model_folder, batch):
    model = tiny.plain(model_folder)
    loss = tiny.reference_loss(model, [vars(sample) for sample in batch], SETTINGS.temperature)
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
