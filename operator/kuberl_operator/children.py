"""All that a job's pods need around them: Services, certificates, NetworkPolicies and disruption budgets."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from kuberl.cluster.api import KINDS, Object, owner_reference
from kuberl.cluster.layout import AGENT_PORT, GRPC_PORT, HTTP_PORT, JOB_LABEL, ROLE_LABEL
from kuberl.mesh import identity
from kuberl.mesh.identity import OBSERVER, Identity
from kuberl.spec.job import JobSpec
from kuberl.spec.roles import ELASTIC, ROLES, workloads

# Certificates are renewed half-way.
LIFETIME = timedelta(days=30)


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


def wanted(job: Object, spec: JobSpec, operator_namespace: str, stuck: Sequence[str] = ()) -> Iterator[Object]:
    """All but the Secrets. `stuck` has the role of each pod that cannot start."""
    replicas = {each.role: each.replicas for each in workloads(spec)}
    # These are called before they could have registered. The sandbox's name stands for every one of its pods.
    for role in sorted(replicas.keys() & {"coordinator", "environment", "sandbox"}):
        pods = {JOB_LABEL: job["metadata"]["name"], ROLE_LABEL: role}
        ports = [{"name": "grpc", "port": GRPC_PORT, "appProtocol": "tls"}]
        headless = {"clusterIP": "None"} if role == "sandbox" else {}
        yield _child(job, "Service", role, spec={"selector": pods, "ports": ports, **headless})
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "kuberl-operator"}},
    }
    mesh: list[Object] = [
        {"from": [{"podSelector": selector(job)}, operator], "ports": [{"port": GRPC_PORT}]},
        {"ports": [{"port": HTTP_PORT, "endPort": HTTP_PORT + spec.trainer.ranks_per_replica - 1}]},
    ]
    if "environment" in replicas:
        mesh.append({"from": [{"podSelector": selector(job, "environment")}], "ports": [{"port": AGENT_PORT}]})
    yield _policy(job, "mesh", selector(job), mesh)
    if "sandbox" in replicas:
        closed = {"podSelector": selector(job, "sandbox"), "policyTypes": ["Egress"]}
        yield _child(job, "NetworkPolicy", "egress", spec=closed)
    # Collectives use ephemeral ports.
    for suffix, members in (("gang", selector(job, "trainer")), ("weights", selector(job, "broadcast", "rollout"))):
        yield _policy(job, suffix, members, [{"from": [{"podSelector": members}], "ports": [{"protocol": "TCP"}]}])
    # One replica at a time. One that cannot start is not waited for, which would block a drain for good.
    for role in ELASTIC:
        if replicas.get(role, 0) > 1:
            budget = {
                "minAvailable": max(replicas[role] - stuck.count(role) - 1, 0),
                "unhealthyPodEvictionPolicy": "AlwaysAllow",
            }
            yield _child(job, "PodDisruptionBudget", f"{role}-budget", spec={"selector": selector(job, role), **budget})


def kinds_and_names(job: Object, spec: JobSpec) -> list[tuple[str, str]]:
    secrets = [("Secret", name_of(job, suffix)) for suffix in ("authority", "identities")]
    return secrets + [(each["kind"], each["metadata"]["name"]) for each in wanted(job, spec, "")]


def satisfies(found: Any, asked: Any) -> bool:
    """Whether an object has all that was asked for. The API server adds defaults of its own."""
    if isinstance(asked, dict):
        return isinstance(found, dict) and all(satisfies(found.get(key), value) for key, value in asked.items())
    if isinstance(asked, list):
        return isinstance(found, list) and len(found) == len(asked) and all(map(satisfies, found, asked))
    return bool(found == asked)


def needs_certificates(job: Object, children: Mapping[str, Object], now: datetime) -> bool:
    authority = read_identity(children.get(name_of(job, "authority")), "authority")
    issued = [read_identity(children.get(name_of(job, "identities")), role) for role in (*ROLES, OBSERVER)]
    return authority is None or any(
        each is None or each.authority != authority.certificate or each.expiry() < now + LIFETIME / 2 for each in issued
    )


def new_certificates(job: Object, children: Mapping[str, Object], now: datetime) -> Iterator[Object]:
    """The authority's key has a Secret of its own, which no pod mounts and so no node can read."""
    if (authority := read_identity(children.get(name_of(job, "authority")), "authority")) is None:
        authority = identity.new_authority(now)
        yield _secret(job, "authority", {"authority": authority})
    issued = {role: identity.issue(authority, role, now, LIFETIME) for role in (*ROLES, OBSERVER)}
    yield _secret(job, "identities", issued)


def read_identity(secret: Object | None, role: str) -> Identity | None:
    """None if it is absent or damaged."""
    try:
        data = (secret or {})["data"]
        found = Identity(*(base64.b64decode(data[key]) for key in secret_keys(role).values()))
        found.expiry()
    except (KeyError, ValueError):
        return None
    return found


def secret_keys(role: str) -> dict[str, str]:
    """For each of an identity's files, its key in the Secret."""
    return {"ca.crt": "ca.crt", "tls.crt": f"{role}.crt", "tls.key": f"{role}.key"}


def _secret(job: Object, suffix: str, identities: Mapping[str, Identity]) -> Object:
    data = {
        secret_keys(role)[name]: base64.b64encode(content).decode()
        for role, each in identities.items()
        for name, content in each.files().items()
    }
    return _child(job, "Secret", suffix, data=data)


def _policy(job: Object, suffix: str, pods: Object, ingress: list[Object]) -> Object:
    return _child(
        job, "NetworkPolicy", suffix, spec={"podSelector": pods, "policyTypes": ["Ingress"], "ingress": ingress}
    )


def _child(job: Object, kind: str, suffix: str, **content: Object) -> Object:
    return {"apiVersion": KINDS[kind][0], "kind": kind, "metadata": metadata(job, name_of(job, suffix)), **content}
