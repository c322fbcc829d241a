"""A vLLM worker for a machine with no GPU.

vLLM's wheel has no CPU kernels, so plain torch stands in for the few that a decoder needs. The scheduler, prefix
cache, model code, loaders and weight-update life cycle stay vLLM's own. It patches private names of one version.
"""

import itertools
import math

import torch
from vllm import _custom_ops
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


def attend(*, query, key_cache, value_cache, output, scale, block_table, scheduler_metadata, **options):
    assert options["causal"] and options["sliding_window"] == -1 and not options["softcap"]
    assert options["alibi_slopes"] is None and options["s_aux"] is None
    for request, ((start, end), length) in enumerate(scheduler_metadata):
        blocks = block_table[request, : math.ceil(length / key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for cache in (key_cache, value_cache)
        )
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None], keys, values, mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


def experts(output, hidden, gate_up, down, first_bias, second_bias, weights, chosen, weighted_already, activation, _):
    assert first_bias is None and second_bias is None and not weighted_already and activation == "silu"
    gate, up = torch.einsum("th,tkih->tki", hidden, gate_up[chosen.long()]).chunk(2, -1)
    output[:] = torch.einsum("tki,tkhi,tk->th", torch.nn.functional.silu(gate) * up, down[chosen.long()], weights)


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
        TopKTopPSampler.forward_cpu = TopKTopPSampler.forward_native
        super().__init__(*args, **kwargs)
