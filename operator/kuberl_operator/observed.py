"""What a plan is made from, and how to read Kubernetes objects."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from kuberl.cluster.api import Object
from kuberl.cluster.layout import MAIN
from kuberl.v1.coordinator_pb2 import JobStatus


@dataclass(frozen=True)
class Refusal:
    """The API server's answer to the last plan, where it would not make an object."""

    code: int
    message: str

    @property
    def blames_the_object(self) -> bool:
        """An admission webhook or policy may answer with the same codes, and may change its mind."""
        return self.code in (400, 422) and not is_from_admission(self.message)


def is_from_admission(message: str) -> bool:
    return any(words in message for words in ("admission webhook", "calling webhook", "AdmissionPolicy"))


@dataclass(frozen=True)
class Observed:
    job: Object
    pods: Mapping[str, Object] = field(default_factory=dict)  # the job's own, by name
    children: Mapping[str, Object] = field(default_factory=dict)  # whatever bears a child's name, whoever owns it
    claims: Mapping[str, Object] = field(default_factory=dict)
    notices: Mapping[str, str] = field(default_factory=dict)  # the latest event of a stuck pod or claim, by its name
    progress: JobStatus | None = None
    refusal: Refusal | None = None
    denies_egress: bool = False  # the namespace has a default-deny policy


def owns(job: Object, thing: Object) -> bool:
    return any(owner["uid"] == job["metadata"]["uid"] for owner in thing["metadata"].get("ownerReferences", ()))


def time_of(text: str) -> datetime:
    return datetime.fromisoformat(text)


def condition(pod: Object, kind: str, value: str = "True") -> Object | None:
    conditions = pod.get("status", {}).get("conditions") or ()
    return next((each for each in conditions if each["type"] == kind and each["status"] == value), None)


def why_unscheduled(pod: Object) -> str:
    """In the scheduler's words. Empty if it has not refused the pod."""
    said = (condition(pod, "PodScheduled", "False") or {}).get("message", "")
    # What follows says only that the scheduler's last resorts did not help.
    return str(re.split(" no new claims to deallocate| preemption:", said)[0])


def containers(pod: Object) -> list[Object]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def termination(pod: Object) -> Object | None:
    """How our container ended. A sidecar can keep the pod's own phase at Running."""
    return next((each["state"].get("terminated") for each in containers(pod) if each["name"] == MAIN), None)


def is_deleted(thing: Object) -> bool:
    return "deletionTimestamp" in thing["metadata"]


def is_ready(pod: Object | None) -> bool:
    return pod is not None and not is_deleted(pod) and condition(pod, "Ready") is not None


def is_gated(pod: Object) -> bool:
    return bool(pod["spec"].get("schedulingGates"))


def is_placed(pod: Object) -> bool:
    """Whether it has a node, and has not ended there."""
    return "nodeName" in pod["spec"] and pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")


def holds_resources(pod: Object, now: datetime) -> bool:
    if pod.get("status", {}).get("phase") in ("Succeeded", "Failed"):
        return False
    if not is_deleted(pod):
        return True
    # A lost node never confirms the end. Should such a pod come back, incarnation numbers shut it out.
    overdue = now > time_of(pod["metadata"]["deletionTimestamp"]) + timedelta(seconds=30)
    return "nodeName" in pod["spec"] and not overdue
