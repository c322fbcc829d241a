"""Tensor parallelism, as in Megatron: each rank has some heads of an attention, and some columns of an MLP."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear

from kuberl.models.division import Region, base_layer
from kuberl.trainer.parallel.collectives import Group


def dimensions(region: Region) -> Iterator[tuple[nn.Parameter, int | None]]:
    """The dimension along which each parameter is divided. With None, each rank has a part of its gradient instead."""
    found = dict[nn.Parameter, int]()
    for layer in region.first:
        found |= {each: 0 for name, each in layer.named_parameters() if "lora_A" not in name}
    found |= {each: 1 for name, each in region.last.named_parameters() if each.dim() == 2 and "lora_B" not in name}
    return ((each, found.get(each)) for each in region.module.parameters())


def install(region: Region, ranks: Group) -> None:
    def enter(_: object, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (ranks.shared(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": ranks.shared(kwargs["hidden_states"])}

    region.module.register_forward_pre_hook(enter, with_kwargs=True)
    region.last.register_forward_hook(lambda _, __, output: ranks.summed(output))
    if (last := base_layer(region.last)).bias is not None:
        last.forward = functools.partial(_with_part_of_the_bias, last, ranks.size)


def _with_part_of_the_bias(layer: nn.Linear, parts: int, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.weight, layer.bias / parts)
