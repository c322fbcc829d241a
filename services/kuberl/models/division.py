"""The parts of a model that tensor and expert parallelism divide, and whether a layout suits the model."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from kuberl.errors import InputError
from kuberl.models import trial
from kuberl.models.forward import blocks
from kuberl.models.source import decoder
from kuberl.spec.services import Parallelism

# In transformers' plans, these styles leave a layer whole on every rank.
_WHOLE_STYLES = (None, "replicated_with_grad_allreduce", "mla_kv_a_proj")


class Region(NamedTuple):
    """An attention or an MLP. Each tensor rank computes a part of it, and the parts' outputs are summed."""

    module: nn.Module
    first: list[nn.Module]  # layers whose outputs are divided
    last: nn.Module  # the layer whose inputs are


def tensor_regions(model: PreTrainedModel) -> list[Region]:
    """By transformers' own plan for the model. Every rank computes all of what is in no region."""
    plan = model.config.get_text_config().base_model_tp_plan or {}
    paths = {module: re.sub(r"(?<=\.)\d+", "*", name, count=1) for name, module in decoder(model).named_modules()}
    found = []
    for module in _inside_blocks(model):
        styles = {child: plan.get(f"{paths[module]}.{name}") for name, child in module.named_children()}
        first, last = ([child for child in styles if styles[child] == style] for style in ("colwise", "rowwise"))
        others = [style for style in styles.values() if style not in ("colwise", "rowwise", *_WHOLE_STYLES)]
        others += [name for name, _ in module.named_parameters(recurse=False)]
        # Gemma 3n's MLP takes a mean over its whole width, which transformers' plan overlooks.
        others += ["a mean"] if getattr(module, "activation_sparsity", 0) else []
        is_plain = all(type(base_layer(each)) is nn.Linear for each in (*first, *last))
        if first and len(last) == 1 and is_plain and not others and not any(map(_is_experts, module.modules())):
            found.append(Region(module, first, last[0]))
    return found


def experts(model: PreTrainedModel) -> list[Any]:
    """The modules that hold a block's experts, fused into tensors with a row for each."""
    return list(filter(_is_experts, _inside_blocks(model)))


def base_layer(layer: nn.Module) -> Any:
    """The linear layer itself, if it has an adapter."""
    return getattr(layer, "base_layer", layer)


def blocks_apart(model: PreTrainedModel) -> list[nn.Module]:
    """The blocks that share no parameter."""
    uses = Counter(each for _, each in model.named_parameters(remove_duplicate=False))
    return [block for block in blocks(model) if all(uses[each] == 1 for each in block.parameters())]


def check(skeleton: PreTrainedModel, layout: Parallelism) -> None:
    """Raises InputError."""
    for name, problem in _problems(skeleton, layout):
        raise InputError(f"spec.trainer.parallelism.{name}: {problem}")


def _problems(skeleton: PreTrainedModel, layout: Parallelism) -> Iterator[tuple[str, str]]:
    kind = skeleton.config.model_type
    for name in ("tensor", "context", "expert"):
        if getattr(layout, name) > 1 and not (path := trial.path_of(skeleton)).packs:
            yield name, f"needs the packed path, and {kind} takes the {path}"
    if layout.tensor > 1:
        if not (regions := tensor_regions(skeleton)):
            yield "tensor", f"transformers has no plan that divides {kind}'s attention or MLP; use context or expert"
        sizes = {f"{count} heads": count for count in _head_counts(skeleton, "num_attention_heads")}
        sizes |= {f"{count} key heads": count for count in _head_counts(skeleton, "num_key_value_heads")}
        widths = {base_layer(layer).out_features for region in regions for layer in region.first}
        for what, size in (sizes | {f"width of {width}": width for width in widths}).items():
            if size % layout.tensor:
                yield "tensor", f"{layout.tensor} does not divide the model's {what}"
    for heads in _head_counts(skeleton, "num_attention_heads"):
        if heads % (layout.tensor * layout.context):
            together = f", times tensor {layout.tensor}," if layout.tensor > 1 else ""
            yield "context", f"{layout.context}{together} does not divide the model's {heads} heads"
    if layout.expert > 1 and not experts(skeleton):
        yield "expert", f"{kind} has no experts, or none in transformers' fused form"
    for count in {each.num_experts for each in experts(skeleton)}:
        if count % layout.expert:
            yield "expert", f"{layout.expert} does not divide the model's {count} experts"


def _head_counts(model: PreTrainedModel, setting: str) -> list[int]:
    config = model.config.get_text_config()
    values = [
        getattr(each, setting, None) for each in (config.per_layer_config if config.is_heterogeneous else [config])
    ]
    return sorted({count for value in values for count in (value if isinstance(value, list) else [value]) if count})


def _inside_blocks(model: PreTrainedModel) -> Iterator[nn.Module]:
    return (module for block in blocks_apart(model) for module in block.modules() if module is not block)


def _is_experts(module: nn.Module) -> bool:
    """transformers gives this attribute to those that have its common interface."""
    count = getattr(module, "num_experts", None)
    return hasattr(module, "is_transposed") and {len(each) for each in module.parameters()} == {count}
