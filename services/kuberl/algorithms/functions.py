"""Calling an advantage or a loss. A built-in one and a user's are called alike: by keyword, with what they declare."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kuberl import usercode
from kuberl.algorithms import advantages, losses
from kuberl.errors import InputError
from kuberl.samples import TEACHER_LOGPROBS
from kuberl.spec.algorithm import Algorithm
from kuberl.text import excerpt
from kuberl.usercode import UserFunction

ADVANTAGE_NAMES = ("rewards", "lengths", "scores")
_PER_TOKEN = ("logprobs", "proximal_logprobs", "sampler_logprobs", TEACHER_LOGPROBS, "advantages")
_CLIPS = ("clip_low", "clip_high", "dual_clip")
LOSS_NAMES = (*_PER_TOKEN, "sequences", *_CLIPS)


class TensorFunction:
    def __init__(self, function: UserFunction, place: str) -> None:
        self._function = function
        self._place = place

    def __call__(self, like: Tensor, **offered: Any) -> Tensor:
        """The result has the shape of `like`."""
        try:
            result = self._function(offered, pass_all=True)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise InputError(f"{self._place}: it raised:\n{usercode.describe(error)}") from None
        if not isinstance(result, Tensor) or result.shape != like.shape:
            found = f"one of shape {tuple(result.shape)}" if isinstance(result, Tensor) else excerpt(result)
            raise InputError(f"{self._place}: should return a tensor of shape {tuple(like.shape)}, not {found}")
        if like.requires_grad and not result.requires_grad:
            raise InputError(f"{self._place}: its result has no gradient with respect to logprobs")
        return result


def advantage_of(algorithm: Algorithm, builtin: str | None = None) -> TensorFunction | None:
    """None where the trainer needs none, or works them out token by token."""
    place = "spec.algorithm.advantage"
    if own := algorithm.advantage:
        (function := usercode.load(own.python, own.args, place)).check(ADVANTAGE_NAMES, place)
        return TensorFunction(function, place)
    name = algorithm.preset.advantage if builtin is None else builtin
    return TensorFunction(UserFunction(getattr(advantages, name), {}), place) if name else None


def of_group(
    function: TensorFunction, rewards: Tensor, lengths: Tensor, scores: Sequence[Mapping[str, float]], *, whole: bool
) -> Tensor:
    """The advantages of a group's scored episodes. `whole` is whether those are all that it has."""
    by_name = {
        name: torch.tensor([each.get(name, math.nan) for each in scores], dtype=torch.float64)
        for name in {name for each in scores for name in each}
    }
    found = function(rewards, rewards=rewards, lengths=lengths, scores=by_name)
    if len(rewards) == 1 and not whole:  # the standard deviation of one episode is NaN
        found = found.nan_to_num(0, 0, 0)
    if not found.isfinite().all():
        raise InputError(f"spec.algorithm.advantage: gave {found.tolist()} for the rewards {rewards.tolist()}")
    return found.double()


def loss_of(algorithm: Algorithm, builtin: str) -> TensorFunction:
    place = "spec.algorithm.loss"
    if own := algorithm.loss:
        (function := usercode.load(own.python, own.args, place)).check(LOSS_NAMES, place)
        return TensorFunction(function, place)
    return TensorFunction(UserFunction(getattr(losses, builtin), {}), place)


def check(algorithm: Algorithm) -> None:
    """Loads the user's functions, and tries each on a few numbers."""
    if advantage := advantage_of(algorithm):
        rewards = torch.linspace(0, 1, algorithm.group_size, dtype=torch.float64)
        scores = defaultdict[str, Tensor](rewards.clone)
        advantage(rewards, rewards=rewards, lengths=torch.arange(len(rewards)) + 1, scores=scores)
    tokens: Mapping[str, Tensor] = {name: torch.tensor([-1.0, -2.0, -0.5]) for name in _PER_TOKEN}
    clips = {name: getattr(algorithm, name) for name in _CLIPS}
    loss = loss_of(algorithm, algorithm.preset.loss)
    loss(tokens["logprobs"].requires_grad_(), **tokens, **clips, sequences=torch.tensor([0, 0, 1]))
