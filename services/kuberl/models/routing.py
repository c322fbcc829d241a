"""Router replay: recording the experts that each token goes to, and sending tokens to recorded ones.

Routes have a row for each token, with the chosen experts of each layer that has any, one layer after another.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from kuberl.errors import InputError
from kuberl.models import division, forward, miniature, trial
from kuberl.models.attention import Packed, PrefixGroup


def routed_layers(model: PreTrainedModel) -> list[int]:
    """The indices of the blocks that have experts."""
    experts = set(division.experts(model))
    return [index for index, block in enumerate(forward.blocks(model)) if experts & set(block.modules())]


def entry_type(model: PreTrainedModel) -> type[np.unsignedinteger[Any]]:
    return np.uint8 if all(each.num_experts <= 256 for each in division.experts(model)) else np.uint16


class Recorder:
    def __init__(self, model: PreTrainedModel) -> None:
        self._type = entry_type(model)
        self._chosen = list[Tensor]()
        for experts in division.experts(model):
            experts.register_forward_pre_hook(self._note, with_kwargs=True)

    def take(self) -> NDArray[Any]:
        """The routes of the last forward pass."""
        routes = torch.cat(self._chosen, -1).cpu().numpy().astype(self._type)
        self._chosen = []
        return routes

    def _note(self, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        self._chosen.append(next(each for each in (*args, *kwargs.values()) if not each.is_floating_point()))


class Replayer:
    """The router still gives each expert its weight, and so still learns. Only its choice is replaced."""

    def __init__(self, model: PreTrainedModel) -> None:
        # They stay in force after the forward pass, since the backward pass may compute it again.
        self.routes: Tensor | None = None
        experts = division.experts(model)
        self._layers = len(experts)
        parents = {child: module for module in model.modules() for child in module.children()}
        for layer, each in enumerate(experts):
            parents[each].forward = functools.partial(self._forward, parents[each].forward, layer, each.num_experts)

    def _forward(self, own: Callable[..., Any], layer: int, experts: int, *args: Any, **kwargs: Any) -> Any:
        if self.routes is None:
            return own(*args, **kwargs)
        with _Choosing(self.routes.unflatten(1, (self._layers, -1))[:, layer].long(), experts):
            return own(*args, **kwargs)


class _Choosing(TorchFunctionMode):
    """Routers differ in all but this: they end by taking the top k of a score for each token and expert."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        self._chosen = chosen
        self._experts = experts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        routes = func in (torch.topk, Tensor.topk) and args[0].shape == (len(self._chosen), self._experts)
        if routes and result.indices.shape == self._chosen.shape:
            return type(result)((args[0].gather(1, self._chosen), self._chosen))
        return result


def check(skeleton: PreTrainedModel) -> None:
    """Raises InputError unless a cut-down copy of the model takes any routes that it is given."""
    kind = skeleton.config.model_type
    if not division.experts(skeleton):
        problem = f"{kind} has no experts, or none in transformers' fused form"
    elif not (path := trial.path_of(skeleton)).packs:
        problem = f"needs the packed path, and {kind} takes the {path}"
    elif not _obeys(miniature.random_model(type(skeleton), miniature.cut_down(skeleton.config))):
        problem = f"{kind}'s router chooses in a way that cannot be replayed"
    else:
        return
    raise InputError(f"spec.algorithm.routerReplay: {problem}; remove it")


@torch.no_grad()
def _obeys(model: PreTrainedModel) -> bool:
    if not (experts := division.experts(model)):
        return False
    forward.pack(model)
    recorder, replayer = Recorder(model), Replayer(model)
    packed = Packed([PrefixGroup(7)], torch.device("cpu"))

    def routes() -> Tensor:
        forward.hidden_states(model, torch.arange(7), packed.positions, packed)
        return torch.from_numpy(recorder.take().astype(np.int64))

    replayer.routes = (routes() + 1) % experts[0].num_experts
    return routes().equal(replayer.routes)
