"""Expert parallelism: each rank has some of a block's experts, and tokens travel to them and back."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kuberl.trainer.parallel.collectives import Group

# (hidden [tokens, width], chosen [tokens, k], weights [tokens, k]) -> [tokens, width]
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def install(module: Any, owners: Group, tensor_ranks: Group) -> None:
    """The model's own code still computes the experts."""
    signature = inspect.signature(forward := module.forward)
    if owners.size > 1:
        forward = functools.partial(_dispatched, forward, owners, module.num_experts)
        module.num_experts //= owners.size
    if tensor_ranks.size > 1:
        forward = functools.partial(_by_tokens, forward, tensor_ranks)
    module.forward = lambda *args, **kwargs: forward(*signature.bind(*args, **kwargs).args)


def _by_tokens(experts: Experts, ranks: Group, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Tensor ranks have the same tokens, so each takes a part of them."""
    own = [ranks.scattered(pad(each, (0, 0, 0, -len(hidden) % ranks.size))) for each in (hidden, chosen, weights)]
    return ranks.gathered(experts(*own))[: len(hidden)].clone()  # FSDP's hooks need a tensor that is no view


def _dispatched(own: Experts, owners: Group, count: int, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    order = chosen.flatten().argsort(stable=True)
    outgoing = chosen.flatten().bincount(minlength=count)
    incoming = owners.exchanged(outgoing)
    sent, received = (each.view(owners.size, -1).sum(1).tolist() for each in (outgoing, incoming))
    rows = owners.exchanged(hidden[order // chosen.shape[1]], sent, received)
    wanted = torch.arange(count // owners.size, device=chosen.device).repeat(owners.size).repeat_interleave(incoming)
    # With one row more, a rank whose experts nobody chose still takes part in the backward pass.
    rows, wanted = pad(rows, (0, 0, 0, 1)), pad(wanted, (0, 1))[:, None]
    results = own(rows, wanted, weights.new_ones(wanted.shape))[:-1]
    returned: Tensor = owners.exchanged(results, received, sent)[order.argsort()].unflatten(0, chosen.shape)
    return (returned * weights[..., None]).sum(1).to(hidden.dtype)
