"""Building a model that runs packed sequences."""

from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.initialization import no_init_weights

from kuberl.errors import InputError, check_reachable
from kuberl.models.attention import IMPLEMENTATION, Bundle, Packed
from kuberl.models.forward import hidden_states, logits
from kuberl.models.source import hub_options, load_config
from kuberl.spec.model import Model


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


def hollow(model: Model, dtype: torch.dtype) -> PreTrainedModel:
    """A model whose buffers are real, and whose parameters have no memory."""
    with init_empty_weights(include_buffers=False):
        built = uninitialised(model, dtype)
    built.tie_weights()
    return built


def check_packed(built: PreTrainedModel, name: str, device: torch.device) -> None:
    """Holds our attention and logits to the model's own forward pass, on a few tokens, and leaves it with ours."""
    built.config._attn_implementation = "eager"
    own = built(torch.tensor([[1, 2, 3, 6, 7]], device=device), use_cache=False).logits[0, -2:].float().log_softmax(-1)
    built.config._attn_implementation = IMPLEMENTATION
    packed = Packed([Bundle(3, (2, 2))], device)
    hidden = hidden_states(built, torch.arange(1, 8, device=device), packed.positions, packed)
    gap = (logits(built, hidden[-2:]).log_softmax(-1) - own).abs().mean().item()
    if not gap < (1e-3 if built.get_input_embeddings().weight.dtype == torch.float32 else 0.25):
        raise InputError(
            f"spec.model.name: {name} cannot be trained: packed, its log-probabilities are off by {gap:.2g}; "
            "it does something to attention or logits that KubeRL does not reproduce"
        )
