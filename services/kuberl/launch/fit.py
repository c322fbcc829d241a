"""A job fitted to this machine's GPUs and cores."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kuberl.memory.hardware import Hardware
from kuberl.spec import roles
from kuberl.spec.job import JobSpec
from kuberl.spec.services import Parallelism, Trainer

_GPU_ROLES = ("trainer", "broadcast", "rollout")


@dataclass(frozen=True)
class Fit:
    spec: JobSpec
    notes: list[str]


def fit(spec: JobSpec, gpus: int, cpu_cores: int, mode: roles.Mode = "train") -> Fit:
    """The job with roles that this many GPUs can hold. With one GPU, the trainer and a replica share it."""
    asked = roles.total_gpus(spec, mode)
    if asked <= gpus:
        unused = gpus and not asked
        return Fit(
            spec,
            ["This job asks for no GPU and runs on the CPU; set trainer.gpus and rollout.gpus to use one."]
            if unused
            else [],
        )
    if gpus and roles.colocates(spec, mode):
        return colocated(spec, gpus)
    settings = _with_fewer_roles_on_gpus(spec, gpus - (1 if mode == "evaluate" else 2), mode)
    trainer, rollout = settings["trainer"], settings["rollout"]
    rollout["colocate"] = roles.colocates(spec, mode)
    if not gpus:
        trainer.update(offload=None, compile=True)
        for role in (trainer, rollout):
            role.update(gpus=0, replicas=min(role["replicas"], cpu_cores) if role["gpus"] else role["replicas"])
    while roles.total_gpus(fitted := _with_layout(settings, spec.trainer.parallelism), mode) > gpus:
        if not _shrink(rollout, None if mode == "evaluate" else trainer):
            break
    return _explained(spec, fitted, gpus, mode)


def colocated(spec: JobSpec, gpus: int) -> Fit:
    """The job with its trainer on all of these GPUs that it can use, and its replicas taking turns with it."""
    settings = _with_fewer_roles_on_gpus(spec, gpus - 1, "train")
    teacher = settings["teacher"]
    left = gpus - len(spec.teachers()) * teacher["replicas"] * teacher["gpus"]
    ranks = min(max(spec.trainer.ranks, spec.rollout.replicas * spec.rollout.gpus), left)
    settings["trainer"].update(replicas=1, gpus=ranks, processes=None)
    settings["broadcast"]["replicas"] = 1
    rollout = settings["rollout"]
    rollout.update(colocate=True, staging="auto", autoscale=None, image=None, resources=None, podTemplate=None)
    rollout["env"] = [{"name": name, "value": value} for name, value in spec.rollout.plain_env.items()]
    while rollout["replicas"] * rollout["gpus"] > ranks:
        _shrink(rollout, None)
    fitted = _explained(spec, _with_layout(settings, spec.trainer.parallelism), gpus, "train")
    given = {
        "rollout.staging": spec.rollout.staging == "buckets",
        "rollout.autoscale": spec.rollout.autoscale is not None,
        "broadcast.replicas": spec.broadcast.replicas > 1,
        "algorithm.maxStaleness": spec.max_staleness > fitted.spec.max_staleness,
    }
    if dropped := [name for name in given if given[name]]:
        fitted.notes.append(f"While they take turns, these do not apply: {', '.join(dropped)}.")
    return fitted


def can_colocate(spec: JobSpec, gpus: int, mode: roles.Mode) -> bool:
    """Whether taking turns is another way to fit the job to too few GPUs."""
    too_few = 0 < gpus < roles.total_gpus(spec, mode)
    return too_few and mode == "train" and bool(spec.trainer.gpus and spec.rollout.gpus)


def _with_fewer_roles_on_gpus(spec: JobSpec, spare: int, mode: roles.Mode) -> dict[str, Any]:
    """Trainer and replicas keep theirs. So does one replica of each teacher, if the `spare` GPUs are enough."""
    settings = spec.model_dump()
    if spec.teacher.gpus:
        has_room = len(roles.teachers(spec, mode)) * spec.teacher.gpus <= spare
        settings["teacher"].update(replicas=1, gpus=spec.teacher.gpus if has_room else 0)
    broadcast = settings["broadcast"]
    broadcast.update(gpus=0, transport="auto" if broadcast["transport"] == "nccl" else broadcast["transport"])
    settings["reward"]["gpus"] = 0
    return settings


def _explained(spec: JobSpec, fitted: JobSpec, gpus: int, mode: roles.Mode) -> Fit:
    shown = (*_GPU_ROLES, "teacher", *(["reward"] if spec.reward.gpus else []))
    layout = "; ".join(describe(each) for each in roles.workloads(fitted, mode) if each.role in shown)
    sharing = ", sharing the GPU" if shares_a_gpu(fitted, gpus, mode) else ""
    sharing = ", taking turns with the trainer" if roles.colocates(fitted, mode) else sharing
    asked = roles.total_gpus(spec, mode)
    notes = [f"The job asks for {asked} GPUs and this machine has {gpus}, so it runs as: {layout}{sharing}."]
    if (left := fitted.trainer.parallelism) != spec.trainer.parallelism and mode != "evaluate":
        notes.append(f"With those ranks, trainer.parallelism is: {', '.join(f'{k} {v}' for k, v in left)}.")
    return Fit(fitted, notes)


def _with_layout(settings: dict[str, Any], asked: Parallelism) -> JobSpec:
    ranks = Trainer.model_validate(settings["trainer"] | {"parallelism": {}}).ranks
    return JobSpec.model_validate(settings | {"trainer": settings["trainer"] | {"parallelism": asked.within(ranks)}})


def shares_a_gpu(fitted: JobSpec, gpus: int, mode: roles.Mode) -> bool:
    return roles.total_gpus(fitted, mode) > gpus


def hardware(fitted: JobSpec, cards: Sequence[int], host_memory: int | None, mode: roles.Mode = "train") -> Hardware:
    """What each role gets of cards of these sizes, which are handed out in the order of the roles."""
    sizes = itertools.cycle(cards)
    smallest = {
        each.role: min(itertools.islice(cards if each.colocated else sizes, each.replicas * each.gpus), default=None)
        for each in roles.workloads(fitted, mode)
    }
    shared = shares_a_gpu(fitted, len(cards), mode)
    return Hardware(smallest.get("trainer"), smallest.get("rollout"), shared, host_memory, local=True)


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
