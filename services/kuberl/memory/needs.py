"""Estimates of what a role holds at its peak, given its settings. All sizes are in bytes."""

import math
from dataclasses import dataclass

from kuberl.memory.shape import ModelShape
from kuberl.models import lora
from kuberl.spec import roles
from kuberl.spec.job import JobSpec
from kuberl.weights.collective import BUCKET_BYTES

GIB = 1 << 30
# Of each process on a GPU: the CUDA context, the libraries' workspaces and NCCL's buffers.
CUDA_RUNTIME = GIB
# Python, torch and the model's code, in each process.
HOST_RUNTIME = 2 * GIB
DEFAULT_MICRO_BATCH_TOKENS = 4096
# Each reply's keys begin with a copy of its prompt's. On a GPU, packing limits the keys to this many per token.
MOST_KEYS_PER_TOKEN = 9
CUDA_GRAPHS = GIB
# The most that one chunk of the trainer's logits takes, with its temporaries.
_LOGIT_CHUNK = 5 * GIB // 4
_WIDTH = {"float32": 4, "bfloat16": 2}

# Bytes, by what they are for.
Parts = dict[str, int]


@dataclass(frozen=True)
class TrainerSettings:
    micro_batch_tokens: int
    gradient_checkpointing: bool
    offload: bool
    # Whole weights and gradients stay on each rank, so that an update gathers and reduces them once.
    keeps_gathered: bool
    # During colocated replicas' turn, its state waits on the host.
    parks: bool = False

    @classmethod
    def unplanned(cls, spec: JobSpec) -> "TrainerSettings":
        """With no card to plan for, as on a CPU."""
        offload = bool(spec.trainer.offload)
        return cls(
            spec.training.max_tokens_per_micro_batch or DEFAULT_MICRO_BATCH_TOKENS,
            bool(spec.training.gradient_checkpointing),
            offload,
            keeps_gathered=spec.trainer.ranks == 1 and not offload,
        )


def tokens_in_an_update(spec: JobSpec, longest: int) -> int:
    """The most that one rank can be given, with any that share its micro-batches."""
    episodes = spec.algorithm.groups_per_step * spec.algorithm.group_size
    return math.ceil(episodes / spec.trainer.data_ranks) * longest


def trainer_device(shape: ModelShape, spec: JobSpec, settings: TrainerSettings, longest: int) -> Parts:
    """Of one rank."""
    width = _WIDTH[roles.compute_dtype(spec)]
    layout = spec.trainer.parallelism
    # A rank never gathers the parts that tensor and expert parallelism give to others.
    elsewhere = shape.region_parameters - shape.region_parameters // layout.tensor
    elsewhere += shape.expert_parameters - shape.expert_parameters // layout.expert
    in_blocks = max(shape.parameters - shape.embedding_parameters, 1)
    block = shape.block_parameters * (in_blocks - elsewhere) // in_blocks
    if settings.keeps_gathered:
        learning = _adapters(shape, spec) or shape.parameters - elsewhere
        other_ranks_gradients = 4 * max(learning - _trained(shape, spec) / spec.trainer.ranks_per_copy, 0)
        gathered = width * (shape.parameters - elsewhere + _adapters(shape, spec)) + int(other_ranks_gradients)
    else:
        gathered = width * (shape.embedding_parameters + 2 * block)
    # Gradients come in the compute precision, and are then copied to float32.
    in_flight = (width + 4) * min(shape.embedding_parameters + block, _trained(shape, spec))

    packed = min(settings.micro_batch_tokens, tokens_in_an_update(spec, longest))
    activations = max(
        _activations(shape, spec, settings, packed, longest, MOST_KEYS_PER_TOKEN),
        _activations(shape, spec, settings, longest, longest, keys_per_token=2),
    )
    state = 0 if settings.offload else _trainer_state(shape, spec)
    return {"weights and optimiser": state + gathered + in_flight, "activations": activations}


