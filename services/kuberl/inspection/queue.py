"""What Slurm says of the job that was submitted for a run."""

import functools
import shutil
import subprocess
import time

from kuberl.runs.folder import RunFolder

# `status --watch` looks far more often than Slurm's controller should be asked.
_KEPT_SECONDS = 15


def slurm_job(run: RunFolder) -> tuple[str, str] | None:
    """Its id and its state, such as PENDING, until it has ended."""
    try:
        job = run.slurm_job.read_text()
    except FileNotFoundError:
        return None
    return (job, state) if (state := _state(job, time.time() // _KEPT_SECONDS)) else None


@functools.lru_cache(64)
def _state(job: str, _period: float) -> str:
    if not shutil.which("squeue"):
        return ""
    command = ["squeue", "--noheader", "--format=%T", f"--jobs={job}"]
    state = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return "" if state in ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT") else state
