"""`kuberl run`, `eval` and `replay`: check the job, fit it to where it runs, and run it."""

import asyncio
import contextlib
import dataclasses
import fcntl
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from kuberl import host
from kuberl.cli.progress import Progress, summary
from kuberl.errors import InputError, JobError
from kuberl.launch import forks
from kuberl.launch.fit import Fit, can_colocate, colocated, fit, hardware
from kuberl.launch.launcher import Launcher
from kuberl.launch.local import LocalJob
from kuberl.launch.spread import SpreadJob
from kuberl.launch.supervisor import Supervisor
from kuberl.runs import code, files
from kuberl.runs.folder import RunFolder
from kuberl.spec import roles, teachers
from kuberl.spec.caveats import caveats
from kuberl.spec.job import JobSpec, RLJob
from kuberl.spec.roles import Mode

if TYPE_CHECKING:
    from kuberl.data.tasks import TaskRows


def run(job: RLJob, manifest_folder: Path, folder: RunFolder, launcher: Launcher | None = None) -> None:
    """Without a launcher it runs on this machine. Raises KeyboardInterrupt if it was stopped."""
    from kuberl.coordinator import repair

    path = folder.path
    if folder.exists():
        with locked(folder.local):
            pass  # a live folder is refused before the slow checks
    folder.check_continuation(job, manifest_folder)
    repair.check_journal(folder)
    if folder.has_completed(job, manifest_folder):
        _say(f"{path} is complete. Raise training.steps or training.epochs to go on, or choose another --dir.")
        repair.repair_metrics(folder)
        edited = code.edited(folder, job.spec, manifest_folder)
        if unused := [*folder.changes(job, manifest_folder), *(f"{name} was edited" for name in edited)]:
            _say("\n  ".join(["Nothing was trained with these changes, and they are not recorded:", *map(str, unused)]))
        else:
            print(summary(folder))
        return
    template = None if launcher else _template()
    fitted, tasks = _prepare(job.spec, manifest_folder, folder, "train", spread=launcher is not None)
    with locked(folder.local) as lock:
        _say(f"Going on from step {folder.last_step()} in {path}" if folder.last_step() else f"Starting in {path}")
        _open(folder, job, manifest_folder, tasks)
        del tasks  # and with them their temporary files
        repair.repair_metrics(folder)  # before the display begins to follow that file
        for left in (folder.scale_request, folder.live):
            left.unlink(missing_ok=True)
        if not _launch(job, fitted, manifest_folder, folder, [lock], "train", template, launcher):
            folder.update(state="stopped")
            _say("Stopped. The same command goes on from here.")
            raise KeyboardInterrupt
    print(summary(folder))


def evaluate(job: RLJob, manifest_folder: Path, kept: RunFolder | None = None) -> None:
    if job.spec.evaluation is None:
        raise InputError("spec.evaluation: there is nothing to evaluate; add evaluation.tasks")
    if kept:
        files.check_unused(kept.path)
    template = _template()
    if (start := job.spec.model.origin) and start.is_name:
        start = start.model_copy(update={"run": str(RunFolder.default(job).path.resolve().with_name(start.run))})
        job = job.model_copy(update={"spec": job.spec.with_model(job.spec.model.model_copy(update={"origin": start}))})
    fitted = _prepare(job.spec, manifest_folder, RunFolder(Path(os.devnull)), "evaluate")[0]
    # Left behind on a failure, since the error points to its logs.
    folder = kept or RunFolder(Path(tempfile.mkdtemp(prefix="kuberl-eval-")))
    with locked(folder.local) as lock:
        folder.open(job, manifest_folder, {})
        complete = _launch(job, fitted, manifest_folder, folder, [lock], "evaluate", template)
    results = files.read(folder.evaluations).decode() if complete else ""
    # With model.from, base/ is a copy of the weights that were evaluated.
    files.remove_tree(folder.base if kept else folder.path)
    if kept and not complete:
        folder.update(state="stopped")
    if not complete:
        raise KeyboardInterrupt
    print(results, end="")


def replay(source: RunFolder, folder: RunFolder) -> None:
    from kuberl.coordinator import repair
    from kuberl.runs import journal

    job = source.job()
    repair.check_journal(source)
    state = source.state()
    steps = source.journalled_steps()
    path = folder.path
    if not steps or steps[0] != 1:
        raise InputError(
            f"{source.path}: its journal {'was pruned up to step ' + str(steps[0]) if steps else 'is empty'}"
        )
    files.check_unused(path)
    # So that the new run is complete, even where the old one stopped short.
    training = job.spec.training.model_copy(update={"steps": steps[-1], "epochs": None})
    if state.state != "complete":
        job = job.model_copy(update={"spec": job.spec.model_copy(update={"training": training})})
    template = _template()
    fitted = fit(job.spec, len(host.visible_gpus()), host.cores(), "replay").spec
    with locked(folder.local) as lock:
        folder.open(job, Path(state.manifest_folder), state.data_digests)
        journal.copy(source, folder, steps[-1])
        code.copy(source, folder, steps[-1])
        for file in source.base.glob("*"):
            files.copy(file, folder.base / file.name)
        if source.tokenizer.exists():
            files.copy(source.tokenizer, folder.tokenizer)
        _say(f"Replaying {len(steps)} steps of {source.path} in {path}")
        if not _launch(job, fitted, Path(state.manifest_folder), folder, [lock], "replay", template):
            folder.update(state="stopped")
            raise KeyboardInterrupt
    print(summary(folder))


