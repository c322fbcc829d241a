"""Models as the trainer sees them: sharded, loaded shard by shard, and giving outputs at trained positions only."""

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from kuberl.models import loading, lora, source
from kuberl.models.attention import Bundle, Packed
from kuberl.models.forward import fuse_norms, hidden_states
from kuberl.models.stored import StoredWeights
from kuberl.spec import roles
from kuberl.spec.job import JobSpec
from kuberl.trainer.head import logprobs_and_entropy


class Network(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def release(self) -> None:
        """Without a backward pass nothing else frees the gathered weights, and the next pass would reuse them."""
        for module in self.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _hidden(self, token_ids: Tensor, bundles: list[Bundle], sources: Tensor) -> Tensor:
        packed = Packed(bundles, token_ids.device)
        return hidden_states(self.model, token_ids, packed.positions, packed)[sources]


class Policy(Network):
    def forward(
        self,
        token_ids: Tensor,
        bundles: list[Bundle],
        sources: Tensor,
        targets: Tensor,
        temperature: float,
        entropy_learns: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The log-probability of each target, and the entropy of the distribution that it came from."""
        hidden = self._hidden(token_ids, bundles, sources)
        return logprobs_and_entropy(self.model, hidden, targets, temperature, entropy_learns)

    def check_packed(self, name: str, device: torch.device) -> None:
        loading.check_packed(self.model, name, device)


class Critic(Network):
    def forward(self, token_ids: Tensor, bundles: list[Bundle], sources: Tensor) -> Tensor:
        """The value of the state in which each trained token was sampled."""
        values: Tensor = self.model.get_output_embeddings()(self._hidden(token_ids, bundles, sources))
        return values.float().sum(-1)


def policy(spec: JobSpec, mesh: DeviceMesh, device: torch.device) -> Policy:
    network = Policy(_body(spec, torch.float32))
    _shard_and_fill(network, spec, mesh, device)
    register_fsdp_forward_method(network, "check_packed")
    with torch.no_grad():
        network.check_packed(spec.model.location, device)
    network.release()
    return network


def reference(spec: JobSpec, mesh: DeviceMesh, device: torch.device) -> Policy:
    network = Policy(_body(spec, getattr(torch, roles.compute_dtype(spec)))).requires_grad_(False)
    _shard_and_fill(network, spec, mesh, device)
    return network


def critic(spec: JobSpec, mesh: DeviceMesh, device: torch.device) -> Critic:
    """The policy's first weights, under a head that begins by saying 0."""
    model = _body(spec, torch.float32)
    model.set_output_embeddings(head := nn.Linear(model.get_output_embeddings().in_features, 1, device="meta"))
    network = Critic(model)
    _shard_and_fill(network, spec, mesh, device, next(name for name, each in model.named_modules() if each is head))
    return network


def local(tensor: Any) -> Tensor:
    part: Tensor = tensor.detach().to_local()
    return part


def first_row(parameter: Tensor) -> int:
    """FSDP gives each rank a run of whole rows, as torch.chunk would."""
    return dist.get_rank() * math.ceil(len(parameter) / dist.get_world_size())


def _body(spec: JobSpec, dtype: torch.dtype) -> PreTrainedModel:
    model = loading.hollow(spec.model, dtype)
    return lora.adapt(model, spec.model.lora).eval() if spec.model.lora else model


def _shard_and_fill(network: Network, spec: JobSpec, mesh: DeviceMesh, device: torch.device, blank: str = "") -> None:
    """Parameters keep their precision, and are cast as they are gathered. Those of the module `blank` start at 0."""
    model, buffers = network.model, dict(network.named_buffers())
    if device.type == "cuda":
        fuse_norms(model)
    # Inputs are left alone: the model chooses the precision of its position embeddings.
    compute = getattr(torch, roles.compute_dtype(spec))
    precision = MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if spec.trainer.offload else OffloadPolicy()
    shard = functools.partial(fully_shard, mesh=mesh, mp_policy=precision, offload_policy=offload)
    reshard = spec.trainer.offload or mesh.size() > 1
    for layer in [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]:
        if spec.training.gradient_checkpointing:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        shard(layer, reshard_after_forward=reshard)
    shard(network, reshard_after_forward=False)
    network.to_empty(device="cpu" if spec.trainer.offload else device)
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(owner), attribute, buffer.to(device))

    stored = StoredWeights(spec.model, source.skeleton(spec.model))
    for name, parameter in model.named_parameters():
        rows = slice(start := first_row(parameter), start + len(part := local(parameter)))
        if ".lora_A." in name:
            # As peft draws them, but the same for any number of ranks.
            draw = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{spec.training.seed}/{name}".encode()))
            bound = parameter.shape[1] ** -0.5
            part.copy_(torch.empty(parameter.shape).uniform_(-bound, bound, generator=draw)[rows])
        elif ".lora_B." in name or name.rpartition(".")[0] == blank:
            part.zero_()
        else:
            part.copy_(stored.read(lora.own_name(name), rows))
