"""Dividing a step's sequences into micro-batches: no padding, each prefix once, and the same number for every rank."""

import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kuberl.algorithms.kl_penalty import Scored
from kuberl.algorithms.losses import token_weights
from kuberl.models.attention import PrefixGroup
from kuberl.samples import ROUTED_EXPERTS, TEACHER_LOGPROBS, Columns, PlacedImage, Sample, join_columns
from kuberl.trainer import trees
from kuberl.v1.coordinator_pb2 import StepSettings


class TrainedEpisode(NamedTuple):
    """As much of an episode as the trainer is sent."""

    id: str
    samples: Sequence[Sample]
    advantage: float
    reward: float = 0.0
    scores: Mapping[str, float] = MappingProxyType({})


@dataclass(frozen=True)
class MicroBatch:
    groups: list[PrefixGroup]
    token_ids: NDArray[np.int64]
    images: list[PlacedImage]  # by their places in token_ids
    # These three have an entry for each trained token.
    sources: NDArray[np.int64]  # the index, in token_ids, of the token whose output predicts it
    targets: NDArray[np.int64]
    columns: Columns  # the samples' own, and PACKING_COLUMNS
    episodes: list[str]  # of each sample
    learns: bool  # False if there is no gradient, on any rank, so that no backward pass is needed
    routes: NDArray[Any] | None = None  # the experts that each of token_ids went to, with router replay


PACKING_COLUMNS = {
    "advantages": np.float32,
    "teacher_advantages": np.float32,
    "weights": np.float32,  # in the loss
    "places": np.int64,  # the token's index among the step's trained tokens
    "sequences": np.int64,  # its sample's index
}


@dataclass(frozen=True)
class Share:
    """One rank's part of a step."""

    updates: list[list[MicroBatch]]
    # For each episode of the whole step:
    episode_tokens: NDArray[np.int64]
    scored: Sequence[Scored]


class _Placed(NamedTuple):
    """A sample with its place in the step."""

    sample: Sample
    episode: TrainedEpisode
    place: int  # of its first trained token
    weight: float
    prompt_length: int
    shared: int = 0  # tokens that it takes from the sample before it

    @property
    def inputs(self) -> NDArray[np.int32]:
        """The last token is only ever a target."""
        return self.sample.token_ids[:-1]

    @property
    def prompt_key(self) -> tuple[Any, ...]:
        """Empty where ids say all. Two images of one size have the same ids, and two engines may route them apart."""
        if not (self.sample.media or self.routes.size):
            return ()
        prompt = slice(self.prompt_length)
        images = (image for image in self.sample.placed_media() if image.start < self.prompt_length)
        return self.sample.token_ids[prompt].tobytes(), self.routes[prompt].tobytes(), *images

    @property
    def routes(self) -> NDArray[Any]:
        """Of each token but the last. Empty without router replay."""
        return self.sample.columns.get(ROUTED_EXPERTS, np.empty(0))[1:]


def divide(
    episodes: Sequence[TrainedEpisode],
    ranks: int,
    max_tokens: int,
    settings: StepSettings,
    *,
    own_loss: bool = False,
    keys_per_token: float = math.inf,
) -> list[Share]:
    """Flash attention copies a prompt's keys for each reply. `keys_per_token * max_tokens` bounds them."""
    episodes = [episode for episode in episodes if any(sample.trained_tokens for sample in episode.samples)]
    lengths = np.array([sum(sample.trained_tokens for sample in episode.samples) for episode in episodes], np.int64)
    # With these, an episode whose advantage is 0 still has a gradient. A gamma means that there is a critic.
    terms = (settings.kl_coefficient, settings.reward_kl_coefficient, settings.entropy_coefficient, settings.gamma)
    always = own_loss or settings.supervised or any(terms)

    def has_gradient(placed: _Placed) -> bool:
        is_taught = settings.teacher_coefficient and TEACHER_LOGPROBS in placed.sample.columns
        return bool(always or is_taught or placed.episode.advantage)

    # Every micro-batch gets every column of the step, even one with no samples.
    no_entries = join_columns(
        [
            {name: each[:0] for name, each in sample.columns.items()}
            for episode in episodes
            for sample in episode.samples
        ]
    )
    no_entries |= {name: np.empty(0, dtype) for name, dtype in PACKING_COLUMNS.items()}
    updates = []
    place = 0
    for chosen in filter(len, np.array_split(np.arange(len(episodes)), settings.mini_batches)):
        weights = token_weights(settings.loss_aggregation, lengths[chosen], settings.longest_response)
        placed = []
        for index, weight in zip(chosen, weights, strict=True):
            for sample in (each for each in episodes[index].samples if each.trained_tokens):
                placed.append(_Placed(sample, episodes[index], place, weight, int(sample.loss_mask.argmax())))
                place += sample.trained_tokens
        update = []
        for learns in (False, True):
            alike = [each for each in placed if has_gradient(each) == learns]
            update += [
                _assemble(parts, no_entries, learns) for parts in _balance(alike, ranks, max_tokens, keys_per_token)
            ]
        updates.append(update)
    scored = [Scored(each.id.rpartition("/")[0], each.reward, dict(each.scores)) for each in episodes]
    return [Share([update[rank::ranks] for update in updates], lengths, scored) for rank in range(ranks)]


