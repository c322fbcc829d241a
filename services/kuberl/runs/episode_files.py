"""Episodes as a Parquet file, which is the form of a step of the journal and of an evaluation."""

import contextlib
import io
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from kuberl.episodes import Episode, GroupId
from kuberl.errors import InputError
from kuberl.runs import files
from kuberl.samples import STANDARD_COLUMNS, Sample

T = TypeVar("T")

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
_ENTRY = b"kuberl.entry"
# Parquet holds a whole row group in memory while it encodes it.
_GROUP_ROWS = 128
_OPTIONS = {"compression": "zstd", "use_dictionary": False, "write_statistics": False, "write_page_checksum": True}


@dataclass(frozen=True)
class Batch:
    step: int
    episodes: Sequence[Episode]
    settings: dict[str, Any]


def table_of(batch: Batch) -> pa.Table:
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


def batch_of(table: pa.Table, step: int) -> Batch:
    names = [name for name in table.column_names if name not in (*_EPISODE_SCHEMA.names, "media")]
    rows = table.drop_columns(names).to_pylist()
    for row, *cells in zip(rows, *(table[name] for name in names), strict=True):
        arrays = {
            name: _to_numpy(cell.values, table.field(name))
            for name, cell in zip(names, cells, strict=True)
            if cell.is_valid
        }
        row["sample"] = Sample(arrays.pop("token_ids"), arrays, tuple(row.get("media") or ()))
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
    return Batch(step, episodes, settings_of(table.schema))


def media_of(path: Path) -> set[str]:
    return {name for row in read(path, ["media"]).to_pylist() for name in row.get("media") or ()}


def settings_of(schema: pa.Schema) -> dict[str, Any]:
    return dict(json.loads(schema.metadata[_SETTINGS]))


def read(path: Path, columns: list[str] | None = None) -> pa.Table:
    return _reading(path, lambda file: file.read(columns))


def read_rows(path: Path, indices: Sequence[int]) -> pa.Table:
    """In this order. Only the row groups that have them are read."""

    def take(file: pq.ParquetFile) -> pa.Table:
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        starts = np.cumsum([0, *sizes])
        wanted = np.unique(indices)
        groups = np.searchsorted(starts, wanted, side="right") - 1
        parts = [file.read_row_group(each).take(wanted[groups == each] - starts[each]) for each in np.unique(groups)]
        return pa.concat_tables(parts).take(np.searchsorted(wanted, indices))

    return _reading(path, take)


def _reading(path: Path, work: Callable[[pq.ParquetFile], T]) -> T:
    if files.is_remote(path):
        # A store's errors look like the reader's, so after any error the object is fetched apart from reading it.
        with contextlib.suppress(pa.ArrowInvalid, OSError), path.open("rb") as file:
            return work(pq.ParquetFile(file, page_checksum_verification=True))
    with io.BytesIO(files.read(path)) if files.is_remote(path) else path.open("rb") as file:
        try:
            return work(pq.ParquetFile(file, page_checksum_verification=True))
        except (pa.ArrowInvalid, OSError) as error:
            if getattr(error, "errno", None):  # the disk's error, and not the reader's
                raise
            raise InputError(f"{path}: damaged: {error}") from None


def encode(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, _GROUP_ROWS, **_OPTIONS)
    return bytes(sink.getvalue())


def join(parts: Sequence[Path], settings: Mapping[str, Any], target: IO[bytes]) -> None:
    """Writes local files as one, a row group at a time. A part that lacks a column has nulls in it."""
    schema = pa.unify_schemas(list(map(pq.read_schema, parts))).with_metadata({_SETTINGS: json.dumps(settings)})
    with pq.ParquetWriter(target, schema, **_OPTIONS) as writer:
        for rows in _row_groups(parts):
            writer.write_table(pa.concat_tables([schema.empty_table(), rows], promote_options="default"))


def _row_groups(paths: Sequence[Path]) -> Iterator[pa.Table]:
    for path in paths:
        with pq.ParquetFile(path) as file:
            yield from map(file.read_row_group, range(file.num_row_groups))
