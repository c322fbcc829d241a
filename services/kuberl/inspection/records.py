"""What is compared of a run. It is plain JSON, so that a pod can read it for a command that runs elsewhere."""

import re
from collections.abc import Iterable
from typing import Any, Protocol, TypedDict

import xxhash

from kuberl.inspection import status
from kuberl.inspection.episodes import EpisodeFilter, Reader, Shown
from kuberl.runs import code, evaluations, lines
from kuberl.runs.folder import RunFolder
from kuberl.runs.lines import Line
from kuberl.spec import continuation

# By a key that the same problem has in any run: the row's index, and its mean reward.
RowMeans = dict[str, tuple[int, float]]


class Evaluated(TypedDict):
    task: str
    step: int
    rows: RowMeans


class Record(TypedDict):
    state: str
    settings: dict[str, Any]  # by path
    data: dict[str, str]  # each training task's digest
    code: dict[str, str]  # by file
    metrics: list[Line]
    evaluations: list[Line]
    evaluated: list[Evaluated]  # in order of step
    journalled: list[int]


class Source(Protocol):
    """A run folder, or an RLJob."""

    label: str

    def record(self, *, every_evaluation: bool) -> Record:
        """Without `every_evaluation`, it has the rows of each task's last one."""

    def episodes(self, wanted: EpisodeFilter) -> Iterable[Shown]: ...


class Folder:
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.label = str(run.path)

    def record(self, *, every_evaluation: bool) -> Record:
        run = self.run
        state = run.state()
        results = lines.read(run.evaluations)
        # An evaluation counts once it has its line.
        done = {(line["task"], line["step"]) for line in results}
        wanted = done if every_evaluation else set(dict(sorted(done)).items())
        settings = continuation.settings(run.job().spec, state.manifest_folder)
        return Record(
            state=status.liveness(run)["state"],
            settings={path: _unless_secret(path, value) for path, value in settings.items()},
            data=state.data_digests,
            code={name: content.decode(errors="replace") for name, content in code.newest_files(run).items()},
            metrics=lines.read(run.metrics),
            evaluations=results,
            evaluated=[
                Evaluated(task=task, step=step, rows=rows)
                for step in sorted(evaluations.paths(run).keys() & {step for _, step in wanted})
                for task, rows in evaluations.row_means(run, step).items()
                if (task, step) in wanted
            ],
            journalled=run.journalled_steps(),
        )

    def episodes(self, wanted: EpisodeFilter) -> Iterable[Shown]:
        return Reader(self.run).find(wanted)


def _unless_secret(path: str, value: Any) -> Any:
    """A variable may hold a key, and reports are passed around."""
    is_variable = value and re.search(r"(^|\.)env\.\d+\.value$", path)
    return f"(hidden {xxhash.xxh32_hexdigest(str(value).encode())[:4]})" if is_variable else value
