"""The embedded engine's pass over new prompts, which keeps what decoding will need."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kuberl.models import linear_attention
from kuberl.models.attention import Layer, Packed, PrefixGroup, bias, masked
from kuberl.models.linear_attention import Inputs, State
from kuberl.rollout.cache import Prompt


class Prefix(NamedTuple):
    """The first tokens of a new prompt, which another has too: a kept one, or an earlier one of the same pass."""

    of: Prompt
    length: int


class Prefill:
    """The attention of that pass. `lengths` are of whole prompts, and it is given only the tokens after `prefixes`."""

    def __init__(
        self, prompts: list[Prompt], lengths: list[int], prefixes: list[Prefix | None], device: torch.device
    ) -> None:
        self._prompts = prompts
        self._prefixes = prefixes
        starts = [each.length if each else 0 for each in prefixes]
        self.lengths = [length - start for length, start in zip(lengths, starts, strict=True)]
        self.packed = Packed([PrefixGroup(length) for length in self.lengths], device)
        self.positions = torch.cat(list(map(torch.arange, starts, lengths))).to(device)
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = (each[0].split(self.lengths, 1) for each in (key, value))
        for prompt, prefix, k, v in zip(self._prompts, self._prefixes, keys, values, strict=True):
            if prefix:
                earlier_k, earlier_v = (
                    each[:, : prefix.length] for each in prefix.of.keys_values[len(prompt.keys_values)]
                )
                prompt.keys_values.append((torch.cat([earlier_k, k], 1), torch.cat([earlier_v, v], 1)))
            else:
                prompt.keys_values.append((k.clone(), v.clone()))
        if not any(self._prefixes):
            return self.packed(layer, query, key, value)
        parts = zip(query.split(self.lengths, 2), self._prompts, strict=True)
        return torch.cat([self._attend(layer, own, *prompt.keys_values[-1]) for own, prompt in parts], 2)

    def recur(self, layer: nn.Module, inputs: Inputs) -> Tensor:
        output, state = linear_attention.scan(layer, inputs, self.lengths)
        for row, prompt in enumerate(self._prompts):
            prompt.states.append(State(*(each[row : row + 1].clone() for each in state)))
        return output

    def _attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        new, length = query.shape[2], key.shape[1]
        if new == length:
            return Packed([PrefixGroup(new)], query.device)(layer, query, key[None], value[None])
        if (shape := (new, length, layer.window)) not in self._masks:
            positions = torch.arange(length, device=query.device)
            self._masks[shape] = bias(layer, positions[-new:], positions, query.dtype)
        if layer.softcap:
            key, value = (each.repeat_interleave(query.shape[1] // len(each), 0) for each in (key, value))
        return masked(layer, query, key[None], value[None], self._masks[shape])


def closest(token_ids: tuple[int, ...], others: Collection[tuple[int, ...]]) -> tuple[int, tuple[int, ...]]:
    """The longest prefix that it has in common with another: its length, and that other."""
    before = max((each for each in others if each <= token_ids), default=())
    after = min((each for each in others if each > token_ids), default=())
    return max((_common(token_ids, each), each) for each in (before, after))


def _common(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(itertools.takewhile(bool, map(int.__eq__, first, second)))