# Samples that are one tree.
_Part = list[_Placed]


def _side_by_side(samples: Sequence[_Placed]) -> list[_Placed]:
    """In an order in which each shares the most with its neighbour. With images or routes, only prompts are shared."""
    keyed = sorted(((each.prompt_key, each) for each in samples), key=lambda pair: (pair[0], pair[1].inputs.tobytes()))
    ordered = [each for _, each in keyed[:1]]
    for (key, before), (own_key, placed) in itertools.pairwise(keyed):
        if key or own_key:
            shared = placed.prompt_length * (key == own_key)
        else:
            shared = trees.common_prefix(before.inputs, placed.inputs, min(before.prompt_length, placed.prompt_length))
        ordered.append(placed._replace(shared=shared))
    return ordered


def _balance(samples: Sequence[_Placed], ranks: int, max_tokens: int, keys_per_token: float) -> list[list[_Part]]:
    """A multiple of `ranks` micro-batches of about equal size, within `max_tokens` unless one sample is not."""
    if not samples:
        return []
    ordered = _side_by_side(samples)
    members = [trees.Member(len(p.inputs), p.prompt_length, p.sample.trained_tokens, p.shared) for p in ordered]
    whole = sum(part.cost for part in trees.parts(members, math.inf, keys_per_token))
    parts = trees.parts(members, min(max_tokens, math.ceil(whole / ranks)), keys_per_token)
    count = math.ceil(sum(min(part.cost, max_tokens) for part in parts) / max_tokens / ranks) * ranks
    bins: list[list[_Part]] = [[] for _ in range(count)]
    emptiest = [(0, index) for index in range(count)]
    for start, stop, cost in sorted(parts, key=lambda part: -part.cost):
        if emptiest[0][0] and emptiest[0][0] + cost > max_tokens:
            for _ in range(ranks):
                heapq.heappush(emptiest, (0, len(bins)))
                bins.append([])
        load, index = emptiest[0]
        heapq.heapreplace(emptiest, (load + cost, index))
        bins[index].append([ordered[start]._replace(shared=0), *ordered[start + 1 : stop]])
    # Ranks work in lockstep, so micro-batches of similar size run at the same time.
    return [bins[index] for _, index in sorted(emptiest, reverse=True)]


def _assemble(parts: list[_Part], no_entries: Columns, learns: bool) -> MicroBatch:
    groups = []
    inputs = []
    routes = []
    images = []
    sources = [np.empty(0, np.int64)]
    offset = 0
    for part in parts:
        groups.append(trees.group_of([len(placed.inputs) for placed in part], [placed.shared for placed in part]))
        places = np.empty(0, np.int64)  # of a sample's inputs in the micro-batch
        for placed in part:
            inputs.append(own := placed.inputs[placed.shared :])
            routes.append(placed.routes[placed.shared :])
            places = np.concatenate([places[: placed.shared], offset + np.arange(len(own))])
            images += [
                PlacedImage(name, offset + start - placed.shared)
                for name, start in placed.sample.placed_media()
                if start >= placed.shared
            ]
            sources.append(places[placed.sample.loss_mask[1:]])
            offset += len(own)
    members = [placed for part in parts for placed in part]
    targets = [placed.sample.token_ids[placed.sample.loss_mask] for placed in members]
    return MicroBatch(
        # A rank with nothing to do still takes part in the collectives.
        groups or [PrefixGroup(1)],
        np.concatenate(inputs or [np.zeros(1, np.int32)], dtype=np.int64),
        images,
        np.concatenate(sources),
        np.concatenate([np.empty(0, np.int64), *targets]),
        join_columns([no_entries, *(_trained_entries(placed, index) for index, placed in enumerate(members))]),
        [placed.episode.id for placed in members],
        learns,
        np.concatenate(routes) if routes and routes[0].size else None,
    )


def _trained_entries(placed: _Placed, index: int) -> Columns:
    count = placed.sample.trained_tokens
    taught = placed.sample.teacher_advantages()
    return {name: placed.sample.trained(name) for name in placed.sample.columns} | {
        "teacher_advantages": taught if len(taught) else np.zeros(count, np.float32),
        "advantages": np.full(count, placed.episode.advantage, np.float32),
        "weights": np.full(count, placed.weight, np.float32),
        "places": placed.place + np.arange(count),
        "sequences": np.full(count, index),
    }
