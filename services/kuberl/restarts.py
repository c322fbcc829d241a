"""The restart policy. The local launcher, a pod with several ranks and the operator all decide by it. No I/O here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from kuberl.errors import CRASHED, STOPPED, InputError, JobError

# How long a process that has been ready may leave its probe unanswered, and how long it may use no CPU meanwhile.
FROZEN_SECONDS = 60
IDLE_SECONDS = 5
# How long a gang's other members get to exit, when the only error so far is a broken collective.
GANG_WAIT_SECONDS = 5
_COLLECTIVE = re.compile("gloo|nccl|tcpstore|dist(store|network)error", re.IGNORECASE)


class Cause(StrEnum):
    INVALID_INPUT = "InvalidInput"
    JOB_ERROR = "JobError"
    DISRUPTED = "Disrupted"
    CRASHED = "Crashed"


@dataclass(frozen=True)
class Exit:
    """The end of a process or pod that should still be running."""

    name: str
    status: int | None = None  # negative for a signal; None if it froze or never ran
    message: str = ""  # what it wrote to its exit file
    seconds_ago: float = 0.0
    disrupted: bool = False  # the cluster deleted, evicted or pre-empted it
    was_ready: bool = True  # at any time in the job

    @property
    def cause(self) -> Cause:
        if self.disrupted:
            return Cause.DISRUPTED
        # Python and argparse use these statuses too, but leave no message.
        fatal = {InputError.exit_status: Cause.INVALID_INPUT, JobError.exit_status: Cause.JOB_ERROR}
        return fatal.get(self.status or 0, Cause.CRASHED) if self.message else Cause.CRASHED

    @property
    def is_fatal(self) -> bool:
        return self.cause in (Cause.INVALID_INPUT, Cause.JOB_ERROR)

    @property
    def is_broken_collective(self) -> bool:
        return self.status == CRASHED and bool(_COLLECTIVE.search(self.message))


@dataclass(frozen=True)
class Verdict:
    action: Literal["restart", "fail", "fail to start", "give up"]
    blamed: Exit
    crashes: int  # with this one, if it counts


def judge(exits: Sequence[Exit], running: int, crashes: int, most_crashes: int) -> Verdict | None:
    """What to do about a gang, or a single process, of which `running` members are left. None: nothing yet.

    One rank's end makes all the others crash, so a gang is judged by the likeliest cause among its exits.
    """

    def blame_order(each: Exit) -> tuple[bool, bool, bool, float, bool]:
        return (
            not each.is_fatal,
            not each.disrupted,
            each.is_broken_collective,
            -each.seconds_ago,
            each.status == CRASHED,
        )

    blamed = min(exits, key=blame_order, default=None)
    if blamed is None or (blamed.is_broken_collective and running and blamed.seconds_ago < GANG_WAIT_SECONDS):
        return None
    if blamed.is_fatal:
        return Verdict("fail", blamed, crashes)
    if blamed.disrupted:
        return Verdict("restart", blamed, crashes)
    if not blamed.was_ready and (blamed.status or 0) > 0 and blamed.status != STOPPED:
        return Verdict("fail to start", blamed, crashes + 1)
    return Verdict("restart" if crashes < most_crashes else "give up", blamed, crashes + 1)


def is_frozen(silent_seconds: float, idle_seconds: float = 0.0) -> bool:
    return silent_seconds > FROZEN_SECONDS or idle_seconds > IDLE_SECONDS


def backoff_seconds(crashes: int) -> int:
    """After so many losses with no step between them. A short outage must not use up a cluster job's limit."""
    return 0 if crashes < 2 else 10 << min(crashes - 2, 4)
