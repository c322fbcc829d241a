"""Attention over many sequences laid end to end, where those of a bundle share one copy of their prompt.

| prompt | reply 1 | reply 2 | prompt | reply 1 |      each reply sees its prompt and itself
'--------- bundle ----------' '---- bundle ----'
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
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
        if has_flash(query) and not layer.softcap:
            return self._in_one_kernel(layer, query, key, value)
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

    def _in_one_kernel(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each prompt and each reply is a sequence of queries. A reply's keys begin with a copy of its prompt's."""
        seen, bounds = self._sequences[0], self._sequences[1:]
        groups = query.shape[1] // key.shape[1]
        keys, values = (each[0].transpose(0, 1)[seen].repeat_interleave(groups, 1) for each in (key, value))
        # Flash attention lines a sequence's last query up with its last key.
        window = (layer.window - 1 if layer.window else -1, 0)
        queries = query[0].transpose(0, 1).contiguous()
        output: Any = varlen_attn(queries, keys, values, *bounds, scale=layer.scale, window_size=window)
        result: Tensor = output.transpose(0, 1)[None]
        return result

    @functools.cached_property
    def _sequences(self) -> tuple[Tensor, Tensor, Tensor, int, int]:
        """The keys that each sees, end to end; where each one's queries and keys begin; and the most of either."""
        segments, seen = iter(torch.arange(sum(self._lengths)).split(self._lengths)), []
        for bundle in self._bundles:
            seen.append(prompt := next(segments))
            seen += [torch.cat([prompt, own]) for own in itertools.islice(segments, len(bundle.replies)) if len(own)]
        queries, keys, device = list(filter(None, self._lengths)), list(map(len, seen)), self.positions.device

        def starts(lengths: list[int]) -> Tensor:
            return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)

        return torch.cat(seen).to(device), starts(queries), starts(keys), max(queries), max(keys)


def has_flash(query: Tensor) -> bool:
    suits = query.is_cuda and query.dtype == torch.bfloat16 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 128
    return suits and torch.cuda.get_device_capability(query.device)[0] >= 8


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
