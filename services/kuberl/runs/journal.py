"""The journal: every episode that a step settled, written before the step is taken."""

import contextlib
import io
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from kuberl.episodes import Episode, GroupId
from kuberl.errors import InputError
from kuberl.runs import files, media
from kuberl.runs.folder import RunFolder
from kuberl.samples import STANDARD_COLUMNS, Sample

# A row is one sample. These describe its episode, and the sample's own columns follow them.
_EPISODE_SCHEMA = pa.schema(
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
        "counts": pa.map_(pa.string(), pa.int64()),
    }
)
_SETTINGS = b"kuberl.settings"
# The groups of steps that were pruned. Parquet readers pass over names that begin with an underscore.
_PRUNED = "_pruned.parquet"
_ENTRY = b"kuberl.entry"
# Parquet holds a whole row group in memory while it encodes it.
_GROUP_ROWS = 128
_LIMITS = "_micro-batches.json"
_SCHEDULE = "_schedule.json"


@dataclass(frozen=True)
class Batch:
    step: int
    episodes: Sequence[Episode]
    settings: dict[str, Any]


def write(run: RunFolder, batch: Batch) -> None:
    """Raises FileExistsError if the step is taken: history cannot fork."""
    _write_media(run, batch.episodes)
    files.create(_path(run, batch.step), _encode(_table_of(batch)))


def write_failures(run: RunFolder, step: int, episodes: Sequence[Episode]) -> None:
    """The episodes that ended the job before `step`. They settle nothing, so they are kept beside the journal."""
    _write_media(run, episodes)
    files.replace(run.failures, _encode(_table_of(Batch(step, episodes, {"step": step}))))


def _write_media(run: RunFolder, episodes: Sequence[Episode]) -> None:
    media.write(run, {name: data for episode in episodes for name, data in episode.images.items()})


def read_failures(run: RunFolder) -> Batch | None:
    try:
        found = _batch_of(_table(run.failures), 0)
    except FileNotFoundError:
        return None
    return Batch(found.settings["step"], found.episodes, {})


def _table_of(batch: Batch) -> pa.Table:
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
            "counts": list(episode.counts.items()),
        }
        for episode in batch.episodes
        for _ in episode.sequences
    ]
    table = pa.Table.from_pylist(rows, _EPISODE_SCHEMA.with_metadata({_SETTINGS: json.dumps(batch.settings)}))
    samples = [sample for episode in batch.episodes for sample in episode.sequences]
    cells = [{"token_ids": sample.token_ids, **sample.columns} for sample in samples]
    # A step with no samples still has the standard columns.
    examples = {name: np.empty(0, dtype) for name, dtype in {"token_ids": np.int32, **STANDARD_COLUMNS}.items()}
    examples |= {name: column[:0] for row in cells for name, column in row.items()}
    for name, empty in examples.items():
        column = _to_arrow([row.get(name) for row in cells], empty)
        entry = {_ENTRY: json.dumps([empty.dtype.name, *empty.shape[1:]])} if empty.ndim > 1 else None
        table = table.append_column(pa.field(name, column.type, metadata=entry), column)
    if any(sample.media for sample in samples):
        table = table.append_column("media", pa.array([sample.media for sample in samples], pa.list_(pa.string())))
    return table


