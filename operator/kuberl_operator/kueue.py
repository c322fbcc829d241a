"""Kueue admits the least that a job needs as one pod group, and each further replica by itself."""

from collections.abc import Mapping
from datetime import datetime

from kuberl.cluster.api import Object
from kuberl.spec.job import JobSpec
from kuberl_operator.observed import condition, holds_resources, is_deleted, is_gated
from kuberl_operator.status import Slot, Status

_PREFIX = "kueue.x-k8s.io"
_GROUP = f"{_PREFIX}/pod-group-name"


def is_core(slot: Slot) -> bool:
    return slot.role in ("trainer", "broadcast") or slot.index == 0


def _group(job: Object, status: Status) -> str:
    """A group that has ended cannot be joined again, so each start has its own."""
    return f"{job['metadata']['name']}-{job['metadata']['uid'][:5]}-{status.start}"


def marks(job: Object, spec: JobSpec, slot: Slot, status: Status) -> Object:
    if not spec.queue_name:
        return {}
    labels = {f"{_PREFIX}/queue-name": spec.queue_name}
    annotations = {}
    if is_core(slot):
        labels[_GROUP] = _group(job, status)
        annotations[f"{_PREFIX}/pod-group-total-count"] = str(sum(map(is_core, status.pods)))
        # Else Kueue holds the quota and the pods of a stopped job, waiting for replacements.
        annotations[f"{_PREFIX}/retriable-in-group"] = "false"
    return {"metadata": {"labels": labels, "annotations": annotations}}


def is_admitted(status: Status, pods: Mapping[str, Object]) -> bool:
    return any(slot.name in pods and not is_gated(pods[slot.name]) for slot in status.pods if is_core(slot))


def has_lost_its_group(status: Status, pods: Mapping[str, Object], lost: set[str]) -> bool:
    """Whether Kueue has stopped the group, or will take it for finished."""
    core = [slot.name for slot in status.pods if is_core(slot)]
    left = [name for name in core if name in pods and name not in lost]
    return not left or any(name in pods and condition(pods[name], "TerminationTarget") for name in core)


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
    return f"{_PREFIX}/queue-name" in labels and f"{_PREFIX}/managed" not in labels
