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
        spared = {"rollout", "reward"} & {member.role for member, age in ages if age < SHORT_EXPIRY_SECONDS / 2}
        silent = [m for m, age in ages if age > (SHORT_EXPIRY_SECONDS if m.role in spared else EXPIRY_SECONDS)]
        for member in silent:
            del self._by_name[member.name]
        return silent

    def of(self, *roles: str) -> list[Member]:
        return [member for member, _ in self._by_name.values() if member.role in roles]
