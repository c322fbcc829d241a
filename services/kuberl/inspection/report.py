"""`kuberl report`: one HTML file that needs nothing else."""

import base64
import contextlib
import dataclasses
import hashlib
import io
import itertools
import json
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.resources import files
from typing import Any

import jinja2

from kuberl import images
from kuberl.errors import InputError
from kuberl.inspection import bottleneck, charts, status
from kuberl.inspection.episodes import Reader, Shown, brief, spread
from kuberl.runs import evaluations, journal, lines, media
from kuberl.runs.folder import RunFolder
from kuberl.runs.lines import Line
from kuberl.text import without_middle

# A sample of the episodes, so that a long run's report still opens.
STEPS = 10
EVALUATIONS = 2
GROUPS = 8
EPISODES = 16
CHARACTERS = 12_000
IMAGES = 400
IMAGE_SIZE = (384, 384)


def page(run: RunFolder) -> str:
    summary = status.of_folder(run)
    steps = lines.read(run.metrics)
    # The bar shows the whole run, so the header does too.
    slowest = bottleneck.find(steps, run.job().spec)
    summary |= {"time_shares": bottleneck.shares(steps), "bottleneck": slowest and dataclasses.asdict(slowest)}
    episodes = list(_sample(run))
    return render(
        "report",
        name=summary["name"],
        rows=list(status.rows(summary, time.time())),
        figures=[figure for figure in curves(steps, lines.read(run.evaluations)) if figure],
        shares=list(zip(bottleneck.shares(steps).items(), charts.COLOURS, strict=False)),
        episodes=episodes,
        images=previews(run, episodes),
        limits={"steps": STEPS, "groups": GROUPS, "episodes": EPISODES},
    )


def render(template: str, **values: Any) -> str:
    """The template of this name, with its script."""
    assets = files(__package__)
    script = "\n".join(assets.joinpath(f"{each}.js").read_text("utf-8") for each in ("cards", template))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return templates.get_template(f"{template}.html").render(script=script, digest=digest, **values)


def curves(steps: Sequence[Line], results: Sequence[Line]) -> Iterator[tuple[str, str, str] | None]:
    """Each chart's title, how to read it, and its SVG."""

    def of(value: Callable[[Line], Any], among: Sequence[Line] = steps) -> charts.Points:
        return [(line["step"], found) for line in among if (found := value(line)) is not None]

    def fields(*names: str, among: Sequence[Line] = steps) -> dict[str, charts.Points]:
        return {name: of(_field(name), among) for name in names}

    def inside(field: str, default: float | None = None) -> dict[str, charts.Points]:
        names = dict.fromkeys(name for line in steps for name in line.get(field, {}))
        return {name: of(_field(field, name, default)) for name in names}

    def figure(title: str, hint: str, series: dict[str, charts.Points], **options: bool) -> tuple[str, str, str] | None:
        series = {name: points for name, points in series.items() if points}
        if (more := len(series) - len(charts.COLOURS)) > 0:
            hint += f" {more} more are left out."
        return (title, hint, charts.chart(title, series, **options)) if series else None

    tasks = dict.fromkeys(line["task"] for line in results)
    by_task = {task: [line for line in results if line["task"] == task] for task in tasks}
    held_out = {f"evaluation: {task}": of(_field("reward_mean"), own) for task, own in by_task.items()}
    trained = {f"training: {task}": points for task, points in inside("task_rewards").items()}
    length = of(lambda line: line["sampled_tokens"] / line["episodes"] if line["episodes"] else None)
    phases = inside("phase_seconds", 0.0)
    yield figure("Reward", "It should rise, on training and held-out rows alike.", held_out | trained)
    taught = {f"evaluation: {task}": of(_field("teacher_kl"), own) for task, own in by_task.items()}
    yield figure("KL from the teacher", "In nats for each token. It should fall.", taught | fields("teacher_kl"))
    yield figure("Scores", "The parts of the reward, before their weights.", inside("scores"))
    yield figure("Entropy", "In nats. Near 0, the model has stopped exploring.", fields("entropy"))
    yield figure("Length", "Sampled tokens in an episode, on average.", {"tokens": length})
    yield figure(
        "Endings", "Episodes. If many end at length, raise the token limit.", inside("endings", 0), stacked=True
    )
    yield figure("Groups", "A group whose rewards are all equal gives no gradient.", inside("groups", 0), stacked=True)
    if any(line.get("turns_mean") not in (None, 1) for line in steps):
        yield figure("Turns", "Replies and token sequences in an episode.", fields("turns_mean", "sequences_mean"))
    counts = fields(*(name for name, count in status.troubles(steps).items() if count))
    yield figure("Calls and trouble", "In each step. A grading that times out scores 0.", counts)
    yield figure("Loss", "In RL its value says little. With sft it should fall.", fields("loss", "kl", "value_loss"))
    penalty = fields("reward_kl", "reward_kl_coefficient")
    yield figure("KL in the reward", "From the first weights, and what a nat of it costs.", penalty)
    yield figure("Gradient norm", "Before clipping. Spikes often precede a collapse.", fields("grad_norm"))
    gaps = fields("logprob_gap", "fresh_logprob_gap")
    yield figure("Log-probability gap", "Trainer minus sampler. On fresh samples it should be near 0.", gaps)
    by_share = {name: phases[name] for name in bottleneck.shares(steps)}
    yield figure("Seconds a step", "What the trainer did, or waited for.", by_share, stacked=True)


