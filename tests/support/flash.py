"""A GPU's path through the trainer, on a CPU. Plain torch stands in for the flash attention kernel alone.

torch's `varlen_attn` around it and the compiler are the real ones.
"""

import functools
import itertools

import torch

from kuberl.models import attention

KEY_HEADS = set()  # as the kernel was given them


def _attend(query, key, value, query_starts, key_starts, causal, scale, left, right):
    """What the variable-length kernel is documented to do."""
    assert query_starts.dtype == key_starts.dtype == torch.int32
    KEY_HEADS.add(key.shape[1])
    bounds = (itertools.starmap(slice, itertools.pairwise(starts.tolist())) for starts in (query_starts, key_starts))
    for q, k in zip(*bounds, strict=True):
        queries = query[q].float().transpose(0, 1)
        keys, values = (
            x[k].float().transpose(0, 1).repeat_interleave(len(queries) // x.shape[1], 0) for x in (key, value)
        )
        count = keys.shape[1]
        behind = torch.arange(count - queries.shape[1], count)[:, None] - torch.arange(count)
        hidden = (behind < (0 if causal else -right)) | (behind > (count if left < 0 else left))
        yield q, k, queries, keys, values, (queries @ keys.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1)


def _forward(query, key, value, query_starts, key_starts, most_queries, most_keys, _, causal, __, **options):
    assert (most_queries, most_keys) == (query_starts.diff().max(), key_starts.diff().max())
    output, settings = torch.empty_like(query), (causal, *_settings(options))
    for q, _, _, _, values, weights in _attend(query, key, value, query_starts, key_starts, *settings):
        output[q] = (weights @ values).transpose(0, 1)
    return output, torch.zeros(query.shape[1], len(query)), torch.empty(0), torch.empty(0), torch.empty(0)


def _backward(gradient, query, key, value, _, __, query_starts, key_starts, *rest, **options):
    found, settings = [torch.empty_like(each) for each in (query, key, value)], (rest[3], *_settings(options))
    for q, k, queries, keys, values, weights in _attend(query, key, value, query_starts, key_starts, *settings):
        outer = gradient[q].float().transpose(0, 1)
        inner = outer @ values.mT
        scores = weights * (inner - (inner * weights).sum(-1, keepdim=True)) * options["scale"]
        found[0][q] = (scores @ keys).transpose(0, 1)
        for target, by_head in ((found[1], scores.mT @ queries), (found[2], weights.mT @ outer)):
            target[k] = by_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(found)


def _settings(options):
    return options["scale"], options["window_size_left"], options["window_size_right"]


@functools.cache
def register():
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("_flash_attention_forward", _forward, "CPU")
    kernels.impl("_flash_attention_backward", _backward, "CPU")
    return kernels


def pretend(patch=setattr):
    """In any precision, so that a test can ask for float32's agreement."""
    register()
    patch(attention, "has_flash", lambda *_: True)