def _open(folder: RunFolder, job: RLJob, manifest_folder: Path, tasks: Sequence["TaskRows"]) -> None:
    from kuberl.data.tasks import digests, keep

    folder.open(job, manifest_folder, digests(tasks))
    keep(tasks, folder.checked_rows)


def _template() -> forks.Template | None:
    return forks.Template() if sys.platform == "linux" else None


def _prepare(
    spec: JobSpec, folder: Path, run: RunFolder, mode: Mode, *, spread: bool = False
) -> tuple[JobSpec, list["TaskRows"]]:
    """The job fitted to this machine, and its rows.

    A job that is `spread` over nodes stays as it is, and each service plans for its own GPUs, as in a pod.
    """
    from kuberl.cli.check import role_lines, teacher_lines
    from kuberl.coordinator import tracking
    from kuberl.data.tasks import digests
    from kuberl.launch import preflight
    from kuberl.memory.plan import Problem, plan
    from kuberl.memory.report import require_fit
    from kuberl.models import division
    from kuberl.rollout.engine_selection import PAGED, choose_engine
    from kuberl.runs import origin

    gpus = 0 if spread else len(host.visible_gpus())
    here = Fit(spec, []) if spread else fit(spec, gpus, host.cores(), mode)
    engine = choose_engine(here.spec)
    tracking.check(spec)
    checked = preflight.preflight(here.spec, folder, run, mode)
    fitted = checked.spec
    tasks = checked.tasks
    if mode == "train":
        origin.check_rows(spec, run, digests(tasks))

    def problem_of(job: JobSpec) -> Problem:
        around = hardware(job, [host.gpu_memory(index) for index in range(gpus)], host.memory(), mode)
        return dataclasses.replace(checked.problem(around, paged=engine in PAGED, mode=mode), spec=job)

    if can_colocate(spec, gpus, mode) and not plan(problem_of(fitted)).fits:
        # With the sandbox that the check may have added.
        in_turns = colocated(spec.model_copy(update={"sandbox": fitted.sandbox}), gpus)
        if plan(problem_of(in_turns.spec)).fits:
            here, fitted = in_turns, in_turns.spec
            division.check(checked.skeleton, fitted.trainer.parallelism)
    for line in (*here.notes, *preflight.summary(tasks)):
        _say(line)
    for caveat in caveats(spec) if mode == "train" else ():
        _say(f"Note: {caveat}")
    teacher_engine = None
    for teacher in checked.teachers:
        with teachers.blamed(fitted, teacher):
            teacher_engine = choose_engine(teachers.as_job(fitted, teacher))
    if engine != "vllm" and (spec.rollout.gpus or spec.rollout.engine_args) and spec.rollout.engine == "auto":
        unused = "".join(f"; rollout.engineArgs.{key} does not apply" for key in spec.rollout.paged_args)
        _say(f"The engine is transformers, since vLLM needs a GPU and the vllm extra{unused}.")
    if gpus and roles.total_gpus(fitted, mode):
        problem = problem_of(fitted)
        made = require_fit(problem, proven=bool(run.last_step()), warn=_say)
        _say("\n".join(role_lines(problem, made)))
    if gpus and checked.teachers and fitted.teacher.gpus:
        card = min(map(host.gpu_memory, range(gpus)))
        _say("\n".join(teacher_lines(checked, card, paged=teacher_engine in PAGED, proven=bool(run.last_step()))))
    return fitted, tasks


def _launch(
    job: RLJob,
    fitted: JobSpec,
    manifest_folder: Path,
    folder: RunFolder,
    inherit: Sequence[int],
    mode: Mode,
    template: forks.Template | None,
    launcher: Launcher | None = None,
) -> bool:
    with tempfile.TemporaryDirectory(prefix="kuberl-") as private, Progress(folder) as progress:
        try:
            launched = (
                SpreadJob(job, fitted, manifest_folder, folder, launcher)
                if launcher
                else LocalJob(job, fitted, manifest_folder, folder, Path(private), host.visible_gpus(), mode, template)
            )
            return asyncio.run(Supervisor(launched, folder, progress, inherit).run())
        except JobError as error:
            with contextlib.suppress(OSError):  # as on a full disk
                folder.update(state="failed", error=str(error))
            raise


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """The services inherit the lock, so it is held until the last of them has gone, however that came about."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / ".lock").open("a")
    except OSError as error:
        raise InputError(f"{path}: cannot hold a run: {error.strerror}") from None
    with lock:
        # The services of a launcher that was just killed take a moment to go.
        deadline = time.monotonic() + 2
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    used = f"another `kuberl run` is using it{_holders(path / '.lock')}"
                    raise InputError(f"{path}: {used}; stop that, or choose another --dir") from None
                time.sleep(0.1)
        yield lock.fileno()


def _holders(lock: Path) -> str:
    """Words that name the other processes that have this file open."""
    pids = [
        str(process.pid)
        for process in psutil.process_iter(["open_files"])
        if process.pid != os.getpid()
        and any(each.path == str(lock.resolve()) for each in process.info["open_files"] or ())
    ]
    return f" (pid {', '.join(pids)})" if pids else ""


def _say(text: str) -> None:
    print(text, file=sys.stderr)
