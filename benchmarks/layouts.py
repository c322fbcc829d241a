"""What a trainer rank keeps for the backward pass under each layout: `make bench-layouts`.

One micro-batch of a prompt of 2,048 tokens and eight replies of 256, on a random dense model in float32. Each rank
counts the tensors that autograd saves, but for weights.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.training import batch
from kuberl.trainer.learner import Learner
from tests.support import ranks, tiny
from tests.support.jobs import Project

SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "max_position_embeddings": 8192}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4}
LAYOUTS = [(1, {}), (2, {"context": 2}), (4, {"context": 4}), (2, {"tensor": 2}), (4, {"tensor": 2, "context": 2})]


def saved_bytes(device: torch.device, spec) -> int:
    learner, sizes = Learner(spec, device), {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        base = tensor if tensor._base is None else tensor._base
        if not isinstance(base, torch.nn.Parameter):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    rows = batch(np.random.default_rng(0), tiny.VOCABULARY, groups=1, prompt=2048, reply=256)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        ranks.step(learner, spec, rows, 1 << 20)
    return sum(sizes.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch), tiny.save(Path(scratch, "model"), **SIZES))
        for index, (count, layout) in enumerate(LAYOUTS):
            spec = project.job(f"trainer={{processes: {count}, parallelism: {layout}}}").spec
            most = max(ranks.run(Path(scratch, str(index)), count, saved_bytes, spec))
            print(f"{count} ranks, {layout}: at most {most / 2**20:.0f} MiB on a rank")
