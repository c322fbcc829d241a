"""Rough estimates, in bytes, of what a model needs on each device."""

from transformers import PreTrainedModel

from kuberl.models import lora
from kuberl.spec import roles
from kuberl.spec.job import JobSpec

_BYTES = {"float32": 4, "bfloat16": 2}


def of_trainer(spec: JobSpec, built: PreTrainedModel, longest: int) -> tuple[float, float]:
    """Weights with all that goes with them, and activations."""
    config, total, width = built.config, built.num_parameters(), _BYTES[roles.compute_dtype(spec)]
    trained, networks = total, 2 if spec.algorithm.critic else 1
    if adapters := spec.model.lora:
        shapes = (built.get_parameter(f"{name}.weight").shape for name in lora.targets(built, adapters))
        trained = adapters.rank * sum(map(sum, shapes))
    # Float32 weights; and for those that learn, a gradient and AdamW's two moments.
    held = networks * (4 * total + 12 * trained) + width * total * bool(spec.algorithm.kl_coefficient and not adapters)
    layers, embedding = config.num_hidden_layers, config.vocab_size * config.hidden_size
    gathered = width * (2 * embedding + 2 * total / layers)

    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    in_a_layer = width * (10 * config.hidden_size + 4 * inner)
    kept = (
        layers * width * config.hidden_size + in_a_layer
        if spec.training.gradient_checkpointing
        else layers * in_a_layer
    )
    in_a_step = longest * spec.algorithm.groups_per_step * spec.algorithm.group_size
    activations = kept * max(min(spec.training.max_tokens_per_micro_batch, in_a_step), longest)
    return (0 if spec.trainer.offload else held / spec.trainer.ranks) + gathered, activations


def of_replica(spec: JobSpec, built: PreTrainedModel, longest: int) -> tuple[float, float]:
    """Weights, and one sequence's keys and values."""
    config, share = built.config, _BYTES[roles.serving_dtype(spec)] / max(spec.rollout.gpus, 1)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return share * built.num_parameters(), share * 2 * config.num_hidden_layers * heads * size * longest
