"""The roles that a job implies. Whoever starts a job starts from this description."""

from dataclasses import dataclass
from typing import Literal

from kuberl.spec.job import JobSpec
from kuberl.spec.services import Role
from kuberl.spec.tasks import Teacher

ROLES = ("coordinator", "trainer", "broadcast", "rollout", "teacher", "reward", "environment", "sandbox")
# Those of which any one replica will do, so that their number can change while the job runs.
ELASTIC = ROLES[3:]
# `kuberl run`, `eval` and `replay`.
Mode = Literal["train", "evaluate", "replay"]


@dataclass(frozen=True)
class Workload:
    role: str
    settings: Role
    replicas: int = 1
    gpus: int = 0  # per replica
    processes: int = 1  # per replica
    colocated: bool = False  # on the trainer's GPUs, and in its pod


def workloads(spec: JobSpec, mode: Mode = "train") -> list[Workload]:
    training = [
        Workload("trainer", spec.trainer, spec.trainer.replicas, spec.trainer.gpus, spec.trainer.ranks_per_replica),
        *(
            [Workload("broadcast", spec.broadcast, spec.broadcast.replicas, spec.broadcast.gpus)]
            if spec.generates
            else []
        ),
    ]
    scores = any(task.rewards for _, task, _ in spec.all_tasks())
    sandbox = spec.sandbox_in_use
    rollout = Workload("rollout", spec.rollout, spec.rollout.replicas, spec.rollout.gpus, 1, colocates(spec, mode))
    taught = spec.teacher.replicas * len(teachers(spec, mode))
    every = [
        Workload("coordinator", spec.coordinator),
        *([] if mode == "evaluate" else training),
        *([rollout] if spec.generates else []),
        *([Workload("teacher", spec.teacher, taught, spec.teacher.gpus)] if taught else []),
        *([Workload("reward", spec.reward, spec.reward.replicas, spec.reward.gpus)] if scores else []),
        *([Workload("environment", spec.environment, spec.environment.replicas)] if spec.interacts else []),
        *([Workload("sandbox", sandbox, sandbox.replicas)] if sandbox else []),
    ]
    return every[:2] if mode == "replay" else every


def teachers(spec: JobSpec, mode: Mode = "train") -> list[Teacher]:
    return [] if mode == "replay" else spec.teachers(evaluation_only=mode == "evaluate")


def teacher_of(spec: JobSpec, index: int, mode: Mode = "train") -> Teacher:
    """The role's replicas take the teachers in turn, so that scaling leaves each replica with the one it has."""
    every = teachers(spec, mode)
    return every[index % len(every)]


def colocates(spec: JobSpec, mode: Mode = "train") -> bool:
    return spec.rollout.colocate and mode == "train"


def pod_workloads(spec: JobSpec) -> list[Workload]:
    """Those that have pods of their own."""
    return [each for each in workloads(spec) if not each.colocated]


def gpus(spec: JobSpec, role: str) -> int:
    """Of one replica."""
    return sum(workload.gpus for workload in workloads(spec) if workload.role == role)


def total_gpus(spec: JobSpec, mode: Mode = "train") -> int:
    return sum(each.replicas * each.gpus for each in workloads(spec, mode) if not each.colocated)


def uses_run_folder(spec: JobSpec, role: str) -> bool:
    return role in ("coordinator", "trainer") or (role in ("broadcast", "rollout") and transport(spec) == "storage")


def transport(spec: JobSpec) -> str:
    if spec.broadcast.transport != "auto":
        return spec.broadcast.transport
    return "nccl" if spec.broadcast.gpus and spec.rollout.gpus else "gloo"


def serving_dtype(spec: JobSpec) -> str:
    return _dtype(spec, spec.rollout.gpus)


def compute_dtype(spec: JobSpec) -> str:
    return _dtype(spec, spec.trainer.gpus)


def _dtype(spec: JobSpec, gpus: int) -> str:
    if spec.model.dtype != "auto":
        return spec.model.dtype
    return "bfloat16" if gpus else "float32"
