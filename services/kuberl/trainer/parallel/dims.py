"""The ranks' coordinates: who shares tokens, and who shares weights.

A rank's number counts through (replicate, shard, context, tensor), so tensor ranks are neighbours. Expert ranks are
neighbours too, counted anew within each copy of the model.
"""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from kuberl.spec.services import Parallelism
from kuberl.trainer.parallel.collectives import Group


class Cut:
    """A way to hold weights: `parts` ranks each take a part of a tensor, and FSDP shards that part over others."""

    def __init__(self, device: str, copies: int, parts: int) -> None:
        sharded_over = dist.get_world_size() // (copies * parts)
        mesh = init_device_mesh(device, (copies, sharded_over, parts), mesh_dim_names=("replicate", "shard", "part"))
        self.parts = Group.of(mesh["part"])
        self.for_fsdp = mesh["replicate", "shard"] if copies > 1 else mesh["shard"]
        # In the order in which a tensor is divided, for each device that may hold a shard.
        self.for_whole = {kind: DeviceMesh(kind, mesh.mesh.transpose(1, 2)) for kind in dict.fromkeys((device, "cpu"))}


class ParallelDims:
    """Making it is collective."""

    def __init__(self, layout: Parallelism, device: torch.device) -> None:
        ranks, copies = dist.get_world_size(), layout.replicate
        self.layout = layout
        self.everyone = Group(None, dist.get_rank(), ranks)
        self._together = layout.context * layout.tensor  # so many ranks work on one micro-batch
        self.data, self.context, self.tensor = self.everyone, Group.ALONE, Group.ALONE
        if self._together > 1:
            names = ("data", "context", "tensor")
            sizes = (ranks // self._together, layout.context, layout.tensor)
            mesh = init_device_mesh(device.type, sizes, mesh_dim_names=names)
            self.data, self.context, self.tensor = (Group.of(mesh[name]) for name in names)
        # What no layout divides is sharded over a whole copy, tensor ranks included.
        self.for_fsdp = init_device_mesh(device.type, (ranks,))
        if copies > 1:
            self.for_fsdp = init_device_mesh(device.type, (copies, ranks // copies), mesh_dim_names=("copy", "shard"))
        cut = functools.partial(Cut, device.type, copies)
        self.by_tensor = cut(layout.tensor) if layout.tensor > 1 else None
        self.by_expert = cut(layout.expert) if layout.expert > 1 else None

    @property
    def has_first_copy(self) -> bool:
        """Only these ranks count towards a norm, and publish."""
        return self.everyone.index < self.everyone.size // self.layout.replicate

    @property
    def counts_tokens(self) -> bool:
        """One rank does, of those that work on a micro-batch."""
        return not self.everyone.index % self._together

    @property
    def loss_scale(self) -> int:
        """FSDP averages gradients. We want their sum, with tensor ranks counted once."""
        return self.data.size * self.context.size

    def data_indices(self) -> list[int]:
        """For each rank, which share of a step it works on."""
        return [rank // self._together for rank in range(self.everyone.size)]
