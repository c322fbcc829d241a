"""An algorithm of your own is one or two functions on tensors."""

import torch


def by_rank(rewards):
    """From -1 for a group's worst episode to 1 for its best, so that one outlier cannot drown the rest."""
    return (rewards[:, None] - rewards).sign().sum(1) / max(len(rewards) - 1, 1)


def soft_gate(logprobs, proximal_logprobs, advantages, sharpness):
    """One loss per token. In place of PPO's clip, its gradient fades as the ratio leaves 1."""
    ratio = (logprobs - proximal_logprobs).exp()
    return -4 / sharpness * torch.sigmoid(sharpness * (ratio - 1)) * advantages
