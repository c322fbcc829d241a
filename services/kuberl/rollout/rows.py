"""The embedded engine's sequences in progress, on the packed path and on the plain one. Each has a row."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from kuberl.models import linear_attention, vision
from kuberl.models.forward import hidden_states, logits
from kuberl.models.plain import Decoding
from kuberl.models.routing import Recorder
from kuberl.models.splice import Placed, Splice
from kuberl.models.vision import Encoded
from kuberl.rollout import decoding
from kuberl.rollout.cache import Cache, Prompt
from kuberl.rollout.prefill import Prefill, Prefix, closest
from kuberl.samples import PlacedImage
from kuberl.telemetry import metrics

# A group's requests do not arrive at the same instant, so recent prompts are kept.
MAX_PROMPT_TOKENS_KEPT = 4096
# On a CPU a prompt also goes on from the keys of one that begins alike, such as its episode's last turn.
# So more are kept there, within both of these.
MAX_PROMPTS_KEPT = 256
MAX_PROMPT_BYTES_KEPT = 512 << 20
SHORTEST_PREFIX = 16
# A recurrent state is large however short its prompt.
MAX_STATES_KEPT = 16
MAX_IMAGE_BYTES_KEPT = 256 << 20


@dataclass(frozen=True)
class Asked:
    """A prompt. Two with the same ids and other images are not equal."""

    token_ids: tuple[int, ...]
    images: tuple[PlacedImage, ...] = ()
    # The processor's output for each image, by hash.
    inputs: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict, compare=False)

    def __len__(self) -> int:
        return len(self.token_ids)


class Tower:
    """Remembers recent images, since each turn of an episode is a new prompt."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._kept: dict[str, Encoded] = {}

    def encode(self, prompt: Asked) -> list[Placed]:
        for name, inputs in prompt.inputs.items():
            self._kept[name] = self._kept.pop(name) if name in self._kept else vision.encode(self._model, inputs)
        placed = [(self._kept[name], start) for name, start in prompt.images]
        while sum(each.nbytes for each in self._kept.values()) > MAX_IMAGE_BYTES_KEPT:
            del self._kept[next(iter(self._kept))]
        return placed


class _Computed(NamedTuple):
    kept: Prompt
    logits: Tensor
    shift: int  # of later positions, by its images
    routes: NDArray[Any] | None


