"""`kuberl report A B C`: several runs on one page."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kuberl.errors import InputError
from kuberl.inspection import charts, comparison, report, status
from kuberl.inspection.episodes import EpisodeFilter, Shown
from kuberl.inspection.records import Evaluated, Folder, Record, Source
from kuberl.runs.lines import Line
from kuberl.text import excerpt

MOST_RUNS = len(charts.COLOURS)
ROWS = 24  # of each task

# Each chart's title, and its field of metrics.jsonl.
_CURVES = {
    "Training reward": "reward_mean",
    "KL from the teacher": "teacher_kl",
    "Entropy": "entropy",
    "Share cut off at the token limit": "truncated_fraction",
    "Turns": "turns_mean",
    "Tool calls": "tool_calls",
    "Tool errors": "tool_errors",
    "Malformed calls": "malformed_calls",
    "Failed episodes": "failed_episodes",
    "Loss": "loss",
    "KL in the loss": "kl",
    "KL in the reward": "reward_kl",
    "Gradient norm": "grad_norm",
    "Learning rate": "learning_rate",
    "Log-probability gap": "logprob_gap",
    "Seconds a step": "step_seconds",
}


def page(sources: Sequence[Source]) -> str:
    if len(sources) > MOST_RUNS:
        raise InputError(f"RUN: a report takes up to {MOST_RUNS} runs, not {len(sources)}")
    labels = _labels([source.label for source in sources])
    records = [source.record(every_evaluation=False) for source in sources]
    tasks = list(dict.fromkeys(line["task"] for record in records for line in record["evaluations"]))
    episodes = list(_evaluated(sources, records, tasks)) or list(_trained(sources, records))
    images: dict[str, str] = {}
    for index, source in enumerate(sources):
        if isinstance(source, Folder):
            images |= report.previews(source.run, [each for each in episodes if each["run"] == index], images)
    return report.render(
        "overlay",
        name=f"{len(sources)} runs",
        runs=[
            {"label": label, "colour": colour, **_summary(record, records[0], tasks)}
            for label, colour, record in zip(labels, charts.COLOURS, records, strict=False)
        ],
        tasks=tasks,
        differences=_differences(records),
        figures=list(_curves(dict(zip(labels, records, strict=True)), tasks)),
        episodes=episodes,
        images=images,
        limits={"rows": ROWS},
    )


def _labels(places: list[str]) -> list[str]:
    """Without the folder that all are in."""
    if repeated := [place for index, place in enumerate(places) if place in places[:index]]:
        raise InputError(f"RUN: {repeated[0]} is given twice")
    folders = {place.rpartition("/")[0] for place in places}
    return [place.rpartition("/")[2] for place in places] if len(folders) == 1 else places


def _last(record: Record, task: str) -> Evaluated | None:
    return next((each for each in record["evaluated"] if each["task"] == task), None)


def _summary(record: Record, first: Record, tasks: Sequence[str]) -> dict[str, Any]:
    def result(task: str) -> tuple[str, str]:
        line = next((line for line in reversed(record["evaluations"]) if line["task"] == task), None)
        text = f"{status.result(line)} at step {line['step']}" if line else ""
        if record is first or not ((ours := _last(first, task)) and (theirs := _last(record, task))):
            return text, ""
        found = comparison.paired(ours["rows"], theirs["rows"])
        if not found["rows"]:
            return text, "no row in common"
        return text, f"{found['difference']:+.3f}" + (
            f" ({comparison.interval_text(found)})" if found["interval"] else ""
        )

    steps = record["metrics"]
    return {
        "state": record["state"],
        "step": steps[-1]["step"] if steps else 0,
        "reward": status.number(status.mean_reward(steps[-status.RECENT :])),
        "results": list(map(result, tasks)),
    }


def _differences(records: Sequence[Record]) -> dict[str, list[str]]:
    settings = comparison.differing_settings(records).items()
    found = {path: ["" if value is None else excerpt(value, 100) for value in values] for path, values in settings}
    for title, contents in (
        ("rows of", [each["data"] for each in records]),
        ("file", [each["code"] for each in records]),
    ):
        for name in sorted({name for each in contents for name in each}):
            own = [each.get(name) for each in contents]
            if len(versions := list(dict.fromkeys(own))) > 1:
                found[f"{title} {name}"] = [
                    "" if each is None else f"version {versions.index(each) + 1}" for each in own
                ]
    return found


def _curves(records: dict[str, Record], tasks: Sequence[str]) -> Iterator[tuple[str, str]]:
    def figure(title: str, value: Callable[[Line], Any], task: str | None = None) -> Iterator[tuple[str, str]]:
        series = {}
        for label, record in records.items():
            lines = [line for line in record["evaluations"] if line["task"] == task] if task else record["metrics"]
            series[label] = [(line["step"], found) for line in lines if (found := value(line)) is not None]
        values = {found for points in series.values() for _, found in points}
        # A count that is always 0, or one turn throughout, says nothing.
        if values and (task or values - ({1} if title == "Turns" else {0})):
            yield title, charts.chart(title, series, overlaid=True)

    def field(name: str) -> Callable[[Line], Any]:
        return lambda line: line.get(name)

    def length(line: Line) -> float | None:
        return line["sampled_tokens"] / line["episodes"] if line["episodes"] else None

    for task in tasks:
        yield from figure(f"Evaluation: {task}", field("reward_mean"), task)
        yield from figure(f"KL from the teacher: {task}", field("teacher_kl"), task)
    for title, name in _CURVES.items():
        yield from figure(title, field(name))
        if name == "entropy":
            yield from figure("Sampled tokens in an episode", length)


def _evaluated(sources: Sequence[Source], records: Sequence[Record], tasks: Sequence[str]) -> Iterator[Shown]:
    """From each run's last evaluation of each task."""
    for task in tasks:
        lasts = {index: last for index, record in enumerate(records) if (last := _last(record, task))}
        rewards = defaultdict(list)
        names: dict[str, str] = {}
        for key, (row, mean) in (each for last in lasts.values() for each in last["rows"].items()):
            rewards[key].append(mean)
            names.setdefault(key, f"{task}, row {row}")
        chosen = _most_unlike(rewards)
        by_key = defaultdict[str, list[Shown]](list)
        for index, last in lasts.items():
            keys = {last["rows"][key][0]: key for key in chosen if key in last["rows"]}
            wanted = EpisodeFilter(last["step"], task, row=list(keys), evaluation=True)
            for row, same in itertools.groupby(
                sources[index].episodes(wanted) if keys else (), lambda each: each["row"]
            ):
                by_key[keys[row]] += _best_and_worst(list(same), index)
        for key in chosen:
            yield from _named(by_key[key], names[key], rewards[key])


