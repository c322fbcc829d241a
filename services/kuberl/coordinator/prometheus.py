"""The run's figures as Prometheus metrics."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from kuberl.coordinator import summaries
from kuberl.coordinator.phases import PhaseTimer
from kuberl.episodes import COUNTED, Ending
from kuberl.runner.interface import EPISODE_PHASES
from kuberl.runs.journal import Batch
from kuberl.telemetry import metrics


def begin(tasks: Sequence[str]) -> None:
    metrics.EPISODES.begin(tasks, get_args(Ending))
    metrics.EPISODE_EVENTS.begin(tasks, COUNTED)
    metrics.GROUPS.begin(tasks, ("trained", "no_advantage", "filtered", "failed"))


def show_step(line: Mapping[str, Any]) -> None:
    for field, gauge in metrics.OF_LAST_STEP.items():
        if line.get(field) is not None:
            gauge().set(line[field])
    for field, gauge in (("task_rewards", metrics.REWARD), ("scores", metrics.SCORE)):
        for name, value in line.get(field, {}).items():
            if value is not None:
                gauge(name).set(value)


def show_evaluation(line: Mapping[str, Any]) -> None:
    if line["reward_mean"] is not None:
        metrics.EVALUATION(line["task"]).set(line["reward_mean"])


def count_step(batch: Batch, line: Mapping[str, Any]) -> None:
    for episode in batch.episodes:
        metrics.EPISODES(episode.group.task, episode.ending).inc()
        for kind in episode.counts.keys() & COUNTED:
            metrics.EPISODE_EVENTS(episode.group.task, kind).inc(episode.counts[kind])
        metrics.LENGTH(episode.group.task).observe(episode.sampled_tokens)
        if episode.trained and (oldest := episode.oldest_version) is not None:
            metrics.STALENESS().observe(batch.step - 1 - oldest)
    for group, outcome in summaries.outcomes(batch.episodes).items():
        metrics.GROUPS(group.task, outcome).inc()
    for kind in ("prompt", "sampled"):
        metrics.TOKENS(kind).inc(line[f"{kind}_tokens"])


class TimeExport:
    """Exports the phase timer within a step too, so that a stalled job shows what it is waiting for."""

    def __init__(self, timer: PhaseTimer) -> None:
        self._timer = timer
        self._shown = dict[str, float]()

    def update(self) -> None:
        for phase, seconds in (totals := self._timer.totals()).items():
            metrics.TRAINER_TIME(phase).inc(seconds - self._shown.get(phase, 0))
        self._shown = totals
        for phase in EPISODE_PHASES:
            metrics.OPEN_EPISODES(phase).set(self._timer.episodes[phase])
