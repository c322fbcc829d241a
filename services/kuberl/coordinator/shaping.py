"""From scored episodes to what the trainer is given: filtering and advantages. No I/O here."""

import dataclasses
from collections.abc import Sequence

import torch

from kuberl.algorithms.advantages import whitened
from kuberl.algorithms.functions import TensorFunction, of_group
from kuberl.episodes import Episode
from kuberl.errors import InputError, JobError
from kuberl.spec.algorithm import FilterGroups
from kuberl.text import suggest


def with_advantages(group: Sequence[Episode], function: TensorFunction | None) -> list[Episode]:
    """A failed episode gets none, and does not move the others'."""
    if function is None or not (scored := [episode for episode in group if not episode.failed]):
        return list(group)
    rewards = torch.tensor([episode.reward for episode in scored], dtype=torch.float64)
    scores = [episode.scores for episode in scored]
    values = iter(of_group(function, rewards, _lengths(scored), scores, whole=len(scored) == len(group)).tolist())
    return [episode if episode.failed else dataclasses.replace(episode, advantage=next(values)) for episode in group]


def with_whitened_advantages(step: Sequence[Episode]) -> list[Episode]:
    trained = [episode for episode in step if episode.trained]
    found = torch.tensor([episode.advantage for episode in trained], dtype=torch.float64)
    values = iter(whitened(found, _lengths(trained)).tolist())
    return [dataclasses.replace(episode, advantage=next(values)) if episode.trained else episode for episode in step]


def _lengths(episodes: Sequence[Episode]) -> torch.Tensor:
    return torch.tensor([episode.sampled_tokens for episode in episodes])


class GroupFilter:
    """Dynamic sampling. Groups count towards a step in the order in which they come back."""

    def __init__(self, settings: FilterGroups, groups_per_step: int) -> None:
        self._settings = settings
        self._needed = groups_per_step
        self._drawn = self._kept = 0
        self._exists = False  # whether any episode has had the metric

    def apply(self, group: Sequence[Episode]) -> list[Episode]:
        metric = self._settings.metric
        values = {_measured(each, metric) for each in group if not each.failed}
        kept = len(values - {None}) > 1
        self._exists = self._exists or bool(values - {None})
        self._drawn = self._drawn + 1
        self._kept = self._kept + kept
        if values and not self._exists and self._drawn >= self._needed:
            known = {name for each in group for name in each.scores}
            raise InputError(f"spec.algorithm.filterGroups.metric: no score is {metric!r}; {suggest(metric, known)}")
        if self._kept == self._needed:
            self._drawn = self._kept = 0
        elif self._drawn >= self._settings.max_attempts * self._needed:
            last = f"The last had {values.pop()} throughout. " if len(values) == 1 else ""
            raise JobError(
                f"only {self._kept} of {self._drawn} groups drawn for one step had episodes that differ in {metric}, "
                f"and it takes {self._needed}. {last}The task may be too hard or too easy for the model; "
                "or raise algorithm.filterGroups.maxAttempts or groupSize."
            )
        return [episode if kept or episode.failed else dataclasses.replace(episode, filtered=True) for episode in group]


def _measured(episode: Episode, metric: str) -> float | None:
    # As in verl, a reward that returns a plain number gives its `acc` with it.
    plain = episode.scores.get(metric.removesuffix("/acc"))
    return episode.reward if metric == "reward" else episode.scores.get(metric, plain)
