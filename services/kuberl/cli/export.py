"""`kuberl export`."""

from pathlib import Path

from kuberl.errors import InputError
from kuberl.runs import checkpoints, files
from kuberl.runs.folder import RunFolder


def export_run(run: RunFolder, step: int | None, target: Path) -> None:
    job = run.job()
    saved = checkpoints.choose(run, step)
    files.check_unused(target)
    checkpoints.verify(saved)
    from kuberl.models.source import skeleton
    from kuberl.runs import origin
    from kuberl.runs.export import export, needs_first_weights

    model = origin.first_weights(job.spec.model, run, weights=False)
    model = origin.first_weights(job.spec.model, run, weights=needs_first_weights(model, skeleton(model)))
    try:
        export(model, saved, target.resolve(), saved.dtype)
    except OSError as error:
        raise InputError(f"{target}: cannot be written: {error}") from None
    print(target)
