"""What a launcher does for a job that spans nodes: it finds room for each replica, and starts a keeper there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kuberl.spec import roles
from kuberl.spec.job import JobSpec


@dataclass(frozen=True)
class Replica:
    """Processes that share a node and its GPUs, as they would share a pod."""

    role: str
    index: int
    gpus: int
    processes: tuple[tuple[str, int], ...]  # each one's role and rank
    is_needed: bool = True  # for a step, which a further replica only speeds up

    @property
    def name(self) -> str:
        return f"{self.role}-{self.index}"


class Line(Protocol):
    """The way to one keeper."""

    async def ask(self, request: str) -> str:
        """Raises ConnectionError if the keeper is gone."""

    async def close(self) -> None: ...


class Launcher(Protocol):
    told_to_stop: bool  # by the cluster, which wants the nodes back

    def reserve(self, replicas: Sequence[Replica]) -> None:
        """Takes room for all of these, or raises InputError."""

    def release(self, replica: Replica) -> None: ...

    async def start_keeper(self, replica: Replica) -> Line:
        """Also after one was lost. It waits while the cluster has no node for the replica."""


def replica_of(spec: JobSpec, workload: roles.Workload, index: int) -> Replica:
    ranks = range(index * workload.processes, (index + 1) * workload.processes)
    guests = range(spec.rollout.replicas if workload.role == "trainer" and spec.rollout.colocate else 0)
    processes = (*((workload.role, rank) for rank in ranks), *(("rollout", rank) for rank in guests))
    needed = {"rollout": 1, "teacher": len(roles.teachers(spec))}.get(workload.role, workload.replicas)
    return Replica(workload.role, index, workload.gpus, processes, index < needed)


def replicas_of(spec: JobSpec) -> list[Replica]:
    return [replica_of(spec, each, index) for each in roles.pod_workloads(spec) for index in range(each.replicas)]
