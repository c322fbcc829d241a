"""Context parallelism, as in Ulysses: each rank has a run of a micro-batch's tokens.

For attention the ranks trade, so that each has all the tokens for some of the heads. Packing and shared prompts
therefore work as they do on one rank.
"""

import dataclasses
import math
from typing import Any

from torch import Tensor, nn

from kuberl.models.attention import Layer
from kuberl.models.linear_attention import Inputs
from kuberl.trainer.parallel.collectives import Group


class ByHeads:
    """Attention for a run of the tokens, out of attention for all of them."""

    def __init__(self, whole: Any, ranks: Group) -> None:
        self._whole = whole
        self._ranks = ranks

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ranks = self._ranks
        # With too few key heads, several ranks get the same one.
        if (repeats := ranks.size // math.gcd(key.shape[1], ranks.size)) > 1:
            key, value = (each.repeat_interleave(repeats, 1) for each in (key, value))
        if layer.sinks is not None:
            layer = dataclasses.replace(layer, sinks=ranks.part_of(layer.sinks))
        output = self._whole(layer, *map(self._with_all_tokens, (query, key, value)))
        by_rank = output[0].unflatten(1, (ranks.size, -1)).transpose(0, 1)
        return ranks.exchanged(by_rank).flatten(0, 1)[None]

    def recur(self, layer: nn.Module, inputs: Inputs) -> Tensor:
        """Every rank scans all the tokens, and keeps its own."""
        ranks = self._ranks
        return ranks.part_of(self._whole.recur(layer, Inputs(*(ranks.shared(ranks.gathered(x)) for x in inputs))))

    def _with_all_tokens(self, states: Tensor) -> Tensor:
        """[1, heads, tokens, width] -> [1, heads / ranks, tokens * ranks, width]"""
        by_rank = self._ranks.exchanged(states[0].unflatten(0, (self._ranks.size, -1)))
        return by_rank.transpose(0, 1).flatten(1, 2)[None]
