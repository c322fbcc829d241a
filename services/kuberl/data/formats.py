"""From a data file's bytes to its records, a little at a time."""

import io
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from kuberl.data import json_text, tables
from kuberl.errors import InputError

KINDS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": ",", ".tsv": "\t", ".tab": "\t"}
KINDS |= {".parquet": "parquet", ".pq": "parquet"}
NAMES = "JSONL, JSON, CSV, TSV or parquet"
_ARROW_CODECS = {".zst": "zstd", ".lz4": "lz4"}
_BATCH_BYTES = 8 << 20


class Record(NamedTuple):
    where: str  # for messages
    value: Any
    share: float | None = None  # how much of its source has been read, if that is known
    tabular: bool = False  # from CSV or TSV
    folder: str = ""  # where the paths in it start
    attached: Mapping[str, bytes] = {}  # its media's files, by the text that stands for each in `value`


def kind_of(name: str) -> str | None:
    path = PurePosixPath(name.lower())
    compressed = path.suffix in _ARROW_CODECS or fsspec.utils.infer_compression(name)
    return KINDS.get(path.with_suffix("").suffix if compressed else path.suffix)


def read(name: str, raw: IO[bytes], size: int, fields: Sequence[str], encoding: str | None) -> Iterator[Record]:
    """`fields` are those that the task looks for, the prompt's first. They tell a header from a title."""
    if codec := _ARROW_CODECS.get(PurePosixPath(name.lower()).suffix):
        file = pa.CompressedInputStream(raw, codec)
    elif name.lower().endswith(".zip"):
        file = _only_member(name, zipfile.ZipFile(raw))
    else:
        file = fsspec.compression.compr[fsspec.utils.infer_compression(name)](raw, mode="r")
    if (kind := kind_of(name)) == "parquet":
        with raw if file is raw else tempfile.TemporaryFile() as plain:  # it is read from its end
            if plain is not raw:
                shutil.copyfileobj(file, plain)
            yield from _parquet(name, plain)
        return
    if file is raw and raw.read(2) == b"\x1f\x8b":
        raise InputError(f"{name}: is compressed with gzip; add .gz to its name")
    if file is raw:
        raw.seek(0)
    text = decoded(file, encoding, None if kind == "json" else "")  # a quoted cell keeps its own line breaks
    values = json_text.rows(name, text, fields) if kind == "json" else tables.rows(name, text, fields, str(kind))
    for where, value in values:
        yield Record(where, value, None if raw.closed else raw.tell() / max(size, 1), kind != "json")


def _only_member(name: str, archive: zipfile.ZipFile) -> IO[bytes]:
    members = [each for each in archive.namelist() if not each.endswith("/") and not each.startswith("__MACOSX/")]
    if len(members) != 1:
        raise InputError(f"{name}: holds {len(members)} files; unpack it, and name the folder or one of them")
    return archive.open(members[0])


def decoded(file: Any, encoding: str | None = None, newline: str | None = None) -> IO[str]:
    """Bad bytes are kept as surrogates, so that the error can name their line."""
    buffered = io.BufferedReader(file)
    # Detectors such as chardet misread UTF-16 that has no byte-order mark and little Latin text.
    found = json.detect_encoding(buffered.peek(4)[:4])
    return io.TextIOWrapper(buffered, encoding if encoding and found == "utf-8" else found, "surrogateescape", newline)


def _parquet(name: str, file: IO[bytes]) -> Iterator[Record]:
    try:
        source = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        index = 0
        for batch in source.iter_batches(_batch_rows(source.metadata)):
            # Through text, or a float32 label of 0.1 would become 0.10000000149.
            whole = batch.to_struct_array()
            for kind in (pa.string(), pa.float64()):
                whole = whole if (wide := _widened(batch.schema, kind)) is None else whole.cast(wide)
            for row in whole.to_pylist(maps_as_pydicts="strict"):
                yield Record(f"{name}, row {index}", row, index / source.metadata.num_rows)
                index += 1
    except (pa.ArrowException, KeyError) as error:
        raise InputError(f"{name}: not a readable parquet file: {error}") from None


def _batch_rows(metadata: Any) -> int:
    """Fewer where rows are large, as with images."""
    size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    return int(min(max(_BATCH_BYTES * metadata.num_rows // max(size, 1), 1), 256))


def _widened(fields: Any, kind: pa.DataType) -> pa.DataType | None:
    """These fields with `kind` in the place of each float32, or None if they have none."""

    def changed(old: pa.DataType) -> pa.DataType:
        return kind if old == pa.float32() else (pa.types.is_struct(old) and _widened(old, kind)) or old

    made = pa.struct([field.with_type(changed(field.type)) for field in fields])
    return None if made == pa.struct(list(fields)) else made
