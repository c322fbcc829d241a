"""A vLLM worker for a machine with no GPU.

vLLM's wheel has no CPU kernels, so plain torch stands in for the few that a decoder needs. The scheduler, prefix
cache, model code, loaders and weight-update life cycle stay vLLM's own. It patches private names of one version.
"""

import itertools
import math

import torch
from vllm import _custom_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name
from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadataBuilder
from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler
from vllm.v1.worker.cpu_worker import CPUWorker


def fill_slots(query_starts, positions, block_table, slots, block_size):
    for request, (start, end) in enumerate(itertools.pairwise(query_starts.tolist())):
        here = positions[start:end]
        slots[start:end] = block_table[request, here // block_size] * block_size + here % block_size


def store(key, value, key_cache, value_cache, slots, *_):
    count, block_size = min(len(slots), len(key)), key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[:count] // block_size, :, slots[:count] % block_size] = new[:count]


def schedule(*, seq_lens, query_start_loc, **_):
    return list(zip(itertools.pairwise(query_start_loc.tolist()), seq_lens.tolist(), strict=False))


def with_image_ranges(build):
    """vLLM works out which tokens see one another, as Gemma's images do, but only its GPU kernels are told."""

    def wrapped(self, common_prefix_len, common_attn_metadata, *args, **options):
        built = build(self, common_prefix_len, common_attn_metadata, *args, **options)
        ranges = common_attn_metadata.mm_req_doc_ranges or {}
        built.scheduler_metadata = [(*each, ranges.get(n, ())) for n, each in enumerate(built.scheduler_metadata)]
        return built

    return wrapped


def attend(*, query, key_cache, value_cache, output, scale, block_table, scheduler_metadata, **options):
    assert options["causal"] and not options["softcap"] and options["alibi_slopes"] is None
    window, sinks = options["sliding_window"], options["s_aux"]
    for request, ((start, end), length, mutual) in enumerate(scheduler_metadata):
        blocks = block_table[request, : math.ceil(length / key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for cache in (key_cache, value_cache)
        )
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        if window > 0:
            mask = mask.triu(length - (end - start) - window + 1)
        for first, last in mutual:
            inside = (torch.arange(length) >= first) & (torch.arange(length) <= last)
            mask |= inside[start - end :, None] & inside
        keys, values = (each[0].repeat_interleave(query.shape[1] // each.shape[1], 0) for each in (keys, values))
        scores = (query[start:end].transpose(0, 1) @ keys.mT * scale).masked_fill(~mask, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, end - start, 1)], -1)
        output[start:end] = (scores.softmax(-1)[..., :length] @ values).transpose(0, 1)


def experts(output, hidden, gate_up, down, first_bias, second_bias, weights, chosen, weighted_already, activation, _):
    assert not weighted_already and activation in ("silu", "swigluoai")
    chosen = chosen.long()
    inner = torch.einsum("th,tkih->tki", hidden, gate_up[chosen]) + (0 if first_bias is None else first_bias[chosen])
    if activation == "silu":
        gate, up = inner.chunk(2, -1)
        inner = torch.nn.functional.silu(gate) * up
    else:
        gate, up = inner[..., ::2].clamp(max=7), inner[..., 1::2].clamp(-7, 7)
        inner = gate * (1.702 * gate).sigmoid() * (up + 1)
    outer = torch.einsum("tki,tkhi->tkh", inner, down[chosen]) + (0 if second_bias is None else second_bias[chosen])
    output[:] = torch.einsum("tkh,tk->th", outer, weights)


def delta_rule(
    mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor, layer_name: LayerNameType
) -> None:
    """vLLM registers it as an operator, by its signature."""
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch, (histories, memories) = context.attn_metadata[layer.prefix], layer.kv_cache
    decay = (-layer.A_log.exp() * torch.nn.functional.softplus(a + layer.dt_bias)).exp()
    for request, (start, end) in enumerate(itertools.pairwise(batch.non_spec_query_start_loc.tolist())):
        slot = batch.non_spec_state_indices_tensor[request]
        history, memory = histories[slot].mT if is_conv_state_dim_first() else histories[slot], memories[slot]
        if batch.has_initial_state is not None and not batch.has_initial_state[request]:
            history.zero_(), memory.zero_()
        for token in range(start, end):
            window = torch.cat([history, mixed_qkv[token, None]])
            history[:] = window[1:]
            convolved = torch.nn.functional.silu((window * layer.conv1d.weight[:, 0].T).sum(0, keepdim=True))
            query, key, value = (each[0, 0] for each in layer.rearrange_mixed_qkv(convolved))
            query, key = (
                (each * (each.square().sum(-1, True) + 1e-6).rsqrt()).repeat_interleave(len(value) // len(key), 0)
                for each in (query, key)
            )
            memory *= decay[token, :, None, None]
            memory += ((value - (memory @ key[..., None])[..., 0]) * b[token, :, None].sigmoid())[..., None] * key[
                :, None
            ]
            core_attn_out[token] = (memory @ query[..., None])[..., 0] * query.shape[-1] ** -0.5


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        kernels = torch.ops._C
        kernels.init_cpu_memory_env = lambda *_: None
        kernels.greedy_argmax = lambda logits: logits.argmax(-1)
        kernels.compute_slot_mapping_kernel_impl = fill_slots
        kernels.cpu_attn_reshape_and_cache = store
        kernels.prepack_moe_weight = lambda weight, packed, _: packed.copy_(weight)
        kernels.cpu_fused_moe = experts
        _custom_ops.cpu_attn_get_scheduler_metadata = schedule
        _custom_ops.cpu_attention_with_kv_cache = attend
        CPUAttentionMetadataBuilder.build = with_image_ranges(CPUAttentionMetadataBuilder.build)
        TopKTopPSampler.forward_cpu = TopKTopPSampler.forward_native
        gdn_attention.cpu_gdn_attention_core = delta_rule
        torch.cpu._is_avx512_bf16_supported = lambda: False  # or it would pack weights for its kernels
        super().__init__(*args, **kwargs)
