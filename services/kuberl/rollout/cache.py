"""The embedded engine's keys, values and recurrent states: a row for each request, written in place."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from kuberl.models import linear_attention
from kuberl.models.attention import Layer, bias, by_scores, masked
from kuberl.models.linear_attention import Inputs, State
from kuberl.rollout.shared_prompts import SharedPrompts, Source


@dataclass
class Prompt:
    """What the layers keep of one prompt, in the order of their calls. Some models call a layer more than once."""

    keys_values: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # each [heads, tokens, width]
    states: list[State] = field(default_factory=list)  # each of one row
    number: int = field(default_factory=itertools.count().__next__)  # which no other prompt has

    @functools.cached_property
    def nbytes(self) -> int:
        """Once it is whole."""
        return sum(each.nbytes for each in _flat(self.keys_values))


class Cache:
    """The rows in use are always the first ones, so a decoding step reads them through a view."""

    def __init__(self, most_tokens: int) -> None:
        """It reserves at most twice `most_tokens`, unless more than that are in use."""
        self._most_reserved = 2 * most_tokens
        self._layers: list[tuple[Tensor, Tensor]] = []  # each [rows, heads, tokens, width]
        self._states: list[State] = []
        self._rows = self._tokens = 0
        self._positions = torch.empty(0)
        self._length = 0
        self._masks: dict[int | None, Tensor] = {}  # by window
        self._sources: dict[int, Source] = {}  # by row
        self._shared = SharedPrompts()
        self._next_layers = enumerate(self._layers)
        self._next_states = iter(self._states)

    @property
    def reserved(self) -> tuple[int, int]:
        """Rows and tokens. Its tensors move whenever this changes."""
        return self._rows, self._tokens

    def put(self, row: int, prompt: Prompt, length: int) -> None:
        """Into a row that has been reserved."""
        self._sources[row] = Source(prompt.number, length)
        if not (self._layers or self._states):
            empty = [(k[None, :, :0], v[None, :, :0]) for k, v in prompt.keys_values]
            self._layers = [(self._resized(k), self._resized(v)) for k, v in empty]
            self._states = list(map(self._with_all_rows, prompt.states))
        for stored, new in zip(_flat(self._layers), _flat(prompt.keys_values), strict=True):
            stored[row, :, : new.shape[1]] = new
        for stored, new in zip(_flat(self._states), _flat(prompt.states), strict=True):
            stored[row] = new[0]

    def move(self, source: int, target: int, length: int) -> None:
        self._sources[target] = self._sources[source]
        for stored in _flat(self._layers):
            stored[target, :, :length] = stored[source, :, :length]
        for stored in _flat(self._states):
            stored[target] = stored[source]

    def share_prompts(self, rows: int) -> None:
        """On a CPU, before each step."""
        self._shared.arrange([self._sources[row] for row in range(rows)])

    def begin_step(self, positions: Tensor, length: int) -> None:
        """Each of the first rows is about to get one token, at these positions. All lie within `length`."""
        self._positions = positions
        self._length = length
        self._masks = {}
        self._next_layers = enumerate(self._layers)
        self._next_states = iter(self._states)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows = len(self._positions)
        every = torch.arange(rows, device=query.device)
        seen = []
        index, kept = next(self._next_layers)
        for stored, new in zip(kept, (key, value), strict=True):
            stored[every, :, self._positions] = new[0].transpose(0, 1)
            seen.append(stored[:rows, :, : self._length])
        # Query heads that share a key head go in as that head's tokens, so the keys are not repeated.
        grouped = query[0].transpose(0, 1).reshape(rows, key.shape[1], -1, query.shape[-1])
        if (mask := self._masks.get(layer.window)) is None:
            keys = torch.arange(self._length, device=query.device)
            mask = self._masks[layer.window] = bias(layer, self._positions, keys, query.dtype)[:, None, None]
        attend = masked
        if self._shared.suits(layer, seen[0], seen[1]):
            attend = functools.partial(self._shared.attend, index)
        if layer.sinks is not None:  # a fused kernel would need a copy of the keys
            layer = dataclasses.replace(layer, sinks=layer.sinks.view(key.shape[1], -1, 1))
            attend = by_scores
        return attend(layer, grouped, seen[0], seen[1], mask).reshape(rows, query.shape[1], -1).transpose(0, 1)[None]

    def recur(self, layer: nn.Module, inputs: Inputs) -> Tensor:
        rows = len(self._positions)
        return linear_attention.step(layer, inputs, State(*(each[:rows] for each in next(self._next_states))))

    def reserve(self, rows: int, tokens: int) -> None:
        """Room for all that is in use or about to be. What lies beyond that may be dropped."""
        if rows <= self._rows and tokens <= self._tokens:
            return
        if rows > self._rows:
            self._rows = max(rows, self._rows * 3 // 2, 8)
        if tokens > self._tokens:
            self._tokens = tokens + max(tokens // 4, 32)
        if self._rows * self._tokens > self._most_reserved:
            # As when a few long sequences follow many short ones.
            self._rows, self._tokens = rows, tokens + tokens // 4
        # One layer at a time, so that the old and the new cache are never both whole.
        for index, (keys, values) in enumerate(self._layers):
            self._layers[index] = (self._resized(keys), self._resized(values))
        for index, state in enumerate(self._states):
            self._states[index] = self._with_all_rows(state)

    def _with_all_rows(self, state: State) -> State:
        kept = (each[: self._rows] for each in state)
        return State(*(torch.cat([each, each.new_zeros(self._rows - len(each), *each.shape[1:])]) for each in kept))

    def _resized(self, old: Tensor) -> Tensor:
        # Zeros, since a masked NaN would still reach the output.
        new = old.new_zeros(self._rows, old.shape[1], self._tokens, old.shape[3])
        kept = old[: self._rows, :, : self._tokens]
        new[: len(kept), :, : kept.shape[2]] = kept
        return new


def _flat(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [tensor for pair in pairs for tensor in pair]
