"""`kuberl export`."""

from pathlib import Path

from kuberl.errors import InputError
from kuberl.runs import checkpoints
from kuberl.runs.folder import RunFolder


def export_run(folder: Path, step: int | None, target: Path) -> None:
    run = RunFolder(folder)
    job, saved = run.job(), {each.step: each for each in checkpoints.whole(run)}
    if not saved:
        raise InputError(f"{folder}: has no checkpoint yet")
    if step is not None and step not in saved:
        raise InputError(f"{folder}: has no checkpoint of step {step}; it has {', '.join(map(str, saved))}")
    if target.is_file() or any(target.glob("*")):
        raise InputError(f"{target}: is in use; choose a new or empty folder")
    from kuberl.runs.export import export

    try:
        export(job.spec.model, saved[step or max(saved)], target.resolve())
    except OSError as error:
        raise InputError(f"{target}: cannot be written: {error}") from None
    print(target)
