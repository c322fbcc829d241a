"""`kuberl scale`."""

import asyncio
import time

from kuberl.errors import InputError, JobError
from kuberl.runs import files
from kuberl.runs.folder import RunFolder, names_a_folder

_ANSWER_SECONDS = 10


def scale(run: str, replicas: int, namespace: str | None, role: str = "rollout") -> None:
    if replicas < 1:
        raise InputError(f"N: a job needs at least 1 {role} replica, not {replicas}")
    if names_a_folder(run, namespace):
        _scale_here(RunFolder.at(run), replicas, role)
    else:
        from kuberl.cluster import api

        async def patch() -> None:
            async with api.connect("kuberl") as cluster:
                await cluster.scale(namespace or api.current_namespace(), run, replicas, role)

        with api.explaining(f"{run} is not a run folder, and "):
            asyncio.run(patch())
    print(f"{run}: {replicas} " + ("replicas of each teacher" if role == "teacher" else "rollout replicas"))


def _scale_here(run: RunFolder, replicas: int, role: str) -> None:
    """The launcher deletes the request file once it has acted, and writes a refusal file if it refuses."""
    run.state()
    run.scale_refusal.unlink(missing_ok=True)
    files.replace(run.scale_request, (str(replicas) if role == "rollout" else f"{replicas} {role}").encode())
    deadline = time.monotonic() + _ANSWER_SECONDS
    while run.scale_request.exists():
        if time.monotonic() > deadline:
            run.scale_request.unlink(missing_ok=True)
            raise JobError(f"{run.path}: no `kuberl run` is running there")
        time.sleep(0.05)
    if run.scale_refusal.exists():
        raise InputError(run.scale_refusal.read_text())
