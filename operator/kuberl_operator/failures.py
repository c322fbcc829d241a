"""Reads how pods have ended, and puts that to the restart policy."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from kuberl import restarts
from kuberl.cluster.api import Object
from kuberl.restarts import Exit, Verdict
from kuberl.text import printable
from kuberl_operator.observed import condition, containers, is_deleted, termination, time_of
from kuberl_operator.status import PodFailure, Reason, Slot, Status

# A service exits 0 when told that the job is over, shortly before the coordinator does.
EARLY_EXIT_WAIT = timedelta(seconds=30)


class Judged(NamedTuple):
    slots: list[Slot]  # the pods that restart together
    verdict: Verdict
    failure: PodFailure


def has_completed(pod: Object | None) -> bool:
    ended = termination(pod) if pod else None
    return ended is not None and ended["exitCode"] == 0


def judged(status: Status, pods: Mapping[str, Object], backoff_limit: int, now: datetime) -> Iterator[Judged]:
    gang = [slot for slot in status.pods if slot.role == "trainer"]
    crashes = status.failures
    for slots in [gang, *([slot] for slot in status.pods if slot.role != "trainer")]:
        ended = dict(found for slot in slots if (found := _end_of(slot, pods.get(slot.name), now)))
        if verdict := restarts.judge(list(ended), len(slots) - len(ended), crashes, backoff_limit):
            crashes = verdict.crashes
            yield Judged(slots, verdict, ended[verdict.blamed])


def _end_of(slot: Slot, pod: Object | None, now: datetime) -> tuple[Exit, PodFailure] | None:
    def without_status(reason: Reason, message: str) -> tuple[Exit, PodFailure]:
        failure = PodFailure(pod=slot.name, reason=reason, message=printable(message), time=now)
        return Exit(slot.name, disrupted=reason is not Reason.CRASHED), failure

    if pod is None:
        return without_status(Reason.DELETED, "it was deleted") if slot.created else None
    if disruption := condition(pod, "DisruptionTarget") or condition(pod, "TerminationTarget"):
        return without_status(Reason.DISRUPTED, f"{disruption.get('reason')}: {disruption.get('message', '')}")
    if is_deleted(pod):
        return without_status(Reason.DELETED, "it was deleted")
    status = pod.get("status", {})
    if status.get("phase") == "Failed" and status.get("reason"):
        said = status.get("message", "")
        # The kubelet also fails a pod that passes its own limits, and that is the pod's doing.
        cause = Reason.DISRUPTED if said.startswith("Pod was rejected") else Reason.CRASHED
        return without_status(cause, f"{status['reason']}: {said}")
    if ended := termination(pod):
        return _exit_of(slot.name, ended, now)
    if status.get("phase") == "Failed":
        failed = [each["name"] for each in containers(pod) if each["state"].get("terminated", {}).get("exitCode")]
        return without_status(Reason.CRASHED, f"its container {', '.join(failed)} failed")
    return None


def _exit_of(name: str, ended: Object, now: datetime) -> tuple[Exit, PodFailure] | None:
    code = ended["exitCode"]
    finished = time_of(ended["finishedAt"]) if ended.get("finishedAt") else now
    if code == 0 and now < finished + EARLY_EXIT_WAIT:
        return None
    out_of_memory = ended.get("reason") == "OOMKilled"
    said = "" if out_of_memory else ended.get("message", "").strip()
    found = Exit(name, code, said, (now - finished).total_seconds())
    if out_of_memory:
        reason, message = Reason.OOM_KILLED, "it ran out of memory; raise the role's resources.limits.memory"
    elif said and (found.is_fatal or not said.startswith("{")):  # a coordinator leaves its status there, as JSON
        reason, message = Reason(found.cause), said
    else:
        reason, message = Reason.CRASHED, f"it ended with status {code}"
    return found, PodFailure(pod=name, reason=reason, message=printable(message), time=finished, exit_code=code)
