"""Building a model on the path that its trial chose."""

import re

import torch
from accelerate import init_empty_weights
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from kuberl.models import forward, source, trial
from kuberl.models.stored import StoredWeights
from kuberl.spec.model import Model
from kuberl.weights.layout import Layout


def checked_skeleton(model: Model) -> PreTrainedModel:
    """Raises if the model cannot be trained rightly."""
    built = source.skeleton(model)
    if scalar := next((name for name, each in built.named_parameters() if not each.dim()), None):
        raise source.refusal(model, f"FSDP cannot shard {scalar}, which has no dimension; give it the shape (1,)")
    if reason := trial.path_of(built).refusal:
        raise source.refusal(model, reason)
    return built


def layout_of(skeleton: PreTrainedModel, dtype: str) -> Layout:
    return Layout.of(skeleton.named_parameters(), dtype, exact=source.stored_buffers(skeleton).items())


def pretrained(model: Model, dtype: torch.dtype) -> PreTrainedModel:
    built = uninitialised(model, dtype)
    stored = StoredWeights(model, source.skeleton(model))
    for name, tensor in source.weights(built).items():
        tensor.detach().copy_(stored.read(name))
    return built


def uninitialised(model: Model, dtype: torch.dtype) -> PreTrainedModel:
    """A model whose weights are whatever memory held. The caller fills every one."""
    return _prepared(model, dtype, trial.path_of(checked_skeleton(model)))


def on_meta_device(model: Model, dtype: torch.dtype) -> PreTrainedModel:
    """A model whose buffers are real, and whose parameters have no memory."""
    path = trial.path_of(checked_skeleton(model))
    with init_empty_weights(include_buffers=False):
        built = _prepared(model, dtype, path)
    built.tie_weights()
    return built


def _prepared(model: Model, dtype: torch.dtype, path: trial.Path) -> PreTrainedModel:
    with no_init_weights():
        built = source.build(model, dtype)
    built.tie_weights()
    # As when transformers loads it. Rounding a router's bias would send tokens to other experts.
    exact = [*(built._keep_in_fp32_modules_strict or ())]
    for name, buffer in source.stored_buffers(built).items():
        if any(re.search(pattern, name) for pattern in exact):
            buffer.data = buffer.float()
    if path.packs:
        forward.pack(built)
    return built
