"""Telling a write that was refused for its size from other failures."""

import contextlib
import errno
import os
import resource
import shutil
import traceback
from pathlib import Path

from kuberl.errors import JobError

# torch and safetensors report a failed write in words of their own, so the disk itself is asked too.
_NEARLY_NOTHING = 1 << 20


def refused_write(error: BaseException, folder: Path | str) -> JobError | None:
    """What to tell the user, if a full disk or a limit on the size of files is the cause of this error."""
    text = "".join(traceback.format_exception(error))
    if os.strerror(errno.EFBIG) in text or "EntityTooLarge" in text or _has_file_at_limit(folder):
        most = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        limit = "its file system or store" if most == resource.RLIM_INFINITY else f"`ulimit -f` ({most:,} bytes)"
        return JobError(
            f"{folder}: a file is too large for {limit}. The run is whole: raise that limit, and the same job goes "
            "on from here."
        )
    said = any(os.strerror(number) in text for number in (errno.ENOSPC, errno.EDQUOT))
    try:
        if not said and ("://" in str(folder) or shutil.disk_usage(folder).free > _NEARLY_NOTHING):
            return None
    except OSError:
        return None
    return JobError(
        f"{folder}: the disk is full. The run is whole: make room, or set checkpoint.keep and "
        "checkpoint.journalSteps, and the same job goes on from here."
    )


def _has_file_at_limit(folder: Path | str) -> bool:
    """Among the checkpoints, whose writer does not pass on why it failed."""
    most = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    with contextlib.suppress(OSError):
        return any(path.stat().st_size == most for path in Path(str(folder)).glob("checkpoints/.step-*/*"))
    return False
