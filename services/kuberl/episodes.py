"""A finished episode: its samples, its messages and its reward."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kuberl.samples import Sample

Message = dict[str, Any]
Ending = Literal["stop", "length", "max_turns", "timeout", "error"]
COUNTED = ("tool_calls", "tool_errors", "malformed_calls", "reward_timeouts", "ignored_parameters")
# How an observation begins if the tool failed, and if the arguments did not fit it.
TOOL_ERROR = "Error:"
WRONG_ARGUMENTS = f"{TOOL_ERROR} wrong arguments"


class GroupId(NamedTuple):
    """A group is one row in one epoch."""

    task: str
    epoch: int
    row: int

    def __str__(self) -> str:
        return f"{self.task}/{self.epoch}/{self.row}"


@dataclass(frozen=True)
class Episode:
    group: GroupId
    number: int  # within its group
    sequences: Sequence[Sample]  # more than one if the conversation's history was rewritten
    messages: Sequence[Message]
    ending: Ending
    reward: float | None  # None if it failed, and where sft or a teacher takes the place of rewards
    scores: Mapping[str, float] = field(default_factory=dict)
    details_json: str = "{}"
    error: str | None = None
    advantage: float | None = None
    filtered: bool = False
    held_out: bool = False  # of an evaluation
    counts: Mapping[str, int] = field(default_factory=dict)  # `turns`, and any of COUNTED
    killed: str | None = None  # the kind of process that kept dying while it ran, if that is why it failed
    images: Mapping[str, bytes] = field(default_factory=dict)  # the files of its samples' media, until it is journalled

    @property
    def id(self) -> str:
        return f"{self.group}/{self.number}"

    @property
    def failed(self) -> bool:
        return self.error is not None

    @property
    def trained(self) -> bool:
        return not (self.failed or self.filtered or self.held_out)

    @property
    def sampled_tokens(self) -> int:
        return sum(sample.trained_tokens for sample in self.sequences)

    @property
    def oldest_version(self) -> int | None:
        """Of the weights that sampled its tokens. None if they were given, as with sft."""
        versions = (sample.trained("versions") for sample in self.sequences)
        return min((int(each.min()) for each in versions if len(each) and each.min() >= 0), default=None)

    @property
    def outcome(self) -> str:
        if self.failed:
            return "failed"
        return "evaluated" if self.held_out else "filtered" if self.filtered else "trained"