def _trained(sources: Sequence[Source], records: Sequence[Record]) -> Iterator[Shown]:
    """From the last step that all journals have. Runs with the same rows and seed draw the same ones for it."""
    steps = set.intersection(*(set(record["journalled"]) for record in records))
    by_key = defaultdict[object, list[Shown]](list)
    rewards = defaultdict(list)
    for index, source in enumerate(sources) if steps else ():
        for _, same in itertools.groupby(source.episodes(EpisodeFilter(max(steps))), lambda each: each["group_id"]):
            group = list(same)
            task = group[0]["task"]
            key = (task, group[0]["row"], records[index]["data"].get(task))
            by_key[key] += _best_and_worst(group, index)
            rewards[key].append(
                statistics.fmean([each["reward"] for each in group if each["reward"] is not None] or [0])
            )
    for key in _most_unlike(rewards):
        yield from _named(by_key[key], f"training: {key[0]}, row {key[1]}", rewards[key])


def _most_unlike(rewards: dict[Any, list[float]]) -> list[Any]:
    shared = [key for key, means in rewards.items() if len(means) > 1]
    return sorted(shared, key=lambda key: -statistics.pvariance(rewards[key]))[:ROWS]


def _best_and_worst(group: list[Shown], run: int) -> list[Shown]:
    ranked = sorted(group, key=lambda each: (each["reward"] is None, -(each["reward"] or 0)))
    chosen = [ranked[0], ranked[-1]] if ranked[0]["reward"] != ranked[-1]["reward"] else ranked[:1]
    return [report.for_a_page(each) | {"run": run} for each in chosen]


def _named(episodes: list[Shown], name: str, means: list[float]) -> Iterator[Shown]:
    return (each | {"problem": f"{name}: {min(means):.3g} to {max(means):.3g}"} for each in episodes)
