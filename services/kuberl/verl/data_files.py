"""What a job's Parquet files say, if they are on this machine. Each function gives None if they are not."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def columns(file: Any) -> list[str] | None:
    return list(found.schema_arrow.names) if (found := _opened(file)) else None


def rows(files: Sequence[Any]) -> int | None:
    found = list(map(_opened, files))
    return sum(each.metadata.num_rows for each in found) if found and all(found) else None


def values(file: Any, column: str) -> list[str] | None:
    """The distinct ones."""
    if not (found := _opened(file)) or column not in found.schema_arrow.names:
        return None
    return list(dict.fromkeys(map(str, found.read([column])[column].to_pylist())))


def _opened(file: Any) -> Any:
    with contextlib.suppress(ImportError, OSError, ValueError):
        import pyarrow.parquet as pq

        return pq.ParquetFile(Path(str(file)).expanduser())
    return None
