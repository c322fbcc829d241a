"""How many operations and collectives the trainer launches for a trained token: `make bench-operations`.

It needs no GPU. The model has the layers of Qwen2.5-1.5B but is narrow, and runs a GPU's code on gloo ranks, with the
settings that are planned for the real shape on an H100. Attention and norms are stand-ins that cost one operation each,
as a GPU's kernels do. So the counts mean something, and no time does.
"""

import dataclasses
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch._inductor.config
from torch.nn.functional import layer_norm
from transformers import AutoModelForCausalLM

from benchmarks.training import GPU_WORK, batch, planned_for
from kuberl.memory.needs import TrainerSettings
from kuberl.models import attention, forward, loading
from kuberl.trainer import head
from kuberl.trainer.learner import Learner
from tests.support import ranks, shapes
from tests.support.jobs import Project

SHAPE, H100, WORK = "Qwen2.5-1.5B", 79 << 30, GPU_WORK["Qwen2.5-1.5B"][0]
NARROW = {"hidden_size": 48, "intermediate_size": 32, "num_attention_heads": 6, "num_key_value_heads": 1}
VOCABULARY, CHUNK_LOGITS = 64, head.CHUNK_LOGITS
# These launch nothing.
FREE = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh", "result_type", "item")


def pretend_gpu(fused_norms: bool) -> torch.library.Library:
    def attend(query, *_, **__):
        return torch.zeros_like(query), torch.zeros(query.shape[1], len(query)), *[torch.empty(0)] * 3

    kernels = torch.library.Library("aten", "IMPL")
    on_meta_device = loading.on_meta_device
    kernels.impl("_flash_attention_forward", attend, "CPU")
    kernels.impl("_flash_attention_backward", lambda _, *rest, **__: tuple(map(torch.zeros_like, rest[:3])), "CPU")
    # Not in float32, in which the model's trial needs real attention.
    attention.has_flash = lambda _, dtype: dtype == torch.bfloat16
    head.CHUNK_LOGITS = CHUNK_LOGITS * VOCABULARY // shapes.config(SHAPE).vocab_size
    torch._inductor.config.cpp.enable_kernel_profile = True
    if fused_norms:
        forward._rms_norm = lambda norm, inputs: layer_norm(inputs, norm.weight.shape, norm.weight)
        loading.on_meta_device = lambda *args: (model := on_meta_device(*args), forward.fuse_norms(model))[0]
    return kernels


def launches(name: str) -> bool:
    space, _, operator = name.partition("::")
    if space != "aten":
        return True
    packet = getattr(torch.ops.aten, operator)
    is_view = any(getattr(packet, overload).is_view for overload in packet.overloads())
    return operator == "_to_copy" or not (is_view or operator in FREE)


def count(profile: torch.profiler.profile) -> Counter:
    """Operators that no other called, and compiled kernels. What only views a tensor counts as what it calls."""
    found, busy_until = Counter(), 0
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda each: (each.start_ns(), -each.end_ns())):
        name = event.name()
        is_operation = name.startswith(("aten::", "c10d::", "fsdp::", "torch_attn::")) or "cpp_fused" in name
        if is_operation and event.start_ns() >= busy_until and launches(name):
            found["collectives" if name.startswith("c10d::") else "operations"] += 1
            busy_until = event.end_ns()
    return found


def on_a_rank(device: torch.device, spec, settings: TrainerSettings) -> dict[str, int]:
    _kernels = pretend_gpu(fused_norms=not spec.trainer.compile)
    learner, samples = Learner(spec, device, settings), batch(np.random.default_rng(0), VOCABULARY, *WORK)
    assert learner.path.packs, learner.path
    ranks.step(learner, spec, samples[:16], settings.micro_batch_tokens)
    with torch.profiler.profile() as profile:
        ranks.step(learner, spec, samples, settings.micro_batch_tokens)
    return dict(count(profile))


def measure(folder: Path, size: int) -> None:
    narrow = shapes.config(SHAPE, vocab_size=VOCABULARY, **NARROW)
    AutoModelForCausalLM.from_config(narrow).save_pretrained(folder / "model")
    project = Project(folder, folder / "model")
    project.manifest(trainer={"gpus": size}, algorithm={"groupsPerStep": WORK[0]}, sampling={})
    planned = planned_for(project.job().spec, shapes.config(SHAPE), H100, sum(WORK[1:])).settings
    small = dataclasses.replace(planned, micro_batch_tokens=4096, keeps_gathered=False)
    for index, (settings, compiles) in enumerate([(small, "false"), (planned, "false"), (planned, "true")]):
        spec = project.job(f"trainer.compile={compiles}").spec
        found = ranks.run(folder / str(index), size, on_a_rank, spec, settings)[0]
        thousands = WORK[0] * 8 * WORK[2] / size / 1000
        figures = ", ".join(f"{total / thousands:,.2f} {name}" for name, total in sorted(found.items()))
        print(f"{size} ranks, {settings}, compile {compiles}: {figures} for 1,000 trained tokens", flush=True)


if __name__ == "__main__":
    for count_of_ranks in (1, 2):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), count_of_ranks)
