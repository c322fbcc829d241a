"""Losses. Every tensor has one entry per trained token: untrained positions are left out before a loss sees them.

`logprobs` are under the current policy, with gradient; `proximal_logprobs` under the policy that the step began with;
and `sampler_logprobs` under whichever version sampled the token. `sequences` numbers each token's sequence from 0.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# exp() of this is far past any clip or cap, and still finite.
_MAX_LOG_RATIO = 20.0
VALUE_CLIP = 0.5


def ppo(
    logprobs: Tensor, proximal_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float, dual_clip: float
) -> Tensor:
    """Schulman et al., 2017."""
    losses = _clipped(ratio(logprobs, proximal_logprobs), advantages, clip_low, clip_high)
    # Where the advantage is negative the clip gives no bound, so a second one does (Ye et al., 2020).
    return torch.where(advantages < 0, losses.minimum(-advantages * dual_clip), losses)


def gspo(
    logprobs: Tensor,
    proximal_logprobs: Tensor,
    advantages: Tensor,
    sequences: Tensor,
    clip_low: float,
    clip_high: float,
) -> Tensor:
    """One ratio for a whole sequence (Zheng et al., 2025)."""
    return _clipped(sequence_ratio(logprobs, proximal_logprobs, sequences), advantages, clip_low, clip_high)


def cispo(logprobs: Tensor, proximal_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """Clips the weight, and so keeps every token's gradient (MiniMax, 2025)."""
    return -ratio(logprobs, proximal_logprobs).clamp(1 - clip_low, 1 + clip_high).detach() * advantages * logprobs


def likelihood(logprobs: Tensor) -> Tensor:
    return -logprobs


def value_loss(values: Tensor, proximal_values: Tensor, returns: Tensor) -> Tensor:
    clipped = values.clamp(proximal_values - VALUE_CLIP, proximal_values + VALUE_CLIP)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's k3, within verl's bounds."""
    difference = (reference_logprobs - logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return (difference.expm1() - difference).clamp(max=10)


def behavior_weights(proximal_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Corrects for a sampler that lags or rounds differently: decoupled PPO (Hilton et al., 2021)."""
    return ratio(proximal_logprobs, sampler_logprobs).clamp(max=cap).detach()


def token_weights(aggregation: str, lengths: NDArray[np.int64], longest_response: int) -> NDArray[np.float64]:
    """For each episode of an update, given its trained tokens: what each of them weighs in the update's loss."""
    divisors = {
        "token-mean": np.full(len(lengths), lengths.sum()),
        "seq-mean-token-mean": len(lengths) * lengths,
        "seq-mean-token-sum": np.full(len(lengths), len(lengths)),
        "seq-mean-token-sum-norm": np.full(len(lengths), len(lengths) * longest_response),
    }
    return np.asarray(1 / divisors[aggregation], np.float64)


def ratio(logprobs: Tensor, against: Tensor) -> Tensor:
    return (logprobs - against).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def sequence_ratio(logprobs: Tensor, against: Tensor, sequences: Tensor) -> Tensor:
    """The geometric mean of its sequence's ratios, with the gradient of the token's own."""
    lengths = sequences.bincount()
    means = logprobs.new_zeros(len(lengths)).index_add(0, sequences, (logprobs - against).detach()) / lengths
    return (means[sequences] + (logprobs - logprobs.detach())).clamp(max=10).exp()


def _clipped(ratios: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return torch.maximum(-advantages * ratios, -advantages * ratios.clamp(1 - low, 1 + high))
