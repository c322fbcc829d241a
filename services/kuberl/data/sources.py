"""Reading records from files, the hub, users' functions and reasoning-gym."""

import dataclasses
import glob
import inspect
import posixpath
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import fsspec

from kuberl import usercode
from kuberl.data import formats
from kuberl.data.formats import Record
from kuberl.errors import InputError, check_reachable
from kuberl.spec.tasks import Data
from kuberl.text import excerpt, suggest

_GENERATED_ROWS = 1000


def records(data: Data, place: str, seed: int, fields: Sequence[str]) -> Iterator[Record]:
    """`place` is the data's path in the manifest. `seed` is for sources that make their rows up."""
    if data.path:
        return _files(data.path, f"{place}.path", fields, data.encoding)
    if data.hub:
        return _hub(data, place)
    if data.python:
        return _function(data, place, seed)
    return _reasoning_gym(data, place, seed)


def stamps(data: Data) -> dict[str, tuple[int, str]]:
    """Each file's size, and a text that changes with it. Empty if the rows come from elsewhere."""
    if not data.path:
        return {}
    try:
        filesystem, root = fsspec.core.url_to_fs(data.path)
        return {name: (filesystem.size(name) or 0, filesystem.ukey(name)) for name in _names(filesystem, root, "")}
    except Exception:  # reading the rows reports it
        return {}


def _files(path: str, place: str, fields: Sequence[str], encoding: str | None) -> Iterator[Record]:
    name = path
    try:
        filesystem, root = fsspec.core.url_to_fs(path)
        for index, name in enumerate(names := _names(filesystem, root, place)):
            folder = posixpath.dirname(filesystem.unstrip_protocol(name)).removeprefix("file://")
            with filesystem.open(name, "rb") as raw:
                for record in formats.read(name, raw, filesystem.size(name), fields, encoding):
                    yield record._replace(share=record.share and (index + record.share) / len(names), folder=folder)
    except InputError:
        raise
    except Exception as error:  # each file system and each codec has its own
        raise InputError(f"{place}: cannot read {name}: {error}") from None


def _names(filesystem: Any, root: str, place: str) -> list[str]:
    if filesystem.isdir(root):
        names = [
            name for name in filesystem.find(root) if "/." not in name.removeprefix(root) and formats.kind_of(name)
        ]
        # Beside data of another kind, a .json file describes it.
        names = [name for name in names if not name.endswith(".json")] or names
    elif filesystem.exists(root):
        names = [root]
    else:
        names = [name for name in filesystem.glob(root) if filesystem.isfile(name)] if glob.has_magic(root) else []
    if not names:
        nearby = [sibling.name for sibling in Path(root).parent.glob("*") if formats.kind_of(sibling.name)]
        fix = suggest(Path(root).name, nearby) if nearby else "relative paths start at the manifest's folder"
        raise InputError(f"{place}: no {formats.NAMES} file at {root}; {fix}")
    for name in names:
        if not formats.kind_of(name):
            raise InputError(f"{place}: {name} is not named as {formats.NAMES}; rename it, or save it as one of these")
    return sorted(names)


def _hub(data: Data, place: str) -> Iterator[Record]:
    import datasets  # slow to import, and most jobs do not need it

    try:
        rows = datasets.load_dataset(data.hub, data.subset, split=data.split)
    except Exception as error:
        check_reachable(error, str(data.hub))
        raise InputError(f"{place}.hub: cannot load {data.hub} (check subset and split too): {error}") from None
    _keep_files(rows.info.features)
    for index, row in enumerate(rows):
        yield Record(f"{data.hub}, row {index}", row, index / len(rows))


def _keep_files(feature: Any) -> None:
    """Or the library would decode each image, and we would have to encode it again."""
    if type(feature).__name__ in ("Image", "Audio", "Video"):
        feature.decode = False
    for inner in feature.values() if isinstance(feature, dict) else filter(None, [getattr(feature, "feature", None)]):
        _keep_files(inner)


def _function(data: Data, place: str, seed: int) -> Iterator[Record]:
    assert data.python
    # A function that draws from `random` then gives the same rows at every start.
    random.seed(seed)
    function = usercode.load(data.python, data.args, place)
    function.check((), place)
    random.seed(seed)
    index = 0
    folder = posixpath.dirname(data.python.rpartition(":")[0])
    try:
        rows = function({})
        if not inspect.isasyncgen(rows) and (isinstance(rows, str | dict) or not hasattr(rows, "__iter__")):
            raise InputError(f"{place}.python: {data.python} should yield rows, but returned {excerpt(rows)}")
        for row in _drain(rows) if inspect.isasyncgen(rows) else rows:
            yield Record(f"{data.python}, row {index}", row, folder=folder)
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

    name = str(data.reasoning_gym)
    tasks = reasoning_gym.factory.DATASETS
    if name not in tasks:
        raise InputError(f"{place}.reasoningGym: no task {name!r}; {suggest(name, tasks)}")
    settings = [field.name for field in dataclasses.fields(tasks[name][1])]
    for key in data.args.keys() - settings:
        raise InputError(f"{place}.args.{key}: {name} has no such setting; {suggest(key, settings)}")
    try:
        rows = reasoning_gym.create_dataset(name, **{"size": data.limit or _GENERATED_ROWS, "seed": seed, **data.args})
        for index, row in enumerate(rows):
            yield Record(f"{name}, row {index}", {"prompt": row["question"], **row}, index / len(rows))
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"{place}.args: {name} refuses them: {error}") from None
