"""The state of the job, which the main loop and the service share, and what follows from it. No I/O here."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from kuberl.coordinator.phases import LONG_STEP
from kuberl.mesh.members import Members
from kuberl.mesh.waiting import Changes
from kuberl.v1.coordinator_pb2 import JobStatus, Member, Sync, TrainerState


@dataclass
class JobState:
    needed: Sequence[str] = ()  # the other roles
    trains: bool = True
    on_policy: bool = True  # whether the training data is sampled, so that every version must be published
    broadcast_replicas: int = 1
    teachers: Set[str] = frozenset()

    # The main loop writes these.
    journalled: int = 0  # the last step in the journal
    recorded: int = 0  # the last step in metrics.jsonl
    last_step: int = 0  # as planned; the data may run out sooner
    final: bool = False  # no more steps will be journalled
    published: int | None = None  # the newest version that the replicas have been given
    admitting: bool = False  # whether groups can be drawn yet
    evaluation_owed: bool = False
    evaluating: bool = False
    overdue_phase: str | None = None
    reward_mean: float | None = None
    wanted_rollouts: int = 0
    rows_left_out: int = 0
    stopping: bool = False
    finished: bool = False  # the others should exit

    # The service, and the search for sandboxes, write these.
    members: Members = field(default_factory=Members)
    sandboxes: Sequence[Member] = ()
    trainer: TrainerState | None = None
    trainer_idle: bool = True
    failure: Exception | None = None  # for the main loop to raise

    changes: Changes = field(default_factory=Changes)
    news: bool = False  # whether the main loop should take another turn

    def wake_main_loop(self) -> None:
        self.news = True
        self.changes.notify()

    @property
    def broadcasts(self) -> list[Member]:
        """In the order of their parts. Empty unless all are there."""
        present = sorted(self.members.of("broadcast"), key=lambda member: (len(member.name), member.name))
        return present if len(present) == self.broadcast_replicas else []

    @property
    def syncs(self) -> list[Sync]:
        """The latest versions of which every part has gone to the replicas, oldest first."""
        first, *others = [list(member.syncs) for member in self.broadcasts] or [[]]
        by_version = [{sync.version: sync for sync in syncs} for syncs in others]
        joined = []
        for sync in first:
            if all(sync.version in syncs for syncs in by_version):
                parts = [sync, *(syncs[sync.version] for syncs in by_version)]
                seconds, size = max(part.seconds for part in parts), sum(part.bytes for part in parts)
                joined.append(Sync(version=sync.version, seconds=seconds, bytes=size, transport=sync.transport))
        return joined

    @property
    def trainer_stopping(self) -> bool:
        """A rank of an older gang does not count."""
        ranks = self.members.of("trainer")
        gangs = {rank.gang for rank in ranks if rank.rendezvous}
        return any(rank.stopping and rank.gang in gangs for rank in ranks)

    @property
    def trainer_caught_up(self) -> bool:
        return self.trainer is not None and self.trainer.version == self.journalled

    @property
    def complete(self) -> bool:
        exported = self.trainer is not None and self.trainer.exported and self.trainer_caught_up
        return self.final and not self.evaluation_owed and (exported or not self.trains)

    def serving(self, version: int) -> int:
        """How many rollout replicas have these weights, or newer ones."""
        replicas = self.members.of("rollout")
        return sum(replica.HasField("weights") and replica.weights.version >= version for replica in replicas)

    def absent(self) -> list[str]:
        """The roles that the job is waiting for. A trainer counts once it has asked for a command."""
        trainer = self.trainer and self.members.of("trainer")
        every_teacher = self.teachers <= {member.model for member in self.members.of("teacher")}
        known = {"sandbox": self.sandboxes, "trainer": trainer, "broadcast": self.broadcasts, "teacher": every_teacher}
        return [role for role in self.needed if not known.get(role, self.members.of(role))]

    def activity(self) -> str:
        if self.stopping or self.finished:
            return "stopping"
        if absent := self.absent():
            return f"waiting for {', '.join(absent)}"
        if self.trainer and self.trainer.version < self.recorded:
            return f"replaying step {self.trainer.version + 1}"
        if not self.admitting:
            return "sending weights"
        if self.evaluating:
            return f"evaluating step {self.journalled}"
        return "saving the model" if self.final and self.recorded == self.journalled else "training"

    def status(self) -> JobStatus:
        activity = self.activity()
        syncs = self.syncs
        return JobStatus(
            activity=LONG_STEP + self.overdue_phase if activity == "training" and self.overdue_phase else activity,
            step=self.recorded,
            steps=self.journalled if self.trains and self.final else self.last_step,
            reward_mean=self.reward_mean,
            transport=syncs[-1].transport if syncs else "",
            wanted_rollouts=self.wanted_rollouts,
            rows_left_out=self.rows_left_out,
        )
