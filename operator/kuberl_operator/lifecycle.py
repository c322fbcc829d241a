"""A job's life as a pure function: which pods it should have now, or how it has ended."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from kuberl import restarts
from kuberl.cluster.layout import CHECK
from kuberl.spec import roles
from kuberl.spec.job import JobSpec, RLJob
from kuberl_operator import checking, failures, kueue, pending, ties
from kuberl_operator.observed import Observed, holds_resources
from kuberl_operator.status import Autoscaled, Images, Phase, PodFailure, Reason, Slot, Status, with_conditions

_MESSAGE_LIMIT = 4000
# An older CRD wrote these into every job. Such a job must keep its revision, or an upgrade would restart it.
_FORMER_DEFAULTS = {
    ("training", "maxTokensPerMicroBatch"): 4096,
    ("training", "gradientCheckpointing"): False,
    ("trainer", "offload"): False,
}


def revision(spec: JobSpec) -> str:
    """Leaves out what can change under running pods, and defaults, to which a later version may add."""
    settings = spec.model_dump(exclude_defaults=True)
    for key in ("suspend", "backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished"):
        settings.pop(key, None)
    for role in roles.ELASTIC:
        if not (role == "rollout" and spec.rollout.colocate):  # those start with the trainer's pod
            settings.get(role, {}).pop("replicas", None)
    unset = []
    for (section, key), value in _FORMER_DEFAULTS.items():
        if key not in settings.get(section, {}):
            unset.append(key)
        elif settings[section][key] == value:
            del settings[section][key]
    return digest([{key: value for key, value in settings.items() if value != {}}, spec.sandbox_in_use is None, *unset])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def revised(status: Status, to: str) -> Status:
    """Other settings stop every pod, and reopen a job that had finished."""
    if status.revision == to:
        return status
    if status.finished:
        status = status.but(completion_time=None, start_time=None, failures=0, first_failure=None)
    return status.but(revision=to, pods=[], needs=None, default_queue=False)


def forgiven(status: Status) -> Status:
    """After a step. The job makes progress, so what it lost before that no longer counts."""
    return status.but(failures=0, pods=[slot.but(disruptions=0) for slot in status.pods])


def autoscaled(status: Status, job: RLJob, wanted: int) -> tuple[Status, RLJob]:
    """The job with the replicas that its coordinator has asked for. The spec is the user's, and is never written."""
    rollout = job.spec.rollout
    chosen = Autoscaled(replicas=wanted, in_place_of=rollout.replicas) if wanted else status.autoscaled
    if rollout.autoscale is None or chosen is None or chosen.in_place_of != rollout.replicas:
        return status.but(autoscaled=None), job
    replicas = min(max(chosen.replicas, rollout.autoscale.min_replicas), rollout.autoscale.max_replicas)
    spec = job.spec.model_copy(update={"rollout": rollout.model_copy(update={"replicas": replicas})})
    return status.but(autoscaled=chosen), job.model_copy(update={"spec": spec})


def ended(status: Status, reason: Reason, message: str, now: datetime) -> Status:
    phase: Phase = "Complete" if reason is Reason.COMPLETE else "Failed"
    return with_conditions(status.but(completion_time=now), phase, reason, message[:_MESSAGE_LIMIT], now)


def advance(status: Status, spec: JobSpec, seen: Observed, images: Images, now: datetime) -> Status:
    if any(slot.role == "coordinator" and failures.has_completed(seen.pods.get(slot.name)) for slot in status.pods):
        return ended(status, Reason.COMPLETE, f"trained {status.step} steps", now)
    if (needs := checking.result(status, seen.pods)) is not None:
        # The job now queues again, and that time does not count.
        status = status.but(needs=needs, pods=[], failures=0, start_time=None if spec.queue_name else status.start_time)
    failed = list(failures.judged(status, seen.pods, spec.backoff_limit, now))
    for _, verdict, failure in failed:
        if verdict.action == "fail":
            status = status.but(first_failure=_first(status, failure))
            return ended(status, Reason(failure.reason), failure.message, now)
    if spec.suspend:
        return status.but(pods=[], start_time=None)
    if (deadline := deadline_of(status, spec)) and now >= deadline:
        message = f"it has run for its activeDeadlineSeconds ({spec.active_deadline_seconds})"
        return ended(status, Reason.DEADLINE_EXCEEDED, message, now)
    for _, verdict, failure in failed:
        if verdict.crashes > status.failures:
            status = status.but(failures=verdict.crashes, first_failure=_first(status, failure))
        if verdict.action == "give up":
            message = f"crash {status.failures} is over backoffLimit ({spec.backoff_limit})"
            return ended(status, Reason.BACKOFF_LIMIT_EXCEEDED, f"{message}; {failure.pod}: {failure.message}", now)
    if spec.queue_name and (problem := ties.kept_apart(status, spec, seen.pods, now)):
        return ended(status, Reason.STORAGE_UNUSABLE, problem, now)
    if not failed and (stranded := ties.stranded(status, spec, seen.pods, now)):
        failed, status = [stranded], status.but(placement=status.attempt + 1)
    status = _without(status, spec, seen, failed, images)
    if spec.queue_name and kueue.is_stuck(seen.job, status, seen.pods, now):
        status = status.but(pods=[])
    return _with_slots(status, spec, seen, _successors(failed, now), images, now)


