"""The part that runs inside each of SGLang's schedulers: a weight-update handler that reads the replica's inbox."""

import os
from typing import Any

import torch
from sglang.srt.managers.scheduler import run_scheduler_process
from sglang.srt.platforms import current_platform
from sglang.srt.runtime_context import get_parallel

from kuberl.rollout.inbox import Address, Reader

LOAD, CHECK = "kuberl-load", "kuberl-check"


def run_scheduler(*args: Any, **kwargs: Any) -> None:
    # The ranks share a machine, so nothing else need reach their collectives.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    current_platform.get_weight_update_handlers = lambda: {LOAD: _load, CHECK: _check}
    run_scheduler_process(*args, **kwargs)


def _load(context: Any, payload: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    if "reader" not in context.state:
        device = next(iter(_parameters(context).values())).device
        share = get_parallel().tp_group.broadcast
        context.state["reader"] = Reader(Address(**payload["address"]), device, share, first=context.tp_rank == 0)
    if payload["offset"] == 0:
        # SGLang skips a tensor whose name it does not know. A mark that is still there afterwards shows that.
        for parameter in _parameters(context).values():
            column = _column(parameter)
            column.masked_fill_(column != 0, torch.nan)  # padding is 0, and stays so
    tensors = list(context.state["reader"].read(payload["offset"], payload["length"]) or ())
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()  # the replica puts the next bucket in the same memory
    return tensors


def _check(context: Any, payload: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    parameters = _parameters(context)
    marked = torch.stack([_column(each).isnan().any().cpu() for each in parameters.values()]).tolist()
    if missing := [name for name, is_marked in zip(parameters, marked, strict=True) if is_marked]:
        raise RuntimeError(f"SGLang got no weights for {len(missing)} parameters, such as {min(missing)}")
    return []


def _parameters(context: Any) -> dict[str, torch.Tensor]:
    """Those that a version must set. The scales of a quantised cache are SGLang's own."""
    _, runner = context.runners[0]
    return {
        name: parameter.data
        for name, parameter in runner.model.named_parameters()
        if parameter.is_floating_point() and parameter.numel() and not name.endswith((".k_scale", ".v_scale"))
    }


def _column(tensor: torch.Tensor) -> torch.Tensor:
    """An element of each row, and so of each tensor that SGLang has fused into this one."""
    return tensor[..., 0] if tensor.ndim > 1 else tensor
