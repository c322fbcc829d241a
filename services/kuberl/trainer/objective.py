"""The one loss path: from what the policy computed for a micro-batch to its part of the update's loss."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kuberl.algorithms import losses
from kuberl.algorithms.functions import TensorFunction
from kuberl.samples import TEACHER_LOGPROBS
from kuberl.v1.coordinator_pb2 import StepSettings

# What `objective` sums over tokens, in this order.
SUMS = ("loss", "entropy", "logprob_gap", "clip_fraction", "kl", "fresh_gap", "fresh_tokens", "tokens")


@dataclass(frozen=True)
class Tokens:
    """One entry per trained token."""

    logprobs: Tensor
    entropy: Tensor
    proximal_logprobs: Tensor
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None
    advantages: Tensor
    sequences: Tensor
    weights: Tensor
    fresh: Tensor
    more: Mapping[str, Tensor] = field(default_factory=dict)  # the samples' other columns, offered to the loss


def objective(function: TensorFunction, tokens: Tokens, settings: StepSettings) -> tuple[Tensor, Tensor]:
    """The loss, and the SUMS."""
    logprobs = tokens.logprobs
    proximal = tokens.proximal_logprobs
    sampler = tokens.sampler_logprobs
    if not len(logprobs):
        return logprobs.sum() + tokens.entropy.sum(), logprobs.new_zeros(len(SUMS), dtype=torch.float64)
    per_token = function(
        logprobs,
        logprobs=logprobs,
        proximal_logprobs=proximal,
        sampler_logprobs=sampler,
        advantages=tokens.advantages,
        sequences=tokens.sequences,
        clip_low=settings.clip_low,
        clip_high=settings.clip_high,
        dual_clip=settings.dual_clip,
        **{TEACHER_LOGPROBS: torch.zeros_like(proximal), **tokens.more},
    )
    if not settings.supervised:
        per_token = per_token * losses.behavior_weights(proximal, sampler, settings.behavior_weight_cap)
    kl = torch.zeros_like(proximal)
    if tokens.reference_logprobs is not None:
        kl = losses.kl_estimate(logprobs, tokens.reference_logprobs)
    per_token = per_token + settings.kl_coefficient * kl - settings.entropy_coefficient * tokens.entropy
    loss = (per_token * tokens.weights).sum()

    with torch.no_grad():
        by_sequence = settings.loss == "gspo"
        ratio = (
            losses.sequence_ratio(logprobs, proximal, tokens.sequences) if by_sequence else (logprobs - proximal).exp()
        )
        clipped = (ratio < 1 - settings.clip_low) | (ratio > 1 + settings.clip_high)
        gaps = (proximal - sampler).abs()
        parts = (
            loss,
            tokens.entropy,
            gaps,
            clipped,
            kl,
            gaps.where(tokens.fresh, 0),
            tokens.fresh,
            torch.ones_like(gaps),
        )
        return loss, torch.stack([part.sum(dtype=torch.float64) for part in parts])
