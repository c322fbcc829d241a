"""The journal: every episode that a step settled, written before the step is taken."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kuberl.episodes import Episode, GroupId, TokenSequence
from kuberl.errors import InputError
from kuberl.runs import files
from kuberl.runs.folder import RunFolder

SCHEMA = pa.schema(
    {
        "episode_id": pa.string(),
        "group_id": pa.string(),
        "task": pa.string(),
        "row": pa.int64(),
        "epoch": pa.int64(),
        "outcome": pa.string(),
        "ending": pa.string(),
        "reward": pa.float64(),
        "scores": pa.map_(pa.string(), pa.float64()),
        "details": pa.string(),
        "error": pa.string(),
        "advantage": pa.float64(),
        "messages": pa.large_string(),
        "token_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.bool_()),
        "logprobs": pa.list_(pa.float32()),
        "versions": pa.list_(pa.int32()),
    }
)
_ARRAYS = [field.name for field in dataclasses.fields(TokenSequence)]
_SETTINGS = b"kuberl.settings"
# The groups of steps that were pruned. Parquet readers pass over names that begin with an underscore.
_PRUNED = "_pruned.parquet"
_LIMITS = "_micro-batches.json"


@dataclass(frozen=True)
class Batch:
    step: int
    episodes: Sequence[Episode]
    settings: dict[str, Any]


def write(run: RunFolder, batch: Batch) -> None:
    """Raises FileExistsError if the step is taken: history cannot fork."""
    rows = [
        {
            "episode_id": episode.id,
            "group_id": str(episode.group),
            **episode.group._asdict(),
            "outcome": episode.outcome,
            "ending": episode.ending,
            "reward": episode.reward,
            "scores": list(episode.scores.items()),
            "details": episode.details_json,
            "error": episode.error,
            "advantage": episode.advantage,
            "messages": json.dumps(episode.messages, ensure_ascii=False),
            **vars(sequence),
        }
        for episode in batch.episodes
        for sequence in episode.sequences
    ]
    table = pa.Table.from_pylist(rows, SCHEMA.with_metadata({_SETTINGS: json.dumps(batch.settings)}))
    files.create(_path(run, batch.step), _encode(table))


def read(run: RunFolder, step: int) -> Batch:
    table = _table(_path(run, step))
    rows = table.drop_columns(_ARRAYS).to_pylist()
    for name in _ARRAYS:
        for row, cell in zip(rows, table[name], strict=True):
            row[name] = np.array(cell.values)
    episodes = []
    for episode_id, same in itertools.groupby(rows, lambda row: row["episode_id"]):
        parts = list(same)
        row = parts[0]
        episodes.append(
            Episode(
                group=GroupId(row["task"], row["epoch"], row["row"]),
                sample=int(episode_id.rpartition("/")[2]),
                sequences=[TokenSequence(*(part[name] for name in _ARRAYS)) for part in parts],
                messages=json.loads(row["messages"]),
                ending=row["ending"],
                reward=row["reward"],
                scores=dict(row["scores"]),
                details_json=row["details"],
                error=row["error"],
                advantage=row["advantage"],
                filtered=row["outcome"] == "filtered",
            )
        )
    return Batch(step, episodes, json.loads(table.schema.metadata[_SETTINGS]))


def columns(run: RunFolder, step: int, *names: str) -> list[dict[str, Any]]:
    return list(_table(_path(run, step), list(names)).to_pylist())


def micro_batch_limits(run: RunFolder) -> dict[int, int]:
    """For steps that could be trained only in smaller micro-batches than the manifest's: the most tokens in one."""
    path = run.journal / _LIMITS
    return {int(step): most for step, most in json.loads(path.read_bytes()).items()} if path.exists() else {}


def limit_micro_batches(run: RunFolder, limits: dict[int, int]) -> None:
    files.replace(run.journal / _LIMITS, json.dumps(limits).encode())


def copy(source: RunFolder, target: RunFolder, through: int) -> None:
    if (source.journal / _PRUNED).exists():
        files.copy(source.journal / _PRUNED, target.journal / _PRUNED)
    if limits := {step: most for step, most in micro_batch_limits(source).items() if step <= through}:
        limit_micro_batches(target, limits)
    for step in (step for step in source.journalled_steps() if step <= through):
        files.copy(_path(source, step), _path(target, step))
    # The last file says how far a run has come, so one that was pruned leaves an empty one.
    if target.last_step() < through:
        write(target, Batch(through, [], {}))


def longest_sequence(run: RunFolder) -> int:
    masks = (_table(_path(run, step), ["loss_mask"])["loss_mask"] for step in run.journalled_steps())
    return max((len(mask) for column in masks for mask in column), default=1)


def settled(run: RunFolder) -> set[GroupId]:
    return _groups([run.journal / _PRUNED, *(_path(run, step) for step in run.journalled_steps())])


def prune(run: RunFolder, through: int) -> None:
    """Drops the steps up to `through`, and remembers which groups they settled."""
    if paths := [_path(run, step) for step in run.journalled_steps() if step <= through]:
        groups = sorted(_groups([run.journal / _PRUNED, *paths]))
        files.replace(run.journal / _PRUNED, _encode(pa.Table.from_pylist([group._asdict() for group in groups])))
        for path in paths:
            path.unlink()


def _groups(paths: Sequence[Path]) -> set[GroupId]:
    tables = (_table(path, list(GroupId._fields)) for path in paths if path.exists())
    return {GroupId(**row) for table in tables for row in table.to_pylist()}


def _table(path: Path, columns: list[str] | None = None) -> pa.Table:
    with path.open("rb") as file:
        try:
            return pq.ParquetFile(file).read(columns)
        except pa.ArrowInvalid as error:
            raise InputError(f"{path}: damaged: {error}") from None


def _path(run: RunFolder, step: int) -> Path:
    return run.journal / f"step-{step:06d}.parquet"


def _encode(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", use_dictionary=False, write_statistics=False)
    return bytes(sink.getvalue())
