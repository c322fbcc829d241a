"""Who is in the job, as the coordinator sees it. The clock is passed in."""

from collections import deque

from kuberl.v1.coordinator_pb2 import Member

# Long enough for a busy machine. A process that died is noticed sooner, when a call to it fails.
EXPIRY_SECONDS = 20.0
# For a replica whose work another can take up at no loss.
SHORT_EXPIRY_SECONDS = 3.5


class Members:
    def __init__(self) -> None:
        self._by_name: dict[str, tuple[Member, float]] = {}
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
        if member.leaving:
            del self._by_name[member.name]
        return True

    def expire(self, now: float) -> list[Member]:
        """Removes the silent ones. They are members again if they come back."""
        ages = [(member, now - seen) for member, seen in self._by_name.values()]
        limits = {role: _limit(sorted(age for m, age in ages if m.role == role)) for role in ("rollout", "reward")}
        silent = [member for member, age in ages if age > limits.get(member.role, EXPIRY_SECONDS)]
        for member in silent:
            del self._by_name[member.name]
        return silent

    def of(self, *roles: str) -> list[Member]:
        return [member for member, _ in self._by_name.values() if member.role in roles]


def _limit(ages: list[float]) -> float:
    """A replica is judged against its fellows: when all are late, it is the coordinator that is behind."""
    if not ages or ages[0] > SHORT_EXPIRY_SECONDS / 2:
        return EXPIRY_SECONDS
    # In a large pool some are always fresh, even with a long queue of heartbeats.
    return min(max(SHORT_EXPIRY_SECONDS, 8 * ages[len(ages) // 4] * (len(ages) >= 8)), EXPIRY_SECONDS)
