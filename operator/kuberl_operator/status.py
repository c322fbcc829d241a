"""An RLJob's status. It is all that the operator remembers, and its CRD schema is generated from here."""

from datetime import datetime
from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

ConditionType = Literal["Ready", "Suspended", "Complete", "Failed"]
Phase = Literal["Queued", "Pending", "Running", "Restarting", "Stopping", "Suspended", "Complete", "Failed"]


class Reason(StrEnum):
    """The reasons of conditions and events: a public vocabulary."""

    RUNNING = "Running"
    STARTING = "Starting"
    CHECKING = "Checking"
    QUEUED = "Queued"
    STOPPING = "Stopping"
    SUSPENDED = "Suspended"
    COMPLETE = "Complete"
    RESTARTING = "Restarting"
    RESUMED = "Resumed"
    SCALED = "Scaled"
    NOT_QUEUED = "NotQueued"
    # Why a pod cannot start. The job waits for these to be mended.
    IMAGE_PULL_FAILED = "ImagePullFailed"
    QUOTA_EXCEEDED = "QuotaExceeded"
    GPUS_UNAVAILABLE = "GPUsUnavailable"
    UNSCHEDULABLE = "Unschedulable"
    VOLUME_UNBOUND = "VolumeUnbound"
    POD_SETUP_FAILED = "PodSetupFailed"
    FORBIDDEN = "Forbidden"
    NAME_TAKEN = "NameTaken"
    BACKING_OFF = "BackingOff"
    # Why a pod was lost.
    DELETED = "Deleted"
    DISRUPTED = "Disrupted"
    OOM_KILLED = "OOMKilled"
    CRASHED = "Crashed"
    # Why the job failed.
    INVALID_SPEC = "InvalidSpec"
    INVALID_INPUT = "InvalidInput"
    STORAGE_UNUSABLE = "StorageUnusable"
    JOB_ERROR = "JobError"
    BACKOFF_LIMIT_EXCEEDED = "BackoffLimitExceeded"
    DEADLINE_EXCEEDED = "DeadlineExceeded"


class _Part(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
    )

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Condition(_Part):
    type: ConditionType
    """Ready, Suspended, Complete or Failed."""
    status: Literal["True", "False"]
    """Whether it holds."""
    reason: str
    """Why, in one word."""
    message: str = ""
    """Why, for people."""
    last_transition_time: datetime
    """When `status` last changed."""
    observed_generation: int = 0
    """The generation that this describes."""


class PodFailure(_Part):
    pod: str
    """The pod. One that crashed is kept for its logs while it is named here."""
    reason: str
    """Why it was lost, in one word."""
    message: str
    """Why, for people."""
    time: datetime
    """When."""
    exit_code: int | None = None
    """Its exit status, if it had ended."""
    log_tail: str | None = None
    """The end of its log."""


class Slot(_Part):
    name: str
    """The pod's name."""
    role: str
    """Its role."""
    index: int
    """Its number within the role."""
    created: bool = False
    """Whether the pod has been seen, so that its absence means that it was deleted."""
    disruptions: int = 0
    """How often the cluster has taken this place's pod since the last step."""
    not_before: datetime | None = None
    """After several of those, when the pod may be made."""


class Needs(_Part):
    role: str
    """A role."""
    memory: int = Field(ge=0)
    """The bytes of memory that one of its pods needs, by the memory plan."""
    disk: int = Field(ge=0)
    """The bytes that the pod downloads."""


class Images(_Part):
    cpu: str = ""
    """For roles without GPUs."""
    cuda: str = ""
    """For roles with GPUs."""
    sglang: str = ""
    """For pods that run SGLang."""


class Autoscaled(_Part):
    replicas: int
    """The number that the job last asked for."""
    in_place_of: int
    """What `spec.rollout.replicas` was then. Once that changes, it stands again."""


class Status(_Part):
    observed_generation: int = 0
    """The generation that this status describes."""
    phase: Phase = "Pending"
    """A summary of the conditions."""
    message: str = ""
    """What the job is doing, or why it is not."""
    conditions: list[Condition] = Field(default_factory=list)
    """Ready, Suspended, Complete and Failed."""
    start_time: datetime | None = None
    """When the job started or was last resumed. Time in a queue before that does not count."""
    completion_time: datetime | None = None
    """When it completed or failed."""
    step: int = 0
    """The last finished step."""
    steps: int | None = None
    """How many there will be."""
    reward: float | None = None
    """The mean reward of the last step, to four figures."""
    transport: str | None = None
    """How the last weights reached the replicas."""
    rollouts: int = 0
    """Rollout pods that are ready."""
    autoscaled: Autoscaled | None = None
    """The rollout replicas that `rollout.autoscale` has chosen."""
    selector: str = ""
    """Selects the rollout pods, for the scale subresource."""
    restarts: int = 0
    """Lost pods that were replaced. The trainer's pods together are one."""
    failures: int = 0
    """Crashes since the last step, which count against `backoffLimit`."""
    first_failure: PodFailure | None = None
    """The first of the latest crashes that came with no step between them, or the error that ended the job."""
    last_restart: PodFailure | None = None
    """The cause of the latest restart."""
    pods: list[Slot] = Field(default_factory=list)
    """The pods that the job should have. Any other is stopped."""
    images: Images = Images()
    """The chart's images when the pods started, so that an upgrade does not change a running job."""
    revision: str = ""
    """A digest of the settings that a pod reads. When it changes, all pods start again."""
    attempt: int = 0
    """Rises whenever pods are named."""
    start: int = 0
    """The attempt at which all pods last started together."""
    placement: int = 0
    """The attempt at which the pods that share a ReadWriteOnce claim last chose their node."""
    needs: list[Needs] | None = None
    """For a job with GPUs: what its check found. Unset until that has passed."""
    default_queue: bool = False
    """Whether Kueue puts this namespace's pods in its `default` queue, so that the job queues there as a group."""

    @property
    def finished(self) -> bool:
        return self.completion_time is not None

    def condition(self, kind: ConditionType) -> Condition | None:
        return next((each for each in self.conditions if each.type == kind), None)

    def json_value(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


def with_conditions(status: Status, phase: Phase, reason: str, message: str, now: datetime) -> Status:
    """Each condition holds in one phase. Ready, which is what people look at, always says why."""
    holds_in: dict[ConditionType, Phase] = {
        "Ready": "Running",
        "Suspended": "Suspended",
        "Complete": "Complete",
        "Failed": "Failed",
    }
    conditions = []
    for kind, its_phase in holds_in.items():
        value: Literal["True", "False"] = "True" if phase == its_phase else "False"
        old = status.condition(kind)
        explains = phase == its_phase or kind == "Ready"
        conditions.append(
            Condition(
                type=kind,
                status=value,
                reason=reason if explains else f"Not{kind}",
                message=message if explains else "",
                last_transition_time=old.last_transition_time if old and old.status == value else now,
                observed_generation=status.observed_generation,
            )
        )
    return status.but(phase=phase, message=message, conditions=conditions)
