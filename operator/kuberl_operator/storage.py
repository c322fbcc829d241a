"""A job's volumes: the claim that is made for it, and whether its claims can work."""

from collections.abc import Mapping

from kuberl.cluster.api import Object
from kuberl.cluster.layout import JOB_LABEL, own_claim, run_claim
from kuberl.spec import roles
from kuberl.spec.job import RLJob


def origin_claim(job: RLJob, step: int = 0) -> str:
    """Where jobs have claims of their own, a run "beside this one" is on that job's. It is needed until step 1."""
    origin = None if step else job.spec.model.origin
    storage = job.spec.storage
    return own_claim(origin.run) if origin and origin.is_name and not (storage.uri or storage.claim_name) else ""


def claim_names(job: RLJob, step: int = 0) -> list[str]:
    names = [run_claim(job), origin_claim(job, step), *(mount.claim_name for mount in job.spec.mounts)]
    return list(dict.fromkeys(filter(None, names)))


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
