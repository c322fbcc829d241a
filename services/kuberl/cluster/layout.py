"""Names that the operator, its pods and the command line must agree on."""

from kuberl.spec.cluster import POD_ROOT
from kuberl.spec.job import RLJob

JOB_LABEL = "kuberl.dev/job"
ROLE_LABEL = "kuberl.dev/role"
INDEX_LABEL = "kuberl.dev/index"
MAIN = "main"  # our container
CHECK = "check"  # in place of a role, for the pod that checks a job before its GPU pods are made

GRPC_PORT = 7700
AGENT_PORT = 7701  # the coordinator's further workers take those after it
HTTP_PORT = 7800  # a trainer pod's further ranks take those after it, and then its colocated replicas
COLOCATED_PORT = 7900  # the first colocated replica's gRPC port

CODE_FOLDER = f"{POD_ROOT}/code"
ROLLOUT_IDENTITY = f"{POD_ROOT}/rollout-identity"  # in a trainer pod with colocated replicas
# A ConfigMap's keys cannot name folders, so `kuberl submit` packs its files under this one.
ARCHIVE = "kuberl-files.tar.gz"
STORAGE = f"{POD_ROOT}/storage"

RESOURCES = {"requests": {"cpu": "100m", "memory": "512Mi"}}  # unless the role has its own

_USER = 10001
POD_SECURITY = {
    "runAsNonRoot": True,
    "runAsUser": _USER,
    "runAsGroup": _USER,
    "fsGroup": _USER,
    "fsGroupChangePolicy": "OnRootMismatch",
    "seccompProfile": {"type": "RuntimeDefault"},
}
CONTAINER_SECURITY = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def run_claim(job: RLJob) -> str:
    """Empty for a run in an object store."""
    return "" if job.spec.storage.uri else job.spec.storage.claim_name or own_claim(job.metadata.name)


def own_claim(name: str) -> str:
    return f"{name}-runs"


def run_place(job: RLJob) -> str:
    """The run folder, as a pod sees it."""
    return f"{(job.spec.storage.uri or STORAGE).rstrip('/')}/{job.metadata.namespace}/{job.metadata.name}"
