"""Attention over many sequences laid end to end, where those of a bundle share one copy of their prompt.

| prompt | reply 1 | reply 2 | prompt | reply 1 |      each reply sees its prompt and itself
'--------- bundle ----------' '---- bundle ----'
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "kuberl"


@dataclass(frozen=True)
class Layer:
    """What one layer asks of attention."""

    index: int
    scale: float
    window: int | None  # a token sees itself and window - 1 before it
    softcap: float | None


# (layer, query, key, value) -> output, each [1, heads, tokens, width]. Keys and values may have fewer heads.
Attend = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Bundle:
    prompt: int
    replies: tuple[int, ...] = ()


class Packed:
    def __init__(self, bundles: Sequence[Bundle], device: torch.device) -> None:
        self._bundles = bundles
        self._lengths = [length for bundle in bundles for length in (bundle.prompt, *bundle.replies)]
        starts = [start for bundle in bundles for start in (0, *[bundle.prompt] * len(bundle.replies))]
        ranges = [torch.arange(start, start + length) for start, length in zip(starts, self._lengths, strict=True)]
        self.positions = torch.cat(ranges).to(device)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        # split(), since the backward pass of each slice would fill a tensor of the full size.
        segments = zip(*(tensor.split(self._lengths, dim=2) for tensor in (query, key, value)), strict=True)
        outputs = []
        for bundle in self._bundles:
            q, prompt_k, prompt_v = next(segments)
            outputs.append(_causal(layer, q, prompt_k, prompt_v))
            for length in bundle.replies:
                q, k, v = next(segments)
                if length:
                    outputs.append(_causal(layer, q, torch.cat([prompt_k, k], 2), torch.cat([prompt_v, v], 2)))
        return torch.cat(outputs, 2)


def _causal(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The queries are the last of the keys' tokens."""
    queries, keys = query.shape[2], key.shape[2]
    windowed = layer.window is not None and layer.window < keys
    if not windowed and not layer.softcap:
        # On a GPU this reaches the fused kernels without a mask in memory.
        return scaled_dot_product_attention(query, key, value, causal_lower_right(queries, keys), scale=layer.scale)
    return masked(layer, query, key, value, visible(layer, torch.arange(keys - queries, keys, device=key.device), keys))


def visible(layer: Layer, positions: Tensor, keys: int) -> Tensor:
    """[len(positions), keys]: which keys a token at each position may see."""
    distance = positions[:, None] - torch.arange(keys, device=positions.device)
    return distance >= 0 if layer.window is None else (distance >= 0) & (distance < layer.window)


def masked(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    if not layer.softcap:
        return scaled_dot_product_attention(query, key, value, mask, scale=layer.scale)
    scores = (query @ key.mT * (layer.scale / layer.softcap)).tanh() * layer.softcap
    return scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    owner: Any = module
    layer = Layer(
        owner.layer_idx,
        options.get("scaling") or query.shape[-1] ** -0.5,
        options.get("sliding_window", getattr(owner.config, "sliding_window", None)) or None,
        options.get("softcap"),
    )
    return attend(layer, query, key, value).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
