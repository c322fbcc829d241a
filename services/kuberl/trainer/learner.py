"""One rank's networks and optimisers, and a step on them. Every method is collective."""

import contextlib
import dataclasses
import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from kuberl.algorithms import advantages, functions, kl_penalty, losses
from kuberl.colocation.vacancy import Vacancy
from kuberl.memory.needs import TrainerSettings
from kuberl.models import loading, lora
from kuberl.runs.checkpoints import for_torch
from kuberl.samples import MEDIA_STARTS, ROUTED_EXPERTS
from kuberl.spec import roles
from kuberl.spec.job import JobSpec
from kuberl.trainer import networks
from kuberl.trainer.checkpoint_writer import writer_for
from kuberl.trainer.images import ReadImage
from kuberl.trainer.objective import SUMS, Tokens, objective
from kuberl.trainer.optimiser import Optimiser
from kuberl.trainer.packing import MicroBatch, Share
from kuberl.trainer.parallel.dims import ParallelDims
from kuberl.trainer.parallel.shards import complete_gradients, local
from kuberl.v1.coordinator_pb2 import StepSettings

Watcher = Callable[[MicroBatch], None]
_KL_SCALE = "reward_kl_scale"


@dataclass
class Precomputed:
    """Tensors computed before a step's first update. Each has an entry for every trained token of the step."""

    proximal: Tensor | None = None
    reference: Tensor | None = None
    values: Tensor | None = None
    returns: Tensor | None = None
    advantages: Tensor | None = None
    metrics: dict[str, float] = field(default_factory=dict)