class PackedRows:
    """All rows go through the model together, and each distinct prompt is computed once."""

    def __init__(self, model: PreTrainedModel, cache_tokens: int, *, routes: bool = False, eager: bool = False) -> None:
        # With `routes`, those of the tokens that the last call gave each row.
        self.routes: Sequence[NDArray[Any] | None] = ()
        self._recorder = Recorder(model) if routes else None
        self._model = model
        self._cache_tokens = cache_tokens
        self._cache = Cache(cache_tokens)
        self._lengths: list[int] = []  # of each row in the cache
        self._shifts: list[int] = []
        self._prompts: dict[Asked, _Computed] = {}
        self._tower = Tower(model)
        # A recurrent state is kept only for a prompt's end.
        self._shares_prefixes = model.device.type == "cpu" and not (routes or linear_attention.layers(model))
        # Routes are recorded by hooks, which a replay would not call.
        replays = decoding.has_graphs(model.device) and not (routes or eager) and decoding.can_be_captured(model)
        self._graphs = decoding.Graphs(model) if replays else None

    def add(self, prompts: Sequence[Asked]) -> Tensor:
        """Appends a row for each prompt, and returns the logits of its first token."""
        new = list(dict.fromkeys(prompt for prompt in prompts if prompt not in self._prompts))
        computed = self._compute(new) if new else 0
        asked = sum(map(len, prompts))
        metrics.count_prompt(asked, cached=asked - computed)
        self._reserve(len(self._lengths) + len(prompts), max([*self._lengths, *map(len, prompts)]))
        for prompt in prompts:
            self._cache.put(len(self._lengths), self._prompts[prompt].kept, len(prompt))
            self._shifts.append(self._prompts[prompt].shift)
            self._lengths.append(len(prompt))
        scores = torch.stack([self._prompts[prompt].logits for prompt in prompts])
        self.routes = [self._prompts[prompt].routes for prompt in prompts]
        while len(self._prompts) > 1 and self._keeps_too_much():
            del self._prompts[next(iter(self._prompts))]
        return scores

    def extend(self, token_ids: Sequence[int]) -> Tensor:
        """Gives each row one more token, and returns the logits of the next."""
        inputs = torch.tensor([token_ids, self._lengths, self._shifts])
        self._lengths = [length + 1 for length in self._lengths]
        self._reserve(len(token_ids), keys := max(self._lengths))
        if self._graphs:
            hidden = self._graphs.decode(self._cache, inputs, keys)
        else:
            if self._model.device.type == "cpu":
                self._cache.share_prompts(len(token_ids))
            hidden = decoding.decode(self._model, self._cache, inputs.to(self._model.device), keys)
        self.routes = self._recorded([1] * len(token_ids))
        return logits(self._model, hidden)

    def remove(self, row: int) -> None:
        """The last row takes its place."""
        length = self._lengths.pop()
        shift = self._shifts.pop()
        if row < len(self._lengths):
            self._cache.move(len(self._lengths), row, length)
            self._lengths[row] = length
            self._shifts[row] = shift
        if not self._lengths:
            self._cache = Cache(self._cache_tokens)
            self._forget_graphs()

    def forget_weights(self) -> None:
        self._prompts.clear()
        self._tower = Tower(self._model)
        self._forget_graphs()

    def _reserve(self, rows: int, tokens: int) -> None:
        before = self._cache.reserved
        self._cache.reserve(rows, tokens)
        if self._cache.reserved != before:
            self._forget_graphs()

    def _forget_graphs(self) -> None:
        if self._graphs:
            self._graphs.forget()

    def _recorded(self, lengths: list[int]) -> Sequence[NDArray[Any] | None]:
        return (
            np.split(self._recorder.take(), np.cumsum(lengths[:-1], dtype=int))
            if self._recorder
            else [None] * len(lengths)
        )

    def _keeps_too_much(self) -> bool:
        kept = [each.kept for each in self._prompts.values()]
        if (
            self._shares_prefixes
            and len(kept) <= MAX_PROMPTS_KEPT
            and sum(each.nbytes for each in kept) <= MAX_PROMPT_BYTES_KEPT
        ):
            return False
        with_states = sum(bool(each.states) for each in kept)
        return sum(map(len, self._prompts)) > MAX_PROMPT_TOKENS_KEPT or with_states > MAX_STATES_KEPT

    def _prefixes(self, prompts: list[Asked], kept: list[Prompt]) -> list[Prefix | None]:
        """Images change positions and attention, so a pass that has some shares nothing."""
        if not self._shares_prefixes or any(each.images for each in prompts):
            return [None] * len(prompts)
        known = {asked.token_ids: each.kept for asked, each in self._prompts.items() if not asked.images}
        found = []
        for prompt, own in zip(prompts, kept, strict=True):
            length, other = closest(prompt.token_ids[:-1], known)  # its last token gives the logits
            found.append(Prefix(known[other], length) if length >= SHORTEST_PREFIX else None)
            known[prompt.token_ids] = own
        return found

    def _compute(self, prompts: list[Asked]) -> int:
        """Returns how many tokens went through the model."""
        model = self._model
        made = [Prompt() for _ in prompts]
        prefill = Prefill(made, list(map(len, prompts)), self._prefixes(prompts, made), model.device)
        lengths = prefill.lengths
        new = (token for prompt, length in zip(prompts, lengths, strict=True) for token in prompt.token_ids[-length:])
        token_ids = torch.tensor(list(new), device=model.device)
        images = list(map(self._tower.encode, prompts))
        offsets = itertools.accumulate(lengths, initial=0)
        placed = [(image, offset + start) for own, offset in zip(images, offsets, strict=False) for image, start in own]
        splice = Splice(prefill.packed, token_ids, placed)
        with splice.shown_to(model):
            hidden = hidden_states(model, splice.token_ids, prefill.positions, splice.attention(prefill))
        scores = logits(model, hidden[torch.tensor(lengths, device=model.device).cumsum(0) - 1])
        results = zip(prompts, made, scores, images, self._recorded(lengths), strict=True)
        for prompt, kept, first, own, routes in results:
            # Without the processor's output, which is large.
            self._prompts[Asked(prompt.token_ids, prompt.images)] = _Computed(
                kept, first, sum(each.shift for each, _ in own), routes
            )
        return len(token_ids)


class PlainRows:
    """Each row goes through the model alone. The methods are those of `PackedRows`."""

    def __init__(self, model: PreTrainedModel, *, caches: bool) -> None:
        self._model = model
        self.routes: Sequence[NDArray[Any] | None] = ()
        self._caches = caches
        self._rows: list[Decoding] = []
        self._tower = Tower(model)

    def add(self, prompts: Sequence[Asked]) -> Tensor:
        metrics.count_prompt(sum(map(len, prompts)), cached=0)
        new = [Decoding(self._model, self._tower.encode(prompt), caches=self._caches) for prompt in prompts]
        self._rows += new
        return torch.stack([row.extend(prompt.token_ids) for row, prompt in zip(new, prompts, strict=True)])

    def extend(self, token_ids: Sequence[int]) -> Tensor:
        return torch.stack([row.extend([token]) for row, token in zip(self._rows, token_ids, strict=True)])

    def remove(self, row: int) -> None:
        self._rows[row] = self._rows[-1]
        self._rows.pop()

    def forget_weights(self) -> None:
        self._tower = Tower(self._model)