def trainer_host(shape: ModelShape, spec: JobSpec, *, offload: bool) -> int:
    """Of one rank, beside what it has on its device."""
    ranks = spec.trainer.ranks_per_copy
    served = _WIDTH[roles.serving_dtype(spec)]
    staging = served * shape.parameters // ranks if spec.generates else 0
    snapshot = _pinned(shape, served, ranks, BUCKET_BYTES) if spec.generates and spec.trainer.gpus else 0
    if not offload:
        return HOST_RUNTIME + staging + snapshot
    # FSDP pins each network's weights, and the gradients of those that learn.
    pinned_copies = _networks(spec) * (1 if spec.model.lora else 2)
    padding = pinned_copies * (_pinned(shape, 4, ranks) - 4 * shape.parameters // ranks)
    return HOST_RUNTIME + staging + snapshot + _trainer_state(shape, spec) + padding


def replica_host(shape: ModelShape, spec: JobSpec, *, paged: bool, buckets: bool) -> int:
    workers = spec.rollout.gpus if paged else 0
    return (4 * BUCKET_BYTES if buckets else served_bytes(shape, spec)) + HOST_RUNTIME * (1 + workers)


def broadcast_host(shape: ModelShape, spec: JobSpec) -> int:
    """Of one replica. Alone, it holds a second version while a push is slower than a step. Else it may hold deltas."""
    replicas = spec.broadcast.replicas
    return int((2 if replicas == 1 else 1.25 / replicas) * served_bytes(shape, spec)) + HOST_RUNTIME


def trainer_at_rest(shape: ModelShape, spec: JobSpec) -> int:
    """One rank's state between steps, when it has no gradients."""
    gradients = _networks(spec) * 4 * _trained(shape, spec) // spec.trainer.ranks_per_copy
    return _trainer_state(shape, spec) - gradients


def arriving_tensors(shape: ModelShape, spec: JobSpec) -> int:
    """With buckets, each of vLLM's workers puts a layer's tensors together whole, and then takes its part of them."""
    return _WIDTH[roles.serving_dtype(spec)] * max(shape.block_parameters, shape.vocabulary * shape.hidden)


def kept_by_a_block(shape: ModelShape, spec: JobSpec, longest: int, keys_per_token: int) -> int:
    """For the backward pass, of each token."""
    width = _WIDTH[roles.compute_dtype(spec)]
    flash = shape.flash and width == 2
    queries = shape.heads * shape.head_size
    keys = shape.key_heads * shape.head_size if flash else queries
    attention = 3 * queries + 2 * keys * keys_per_token
    layout = spec.trainer.parallelism
    # Expert parallelism keeps the rows that come and go, too.
    mlp = 4 * shape.mlp + (5 if layout.expert > 1 else 3) * shape.experts_per_token * shape.hidden
    scores = shape.heads * longest * (2 * width + 4) if shape.keeps_scores else 0
    return width * (shape.norm_values + 3 * shape.hidden) + (width * (attention + mlp) + scores) // layout.tensor


def replica_device(shape: ModelShape, spec: JobSpec, sequences: int, batched_tokens: int, *, paged: bool) -> Parts:
    """Of one GPU, without the KV cache. The engine runs so many sequences and tokens at once."""
    width = _WIDTH[roles.serving_dtype(spec)]
    gpus = max(spec.rollout.gpus, 1)
    offloaded = spec.rollout.engine_arg("cpu_offload_gb") if paged else 0
    weights = served_bytes(shape, spec) // gpus - int(offloaded * GIB if isinstance(offloaded, int | float) else 0)
    forward = width * batched_tokens * (3 * shape.mlp // gpus + (6 + shape.experts_per_token) * shape.hidden)
    # Sampling with top-p sorts a float32 copy of the logits, with 64-bit indices.
    working = forward + 24 * sequences * shape.vocabulary
    if paged:
        # An update builds each layer anew before it overwrites the old one.
        working += width * max(shape.block_parameters, shape.vocabulary * shape.hidden) // gpus
        working += 0 if spec.rollout.engine_arg("enforce_eager") else CUDA_GRAPHS
    return {"weights": max(weights, 0), "working memory": working}


def cache_bytes(shape: ModelShape, spec: JobSpec, tokens: int, beyond_window: int | None = None) -> int:
    """Of one sequence on one GPU. With `beyond_window`, a sliding layer keeps only so many tokens past its window."""
    quantised = str(spec.rollout.engine_args.get("kv_cache_dtype")).startswith("fp8")
    width = 1 if quantised else _WIDTH[roles.serving_dtype(spec)]
    key_heads = math.ceil(shape.key_heads / max(spec.rollout.gpus, 1))
    kept = (
        min(tokens, window + beyond_window) if window and beyond_window is not None else tokens
        for window in shape.windows
    )
    states = 4 * shape.recurrent_values // max(spec.rollout.gpus, 1)
    return 2 * width * key_heads * shape.head_size * sum(kept) + states


def served_bytes(shape: ModelShape, spec: JobSpec) -> int:
    return _WIDTH[roles.serving_dtype(spec)] * shape.parameters


def _adapters(shape: ModelShape, spec: JobSpec) -> int:
    if not (settings := spec.model.lora):
        return 0
    return settings.rank * sum(shape.linear_layers[name] for name in lora.targets(shape.linear_layers, settings))


def _trained(shape: ModelShape, spec: JobSpec) -> int:
    return _adapters(shape, spec) or shape.parameters


def _networks(spec: JobSpec) -> int:
    return 2 if spec.algorithm.critic else 1


def _pinned(shape: ModelShape, width: int, ranks: int, bucket: int = 1 << 60) -> int:
    """A rank's shards in pinned memory, cut into buckets. torch rounds each block up to a power of two."""
    size = 0
    for values, count in shape.tensor_sizes.items():
        whole, rest = divmod(width * math.ceil(values / ranks), bucket)
        size += count * (whole * bucket + (1 << (rest - 1).bit_length() if rest else 0))
    return size


def _trainer_state(shape: ModelShape, spec: JobSpec) -> int:
    """One rank's shards: float32 weights and, for those that learn, a gradient and AdamW's two moments."""
    state = _networks(spec) * (4 * (shape.parameters + _adapters(shape, spec)) + 12 * _trained(shape, spec))
    if spec.algorithm.needs_reference and not spec.model.lora:
        state += _WIDTH[roles.compute_dtype(spec)] * shape.parameters
    return state // spec.trainer.ranks_per_copy


def _activations(
    shape: ModelShape, spec: JobSpec, settings: TrainerSettings, tokens: int, longest: int, keys_per_token: int
) -> int:
    width = _WIDTH[roles.compute_dtype(spec)]
    tokens = math.ceil(tokens / spec.trainer.parallelism.context)
    block = kept_by_a_block(shape, spec, longest, keys_per_token)
    # One block more than is kept, for the gradients of the block that the backward pass has reached.
    if settings.gradient_checkpointing:
        of_a_token = shape.layers * width * shape.hidden + 2 * block
    else:
        of_a_token = (shape.layers + 1) * block + width * shape.vocabulary
    return tokens * of_a_token + min(20 * tokens * shape.vocabulary, _LOGIT_CHUNK)