def _first(status: Status, failure: PodFailure) -> PodFailure:
    return status.first_failure if status.failures and status.first_failure else failure


def _successors(failed: Sequence[failures.Judged], now: datetime) -> dict[tuple[str, int], Slot]:
    """What each lost place hands to its next pod. One that is disrupted again and again waits ever longer."""
    successors = {}
    for slots, verdict, _ in failed:
        for slot in slots:
            disruptions = slot.disruptions + verdict.blamed.disrupted
            wait = restarts.backoff_seconds(disruptions) if verdict.blamed.disrupted else 0
            not_before = now + timedelta(seconds=wait) if wait else None
            successors[slot.role, slot.index] = slot.but(created=False, disruptions=disruptions, not_before=not_before)
    return successors


def start_of(slot: Slot, status: Status) -> datetime | None:
    """The earliest time at which its pod may be made, if it has to wait."""
    return max(filter(None, [slot.not_before, _backoff_end(status)]), default=None)


def _backoff_end(status: Status) -> datetime | None:
    last = status.last_restart
    if (
        last
        and last.reason in (Reason.CRASHED, Reason.OOM_KILLED)
        and (wait := restarts.backoff_seconds(status.failures))
    ):
        return last.time + timedelta(seconds=wait)
    return None


def deadline_of(status: Status, spec: JobSpec) -> datetime | None:
    if status.start_time is None or spec.active_deadline_seconds is None:
        return None
    return status.start_time + timedelta(seconds=spec.active_deadline_seconds)


def _without(
    status: Status, spec: JobSpec, seen: Observed, failed: Sequence[failures.Judged], images: Images
) -> Status:
    gone = {slot.name for each in failed for slot in each.slots}
    if failed:
        status = status.but(last_restart=failed[0].failure)
        if spec.queue_name and kueue.has_lost_its_group(status, spec, seen.pods, gone):
            return status.but(pods=[], restarts=status.restarts + 1)
    if status.images != images:
        # An upgrade of the chart may be the fix for an image that cannot be pulled.
        waits = [pending.of_pod(seen.pods[slot.name], seen) for slot in status.pods if slot.name in seen.pods]
        if any(each and each.reason is Reason.IMAGE_PULL_FAILED for each in waits):
            return status.but(pods=[])
    return status.but(
        pods=[slot for slot in status.pods if slot.name not in gone], restarts=status.restarts + len(failed)
    )


def _with_slots(
    status: Status,
    spec: JobSpec,
    seen: Observed,
    successors: Mapping[tuple[str, int], Slot],
    images: Images,
    now: datetime,
) -> Status:
    """Names a pod for every place that lacks one, and forgets those past the number of replicas."""
    attempt = status.attempt + 1
    if not status.pods:
        if any(holds_resources(pod, now) for pod in seen.pods.values()):
            return status
        status = status.but(images=images, start=attempt, placement=attempt)
    names = seen.job["metadata"]
    known = {(slot.role, slot.index): slot for slot in status.pods}
    suffix = digest([names["uid"], attempt])[:5]
    places = [(each.role, index) for each in roles.pod_workloads(spec) for index in range(each.replicas)]
    if checking.is_due(status, spec, seen.claims):
        places = [(CHECK, 0)]

    def named(role: str, index: int) -> Slot:
        slot = successors.get((role, index)) or Slot(name="", role=role, index=index)
        return slot.but(name=f"{names['name']}-{role}-{index}-{suffix}")

    slots = [known.get(place) or named(*place) for place in places]
    status = status.but(
        pods=[slot.but(created=True) if slot.name in seen.pods else slot for slot in slots],
        attempt=status.attempt if known.keys() >= set(places) else attempt,
    )
    started = not spec.queue_name or kueue.is_admitted(status, spec, seen.pods)
    return status.but(start_time=now) if started and status.start_time is None else status
