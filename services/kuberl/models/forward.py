"""The packed forward pass, in two halves, so that logits are made only where they are needed."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers import PreTrainedModel

from kuberl.models import linear_attention
from kuberl.models.attention import IMPLEMENTATION, Attend
from kuberl.models.source import decoder, is_multimodal


def pack(model: PreTrainedModel) -> None:
    """From now on it runs only through `hidden_states`."""
    config = model.config.get_text_config() if is_multimodal(model.config) else model.config
    config._attn_implementation = IMPLEMENTATION
    linear_attention.install(model)


def hidden_states(model: PreTrainedModel, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """[tokens] -> [tokens, hidden]. Only `attend` knows where one sequence ends and the next begins."""
    output = decoder(model)(input_ids=token_ids[None], position_ids=positions[None], use_cache=False, attend=attend)
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


class Scaling(NamedTuple):
    """What a model does to its head's output."""

    factor: float
    cap: float | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Scaling":
        config = model.config.get_text_config()
        factor = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        return cls(factor, getattr(config, "final_logit_softcapping", None))

    def __call__(self, raw: Tensor) -> Tensor:
        scores = raw.float() if self.factor == 1 else raw.float() * self.factor
        return (scores / self.cap).tanh() * self.cap if self.cap else scores


def logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """[tokens, hidden] -> [tokens, vocabulary], in float32."""
    return Scaling.of(model)(model.get_output_embeddings()(hidden))


def blocks(model: PreTrainedModel) -> list[nn.Module]:
    """Its outermost decoder layers. FSDP puts a subclass in the place of their own class."""
    names = set(model._no_split_modules or ())

    def within(module: nn.Module) -> list[nn.Module]:
        is_block = any(kind.__name__ in names for kind in type(module).__mro__)
        return [module] if is_block else [block for child in module.children() for block in within(child)]

    return list(dict.fromkeys(within(decoder(model))))


def fuse_norms(model: nn.Module) -> None:
    """For a GPU: one kernel in place of eight, in each norm that is the usual RMSNorm."""
    for norm in filter(is_plain_rms_norm, model.modules()):
        norm.forward = functools.partial(_rms_norm, norm)


def is_plain_rms_norm(module: nn.Module) -> bool:
    """By trial, since some that have the name add 1 to their weight."""
    epsilon = getattr(module, "variance_epsilon", None)
    weight = getattr(module, "weight", None)
    is_rms = type(module).__name__.endswith("RMSNorm") and len(inspect.signature(module.forward).parameters) == 1
    if not (is_rms and epsilon and weight is not None and weight.dim() == 1):
        return False
    inputs = torch.linspace(-1, 3, 2 * len(weight)).view(2, -1)
    trial = torch.linspace(1, 2, len(weight))
    own = torch.func.functional_call(module, {"weight": trial}, inputs)
    return torch.allclose(own, rms_norm(inputs, trial.shape, trial, epsilon), atol=1e-5)


def _rms_norm(norm: Any, inputs: Tensor) -> Tensor:
    return rms_norm(inputs, norm.weight.shape, norm.weight, norm.variance_epsilon)
