"""Why a job's pods are not running."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from kuberl.cluster.api import Object
from kuberl_operator import kueue, storage
from kuberl_operator.observed import Observed, Refusal, containers, is_deleted, is_gated, time_of, why_unscheduled
from kuberl_operator.status import Reason, Slot, Status

_IMAGE_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
# Events are costly to list, so a pod's are read only once it has been pending for this long.
PATIENCE = timedelta(seconds=10)


@dataclass(frozen=True)
class PendingReason:
    reason: Reason
    message: str


def of_refusal(refusal: Refusal) -> PendingReason:
    return PendingReason(Reason.QUOTA_EXCEEDED if " quota" in refusal.message else Reason.FORBIDDEN, refusal.message)


def of_backoff(slot: Slot, status: Status, until: datetime) -> PendingReason:
    lost = f"{slot.disruptions} disruptions" if until == slot.not_before else f"{status.failures} crashes"
    last = f"; the last: {status.last_restart.message}" if status.last_restart else ""
    return PendingReason(
        Reason.BACKING_OFF,
        f"{slot.role}-{slot.index} waits until {until:%H:%M:%S} UTC, after {lost} with no step between them{last}",
    )


def of_pod(pod: Object, seen: Observed) -> PendingReason | None:
    name = pod["metadata"]["name"]
    if is_gated(pod):
        queue = kueue.queue_of(pod)
        return PendingReason(
            Reason.QUEUED,
            f"{name} waits for admission"
            + (f" by queue {queue}; `kubectl describe workloads` says why" if queue else ""),
        )
    for container in containers(pod):
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason") in _IMAGE_REASONS:
            return PendingReason(Reason.IMAGE_PULL_FAILED, f"{name}: {waiting.get('message') or container['image']}")
        if waiting.get("reason") in ("CreateContainerConfigError", "CreateContainerError"):
            return PendingReason(Reason.POD_SETUP_FAILED, f"{name}: {waiting.get('message', '')}")
    if "nodeName" in pod["spec"]:
        return PendingReason(Reason.POD_SETUP_FAILED, f"{name}: {seen.notices[name]}") if name in seen.notices else None
    refused = why_unscheduled(pod)
    if "nvidia.com/gpu" in refused:
        return PendingReason(Reason.GPUS_UNAVAILABLE, f"{name}: {refused}")
    for claim in _claims_of(pod):
        unbound = claim in seen.claims and not storage.is_bound(seen.claims[claim])
        if unbound and ("volume" in refused.lower() or (claim in seen.notices and not refused)):
            cause = f"claim {claim} is not bound: {seen.notices.get(claim, refused).rstrip('. ')}."
            return PendingReason(Reason.VOLUME_UNBOUND, f"{cause} {storage.advice(claim, seen.claims[claim])}".strip())
    return PendingReason(Reason.UNSCHEDULABLE, f"{name}: {refused}") if refused else None


def needing_events(pods: list[Object], claims: list[Object], now: datetime) -> Iterator[Object]:
    """The objects whose events are worth reading: one pod that its node has not started, and unbound claims."""

    def is_old(thing: Object) -> bool:
        return now > time_of(thing["metadata"]["creationTimestamp"]) + PATIENCE and not is_deleted(thing)

    waiting = [pod for pod in pods if pod.get("status", {}).get("phase") == "Pending" and is_old(pod)]
    yield from [pod for pod in waiting if "nodeName" in pod["spec"]][:1]
    if waiting:
        yield from (claim for claim in claims if not storage.is_bound(claim))


def _claims_of(pod: Object) -> list[str]:
    volumes = pod["spec"].get("volumes", ())
    return [each["persistentVolumeClaim"]["claimName"] for each in volumes if "persistentVolumeClaim" in each]
