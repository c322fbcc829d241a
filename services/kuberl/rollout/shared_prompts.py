"""Decoding on a CPU, where reading the keys takes the time: the rows of one prompt read a single copy of it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kuberl.models.attention import Layer

# Attention is then two calls for each layer, which pays only from this many saved keys.
LEAST_SAVING = 2048
# So the copies take at most a third of the cache's memory again.
_LEAST_ROWS = 3


class Source(NamedTuple):
    """The prompt that a row began with."""

    number: int
    length: int


class SharedPrompts:
    def __init__(self) -> None:
        self._sources: Sequence[Source] = ()
        self._prompts: list[Source] = []
        self._length = 0  # the first tokens of every row that are read from the copies
        self._members = self._places = torch.empty(0)
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # by layer, each [prompts, heads, length, width]

    def arrange(self, sources: Sequence[Source]) -> None:
        """Before each step, with the source of each row."""
        if sources == self._sources:
            return
        rows = defaultdict(list)
        for row, source in enumerate(sources):
            rows[source].append(row)
        prompts = sorted(rows)
        length = min(each.length for each in prompts)
        pays = len(sources) >= _LEAST_ROWS * len(prompts) and (len(sources) - len(prompts)) * length >= LEAST_SAVING
        if prompts != self._prompts or not pays:
            self._copies = {}
        self._sources, self._prompts, self._length = sources, prompts, length * pays
        # Smaller groups are filled up with their first row, whose further results nobody reads.
        most = max(map(len, rows.values()))
        members = [row for each in prompts for row in [*rows[each], *rows[each][:1] * (most - len(rows[each]))]]
        self._members = torch.tensor(members).view(len(prompts), most)
        self._places = torch.tensor([members.index(row) for row in range(len(sources))])

    def suits(self, layer: Layer, key: Tensor, value: Tensor) -> bool:
        is_usual = not layer.softcap and layer.sinks is None and key.shape == value.shape
        return bool(self._length) and is_usual and key.shape[2] <= (layer.window or key.shape[2])

    def attend(self, index: int, layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        """For the layer at `index`. Each tensor is [rows, key heads, tokens, width]."""
        shared, own = slice(self._length), slice(self._length, None)
        if index not in self._copies:
            first = self._members[:, 0]
            self._copies[index] = (key[first, :, shared], value[first, :, shared])
        together = query[self._members].transpose(1, 2).flatten(2, 3)
        of_prompt, prompt_weight = map(self._by_row, _attend(layer, together, *self._copies[index], None))
        of_own, own_weight = _attend(layer, query, key[:, :, own], value[:, :, own], mask[..., own])
        share = (prompt_weight - own_weight).sigmoid()[..., None]
        return of_own.float().lerp(of_prompt.float(), share).to(query.dtype)

    def _by_row(self, found: Tensor) -> Tensor:
        return torch.unflatten(found, 2, (self._members.shape[1], -1)).transpose(1, 2).flatten(0, 1)[self._places]


def _attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output, and the logarithm of each softmax's denominator."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    output, weight = kernel(query, key, value, attn_mask=mask, scale=layer.scale)
    return output, weight
