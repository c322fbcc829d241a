"""Building a model that runs packed sequences."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.initialization import no_init_weights

from kuberl.errors import InputError, check_reachable
from kuberl.models.attention import IMPLEMENTATION, Packed, PrefixGroup
from kuberl.models.forward import blocks, hidden_states, logits
from kuberl.models.source import hub_options, load_config
from kuberl.spec.model import Model

MOST_PACKED_GAP = 1e-3


def pretrained(model: Model, dtype: torch.dtype) -> PreTrainedModel:
    try:
        result: Any = AutoModelForCausalLM.from_pretrained(
            model.location, dtype=dtype, attn_implementation="eager", output_loading_info=True, **hub_options(model)
        )
    except OSError as error:
        check_reachable(error, model.location)
        raise InputError(f"spec.model.name: cannot load the weights of {model.location}: {error}") from None
    built: PreTrainedModel = result[0]
    if missing := sorted(result[1]["missing_keys"]):
        raise InputError(f"spec.model.name: {model.location} lacks {len(missing)} of its tensors, such as {missing[0]}")
    # Evaluation mode for good: with dropout the trainer would not see what the sampler saw.
    built.eval()
    with torch.no_grad():
        check_packed(built, model.location, built.device)
    return built


def uninitialised(model: Model, dtype: torch.dtype) -> PreTrainedModel:
    """A model whose parameters are whatever memory held. The caller fills every one."""
    with no_init_weights():
        built: PreTrainedModel = AutoModelForCausalLM.from_config(
            load_config(model), dtype=dtype, trust_remote_code=model.trust_remote_code
        )
    built.tie_weights()
    built.config._attn_implementation = IMPLEMENTATION
    built.eval()
    return built


def on_meta_device(model: Model, dtype: torch.dtype) -> PreTrainedModel:
    """A model whose buffers are real, and whose parameters have no memory."""
    with init_empty_weights(include_buffers=False):
        built = uninitialised(model, dtype)
    built.tie_weights()
    return built


def check_packed(built: PreTrainedModel, name: str, device: torch.device) -> None:
    """Compares packed attention with the model's own forward pass, and leaves the model set to packed."""
    with computing_in_float32(built):
        gap = packed_gap(built, torch.arange(1, 8, device=device))
    if not gap < MOST_PACKED_GAP:
        raise InputError(
            f"spec.model.name: {name} cannot be trained: packed, its log-probabilities are off by {gap:.2g}; "
            "it does something to attention or logits that KubeRL does not reproduce"
        )


def packed_gap(built: PreTrainedModel, token_ids: Tensor) -> float:
    """The mean difference in log-probabilities. The seven tokens are a prompt of three, and two replies of two."""
    built.config._attn_implementation = "eager"
    alone = torch.cat([token_ids[:3], token_ids[5:]])
    own = built(alone[None], use_cache=False).logits[0, -2:].float().log_softmax(-1)
    built.config._attn_implementation = IMPLEMENTATION
    packed = Packed([PrefixGroup(3, (2, 2))], token_ids.device)
    hidden = hidden_states(built, token_ids, packed.positions, packed)
    return float((logits(built, hidden[-2:]).log_softmax(-1) - own).abs().mean())


@contextlib.contextmanager
def computing_in_float32(built: PreTrainedModel) -> Iterator[None]:
    """In bfloat16, rounding is large enough to hide a real mismatch between two forward passes.

    Each block's weights are widened only while it runs, so this takes little memory, and works on a sharded model.
    """

    def widened(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _widened(block.modules()):
            return forward(*args, **kwargs)

    forwards = {block: block.forward for block in blocks(built)}
    inside = {module for block in forwards for module in block.modules()}
    try:
        for block, forward in forwards.items():
            block.forward = functools.partial(widened, block, forward)
        with _widened(module for module in built.modules() if module not in inside):
            yield
    finally:
        for block, forward in forwards.items():
            block.forward = forward


@contextlib.contextmanager
def _widened(modules: Iterable[nn.Module]) -> Iterator[None]:
    own = {module: dict(module._parameters) for module in modules}
    # By identity, so that a tied head is widened once.
    wide = {each: each.float() for held in own.values() for each in held.values() if each is not None}
    try:
        for module, held in own.items():
            module._parameters.update({name: wide[each] for name, each in held.items() if each is not None})  # type: ignore[misc]
        yield
    finally:
        for module, held in own.items():
            module._parameters.update(held)
