"""`kuberl submit`."""

import asyncio
import base64
import hashlib
import sys
from pathlib import Path
from typing import Any

from kuberl.cluster import api
from kuberl.cluster.api import Object
from kuberl.cluster.layout import ARCHIVE, JOB_LABEL
from kuberl.errors import InputError
from kuberl.launch import bundle
from kuberl.runs.folder import RunFolder
from kuberl.spec import manifest
from kuberl.spec.job import RLJob


def submit(job: RLJob, folder: Path, namespace: str | None, *, check: bool) -> None:
    """`job` has its paths as they were written."""
    if namespace and job.metadata.namespace not in (None, namespace):
        raise InputError(f"--namespace {namespace}: the manifest says {job.metadata.namespace}; remove one")
    collected = bundle.collect(job.spec, folder)
    packed = bundle.pack(collected.files) if collected.files else None
    if packed and (images := bundle.images_named(job.spec, folder, collected)):
        packed = bundle.pack(collected.files | images)
    sent = collected.spec
    if check and (remote := [*collected.remote, *([sent.model.origin.run] if sent.model.origin else [])]):
        print(f"{remote[0]} is not on this machine, so data and rewards are checked in the cluster.", file=sys.stderr)
    elif check:
        from kuberl.launch.preflight import preflight, summary

        spec = manifest.with_absolute_paths(job, folder).spec
        checked, tasks, *_ = preflight(spec, folder, RunFolder.default(job))
        print(*summary(tasks), sep="\n", file=sys.stderr)
        sent = sent.model_copy(update={"sandbox": checked.sandbox})
    wanted = _as_written(job.model_copy(update={"spec": sent}).model_dump(), job.model_dump(exclude_unset=True))
    if sent.sandbox:
        wanted["spec"].setdefault("sandbox", {})
    with api.explaining():
        namespace = wanted["metadata"]["namespace"] = namespace or job.metadata.namespace or api.current_namespace()
        asyncio.run(_apply(wanted, packed))
    print(f"rljob/{job.metadata.name}")
    print(f"Watch it with: kuberl status {job.metadata.name} -n {namespace} --watch", file=sys.stderr)


def _as_written(value: Any, written: Any) -> Any:
    """Only the settings that the user gave, defaults included, so that a later `kubectl scale` or patch stands."""
    if isinstance(written, dict):
        return {key: _as_written(value[key], each) for key, each in written.items()}
    return list(map(_as_written, value, written)) if isinstance(written, list) else value


async def _apply(job: Object, packed: bytes | None) -> None:
    async with api.connect("kuberl") as cluster:
        if packed is None:
            await cluster.apply(job)
            return
        names = job["metadata"]
        # Named for its content, so that new code is a change to the job.
        name = f"{names['name']}-code-{hashlib.sha256(packed).hexdigest()[:8]}"
        job["spec"].setdefault("code", {})["configMap"] = name
        files: Object = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name, "namespace": names["namespace"], "labels": {JOB_LABEL: names["name"]}},
            "binaryData": {ARCHIVE: base64.b64encode(packed).decode()},
        }
        # A job that is refused must leave nothing behind, and one that is taken must find its files.
        await cluster.apply(job, dry_run=True)
        await cluster.apply(files)
        files["metadata"]["ownerReferences"] = [api.owner_reference(await cluster.apply(job))]
        await cluster.apply(files)
