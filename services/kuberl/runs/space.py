"""Telling a full disk from other failures."""

import errno
import shutil
from pathlib import Path

from kuberl.errors import JobError

# torch and safetensors report a failed write in words of their own, so the disk itself is asked too.
_NEARLY_NOTHING = 1 << 20


def full_disk(error: BaseException, folder: Path | str) -> JobError | None:
    """What to tell the user, if a full disk is the cause of this error."""
    said = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    said = said or any(text in str(error) for text in ("No space left on device", "Disk quota exceeded"))
    try:
        if not said and ("://" in str(folder) or shutil.disk_usage(folder).free > _NEARLY_NOTHING):
            return None
    except OSError:
        return None
    return JobError(
        f"{folder}: the disk is full. The run is whole: make room, or set checkpoint.keep and "
        "checkpoint.journalSteps, and the same job goes on from here."
    )
