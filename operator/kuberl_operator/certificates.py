"""A job's certificate authority and its roles' keys, as Secrets."""

import base64
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

from kuberl.cluster.api import Object
from kuberl.mesh import identity
from kuberl.mesh.identity import OBSERVER, Identity
from kuberl.spec.roles import ROLES
from kuberl_operator.children import child, name_of

# Certificates are renewed half-way.
LIFETIME = timedelta(days=30)


def are_due(job: Object, children: Mapping[str, Object], now: datetime) -> bool:
    authority = read_identity(children.get(name_of(job, "authority")), "authority")
    issued = [read_identity(children.get(name_of(job, "identities")), role) for role in (*ROLES, OBSERVER)]
    return authority is None or any(
        each is None or each.authority != authority.certificate or each.expiry() < now + LIFETIME / 2 for each in issued
    )


def issue(job: Object, children: Mapping[str, Object], now: datetime) -> Iterator[Object]:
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
    return child(job, "Secret", suffix, data=data)
