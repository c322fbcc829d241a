"""Whether a pod is lost, and whose fault that is."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from kuberl.cluster.api import Object
from kuberl.errors import CRASHED, InputError, JobError
from kuberl.text import printable
from kuberl_operator.observed import condition, containers, is_deleted, termination, time_of
from kuberl_operator.status import Loss, Reason, Slot

FATAL = (Reason.INVALID_INPUT, Reason.JOB_ERROR)
COUNTED = (Reason.OOM_KILLED, Reason.CRASHED)

# How long a gang's other pods get to report, once one has crashed.
GANG_WAIT = timedelta(seconds=5)
# A service exits 0 when told that the job is over, shortly before the coordinator does.
EARLY_EXIT_WAIT = timedelta(seconds=30)


def has_completed(pod: Object | None) -> bool:
    ended = termination(pod) if pod else None
    return ended is not None and ended["exitCode"] == 0


def loss_of(slot: Slot, pod: Object | None, now: datetime) -> Loss | None:
    def loss(reason: Reason, message: str) -> Loss:
        return Loss(pod=slot.name, reason=reason, message=printable(message), time=now)

    if pod is None:
        return loss(Reason.DELETED, "it was deleted") if slot.created else None
    if disruption := condition(pod, "DisruptionTarget") or condition(pod, "TerminationTarget"):
        return loss(Reason.DISRUPTED, f"{disruption.get('reason')}: {disruption.get('message', '')}")
    if is_deleted(pod):
        return loss(Reason.DELETED, "it was deleted")
    status = pod.get("status", {})
    if status.get("phase") == "Failed" and status.get("reason"):
        return loss(Reason.CRASHED, f"{status['reason']}: {status.get('message', '')}")
    if ended := termination(pod):
        finished = time_of(ended["finishedAt"]) if ended.get("finishedAt") else now
        if ended["exitCode"] == 0 and now < finished + EARLY_EXIT_WAIT:
            return None
        return loss(*_cause(ended)).but(exit_code=ended["exitCode"], time=finished)
    if status.get("phase") == "Failed":
        failed = [each["name"] for each in containers(pod) if each["state"].get("terminated", {}).get("exitCode")]
        return loss(Reason.CRASHED, f"its container {', '.join(failed)} failed")
    return None


def _cause(ended: Object) -> tuple[Reason, str]:
    code, said = ended["exitCode"], ended.get("message", "").strip()
    if ended.get("reason") == "OOMKilled":
        return Reason.OOM_KILLED, "it ran out of memory; raise the role's resources.limits.memory"
    # Python and argparse use these statuses too, but leave no message.
    if said and code in (JobError.exit_status, InputError.exit_status):
        return Reason.INVALID_INPUT if code == InputError.exit_status else Reason.JOB_ERROR, said
    return Reason.CRASHED, said if said and not said.startswith("{") else f"it ended with status {code}"


def loss_of_gang(slots: Sequence[Slot], pods: Mapping[str, Object], now: datetime) -> Loss | None:
    """One rank's end makes all the others crash, so the gang is judged by the likeliest cause among its pods."""
    losses = [loss for slot in slots if (loss := loss_of(slot, pods.get(slot.name), now))]

    def is_effect(loss: Loss) -> bool:
        return loss.exit_code == CRASHED and any(word in loss.message.lower() for word in ("gloo", "nccl", "store"))

    def blame(loss: Loss) -> tuple[bool, bool, bool, datetime]:
        return loss.reason not in FATAL, loss.reason in COUNTED, is_effect(loss), loss.time

    cause = min(losses, key=blame, default=None)
    if cause and is_effect(cause) and len(losses) < len(slots) and now < cause.time + GANG_WAIT:
        return None
    return cause
