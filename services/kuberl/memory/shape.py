"""What memory depends on: the sizes of the model, and the lengths of the job's sequences."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from kuberl.models import division, linear_attention, lora, trial
from kuberl.models.attention import suits_flash
from kuberl.models.forward import blocks, is_plain_rms_norm

# Any other norm keeps its input and its normalised output in float32, which is four bfloat16 values for each one.
_UNFUSED_NORM_COPIES = 4


@dataclass(frozen=True)
class Lengths:
    """Of the job's sequences, in tokens. They differ where only the model's context is sure to end an episode."""

    expected: int  # the longest prompt with a whole response
    longest: int
    images: bool = False  # whether a sequence may hold one

    def within(self, context: int | None) -> "Lengths":
        most = context or self.longest
        return Lengths(min(self.expected, most), min(self.longest, most), self.images)


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    linear_layers: Mapping[str, int]  # those that LoRA may adapt, each with its inputs plus outputs
    tensor_sizes: Mapping[int, int]  # how many parameter tensors have each number of values
    block_parameters: int  # of the largest block
    region_parameters: int  # those that tensor parallelism divides
    expert_parameters: int
    embedding_parameters: int  # all that is outside the blocks
    layers: int
    hidden: int
    mlp: int  # the width of the MLP, or of all the experts that one token goes through
    experts_per_token: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    norm_values: int  # what a block's norms keep of each token for the backward pass
    windows: tuple[int | None, ...]  # the sliding window of each layer that has keys and values
    recurrent_values: int  # in the memories of all linear-attention layers, for one sequence
    keeps_scores: bool  # whether attention holds all its scores in memory
    packs: bool
    flash: bool  # whether flash attention can run it

    @classmethod
    def of(cls, skeleton: PreTrainedModel) -> "ModelShape":
        config = skeleton.config.get_text_config()
        packs = trial.path_of(skeleton).packs
        layers = blocks(skeleton)
        block_sizes = [sum(each.numel() for each in layer.parameters()) for layer in layers]
        linear = {name: sum(skeleton.get_parameter(f"{name}.weight").shape) for name in lora.linear_layers(skeleton)}

        by_layer = config.per_layer_config if config.is_heterogeneous else [config]

        def setting(name: str) -> int:
            """The largest, in a model that has one for each layer."""
            values = (getattr(each, name, None) or 0 for each in by_layer)
            return int(max(max(value) if isinstance(value, list) else value for value in values))

        hidden = setting("hidden_size") or next(skeleton.get_input_embeddings().parameters()).shape[-1]
        heads = setting("num_attention_heads") or 1
        latent = setting("qk_nope_head_dim") + setting("qk_rope_head_dim")
        key_heads = heads if latent else setting("num_key_value_heads") or heads
        head_size = latent or setting("head_dim") or hidden // heads
        depth = setting("num_hidden_layers") or len(layers)
        mlp = setting("intermediate_size") or 4 * hidden
        experts = setting("num_experts_per_tok")
        if experts:
            mlp = experts * (setting("moe_intermediate_size") or mlp) + setting("shared_expert_intermediate_size")
        window = setting("sliding_window") or None
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * depth
        recurrent: list[Any] = linear_attention.layers(skeleton) if packs else []
        kinds = [kind for kind in kinds if not (recurrent and kind == "linear_attention")]
        has_sinks = any(name.endswith(".sinks") for name, _ in skeleton.named_parameters())
        softcap = getattr(config, "attn_logit_softcapping", None)
        return cls(
            parameters=skeleton.num_parameters(),
            linear_layers=linear,
            tensor_sizes=Counter(each.numel() for each in skeleton.parameters()),
            block_parameters=max(block_sizes, default=0),
            embedding_parameters=skeleton.num_parameters() - sum(block_sizes),
            region_parameters=_size(region.module for region in division.tensor_regions(skeleton)),
            expert_parameters=_size(division.experts(skeleton)),
            layers=depth,
            hidden=hidden,
            mlp=mlp,
            experts_per_token=experts,
            heads=heads,
            key_heads=key_heads,
            head_size=head_size,
            vocabulary=config.vocab_size,
            norm_values=_norm_values(layers[0], hidden, heads * head_size, key_heads * head_size) if layers else 0,
            windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
            recurrent_values=sum(each.value_dim * each.head_k_dim for each in recurrent),
            keeps_scores=bool(softcap) or not packs,
            packs=packs,
            flash=packs and suits_flash(head_size, softcap) and not (latent or has_sinks),
        )


def _size(modules: Iterable[nn.Module]) -> int:
    return sum(each.numel() for module in modules for each in module.parameters())


def _norm_values(block: nn.Module, hidden: int, queries: int, keys: int) -> int:
    total = 0
    for name, norm in block.named_modules():
        if type(norm).__name__.endswith("Norm"):
            width = {"q_norm": queries, "k_norm": keys}.get(name.rpartition(".")[2], hidden)
            fused = isinstance(norm, nn.LayerNorm) or is_plain_rms_norm(norm)
            total += width if fused else _UNFUSED_NORM_COPIES * width
    return total
