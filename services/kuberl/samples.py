"""The sample: the one record of tokens, from an episode's end through the journal to packing."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from kuberl.v1 import coordinator_pb2 as pb

# Entry i of a column describes token i. An entry is a number, or a row of numbers.
Columns = Mapping[str, NDArray[Any]]

# Every sample has these. `logprobs` and `versions` are the sampler's, and mean something only under the mask.
STANDARD_COLUMNS: dict[str, DTypeLike] = {"loss_mask": np.bool_, "logprobs": np.float32, "versions": np.int32}
# A sample with images has this one too. It is true at the first token that each of them fills.
MEDIA_STARTS = "media_starts"
# With router replay: the experts that the token before this one went to, layer by layer. The first token has zeros.
ROUTED_EXPERTS = "routed_experts"
# With a teacher: its log-probability of each sampled token. Other tokens have 0.
TEACHER_LOGPROBS = "teacher_logprobs"
# The journal and packing have columns of their own with these names.
_RESERVED = frozenset(
    {"token_ids", "media", "episode_id", "group_id", "task", "row", "epoch", "outcome", "ending", "reward", "scores"}
    | {"details", "error", "advantage", "messages", "advantages", "weights", "places", "sequences", "counts"}
    | {"teacher_advantages"}
)


class PlacedImage(NamedTuple):
    hash: str
    start: int  # the index of the first token that it fills


@dataclass(frozen=True)
class Sample:
    """One sequence of tokens. Code that carries a sample does not need to know the names of its columns."""

    token_ids: NDArray[np.int32]
    columns: Columns
    media: tuple[str, ...] = ()  # content hashes, in the order in which the tokens refer to them

    def __post_init__(self) -> None:
        _check_lengths(self.columns, len(self.token_ids))
        if taken := _RESERVED.intersection(self.columns):
            raise ValueError(f"a sample's column may not be called {min(taken)}")

    @property
    def loss_mask(self) -> NDArray[np.bool_]:
        return self.columns["loss_mask"]

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    def trained(self, name: str) -> NDArray[Any]:
        """A column's entries for the tokens that bear loss."""
        return self.columns[name][self.loss_mask]

    def teacher_advantages(self) -> NDArray[np.float32]:
        """For the tokens that bear loss: the teacher's log-probability less the sampler's. Empty with no teacher."""
        if TEACHER_LOGPROBS not in self.columns:
            return np.empty(0, np.float32)
        return np.asarray(self.trained(TEACHER_LOGPROBS) - self.trained("logprobs"), np.float32)

    def placed_media(self) -> list[PlacedImage]:
        starts = np.flatnonzero(self.columns.get(MEDIA_STARTS, ())).tolist()
        return [PlacedImage(*pair) for pair in zip(self.media, starts, strict=True)]

    def with_columns(self, **columns: NDArray[Any]) -> "Sample":
        return dataclasses.replace(self, columns={**self.columns, **columns})


def _check_lengths(columns: Columns, tokens: int) -> None:
    for name, column in columns.items():
        if len(column) != tokens:
            raise ValueError(f"{tokens} tokens came with {len(column)} entries of {name}")


def join_columns(parts: Sequence[Columns]) -> dict[str, NDArray[Any]]:
    """Concatenates columns by name. A part that lacks a column has zeros in it."""
    examples = {name: column for part in parts for name, column in part.items()}

    def entries(part: Columns, name: str) -> NDArray[Any]:
        if name in part:
            return part[name]
        return np.zeros((len(part["loss_mask"]), *examples[name].shape[1:]), examples[name].dtype)

    return {name: np.concatenate([entries(part, name) for part in parts]) for name in examples}


class SampleBuilder:
    """Collects a sample's tokens while its episode runs."""

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        self.images: list[PlacedImage] = []
        self._parts: list[Columns] = []

    def add_given(self, token_ids: Sequence[int], images: Sequence[PlacedImage] = ()) -> None:
        """The images' starts count from the first of these tokens."""
        self.images += [PlacedImage(name, len(self.token_ids) + start) for name, start in images]
        self._add(token_ids, sampled=False, logprobs=np.zeros(len(token_ids)), version=-1)

    def add_sampled(self, token_ids: Sequence[int], logprobs: ArrayLike, version: int, **more: NDArray[Any]) -> None:
        self._add(token_ids, True, logprobs, version, **more)

    @property
    def given_at_end(self) -> int:
        """How many tokens follow the last sampled one."""
        return sum(len(part["loss_mask"]) for part in self._parts[self._after_last_sampled() :])

    def describe_given(self, columns: Columns) -> None:
        """Adds columns for those tokens."""
        _check_lengths(columns, self.given_at_end)
        first = self._after_last_sampled()
        self._parts[first:] = [join_columns(self._parts[first:]) | dict(columns)]

    def _after_last_sampled(self) -> int:
        indices = reversed(range(len(self._parts)))
        return next((index + 1 for index in indices if self._parts[index]["loss_mask"].any()), 0)

    def _add(self, token_ids: Sequence[int], sampled: bool, logprobs: ArrayLike, version: int, **more: Any) -> None:
        count = len(token_ids)
        columns = {
            "loss_mask": np.full(count, sampled),
            "logprobs": np.array(logprobs, np.float32),
            "versions": np.full(count, version, np.int32),
        }
        _check_lengths(columns | more, count)
        self._parts.append(columns | more)
        self.token_ids += token_ids

    def cut(self, length: int) -> None:
        """Drops what was added after the first `length` tokens, and then any given tokens at the end."""
        while self._parts and (len(self.token_ids) > length or not self._parts[-1]["loss_mask"].any()):
            del self.token_ids[len(self.token_ids) - len(self._parts.pop()["loss_mask"]) :]
        self.images = [image for image in self.images if image.start < len(self.token_ids)]

    def build(self) -> Sample:
        empty = {name: np.empty(0, dtype) for name, dtype in STANDARD_COLUMNS.items()}
        columns = join_columns([empty, *self._parts])
        if self.images:
            columns[MEDIA_STARTS] = np.isin(np.arange(len(self.token_ids)), [image.start for image in self.images])
        return Sample(np.array(self.token_ids, np.int32), columns, tuple(image.hash for image in self.images))


def encode_column(column: NDArray[Any]) -> pb.Column:
    return pb.Column(dtype=column.dtype.name, shape=column.shape[1:], data=column.tobytes())


def decode_columns(columns: Mapping[str, pb.Column]) -> dict[str, NDArray[Any]]:
    return {name: np.frombuffer(each.data, each.dtype).reshape(-1, *each.shape) for name, each in columns.items()}


def to_proto(sample: Sample) -> pb.TrainingSequence:
    return pb.TrainingSequence(
        token_ids=sample.token_ids.tobytes(),
        **{name: sample.columns[name].tobytes() for name in STANDARD_COLUMNS},  # type: ignore[arg-type]
        columns={name: encode_column(each) for name, each in sample.columns.items() if name not in STANDARD_COLUMNS},
        media=sample.media,
    )


def from_proto(sequence: pb.TrainingSequence) -> Sample:
    standard = {name: np.frombuffer(getattr(sequence, name), dtype) for name, dtype in STANDARD_COLUMNS.items()}
    columns = standard | decode_columns(sequence.columns)
    return Sample(np.frombuffer(sequence.token_ids, np.int32), columns, tuple(sequence.media))
