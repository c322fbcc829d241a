"""What a job is planned for. The launcher needs it before torch has loaded."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    """Sizes in bytes, or None where they are not known."""

    trainer_card: int | None = None
    rollout_card: int | None = None
    shared: bool = False  # the trainer and a replica are on one card
    host: int | None = None  # where the trainer runs
    local: bool = False  # every role is on that host, and not just one trainer replica
