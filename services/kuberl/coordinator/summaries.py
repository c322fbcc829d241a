"""From episodes to the figures in metrics.jsonl and evaluations.jsonl."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from kuberl import estimates
from kuberl.episodes import COUNTED, Episode, GroupId
from kuberl.runs.journal import Batch
from kuberl.samples import TEACHER_LOGPROBS


def of_step(batch: Batch) -> dict[str, Any]:
    """Filtered episodes count wherever the model is described, or filtering would hide what it has learnt."""
    scored = [episode for episode in batch.episodes if not episode.failed]
    versions = [episode.oldest_version for episode in scored if episode.trained]
    oldest = min((version for version in versions if version is not None), default=batch.step - 1)
    tokens = sum(len(sample.token_ids) for episode in scored for sample in episode.sequences)
    sampled = sum(episode.sampled_tokens for episode in scored)
    tasks = sorted({episode.group.task for episode in scored})
    return {
        "step": batch.step,
        **of_rewards(batch.episodes),
        **teacher_kl([teacher_gap(episode) for episode in scored]),
        "task_rewards": {task: _mean(e.reward for e in scored if e.group.task == task) for task in tasks},
        "truncated_fraction": _mean(episode.ending == "length" for episode in scored),
        "filtered_episodes": sum(episode.filtered for episode in scored),
        "groups": dict(sorted(Counter(outcomes(batch.episodes).values()).items())),
        "learning_rate": batch.settings["learning_rate"],
        "staleness_max": batch.step - 1 - oldest,
        "prompt_tokens": tokens - sampled,
        "sampled_tokens": sampled,
    }


def of_evaluation(episodes: Sequence[Episode], samples: int) -> dict[str, Any]:
    by_row = defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            by_row[episode.group].append(episode.reward)
    return of_rewards(episodes) | {
        "reward_stderr": estimates.standard_error(list(map(statistics.fmean, by_row.values()))),
        "pass_at_k": estimates.pass_at_k(by_row.values(), samples),
    }


def teacher_gap(episode: Episode) -> tuple[float, int]:
    """The sampler's log-probability less the teacher's, summed over the tokens that it scored, and their number."""
    taught = [sample.teacher_advantages() for sample in episode.sequences]
    return -sum(float(each.sum(dtype=float)) for each in taught), sum(map(len, taught))


def teacher_kl(gaps: Sequence[tuple[float, int]]) -> dict[str, float]:
    tokens = sum(count for _, count in gaps)
    return {"teacher_kl": sum(gap for gap, _ in gaps) / tokens} if tokens else {}


def of_rewards(episodes: Sequence[Episode]) -> dict[str, Any]:
    scored = [episode for episode in episodes if not episode.failed]
    scores = defaultdict(list)
    for episode in scored:
        for name, score in episode.scores.items():
            scores[name].append(score)
    return {
        "episodes": len(scored),
        "failed_episodes": len(episodes) - len(scored),
        "reward_mean": _mean(episode.reward for episode in scored),
        "endings": dict(sorted(Counter(episode.ending for episode in episodes).items())),
        "scores": {name: _mean(values) for name, values in sorted(scores.items())},
        "turns_mean": _mean(episode.counts.get("turns") for episode in scored),
        "sequences_mean": _mean(len(episode.sequences) for episode in scored),
        **{name: sum(episode.counts.get(name, 0) for episode in episodes) for name in COUNTED},
    }


def outcomes(episodes: Sequence[Episode]) -> dict[GroupId, str]:
    groups = defaultdict(list)
    for episode in episodes:
        groups[episode.group].append(episode)
    return {group: _outcome(members) for group, members in groups.items()}


def _outcome(group: Sequence[Episode]) -> str:
    if trained := [episode for episode in group if episode.trained]:
        is_taught = any(TEACHER_LOGPROBS in sample.columns for episode in trained for sample in episode.sequences)
        return "trained" if is_taught or any(episode.advantage != 0 for episode in trained) else "no_advantage"
    return "filtered" if any(episode.filtered for episode in group) else "failed"


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None
