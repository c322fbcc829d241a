"""Low-rank adapters. Replicas get them merged, so only the trainer and the export know of them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kuberl.errors import InputError
from kuberl.models.source import decoder, tower_modules
from kuberl.spec.model import Lora
from kuberl.text import suggest


def linear_layers(model: PreTrainedModel) -> list[str]:
    """Those that may be adapted: all of the language model's but its head, and those of a tower that learns."""
    inside = set(decoder(model).modules()) - {model.get_output_embeddings()}
    inside |= {each for each in tower_modules(model) if all(part.requires_grad for part in each.parameters())}
    # A state-space layer's kernel reads this weight itself, and would pass over an adapter.
    inside -= {getattr(each, "out_proj", None) for each in inside if hasattr(each, "A_log") and hasattr(each, "D")}
    # Layers that share a weight would have an adapter each, and only one could be merged into it.
    uses = Counter(each for _, each in model.named_parameters(remove_duplicate=False))
    linear: dict[str, Any] = {name: each for name, each in model.named_modules() if each in inside and _is_linear(each)}
    return [name for name, each in linear.items() if uses[each.weight] == 1]


def _is_linear(layer: nn.Module) -> bool:
    """Some subclasses of Linear do more than multiply, as routers and grouped projections do."""
    if type(layer) is nn.Linear or not isinstance(layer, nn.Linear):
        return isinstance(layer, nn.Linear | Conv1D)
    try:
        return bool(layer(layer.weight.new_empty(1, layer.in_features)).shape == (1, layer.out_features))
    except (AttributeError, RuntimeError, TypeError):
        return False


def targets(linear: Collection[str], settings: Lora) -> list[str]:
    chosen = []
    for index, target in enumerate(settings.targets):
        if not (found := [name for name in linear if f".{name}".endswith(f".{target}")]):
            fix = suggest(target, dict.fromkeys(name.rpartition(".")[2] for name in linear))
            raise InputError(f"spec.model.lora.targets.{index}: no linear layer but the head is {target!r}; {fix}")
        chosen += found
    return chosen or list(linear)


def adapt(model: PreTrainedModel, settings: Lora) -> PreTrainedModel:
    """Adds adapters that have no memory yet, and freezes all else."""
    import peft  # slow to import, and most jobs do not need it

    peft.inject_adapter_in_model(peft_config(model, settings), model, low_cpu_mem_usage=True)
    return model


def peft_config(model: PreTrainedModel, settings: Lora, **more: Any) -> Any:
    """For a model that has no adapters yet."""
    import peft

    names = targets(linear_layers(model), settings)
    alpha = settings.scale * settings.rank
    return peft.LoraConfig(
        r=settings.rank,
        lora_alpha=int(alpha) if alpha.is_integer() else alpha,  # type: ignore[arg-type]
        target_modules=names,
        fan_in_fan_out=isinstance(model.get_submodule(names[0]), Conv1D),
        **more,
    )


def own_name(name: str) -> str:
    """What a parameter is called in the model without adapters."""
    return name.replace(".base_layer.", ".")


@contextlib.contextmanager
def disabled(model: nn.Module) -> Iterator[None]:
    # Not peft's own switch, which also freezes the adapters, behind FSDP's back.
    layers = [each for each in model.modules() if hasattr(each, "lora_A")]
    try:
        for layer in layers:
            layer._disable_adapters = True  # type: ignore[assignment]
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False  # type: ignore[assignment]


def merged(
    model: nn.Module, name: str, weight: Tensor, adapter: Callable[[str], Tensor | None], scale: float, first: int = 0
) -> Tensor:
    """Some rows of a parameter, from row `first`, with its adapter added if it has one. `adapter` gives them whole."""
    path, _, kind = name.rpartition(".")
    down, up = (adapter(f"{path}.lora_{half}.default.weight") if kind == "weight" else None for half in "AB")
    if down is None or up is None:
        return weight
    layer = model.get_submodule(path)
    left, right = (down.T, up.T) if isinstance(getattr(layer, "base_layer", layer), Conv1D) else (up, down)
    return weight.addmm(left[first : first + len(weight)].to(weight.device), right.to(weight.device), alpha=scale)
