"""Attention over many sequences laid end to end, where a prefix group shares one copy of its prompt.

| prompt | reply 1 | reply 2 | prompt | reply 1 |      each reply sees its prompt and itself
'------ prefix group -------' '- prefix group -'

A reply may also go on from another, which makes the group a tree. It then sees all that is on its way to the root.
"""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from kuberl.models import linear_attention
from kuberl.models.linear_attention import Inputs, State

IMPLEMENTATION = "kuberl"
SHORT_REPLIES = 64  # tokens, in all
# The kernel has always taken fewer key heads than query heads. Newer versions of torch want to be told.
_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


@dataclass(frozen=True)
class Layer:
    """What one layer asks of attention."""

    scale: float
    window: int | None  # a token sees itself and window - 1 before it
    softcap: float | None
    # For each query head, a score that takes part in the softmax and has no value: [heads, 1, 1].
    sinks: Tensor | None = None


# (layer, query, key, value) -> output, each [1, heads, tokens, width]. Keys and values may have fewer heads.
# For a model with linear attention it also has a method `recur`.
Attend = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class PrefixGroup:
    """The lengths of a prompt and of the replies that share it."""

    prompt: int
    replies: tuple[int, ...] = ()
    # What each reply goes on from: 0 for the prompt, or n for the nth reply, an earlier one. Empty: all 0.
    parents: tuple[int, ...] = ()


class _Segment(NamedTuple):
    """A prompt or a reply."""

    length: int
    start: int = 0  # its first position
    parent: int | None = None  # among the batch's segments
    depth: int = 0


@dataclass(frozen=True)
class Flash:
    """All of a packed batch in one kernel. It holds only tensors and numbers, so that torch.compile can trace it.

    Each prompt and each reply is a sequence of queries. A reply's keys begin with a copy of those that it follows.
    """

    seen: Tensor  # the places of the keys that each sequence sees, end to end
    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries = query[0].transpose(0, 1).contiguous()
        keys, values = (each[0].transpose(0, 1).index_select(0, self.seen) for each in (key, value))
        bounds = (self.query_starts, self.key_starts, self.most_queries, self.most_keys)
        # Flash attention lines a sequence's last query up with its last key.
        window = (layer.window - 1 if layer.window else -1, 0)
        options: dict[str, Any] = {"scale": layer.scale, "window_size": window, **_GROUPED_HEADS}
        output: Any = varlen_attn(queries, keys, values, *bounds, **options)
        result: Tensor = output.transpose(0, 1)[None]
        return result


class _Level(NamedTuple):
    """The segments at one depth."""

    tokens: Tensor
    lengths: list[int]
    parents: Tensor  # among those of the level before


class _Call(NamedTuple):
    """One call of a kernel: a segment, or several that have the same parent and no children."""

    shape: PrefixGroup  # with all that they see before themselves as the prompt
    after: int | None  # the call that computed their parent


