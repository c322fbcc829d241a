"""A job's services as processes of this machine: their commands, ports and identities."""

import dataclasses
import datetime
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from kuberl.errors import InputError
from kuberl.host import default_environment
from kuberl.launch import forks
from kuberl.launch.fit import shares_a_gpu
from kuberl.launch.process import Ports, Process
from kuberl.launch.serve import STOP_SECONDS
from kuberl.mesh import identity
from kuberl.runs.folder import RunFolder
from kuberl.spec import manifest, roles
from kuberl.spec.flags import ServeFlags
from kuberl.spec.job import JobSpec, RLJob

HOST = "127.0.0.1"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class LocalJob:
    """`private` is a folder for keys and other files that must not outlive the launcher."""

    told_to_stop = False
    stop_seconds = STOP_SECONDS

    def __init__(
        self,
        job: RLJob,
        fitted: JobSpec,
        manifest_folder: Path,
        run: RunFolder,
        private: Path,
        gpus: Sequence[str],
        mode: roles.Mode,
        template: forks.Template | None,
    ) -> None:
        self._ports = Ports(HOST)
        self._logs = run.logs
        self._private = private
        self._gpus = gpus
        self._template = template
        workloads = roles.workloads(fitted, mode)
        self._workloads = {each.role: each for each in workloads}
        self.teachers = len(roles.teachers(fitted, mode))
        # Other processes are started with these addresses, so the ports are chosen now.
        ports = {
            (each.role, index): self._ports.reserve()
            for each in workloads
            for index in range(each.replicas)
            if each.role in ("coordinator", "environment", "sandbox")
        }
        self.coordinator_address = f"{HOST}:{ports['coordinator', 0]}"
        now = datetime.datetime.now(datetime.UTC)
        lifetime = datetime.timedelta(days=3650)
        authority = identity.new_authority(now)
        self.observer = identity.issue(authority, identity.OBSERVER, now, lifetime)
        (private / "job.yaml").write_text(manifest.dump(job), "utf-8")
        (private / "fitted.yaml").write_text(manifest.dump(job.model_copy(update={"spec": fitted})), "utf-8")
        run.logs.mkdir(parents=True, exist_ok=True)
        self._common = ServeFlags(
            "",
            job=private / "job.yaml",
            fitted=private / "fitted.yaml",
            manifest_folder=manifest_folder,
            dir=str(run.path.absolute()),
            coordinator=self.coordinator_address,
            mode=mode,
            shared_gpu=shares_a_gpu(fitted, len(gpus), mode),
            turns=private / "turns" if roles.colocates(fitted, mode) else None,
            host=HOST,
            exit_with_stdin=True,
            job_name=job.metadata.name,
        )
        own: dict[str, dict[str, object]] = {
            "coordinator": {
                "environment": f"{HOST}:{ports['environment', 0]}" if ("environment", 0) in ports else "",
                "sandbox": [f"{HOST}:{port}" for (role, _), port in ports.items() if role == "sandbox"],
            },
            "sandbox": {"unconfined": bool(fitted.sandbox and fitted.sandbox.unconfined), "job": None, "dir": None},
        }
        self.processes: list[Process] = []
        unused_gpus = itertools.cycle(gpus)
        for workload in workloads:
            next_gpus = iter(gpus) if workload.colocated else unused_gpus  # the trainer has the first
            identity.issue(authority, workload.role, now, lifetime).write(private / workload.role)
            for replica in range(workload.replicas):
                flags = self._common.but(port=ports.get((workload.role, replica), 0), **own.get(workload.role, {}))
                its_gpus = list(itertools.islice(next_gpus, workload.gpus))
                for index in range(replica * workload.processes, (replica + 1) * workload.processes):
                    self.processes.append(self._process(workload, index, flags, its_gpus))

    def add_replicas(self, role: str, indices: Sequence[int]) -> list[Process]:
        """They are not yet started. Raises if this machine has no room for them."""
        if (workload := self._workloads.get(role)) is None:
            raise InputError(f"this run has no {role} replicas")
        others = [each for each in self.processes if not (workload.colocated and each.role == "trainer")]
        free = [gpu for gpu in self._gpus if not any(gpu in process.gpus for process in others)]
        if len(free) < len(indices) * workload.gpus:
            raise InputError(f"that takes {len(indices) * workload.gpus} more GPUs, and {len(free)} are free")
        shared = dataclasses.replace(workload, replicas=max(indices, default=0) + 1)
        added = [
            self._process(shared, index, self._common, [free.pop(0) for _ in range(workload.gpus)]) for index in indices
        ]
        self.processes += added
        return added

    def remove(self, name: str) -> None:
        self.processes = [each for each in self.processes if each.name != name]

    async def close(self) -> None:
        for process in self.processes:
            process.kill()
        self._ports.close()

    def _process(self, workload: roles.Workload, index: int, flags: ServeFlags, gpus: list[str]) -> Process:
        role = workload.role
        flags = flags.but(role=role, rank=index, identity=self._private / role, http_port=self._ports.reserve())
        env = _environment(workload, gpus if self._gpus else None)
        # A role's own variables may be ones that a library reads as it loads.
        template = self._template if role in forks.ROLES and not (gpus or workload.settings.env) else None
        name = f"{role}-{index}"
        return Process(flags, env, self._logs / f"{name}.log", self._private / f"{name}.exit", gpus, template)


def _environment(workload: roles.Workload, gpus: list[str] | None) -> dict[str, str]:
    defaults = default_environment(workload.role, workload.replicas * workload.processes, workload.gpus)
    required = {
        "GLOO_SOCKET_IFNAME": _LOOPBACK,
        "NCCL_SOCKET_IFNAME": _LOOPBACK,
    }
    # Left unset on a machine with no GPU, where an empty value would make vLLM expect one.
    if gpus is not None:
        required["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return {**defaults, **os.environ, **required, **workload.settings.plain_env}
