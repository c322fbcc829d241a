"""`kuberl run` and `kuberl submit` with `--launcher slurm` or `ray`."""

import contextlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from kuberl.cli.run import locked, run
from kuberl.errors import InputError, JobError
from kuberl.inspection.queue import slurm_job
from kuberl.launch import slurm
from kuberl.launch.launcher import replicas_of
from kuberl.runs import files
from kuberl.runs.folder import RunFolder
from kuberl.spec import manifest
from kuberl.spec.job import RLJob


def run_on_ray(job: RLJob, manifest_folder: Path, folder: RunFolder) -> None:
    if not importlib.util.find_spec("ray"):
        raise InputError("--launcher ray: Ray is not installed; install the version that the cluster runs")
    from kuberl.launch.ray import Ray

    run(job, manifest_folder, folder, Ray(lambda text: print(text, file=sys.stderr)))


def run_on_slurm(job: RLJob, manifest_folder: Path, folder: RunFolder) -> None:
    allocation = slurm.Slurm()
    before = folder.last_step()
    try:
        try:
            run(job, manifest_folder, folder, allocation)
        except KeyboardInterrupt:
            if not allocation.should_requeue(progressed=folder.last_step() > before):
                raise
            print(f"Slurm job {allocation.job} is queued again, and will go on by itself.", file=sys.stderr)
            files.replace(folder.slurm_job, allocation.job.encode())
            allocation.requeue()
    except JobError as error:
        # Nobody watches a batch job's output, so `status` must show this too.
        with contextlib.suppress(OSError):
            if folder.submitted.exists() and folder.state().state == "stopped":
                folder.update(state="failed", error=str(error))
        raise


def submit_to_slurm(job: RLJob, manifest_folder: Path, folder: RunFolder, flags: Sequence[str], *, check: bool) -> None:
    if other := slurm_job(folder):
        raise InputError(f"{folder.path}: Slurm job {other[0]} is using it; scancel that, or choose another --dir")
    folder.check_continuation(job, manifest_folder)
    if folder.has_completed(job, manifest_folder):
        raise InputError(f"{folder.path}: is complete; raise training.steps or epochs, or choose another --dir")
    room = slurm.room_for(replicas_of(job.spec), flags)
    if check:
        from kuberl.launch.preflight import preflight, summary

        print(*summary(preflight(job.spec, manifest_folder, folder).tasks), sep="\n", file=sys.stderr)
    with locked(folder.local):
        if not folder.exists():
            folder.open(job, manifest_folder, {})
        if folder.state().state != "complete":
            folder.update(state="stopped", error=None)
        folder.logs.mkdir(exist_ok=True)
        # A copy, so that the manifest can be edited for the next job while this one waits.
        files.replace(folder.submitted, manifest.dump(job).encode())
        place = [f"--dir={folder.path.absolute()}", f"--manifest-folder={manifest_folder}", "--launcher=slurm"]
        command = [sys.executable, "-P", "-m", "kuberl", "run", str(folder.submitted.absolute()), *place]
        queued = slurm.submit(job.metadata.name, command, folder.logs.absolute() / "launcher.log", [*room, *flags])
        files.replace(folder.slurm_job, queued.encode())
    print(queued)
    print(f"Asked Slurm for: {' '.join([*room, *flags])}", file=sys.stderr)
    print(f"Watch it with: kuberl status {folder.path} --watch", file=sys.stderr)