class Packed:
    """The positions and the attention function of one packed batch."""

    def __init__(self, groups: Sequence[PrefixGroup], device: torch.device) -> None:
        self._groups = groups
        self._segments = _segments_of(groups)
        self._lengths = [each.length for each in self._segments]
        ranges = [torch.arange(each.start, each.start + each.length) for each in self._segments]
        self.positions = torch.cat(ranges).to(device, non_blocking=True)
        self._masks: dict[tuple[PrefixGroup, int | None], Tensor] = {}  # the same for every layer

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if (width := value.shape[-1]) < key.shape[-1]:
            # Latent attention has narrower values than keys, which the fused kernels do not take.
            return self(layer, query, key, pad(value, (0, key.shape[-1] - width)))[..., :width]
        suits = suits_flash(query.shape[-1], layer.softcap) and layer.sinks is None and width == key.shape[-1]
        if suits and has_flash(query.device, query.dtype):
            return self.flash(layer, query, key, value)
        if query.is_cuda or layer.softcap:  # only the CPU's kernel takes grouped heads together with a mask
            key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
        # split(), since the backward pass of each slice would fill a tensor of the full size.
        sizes = [sum(call.shape.replies) for call in self._calls]
        outputs = []
        seen: list[tuple[Tensor, Tensor]] = []  # by each call
        parents = {call.after for call in self._calls}
        for call, q, k, v in zip(self._calls, *(each.split(sizes, 2) for each in (query, key, value)), strict=True):
            if call.after is not None:
                k, v = torch.cat([seen[call.after][0], k], 2), torch.cat([seen[call.after][1], v], 2)
            seen.append((k, v) if len(seen) in parents else (key, value))  # so that a leaf's copy can be freed
            outputs.append(self._attend(layer, call.shape, q, k, v).transpose(1, 2))
        return torch.cat(outputs, 1).transpose(1, 2)

    def around(self, index: int) -> tuple[range, range, int]:
        """For a token: the prompt that its reply follows, its own prompt or reply, and the end of all that see it.

        It is for images, and a group that has some is no tree.
        """
        start = 0
        for group in self._groups:
            ends = list(itertools.accumulate((group.prompt, *group.replies), initial=start))
            prompt, *replies = itertools.starmap(range, itertools.pairwise(ends))
            if index in prompt:
                return range(0), prompt, ends[-1]
            for reply in (reply for reply in replies if index in reply):
                return prompt, reply, reply.stop
            start = ends[-1]
        raise IndexError(index)

    def recur(self, layer: nn.Module, inputs: Inputs) -> Tensor:
        """Linear attention: first the prompts, and then each reply from the state in which its parent ended."""
        levels, places = self._levels
        outputs = []
        state: State | None = None
        for level in levels:
            before = state and State(*(each[level.parents] for each in state))
            own = Inputs(*(each[level.tokens] for each in inputs))
            output, state = linear_attention.scan(layer, own, level.lengths, before)
            outputs.append(output)
        return torch.cat(outputs)[places] if len(outputs) > 1 else outputs[0]

    @functools.cached_property
    def _levels(self) -> tuple[list[_Level], Tensor]:
        """And the place of each token among theirs, end to end."""
        depths = torch.tensor([each.depth for each in self._segments])
        order = depths.repeat_interleave(torch.tensor(self._lengths)).argsort(stable=True)
        members: list[list[_Segment]] = [[] for _ in range(int(depths.max()) + 1)]
        ranks = []  # of each segment in its level
        for segment in self._segments:
            ranks.append(len(members[segment.depth]))
            members[segment.depth].append(segment)
        device = self.positions.device
        sizes = [sum(each.length for each in level) for level in members]
        levels = [
            _Level(
                tokens,
                [each.length for each in level],
                torch.tensor([ranks[each.parent or 0] for each in level]).to(device, non_blocking=True),
            )
            for tokens, level in zip(order.to(device, non_blocking=True).split(sizes), members, strict=True)
        ]
        return levels, order.argsort().to(device, non_blocking=True)

    @functools.cached_property
    def _calls(self) -> list[_Call]:
        parents = {each.parent for each in self._segments}
        calls: list[_Call] = []
        call_of: list[int] = []  # each segment
        for index, (length, start, parent, _) in enumerate(self._segments):
            after = None if parent is None else call_of[parent]
            # Short replies go together: masking them from one another costs less than reading the prompt again.
            if (
                after is not None
                and calls[-1].after == after
                and not parents & {index - 1, index}
                and sum(calls[-1].shape.replies) + length <= max(start // 2, SHORT_REPLIES)
            ):
                calls[-1] = _Call(PrefixGroup(start, (*calls[-1].shape.replies, length)), after)
            else:
                calls.append(_Call(PrefixGroup(start, (length,)), after))
            call_of.append(len(calls) - 1)
        return calls

    def _attend(self, layer: Layer, call: PrefixGroup, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys = query.shape[2], key.shape[2]
        usual = not layer.softcap and layer.sinks is None
        plain = usual and len(call.replies) == 1 and keys <= (layer.window or keys)
        # These reach the fused kernels without a mask in memory.
        if plain and query.is_cuda:
            return scaled_dot_product_attention(query, key, value, causal_lower_right(queries, keys), scale=layer.scale)
        if plain and not call.prompt:
            return scaled_dot_product_attention(query, key, value, is_causal=True, scale=layer.scale, enable_gqa=True)
        if (call, layer.window) not in self._masks:
            self._masks[call, layer.window] = _mask(layer, call, query)
        return masked(layer, query, key, value, self._masks[call, layer.window])

    @functools.cached_property
    def flash(self) -> Flash:
        seen: list[Tensor] = []
        for segment, own in zip(self._segments, torch.arange(sum(self._lengths)).split(self._lengths), strict=True):
            seen.append(own if segment.parent is None else torch.cat([seen[segment.parent], own]))
        queries = self._lengths
        keys = list(map(len, seen))
        device = self.positions.device

        def starts(lengths: list[int]) -> Tensor:
            return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)

        places = torch.cat(seen).to(device, non_blocking=True)
        return Flash(places, starts(queries), starts(keys), max(queries), max(keys))


def _segments_of(groups: Sequence[PrefixGroup]) -> list[_Segment]:
    """In the order of their tokens. A reply of no tokens has none."""
    segments: list[_Segment] = []
    for group in groups:
        places = [len(segments)]
        segments.append(_Segment(group.prompt))
        for length, parent in itertools.zip_longest(group.replies, group.parents, fillvalue=0):
            before = segments[places[parent]]
            places.append(len(segments) if length else places[parent])
            if length:
                segments.append(_Segment(length, before.start + before.length, places[parent], before.depth + 1))
    return segments


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] >= 8


