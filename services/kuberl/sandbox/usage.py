"""What an execution is using, as seen from outside it."""

import contextlib
import os
import shutil
import stat
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

# So that a great many empty files count too.
_ENTRY_BYTES = 4096


def pids() -> Iterator[int]:
    return (int(name) for name in os.listdir("/proc") if name.isdecimal())  # noqa: PTH208


def members(group: int) -> list[int]:
    found = []
    for pid in pids():
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == group:
                found.append(pid)
    return found


def status(pid: int, *names: str) -> int:
    """The sum of these numbers in a process's status, or 0 if it has gone."""
    try:
        lines = Path(f"/proc/{pid}/status").read_bytes().split(b"\n")
    except OSError:
        return 0
    wanted = tuple(f"{name}:".encode() for name in names)
    return sum(int(line.split()[1]) for line in lines if line.startswith(wanted))


def overfills(folder: str, processes: Iterable[int], limit: int) -> bool:
    """Counts files that were deleted but are still open. A folder that cannot be read through is taken for full."""
    used = 0
    folders = [folder]
    unlinked = {}
    for pid in processes:
        with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    if stat.S_ISREG((found := descriptor.stat()).st_mode) and not found.st_nlink:
                        unlinked[found.st_ino] = found.st_blocks * 512
    while folders and used <= limit:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):
                        used += max(entry.stat(follow_symlinks=False).st_blocks * 512, _ENTRY_BYTES)
                        folders += [entry.path] if entry.is_dir(follow_symlinks=False) else []
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return True
    return used + sum(unlinked.values()) >= limit


def remove(folder: str) -> None:
    """However deep it is, and whatever modes are in it."""
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):
        for command in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
            subprocess.run([*command, "--", folder], stderr=subprocess.DEVNULL, check=False)
