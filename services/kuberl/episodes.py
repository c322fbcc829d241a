"""The token record. All that belongs to a sample travels in one of these."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Message = dict[str, Any]
Ending = Literal["stop", "length", "max_turns", "timeout", "error"]


class GroupId(NamedTuple):
    """A group is one row in one epoch."""

    task: str
    epoch: int
    row: int

    def __str__(self) -> str:
        return f"{self.task}/{self.epoch}/{self.row}"


@dataclass(frozen=True)
class TokenSequence:
    """Entry i of each array describes token i. `logprobs` and `versions` mean something only under the mask."""

    token_ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int32]


class TokenLog:
    """A sequence in the making. Each token's origin is fixed as it is added."""

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        self._sampled, self._logprobs, self._versions = bytearray(), array("f"), array("i")

    def add_given(self, token_ids: Sequence[int]) -> None:
        self._add(token_ids, False, [0.0] * len(token_ids), -1)

    def add_sampled(self, token_ids: Sequence[int], logprobs: Sequence[float], version: int) -> None:
        if len(token_ids) != len(logprobs):
            raise ValueError(f"{len(token_ids)} tokens came with {len(logprobs)} log-probabilities")
        self._add(token_ids, True, logprobs, version)

    def _add(self, token_ids: Sequence[int], sampled: bool, logprobs: Sequence[float], version: int) -> None:
        self.token_ids += token_ids
        self._sampled += bytes([sampled]) * len(token_ids)
        self._logprobs += array("f", list(logprobs))
        self._versions += array("i", [version]) * len(token_ids)

    def cut(self, length: int) -> None:
        """Drops what follows the last sampled token among the first `length`."""
        while length and not self._sampled[length - 1]:
            length -= 1
        for column in (self.token_ids, self._sampled, self._logprobs, self._versions):
            del column[length:]

    def freeze(self) -> TokenSequence:
        return TokenSequence(
            np.array(self.token_ids, np.int32),
            np.array(self._sampled, np.bool_),
            np.array(self._logprobs, np.float32),
            np.array(self._versions, np.int32),
        )


@dataclass(frozen=True)
class Episode:
    group: GroupId
    sample: int
    sequences: Sequence[TokenSequence]
    messages: Sequence[Message]
    ending: Ending
    reward: float | None  # None if it failed, and for a row that is trained as it is
    scores: Mapping[str, float] = field(default_factory=dict)
    details_json: str = "{}"
    error: str | None = None
    advantage: float | None = None
    filtered: bool = False

    @property
    def id(self) -> str:
        return f"{self.group}/{self.sample}"

    @property
    def failed(self) -> bool:
        return self.error is not None

    @property
    def trained(self) -> bool:
        return not (self.failed or self.filtered)

    @property
    def outcome(self) -> str:
        return "failed" if self.failed else "filtered" if self.filtered else "trained"
