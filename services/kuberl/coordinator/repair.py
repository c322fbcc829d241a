"""Holding a run's records against one another before it goes on."""

from kuberl.coordinator import summaries
from kuberl.runs import checkpoints, journal, lines
from kuberl.runs.folder import RunFolder

# What only the trainer and the clock knew.
_LOST = dict.fromkeys(("loss", "entropy", "clip_fraction", "grad_norm", "logprob_gap", "fresh_logprob_gap"))
_UNTIMED = {"train_seconds": 0, "sync_seconds": 0, "sync_bytes": 0, "step_seconds": 0, "phase_seconds": {}}


def check_journal(run: RunFolder) -> None:
    """Going on without a step's file would draw its rows again, and train them twice."""
    if not run.exists():
        return
    recorded = max((line["step"] for line in lines.read(run.metrics)), default=0)
    saved = checkpoints.newest_step(run)
    # A branch copies the journal after these, and its base last.
    if not ((recorded or saved) and run.job().spec.model.origin and not run.has_base()):
        journal.check_whole(run, {run.metrics.name: recorded, "a checkpoint": saved})


def repair_metrics(run: RunFolder) -> None:
    """Lines that will not come from a replay are made again from the journal."""
    saved = checkpoints.newest_step(run)
    found = lines.read(run.metrics)
    by_step = {line["step"]: line for line in found}
    reached = max([saved, *by_step])
    missing = [step for step in run.journalled_steps() if step <= reached and step not in by_step]
    for step in missing:
        before = by_step.get(step - 1, {"time": 0})["time"]
        by_step[step] = summaries.of_step(journal.read(run, step)) | _LOST | _UNTIMED | {"time": before}
    if (repaired := [by_step[step] for step in sorted(by_step)]) != found:
        lines.rewrite(run.metrics, repaired)
    if missing:
        which = f"step {missing[0]}" if len(missing) == 1 else f"{len(missing)} steps from {missing[0]} on"
        run.add_notice(f"{run.metrics.name} lacked {which}. Rewards are back from the journal, but not loss or times")
