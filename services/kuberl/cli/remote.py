"""Reading the run of an RLJob. Only pods can see its folder, so the same command is run in one."""

import asyncio
import contextlib
import json
import sys
import time
from collections.abc import AsyncIterator, Sequence

from kuberl.cluster import api, layout
from kuberl.cluster.api import Api, ApiError, Object
from kuberl.cluster.layout import JOB_LABEL, MAIN, ROLE_LABEL
from kuberl.errors import InputError, JobError
from kuberl.inspection import status
from kuberl.spec import manifest
from kuberl.spec.job import RLJob

_START_SECONDS = 300
# A reader pod ends by itself after this long, in case this command is killed.
_READER_SECONDS = 900


class RemoteRun:
    def __init__(self, cluster: Api, namespace: str, name: str) -> None:
        self.cluster = cluster
        self.namespace = namespace
        self.name = name

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, name: str, namespace: str | None) -> AsyncIterator["RemoteRun"]:
        with api.explaining(f"{name} is not a run folder, and "):
            async with api.connect("kuberl") as cluster:
                await (run := cls(cluster, namespace or api.current_namespace(), name)).job()
                yield run

    async def job(self) -> Object:
        if (found := await self.cluster.get("RLJob", self.namespace, self.name)) is None:
            raise InputError(f"{self.name}: neither a run folder, nor an RLJob in the namespace {self.namespace}")
        return found

    async def pods(self) -> Sequence[Object]:
        return [pod async for pod in self.cluster.list("Pod", self.namespace, labelSelector=f"{JOB_LABEL}={self.name}")]

    async def status(self) -> status.Status:
        """What the operator knows, with the run's figures where they can be read."""
        known = (raw := await self.job()).get("status", {})
        found = status.blank(self.name)
        try:
            found = json.loads(await self.output("status", "--json")) if known.get("step") else found
        except (JobError, ApiError) as error:
            print(f"The run's figures cannot be read: {error}", file=sys.stderr)
        state = known.get("phase", "Pending").lower()
        failure = known.get("lastRestart")
        found |= {
            "state": state,
            "activity": None if state in status.ENDED else known.get("message"),
            "error": known.get("message") if state == "failed" else None,
            "step": max(found["step"] or 0, known.get("step", 0)),
            "steps": known.get("steps") or found["steps"],
            "restarts": known.get("restarts", 0),
            "last_restart": failure and f"{failure['pod']}: {failure['reason']}: {failure['message']}",
        }
        return status.with_open_step(found, manifest.from_cluster(raw).spec) if state == "running" else found

    async def output(self, command: str, *flags: str) -> bytes:
        """Of `kuberl COMMAND RUN FLAGS`."""
        job = manifest.from_cluster(raw := await self.job())
        async with self._reader(raw, job) as pod:
            words = ["kuberl", command, layout.run_place(job), *flags]
            code, output, errors = await self.cluster.execute(pod, MAIN, words)
        if code:
            kind = InputError if code == InputError.exit_status else JobError
            raise kind(errors.strip().removeprefix("error: ")[-2000:] or f"the command ended with status {code}")
        return output

    @contextlib.asynccontextmanager
    async def _reader(self, raw: Object, job: RLJob) -> AsyncIterator[Object]:
        for pod in await self.pods():
            if pod["metadata"]["labels"][ROLE_LABEL] == "coordinator" and _is_running(pod):
                yield pod
                return
        # A reader pod could attach the volume to the wrong node for a coordinator that is about to start.
        if (phase := raw.get("status", {}).get("phase", "Pending")).lower() not in status.ENDED:
            raise JobError(f"{self.name} is {phase}, and has no coordinator just now; try again soon")
        if not raw["status"].get("images", {}).get("cpu"):
            raise JobError(f"{self.name} never started, so it has no run; see `kuberl status`")
        made = await self.cluster.create(reader_pod(raw, job))
        try:
            yield await self._once_running(made["metadata"]["name"])
        finally:
            await self.cluster.delete(made, 0)

    async def _once_running(self, name: str) -> Object:
        started = time.monotonic()
        told = False
        while not _is_running(pod := await self.cluster.get("Pod", self.namespace, name) or {}):
            waited = time.monotonic() - started
            if waited > _START_SECONDS or pod.get("status", {}).get("phase") != "Pending":
                raise JobError(f"the pod {name}, which was to read the run, did not start; see `kubectl events`")
            if waited > 5 and not told:
                print(f"Waiting for the pod {name}, which reads the run's storage", file=sys.stderr)
                told = True
            await asyncio.sleep(0.3)
        return pod


def reader_pod(raw: Object, job: RLJob) -> Object:
    """It has none of the job's labels, or the operator would take it for a stray."""
    spec = job.spec
    claim = layout.run_claim(job)
    theirs = (spec.coordinator.pod_template or {}).get("spec")
    placing = ("nodeSelector", "tolerations", "imagePullSecrets", "serviceAccountName", "securityContext")
    container = {
        "name": MAIN,
        "image": spec.coordinator.image or spec.image or raw["status"]["images"]["cpu"],
        "command": ["sleep", str(_READER_SECONDS)],
        "env": [each.model_dump(exclude_defaults=True) for each in (*spec.env, *spec.coordinator.env) if not claim],
        "resources": spec.coordinator.resources or layout.RESOURCES,
        "securityContext": layout.CONTAINER_SECURITY,
        "volumeMounts": [{"name": "run", "mountPath": layout.STORAGE, "readOnly": True}] if claim else [],
    }
    names = {"generateName": f"{job.metadata.name}-reader-", "namespace": job.metadata.namespace}
    own: Object = {key: theirs[key] for key in placing if isinstance(theirs, dict) and theirs.get(key)}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": names | {"ownerReferences": [api.owner_reference(raw) | {"controller": False}]},
        "spec": {
            **own,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "securityContext": layout.POD_SECURITY | own.get("securityContext", {}),
            "containers": [container],
            "volumes": [{"name": "run", "persistentVolumeClaim": {"claimName": claim}}] if claim else [],
        },
    }


def _is_running(pod: Object) -> bool:
    states = {each["name"]: each["state"] for each in pod.get("status", {}).get("containerStatuses", ())}
    return "running" in states.get(MAIN, {})
