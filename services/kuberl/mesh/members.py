"""The job's live processes, tracked by their heartbeats. The clock is passed in."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from kuberl.v1.coordinator_pb2 import Member

# Long enough for a busy machine. A process that died is noticed sooner, when a call to it fails.
EXPIRY_SECONDS = 20.0
# For a replica whose work another can take up at no loss.
SHORT_EXPIRY_SECONDS = 3.5
# In a job with more members than this, rollout replicas send heartbeats less often, and expire later in proportion.
_HEARTBEATS_PER_SECOND = 48
_SLOWEST_PACE = 4.0


class _Heartbeat(NamedTuple):
    member: Member
    time: float
    pace: float  # seconds until the next is due


class Members:
    def __init__(self) -> None:
        self._latest: defaultdict[str, dict[str, _Heartbeat]] = defaultdict(dict)  # by role, then by name
        self._replaced: deque[str] = deque(maxlen=4096)

    def renew(self, member: Member, now: float) -> bool:
        """Returns False for a process that another has replaced."""
        by_name = self._latest[member.role]
        known = by_name.get(member.name)
        if known is None or known.member.id != member.id:
            if member.id in self._replaced:
                return False
            if known is not None:
                self._replaced.append(known.member.id)
        count = sum(map(len, self._latest.values())) + (known is None)
        pace = min(max(count / _HEARTBEATS_PER_SECOND, 1), _SLOWEST_PACE) if member.role == "rollout" else 1
        by_name[member.name] = _Heartbeat(member, now, pace)
        if member.leaving:
            del by_name[member.name]
        return True

    def pace(self, name: str) -> float:
        """Seconds until its next heartbeat."""
        return known.pace if (known := self._latest["rollout"].get(name)) else 1

    def expire(self, now: float) -> list[Member]:
        """Removes the silent ones. They are members again if they come back."""
        silent = []
        for role, by_name in self._latest.items():
            ages = [(now - time) / pace for _, time, pace in by_name.values()]
            limit = _limit(sorted(ages)) if role in ("rollout", "teacher", "reward") else EXPIRY_SECONDS
            for (member, time, _), age in zip(list(by_name.values()), ages, strict=True):
                if age > limit or now - time > EXPIRY_SECONDS:
                    silent.append(by_name.pop(member.name).member)
        return silent

    def of(self, *roles: str) -> list[Member]:
        return [heartbeat.member for role in roles for heartbeat in self._latest[role].values()]


def ids_of(members: Iterable[Member]) -> str:
    return ",".join(member.id for member in members)


def _limit(ages: list[float]) -> float:
    """The silence after which a replica expires, given its role's sorted ages since their last heartbeats."""
    # If every replica is late, it is the coordinator that is behind.
    if not ages or ages[0] > SHORT_EXPIRY_SECONDS / 2:
        return EXPIRY_SECONDS
    # In a large pool some are fresh even when heartbeats queue up, so the lower quartile measures the queue.
    backlog = 8 * ages[len(ages) // 4] if len(ages) >= 8 else 0
    return min(max(SHORT_EXPIRY_SECONDS, backlog), EXPIRY_SECONDS)