def _field(name: str, key: str | None = None, default: float | None = None) -> Callable[[Line], Any]:
    return lambda line: line.get(name) if key is None else line.get(name, {}).get(key, default)


def _sample(run: RunFolder) -> Iterator[Shown]:
    reader = Reader(run)
    for batch in _batches(run):
        groups = [list(same) for _, same in itertools.groupby(batch.episodes, lambda episode: episode.group)]
        for episode in (episode for group in spread(groups, GROUPS) for episode in group[:EPISODES]):
            yield for_a_page(reader.show(batch.step, episode))
    for step in spread(list(evaluations.paths(run)), EVALUATIONS):
        with contextlib.suppress(InputError):  # damaged
            listed = evaluations.listing(run, step)
            rows = [list(same) for _, same in itertools.groupby(listed, lambda each: (each["task"], each["row"]))]
            chosen = [each for row in spread(rows, GROUPS) for each in row[:EPISODES]]
            yield from (for_a_page(reader.show(step, episode)) for episode in evaluations.read(run, step, chosen))


def for_a_page(shown: Shown) -> Shown:
    details = json.dumps(shown["details"], ensure_ascii=False)[:1000] if shown["details"] else ""
    return shown | {"messages": None, "details": details, "sequences": _shortened(shown["sequences"])}


def previews(run: RunFolder, episodes: Sequence[Shown], known: Collection[str] = ()) -> dict[str, str]:
    """Small copies as data URLs, by hash. The newest steps' come first."""
    spans = (span for episode in reversed(episodes) for spans in episode["sequences"] for span in spans)
    found = {}
    names = dict.fromkeys(name for span in spans for name in span.get("media", ()) if name not in known)
    for name in itertools.islice(names, max(IMAGES - len(known), 0)):
        with contextlib.suppress(InputError, images.ImageError):  # pruned meanwhile, or damaged
            image = images.pixels(media.read(run, name))
            image.thumbnail(IMAGE_SIZE)
            image.save(file := io.BytesIO(), "JPEG", quality=80)
            found[name] = images.data_url(file.getvalue())
    return found


def _batches(run: RunFolder) -> Iterator[journal.Batch]:
    for step in spread(run.journalled_steps(), STEPS):
        with contextlib.suppress(FileNotFoundError, InputError):  # pruned meanwhile, or damaged
            yield journal.read(run, step)
    if failures := journal.read_failures(run):
        yield failures


def _shortened(sequences: list[list[dict[str, Any]]]) -> list[list[dict[str, Any]]]:
    spans = [span for spans in sequences for span in spans]
    for span in spans:
        span["text"] = brief(span)
    if sum(len(span["text"]) for span in spans) > CHARACTERS:
        for span in spans:
            span["text"] = without_middle(span["text"], max(CHARACTERS // len(spans), 200))
    return sequences
