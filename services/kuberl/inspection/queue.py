"""Whether a run is waiting in Slurm's queue."""

import functools
import shutil
import subprocess
import time

from kuberl.runs.folder import RunFolder

# `status --watch` looks far more often than Slurm's controller should be asked.
_KEPT_SECONDS = 15


def waiting_job(run: RunFolder) -> str | None:
    """The id of the Slurm job that is to go on with this run, unless it has been cancelled."""
    try:
        job = run.slurm_job.read_text()
    except FileNotFoundError:
        return None
    return job if _is_listed(job, time.time() // _KEPT_SECONDS) else None


@functools.lru_cache(64)
def _is_listed(job: str, _period: float) -> bool:
    command = ["squeue", "--noheader", "--format=%i", f"--jobs={job}"]
    return bool(shutil.which("squeue") and subprocess.run(command, capture_output=True).stdout.strip())
