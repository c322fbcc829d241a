"""Dividing a step's sequences into micro-batches: no padding, each prompt once, and the same number for every rank."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kuberl.models.attention import Bundle


@dataclass(frozen=True)
class Sample:
    token_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    logprobs: NDArray[np.float32]
    advantage: float
    fresh: NDArray[np.bool_] | None = None  # which tokens were sampled by the very weights that train on them
    episode: str = ""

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
    episodes: list[str]
    learns: bool  # False if every advantage is 0, on every rank, so that no backward pass is needed


@dataclass(frozen=True)
class Share:
    """One rank's part of a step."""

    micro_batches: list[MicroBatch]
    step_tokens: int  # trained tokens on all ranks together


def divide(samples: Sequence[Sample], ranks: int, max_tokens: int) -> list[Share]:
    samples = [sample for sample in samples if sample.loss_mask.any()]
    micro_batches = [
        _assemble(parts, learns)
        for learns in (False, True)
        for parts in _balance([s for s in samples if bool(s.advantage) == learns], ranks, max_tokens)
    ]
    step_tokens = sum(len(micro_batch.targets) for micro_batch in micro_batches)
    return [Share(micro_batches[rank::ranks], step_tokens) for rank in range(ranks)]


# Samples with one prompt, which go into a micro-batch together.
_Part = list[Sample]


def _cost(part: _Part) -> int:
    return part[0].prompt_length + sum(sample.reply_inputs for sample in part)


def _balance(samples: Sequence[Sample], ranks: int, max_tokens: int) -> list[list[_Part]]:
    """A multiple of `ranks` micro-batches of about equal size, within `max_tokens` unless one sample is not."""
    by_prompt: dict[bytes, _Part] = defaultdict(list)
    for sample in samples:
        by_prompt[sample.token_ids[: sample.prompt_length].tobytes()].append(sample)
    limit = min(max_tokens, math.ceil(sum(map(_cost, by_prompt.values())) / ranks))
    parts = sorted((part for whole in by_prompt.values() for part in _split(whole, limit)), key=_cost, reverse=True)
    count = math.ceil(sum(min(_cost(part), max_tokens) for part in parts) / max_tokens / ranks) * ranks
    bins: list[list[_Part]] = [[] for _ in range(count)]
    emptiest = [(0, index) for index in range(count)]
    for part in parts:
        if emptiest[0][0] and emptiest[0][0] + _cost(part) > max_tokens:
            for _ in range(ranks):
                heapq.heappush(emptiest, (0, len(bins)))
                bins.append([])
        load, index = emptiest[0]
        heapq.heapreplace(emptiest, (load + _cost(part), index))
        bins[index].append(part)
    # Ranks work in lockstep, so those of a size go side by side.
    return [bins[index] for _, index in sorted(emptiest, reverse=True)]


def _split(samples: _Part, limit: int) -> Iterator[_Part]:
    part, cost = [samples[0]], _cost(samples[:1])
    for sample in samples[1:]:
        if cost + sample.reply_inputs > limit:
            yield part
            part, cost = [], sample.prompt_length
        part.append(sample)
        cost += sample.reply_inputs
    yield part


def _assemble(parts: list[_Part], learns: bool) -> MicroBatch:
    if not parts:
        # A rank with nothing to do still takes part in the collectives.
        nothing, no_floats = np.empty(0, np.int64), np.empty(0, np.float32)
        return MicroBatch(
            [Bundle(1)],
            np.zeros(1, np.int64),
            nothing,
            nothing,
            no_floats,
            no_floats,
            np.empty(0, np.bool_),
            [],
            learns,
        )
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
    return MicroBatch(
        bundles,
        np.concatenate(inputs, dtype=np.int64),
        np.concatenate(sources, dtype=np.int64),
        np.concatenate([sample.token_ids[sample.loss_mask] for sample in samples], dtype=np.int64),
        np.concatenate([sample.logprobs[sample.loss_mask] for sample in samples]),
        np.concatenate([np.full(sample.loss_mask.sum(), sample.advantage, np.float32) for sample in samples]),
        np.concatenate([(s.loss_mask if s.fresh is None else s.fresh)[s.loss_mask] for s in samples]),
        [sample.episode for sample in samples],
        learns,
    )
