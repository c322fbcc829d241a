"""Models as the trainer sees them: sharded, loaded shard by shard, and giving outputs at trained positions only."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.nn.functional import pad
from torch.utils import swap_tensors
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from kuberl.memory.needs import TrainerSettings
from kuberl.memory.shape import ModelShape
from kuberl.models import attention, division, loading, lora, onednn, plain, routing, source, trial
from kuberl.models.attention import Packed, PrefixGroup
from kuberl.models.forward import blocks, fuse_norms, hidden_states
from kuberl.models.splice import Splice
from kuberl.models.stored import StoredWeights
from kuberl.samples import PlacedImage
from kuberl.spec import roles
from kuberl.spec.job import JobSpec
from kuberl.trainer import compiler
from kuberl.trainer.head import Head, from_logits
from kuberl.trainer.images import ImageEncoder, ReadImage
from kuberl.trainer.parallel.context import ByHeads
from kuberl.trainer.parallel.dims import ParallelDims
from kuberl.trainer.parallel.shards import Shard, divide, local


class Inputs(NamedTuple):
    """A micro-batch on the device."""

    token_ids: Tensor
    groups: list[PrefixGroup]
    sources: Tensor
    images: Sequence[PlacedImage]
    routes: Tensor | None = None


class Network(nn.Module):
    """Unless it `packs`, each micro-batch must be one sequence."""

    def __init__(self, model: PreTrainedModel, packs: bool, images: ImageEncoder, dims: ParallelDims) -> None:
        super().__init__()
        self.model = model
        self.packs = packs
        self.dims = dims
        self.has_compiled_blocks = False
        self.shards: dict[str, Shard] = {}
        self.replayer: routing.Replayer | None = None
        self._images = images
        # Modules and not parameters, since FSDP swaps those.
        self._learning_tower = [each for each in source.tower_modules(model) if _own_learning(each)]
        if self._learning_tower:
            model.get_input_embeddings().register_forward_hook(self._reaching_the_tower)

    def release(self) -> None:
        """Without a backward pass nothing else frees the gathered weights, and the next pass would reuse them."""
        for module in self.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def reduce_gradients(self, now: bool) -> None:
        """Whether the next backward pass reduces them over the ranks. Else each rank adds up whole ones, in float32."""
        if isinstance(self, FSDPModule):
            self.set_requires_gradient_sync(now)

    def _hidden(self, batch: Inputs) -> tuple[Tensor, Tensor | slice]:
        """The states at the sources that are among this rank's tokens, and which of the sources those are."""
        ranks = self.dims.context
        token_ids, groups = batch.token_ids, batch.groups
        if padding := -len(token_ids) % ranks.size:
            token_ids, groups = pad(token_ids, (0, padding)), [*groups, PrefixGroup(padding)]
        count = len(token_ids) // ranks.size
        part = slice(ranks.index * count, (ranks.index + 1) * count)
        if self.replayer:
            self.replayer.routes = None if batch.routes is None else pad(batch.routes, (0, 0, 0, padding))[part]
        packed = Packed(groups, token_ids.device)
        splice = Splice(packed, token_ids, self._images.encode(self.model, batch.images), part)
        causal = packed.flash if self.has_compiled_blocks else packed
        attend = splice.attention(causal)
        if self.has_compiled_blocks and attend is not causal:  # it loops over the images
            attend = torch.compiler.disable(attend.__call__)  # type: ignore[operator]
        with splice.shown_to(self.model):
            attend = ByHeads(attend, ranks) if ranks.size > 1 else attend
            hidden = hidden_states(self.model, splice.token_ids, packed.positions[part], attend)
        if ranks.size == 1:
            return hidden[batch.sources], slice(None)
        own = (batch.sources // count == ranks.index).nonzero()[:, 0]
        return hidden[batch.sources[own] - part.start], own

    def _for_all_sources(self, values: Tensor, own: Tensor | slice, batch: Inputs) -> Tensor:
        """Every context rank then works out the whole loss, which may be one of whole sequences."""
        if isinstance(own, slice):
            return values
        return self.dims.context.summed(values.new_zeros(len(batch.sources)).index_copy(0, own, values))

    def _logits(self, batch: Inputs) -> Tensor:
        (group,) = batch.groups
        assert sum(group.replies) == max(group.replies, default=0), "several sequences on the plain path"
        packed = Packed(batch.groups, batch.token_ids.device)
        splice = Splice(packed, batch.token_ids, self._images.encode(self.model, batch.images))
        with splice.shown_to(self.model):
            return plain.logits(self.model, splice.token_ids, batch.sources)

    def _reaching_the_tower(self, _: object, __: object, embeddings: Tensor) -> Tensor:
        """A rank with no image must have the same backward pass as the others, and the same gradients to reduce."""
        learning = [each for module in self._learning_tower for each in _own_learning(module)]
        return embeddings + _zero_from(learning) if learning and torch.is_grad_enabled() else embeddings


class Policy(Network):
    def __init__(
        self, model: PreTrainedModel, packs: bool, images: ImageEncoder, dims: ParallelDims, head: Head
    ) -> None:
        super().__init__(model, packs, images, dims)
        self._head = head

    def forward(
        self, batch: Inputs, targets: Tensor, temperature: float, entropy_learns: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The log-probability of each target, and the entropy of the distribution that it came from."""
        if not self.packs:
            return from_logits(self._logits(batch), targets, temperature, entropy_learns)
        hidden, own = self._hidden(batch)
        logprobs, entropy = self._head(self.model, hidden, targets[own], temperature, entropy_learns)
        return self._for_all_sources(logprobs, own, batch), self._for_all_sources(entropy, own, batch)


class Critic(Network):
    def forward(self, batch: Inputs) -> Tensor:
        """The value of the state in which each trained token was sampled."""
        if not self.packs:
            return self._logits(batch).float().sum(-1)
        hidden, own = self._hidden(batch)
        return self._for_all_sources(self.model.get_output_embeddings()(hidden).float().sum(-1), own, batch)


class Builder:
    """Makes a job's networks, all sharded and run in the same way."""

    def __init__(
        self,
        spec: JobSpec,
        settings: TrainerSettings,
        dims: ParallelDims,
        device: torch.device,
        read_image: ReadImage | None,
    ) -> None:
        self._spec = spec
        self._settings = settings
        self._dims = dims
        self._device = device
        self.skeleton = loading.checked_skeleton(spec.model)
        self.path = trial.path_of(self.skeleton)
        division.check(self.skeleton, dims.layout)
        if spec.algorithm.router_replay:
            routing.check(self.skeleton)
        self.images = ImageEncoder(
            spec.model, read_image, packs=self.path.packs, recomputes=settings.gradient_checkpointing
        )
        self._stored = StoredWeights(spec.model, self.skeleton)
        # In float32 or as integers, whatever precision the networks hold them in.
        self.buffers = {name: self._stored.read(name) for name in source.stored_buffers(self.skeleton)}
        self._dtype = getattr(torch, roles.compute_dtype(spec))
        compiles = spec.trainer.compile and attention.has_flash(device, self._dtype) and compiler.works(device)
        self._head = Head(compiles, recomputes=settings.gradient_checkpointing)
        # Other attention loops over sequences, and experts over their tokens, so neither makes one graph.
        shape = ModelShape.of(self.skeleton)
        traceable = (
            shape.flash
            and not (shape.experts_per_token or shape.recurrent_values)
            and self.skeleton._can_compile_fullgraph
            and dims.layout.tensor == dims.layout.context == 1  # their collectives are inside the blocks
        )
        self._compiles_blocks = compiles and traceable

    def policy(self) -> Policy:
        network = Policy(self._body(torch.float32), self.path.packs, self.images, self._dims, self._head)
        network.replayer = routing.Replayer(network.model) if self._spec.algorithm.router_replay else None
        self._shard_and_fill(network)
        self._wrap_blocks(network)
        return network

    def reference(self) -> Policy:
        network = Policy(
            self._body(self._dtype).requires_grad_(False), self.path.packs, self.images, self._dims, self._head
        )
        self._shard_and_fill(network)
        self._wrap_blocks(network)
        return network

    def critic(self) -> Critic:
        """The policy's first weights, with a value head that starts at 0."""
        model = self._body(torch.float32)
        model.set_output_embeddings(head := nn.Linear(model.get_output_embeddings().in_features, 1, device="meta"))
        network = Critic(model, self.path.packs, self.images, self._dims)
        self._shard_and_fill(network, next(name for name, each in model.named_modules() if each is head))
        self._wrap_blocks(network)
        return network

    def _body(self, dtype: torch.dtype) -> PreTrainedModel:
        model = loading.on_meta_device(self._spec.model, dtype)
        if self.buffers:
            # FSDP casts parameters to the compute precision, but not buffers.
            computing = loading.on_meta_device(self._spec.model, self._dtype)
            for name, values in self.buffers.items():
                model.get_buffer(name).data = values.to(computing.get_buffer(name).dtype, copy=True)
        adapters = self._spec.model.lora
        return lora.adapt(model, adapters).eval() if adapters else model

    def _wrap_blocks(self, network: Network) -> None:
        """Inside FSDP's hooks, so that the compiler does not meet them, and recomputation gathers nothing again."""
        for block in blocks(network.model):
            if experts := [each for each in block.modules() if isinstance(each, nn.ModuleList)]:
                block.forward = functools.partial(_with_every_gradient, block.forward, experts)
            if self._compiles_blocks:
                block.forward = functools.partial(compiler.compiled(_run_block), block.forward)
            # Around the compiled code, since transformers' layers have side effects that it refuses to recompute.
            if self._settings.gradient_checkpointing:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        network.has_compiled_blocks = self._compiles_blocks

    def _shard_and_fill(self, network: Network, blank: str = "") -> None:
        """Parameters keep their precision, and are cast as they are gathered. The module `blank` starts at 0."""
        model = network.model
        device = self._device
        # The compiler fuses them itself, and would take each block with replaced norms for a new one.
        if not self._compiles_blocks and device.type == "cuda":
            fuse_norms(model)
        network.shards, apart = divide(model, self._dims)
        as_stored = device.type == "cpu" and self._dtype == torch.float32
        if as_stored and not self._compiles_blocks:
            onednn.for_training(onednn.suited(model.modules()))
        if as_stored and self._dims.everyone.size == 1:
            # FSDP would only copy the weights and the gradients. `to_empty` would part tied weights.
            for each in network.parameters():
                swap_tensors(each, nn.Parameter(torch.empty_like(each, device=device), each.requires_grad))
        else:
            self._shard(network, apart)
        self._fill(network, blank)

    def _shard(self, network: Network, apart: list[tuple[nn.Module, DeviceMesh]]) -> None:
        buffers = dict(network.named_buffers(remove_duplicate=False))
        device = self._device
        settings = self._settings
        # Inputs are left alone: the model chooses the precision of its position embeddings.
        precision = MixedPrecisionPolicy(param_dtype=self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if settings.offload else OffloadPolicy()
        shard = functools.partial(fully_shard, mesh=self._dims.for_fsdp, mp_policy=precision, offload_policy=offload)
        for module, mesh in apart:
            shard(module, mesh=mesh, reshard_after_forward=not settings.keeps_gathered)
        for block in division.blocks_apart(network.model):  # the others are left to the root
            shard(block, reshard_after_forward=not settings.keeps_gathered)
        shard(network, reshard_after_forward=False)
        cast(FSDPModule, network).set_reshard_after_backward(not settings.keeps_gathered)
        network.to_empty(device="cpu" if settings.offload else device)
        for name, buffer in buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(owner), attribute, buffer.to(device))

    def _fill(self, network: Network, blank: str) -> None:
        seed = self._spec.training.seed
        for name, parameter in network.model.named_parameters():
            shard, part = network.shards[name], local(parameter)
            rows = slice(shard.rows.start, shard.rows.stop)
            if ".lora_A." in name:
                # As peft draws them, but the same for any layout.
                draw = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{seed}/{name}".encode()))
                bound = shard.shape[1] ** -0.5
                part.copy_(shard.own_columns(torch.empty(shard.shape).uniform_(-bound, bound, generator=draw)[rows]))
            elif ".lora_B." in name or name.rpartition(".")[0] == blank:
                part.zero_()
            else:
                part.copy_(shard.own_columns(self._stored.read(lora.own_name(name), rows)))


def _with_every_gradient(forward: Callable[..., Any], lists: list[nn.ModuleList], *args: Any, **kwargs: Any) -> Any:
    """Gives a gradient of 0 to experts that no token chose. FSDP needs every rank to have the same gradients."""
    output = forward(*args, **kwargs)
    if not torch.is_grad_enabled():
        return output
    nothing = _zero_from(each for modules in lists for each in modules.parameters() if each.requires_grad)
    if isinstance(output, Tensor):
        return output + nothing
    return type(output)([output[0] + nothing, *output[1:]])


def _zero_from(parameters: Iterable[Tensor]) -> Any:
    return sum(each.flatten()[:0].sum() for each in parameters)


def _own_learning(module: nn.Module) -> list[nn.Parameter]:
    return [each for each in module.parameters(recurse=False) if each.requires_grad]


def _run_block(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """One function for all blocks, so that they share its compiled code."""
    return forward(*args, **kwargs)
