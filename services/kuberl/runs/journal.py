"""The journal: every episode that a step settled, written before the step is taken."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from kuberl.episodes import Episode, GroupId
from kuberl.errors import InputError
from kuberl.runs import episode_files, evaluations, files, media
from kuberl.runs.episode_files import Batch as Batch
from kuberl.runs.folder import RunFolder

# The groups of steps that were pruned. Parquet readers pass over names that begin with an underscore.
_PRUNED = "_pruned.parquet"
_LIMITS = "_micro-batches.json"
_SCHEDULE = "_schedule.json"


def write(run: RunFolder, batch: Batch) -> None:
    """Raises FileExistsError if the step is taken: history cannot fork."""
    media.write_of(run, batch.episodes)
    files.create(_path(run, batch.step), episode_files.encode(episode_files.table_of(batch)))


def write_failures(run: RunFolder, step: int, episodes: Sequence[Episode]) -> None:
    """The episodes that ended the job before `step`. They settle nothing, so they are kept beside the journal."""
    media.write_of(run, episodes)
    files.replace(run.failures, episode_files.encode(episode_files.table_of(Batch(step, episodes, {"step": step}))))


def read_failures(run: RunFolder) -> Batch | None:
    try:
        found = episode_files.batch_of(episode_files.read(run.failures), 0)
    except FileNotFoundError:
        return None
    return Batch(found.settings["step"], found.episodes, {})


def read(run: RunFolder, step: int) -> Batch:
    return episode_files.batch_of(episode_files.read(_path(run, step)), step)


def columns(run: RunFolder, step: int, *names: str) -> list[dict[str, Any]]:
    return list(episode_files.read(_path(run, step), list(names)).to_pylist())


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
        media.copy(source, target, episode_files.media_of(_path(source, step)))
        files.copy(_path(source, step), _path(target, step))
    # The last file says how far a run has come, so one that was pruned leaves an empty one.
    if target.last_step() < through:
        write(target, Batch(through, [], {}))


def longest_sequence(run: RunFolder) -> int:
    masks = (episode_files.read(_path(run, step), ["loss_mask"])["loss_mask"] for step in run.journalled_steps())
    return max((len(mask) for column in masks for mask in column), default=1)


def settled(run: RunFolder) -> set[GroupId]:
    return _groups([run.journal / _PRUNED, *(_path(run, step) for step in run.journalled_steps())])


def prune(run: RunFolder, through: int, evaluated: dict[int, set[str]] | None = None) -> None:
    """Drops the steps up to `through` and the images that only they have, and remembers which groups they settled.

    `evaluated` keeps the evaluations' images from one call to the next.
    """
    if paths := [_path(run, step) for step in run.journalled_steps() if step <= through]:
        groups = sorted(_groups([run.journal / _PRUNED, *paths]))
        files.replace(
            run.journal / _PRUNED, episode_files.encode(pa.Table.from_pylist([group._asdict() for group in groups]))
        )
        for path in paths:
            files.remove(path)
        if run.media.exists():
            # While a file is damaged nobody knows which images it has, so all stay.
            with contextlib.suppress(InputError):
                kept = evaluations.media_of(run, {} if evaluated is None else evaluated)
                kept |= {name for step in run.journalled_steps() for name in episode_files.media_of(_path(run, step))}
                media.keep_only(run, kept)


def _groups(paths: Sequence[Path]) -> set[GroupId]:
    tables = (episode_files.read(path, list(GroupId._fields)) for path in paths if path.exists())
    return {GroupId(**row) for table in tables for row in table.to_pylist()}


def _path(run: RunFolder, step: int) -> Path:
    return run.journal / f"step-{step:06d}.parquet"