def _to_arrow(cells: Sequence[NDArray[Any] | None], empty: NDArray[Any]) -> pa.Array:
    """A list for each sample, or null for one that lacks the column."""
    filled = [empty if cell is None else cell for cell in cells]
    joined = np.concatenate([empty, *filled])
    if empty.ndim == 1:
        values = pa.array(joined)
    else:
        # A row of numbers is kept as its bytes. Parquet would widen each small number, at 12 times the memory.
        width = pa.binary(math.prod(empty.shape[1:]) * empty.itemsize)
        values = pa.Array.from_buffers(width, len(joined), [None, pa.py_buffer(joined)])
    offsets = pa.array(np.cumsum([0, *map(len, filled)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array([cell is None for cell in cells], pa.bool_()))


def _to_numpy(values: pa.Array, field: pa.Field) -> NDArray[Any]:
    if not pa.types.is_fixed_size_binary(values.type):
        return np.array(values)
    dtype, *shape = json.loads(field.metadata[_ENTRY])
    width = values.type.byte_width
    own = values.buffers()[1].slice(values.offset * width, len(values) * width) if len(values) else b""
    return np.frombuffer(own, dtype).reshape(len(values), *shape)


def read(run: RunFolder, step: int) -> Batch:
    return _batch_of(_table(_path(run, step)), step)


def _batch_of(table: pa.Table, step: int) -> Batch:
    names = [name for name in table.column_names if name not in (*_EPISODE_SCHEMA.names, "media")]
    rows = table.drop_columns(names).to_pylist()
    for row, *cells in zip(rows, *(table[name] for name in names), strict=True):
        arrays = {
            name: _to_numpy(cell.values, table.field(name))
            for name, cell in zip(names, cells, strict=True)
            if cell.is_valid
        }
        row["sample"] = Sample(arrays.pop("token_ids"), arrays, tuple(row.get("media", ())))
    episodes = []
    for episode_id, same in itertools.groupby(rows, lambda row: row["episode_id"]):
        parts = list(same)
        row = parts[0]
        episodes.append(
            Episode(
                group=GroupId(row["task"], row["epoch"], row["row"]),
                number=int(episode_id.rpartition("/")[2]),
                sequences=[part["sample"] for part in parts],
                messages=json.loads(row["messages"]),
                ending=row["ending"],
                reward=row["reward"],
                scores=dict(row["scores"]),
                details_json=row["details"],
                error=row["error"],
                advantage=row["advantage"],
                filtered=row["outcome"] == "filtered",
                counts=dict(row.get("counts") or ()),
            )
        )
    return Batch(step, episodes, json.loads(table.schema.metadata[_SETTINGS]))


def columns(run: RunFolder, step: int, *names: str) -> list[dict[str, Any]]:
    return list(_table(_path(run, step), list(names)).to_pylist())


def micro_batch_limits(run: RunFolder) -> dict[int, int]:
    """For steps that could be trained only in smaller micro-batches than the manifest's: the most tokens in one."""
    path = run.journal / _LIMITS
    return {int(step): most for step, most in json.loads(files.read(path)).items()} if path.exists() else {}


def limit_micro_batches(run: RunFolder, limits: dict[int, int]) -> None:
    files.replace(run.journal / _LIMITS, json.dumps(limits).encode())


def schedule_steps(run: RunFolder, groups: int, groups_per_step: int, steps: int) -> int:
    """The length of the learning-rate schedule as it was first planned for this much data, or else `steps`.

    Dropped groups shorten a run that goes by epochs, so planning again after a restart would give another length.
    """
    plan = {"groups": groups, "groups_per_step": groups_per_step}
    recorded = json.loads(files.read_from(run.journal / _SCHEDULE, 0) or "{}")
    if plan.items() <= recorded.items():
        return int(recorded["steps"])
    files.replace(run.journal / _SCHEDULE, json.dumps(plan | {"steps": steps}).encode())
    return steps


def check_whole(run: RunFolder, reached: Mapping[str, int]) -> None:
    """Raises if a step's file is missing. `reached` has the last step of each other record of the run."""
    steps = run.journalled_steps()
    first = steps[0] if steps and (run.journal / _PRUNED).exists() else 1
    for witness, last in ({"the journal": max(steps, default=0)} | dict(reached)).items():
        if missing := sorted(set(range(first, last + 1)) - set(steps)):
            raise InputError(
                f"{_path(run, missing[0])}: is missing, though {witness} has step {last}; restore it, or start a "
                "new run from this one's weights, by model.from with restore: weights"
            )


def copy(source: RunFolder, target: RunFolder, through: int) -> None:
    for name in (_PRUNED, _SCHEDULE):
        if (source.journal / name).exists():
            files.copy(source.journal / name, target.journal / name)
    if limits := {step: most for step, most in micro_batch_limits(source).items() if step <= through}:
        limit_micro_batches(target, limits)
    for step in (step for step in source.journalled_steps() if step <= through):
        for name in _media_of(_path(source, step)):
            media.write(target, {name: media.read(source, name)})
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
    """Drops the steps up to `through` and the images that only they have, and remembers which groups they settled."""
    if paths := [_path(run, step) for step in run.journalled_steps() if step <= through]:
        groups = sorted(_groups([run.journal / _PRUNED, *paths]))
        files.replace(run.journal / _PRUNED, _encode(pa.Table.from_pylist([group._asdict() for group in groups])))
        for path in paths:
            files.remove(path)
        if run.media.exists():
            media.keep_only(run, {name for step in run.journalled_steps() for name in _media_of(_path(run, step))})


def _media_of(path: Path) -> set[str]:
    return {name for row in _table(path, ["media"]).to_pylist() for name in row.get("media", ())}


def _groups(paths: Sequence[Path]) -> set[GroupId]:
    tables = (_table(path, list(GroupId._fields)) for path in paths if path.exists())
    return {GroupId(**row) for table in tables for row in table.to_pylist()}


def _table(path: Path, columns: list[str] | None = None) -> pa.Table:
    if files.is_remote(path):
        # A store's errors look like the reader's, so after any error the object is fetched apart from reading it.
        with contextlib.suppress(pa.ArrowInvalid, OSError), path.open("rb") as file:
            return pq.ParquetFile(file, page_checksum_verification=True).read(columns)
    with io.BytesIO(files.read(path)) if files.is_remote(path) else path.open("rb") as file:
        try:
            return pq.ParquetFile(file, page_checksum_verification=True).read(columns)
        except (pa.ArrowInvalid, OSError) as error:
            if getattr(error, "errno", None):  # the disk's error, and not the reader's
                raise
            raise InputError(f"{path}: damaged: {error}") from None


def _path(run: RunFolder, step: int) -> Path:
    return run.journal / f"step-{step:06d}.parquet"


def _encode(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        _GROUP_ROWS,
        compression="zstd",
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    return bytes(sink.getvalue())
