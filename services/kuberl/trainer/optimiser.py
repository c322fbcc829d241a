"""AdamW on one rank's shards."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from kuberl.trainer.networks import Network
from kuberl.trainer.parallel.shards import local
from kuberl.v1.coordinator_pb2 import StepSettings

log = logging.getLogger(__name__)

BETAS = (0.9, 0.999)
EPSILON = 1e-8


class Optimiser:
    def __init__(self, network: Network) -> None:
        self.parameters: dict[str, Any] = {
            n: each for n, each in network.model.named_parameters() if each.requires_grad
        }
        self._shards = network.shards
        self._everyone = network.dims.everyone
        self.updates = torch.tensor(0)
        self._moments: dict[str, dict[str, Any]] = {
            moment: {name: torch.zeros_like(parameter) for name, parameter in self.parameters.items()}
            for moment in ("exp_avg", "exp_avg_sq")
        }

    @torch.no_grad()
    def step(self, learning_rate: float, settings: StepSettings) -> float:
        """Collective. Uses up the gradient, and returns its norm before clipping."""
        weights, first, second = (
            list(map(local, part.values())) for part in (self.parameters, *self._moments.values())
        )
        gradients = [torch.zeros_like(local(p)) if p.grad is None else local(p.grad) for p in self.parameters.values()]
        for parameter in self.parameters.values():
            parameter.grad = None
        norms = torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients])
        counted = [index for index, name in enumerate(self.parameters) if self._shards[name].is_first_copy]
        squares = self._everyone.summed(norms[counted].double().square().sum())
        # Every rank has the same norm, so all skip together.
        if not math.isfinite(norm := math.sqrt(squares.item())):
            log.warning("the gradient is not finite, so this update changes nothing")
            return norm
        if (scale := settings.max_grad_norm / (norm + 1e-6)) < 1:
            torch._foreach_mul_(gradients, scale)
        adamw(
            weights,
            gradients,
            first,
            second,
            [],
            [self.updates.to(each.device, torch.float32) for each in weights],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            eps=EPSILON,
            lr=learning_rate,
            weight_decay=settings.weight_decay,
        )
        self.updates += 1
        return norm

    def moments(self) -> list[Tensor]:
        return [each for moment in self._moments.values() for each in moment.values()]

    def state(self, prefix: str = "") -> dict[str, Tensor]:
        """What a checkpoint holds, in place. Frozen weights are not part of it."""
        parts = {"model": self.parameters, **self._moments}
        return {f"{prefix}{part}.{name}": t for part, each in parts.items() for name, t in self.as_whole(each).items()}

    def as_whole(self, sharded: Mapping[str, Tensor]) -> dict[str, Any]:
        """By their parameters' names: DTensors of the whole shapes, which are the same in any layout."""
        return {name: self._shards[name].as_whole(each) for name, each in sharded.items()}
