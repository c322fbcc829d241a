"""Reading records from files, the hub, users' functions and reasoning-gym."""

import dataclasses
import glob
import inspect
import io
import json
import random
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from kuberl import usercode
from kuberl.errors import InputError, check_reachable, excerpt, suggest
from kuberl.spec.tasks import Data

# Where a record came from, for messages, and the record.
Record = tuple[str, Any]

_GENERATED_ROWS = 1000


def records(data: Data, place: str, seed: int) -> Iterator[Record]:
    """`place` is the data's path in the manifest. `seed` is for sources that make their rows up."""
    if data.path:
        return _files(data.path, f"{place}.path")
    if data.hub:
        return _hub(data, place)
    if data.python:
        return _function(data, place, seed)
    return _reasoning_gym(data, place, seed)


def _files(path: str, place: str) -> Iterator[Record]:
    try:
        filesystem, root = fsspec.core.url_to_fs(path)
        if filesystem.isdir(root):
            names = [name for name in filesystem.find(root) if _format(name) and "/." not in name.removeprefix(root)]
        elif filesystem.exists(root):
            names = [root]
        else:
            names = [name for name in filesystem.glob(root) if filesystem.isfile(name)] if glob.has_magic(root) else []
        if not names:
            nearby = [sibling.name for sibling in Path(root).parent.glob("*") if _format(sibling.name)]
            cure = (
                f"; {suggest(Path(root).name, nearby)}" if nearby else "; relative paths start at the manifest's folder"
            )
            raise InputError(f"{place}: no JSONL or parquet file at {path}{cure}")
        for name in sorted(names):
            if not (kind := _format(name)):
                raise InputError(f"{place}: {name} is not named as JSONL (.jsonl) or parquet (.parquet)")
            with filesystem.open(name, "rb", compression="infer") as file:
                yield from _parquet(name, file) if kind == "parquet" else json_lines(name, file)
    except (OSError, EOFError, ImportError, ValueError) as error:
        raise InputError(f"{place}: cannot read {path}: {error}") from None


def _format(name: str) -> str | None:
    if fsspec.utils.infer_compression(name):
        name = name.rpartition(".")[0]
    return {".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}.get(PurePosixPath(name).suffix.lower())


def json_lines(name: str, file: Any) -> Iterator[Record]:
    buffered = io.BufferedReader(file)
    encoding = json.detect_encoding(buffered.peek(4)[:4])
    # Bad bytes are kept as surrogates, so that the error can name their line.
    for number, line in enumerate(io.TextIOWrapper(buffered, encoding, "surrogateescape"), 1):
        if not line.strip():
            continue
        where = f"{name}:{number}"
        try:
            line.encode()
            yield where, json.loads(line.lstrip("\ufeff"))
        except UnicodeEncodeError:
            raise InputError(f"{where}: not UTF-8 text; save the file as UTF-8") from None
        except (ValueError, RecursionError) as error:
            problem = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"{where}: not JSON: {problem}; each line must be one whole object") from None


def _parquet(name: str, file: Any) -> Iterator[Record]:
    try:
        rows = (row for batch in pq.ParquetFile(file).iter_batches(1024) for row in batch.to_pylist())
        for index, row in enumerate(rows):
            yield f"{name}, row {index}", row
    except pa.ArrowException as error:
        raise InputError(f"{name}: not a readable parquet file: {error}") from None


def _hub(data: Data, place: str) -> Iterator[Record]:
    import datasets  # slow to import, and most jobs do not need it

    try:
        rows = datasets.load_dataset(data.hub, data.subset, split=data.split)
    except Exception as error:
        check_reachable(error, str(data.hub))
        raise InputError(f"{place}.hub: cannot load {data.hub} (check subset and split too): {error}") from None
    for index, row in enumerate(rows):
        yield f"{data.hub}, row {index}", row


def _function(data: Data, place: str, seed: int) -> Iterator[Record]:
    assert data.python
    # A function that draws from `random` then gives the same rows at every start.
    random.seed(seed)
    function = usercode.load(data.python, data.args, place)
    function.check((), place)
    random.seed(seed)
    index = 0
    try:
        rows = function({})
        if not inspect.isasyncgen(rows) and (isinstance(rows, str | dict) or not hasattr(rows, "__iter__")):
            raise InputError(f"{place}.python: {data.python} should yield rows, but returned {excerpt(rows)}")
        for row in _drain(rows) if inspect.isasyncgen(rows) else rows:
            yield f"{data.python}, row {index}", row
            index += 1
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{data.python}, row {index}: the function raised:\n{usercode.describe(error)}") from None


def _drain(rows: Any) -> Iterator[Any]:
    end = object()
    while (row := usercode.wait_for(anext(rows, end))) is not end:
        yield row


def _reasoning_gym(data: Data, place: str, seed: int) -> Iterator[Record]:
    import reasoning_gym  # slow to import, and most jobs do not need it

    name, tasks = str(data.reasoning_gym), reasoning_gym.factory.DATASETS
    if name not in tasks:
        raise InputError(f"{place}.reasoningGym: no task {name!r}; {suggest(name, tasks)}")
    settings = [field.name for field in dataclasses.fields(tasks[name][1])]
    for key in data.args.keys() - settings:
        raise InputError(f"{place}.args.{key}: {name} has no such setting; {suggest(key, settings)}")
    try:
        rows = reasoning_gym.create_dataset(name, **{"size": data.limit or _GENERATED_ROWS, "seed": seed, **data.args})
        for index, row in enumerate(rows):
            yield f"{name}, row {index}", {"prompt": row["question"], **row}
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"{place}.args: {name} refuses them: {error}") from None
