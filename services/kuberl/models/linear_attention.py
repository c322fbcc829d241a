"""Gated delta-rule attention, as in Qwen3.5 and Qwen3-Next, over many sequences laid end to end.

Such a layer has a short convolution and a recurrent memory. Each sequence starts from a state of its own.
"""

import functools
import importlib
import importlib.util
import inspect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, silu, softplus


class Inputs(NamedTuple):
    """Each has a row for every token."""

    mixed: Tensor  # query, key and value, before the convolution
    log_decay: Tensor
    beta: Tensor


class State(NamedTuple):
    """What a layer remembers. Each has a row for every sequence."""

    history: Tensor  # the convolution's last inputs: [sequences, kernel - 1, channels]
    memory: Tensor  # [sequences, heads, key width, value width], in float32


def layers(model: nn.Module) -> list[nn.Module]:
    """Those that have Qwen3.5's or Qwen3-Next's projections. The trial shows whether they also compute the same."""
    return [each for each in model.modules() if hasattr(each, "in_proj_qkvz") or hasattr(each, "in_proj_z")]


def install(model: nn.Module) -> None:
    for layer in layers(model):
        layer.forward = functools.partial(_forward, layer)


def _forward(layer: Any, hidden_states: Tensor, *, attend: Any, **_: Any) -> Tensor:
    if hasattr(layer, "in_proj_qkvz"):
        projected = (layer.in_proj_qkvz(hidden_states), layer.in_proj_ba(hidden_states))
        *parts, gate, b, a = layer.fix_query_key_value_ordering(*projected)
        mixed = torch.cat([part.flatten(2) for part in parts], -1)
    else:
        mixed = layer.in_proj_qkv(hidden_states)
        gate = layer.in_proj_z(hidden_states)
        b, a = layer.in_proj_b(hidden_states), layer.in_proj_a(hidden_states)
    log_decay = -layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias)
    output = attend.recur(layer, Inputs(mixed[0], log_decay[0], b[0].sigmoid()))
    normed = layer.norm(output.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
    result: Tensor = layer.out_proj(normed.reshape(1, len(output), -1))
    return result


def scan(layer: Any, inputs: Inputs, lengths: Sequence[int], before: State | None = None) -> tuple[Tensor, State]:
    """The outputs of sequences of these lengths, and the state in which each ends."""
    mixed = inputs.mixed
    reach = layer.conv1d.kernel_size[0] - 1
    history = before.history if before else mixed.new_zeros(len(lengths), reach, mixed.shape[1])
    # With its own history in front of each sequence, one convolution serves them all.
    stream = torch.cat([part for pair in zip(history, mixed.split(list(lengths)), strict=True) for part in pair])
    convolved = conv1d(stream.T[None], layer.conv1d.weight, layer.conv1d.bias, groups=stream.shape[1])[0].T
    sizes = [size for length in lengths for size in (length, reach)]
    query, key, value = _heads(layer, torch.cat(convolved.split(sizes[:-1])[::2]))
    output, memory = _delta_rule([query, key, value, *inputs[1:]], lengths, before.memory if before else None)
    return output, State(torch.stack(stream.split(sizes)[1::2]), memory)


def step(layer: Any, inputs: Inputs, state: State) -> Tensor:
    """One token of each sequence. It updates `state` in place."""
    window = torch.cat([state.history, inputs.mixed[:, None]], 1)
    state.history.copy_(window[:, 1:])
    convolved = conv1d(window.mT, layer.conv1d.weight, layer.conv1d.bias, groups=window.shape[2])[..., 0]
    query, key, value = (each.float()[:, :, None] for each in _heads(layer, convolved))
    query, key = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (query, key))
    memory = state.memory.mul_(inputs.log_decay.exp()[..., None, None])
    memory += key.mT * ((value - key @ memory) * inputs.beta[..., None, None])
    output: Tensor = (query @ memory)[:, :, 0] * query.shape[-1] ** -0.5
    return output.to(inputs.mixed.dtype)


def _heads(layer: Any, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Query, key and value, each [tokens, value heads, width]."""
    *keyed, value = silu(convolved).split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    repeats = layer.num_v_heads // layer.num_k_heads
    query, key = (each.unflatten(1, (layer.num_k_heads, -1)).repeat_interleave(repeats, 1) for each in keyed)
    return query, key, value.unflatten(1, (layer.num_v_heads, -1))


def _delta_rule(tensors: list[Tensor], lengths: Sequence[int], memory: Tensor | None) -> tuple[Tensor, Tensor]:
    """`tensors` are query, key, value, log-decay and beta."""

    def call(kernel: Any, parts: Sequence[Tensor], **options: Any) -> Any:
        query, key, value, g, beta = (part[None] for part in parts)
        options |= {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return kernel(query, key, value, g=g, beta=beta, **options)

    if has_fla(tensors[0].device):
        starts = torch.tensor([0, *itertools.accumulate(lengths)]).to(tensors[0].device, non_blocking=True)
        fused = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        output, after = call(fused, tensors, initial_state=memory, cu_seqlens=starts)
        return output[0], after
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    # Some versions of transformers would choose an installed GPU kernel even on a CPU.
    kernel = inspect.unwrap(torch_chunk_gated_delta_rule)
    sequences = zip(*(tensor.split(list(lengths)) for tensor in tensors), strict=True)
    memories = [None] * len(lengths) if memory is None else memory.split(1)
    results = [call(kernel, parts, initial_state=first) for parts, first in zip(sequences, memories, strict=True)]
    return torch.cat([output[0] for output, _ in results]), torch.cat([after for _, after in results])


@functools.cache
def has_fla(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("fla") is not None
