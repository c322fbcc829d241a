"""Advantages: how much better each episode did than the rest of its group."""

import torch
from torch import Tensor


def grpo(rewards: Tensor) -> Tensor:
    """(R - mean) / (std + 1e-6) over one group, with Bessel's correction (Shao et al., 2024)."""
    rewards = rewards.double()
    # Rounding gives equal rewards a tiny spread, which the division would blow up.
    if rewards.max() == rewards.min():
        return torch.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6)
