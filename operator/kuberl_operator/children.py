"""All that a job's pods need around them: Services, NetworkPolicies and disruption budgets."""

from collections.abc import Iterator, Sequence
from typing import Any

from kuberl.cluster.api import KINDS, Object, owner_reference
from kuberl.cluster.layout import AGENT_PORT, CHECK, COLOCATED_PORT, GRPC_PORT, HTTP_PORT, JOB_LABEL, ROLE_LABEL
from kuberl.spec.job import JobSpec
from kuberl.spec.roles import ELASTIC, ROLES, pod_workloads


def name_of(job: Object, suffix: str) -> str:
    """No suffix ends in another, so two jobs' children cannot share a name."""
    return f"{job['metadata']['name']}-{suffix}"


def metadata(job: Object, name: str) -> Object:
    return {
        "name": name,
        "namespace": job["metadata"]["namespace"],
        "labels": {JOB_LABEL: job["metadata"]["name"], "app.kubernetes.io/managed-by": "kuberl"},
        "ownerReferences": [owner_reference(job)],
    }


def selector(job: Object, *roles: str) -> Object:
    among = [{"key": ROLE_LABEL, "operator": "In", "values": list(roles)}]
    return {"matchLabels": {JOB_LABEL: job["metadata"]["name"]}} | ({"matchExpressions": among} if roles else {})


def wanted(
    job: Object, spec: JobSpec, operator_namespace: str, stuck: Sequence[str] = (), *, denies_egress: bool = False
) -> Iterator[Object]:
    """All but the Secrets. `stuck` has the role of each pod that cannot start."""
    replicas = {each.role: each.replicas for each in pod_workloads(spec)}
    # These are called before they could have registered. The sandbox's name stands for every one of its pods.
    for role in sorted(replicas.keys() & {"coordinator", "environment", "sandbox"}):
        pods = {JOB_LABEL: job["metadata"]["name"], ROLE_LABEL: role}
        ports = [{"name": "grpc", "port": GRPC_PORT, "appProtocol": "tls"}]
        headless = {"clusterIP": "None"} if role == "sandbox" else {}
        yield child(job, "Service", role, spec={"selector": pods, "ports": ports, **headless})
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "kuberl-operator"}},
    }
    colocated = spec.rollout.replicas if spec.rollout.colocate else 0
    mesh: list[Object] = [
        {"from": [{"podSelector": selector(job)}, operator], "ports": [{"port": GRPC_PORT}]},
        {"ports": [{"port": HTTP_PORT, "endPort": HTTP_PORT + spec.trainer.ranks_per_replica + colocated - 1}]},
    ]
    if colocated:
        ports = [{"port": COLOCATED_PORT, "endPort": COLOCATED_PORT + colocated - 1}]
        mesh.append({"from": [{"podSelector": selector(job)}], "ports": ports})
    if "environment" in replicas:
        workers = spec.coordinator.workers
        # Each worker has an agents' endpoint of its own.
        agents = {"port": AGENT_PORT} | ({"endPort": AGENT_PORT + workers - 1} if workers > 1 else {})
        mesh.append({"from": [{"podSelector": selector(job, "environment")}], "ports": [agents]})
    yield _policy(job, "mesh", selector(job), mesh)
    if "sandbox" in replicas:
        closed = {"podSelector": selector(job, "sandbox"), "policyTypes": ["Egress"]}
        yield child(job, "NetworkPolicy", "egress", spec=closed)
    # A policy would close all other ways out, so it is written only where they are closed already.
    if denies_egress:
        dns = [{"protocol": protocol, "port": 53} for protocol in ("UDP", "TCP")]
        egress = [{"to": [{"podSelector": selector(job)}]}, {"ports": dns}]
        callers = selector(job, CHECK, *(role for role in ROLES if role != "sandbox"))
        yield child(
            job, "NetworkPolicy", "calls", spec={"podSelector": callers, "policyTypes": ["Egress"], "egress": egress}
        )
    # Collectives use ephemeral ports.
    weights = selector(job, "broadcast", "trainer" if colocated else "rollout")
    gang = {"gang": selector(job, "trainer")} if spec.trainer.replicas > 1 else {}  # no policy applies within a pod
    for suffix, members in (gang | {"weights": weights}).items():
        yield _policy(job, suffix, members, [{"from": [{"podSelector": members}], "ports": [{"protocol": "TCP"}]}])
    # Allow one eviction at a time. Replicas that cannot start are left out, or they would block a drain forever.
    for role in ELASTIC:
        if replicas.get(role, 0) > 1:
            budget = {
                "minAvailable": max(replicas[role] - stuck.count(role) - 1, 0),
                "unhealthyPodEvictionPolicy": "AlwaysAllow",
            }
            yield child(job, "PodDisruptionBudget", f"{role}-budget", spec={"selector": selector(job, role), **budget})


def kinds_and_names(job: Object, spec: JobSpec, *, denies_egress: bool) -> list[tuple[str, str]]:
    secrets = [("Secret", name_of(job, suffix)) for suffix in ("authority", "identities")]
    return secrets + [
        (each["kind"], each["metadata"]["name"]) for each in wanted(job, spec, "", denies_egress=denies_egress)
    ]


def is_default_deny(policy: Object) -> bool:
    """Whether it limits the egress of every pod in its namespace."""
    return "Egress" in policy["spec"].get("policyTypes", ()) and not any(policy["spec"].get("podSelector", {}).values())


def satisfies(found: Any, asked: Any) -> bool:
    """Whether an object has all that was asked for. The API server adds defaults of its own."""
    if isinstance(asked, dict):
        return isinstance(found, dict) and all(satisfies(found.get(key), value) for key, value in asked.items())
    if isinstance(asked, list):
        return isinstance(found, list) and len(found) == len(asked) and all(map(satisfies, found, asked))
    return bool(found == asked)


def _policy(job: Object, suffix: str, pods: Object, ingress: list[Object]) -> Object:
    return child(
        job, "NetworkPolicy", suffix, spec={"podSelector": pods, "policyTypes": ["Ingress"], "ingress": ingress}
    )


def child(job: Object, kind: str, suffix: str, **content: Object) -> Object:
    return {"apiVersion": KINDS[kind][0], "kind": kind, "metadata": metadata(job, name_of(job, suffix)), **content}
