"""Losses, per token. The trainer sums them and divides once, by the trained tokens of the whole step."""

from dataclasses import dataclass

import torch
from torch import Tensor

# exp() of this is far past any clip or cap, and still finite.
_MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class TrainedTokens:
    """One entry per trained token. Untrained positions are left out before a loss sees them."""

    logprobs: Tensor  # under the current policy, with gradient
    proximal_logprobs: Tensor  # under the policy that the step began with
    sampler_logprobs: Tensor  # under whichever version sampled the token
    advantages: Tensor


def clipped_surrogate(
    tokens: TrainedTokens, clip_low: float = 0.2, clip_high: float = 0.2, dual_clip: float = 3.0
) -> Tensor:
    """PPO's objective (Schulman et al., 2017), with the ratio taken against the proximal policy."""
    ratio = _ratio(tokens.logprobs, tokens.proximal_logprobs)
    losses = torch.maximum(-tokens.advantages * ratio, -tokens.advantages * ratio.clamp(1 - clip_low, 1 + clip_high))
    # Where the advantage is negative the clip gives no bound, so a second one does (Ye et al., 2020).
    return torch.where(tokens.advantages < 0, losses.minimum(-tokens.advantages * dual_clip), losses)


def behavior_weights(tokens: TrainedTokens, cap: float) -> Tensor:
    """Corrects for a sampler that lags or rounds differently: decoupled PPO (Hilton et al., 2021)."""
    return _ratio(tokens.proximal_logprobs, tokens.sampler_logprobs).clamp(max=cap).detach()


def _ratio(logprobs: Tensor, against: Tensor) -> Tensor:
    return (logprobs - against).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
