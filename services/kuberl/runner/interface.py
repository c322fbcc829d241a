"""What the coordinator needs of an episode runner: run this group, and give back its episodes."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from kuberl.data.rows import Row
from kuberl.data.tasks import LoadedTask
from kuberl.episodes import Episode, GroupId
from kuberl.spec.job import JobSpec
from kuberl.v1.coordinator_pb2 import Member

EPISODE_PHASES = ("generation", "environment", "reward", "teacher")
# Is told how many episodes are in each phase, whenever that changes.
PhaseListener = Callable[[Counter[str]], None]


@dataclass(frozen=True)
class GroupRequest:
    place: str  # of its task in the manifest
    group: GroupId
    row: Row
    numbers: Sequence[int]  # of the episodes to run
    min_version: int  # the oldest weights that may sample them
    last_step: int  # for rewards that change over the run


@dataclass(frozen=True)
class Setup:
    """What stays the same for all groups."""

    spec: JobSpec
    tasks: Mapping[str, LoadedTask]  # by place


class Runner(Protocol):
    async def start(self) -> None: ...

    async def run(self, request: GroupRequest) -> list[Episode]:
        """In the order of `request.numbers`. An episode that could not be scored comes back with an error."""

    async def follow(self, members: Sequence[Member]) -> None:
        """Takes the job's members, each as of its latest heartbeat. Calls to any others move elsewhere."""

    def busy_replicas(self) -> set[str]:
        """The ids of the rollout replicas that have a request."""

    async def close(self) -> None: ...
