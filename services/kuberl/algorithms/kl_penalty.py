"""A KL penalty in the reward. Only the trainer knows the KL, so with one it works out the advantages itself."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kuberl.algorithms import advantages, functions
from kuberl.spec.algorithm import Algorithm

# The most that the KL may count as being off its target, as a share of the target.
_MOST_ERROR = 0.2


class Scored(NamedTuple):
    """An episode of the step."""

    group: str
    reward: float
    scores: Mapping[str, float]


def adapted(scale: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """The coefficient's scale after a step (Ziegler et al., 2019, section 2.2)."""
    error = min(max(kl / target - 1, -_MOST_ERROR), _MOST_ERROR)
    return scale * (1 + error * episodes / horizon)


def sums(of_tokens: Tensor, lengths: Tensor) -> Tensor:
    """For each of the episodes, whose tokens are laid end to end."""
    return torch.stack([each.sum() for each in of_tokens.split(lengths.tolist())])


def token_advantages(
    algorithm: Algorithm, builtin: str, episodes: Sequence[Scored], lengths: Tensor, penalties: Tensor, *, whiten: bool
) -> Tensor:
    """Without a critic. `penalties` and the result have an entry for each trained token of the step."""
    rewards = torch.tensor([each.reward for each in episodes], dtype=torch.float64)
    if builtin == "plain" and not algorithm.advantage:
        # REINFORCE++ charges a token only for the penalties from there on (Hu, 2025).
        found = advantages.gae(torch.zeros_like(penalties), rewards, lengths, 1, 1, penalties)
    else:
        function = functions.advantage_of(algorithm, builtin)
        assert function
        rewards -= sums(penalties, lengths)
        by_group = []
        for _, same in itertools.groupby(range(len(episodes)), lambda index: episodes[index].group):
            chosen = list(same)
            scores = [episodes[index].scores for index in chosen]
            whole = len(chosen) == algorithm.group_size
            by_group.append(functions.of_group(function, rewards[chosen], lengths[chosen], scores, whole=whole))
        found = torch.cat(by_group).repeat_interleave(lengths)
    return advantages.whitened(found, torch.ones_like(found)) if whiten else found
