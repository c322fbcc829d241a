"""Kueue admits the least that a job needs as one pod group, and each further replica by itself."""

from collections.abc import Mapping
from datetime import datetime

from kuberl.cluster.api import Object
from kuberl.spec.job import JobSpec, RLJob
from kuberl_operator.observed import condition, holds_resources, is_deleted, is_gated
from kuberl_operator.status import Slot, Status

_PREFIX = "kueue.x-k8s.io"
_QUEUE = f"{_PREFIX}/queue-name"
_GROUP = f"{_PREFIX}/pod-group-name"


def is_core(slot: Slot, spec: JobSpec) -> bool:
    least = len(spec.teachers()) if slot.role == "teacher" else 1
    return slot.role in ("trainer", "broadcast") or slot.index < least


def core(status: Status, spec: JobSpec) -> list[Slot]:
    return [slot for slot in status.pods if is_core(slot, spec)]


def queue_of(pod: Object) -> str | None:
    return dict[str, str](pod["metadata"].get("labels", {})).get(_QUEUE)


def with_default_queue(status: Status, job: RLJob, pods: Mapping[str, Object]) -> tuple[Status, RLJob]:
    """Kueue gives a LocalQueue named `default` every pod that names none, one at a time.

    Half a gang could then hold its GPUs for good, so the job starts again there as a group.
    """
    if job.spec.queue_name:
        return status, job
    taken = [
        slot
        for slot in status.pods
        if (pod := pods.get(slot.name)) and queue_of(pod) == "default" and not is_ignored(pod)
    ]
    if taken and not status.default_queue and status.phase in ("Pending", "Queued"):
        # A single pod is as good as a group.
        status = status.but(default_queue=True, pods=status.pods if len(status.pods) == 1 else [], start_time=None)
    if status.default_queue:
        job = job.model_copy(update={"spec": job.spec.model_copy(update={"queue_name": "default"})})
    return status, job


def _group(job: Object, status: Status) -> str:
    """A group that has ended cannot be joined again, so each start has its own."""
    return f"{job['metadata']['name']}-{job['metadata']['uid'][:5]}-{status.start}"


def marks(job: Object, spec: JobSpec, slot: Slot, status: Status) -> Object:
    if not spec.queue_name:
        return {}
    labels = {_QUEUE: spec.queue_name}
    annotations = {}
    if is_core(slot, spec):
        labels[_GROUP] = _group(job, status)
        annotations[f"{_PREFIX}/pod-group-total-count"] = str(len(core(status, spec)))
        # Else Kueue holds the quota and the pods of a stopped job, waiting for replacements.
        annotations[f"{_PREFIX}/retriable-in-group"] = "false"
    return {"metadata": {"labels": labels, "annotations": annotations}}


def is_admitted(status: Status, spec: JobSpec, pods: Mapping[str, Object]) -> bool:
    return any(slot.name in pods and not is_gated(pods[slot.name]) for slot in core(status, spec))


def has_lost_its_group(status: Status, spec: JobSpec, pods: Mapping[str, Object], lost: set[str]) -> bool:
    """Whether Kueue has stopped the group, or will take it for finished."""
    names = [slot.name for slot in core(status, spec)]
    left = [name for name in names if name in pods and name not in lost]
    return not left or any(name in pods and condition(pods[name], "TerminationTarget") for name in names)


def replaced_members(job: Object, status: Status, pods: Mapping[str, Object]) -> list[Object]:
    """Replaced pods that Kueue still counts in the group. Until they have failed, it deletes a newcomer as excess."""
    current = {slot.name for slot in status.pods}
    return [
        pod
        for name, pod in pods.items()
        if name not in current
        and pod["metadata"]["labels"].get(_GROUP) == _group(job, status)
        and pod.get("status", {}).get("phase") != "Failed"
        and ("nodeName" in pod["spec"] or not is_deleted(pod))
    ]


def is_stuck(job: Object, status: Status, pods: Mapping[str, Object], now: datetime) -> bool:
    """Whether a replaced pod will never fail, because it has succeeded or its node is lost."""
    return any(not holds_resources(pod, now) for pod in replaced_members(job, status, pods))


def is_ignored(pod: Object) -> bool:
    labels = pod["metadata"].get("labels", {})
    return _QUEUE in labels and f"{_PREFIX}/managed" not in labels
