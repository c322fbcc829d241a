"""Runs the real Learner on some number of ranks, each a process, and reports what it computed."""

import dataclasses
import itertools
import random

import numpy as np
import torch
import torch.distributed as dist

from kuberl.algorithms.schedules import step_settings
from kuberl.images import hash_of
from kuberl.memory.needs import TrainerSettings
from kuberl.models import onednn
from kuberl.samples import Sample
from kuberl.trainer import head
from kuberl.trainer.gang import Gang, Rank
from kuberl.trainer.learner import Learner
from kuberl.trainer.optimiser import Optimiser
from kuberl.trainer.packing import TrainedEpisode, divide
from kuberl.v1.coordinator_pb2 import StepSettings
from tests.support import forked, tiny

MICRO_BATCHES = (1, 40, 4096)


@dataclasses.dataclass(frozen=True)
class Row:
    """A sequence as the plain references see it."""

    token_ids: np.ndarray
    loss_mask: np.ndarray
    logprobs: np.ndarray
    advantage: float
    episode: str
    reward: float = 0.0
    images: tuple = ()  # each one's file and start
    teacher: np.ndarray | None = None

    def sample(self):
        columns = {"loss_mask": self.loss_mask, "logprobs": self.logprobs, "fresh": self.loss_mask}
        if self.teacher is not None:
            columns["teacher_logprobs"] = self.teacher
        if self.images:
            columns["media_starts"] = np.isin(np.arange(len(self.token_ids)), [start for _, start in self.images])
        return Sample(self.token_ids, columns, tuple(hash_of(file) for file, _ in self.images))


def episodes(rows):
    grouped = [list(same) for _, same in itertools.groupby(rows, lambda row: row.episode)]
    return [
        TrainedEpisode(same[0].episode, [row.sample() for row in same], same[0].advantage, same[0].reward)
        for same in grouped
    ]


def samples():
    """Shared prompts, a one-token reply, untrained tokens, an episode of two sequences, a group with no advantage."""
    draw, made = random.Random(0), []
    for group, prompt_length in enumerate((9, 1, 17, 5)):
        prompt = [draw.randrange(tiny.VOCABULARY) for _ in range(prompt_length)]
        for mask in ([1], [1, 1, 0, 0, 0, 1, 1], [1] * draw.randint(2, 20)):
            token_ids = np.array(prompt + [draw.randrange(tiny.VOCABULARY) for _ in mask], np.int32)
            mask = np.array([0] * prompt_length + mask, np.bool_)
            sampler = np.where(mask, [draw.uniform(-8, -5) for _ in mask], np.nan).astype(np.float32)
            advantage = 0.0 if group == 3 else draw.gauss()
            made.append(Row(token_ids, mask, sampler, advantage, f"{group}/{len(made)}", draw.random()))
    made[3] = dataclasses.replace(made[3], episode="0/2", advantage=made[2].advantage, reward=made[2].reward)
    return made


def branching(draw, count, vocabulary=tiny.VOCABULARY, longest=40):
    """Sequences that go on from some part of an earlier one, or are a part or a copy of it."""
    made, earlier = [], [[]]
    for index in range(count):
        start = draw.choice(earlier)
        tokens = start[: draw.choice([len(start), draw.randint(0, len(start))])]
        tokens += [draw.randrange(vocabulary) for _ in range(draw.choice([0, 3, longest]) + max(2 - len(tokens), 0))]
        earlier.append(tokens)
        mask = np.arange(len(tokens)) >= draw.randint(1, len(tokens) - 1)
        sampler = np.where(mask, [draw.uniform(-8, -5) for _ in mask], np.nan).astype(np.float32)
        made.append(Row(np.array(tokens, np.int32), mask, sampler, draw.gauss(), f"0/{index}"))
    return made


def taught(rows, but=""):
    """With a teacher's log-probabilities, except in the group `but`."""
    draw = np.random.default_rng(0)
    return [
        row
        if row.episode.partition("/")[0] == but
        else dataclasses.replace(row, teacher=(row.loss_mask * draw.uniform(-9, -4, len(row.loss_mask))).astype("f4"))
        for row in rows
    ]


def run(folder, ranks, function, *args, gpus=False):
    """What `function(device, *args)` returns on each rank."""
    folder.mkdir()
    children = [
        forked.CONTEXT.Process(target=_rank, args=(folder, ranks, rank, gpus, function, args)) for rank in range(ranks)
    ]
    try:
        for child in children:
            child.start()
        for child in children:
            child.join(400)
            assert child.exitcode == 0
    finally:
        for child in children:
            child.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]


def _rank(folder, ranks, rank, gpus, function, args):
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if gpus else torch.device("cpu")
    Gang(Rank("", rank, ranks, device)).join(dist.FileStore(str(folder / "store"), ranks))
    head.CHUNK_LOGITS = tiny.VOCABULARY * 16
    onednn.SMALLEST_LAYER = 4096  # some of a tiny model's layers, and not all
    torch.save(function(device, *args), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def settings_of(spec):
    return StepSettings(**step_settings(spec, 1, 1))


def step(learner, spec, batch, size=40):
    size = size if learner.path.packs else 1
    shares = divide(
        episodes(batch), learner.dims.data.size, size, settings_of(spec), own_loss=bool(spec.algorithm.loss)
    )
    return learner.step(shares[learner.dims.data_indices()[dist.get_rank()]], settings_of(spec))


def flat(tensors):
    return torch.cat([each.detach().flatten() for each in tensors])


def whole(optimiser, tensors=None):
    """Its parameters, or tensors that are sharded like them."""
    found = optimiser.as_whole(tensors or optimiser.parameters)
    return {name: each.full_tensor().detach().cpu().clone() for name, each in found.items()}


def shards(learner):
    found = [(offset, data.cpu().clone()) for offset, data in learner.shards()]
    assert sum(len(data) for _, data in found) == learner.shard_bytes
    return found


def gradients(device, cases, **planned):
    """For each case of (spec, samples, micro-batch size, steps): the metrics, and the gradient of every update."""
    real, found = Optimiser.step, {}

    def recording(self, *args):
        parts = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in self.parameters.items()}
        updates.append(whole(self, parts))
        return real(self, *args)

    Optimiser.step = recording
    for name, (spec, batch, size, steps) in cases.items():
        files, read, updates = {hash_of(file): file for row in batch for file, _ in row.images}, [], []
        settings = dataclasses.replace(TrainerSettings.unplanned(spec), **planned)
        learner = Learner(spec, device, settings, lambda name, files=files, read=read: read.append(name) or files[name])
        first = whole(learner.optimiser)
        metrics = [step(learner, spec, batch, size) for _ in range(steps)]
        found[name] = {"first": first, "metrics": metrics, "updates": updates, "shards": shards(learner), "read": read}
    return found


def updates(device, spec, checkpoint):
    """Two steps that are saved, or else the checkpoint of those; then a poisoned step, an empty one and a good one."""
    learner, report = Learner(spec, device), {}
    if checkpoint.exists():
        learner.load(checkpoint, 2)
    else:
        # The second step has no advantage, and so no backward pass.
        report["steps"] = [step(learner, spec, batch) for batch in (samples(), samples()[9:])]
        learner.save(checkpoint)
    poisoned = [dataclasses.replace(samples()[0], advantage=float("inf")), *samples()[1:]]
    report["poisoned"] = step(learner, spec, poisoned)
    step(learner, spec, [])
    step(learner, spec, samples())
    return report | {"weights": whole(learner.optimiser), "shards": shards(learner)}
