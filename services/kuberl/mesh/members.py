"""The job's live processes, tracked by their heartbeats. The clock is passed in."""

import math
from collections import deque

from kuberl.v1.coordinator_pb2 import Member

# Long enough for a busy machine. A process that died is noticed sooner, when a call to it fails.
EXPIRY_SECONDS = 20.0
# For a replica whose work another can take up at no loss.
SHORT_EXPIRY_SECONDS = 3.5
# In a job with more members than this, rollout replicas send heartbeats less often, and expire later in proportion.
_HEARTBEATS_PER_SECOND = 48
_SLOWEST_PACE = 4.0


class Members:
    def __init__(self) -> None:
        self._by_name: dict[str, tuple[Member, float]] = {}
        self._paces: dict[str, float] = {}
        self._replaced: deque[str] = deque(maxlen=4096)

    def renew(self, member: Member, now: float) -> bool:
        """Returns False for a process that another has replaced."""
        known = self._by_name.get(member.name)
        if known is None or known[0].id != member.id:
            if member.id in self._replaced:
                return False
            if known is not None:
                self._replaced.append(known[0].id)
        self._by_name[member.name] = (member, now)
        if member.role == "rollout":
            self._paces[member.name] = min(max(len(self._by_name) / _HEARTBEATS_PER_SECOND, 1), _SLOWEST_PACE)
        if member.leaving:
            del self._by_name[member.name]
        return True

    def pace(self, name: str) -> float:
        """Seconds until its next heartbeat."""
        return self._paces.get(name, 1)

    def expire(self, now: float) -> list[Member]:
        """Removes the silent ones. They are members again if they come back."""
        ages = [(member, (now - seen) / self.pace(member.name)) for member, seen in self._by_name.values()]
        limits = {role: _limit(sorted(age for m, age in ages if m.role == role)) for role in ("rollout", "reward")}
        silent = [m for m, age in ages if age > min(limits.get(m.role, math.inf), EXPIRY_SECONDS / self.pace(m.name))]
        for member in silent:
            del self._by_name[member.name]
        return silent

    def of(self, *roles: str) -> list[Member]:
        return [member for member, _ in self._by_name.values() if member.role in roles]


def _limit(ages: list[float]) -> float:
    """The silence after which a replica expires, given its role's sorted ages since their last heartbeats."""
    # If every replica is late, it is the coordinator that is behind.
    if not ages or ages[0] > SHORT_EXPIRY_SECONDS / 2:
        return EXPIRY_SECONDS
    # In a large pool some are fresh even when heartbeats queue up, so the lower quartile measures the queue.
    backlog = 8 * ages[len(ages) // 4] if len(ages) >= 8 else 0
    return min(max(SHORT_EXPIRY_SECONDS, backlog), EXPIRY_SECONDS)
