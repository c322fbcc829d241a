"""`evaluations/`: a file for each evaluated step, with the episodes of all its tasks."""

import dataclasses
import itertools
import logging
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from kuberl.episodes import Episode
from kuberl.errors import InputError
from kuberl.runs import episode_files, files, media
from kuberl.runs.episode_files import Batch
from kuberl.runs.folder import RunFolder

log = logging.getLogger(__name__)

# In a file's settings: for each task and row, a hash of its prompt and label. Runs are compared by these.
_DIGESTS = "row_digests"
_ROWS_AT_ONCE = 512
_EPISODES_AT_ONCE = 64


class Writer:
    """One task's episodes at one step. They wait on this machine's disk, since they may not fit in memory."""

    def __init__(self, run: RunFolder, step: int, task: str) -> None:
        self._run = run
        self._step = step
        self._task = task
        self._scratch = tempfile.TemporaryDirectory(prefix="kuberl-")
        self._parts: list[Path] = []

    def add(self, episodes: Sequence[Episode]) -> None:
        media.write_of(self._run, episodes)
        self._spill(episode_files.table_of(Batch(self._step, episodes, {})))

    def commit(self, row_digests: Mapping[int, str]) -> None:
        """Keeps the other tasks that the step's file has. An earlier attempt at this task is replaced."""
        path = _path(self._run, self._step)
        digests = {}
        if path.exists():
            tasks = episode_files.read(path, ["task"])
            digests = episode_files.settings_of(tasks.schema)[_DIGESTS]
            others = pc.indices_nonzero(pc.not_equal(tasks["task"], self._task)).to_pylist()
            for start in range(0, len(others), _ROWS_AT_ONCE):
                self._spill(episode_files.read_rows(path, others[start : start + _ROWS_AT_ONCE]))
        with files.replacing(path) as file:
            episode_files.join(self._parts, {_DIGESTS: digests | {self._task: row_digests}}, file)

    def close(self) -> None:
        self._scratch.cleanup()

    def _spill(self, table: Any) -> None:
        part = Path(self._scratch.name, str(len(self._parts)))
        part.write_bytes(episode_files.encode(table))
        self._parts.append(part)


def paths(run: RunFolder) -> dict[int, Path]:
    """By step, in order. The first release kept none."""
    found = run.evaluation_episodes.glob("step-*.parquet")
    return dict(sorted((int(path.stem.removeprefix("step-")), path) for path in found))


def listing(run: RunFolder, step: int) -> list[dict[str, Any]]:
    """Each episode in brief, by task, row and number. `places` are its samples' rows in the file."""
    table = episode_files.read(_path(run, step), ["episode_id", "task", "row", "reward", "ending", "outcome"])
    found: dict[str, dict[str, Any]] = {}
    places = defaultdict(list)
    for place, row in enumerate(table.to_pylist()):
        name = row["episode_id"]
        places[name].append(place)
        found[name] = row | {"places": places[name]}
    return sorted(found.values(), key=lambda row: (row["task"], row["row"], int(row["episode_id"].split("/")[-1])))


def row_means(run: RunFolder, step: int) -> dict[str, dict[str, tuple[int, float]]]:
    """By task, each scored row's index and mean reward, under a key that the same problem has in any run."""
    table = episode_files.read(_path(run, step), ["episode_id", "task", "row", "reward"])
    episodes = table.group_by(["task", "row", "episode_id"], use_threads=False).aggregate([("reward", "max")])
    rows = episodes.group_by(["task", "row"], use_threads=False).aggregate([("reward_max", "mean")]).to_pydict()
    means = dict(zip(zip(rows["task"], rows["row"], strict=True), rows["reward_max_mean"], strict=True))
    found: dict[str, dict[str, tuple[int, float]]] = {}
    for task, digests in episode_files.settings_of(table.schema)[_DIGESTS].items():
        copies = Counter[str]()  # a file may have one problem several times
        for row, digest in digests.items():
            copies[digest] += 1
            if (mean := means.get((task, int(row)))) is not None:
                found.setdefault(task, {})[f"{digest}/{copies[digest]}"] = (int(row), mean)
    return found


def read(run: RunFolder, step: int, listed: Sequence[Mapping[str, Any]]) -> Iterator[Episode]:
    """These episodes of the step's listing."""
    for start in range(0, len(listed), _EPISODES_AT_ONCE):
        places = [*itertools.chain.from_iterable(each["places"] for each in listed[start : start + _EPISODES_AT_ONCE])]
        batch = episode_files.batch_of(episode_files.read_rows(_path(run, step), places), step)
        yield from (dataclasses.replace(episode, held_out=True) for episode in batch.episodes)


def media_of(run: RunFolder, known: dict[int, set[str]]) -> set[str]:
    """Of all evaluations. `known` remembers each step's, but for the newest, whose file may still gain a task."""
    found = paths(run)
    known |= {step: episode_files.media_of(path) for step, path in found.items() if step not in known}
    every = {name for names in known.values() for name in names}
    known.pop(max(found, default=0), None)
    return every


def copy(source: RunFolder, target: RunFolder, through: int) -> None:
    """Training needs none of them, so one that is damaged is left out."""
    for step, path in paths(source).items():
        try:
            if step <= through:
                media.copy(source, target, episode_files.media_of(path))
                files.copy(path, _path(target, step))
        except InputError as error:
            log.warning("%s", error)


def _path(run: RunFolder, step: int) -> Path:
    return run.evaluation_episodes / f"step-{step:06d}.parquet"
