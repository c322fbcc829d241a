"""The run folder: what is where, the run's state, and who may write to it."""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kuberl import __version__
from kuberl.errors import InputError, SupersededError
from kuberl.runs import files, lines, stores
from kuberl.spec import continuation, manifest
from kuberl.spec.job import RLJob

FORMAT = 1


@dataclass(frozen=True)
class RunState:
    """run.json."""

    format: int = FORMAT
    kuberl_version: str = __version__
    state: Literal["running", "stopped", "complete", "failed"] = "running"
    error: str | None = None
    manifest_folder: str = ""
    data_digests: dict[str, str] = field(default_factory=dict)


class RunFolder:
    def __init__(self, path: Path, neighbours: Path | None = None) -> None:
        """`neighbours` is where a run that `model.from` gives by name is, if not beside this one."""
        self.path = path
        self.neighbours = neighbours or path.parent
        self.metrics = path / "metrics.jsonl"
        self.evaluations = path / "evaluations.jsonl"
        self.evaluation_episodes = path / "evaluations"
        self.notices = path / "notices.jsonl"
        self.failures = path / "failures.parquet"
        self.code = path / "code"
        self.journal = path / "journal"
        self.media = path / "media"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.base = path / "base"
        self.weights = path / "weights"
        self.tokenizer = path / "tokenizer.json"
        self.tensorboard = path / "tensorboard"
        self.wandb_id = path / "wandb-id"
        # Where `kuberl run` keeps what only this machine needs: its lock, logs and list of processes.
        self.local = Path("runs", re.sub(r"[^\w.]+", "-", str(path))) if files.is_remote(path) else path
        self.scale_request = self.local / ".scale"
        self.scale_refusal = self.local / ".scale-refused"
        self.logs = self.local / "logs"
        self.checked_rows = self.local / ".rows"
        self.live = self.local / ".live.json"
        self.submitted = self.local / ".submitted.yaml"  # what a Slurm job is to run
        self.slurm_job = self.local / ".slurm-job"  # its id
        self._state = path / "run.json"
        self._job = path / "job.yaml"

    @classmethod
    def at(cls, place: str | Path) -> "RunFolder":
        return cls(stores.locate(place))

    @classmethod
    def default(cls, job: RLJob) -> "RunFolder":
        return cls(Path("runs", job.metadata.name))

    def exists(self) -> bool:
        return self._state.exists()

    def state(self) -> RunState:
        try:
            content = json.loads(files.read(self._state))
            if content["format"] > FORMAT:
                raise InputError(f"{self._state}: written by KubeRL {content['kuberl_version']}; upgrade to open it")
            return RunState(**{item.name: content[item.name] for item in dataclasses.fields(RunState)})
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{self.path}: not a run folder: it has no run.json") from None
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self._state}: damaged: {error!r}") from None

    def update(self, **changes: Any) -> None:
        self._write_state(dataclasses.replace(self.state(), **changes))

    def job(self) -> RLJob:
        self.state()
        return manifest.read(self._job)

    def has_completed(self, job: RLJob, manifest_folder: Path) -> bool:
        """Whether the run is complete, and `job` asks for neither more steps nor only another evaluation."""
        if not (self.exists() and self.state().state == "complete" and self.model.is_dir()):
            return False
        last = max([self.last_step(), *(line["step"] for line in lines.read(self.metrics))])
        changes = self.changes(job, manifest_folder)
        if not all(each.is_allowed for each in changes) or continuation.adds_steps(self.job().spec, job.spec, last):
            return False
        return bool(changes) or not self.changes(job, manifest_folder, ("evaluation",))

    def changes(
        self, job: RLJob, manifest_folder: Path, sections: tuple[str, ...] = continuation.FIXED_SECTIONS
    ) -> list[continuation.Change]:
        moved = (self.state().manifest_folder, str(manifest_folder))
        return continuation.changes(self.job().spec, job.spec, moved, sections)

    def add_notice(self, text: str) -> None:
        """Records something that a reader of the run's curves should know."""
        notice = {"step": self.last_step(), "time": time.time(), "text": text}
        files.replace(self.notices, lines.encode([*lines.read(self.notices), notice]))

    def has_base(self) -> bool:
        return (self.base / "config.json").exists()

    def journalled_steps(self) -> list[int]:
        return sorted(int(path.stem.removeprefix("step-")) for path in self.journal.glob("step-*.parquet"))

    def last_step(self) -> int:
        return max(self.journalled_steps(), default=0)

    def check_continuation(self, job: RLJob, manifest_folder: Path) -> None:
        """Raises unless `job` may go on from what is here. A run with no journalled step accepts any job."""
        if not self.exists():
            if self.path.is_file() or any(path.name not in (".lock", "lost+found") for path in self.path.glob("*")):
                raise InputError(f"{self.path}: holds something other than a run; choose another folder")
            return
        state = self.state()
        if not (last := self.last_step()):
            if state.state == "complete" and not state.data_digests:
                raise InputError(f"{self.path}: holds what `kuberl eval` has kept; choose another folder")
            return
        if forbidden := [str(each) for each in self.changes(job, manifest_folder) if not each.is_allowed]:
            advice = (
                "undo these changes, or start a new run. It can go on from this one, by model.from with restore: all"
            )
            raise InputError("\n  ".join([f"{self.path} holds a run with other settings; {advice}", *forbidden]))
        if (steps := job.spec.training.steps) and steps < last:
            raise InputError(f"spec.training.steps: {steps}, but {self.path} has already reached step {last}")

    def open(self, job: RLJob, manifest_folder: Path, data_digests: Mapping[str, str]) -> None:
        """Starts the run, or goes on with it."""
        self.check_continuation(job, manifest_folder)
        if self.last_step():
            for task, digest in self.state().data_digests.items():
                if data_digests[task] != digest:
                    raise InputError(
                        f"task {task}: its rows have changed since {self.path} began; restore them, or start a new run"
                    )
            if changes := self.changes(job, manifest_folder):
                self.add_notice(f"settings changed: {'; '.join(map(str, changes))}")
        elif self._job.exists() and self.job() != job:
            files.remove(self.evaluations)
            files.remove_tree(self.evaluation_episodes)
            files.remove(self.tokenizer)
            files.remove(self.notices)
            files.remove_tree(self.base)
        try:
            self._write_state(RunState(manifest_folder=str(manifest_folder), data_digests=dict(data_digests)))
        except PermissionError as error:
            raise InputError(f"{self.path}: user {os.getuid()} cannot write the run here: {error.strerror}") from None
        files.replace(self._job, manifest.dump(job).encode())
        files.remove(self.failures)

    def claim(self, role: str) -> int:
        """An incarnation number higher than any that this role has had."""
        for number in itertools.count(len(list(self._claims.glob(f"{role}-*"))) + 1):
            try:
                files.create(self._claims / f"{role}-{number:06d}", uuid.uuid4().hex.encode())
            except FileExistsError:
                continue
            break
        with contextlib.suppress(FileExistsError):
            files.create(self._claims / f"{role}-{number:06d}", b"")
            raise InputError(f"{self.path}: the store ignores conditional writes, so two pods could fork the run")
        return number

    def check_newest(self, role: str, incarnation: int) -> None:
        if (self._claims / f"{role}-{incarnation + 1:06d}").exists():
            raise SupersededError(f"a newer {role} has taken over this run")

    @property
    def _claims(self) -> Path:
        return self.path / "incarnations"

    def _write_state(self, state: RunState) -> None:
        files.replace(self._state, json.dumps(dataclasses.asdict(state), indent=2).encode() + b"\n")


def names_a_folder(run: str, namespace: str | None) -> bool:
    """Any other RUN on the command line is the name of an RLJob."""
    if "/" in run and namespace:
        raise InputError(f"--namespace: has no effect, since {run} is a run folder; remove it")
    return "/" in run or (not namespace and Path(run, "run.json").exists())
