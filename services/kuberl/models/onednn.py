"""Linear layers on a CPU through oneDNN. For a model's shapes it is faster than MKL, which torch would use."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

# With fewer weights than this, a call's overhead is more than it saves.
SMALLEST_LAYER = 1 << 16


def suited(modules: Iterable[nn.Module]) -> list[nn.Linear]:
    """Of a model that computes on a CPU. Only builds for x86 have MKL, and no others were measured."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()):
        return []
    layers = (each for each in modules if type(each) is nn.Linear and "forward" not in vars(each))
    return [each for each in layers if each.weight.dtype == torch.float32 and each.weight.numel() >= SMALLEST_LAYER]


def for_training(layers: Iterable[nn.Linear]) -> None:
    for layer in layers:
        layer.forward = functools.partial(_trained, layer)  # type: ignore[method-assign]


class ForDecoding:
    """With `packs`, it keeps a copy of each weight in the order in which the kernel reads it."""

    def __init__(self, layers: Iterable[nn.Linear], *, packs: bool) -> None:
        self._packs = packs
        self._packed: dict[nn.Linear, Tensor] = {}
        self._outdated: set[nn.Linear] = set()
        for layer in layers:
            layer.forward = functools.partial(self._forward, layer)  # type: ignore[method-assign]

    def forget_weights(self) -> None:
        """The copies' memory is used again. New memory for each version would fragment the heap."""
        self._outdated = set(self._packed)

    def release(self) -> None:
        self._packed.clear()

    def _forward(self, layer: nn.Linear, inputs: Tensor) -> Tensor:
        if self._packs and layer not in self._packed:
            self._packed[layer] = _packed(layer.weight)
        elif layer in self._outdated:
            self._packed[layer].copy_(_packed(layer.weight))
        self._outdated.discard(layer)
        return _product(inputs, self._packed.get(layer, layer.weight), layer.bias)


def _packed(weight: Tensor) -> Tensor:
    result: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    return result


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As torch.nn.functional.linear."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return result


def _weight_gradient(gradient: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    if not len(inputs):  # as for an expert that no token chose; the kernel refuses that
        return torch.zeros_like(weight)
    return torch.mkldnn_linear_backward_weights(gradient.to_mkldnn(), inputs.to_mkldnn(), weight, False)[0]


def _trained(layer: nn.Linear, inputs: Tensor) -> Tensor:
    result: Tensor = _Linear.apply(inputs, layer.weight, layer.bias)  # type: ignore[no-untyped-call]
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return _product(inputs, weight, bias).detach()  # else it is a view, which a model could not change in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        of_inputs, of_weight, of_bias = context.needs_input_grad
        rows = gradient.reshape(-1, gradient.shape[-1])
        return (
            _product(gradient, weight.T) if of_inputs else None,
            _weight_gradient(rows, inputs.reshape(-1, inputs.shape[-1]), weight) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )
