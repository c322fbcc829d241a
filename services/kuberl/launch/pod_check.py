"""`kuberl check` as a pod, which the operator runs before a job takes any GPU."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

from kuberl.errors import InputError
from kuberl.launch.preflight import preflight, summary
from kuberl.memory.hardware import Hardware
from kuberl.memory.plan import Problem, pod_memory, replica_memory
from kuberl.models import stored
from kuberl.runs import stores
from kuberl.runs.folder import RunFolder
from kuberl.spec import manifest, roles
from kuberl.spec.caveats import caveats
from kuberl.spec.flags import ServeFlags
from kuberl.spec.job import JobSpec

log = logging.getLogger(__name__)

# The nodes are not known here. A replica whose whole copy is larger than this can fall back to buckets.
_LEAST_HOST = 128 << 30


def check(flags: ServeFlags) -> str:
    """Returns what each role's pod needs, as JSON for the operator."""
    assert flags.job and flags.manifest_folder and flags.dir
    spec = manifest.with_absolute_paths(manifest.read(flags.job), flags.manifest_folder).spec
    run = RunFolder(stores.locate(flags.dir), flags.neighbours)
    if elsewhere := list(_set_up_otherwise(spec)):
        log.info("the code of these roles is checked when they start: %s", ", ".join(elsewhere))
    checked = preflight(spec, flags.manifest_folder, run, elsewhere=elsewhere)
    if checked.spec != spec:
        raise InputError("spec.sandbox: your code takes `sandbox`, but the job has none; add `sandbox: {}`")
    if _is_on_the_hub(spec):
        stored.check_published(spec.model)
    for line in summary(checked.tasks):
        log.info("%s", line)
    for caveat in caveats(spec):
        log.warning("%s", caveat)
    problem = checked.problem(Hardware(host=_LEAST_HOST), paged=spec.rollout.prefers_paged)
    memories = pod_memory(problem)
    if taught := checked.teacher_problems(None, paged=spec.teacher.prefers_paged).values():
        memories["teacher"] = max(map(replica_memory, taught))
    return json.dumps(
        [
            {"role": role, "memory": memory, "disk": _downloads(problem) if role == "trainer" else 0}
            for role, memory in memories.items()
        ]
    )


def _set_up_otherwise(spec: JobSpec) -> Iterator[str]:
    """The roles whose code may need packages, files or a GPU that this pod, which is like the coordinator's, lacks."""
    for each in roles.workloads(spec):
        template = (each.settings.pod_template or {}).get("spec")
        if each.role in ("trainer", "reward", "environment") and (
            (each.settings.image or spec.image) != (spec.coordinator.image or spec.image)
            or (isinstance(template, dict) and "containers" in template)
            or (each.role == "reward" and each.gpus)
        ):
            yield each.role


def _is_on_the_hub(spec: JobSpec) -> bool:
    return bool(spec.model.name) and not Path(spec.model.location).is_dir()


def _downloads(problem: Problem) -> int:
    """The bytes that a trainer pod puts on its node's disk."""
    spec = problem.spec
    variables = {each.name for each in (*spec.env, *spec.trainer.env)}
    if _is_on_the_hub(spec) and not variables & {"HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"}:
        return 2 * problem.shape.parameters  # most are published in bfloat16
    if spec.model.origin and spec.storage.uri and "XDG_CACHE_HOME" not in variables:
        return 4 * problem.shape.parameters
    return 0
