"""The pod that fills one slot."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kuberl.cluster import layout
from kuberl.cluster.api import Object
from kuberl.cluster.layout import (
    AGENT_PORT,
    CHECK,
    CODE_FOLDER,
    GRPC_PORT,
    HTTP_PORT,
    INDEX_LABEL,
    MAIN,
    ROLE_LABEL,
)
from kuberl.restarts import FROZEN_SECONDS
from kuberl.spec import document, roles
from kuberl.spec.cluster import POD_ROOT
from kuberl.spec.flags import ServeFlags
from kuberl.spec.job import JobSpec, RLJob
from kuberl.spec.services import EngineRole
from kuberl_operator import certificates, checking, children, kueue, storage, ties
from kuberl_operator.status import Images, Slot, Status

GPU = "nvidia.com/gpu"
MANIFEST = "kuberl.dev/manifest"
_ORIGIN = f"{POD_ROOT}/origin"
# An autoscaler that packs nodes would otherwise stop the job to save one.
_KEEP_IN_PLACE = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
# Kubernetes takes 50 s to call a node silent, and by default waits 300 s more before it evicts.
_SILENT_NODE_SECONDS = 10
# By default Kueue evicts a group that is not ready after 30 minutes, of which the images' pulls take some.
_READY_UNDER_KUEUE_SECONDS = 900
# To install packages, load a model and meet the other ranks.
_START_SECONDS = 7200
# Takes away what the coordinator's template may have that suits only a service among the job's other pods.
_ONLY_A_CHECK = {
    "spec": {
        "activeDeadlineSeconds": _START_SECONDS,
        "affinity": {"podAffinity": None},
        "containers": [{"name": MAIN, **dict.fromkeys(("startupProbe", "livenessProbe", "readinessProbe"))}],
    }
}
# For lists that a pod template merges into, what names an item.
_MERGE_KEYS = {"volumeMounts": "mountPath", "ports": "containerPort"}


def build(owner: Object, job: RLJob, slot: Slot, status: Status, claims: Mapping[str, Object]) -> Object:
    spec = job.spec
    role = "coordinator" if slot.role == CHECK else slot.role
    workload = next(each for each in roles.workloads(spec) if each.role == role)
    volumes, mounts = _volumes(owner, job, slot.role, claims, status.step)
    scraped = {"prometheus.io/scrape": "true", "prometheus.io/port": str(HTTP_PORT)} if slot.role != CHECK else {}
    is_tied = role != "sandbox" and storage.ties_to_one_node(job, claims, role)
    tolerations = [{"key": GPU, "operator": "Exists"}] if workload.gpus or is_tied else []
    if is_tied and role != "trainer":
        tolerations += _tolerations(spec.trainer.pod_template)
    pod: Object = {
        "metadata": {"annotations": scraped | (_KEEP_IN_PLACE if role in ("coordinator", "trainer") else {})},
        "spec": {
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # their variables collide with vLLM's
            "securityContext": layout.POD_SECURITY,
            "containers": [_container(owner, job, slot, workload, status) | {"volumeMounts": mounts}],
            "volumes": volumes,
            "tolerations": tolerations,
        },
    }
    if role == "sandbox":
        pod = merge(pod, {"spec": {"runtimeClassName": spec.sandbox and spec.sandbox.runtime_class_name}})
    if is_tied and slot.role != CHECK:
        pod = merge(pod, ties.marks(job.metadata.name, role, status))
    pod = merge(pod, workload.settings.pod_template or {})
    pod = merge(pod, _defaults(pod, workload, status, queued=bool(spec.queue_name)))
    if slot.role == CHECK:
        pod = merge(merge({"spec": {"affinity": {}}}, pod), _ONLY_A_CHECK)
    ours = children.metadata(owner, slot.name)
    ours["labels"] |= {ROLE_LABEL: slot.role, INDEX_LABEL: str(slot.index)}
    # Each pod carries the manifest that it was made from. With no defaults in it, an older image can read it too.
    manifest = {MANIFEST: _as_yaml(job.model_dump_json(exclude_defaults=True))} if slot.role != "sandbox" else {}
    ours["annotations"] = {**manifest, "kubectl.kubernetes.io/default-container": MAIN}
    required = {"apiVersion": "v1", "kind": "Pod", "metadata": ours, "spec": {"restartPolicy": "Never"}}
    return dict(merge(merge(pod, kueue.marks(owner, job.spec, slot, status)), required))


@functools.lru_cache(16)
def _as_yaml(manifest_json: str) -> str:
    """Once for all of a job's pods, since it takes longer than the rest of a pod."""
    return document.dump(json.loads(manifest_json))


