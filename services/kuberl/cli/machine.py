"""What this machine has, and a job fitted to it."""

import ctypes
import os
import platform
from dataclasses import dataclass
from typing import Any

from kuberl.spec import roles
from kuberl.spec.job import JobSpec

# vLLM's share of a GPU that it has in common with the trainer.
_SHARED_GPU_FRACTION = 0.3
_GPU_ROLES = ("trainer", "broadcast", "rollout")
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
TUNING = {
    "OMP_WAIT_POLICY": "PASSIVE",  # roles share cores, so idle threads must not spin
    "GOMP_SPINCOUNT": "20000",  # but for a moment: the next operation comes sooner than a sleeping thread wakes
    "THP_MEM_ALLOC_ENABLE": "1",  # a step allocates the model's size several times, and page faults add up
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def cores() -> int:
    present = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A pod sees all of its node's, so the operator passes on its limit.
    return min(present, int(os.environ.get("KUBERL_CPU_LIMIT") or present))


def default_environment(role: str, processes: int) -> dict[str, str]:
    """For one of a role's `processes` on this machine."""
    # Generation and training mostly take turns, so each role may use every core.
    threads = cores() // processes if role in ("trainer", "rollout") else 1
    return {**TUNING, "OMP_NUM_THREADS": str(max(1, threads)), "PYTHONUNBUFFERED": "1"}


def keep_freed_memory() -> None:
    """As torch does on a GPU. Each step on a CPU would else fault in several times the model's size anew."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)


def reward_workers() -> int:
    """At least two, so that one endless grading does not hold up the rest."""
    return min(max(cores(), 2), 16)


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    import torch

    count, chosen = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return chosen.split(",")[:count] if chosen else [str(index) for index in range(count)]


@dataclass(frozen=True)
class Fit:
    spec: JobSpec
    notes: list[str]


def fit(spec: JobSpec, gpus: int, cpu_cores: int, *, evaluate_only: bool = False) -> Fit:
    """The job with roles that this many GPUs can hold. With one GPU, the trainer and a replica share it."""

    def wanted(candidate: JobSpec) -> int:
        return sum(each.replicas * each.gpus for each in roles.workloads(candidate, evaluate_only=evaluate_only))

    asked = wanted(spec)
    if asked <= gpus:
        unused = gpus and not asked
        return Fit(
            spec,
            ["This job asks for no GPU and runs on the CPU; set trainer.gpus and rollout.gpus to use one."]
            if unused
            else [],
        )
    settings = spec.model_dump()
    trainer, rollout, broadcast = settings["trainer"], settings["rollout"], settings["broadcast"]
    broadcast.update(gpus=0, transport="auto" if broadcast["transport"] == "nccl" else broadcast["transport"])
    settings["reward"]["gpus"] = 0
    if not gpus:
        trainer["offload"] = False
        for role in (trainer, rollout):
            role.update(gpus=0, replicas=min(role["replicas"], cpu_cores) if role["gpus"] else role["replicas"])
    while wanted(fitted := JobSpec.model_validate(settings)) > gpus:
        if not _shrink(rollout, None if evaluate_only else trainer):
            rollout["engineArgs"] = (
                {}
                if rollout["engine"] == "transformers"
                else {**rollout["engineArgs"], "gpu_memory_utilization": _SHARED_GPU_FRACTION}
            )
            fitted = JobSpec.model_validate(settings)
            break
    shown = (*_GPU_ROLES, "reward") if spec.reward.gpus else _GPU_ROLES
    layout = "; ".join(
        describe(each) for each in roles.workloads(fitted, evaluate_only=evaluate_only) if each.role in shown
    )
    sharing = ", sharing the GPU" if wanted(fitted) > gpus else ""
    return Fit(
        fitted, [f"The job asks for {asked} GPUs and this machine has {gpus}, so it runs as: {layout}{sharing}."]
    )


def _shrink(rollout: dict[str, Any], trainer: dict[str, Any] | None) -> bool:
    """Takes GPUs from whichever role has more, if any can be spared."""
    role = max([rollout, trainer or rollout], key=lambda each: each["replicas"] * each["gpus"])
    if role["replicas"] * role["gpus"] <= 1:
        return False
    if role["replicas"] > 1:
        role["replicas"] -= 1
    elif role is trainer:
        role.update(gpus=role["gpus"] - 1, processes=None)
    else:
        role["gpus"] //= 2  # a tensor-parallel size must divide the heads
    return True


def describe(workload: roles.Workload) -> str:
    gpus = workload.replicas * workload.gpus
    device = {0: "CPU", 1: "1 GPU"}.get(gpus, f"{gpus} GPUs")
    return f"{workload.role} x{workload.replicas * workload.processes} on {device}"
