"""A job with GPUs is checked by a pod of its own first. That pod also finds what the others should request."""

import contextlib
import math
from collections.abc import Mapping

from pydantic import TypeAdapter, ValidationError

from kuberl.cluster.api import Object
from kuberl.cluster.layout import CHECK
from kuberl.errors import InputError
from kuberl.spec import roles
from kuberl.spec.job import JobSpec
from kuberl_operator import storage
from kuberl_operator.observed import termination
from kuberl_operator.status import Needs, Status

_FOUND = TypeAdapter(list[Needs])


def is_checking(status: Status) -> bool:
    return any(slot.role == CHECK for slot in status.pods)


def is_due(status: Status, spec: JobSpec, claims: Mapping[str, Object]) -> bool:
    """Never under running pods, such as those that an older operator started."""
    # A claim's first pod decides where its volume is, and that must be the trainer.
    mounted = [claims[mount.claim_name] for mount in spec.mounts if mount.claim_name in claims]
    would_bind = any(storage.is_one_node(claim) and not storage.is_bound(claim) for claim in mounted)
    is_new = not status.pods and status.needs is None
    return is_checking(status) or (is_new and roles.total_gpus(spec) > 0 and not would_bind)


def result(status: Status, pods: Mapping[str, Object]) -> list[Needs] | None:
    """None unless the check has passed."""
    pod = pods.get(status.pods[0].name) if is_checking(status) else None
    if (ended := termination(pod) if pod else None) is None:
        return None
    said = ended.get("message", "")
    # An older image refuses the flag in this way. Its job runs unchecked, as it did before.
    if ended["exitCode"] == InputError.exit_status and not said:
        return []
    # It has the coordinator's memory limit, which was not meant for the other roles' code.
    if ended.get("reason") == "OOMKilled":
        return []
    if ended["exitCode"]:
        return None
    with contextlib.suppress(ValidationError):
        return _FOUND.validate_json(said)
    return []


def requests(status: Status, workload: roles.Workload, *, queued: bool) -> dict[str, str]:
    needs = next((each for each in status.needs or () if each.role == workload.role), None)
    if needs is None:
        return {}
    # Kueue never admits a pod that requests a resource for which its queue has no quota.
    sizes = {"memory": needs.memory, "ephemeral-storage": 0 if queued else needs.disk}
    # A core to drive each GPU, and one for the rest.
    cores = {"cpu": str(workload.gpus + 1)} if workload.gpus else {}
    return cores | {name: f"{math.ceil(size / 2**20)}Mi" for name, size in sizes.items() if size}
