"""Dividing a step's sequences into micro-batches: no padding, each prompt once, and the same number for every rank."""

import dataclasses
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kuberl.algorithms.losses import token_weights
from kuberl.models.attention import Bundle
from kuberl.v1.coordinator_pb2 import StepSettings


@dataclass(frozen=True)
class Sample:
    token_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    logprobs: NDArray[np.float32]
    advantage: float
    fresh: NDArray[np.bool_] | None = None  # which tokens were sampled by the very weights that train on them
    episode: str = ""  # an episode's sequences come one after another
    reward: float = 0.0
    # Filled in here: where its trained tokens begin among those of the step, and what each weighs in the loss.
    place: int = 0
    weight: float = 0.0

    @property
    def prompt_length(self) -> int:
        return int(self.loss_mask.argmax())

    @property
    def reply_inputs(self) -> int:
        """The last token is only ever a target."""
        return len(self.token_ids) - 1 - self.prompt_length


@dataclass(frozen=True)
class MicroBatch:
    bundles: list[Bundle]
    token_ids: NDArray[np.int64]
    # One entry per trained token:
    sources: NDArray[np.int64]  # the index, in token_ids, of the token whose output predicts it
    targets: NDArray[np.int64]
    sampler_logprobs: NDArray[np.float32]
    advantages: NDArray[np.float32]
    fresh: NDArray[np.bool_]
    sequences: NDArray[np.int64]
    places: NDArray[np.int64]
    weights: NDArray[np.float32]
    episodes: list[str]
    learns: bool  # False if there is no gradient, on any rank, so that no backward pass is needed


@dataclass(frozen=True)
class Share:
    """One rank's part of a step."""

    updates: list[list[MicroBatch]]
    # For each episode of the whole step:
    episode_tokens: NDArray[np.int64]
    rewards: NDArray[np.float64]


def divide(
    samples: Sequence[Sample],
    ranks: int,
    max_tokens: int,
    settings: StepSettings,
    *,
    own_loss: bool = False,
    keys_per_token: float = math.inf,
) -> list[Share]:
    """Flash attention copies a prompt's keys for each reply. `keys_per_token * max_tokens` bounds them."""
    trained = (sample for sample in samples if sample.loss_mask.any())
    episodes = [list(same) for _, same in itertools.groupby(trained, lambda sample: sample.episode)]
    lengths = np.array([sum(int(each.loss_mask.sum()) for each in episode) for episode in episodes], np.int64)
    # These have a gradient where the advantage is 0, or advantages that a critic (which gamma implies) has yet to give.
    always = own_loss or any(
        (settings.supervised, settings.kl_coefficient, settings.entropy_coefficient, settings.gamma)
    )
    updates, place = [], 0
    for chosen in filter(len, np.array_split(np.arange(len(episodes)), settings.mini_batches)):
        weights, placed = token_weights(settings.loss_aggregation, lengths[chosen], settings.longest_response), []
        for index, weight in zip(chosen, weights, strict=True):
            for sample in episodes[index]:
                placed.append(dataclasses.replace(sample, place=place, weight=weight))
                place += int(sample.loss_mask.sum())
        updates.append(
            [
                _assemble(parts, learns)
                for learns in (False, True)
                for parts in _balance(
                    [s for s in placed if bool(always or s.advantage) == learns], ranks, max_tokens, keys_per_token
                )
            ]
        )
    rewards = np.array([episode[0].reward for episode in episodes], np.float64)
    return [Share([update[rank::ranks] for update in updates], lengths, rewards) for rank in range(ranks)]


# Samples with one prompt, which go into a micro-batch together.
_Part = list[Sample]


def _cost(prompt: int, replies: int, reply_tokens: int, keys_per_token: float) -> int:
    """What a prompt and its replies take of a micro-batch: their tokens, or more if they make too many keys."""
    keys = prompt * (1 + replies) + reply_tokens
    return max(prompt + reply_tokens, math.ceil(keys / keys_per_token))


