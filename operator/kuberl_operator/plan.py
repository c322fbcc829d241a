"""From a job and what was observed of it, to all that should be done about it. Nothing here does I/O."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from kuberl.cluster import layout
from kuberl.cluster.api import Object
from kuberl.cluster.layout import ROLE_LABEL
from kuberl.errors import InputError
from kuberl.spec import manifest
from kuberl.spec.job import RLJob
from kuberl_operator import certificates, children, kueue, lifecycle, pending, pods, report, storage, ties
from kuberl_operator.observed import Observed, holds_resources, is_deleted, is_ready, owns, termination
from kuberl_operator.pending import PendingReason
from kuberl_operator.status import Images, Reason, Status, with_conditions

# How long a coordinator may wait for the trainer's step and checkpoint. Past this, the trainer replays instead.
CHECKPOINT_SECONDS = 900
# The coordinator tells the others to exit, which leaves their logs. Any that has not by then is deleted.
EXIT_WAIT = timedelta(seconds=5)


@dataclass(frozen=True)
class Settings:
    images: Images
    namespace: str  # the operator's own


@dataclass(frozen=True)
class Deletion:
    target: Object
    grace_seconds: int | None = None


@dataclass(frozen=True)
class Plan:
    """To be carried out in this order. The status comes first, since it names the pods."""

    status: Status
    events: list[report.Event]
    delete: list[Deletion]
    issue_certificates: bool = False
    apply: list[Object] = field(default_factory=list)
    create: list[Object] = field(default_factory=list)
    again_at: datetime | None = None  # when the plan changes even if nothing else does


def parse(job: Object) -> RLJob | str:
    """The job, or what is wrong with it. The API server cannot check every rule."""
    try:
        return manifest.from_cluster(job)
    except InputError as error:
        return str(error)


def plan(seen: Observed, job: RLJob | str, settings: Settings, now: datetime) -> Plan:
    before = Status.model_validate(seen.job.get("status", {}))
    status = report.with_progress(before.but(observed_generation=seen.job["metadata"]["generation"]), seen)
    if status.step > before.step:
        status = lifecycle.forgiven(status)
    status = lifecycle.revised(status, lifecycle.digest(job) if isinstance(job, str) else lifecycle.revision(job.spec))
    if not isinstance(job, str):
        status, job = lifecycle.autoscaled(status, job, seen.progress.wanted_rollouts if seen.progress else 0)
        status, job = kueue.with_default_queue(status, job, seen.pods)
    claims: dict[str, Object] = dict(seen.claims)
    if not isinstance(job, str) and (claim := storage.claim_to_make(job, claims)):
        claims[layout.run_claim(job)] = claim
    status = report.with_replicas(_decide(status, job, seen, claims, settings, now), seen)

    if status.finished or isinstance(job, str):
        ready = status.condition("Ready")
        assert ready
        status = with_conditions(status, status.phase, ready.reason, ready.message, now)
        return _after_the_end(status, list(report.events(before, status, seen)), seen, now)

    blocker = _blocker(job, seen, claims, status.step)
    refused = pending.of_refusal(seen.refusal) if seen.refusal else None
    unmade = [slot for slot in status.pods if not slot.created]
    held = {slot: start for slot in unmade if (start := lifecycle.start_of(slot, status)) and start > now}
    backing_off = next((pending.of_backoff(slot, status, start) for slot, start in held.items()), None)
    status = report.with_phase(status, job.spec, seen, blocker or refused or backing_off, now)
    events = list(report.events(before, status, seen))
    stop = list(_retired(status, seen, now))
    times = [
        lifecycle.deadline_of(status, job.spec),
        ties.next_decision(status, job.spec, seen.pods, now),
        *held.values(),
    ]
    again_at = min(filter(None, [*times, _next_look(status, seen, now)]), default=None)
    if blocker or not status.pods:
        return Plan(status, events, stop, again_at=again_at)

    stuck = [
        s.role for s in status.pods if (pending.of_pod(seen.pods[s.name], seen) if s.name in seen.pods else refused)
    ]
    around = children.wanted(seen.job, job.spec, settings.namespace, stuck, denies_egress=seen.denies_egress)
    wanted = {each["metadata"]["name"]: each for each in around}
    surplus = [each for name, each in seen.children.items() if name not in wanted and each["kind"] != "Secret"]
    # Further replicas wait for the group, or they could take the quota that it needs.
    everyone = not job.spec.queue_name or kueue.is_admitted(status, job.spec, seen.pods)
    group_has_room = not kueue.replaced_members(seen.job, status, seen.pods)
    return Plan(
        status,
        events,
        stop + [Deletion(each) for each in surplus if owns(seen.job, each)],
        issue_certificates=certificates.are_due(seen.job, seen.children, now),
        apply=[each for name, each in wanted.items() if not children.satisfies(seen.children.get(name), each)]
        + [claim for name, claim in claims.items() if name not in seen.claims],
        create=[
            pods.build(seen.job, job, slot, status, claims)
            for slot in unmade
            if slot not in held and (group_has_room if kueue.is_core(slot, job.spec) else everyone)
        ],
        again_at=again_at,
    )


def _decide(
    status: Status, job: RLJob | str, seen: Observed, claims: Mapping[str, Object], settings: Settings, now: datetime
) -> Status:
    if status.finished:
        return status
    if isinstance(job, str):
        return lifecycle.ended(status, Reason.INVALID_SPEC, job, now)
    # A job that has run has shown that its pods are valid, so it waits for whatever has changed around it.
    has_run = status.step > 0 or status.phase in ("Running", "Restarting")
    if seen.refusal and seen.refusal.blames_the_object and not has_run:
        return lifecycle.ended(status, Reason.INVALID_SPEC, seen.refusal.message, now)
    if problem := storage.problem(job, claims):
        return lifecycle.ended(status, Reason.STORAGE_UNUSABLE, problem, now)
    return lifecycle.advance(status, job.spec, seen, settings.images, now)


def _blocker(job: RLJob, seen: Observed, claims: Mapping[str, Object], step: int) -> PendingReason | None:
    for name, child in seen.children.items():
        if not owns(seen.job, child):
            return PendingReason(
                Reason.NAME_TAKEN, f"{child['kind']} {name} is not this job's; delete it, or rename the job"
            )
    awaited = storage.awaited(seen.job, job, claims, step)
    return PendingReason(Reason.VOLUME_UNBOUND, awaited) if awaited else None


def _retired(status: Status, seen: Observed, now: datetime) -> Iterator[Deletion]:
    """Pods that the status no longer names."""
    current = {slot.name for slot in status.pods}
    retired = {name: pod for name, pod in seen.pods.items() if name not in current}
    if not status.pods:
        # When all stop, the coordinator goes first, and has the trainer save before it does.
        for pod in retired.values():
            saving = pod["metadata"].get("deletionGracePeriodSeconds") == CHECKPOINT_SECONDS
            if pod["metadata"]["labels"].get(ROLE_LABEL) == "coordinator" and holds_resources(pod, now):
                if is_ready(pod):
                    yield Deletion(pod, CHECKPOINT_SECONDS)
                if is_ready(pod) or (saving and not termination(pod)):
                    return
    logs = {failure.pod for failure in (status.first_failure, status.last_restart) if failure and status.pods}
    for name, pod in retired.items():
        if not is_deleted(pod) and (holds_resources(pod, now) or name not in logs):
            yield Deletion(pod)


def _after_the_end(status: Status, events: list[report.Event], seen: Observed, now: datetime) -> Plan:
    assert status.completion_time
    ttl = seen.job["spec"].get("ttlSecondsAfterFinished")
    expiry = None if ttl is None else status.completion_time + timedelta(seconds=ttl)
    if expiry and now >= expiry:
        return Plan(status, events, [Deletion(seen.job)])
    running = [pod for pod in seen.pods.values() if holds_resources(pod, now) and not is_deleted(pod)]
    coordinators = [seen.pods.get(slot.name) for slot in status.pods if slot.role == "coordinator"]
    if running and any(pod and termination(pod) for pod in coordinators) and now < status.completion_time + EXIT_WAIT:
        return Plan(status, events, [], again_at=status.completion_time + EXIT_WAIT)
    return Plan(status, events, [Deletion(pod) for pod in running], again_at=expiry)


def _next_look(status: Status, seen: Observed, now: datetime) -> datetime | None:
    """Quotas, events and time are not watched, so a job that lacks a pod looks again, ever less often."""
    current = [seen.pods.get(slot.name) for slot in status.pods]
    if status.phase == "Suspended" or (current and all(map(is_ready, current))):
        return None
    # The scheduler and Kueue say all that they do in the pod, which is watched.
    is_up_to_them = all(pod and (is_ready(pod) or "nodeName" not in pod["spec"]) for pod in current)
    has_all_else = not seen.refusal and all(map(storage.is_bound, seen.claims.values()))
    if is_up_to_them and has_all_else and len(seen.pods) == len(current) > 0:
        return None
    ready = status.condition("Ready")
    assert ready
    since = max(
        ready.last_transition_time, status.last_restart.time if status.last_restart else ready.last_transition_time
    )
    ending = any(slot.name in seen.pods and termination(seen.pods[slot.name]) for slot in status.pods)
    return now + (EXIT_WAIT if ending else min(max((now - since) / 2, EXIT_WAIT), timedelta(minutes=5)))