def _defaults(pod: Object, workload: roles.Workload, status: Status, *, queued: bool) -> Object:
    """Requests and tolerations, for each resource and taint that the manifest says nothing of."""
    named = {each.get("key") for each in _tolerations(pod)}
    lasting = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _SILENT_NODE_SECONDS}
    taints = [f"node.kubernetes.io/{state}" for state in ("not-ready", "unreachable")]
    tolerations = [{"key": taint, **lasting} for taint in taints if taint not in named]
    containers = _at(pod, "spec", "containers") or ()
    main = next((each for each in containers if _at(each, "name") == MAIN), None)
    requested, limited = ({*(_at(main, "resources", part) or ())} for part in ("requests", "limits"))
    least = layout.RESOURCES["requests"] if workload.settings.resources is None else {}
    planned = {
        name: size for name, size in checking.requests(status, workload, queued=queued).items() if name not in limited
    }
    requests = {name: size for name, size in (least | planned).items() if name not in requested}
    container = {"name": MAIN, "resources": {"requests": requests}}
    return {"spec": {"tolerations": tolerations, "containers": [container]}}


def _tolerations(pod: Any) -> list[Object]:
    found = _at(pod, "spec", "tolerations")
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []


def _at(value: Any, *keys: str) -> Any:
    """A pod template may hold anything. It is for the API server to refuse it."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def merge(base: Any, patch: Any, key: str = "") -> Any:
    """Mappings merge and null removes. Listed mappings merge by name, or else are added. All else replaces."""
    if isinstance(base, dict) and isinstance(patch, dict):
        merged = base | {name: merge(base.get(name), value, name) for name, value in patch.items()}
        return {name: value for name, value in merged.items() if value is not None}
    if isinstance(base, list) and isinstance(patch, list) and all(isinstance(item, dict) for item in [*base, *patch]):
        by = _MERGE_KEYS.get(key, "name")
        items = {str(item.get(by, index)): item for index, item in enumerate(base)}
        for index, item in enumerate(patch, len(base)):
            name = str(item.get(by, index))
            # A variable has a value or a source, and a volume one source, so these are replaced whole.
            items[name] = item if key in ("env", "volumes") else merge(items.get(name), item)
        return list(items.values())
    return patch


def _flags(owner: Object, job: RLJob, slot: Slot) -> ServeFlags:
    def service(role: str) -> str:
        return f"{children.name_of(owner, role)}.{job.metadata.namespace}.svc:{GRPC_PORT}"

    flags = ServeFlags(
        "coordinator" if slot.role == CHECK else slot.role,
        check=slot.role == CHECK,
        identity=Path(POD_ROOT, "identity"),
        host="$(POD_IP)",
        port=GRPC_PORT,
        http_port=HTTP_PORT,
        rank=slot.index,
        exit_file=Path("/dev/termination-log"),
        job_name=job.metadata.name,
        json_logs=True,
    )
    if slot.role == "sandbox":
        return flags.but(unconfined=bool(job.spec.sandbox and job.spec.sandbox.unconfined))
    flags = flags.but(
        pod=True,
        job=Path(POD_ROOT, "job/job.yaml"),
        manifest_folder=Path(POD_ROOT, "home/files"),
        dir=layout.run_place(job),
        coordinator=service("coordinator"),
        gang=slot.name.rpartition("-")[2],
    )
    if flags.role != "coordinator":
        return flags
    return flags.but(
        agent_port=AGENT_PORT,
        environment=service("environment") if job.spec.interacts else "",
        sandbox=[service("sandbox")] if job.spec.sandbox_in_use else None,
        neighbours=Path(f"{_ORIGIN}/{job.metadata.namespace}") if storage.origin_claim(job) else None,
    )


def _default_image(spec: JobSpec, workload: roles.Workload, images: Images) -> str:
    served = spec.rollout if workload.role == "trainer" and spec.rollout.colocate else workload.settings
    if isinstance(served, EngineRole) and served.engine == "sglang":
        return images.sglang or images.cuda
    return images.cuda if workload.gpus else images.cpu


def _container(owner: Object, job: RLJob, slot: Slot, workload: roles.Workload, status: Status) -> Object:
    spec = job.spec
    settings = workload.settings
    env = [
        {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "KUBERL_CPU_LIMIT", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu"}}},
        {"name": "KUBERL_MEMORY_LIMIT", "valueFrom": {"resourceFieldRef": {"resource": "limits.memory"}}},
        {"name": "HOME", "value": f"{POD_ROOT}/home"},
        {"name": "USER", "value": "kuberl"},
    ]
    # NVIDIA's images ask for every GPU of the node, whatever the pod was given.
    if not workload.gpus:
        env.append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
    if slot.role == "sandbox":
        env.append({"name": "TMPDIR", "value": f"{POD_ROOT}/home"})
    theirs = settings.env if slot.role == "sandbox" else [*spec.env, *settings.env]
    if slot.role == CHECK:
        # Code of these roles is loaded there, and may read their secrets. The check sets their plain variables itself.
        secrets = [
            each for role in (spec.trainer, spec.environment, spec.reward) for each in role.env if each.value_from
        ]
        theirs = [*spec.env, *secrets, *settings.env]
    arguments = _flags(owner, job, slot).arguments()
    ready = f"/readyz?after={_READY_UNDER_KUEUE_SECONDS}" if spec.queue_name else "/readyz"

    def probe(path: str, period: int, failures: int) -> Object:
        timing = {"periodSeconds": period, "timeoutSeconds": 10, "failureThreshold": failures}
        return {"httpGet": {"path": path, "port": HTTP_PORT}, **timing}

    container = {
        "name": MAIN,
        "image": settings.image or spec.image or _default_image(spec, workload, status.images),
        "command": ["kuberl", *arguments[:2]],
        "args": arguments[2:],
        "env": merge(env, [each.model_dump(exclude_defaults=True) for each in theirs], "env"),
        "resources": merge(settings.resources or {}, {"limits": {GPU: workload.gpus}} if workload.gpus else {}),
        "securityContext": layout.CONTAINER_SECURITY,
    }
    serving = {
        "ports": [{"name": "grpc", "containerPort": GRPC_PORT}, {"name": "metrics", "containerPort": HTTP_PORT}],
        "startupProbe": probe(ready, 2, _START_SECONDS // 2),
        "livenessProbe": probe("/healthz", 10, FROZEN_SECONDS // 10),
    }
    return container if slot.role == CHECK else container | serving


def _volumes(
    owner: Object, job: RLJob, role: str, claims: Mapping[str, Object], step: int
) -> tuple[list[Object], list[Object]]:
    def identity(of: str) -> Object:
        keys = [{"key": key, "path": path} for path, key in certificates.secret_keys(of).items()]
        return {"secret": {"secretName": children.name_of(owner, "identities"), "items": keys, "defaultMode": 0o440}}

    manifest = {"path": "job.yaml", "fieldRef": {"fieldPath": f"metadata.annotations['{MANIFEST}']"}}
    sources: dict[str, tuple[str, Object]] = {
        "job": (f"{POD_ROOT}/job", {"downwardAPI": {"items": [manifest]}}),
        "identity": (f"{POD_ROOT}/identity", identity(role)),
        "home": (f"{POD_ROOT}/home", {"emptyDir": {}}),
        "shm": ("/dev/shm", {"emptyDir": {"medium": "Memory"}}),
    }
    if role == "trainer" and job.spec.rollout.colocate:
        sources["rollout-identity"] = (layout.ROLLOUT_IDENTITY, identity("rollout"))
    if job.spec.code.config_map:
        sources["code"] = (CODE_FOLDER, {"configMap": {"name": job.spec.code.config_map}})
    if role == "sandbox":
        sources = {name: sources[name] for name in ("identity", "home")}
    if role == CHECK:
        del sources["identity"]
    volumes = [{"name": name, **source} for name, (_, source) in sources.items()]
    mounts = [{"name": name, "mountPath": path} for name, (path, _) in sources.items()]
    paths = {mount.path: mount.claim_name for mount in job.spec.mounts if role != "sandbox"}
    # A claim's first pod decides its zone, and that must be the trainer and not the check.
    if (own := layout.run_claim(job)) and (
        storage.is_bound(claims[own]) if role == CHECK else roles.uses_run_folder(job.spec, role)
    ):
        paths[layout.STORAGE] = own
    # A claim that is mounted twice must still be one volume.
    for index, claim in enumerate(dict.fromkeys(paths.values())):
        source = {"claimName": claim, "readOnly": storage.is_read_only(claims[claim])}
        volumes.append({"name": f"claim-{index}", "persistentVolumeClaim": source})
        mounts += [{"name": f"claim-{index}", "mountPath": path} for path in paths if paths[path] == claim]
    if role in ("coordinator", CHECK) and (claim := storage.origin_to_mount(job, claims, step)):
        volumes.append({"name": "origin", "persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
        mounts.append({"name": "origin", "mountPath": _ORIGIN})
    return volumes, mounts
