"""Advantages. The first four take the float64 rewards of one group's scored episodes, and give one number for each."""

import torch
from torch import Tensor


def plain(rewards: Tensor) -> Tensor:
    return rewards


def centred(rewards: Tensor) -> Tensor:
    """Dr. GRPO (Liu et al., 2025)."""
    # Rounding gives equal rewards a tiny spread, which a division would blow up.
    return rewards - rewards.mean() if rewards.max() > rewards.min() else torch.zeros_like(rewards)


def grpo(rewards: Tensor) -> Tensor:
    """With Bessel's correction (Shao et al., 2024)."""
    return centred(rewards) / (rewards.std() + 1e-6 if len(rewards) > 1 else 1)


def leave_one_out(rewards: Tensor) -> Tensor:
    """Against the mean of the others (Ahmadian et al., 2024)."""
    return centred(rewards) * len(rewards) / max(len(rewards) - 1, 1)


def whitened(values: Tensor, counts: Tensor) -> Tensor:
    """To mean 0 and variance 1 over a step's tokens, where each value stands for `counts` of them."""
    if counts.sum() < 2 or values.max() == values.min():
        return torch.zeros_like(values)
    deviations = values - (values * counts).sum() / counts.sum()
    return deviations / ((deviations.square() * counts).sum() / (counts.sum() - 1) + 1e-8).sqrt()


def gae(
    values: Tensor, rewards: Tensor, lengths: Tensor, gamma: float, lambda_: float, penalties: Tensor | float = 0.0
) -> Tensor:
    """For the trained tokens of episodes laid end to end, so an observation between two costs no discount.

    Each episode's reward comes with its last token, and each token has its own penalty (Schulman et al., 2016).
    """
    last = lengths.cumsum(0) - 1
    goes_on = torch.ones_like(values).index_fill(0, last, 0)
    sums = (gamma * goes_on * values.roll(-1) - values - penalties).index_add(0, last, rewards)
    # sums[t] += factors[t] * sums[t + 1], from the end, in as many rounds as the longest episode has bits.
    factors = gamma * lambda_ * goes_on
    reach = 1
    while reach < lengths.max():
        sums, factors, reach = sums + factors * sums.roll(-reach), factors * factors.roll(-reach), 2 * reach
    return sums
