"""Copying the run's figures to TensorBoard and W&B. Each follows the run folder from a thread of its own."""

import importlib.util
import logging
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from kuberl.errors import InputError
from kuberl.runs import files
from kuberl.runs.folder import RunFolder
from kuberl.runs.lines import LineReader
from kuberl.spec.job import JobSpec, RLJob

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0
RETRY_SECONDS = 60.0
CLOSE_SECONDS = 20.0


class Tracker(Protocol):
    def add(self, step: int, when: float, figures: Mapping[str, float]) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, job: RLJob, run: RunFolder) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        # Written anew at each start, so that no step is there twice. An open TensorBoard sees only a new name.
        for old in run.tensorboard.glob("events.out.tfevents.*.kuberl"):
            files.remove(old)
        self._target = run.tensorboard / f"events.out.tfevents.{time.time_ns()}.kuberl"
        self._path = Path(tempfile.mkdtemp(), "events") if files.is_remote(run.path) else self._target
        files.replace(self._path, b"")
        self._writer = RecordWriter(self._path.open("ab"))

    def add(self, step: int, when: float, figures: Mapping[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        values = [{"tag": name, "simple_value": value} for name, value in figures.items()]
        self._writer.write(Event(wall_time=when, step=step, summary={"value": values}).SerializeToString())

    def flush(self) -> None:
        self._writer.flush()
        if self._path != self._target:
            files.copy(self._path, self._target)

    def close(self) -> None:
        self._writer.close()


class Wandb:
    def __init__(self, job: RLJob, run: RunFolder) -> None:
        import wandb

        settings = job.spec.tracking.wandb
        assert settings
        if not run.wandb_id.exists():
            files.replace(run.wandb_id, uuid.uuid4().hex[:12].encode())
        # The other sections may hold secrets, in variables or in a reward's arguments.
        config = job.spec.model_dump(include={"algorithm", "sampling", "training"})
        self._run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=job.metadata.name,
            id=run.wandb_id.read_text(),
            resume="allow",
            dir=os.environ.get("WANDB_DIR") or (Path.home() if files.is_remote(run.path) else run.path),
            config=config | {"model": job.spec.model.name},
            settings=wandb.Settings(console="off", quiet=True, disable_git=True, x_disable_stats=True),
        )
        # W&B's own step counts lines, evaluations among them.
        self._run.define_metric("*", step_metric="step")
        self._sent = self._run.step

    def add(self, step: int, when: float, figures: Mapping[str, float]) -> None:
        # Lines come in the same order at every start, and those that W&B has are passed over.
        if self._sent:
            self._sent -= 1
        else:
            self._run.log({**figures, "step": step})

    def flush(self) -> None:
        """W&B sends in the background."""

    def close(self) -> None:
        self._run.finish()


_TRACKERS: dict[str, Callable[[RLJob, RunFolder], Tracker]] = {"tensorboard": TensorBoard, "wandb": Wandb}


def check(spec: JobSpec) -> None:
    for name in _TRACKERS:
        if getattr(spec.tracking, name) and not importlib.util.find_spec(name):
            raise InputError(f"spec.tracking.{name}: it is not installed; install KubeRL with its `tracking` extra")


class Tracking:
    def __init__(self, job: RLJob, run: RunFolder) -> None:
        self._job = job
        self._run = run
        self._closing = threading.Event()
        names = [name for name in _TRACKERS if getattr(job.spec.tracking, name)]
        self._threads = [threading.Thread(target=self._keep_up, args=(name,), daemon=True) for name in names]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closing.set()
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _keep_up(self, name: str) -> None:
        while True:
            try:
                return self._follow(_TRACKERS[name](self._job, self._run))
            except Exception as error:
                log.warning("%s failed, and is tried again in %g s: %r", name, RETRY_SECONDS, error)
            if self._closing.wait(RETRY_SECONDS):
                return None

    def _follow(self, tracker: Tracker) -> None:
        steps = LineReader(self._run.metrics)
        evaluations = LineReader(self._run.evaluations)
        last = False
        try:
            while not last:
                last = self._closing.wait(POLL_SECONDS)
                # An evaluation is written after its step, and before the next.
                new = [(line, f"evaluation/{line['task']}/") for line in evaluations.read_new()]
                new = sorted([*((line, "") for line in steps.read_new()), *new], key=lambda each: each[0]["step"])
                for line, prefix in new:
                    tracker.add(line["step"], line.get("time", time.time()), dict(_numbers(line, prefix)))
                if new:
                    tracker.flush()
        finally:
            tracker.close()


def _numbers(line: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in line.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and name not in ("step", "time"):
            yield prefix + name, value
