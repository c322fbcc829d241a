"""A job fitted to this machine's GPUs and cores."""

from dataclasses import dataclass
from typing import Any

from kuberl.spec import roles
from kuberl.spec.job import JobSpec

# vLLM's share of a GPU that it has in common with the trainer.
_SHARED_GPU_FRACTION = 0.3
_GPU_ROLES = ("trainer", "broadcast", "rollout")


@dataclass(frozen=True)
class Fit:
    spec: JobSpec
    notes: list[str]


def fit(spec: JobSpec, gpus: int, cpu_cores: int, mode: roles.Mode = "train") -> Fit:
    """The job with roles that this many GPUs can hold. With one GPU, the trainer and a replica share it."""

    def wanted(candidate: JobSpec) -> int:
        return sum(each.replicas * each.gpus for each in roles.workloads(candidate, mode))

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
        if not _shrink(rollout, None if mode == "evaluate" else trainer):
            rollout["engineArgs"] = (
                {}
                if rollout["engine"] == "transformers"
                else {**rollout["engineArgs"], "gpu_memory_utilization": _SHARED_GPU_FRACTION}
            )
            fitted = JobSpec.model_validate(settings)
            break
    shown = (*_GPU_ROLES, "reward") if spec.reward.gpus else _GPU_ROLES
    layout = "; ".join(describe(each) for each in roles.workloads(fitted, mode) if each.role in shown)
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