def _balance(samples: Sequence[Sample], ranks: int, max_tokens: int, keys_per_token: float) -> list[list[_Part]]:
    """A multiple of `ranks` micro-batches of about equal size, within `max_tokens` unless one sample is not."""

    def cost(part: _Part) -> int:
        return _cost(part[0].prompt_length, len(part), sum(sample.reply_inputs for sample in part), keys_per_token)

    by_prompt: dict[bytes, _Part] = defaultdict(list)
    for sample in samples:
        by_prompt[sample.token_ids[: sample.prompt_length].tobytes()].append(sample)
    limit = min(max_tokens, math.ceil(sum(map(cost, by_prompt.values())) / ranks))
    parts = sorted(
        (part for whole in by_prompt.values() for part in _split(whole, limit, keys_per_token)), key=cost, reverse=True
    )
    count = math.ceil(sum(min(cost(part), max_tokens) for part in parts) / max_tokens / ranks) * ranks
    bins: list[list[_Part]] = [[] for _ in range(count)]
    emptiest = [(0, index) for index in range(count)]
    for part in parts:
        if emptiest[0][0] and emptiest[0][0] + cost(part) > max_tokens:
            for _ in range(ranks):
                heapq.heappush(emptiest, (0, len(bins)))
                bins.append([])
        load, index = emptiest[0]
        heapq.heapreplace(emptiest, (load + cost(part), index))
        bins[index].append(part)
    # Ranks work in lockstep, so those of a size go side by side.
    return [bins[index] for _, index in sorted(emptiest, reverse=True)]


def _split(samples: _Part, limit: int, keys_per_token: float) -> Iterator[_Part]:
    part, prompt, tokens = [samples[0]], samples[0].prompt_length, samples[0].reply_inputs
    for sample in samples[1:]:
        if _cost(prompt, len(part) + 1, tokens + sample.reply_inputs, keys_per_token) > limit:
            yield part
            part, tokens = [], 0
        part.append(sample)
        tokens += sample.reply_inputs
    yield part


def _assemble(parts: list[_Part], learns: bool) -> MicroBatch:
    bundles, inputs, sources, offset = [], [], [], 0
    for part in parts:
        prompt = part[0].prompt_length
        bundles.append(Bundle(prompt, tuple(sample.reply_inputs for sample in part)))
        inputs.append(part[0].token_ids[:prompt])
        prompt_end = offset = offset + prompt
        for sample in part:
            inputs.append(sample.token_ids[prompt:-1])
            before_each = np.concatenate([[prompt_end - 1], offset + np.arange(sample.reply_inputs)])
            sources.append(before_each[sample.loss_mask[prompt:]])
            offset += sample.reply_inputs
    samples = [sample for part in parts for sample in part]
    counts = np.array([sample.loss_mask.sum() for sample in samples], np.int64)

    def joined(arrays: Iterable[NDArray[Any]], dtype: type) -> NDArray[Any]:
        return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype)

    return MicroBatch(
        # A rank with nothing to do still takes part in the collectives.
        bundles or [Bundle(1)],
        joined(inputs or [np.zeros(1, np.int32)], np.int64),
        joined(sources, np.int64),
        joined((sample.token_ids[sample.loss_mask] for sample in samples), np.int64),
        joined((sample.logprobs[sample.loss_mask] for sample in samples), np.float32),
        np.array([sample.advantage for sample in samples], np.float32).repeat(counts),
        joined(((s.loss_mask if s.fresh is None else s.fresh)[s.loss_mask] for s in samples), np.bool_),
        np.arange(len(samples)).repeat(counts),
        joined((sample.place + np.arange(count) for sample, count in zip(samples, counts, strict=True)), np.int64),
        np.array([sample.weight for sample in samples], np.float32).repeat(counts),
        [sample.episode for sample in samples],
        learns,
    )