def suits_flash(head_size: int, softcap: float | None) -> bool:
    return head_size % 8 == 0 and head_size <= 128 and not softcap


def _mask(layer: Layer, call: PrefixGroup, query: Tensor) -> Tensor:
    lengths = [call.prompt, *call.replies]
    owners = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    keys = torch.cat([torch.arange(call.prompt), *(call.prompt + torch.arange(length) for length in call.replies)])
    strangers = (owners > 0) & (owners != owners[call.prompt :, None])
    return bias(layer, keys[call.prompt :], keys, query.dtype).masked_fill(strangers, -torch.inf).to(query.device)


def bias(layer: Layer, queries: Tensor, keys: Tensor, dtype: torch.dtype) -> Tensor:
    """[queries, keys], given their positions: 0 where the query may see the key, and else minus infinity."""
    distance = queries[:, None] - keys
    hidden = distance < 0 if layer.window is None else (distance < 0) | (distance >= layer.window)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


def masked(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    if layer.softcap:
        return by_scores(layer, query, key, value, mask)
    if layer.sinks is not None:
        return _with_sink_key(layer, layer.sinks, query, key, value, mask)
    grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(query, key, value, mask, scale=layer.scale, enable_gqa=grouped)


def by_scores(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """With every score in memory."""
    scores = query @ key.mT * layer.scale
    scores = ((scores / layer.softcap).tanh() * layer.softcap if layer.softcap else scores) + mask
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks.expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]].to(value.dtype) @ value


def _with_sink_key(layer: Layer, sinks: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """A fused kernel knows no sinks, so one more key stands for them, with a value of 0.

    Queries carry their head's sink in an added channel, in which only that key is not 0.
    """
    added = 8  # kernels want widths that are multiples of this
    channels = pad(sinks / layer.scale, (0, added - 1)).to(query.dtype).expand(*query.shape[:-1], added)
    key, padded = (pad(each, (0, added, 0, 1)) for each in (key, value))
    key[..., -1, -added] = 1
    without = dataclasses.replace(layer, sinks=None)
    return masked(without, torch.cat([query, channels], -1), key, padded, pad(mask, (0, 1)))[..., :-added]


def _window(module: Any) -> int | None:
    """For a layer that leaves its window to the mask."""
    window = getattr(module.config, "sliding_window", None)
    kinds = getattr(module.config, "layer_types", None)
    return None if window and kinds and kinds[module.layer_idx] != "sliding_attention" else window


def _dispatch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *_: Any,
    attend: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attend is None:
        raise TypeError("its layers do not pass arguments on to their attention")
    if attention_mask is not None:
        raise TypeError("its layers make a mask of their own")
    sinks = options.get("s_aux")
    layer = Layer(
        options.get("scaling") or query.shape[-1] ** -0.5,
        (options["sliding_window"] if "sliding_window" in options else _window(module)) or None,
        options.get("softcap"),
        None if sinks is None else sinks.view(-1, 1, 1),
    )
    return attend(layer, query, key, value).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
