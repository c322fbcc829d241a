"""Pods that mount a ReadWriteOnce claim are tied to one node. They choose it together, and leave it together."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

from kuberl.cluster.api import Object
from kuberl.cluster.layout import JOB_LABEL, ROLE_LABEL
from kuberl.restarts import Exit, Verdict
from kuberl.spec.job import JobSpec
from kuberl_operator import kueue
from kuberl_operator.failures import Judged
from kuberl_operator.observed import condition, is_placed, time_of, why_unscheduled
from kuberl_operator.status import PodFailure, Reason, Slot, Status

TIED = "kuberl.dev/tied-to-node"
# Longer than the pod that is being replaced may keep its GPUs.
PATIENCE = timedelta(seconds=45)


def marks(job_name: str, role: str, status: Status) -> Object:
    """The first trainer chooses the node, since it needs the GPUs. A later one follows the volume's other users."""
    # The scheduler lets a pod go anywhere if it is the first to match its own term.
    follows = {JOB_LABEL: job_name, TIED: _placement(status)} | ({} if role == "trainer" else {ROLE_LABEL: "trainer"})
    term = {"labelSelector": {"matchLabels": follows}, "topologyKey": "kubernetes.io/hostname"}
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    return {"metadata": {"labels": {TIED: _placement(status)}}, "spec": {"affinity": affinity}}


def stranded(status: Status, spec: JobSpec, pods: Mapping[str, Object], now: datetime) -> Judged | None:
    """All tied pods, if a replacement among them cannot join the others."""
    for slot, pod, due in _left_out(status, spec, pods):
        # Pods that were made together have already had their choice of node.
        anchors = [
            other
            for name, other in pods.items()
            if _is_tied(other, status) and is_placed(other) and _attempt(name) != _attempt(slot.name)
        ]
        # With none of the job's own pods left on that node, there is nothing to wait for.
        current = {each.name for each in status.pods}
        if anchors and (now >= due or not any(each["metadata"]["name"] in current for each in anchors)):
            message = (
                f"it cannot join the job's volume on {anchors[0]['spec']['nodeName']}, so the pods that share the "
                f"volume move together: {why_unscheduled(pod)}"
            )
            failure = PodFailure(pod=slot.name, reason=Reason.DISRUPTED, message=message, time=now)
            tied = [each for each in status.pods if each.name in pods and _is_tied(pods[each.name], status)]
            return Judged(tied, Verdict("restart", Exit(slot.name), status.failures), failure)
    return None


def kept_apart(status: Status, spec: JobSpec, pods: Mapping[str, Object], now: datetime) -> str | None:
    """Kueue chooses each pod's flavor by itself, and may send tied pods to different kinds of node."""
    trainer = next((pods.get(slot.name) for slot in status.pods if slot.role == "trainer"), None)
    if trainer is None or not is_placed(trainer):
        return None
    wanted = trainer["spec"].get("nodeSelector", {})
    for slot, pod, due in _left_out(status, spec, pods):
        given = pod["spec"].get("nodeSelector", {})
        if now >= due and any(wanted.get(label, value) != value for label, value in given.items()):
            return (
                f"spec.queueName: a ReadWriteOnce claim ties {slot.name} to the trainer's node, but Kueue admitted "
                f"it for nodes with {given} and the trainer for {wanted}. Give {slot.role}.podTemplate the trainer's "
                "nodeSelector, or use a ReadWriteMany claim or storage.uri"
            )
    return None


def next_decision(status: Status, spec: JobSpec, pods: Mapping[str, Object], now: datetime) -> datetime | None:
    return min((due for _, _, due in _left_out(status, spec, pods) if due > now), default=None)


def _left_out(status: Status, spec: JobSpec, pods: Mapping[str, Object]) -> Iterator[tuple[Slot, Object, datetime]]:
    """Tied pods that the job needs and that fit no node, each with the end of our patience."""
    for slot in kueue.core(status, spec):
        pod = pods.get(slot.name)
        refused = condition(pod, "PodScheduled", "False") if pod and _is_tied(pod, status) else None
        if pod and refused and refused.get("reason") == "Unschedulable":
            yield slot, pod, time_of(refused["lastTransitionTime"]) + PATIENCE


def _placement(status: Status) -> str:
    """A pod that is stuck on a lost node keeps its old value, and so draws no new pod there."""
    return str(status.placement or "true")  # an older operator's pods have `true`


def _is_tied(pod: Object, status: Status) -> bool:
    return bool(pod["metadata"]["labels"].get(TIED) == _placement(status))


def _attempt(name: str) -> str:
    return name.rpartition("-")[2]
