"""One rank's weights and optimiser. Every method is collective unless it says otherwise."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.optim.adamw import adamw

from kuberl.algorithms.losses import TrainedTokens, behavior_weights, clipped_surrogate
from kuberl.models.loading import pretrained
from kuberl.spec import roles
from kuberl.spec.job import JobSpec
from kuberl.trainer.packing import MicroBatch, Share
from kuberl.trainer.policy import shard
from kuberl.v1.coordinator_pb2 import StepSettings
from kuberl.weights.layout import Layout

log = logging.getLogger(__name__)

BETAS, EPSILON = (0.9, 0.999), 1e-8
_MEANS = ("loss", "entropy", "logprob_gap")

Watcher = Callable[[MicroBatch], None]


class Learner:
    def __init__(self, spec: JobSpec, device: torch.device) -> None:
        model = pretrained(spec.model, torch.float32)
        self.layout = Layout.of(model.named_parameters(), roles.serving_dtype(spec))
        self.updates = 0
        self._device, self._ranks = device, dist.get_world_size()
        mesh, compute = init_device_mesh(device.type, (self._ranks,)), getattr(torch, roles.compute_dtype(spec))
        self._policy = shard(model, mesh, compute, recompute=spec.training.gradient_checkpointing)
        self.parameters: dict[str, Any] = dict(model.named_parameters())
        self._moments: dict[str, dict[str, Any]] = {
            moment: {name: torch.zeros_like(parameter) for name, parameter in self.parameters.items()}
            for moment in ("exp_avg", "exp_avg_sq")
        }

    def step(self, share: Share, settings: StepSettings, before_each: Watcher | None = None) -> dict[str, float]:
        metrics = self.backward(share, settings, before_each)
        gradients = [
            _local(p.grad) if p.grad is not None else torch.zeros_like(_local(p)) for p in self.parameters.values()
        ]
        squares = torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients]).double().square().sum()
        dist.all_reduce(squares)
        # Every rank has the same norm, so all skip together.
        if not math.isfinite(norm := math.sqrt(squares.item())):
            log.warning("the gradient is not finite, so this step changes nothing")
        elif share.step_tokens:
            self._update(gradients, min(1.0, settings.max_grad_norm / (norm + 1e-6)), settings)
        self._policy.zero_grad()
        return metrics | {"grad_norm": norm}

    def backward(self, share: Share, settings: StepSettings, before_each: Watcher | None = None) -> dict[str, float]:
        """Leaves the gradient of the whole step's mean loss in the parameters."""
        sums = torch.zeros(5, dtype=torch.float64, device=self._device)
        for micro_batch in share.micro_batches:
            if before_each:
                before_each(micro_batch)
            with torch.set_grad_enabled(micro_batch.learns):
                loss, entropy, gaps = self._sums(micro_batch, settings)
                if micro_batch.learns:
                    # FSDP averages over ranks, and we want their sum.
                    (loss * self._ranks / share.step_tokens).backward()
            fresh = torch.tensor(micro_batch.fresh, device=self._device)
            sums += torch.stack([loss.detach(), entropy, gaps.sum(), gaps[fresh].sum(), fresh.sum()])
        # Without a backward pass nothing else frees the gathered weights, and the next step would reuse them.
        for module in self._policy.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        dist.all_reduce(sums)
        *totals, fresh_gap, fresh_tokens = sums.tolist()
        metrics = {name: total / max(share.step_tokens, 1) for name, total in zip(_MEANS, totals, strict=True)}
        return metrics | {"fresh_logprob_gap": fresh_gap / fresh_tokens if fresh_tokens else math.nan}

    def _sums(self, batch: MicroBatch, settings: StepSettings) -> tuple[Tensor, Tensor, Tensor]:
        arrays = (batch.token_ids, batch.sources, batch.targets, batch.sampler_logprobs, batch.advantages)
        token_ids, sources, targets, sampler, advantages = (torch.tensor(a, device=self._device) for a in arrays)
        logprobs, entropy = self._policy(token_ids, batch.bundles, sources, targets, settings.temperature)
        # A step is one update, so the proximal policy is the current one and needs no pass of its own.
        tokens = TrainedTokens(logprobs, logprobs.detach(), sampler, advantages)
        losses = behavior_weights(tokens, settings.behavior_weight_cap) * clipped_surrogate(tokens)
        return losses.sum(), entropy.sum(), (logprobs.detach() - sampler).abs()

    @torch.no_grad()
    def _update(self, gradients: list[Tensor], scale: float, settings: StepSettings) -> None:
        if scale < 1:
            torch._foreach_mul_(gradients, scale)
        weights, first, second = (
            [_local(t) for t in part.values()] for part in (self.parameters, *self._moments.values())
        )
        counts = [torch.tensor(float(self.updates), device=self._device) for _ in weights]
        adamw(
            weights,
            gradients,
            first,
            second,
            [],
            counts,
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            eps=EPSILON,
            lr=settings.learning_rate,
            weight_decay=settings.weight_decay,
        )
        self.updates += 1

    def snapshot(self) -> list[tuple[int, Tensor]]:
        """This rank's shards in serving precision, as bytes on the host, each with its offset. Not collective."""
        shards = []
        for name, shape, start, end in self.layout.ranges():
            if (local := _local(self.parameters[name])).numel():
                # FSDP gives each rank a run of whole rows, as torch.chunk would.
                first_row = dist.get_rank() * math.ceil(shape[0] / self._ranks)
                copy = local.to(self.layout.torch_dtype).to("cpu", copy=True)
                shards.append((start + first_row * (end - start) // shape[0], copy.flatten().view(torch.uint8)))
        return shards

    def save(self, path: Path) -> None:
        save(self._state(), checkpoint_id=path)

    def load(self, path: Path, updates: int) -> None:
        load(self._state(), checkpoint_id=path)
        self.updates = updates

    def _state(self) -> dict[str, Tensor]:
        parts = {"model": self.parameters, **self._moments}
        return {
            f"{part}.{name}": tensor.detach() for part, tensors in parts.items() for name, tensor in tensors.items()
        }


def _local(tensor: Any) -> Tensor:
    local: Tensor = tensor.detach().to_local()
    return local