class Learner:
    def __init__(
        self,
        spec: JobSpec,
        device: torch.device,
        planned: TrainerSettings | None = None,
        read_image: ReadImage | None = None,
    ) -> None:
        self._spec = spec
        self._device = device
        self.dims = ParallelDims(spec.trainer.parallelism, device)
        self.planned = planned or TrainerSettings.unplanned(spec)
        self._builder = networks.Builder(spec, self.planned, self.dims, device, read_image)
        self._watcher: Watcher | None = None
        self.layout = loading.layout_of(self._builder.skeleton, roles.serving_dtype(spec))
        self.path = self._builder.path
        self._policy = self._builder.policy()
        self.optimiser = Optimiser(self._policy)
        self._critic = self._builder.critic() if spec.algorithm.critic else None
        self._critic_optimiser = Optimiser(self._critic) if self._critic else None
        self._kl_scale = torch.ones((), dtype=torch.float64)  # of klInReward's coefficient, as it adapts

    def step(self, share: Share, settings: StepSettings, before_each: Watcher | None = None) -> dict[str, float]:
        self._watcher = before_each
        precomputed = self._prepare(share, settings)
        by_update = defaultdict(list)
        sums = torch.zeros(len(SUMS), dtype=torch.float64, device=self._device)
        for index, update in enumerate(share.updates):
            if self._critic_optimiser:
                by_update["value_loss"].append(self._critic_backward(update, precomputed))
                norm = self._critic_optimiser.step(settings.critic_learning_rate, settings)
                by_update["critic_grad_norm"].append(norm)
            sums += self._policy_backward(update, precomputed, settings, first=index == 0)
            if not settings.critic_only:
                by_update["grad_norm"].append(self.optimiser.step(settings.learning_rate, settings))
        self._builder.images.forget()
        sums = self.dims.data.summed(sums)
        metrics = {"grad_norm": 0.0} | {name: statistics.fmean(values) for name, values in by_update.items()}
        metrics |= precomputed.metrics
        return metrics | _means(dict(zip(SUMS, sums.tolist(), strict=True)), len(share.updates), settings)

    @torch.no_grad()
    def _prepare(self, share: Share, settings: StepSettings) -> Precomputed:
        precomputed = Precomputed()
        every = [batch for update in share.updates for batch in update]

        def gather(network: networks.Network, batches: Sequence[MicroBatch]) -> Tensor:
            found = torch.zeros(int(share.episode_tokens.sum()), device=self._device)
            for batch in self._watched(batches):
                is_critic = network is self._critic
                result = self._values(batch) if is_critic else self._logprobs(network, batch, settings)[0]
                found[self._tensor(batch.columns["places"])] = result
            network.release()
            return found

        penalised = bool(settings.reward_kl_coefficient and every)
        # The first update's policy is still the proximal one, so only a penalty needs a pass over it.
        if later := every if penalised else [batch for update in share.updates[1:] for batch in update]:
            precomputed.proximal = gather(self._policy, later)
        if settings.kl_coefficient or penalised:
            with lora.disabled(self._policy) if self._spec.model.lora else contextlib.nullcontext():
                unrouted = [dataclasses.replace(batch, routes=None) for batch in every]  # it chooses its own experts
                precomputed.reference = gather(self._policy if self._spec.model.lora else self._reference, unrouted)
        lengths = torch.tensor(share.episode_tokens)
        penalties = self._penalties(precomputed, lengths, settings) if penalised else torch.zeros(())
        if self._critic and every:
            # An episode's sequences may be on several ranks.
            values = self.dims.data.summed(gather(self._critic, every))
            rewards = torch.tensor([each.reward for each in share.scored], dtype=torch.float64)
            rewards, lengths, penalties = (each.to(self._device) for each in (rewards, lengths, penalties))
            raw = advantages.gae(values.double(), rewards, lengths, settings.gamma, settings.gae_lambda, penalties)
            precomputed.values = values
            precomputed.returns = (raw + values).float()
            precomputed.advantages = advantages.whitened(raw, torch.ones_like(raw)).float()
            precomputed.metrics["value_mean"] = values.mean().item()
        elif penalised:
            found = kl_penalty.token_advantages(
                self._spec.algorithm, settings.advantage, share.scored, lengths, penalties, whiten=settings.whitened
            )
            precomputed.advantages = found.float().to(self._device)
        return precomputed

    def _penalties(self, precomputed: Precomputed, lengths: Tensor, settings: StepSettings) -> Tensor:
        """What each of the step's tokens takes from its episode's reward. Also adapts the next step's coefficient."""
        assert precomputed.proximal is not None and precomputed.reference is not None
        gaps = self.dims.data.summed(precomputed.proximal - precomputed.reference).cpu().double()
        kl = (kl_penalty.sums(gaps, lengths) / lengths).mean().item()
        target = settings.reward_kl_target
        scale = self._kl_scale.item() if target else 1.0
        if target and math.isfinite(kl):
            self._kl_scale.fill_(kl_penalty.adapted(scale, kl, target, len(lengths), settings.reward_kl_horizon))
        coefficient = settings.reward_kl_coefficient * scale
        precomputed.metrics |= {"reward_kl": kl, "reward_kl_coefficient": coefficient}
        return coefficient * gaps

    def _policy_backward(
        self, update: list[MicroBatch], precomputed: Precomputed, settings: StepSettings, first: bool
    ) -> Tensor:
        function = functions.loss_of(self._spec.algorithm, settings.loss)
        total = torch.zeros(len(SUMS), dtype=torch.float64, device=self._device)
        for batch in self._watched(update):
            unread = ("loss_mask", "versions", MEDIA_STARTS, ROUTED_EXPERTS)
            columns = {name: self._tensor(each) for name, each in batch.columns.items() if name not in unread}
            places = columns.pop("places")
            advantages = columns.pop("advantages")
            if precomputed.advantages is not None:
                advantages = precomputed.advantages[places]
            advantages = advantages + settings.teacher_coefficient * columns.pop("teacher_advantages")
            learns = batch.learns and not settings.critic_only
            with torch.set_grad_enabled(learns):
                logprobs, entropy = self._logprobs(self._policy, batch, settings)
                tokens = Tokens(
                    logprobs=logprobs,
                    entropy=entropy,
                    proximal_logprobs=logprobs.detach()
                    if first or precomputed.proximal is None
                    else precomputed.proximal[places],
                    sampler_logprobs=columns.pop("logprobs"),
                    reference_logprobs=None if precomputed.reference is None else precomputed.reference[places],
                    advantages=advantages,
                    sequences=columns.pop("sequences"),
                    weights=columns.pop("weights"),
                    fresh=columns.pop("fresh"),
                    more=columns,
                )
                loss, sums = objective(function, tokens, settings)
                if learns:
                    self._backward(self._policy, loss, last=batch is update[-1])
            total += sums
        self._policy.release()
        return total

    def _critic_backward(self, update: list[MicroBatch], precomputed: Precomputed) -> float:
        assert self._critic and precomputed.values is not None and precomputed.returns is not None
        total = torch.zeros((), device=self._device)
        for batch in self._watched(update):
            places = self._tensor(batch.columns["places"])
            errors = losses.value_loss(self._values(batch), precomputed.values[places], precomputed.returns[places])
            loss = (errors * self._tensor(batch.columns["weights"])).sum()
            self._backward(self._critic, loss, last=batch is update[-1])
            total += loss.detach()
        self._critic.release()
        return self.dims.data.summed(total).item()

    @functools.cached_property
    def _reference(self) -> networks.Policy:
        return self._builder.reference()

    def _backward(self, network: networks.Network, loss: Tensor, *, last: bool) -> None:
        """Micro-batches that learn come after those that do not, so an update's last one is never skipped."""
        network.reduce_gradients(last or not self.planned.keeps_gathered)
        (loss * self.dims.loss_scale).backward()
        if last:
            complete_gradients(network.model, network.shards, self.dims)

    def _logprobs(self, policy: networks.Network, batch: MicroBatch, settings: StepSettings) -> tuple[Tensor, Tensor]:
        bonus = bool(settings.entropy_coefficient)
        logprobs, entropy = policy(self._inputs(batch), self._tensor(batch.targets), settings.temperature, bonus)
        return logprobs, entropy

    def _values(self, batch: MicroBatch) -> Tensor:
        assert self._critic
        values: Tensor = self._critic(self._inputs(batch))
        return values

    def _inputs(self, batch: MicroBatch) -> networks.Inputs:
        token_ids, sources = self._tensor(batch.token_ids), self._tensor(batch.sources)
        routes = None if batch.routes is None else self._tensor(batch.routes.astype("int32"))
        return networks.Inputs(token_ids, batch.groups, sources, batch.images, routes)

    def _watched(self, batches: Sequence[MicroBatch]) -> Iterator[MicroBatch]:
        for batch in batches:
            if self._watcher:
                self._watcher(batch)
            yield batch

    def _tensor(self, array: Any) -> Tensor:
        return torch.tensor(array).to(self._device, non_blocking=True)  # or it would wait for the GPU's queue

    @property
    def shard_bytes(self) -> int:
        own = [each for name, each in self._policy.shards.items() if ".lora_" not in name and self.dims.has_first_copy]
        values = sum(len(each.served_rows) * math.prod(each.shape[1:]) for each in own)
        return values * self.layout.torch_dtype.itemsize + sum(len(data) for _, data in self._buffer_shards())

    def _buffer_shards(self) -> Iterator[tuple[int, Tensor]]:
        """Every rank has the buffers whole, and the first sends them."""
        for name, _, start, _ in self.layout.ranges() if self.dims.everyone.index == 0 else ():
            if name in self.layout.exact:
                yield start, self._builder.buffers[name].to(self.layout.dtype_of(name)).flatten().view(torch.uint8)

    @torch.no_grad()
    def shards(self) -> Iterator[tuple[int, Tensor]]:
        """This rank's as they are served: bytes, which may be the live weights' own, each with its offset."""
        if not self.dims.has_first_copy:
            return
        model = self._policy.model
        settings = self._spec.model.lora
        held = {lora.own_name(name): (self._policy.shards[name], each) for name, each in model.named_parameters()}

        def adapter(name: str) -> Tensor | None:
            found = self.optimiser.parameters.get(name)
            return None if found is None else self._policy.shards[name].as_whole(found.to(self._device)).full_tensor()

        yield from self._buffer_shards()
        for name, shape, start, end in self.layout.ranges():
            if name in self.layout.exact:
                continue
            shard, parameter = held[name]
            part, first = shard.served(parameter), shard.served_rows.start
            if settings:
                part = lora.merged(model, name, part, adapter, settings.scale, first)
            if part.numel():
                served = part.to(self.layout.torch_dtype).flatten().view(torch.uint8)
                yield start + first * (end - start) // shape[0], served

    def park(self) -> Vacancy:
        """Gives the GPU's memory back, and that of its state too if the plan says so."""
        if not self.planned.parks:
            return Vacancy([], keep=True)
        held = (self._policy, self._critic, self.__dict__.get("_reference"))
        weights = [each for network in held if network for each in network.parameters()]
        moments = [
            each for optimiser in (self.optimiser, self._critic_optimiser) if optimiser for each in optimiser.moments()
        ]
        return Vacancy(map(local, [*weights, *moments]), keep=True)

    def save(self, path: Path) -> None:
        # Buffers never change, so they are saved for the export and are not loaded again.
        buffers = {f"model.{name}": values for name, values in self._builder.buffers.items()}
        save(self._state() | buffers | {_KL_SCALE: self._kl_scale}, storage_writer=writer_for(path))

    def load(self, path: Path, updates: int) -> None:
        load(self._state(), checkpoint_id=for_torch(path))
        # Older checkpoints lack it.
        load(
            {_KL_SCALE: self._kl_scale},
            checkpoint_id=for_torch(path),
            planner=DefaultLoadPlanner(allow_partial_load=True),
        )
        self.optimiser.updates.fill_(updates)

    def _state(self) -> dict[str, Tensor]:
        critic = self._critic_optimiser
        return self.optimiser.state() | (critic.state("critic.") | {"critic.updates": critic.updates} if critic else {})


def _means(sums: dict[str, float], updates: int, settings: StepSettings) -> dict[str, float]:
    """NaN stands for a figure that the step does not have."""
    means = {name: sums[name] / max(sums["tokens"], 1) for name in ("entropy", "logprob_gap", "clip_fraction", "kl")}
    means["loss"] = sums["loss"] / max(updates, 1)
    means["fresh_logprob_gap"] = sums["fresh_gap"] / sums["fresh_tokens"] if sums["fresh_tokens"] else math.nan
    if not settings.kl_coefficient:
        del means["kl"]
    unsampled = ("logprob_gap", "fresh_logprob_gap", "clip_fraction") if settings.supervised else ()
    return means | dict.fromkeys(unsampled, math.nan)
