"""Those of verl's advantages and losses that are no preset here. An imported manifest names them as its own."""

import torch
from torch import Tensor

from kuberl.algorithms import advantages, losses


def baseline(rewards: Tensor) -> Tensor:
    """Against the group's mean. An episode that is alone has no baseline."""
    return advantages.centred(rewards) if len(rewards) > 1 else rewards


def sapo(logprobs: Tensor, proximal_logprobs: Tensor, advantages: Tensor, tau_pos: float, tau_neg: float) -> Tensor:
    """A smooth gate in place of the clip (Gao et al., 2025)."""
    sharpness = torch.where(advantages > 0, advantages.new_tensor(tau_pos), advantages.new_tensor(tau_neg))
    return -advantages * 4 / sharpness * (sharpness * (losses.ratio(logprobs, proximal_logprobs) - 1)).sigmoid()


def geo_mean(
    logprobs: Tensor,
    proximal_logprobs: Tensor,
    advantages: Tensor,
    sequences: Tensor,
    clip_low: float,
    clip_high: float,
) -> Tensor:
    """GMPO: the geometric mean of a sequence's ratios, each clipped as a logarithm (Zhao et al., 2025)."""
    change = logprobs - proximal_logprobs
    clipped = torch.where(advantages > 0, change.clamp(max=clip_high), change.clamp(min=-clip_low))
    return -advantages * losses.sequence_ratio(clipped, torch.zeros_like(clipped), sequences)
