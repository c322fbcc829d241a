"""The Kubernetes API, with objects as plain JSON."""

import contextlib
import copy
import json
import os
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
import yaml
from kubernetes.aio import config
from kubernetes.aio.client.api_client import ApiClient
from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.dynamic.client import DynamicClient
from kubernetes.aio.dynamic.exceptions import DynamicApiError
from kubernetes.aio.stream import ws_client

from kuberl.errors import InputError, JobError

Object = dict[str, Any]

# By kind: its apiVersion, and its plural.
KINDS = {
    "RLJob": ("kuberl.dev/v1alpha1", "rljobs"),
    "Pod": ("v1", "pods"),
    "Service": ("v1", "services"),
    "Secret": ("v1", "secrets"),
    "ConfigMap": ("v1", "configmaps"),
    "Event": ("v1", "events"),
    "PersistentVolumeClaim": ("v1", "persistentvolumeclaims"),
    "NetworkPolicy": ("networking.k8s.io/v1", "networkpolicies"),
    "PodDisruptionBudget": ("policy/v1", "poddisruptionbudgets"),
    "Lease": ("coordination.k8s.io/v1", "leases"),
}
_SECONDS = 30
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class _PlainClient(ApiClient):
    def sanitize_for_serialization(self, obj: Any) -> Any:
        """Bodies are plain JSON already. Walking each again would cost as much as sending it."""
        return obj if isinstance(obj, dict) else super().sanitize_for_serialization(obj)  # type: ignore[no-untyped-call]


def in_cluster() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ


def current_namespace() -> str:
    if in_cluster():
        return Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text()
    with _reading_the_kubeconfig():
        return str(config.list_kube_config_contexts()[1]["context"].get("namespace", "default"))


@contextlib.contextmanager
def _reading_the_kubeconfig() -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, yaml.YAMLError) as error:
        raise config.ConfigException(f"the kubeconfig is empty or damaged: {error}") from None


@contextlib.contextmanager
def explaining(preface: str = "") -> Iterator[None]:
    """Turns what can go wrong with a cluster into errors for the command line."""
    try:
        yield
    except config.ConfigException as error:
        raise InputError(f"{preface}no cluster is configured: {error}") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise JobError(f"cannot reach the cluster: {str(error) or 'timed out'}") from None
    except ApiError as error:
        if error.code == 404 and "page not found" in str(error):
            raise JobError("this cluster has no RLJob resource; install the Helm chart") from None
        raise (InputError if error.code in (400, 404, 422) else JobError)(
            f"{preface}the cluster refuses: {error}"
        ) from None


@contextlib.asynccontextmanager
async def connect(manager: str) -> AsyncIterator["Api"]:
    """With a pod's service account, or else the current context of the kubeconfig."""
    settings = Configuration()
    if in_cluster():
        config.load_incluster_config(settings)
        # Looking for a proxy and a .netrc at each request would cost as much as the request.
        settings.client_session_kwargs = {"trust_env": False}
    else:
        with _reading_the_kubeconfig():
            await config.load_kube_config(client_configuration=settings)
    async with _PlainClient(settings) as client:
        yield Api(client, manager)


