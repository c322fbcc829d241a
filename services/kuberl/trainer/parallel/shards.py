"""Which part of each of a model's parameters this rank holds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as Along
from transformers import PreTrainedModel

from kuberl.models import division
from kuberl.trainer.parallel import expert, tensor
from kuberl.trainer.parallel.collectives import Group
from kuberl.trainer.parallel.dims import Cut, ParallelDims


@dataclass(frozen=True)
class Shard:
    """`cut` may first divide a parameter along `dim`. FSDP then gives each rank a run of the rows."""

    dims: ParallelDims
    shape: torch.Size  # of the whole
    cut: Cut | None = None
    dim: int | None = None  # with a cut, None means that all its parts have the same values
    gradient_scale: float = 1

    @property
    def rows(self) -> range:
        rows = self._part(0)
        mesh = self.cut.for_fsdp if self.cut else self.dims.for_fsdp
        return _chunk(rows, mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1))

    @property
    def is_first_copy(self) -> bool:
        """Of the ranks that hold the same values, one has this."""
        return self.dims.has_first_copy and not (self.cut and self.dim is None and self.cut.parts.index)

    @property
    def served_rows(self) -> range:
        """The whole rows that this rank publishes."""
        if self.cut and self.dim == 1:
            return _chunk(self.rows, self.cut.parts.index, self.cut.parts.size)
        return self.rows if self.is_first_copy else self.rows[:0]

    def own_columns(self, rows: Tensor) -> Tensor:
        return rows[:, self._part(1).start : self._part(1).stop] if self.dim == 1 else rows

    def served(self, parameter: Tensor) -> Tensor:
        """The values of `served_rows`. Collective within a copy of the model."""
        values = local(parameter)
        if self.cut and self.dim == 1 and len(values):
            values = self.cut.parts.gathered(values.T).T
        return values[self.served_rows.start - self.rows.start :][: len(self.served_rows)]

    def as_whole(self, sharded: Any) -> Any:
        """FSDP's tensor, as a DTensor of the whole parameter. They share their memory."""
        if not isinstance(sharded, DTensor):  # a lone rank's
            return DTensor.from_local(sharded.detach(), self.dims.for_fsdp, [Along(0)])
        if not self.cut:
            return sharded.detach()
        mesh = self.cut.for_whole[local(sharded).device.type]
        placements = [Replicate(), Replicate() if self.dim is None else Along(self.dim), Along(0)]
        stride = torch.empty(self.shape, device="meta").stride()
        return DTensor.from_local(local(sharded), mesh, placements, shape=self.shape, stride=stride)

    def _part(self, dim: int) -> range:
        ranks = self.cut.parts if self.cut and self.dim == dim else Group.ALONE
        return _chunk(range(self.shape[dim]), ranks.index, ranks.size)


def divide(model: PreTrainedModel, dims: ParallelDims) -> tuple[dict[str, Shard], list[tuple[nn.Module, DeviceMesh]]]:
    """Leaves a model on the meta device with this rank's parts.

    Returns each parameter's shard, and the modules that FSDP must shard over a mesh of their own.
    """
    found = dict[nn.Parameter, Shard]()
    apart = []
    if cut := dims.by_tensor:
        for region in division.tensor_regions(model):
            found |= {each: Shard(dims, each.shape, cut, dim) for each, dim in tensor.dimensions(region)}
            tensor.install(region, dims.tensor)
            apart.append((region.module, cut.for_fsdp))
    cut = dims.by_expert
    for module in division.experts(model) if dims.by_tensor or cut else ():
        # Each token reaches its expert once, while FSDP and the loss's scale count on other numbers of ranks.
        scale = dims.layout.tensor / dims.layout.expert
        found |= {each: Shard(dims, each.shape, cut, 0 if cut else None, scale) for each in module.parameters()}
        expert.install(module, cut.parts if cut else Group.ALONE, dims.tensor)
        apart += [(module, cut.for_fsdp)] if cut else []
    shards = {name: found.get(each) or Shard(dims, each.shape) for name, each in model.named_parameters()}
    for name, shard in shards.items():
        if shard.cut and shard.dim is not None:
            whole = model.get_parameter(name)
            part = torch.empty_like(whole.chunk(shard.cut.parts.size, shard.dim)[0].contiguous())
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(part, whole.requires_grad))
    return shards, apart


def complete_gradients(model: nn.Module, shards: Mapping[str, Shard], dims: ParallelDims) -> None:
    """What FSDP's reduction leaves to do. Collective."""
    partial = []
    for name, parameter in model.named_parameters():
        if parameter.grad is not None and (shard := shards[name]).gradient_scale != 1:
            local(parameter.grad).mul_(shard.gradient_scale)
        if parameter.grad is not None and shards[name].cut and shards[name].dim is None:
            partial.append(local(parameter.grad))
    if partial:
        total = dims.tensor.summed(torch.cat([each.flatten() for each in partial]))
        for each, values in zip(partial, total.split([each.numel() for each in partial]), strict=True):
            each.copy_(values.view_as(each))


def local(sharded: Any) -> Tensor:
    part: Tensor = sharded.detach()
    return part.to_local() if isinstance(part, DTensor) else part


def _chunk(whole: range, index: int, count: int) -> range:
    """As torch.chunk divides."""
    size = math.ceil(len(whole) / count)
    return whole[index * size : (index + 1) * size]
