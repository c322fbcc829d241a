"""`kuberl export`."""

from pathlib import Path

from kuberl.errors import InputError
from kuberl.runs import checkpoints, files
from kuberl.runs.folder import RunFolder


def export_run(run: RunFolder, step: int | None, target: Path, *, adapter: bool = False) -> None:
    job = run.job()
    if adapter and not job.spec.model.lora:
        raise InputError(f"--adapter: {run.path} was trained without model.lora, so it has none")
    saved = checkpoints.choose(run, step)
    files.check_unused(target)
    checkpoints.verify(saved)
    from kuberl.models.source import skeleton
    from kuberl.runs import origin
    from kuberl.runs.export import export, export_adapter, needs_first_weights

    model = origin.first_weights(job.spec.model, run, weights=False)
    if not adapter:
        model = origin.first_weights(job.spec.model, run, weights=needs_first_weights(model, skeleton(model)))
    try:
        if adapter:
            export_adapter(model, saved, target.resolve(), job.spec.model.name or str(run.base.absolute()))
        else:
            export(model, saved, target.resolve(), saved.dtype)
    except OSError as error:
        raise InputError(f"{target}: cannot be written: {error}") from None
    print(target)
