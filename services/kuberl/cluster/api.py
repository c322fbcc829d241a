"""The Kubernetes API, with objects as plain JSON."""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
import yaml
from kubernetes.aio import config
from kubernetes.aio.client.api_client import ApiClient
from kubernetes.aio.client.configuration import Configuration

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
}
_SECONDS = 30


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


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
    else:
        with _reading_the_kubeconfig():
            await config.load_kube_config(client_configuration=settings)
    async with ApiClient(settings) as client:
        yield Api(client, manager)


class Api:
    def __init__(self, client: ApiClient, manager: str) -> None:
        self._client, self._writing = client, {"fieldManager": manager, "fieldValidation": "Strict"}

    async def get(self, kind: str, namespace: str, name: str) -> Object | None:
        try:
            return await self._json("GET", _path(kind, namespace, name))
        except ApiError as error:
            if error.code != 404:
                raise
            return None

    async def list(self, kind: str, namespace: str | None, **query: str) -> AsyncIterator[Object]:
        """A page at a time. With no namespace, across all."""
        token = ""
        while True:
            page = await self._json("GET", _path(kind, namespace), {**query, "limit": "200", "continue": token})
            for item in page["items"]:
                yield item | {"kind": kind}
            if not (token := page["metadata"].get("continue")):
                return

    async def snapshot(self, kind: str, namespace: str, labels: str, since: int) -> Sequence[Object]:
        """The objects as of resource version `since` or later. With 0, as they are now.

        Given a version, the API server answers from memory. Without, it may read the whole namespace from etcd.
        """
        floor = {"resourceVersion": str(since), "resourceVersionMatch": "NotOlderThan"} if since else {}
        page = await self._json("GET", _path(kind, namespace), {"labelSelector": labels, **floor})
        return [item | {"kind": kind} for item in page["items"]]

    async def log_tail(self, namespace: str, pod: str, container: str, lines: int) -> str:
        query = {"container": container, "tailLines": str(lines), "limitBytes": str(1 << 20)}
        return (await self._call("GET", f"{_path('Pod', namespace, pod)}/log", query)).decode(errors="replace")

    async def log_lines(self, pod: Object, container: str, tail: int | None, *, follow: bool) -> AsyncIterator[str]:
        """Each begins with the time at which it was written."""
        query = {"container": container, "timestamps": "true", "follow": str(follow).lower()}
        url, options = await self._prepare(
            f"{_path_of(pod)}/log", query | ({} if tail is None else {"tailLines": tail})
        )
        async with self._streaming() as session, session.get(url, **options) as response:
            if not response.ok:
                raise _refusal(response.status, await response.read())
            rest = b""
            async for block in response.content.iter_any():
                *lines, rest = (rest + block).split(b"\n")
                for line in lines:
                    yield line.decode(errors="replace")

    async def execute(self, pod: Object, container: str, command: Sequence[str]) -> tuple[int, bytes, str]:
        """Its exit status, its output and its errors."""
        query = {"container": container, "stdout": "true", "stderr": "true"}
        url, options = await self._prepare(f"{_path_of(pod)}/exec", query, *(("command", word) for word in command))
        streams: dict[int, bytearray] = defaultdict(bytearray)
        try:
            async with (
                self._streaming() as session,
                session.ws_connect(url, protocols=["v4.channel.k8s.io"], max_msg_size=0, **options) as socket,
            ):
                # Each message's first byte names its stream. The third has the outcome.
                async for message in socket:
                    if message.type is aiohttp.WSMsgType.BINARY and message.data:
                        streams[message.data[0]] += message.data[1:]
        except aiohttp.WSServerHandshakeError as error:
            hint = "; it takes the rights get and create on pods/exec" if error.status == 403 else ""
            raise ApiError(error.status, f"cannot run a command in {pod['metadata']['name']}{hint}") from None
        outcome = json.loads(streams[3] or b"{}")
        codes = [
            each["message"] for each in outcome.get("details", {}).get("causes", ()) if each["reason"] == "ExitCode"
        ]
        if outcome.get("status") != "Success" and not codes:
            raise ApiError(500, outcome.get("message", f"{pod['metadata']['name']} hung up"))
        return int(codes[0]) if codes else 0, bytes(streams[1]), streams[2].decode(errors="replace")

    def _streaming(self) -> aiohttp.ClientSession:
        """For calls that last, which the client's own session would time out."""
        connector = aiohttp.TCPConnector(ssl=self._client.rest_client.ssl_context)
        timeout = aiohttp.ClientTimeout(connect=_SECONDS)
        return aiohttp.ClientSession(connector=connector, timeout=timeout, trust_env=True)

    async def _prepare(self, path: str, query: Mapping[str, Any], *more: tuple[str, str]) -> tuple[str, dict[str, Any]]:
        _, url, headers, _, _ = await self._client.param_serialize("GET", path, auth_settings=["BearerToken"])
        settings = self._client.configuration
        options = {"headers": headers, "proxy": settings.proxy, "server_hostname": settings.tls_server_name}
        return url, options | {"params": [*query.items(), *more]}

    async def apply(self, wanted: Object, *, dry_run: bool = False) -> Object:
        """Server-side."""
        query = self._writing | {"force": "true"} | ({"dryRun": "All"} if dry_run else {})
        return await self._json("PATCH", _path_of(wanted), query, wanted, "application/apply-patch+yaml")

    async def create(self, wanted: Object) -> Object:
        return await self._json("POST", _path(wanted["kind"], wanted["metadata"]["namespace"]), self._writing, wanted)

    async def replace_status(self, changed: Object) -> Object:
        """Fails with 409 if the object has changed since it was read."""
        return await self._json("PUT", f"{_path_of(changed)}/status", self._writing, changed)

    async def scale(self, namespace: str, job: str, replicas: int) -> None:
        path, change = f"{_path('RLJob', namespace, job)}/scale", {"spec": {"replicas": replicas}}
        await self._call("PATCH", path, {}, change, "application/merge-patch+json")

    async def delete(self, seen: Object, grace_seconds: int | None = None) -> None:
        """That very object, and never a later one of the same name."""
        options: Object = {"preconditions": {"uid": seen["metadata"]["uid"]}, "propagationPolicy": "Background"}
        if grace_seconds is not None:
            options["gracePeriodSeconds"] = grace_seconds
        try:
            await self._call("DELETE", _path_of(seen), {}, options)
        except ApiError as error:
            if error.code not in (404, 409):
                raise

    async def _json(self, method: str, path: str, *rest: Any) -> Object:
        return dict(json.loads(await self._call(method, path, *rest)))

    async def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Object | None = None,
        content_type: str = "application/json",
    ) -> bytes:
        # Below the generated methods, which would turn every object into model classes and back.
        _, url, headers, _, _ = await self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Content-Type": content_type, "Accept": "application/json, */*"},
            auth_settings=["BearerToken"],
        )
        response = await self._client.call_api(method, url, headers, body, _request_timeout=_SECONDS)
        content: bytes = await response.read()
        if response.status >= 400:
            raise _refusal(response.status, content)
        return content


def _refusal(code: int, content: bytes) -> ApiError:
    message = content.decode(errors="replace").strip()
    with contextlib.suppress(ValueError, KeyError, TypeError):
        message = json.loads(message)["message"]
    return ApiError(code, message)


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
