"""What a job's status and events say to people."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from google.protobuf import json_format

from kuberl.cluster.layout import JOB_LABEL, ROLE_LABEL
from kuberl.spec import roles
from kuberl.spec.job import JobSpec
from kuberl.v1.coordinator_pb2 import JobStatus
from kuberl_operator import checking, kueue, pending
from kuberl_operator.failures import has_completed
from kuberl_operator.observed import Observed, holds_resources, is_ready, termination
from kuberl_operator.pending import PendingReason
from kuberl_operator.status import Phase, Reason, Status, with_conditions

_CALM = (
    Reason.RUNNING,
    Reason.CHECKING,
    Reason.STARTING,
    Reason.QUEUED,
    Reason.STOPPING,
    Reason.SUSPENDED,
    Reason.COMPLETE,
)


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warns: bool = False


def with_progress(status: Status, seen: Observed) -> Status:
    """From the running coordinator, or from the termination message of one that has ended."""
    reports = [seen.progress] if seen.progress and seen.progress.steps else []
    for pod in seen.pods.values():
        if pod["metadata"]["labels"].get(ROLE_LABEL) == "coordinator" and (ended := termination(pod)):
            with contextlib.suppress(json_format.ParseError):
                last = json_format.Parse(ended.get("message", ""), JobStatus(), ignore_unknown_fields=True)
                reports += [last] if last.step > status.step else []
    if (report := max(reports, key=lambda each: each.step, default=None)) is None:
        return status
    return status.but(
        step=report.step,
        steps=report.steps,
        reward=float(f"{report.reward_mean:.4g}") if report.HasField("reward_mean") else None,
        transport=report.transport or status.transport,
    )


def with_replicas(status: Status, seen: Observed) -> Status:
    rollout = seen.job["spec"].get("rollout", {})
    role, in_a_pod = ("trainer", rollout.get("replicas", 1)) if rollout.get("colocate") else ("rollout", 1)
    ready = sum(is_ready(seen.pods.get(slot.name)) for slot in status.pods if slot.role == role)
    selector = f"{JOB_LABEL}={seen.job['metadata']['name']},{ROLE_LABEL}={role}"
    return status.but(rollouts=ready * in_a_pod, selector=selector)


def with_phase(status: Status, spec: JobSpec, seen: Observed, why: PendingReason | None, now: datetime) -> Status:
    """For a job that has not finished. `why` is what keeps its pods from being made."""
    return with_conditions(status, *_phase(status, spec, seen, why, now), now)


def _phase(
    status: Status, spec: JobSpec, seen: Observed, why: PendingReason | None, now: datetime
) -> tuple[Phase, Reason, str]:
    if not status.pods:
        if any(holds_resources(pod, now) for pod in seen.pods.values()):
            return (
                "Stopping",
                Reason.STOPPING,
                "stopping its pods, to " + ("suspend" if spec.suspend else "start again"),
            )
        return "Suspended", Reason.SUSPENDED, f"suspended after step {status.step}"
    # The trainer's first, since the others may only be waiting for its node.
    slots = sorted(status.pods, key=lambda slot: slot.role != "trainer")
    # One that has exited 0 was told that the job is over, so it does not count as missing.
    waiting = [slot for slot in slots if not (is_ready(pod := seen.pods.get(slot.name)) or has_completed(pod))]
    stuck = (pending.of_pod(seen.pods[slot.name], seen) for slot in waiting if slot.name in seen.pods)
    why = why or next(filter(None, stuck), None)
    # Any one replica will do, but the job needs all pods of the trainer and of broadcast.
    absent = [
        each.role
        for each in roles.pod_workloads(spec)
        if sum(slot.role == each.role for slot in waiting) >= (each.replicas if each.role in roles.ELASTIC else 1)
    ]
    if not absent and not checking.is_checking(status):
        activity = seen.progress.activity if seen.progress else "running"
        return "Running", Reason.RUNNING, f"{activity}; {why.message}" if why else activity
    if why and why.reason is Reason.QUEUED:
        return "Queued", why.reason, why.message
    phase: Phase = "Restarting" if status.phase in ("Running", "Restarting") else "Pending"
    if why:
        return phase, why.reason, why.message
    if checking.is_checking(status):
        return phase, Reason.CHECKING, "checking the job before it takes any GPU"
    return phase, Reason.STARTING, f"waiting for {', '.join(absent)}"


def events(before: Status, after: Status, seen: Observed) -> Iterator[Event]:
    if after.restarts > before.restarts and (failure := after.last_restart):
        yield Event(Reason.RESTARTING, f"{failure.pod}: {failure.reason}: {failure.message}", warns=True)
    if before.phase == "Suspended" and after.phase != "Suspended":
        yield Event(Reason.RESUMED, f"going on from step {after.step}")
    was, now = (sum(slot.role == "rollout" for slot in status.pods) for status in (before, after))
    if was and now and was != now:
        yield Event(Reason.SCALED, f"from {was} to {now} rollout replicas")
    new = {slot.name for slot in after.pods if slot.created} - {slot.name for slot in before.pods if slot.created}
    if any(
        slot.role == "coordinator" and slot.name in new and kueue.is_ignored(seen.pods[slot.name])
        for slot in after.pods
    ):
        yield Event(Reason.NOT_QUEUED, "queueName has no effect: Kueue does not manage this namespace's pods", True)
    old, ready = before.condition("Ready"), after.condition("Ready")
    if ready and (old is None or old.reason != ready.reason):
        yield Event(ready.reason, ready.message, warns=ready.reason not in _CALM)