class Api:
    def __init__(self, client: ApiClient, manager: str) -> None:
        self._client = client
        self._writing = {"fieldManager": manager, "fieldValidation": "Strict"}

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        with _ignoring(404):
            return await self._json("GET", _path(kind, namespace, name), {})
        return None

    async def list(
        self, kind: str, namespace: str | None, *, metadata_only: bool = False, **query: str
    ) -> AsyncIterator[Object]:
        """A page at a time. With no namespace, across all."""
        token = ""
        options: Object = {"accept": _METADATA_ONLY} if metadata_only else {}
        while True:
            page = await self._json(
                "GET", _path(kind, namespace), {**query, "limit": "200", "continue": token}, **options
            )
            for item in page["items"] or ():
                yield item | {"kind": kind}
            if not (token := page["metadata"].get("continue")):
                return

    async def apply(self, wanted: Object, *, dry_run: bool = False) -> Object:
        """Server-side apply."""
        query = self._writing | {"force": "true"} | ({"dryRun": "All"} if dry_run else {})
        return await self._json("PATCH", _path_of(wanted), query, wanted, content_type="application/apply-patch+yaml")

    async def create(self, wanted: Object) -> Object:
        return await self._json("POST", _path(wanted["kind"], wanted["metadata"]["namespace"]), self._writing, wanted)

    async def replace(self, changed: Object) -> Object:
        """Fails with 409 if the object has changed since it was read."""
        return await self._json("PUT", _path_of(changed), self._writing, changed)

    async def replace_status(self, changed: Object) -> Object:
        """Fails with 409 if the object has changed since it was read."""
        return await self._json("PUT", f"{_path_of(changed)}/status", self._writing, changed)

    async def scale(self, namespace: str, job: str, replicas: int, role: str = "rollout") -> None:
        """The scale subresource, which needs fewer rights, stands for the rollout replicas alone."""
        path = _path("RLJob", namespace, job)
        change: Object = {"replicas": replicas}
        path, change = (f"{path}/scale", change) if role == "rollout" else (path, {role: change})
        await self._json("PATCH", path, {}, {"spec": change}, content_type="application/merge-patch+json")

    async def delete(self, seen: Object, grace_seconds: int | None = None) -> None:
        """Deletes this object, and never a later one of the same name."""
        options = {"preconditions": {"uid": seen["metadata"]["uid"]}, "propagationPolicy": "Background"}
        with _ignoring(404, 409):
            await self._json("DELETE", _path_of(seen), {}, options | {"gracePeriodSeconds": grace_seconds})

    async def log_tail(self, namespace: str, pod: str, container: str, lines: int) -> str:
        query = {"container": container, "tailLines": lines, "limitBytes": 1 << 20}
        response = await _request(self._client, "GET", f"{_path('Pod', namespace, pod)}/log", query)
        return await response.text("utf-8", "replace")

    async def log_lines(self, pod: Object, container: str, tail: int | None, *, follow: bool) -> AsyncIterator[str]:
        """Each begins with the time at which it was written."""
        query = {"container": container, "timestamps": True, "follow": follow}
        query |= {} if tail is None else {"tailLines": tail}
        # A client of its own, or the streams of a large job would use up the connection pool.
        async with ApiClient(self._client.configuration) as client:
            response = await _request(client, "GET", f"{_path_of(pod)}/log", query, seconds=None)
            while line := await response.content.readuntil(max_size=sys.maxsize):
                yield line.decode(errors="replace").removesuffix("\n")

    async def execute(self, pod: Object, container: str, command: Sequence[str]) -> tuple[int, bytes, str]:
        """Its exit status, its output and its errors."""
        from kubernetes.aio.client.api.core_v1_api import CoreV1Api  # slow to import

        name = pod["metadata"]["name"]
        streams: dict[int, bytearray] = defaultdict(bytearray)
        async with ws_client.WsApiClient(_for_websockets(self._client.configuration)) as client:
            connecting: Any = await CoreV1Api(client).connect_get_namespaced_pod_exec_without_preload_content(
                name, pod["metadata"]["namespace"], [*command], container, stderr=True, stdout=True
            )
            try:
                async with connecting as socket:
                    # Each message's first byte names its stream.
                    async for message in socket:
                        if message.type is aiohttp.WSMsgType.BINARY and message.data:
                            streams[message.data[0]] += message.data[1:]
            except aiohttp.WSServerHandshakeError as error:
                hint = "; it takes the rights get and create on pods/exec" if error.status == 403 else ""
                raise ApiError(error.status, f"cannot run a command in {name}{hint}") from None
        outcome = json.loads(streams[ws_client.ERROR_CHANNEL] or b"{}")
        if outcome.get("status") != "Success" and outcome.get("reason") != "NonZeroExitCode":
            raise ApiError(500, outcome.get("message", f"{name} hung up"))
        status = client.parse_error_data(streams[ws_client.ERROR_CHANNEL])
        errors = streams[ws_client.STDERR_CHANNEL].decode(errors="replace")
        return status, bytes(streams[ws_client.STDOUT_CHANNEL]), errors

    async def _json(self, method: str, path: str, query: Object, body: Object | None = None, **options: Any) -> Object:
        return dict(await (await _request(self._client, method, path, query, body=body, **options)).json())


async def _request(
    client: ApiClient,
    method: str,
    path: str,
    query: Object,
    seconds: float | None = _SECONDS,
    accept: str = "application/json, */*",
    **options: Any,
) -> aiohttp.ClientResponse:
    timeout = aiohttp.ClientTimeout(seconds, connect=_SECONDS)
    options |= {"query_params": [*query.items()], "header_params": {"Accept": accept}}
    try:
        response: aiohttp.ClientResponse = await DynamicClient(client).request(
            method, path, serialize=False, _request_timeout=timeout, **options
        )
    except DynamicApiError as error:
        raise ApiError(error.status, error.summary().strip()) from None
    return response


def _for_websockets(settings: Configuration) -> Configuration:
    """The WebSocket client ignores the kubeconfig's proxy-url and tls-server-name, so its session is given them."""

    async def name_the_server(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> Any:
        request.server_hostname = settings.tls_server_name
        return await send(request)

    changed = copy.copy(settings)
    changed.client_session_kwargs = {"proxy": settings.proxy, "middlewares": [name_the_server]}
    return changed


@contextlib.contextmanager
def _ignoring(*codes: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.code not in codes:
            raise


def _path(kind: str, namespace: str | None, name: str | None = None) -> str:
    version, plural = KINDS[kind]
    scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
    path = f"/{'apis' if '/' in version else 'api'}/{version}{scope}/{plural}"
    return f"{path}/{quote(name, safe='')}" if name else path


def _path_of(thing: Object) -> str:
    return _path(thing["kind"], thing["metadata"]["namespace"], thing["metadata"]["name"])


def owner_reference(job: Object) -> Object:
    identity = {"name": job["metadata"]["name"], "uid": job["metadata"]["uid"]}
    return {"apiVersion": KINDS["RLJob"][0], "kind": "RLJob", **identity, "controller": True}
