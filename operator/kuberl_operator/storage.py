"""A job's volumes: the claim that is made for it, and whether its claims can work."""

from collections.abc import Mapping
from datetime import datetime

from kuberl.cluster.api import Object
from kuberl.cluster.layout import JOB_LABEL, own_claim, run_claim
from kuberl.spec import roles
from kuberl.spec.job import RLJob
from kuberl_operator.observed import is_deleted, time_of


def origin_claim(job: RLJob, step: int = 0) -> str:
    """Where jobs have claims of their own, a run "beside this one" is on that job's. It is needed until step 1."""
    origin = None if step else job.spec.model.origin
    storage = job.spec.storage
    return own_claim(origin.run) if origin and origin.is_name and not (storage.uri or storage.claim_name) else ""


def claim_names(job: RLJob) -> list[str]:
    names = [run_claim(job), origin_claim(job), *(mount.claim_name for mount in job.spec.mounts)]
    return list(dict.fromkeys(filter(None, names)))


def origin_to_mount(job: RLJob, claims: Mapping[str, Object], step: int) -> str:
    name = origin_claim(job, step)
    return name if name in claims and not is_deleted(claims[name]) else ""


def awaited(owner: Object, job: RLJob, claims: Mapping[str, Object], step: int) -> str | None:
    """What must be done about a claim before any pod is made."""
    for name in filter(None, [run_claim(job), *(mount.claim_name for mount in job.spec.mounts)]):
        if name not in claims:
            return f"claim {name} does not exist in namespace {job.metadata.namespace}"
    if run_claim(job) != own_claim(job.metadata.name):
        return None
    own = claims[run_claim(job)]
    has, wanted = own["spec"].get("storageClassName"), job.spec.storage.class_name
    if wanted and has != wanted and not is_bound(own):
        return (
            f"claim {run_claim(job)} is left from an earlier job, with {f'class {has}' if has else 'no class'} in "
            f"place of {wanted}. It never got a volume, so run `kubectl delete pvc {run_claim(job)}`"
        )
    # A run that an earlier job began has its own copy of what it took.
    goes_on = is_bound(own) and _made(own) < _made(owner)
    if (origin := origin_claim(job, step)) and not origin_to_mount(job, claims, step) and not goes_on:
        state = "is being deleted" if origin in claims else f"does not exist in namespace {job.metadata.namespace}"
        return f"claim {origin} {state}, and spec.model.from reads that run"
    return None


def advice(name: str, claim: Object) -> str:
    """What to set, for a claim that gets no volume."""
    job = claim["metadata"].get("labels", {}).get(JOB_LABEL)
    kind = claim["spec"].get("storageClassName")
    if not job or name != own_claim(job):
        return "" if kind is not None else "The cluster has no default StorageClass, so give the claim one."
    again = f"Then delete the job and claim {name}, and apply the job again."
    if kind is None:
        return f"The cluster has no default StorageClass: set storage.className, claimName or uri. {again}"
    if not is_one_node(claim):
        return f"If class {kind} has no ReadWriteMany volumes, set storage.className to one that has, or uri. {again}"
    return f"If class {kind} cannot give it a volume, set storage.className, claimName or uri. {again}"


def is_bound(claim: Object) -> bool:
    return bool(claim.get("status", {}).get("phase") == "Bound")


def _made(thing: Object) -> datetime:
    return time_of(thing["metadata"]["creationTimestamp"])


def claim_to_make(job: RLJob, claims: Mapping[str, Object]) -> Object | None:
    """It has no owner, so that the run outlives the job."""
    storage = job.spec.storage
    if storage.claim_name or storage.uri or run_claim(job) in claims:
        return None
    spans_nodes = job.spec.trainer.replicas > 1 or roles.uses_run_folder(job.spec, "rollout")
    names = {"name": run_claim(job), "namespace": job.metadata.namespace, "labels": {JOB_LABEL: job.metadata.name}}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": names,
        "spec": {
            "accessModes": ["ReadWriteMany" if spans_nodes else "ReadWriteOnce"],
            "resources": {"requests": {"storage": storage.size}},
            **({"storageClassName": storage.class_name} if storage.class_name else {}),
        },
    }


def is_one_node(claim: Object) -> bool:
    return not {"ReadWriteMany", "ReadOnlyMany"} & set(claim["spec"]["accessModes"])


def is_read_only(claim: Object) -> bool:
    return set(claim["spec"]["accessModes"]) == {"ReadOnlyMany"}


def problem(job: RLJob, claims: Mapping[str, Object]) -> str | None:
    for name, claim in claims.items():
        modes = claim["spec"]["accessModes"]
        holds_run = name == run_claim(job)
        place = f"spec.{'storage' if holds_run else 'mounts'}: claim {name}"
        if claim["spec"].get("volumeMode") == "Block":
            return f"{place} is a block device; use one with a file system"
        if "ReadWriteOncePod" in modes:
            return f"{place} is ReadWriteOncePod, but several pods mount it; use ReadWriteOnce or ReadWriteMany"
        if holds_run and is_read_only(claim):
            return f"{place} is ReadOnlyMany, but the run is written there; use ReadWriteOnce or ReadWriteMany"
        spans_nodes = "ReadWriteMany" in modes if holds_run else not is_one_node(claim)
        if job.spec.trainer.replicas > 1 and not spans_nodes and name != origin_claim(job):
            return (
                f"{place} is ReadWriteOnce, which only one node can mount, but trainer.replicas is "
                f"{job.spec.trainer.replicas}; use a ReadWriteMany claim, or one trainer replica with more gpus"
            )
    return None


def ties_to_one_node(job: RLJob, claims: Mapping[str, Object], role: str) -> bool:
    """Whether this role's pods mount a claim that only one node can."""
    name = run_claim(job) if roles.uses_run_folder(job.spec, role) else ""
    if name and "ReadWriteMany" not in claims[name]["spec"]["accessModes"]:
        return True
    return any(is_one_node(claims[mount.claim_name]) for mount in job.spec.mounts)
