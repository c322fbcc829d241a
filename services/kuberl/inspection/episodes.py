"""`kuberl episodes`: the journal or the evaluations as text, token for token as the model saw and wrote it."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenizers import Tokenizer

from kuberl.chat import reasoning
from kuberl.episodes import Episode
from kuberl.errors import InputError
from kuberl.runs import evaluations, journal, lines
from kuberl.runs.folder import RunFolder
from kuberl.samples import Sample
from kuberl.text import excerpt, printable, suggest

T = TypeVar("T")
Shown = dict[str, Any]

_RUN = re.compile(r"(<[^<>\s]{1,40}>)\1{3,}")


@dataclass(frozen=True)
class EpisodeFilter:
    step: int | None = None
    task: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    ending: str | None = None
    outcome: str | None = None
    row: Sequence[int] | None = None
    evaluation: bool = False

    def matches(self, row: dict[str, Any]) -> bool:
        reward = row["reward"]
        if any(getattr(self, name) not in (None, row[name]) for name in ("task", "ending", "outcome")):
            return False
        if self.row and row["row"] not in self.row:
            return False
        above = self.min_reward is None or (reward is not None and reward >= self.min_reward)
        return above and (self.max_reward is None or (reward is not None and reward <= self.max_reward))


class Reader:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        found = next((path for path in (run.tokenizer, run.model / "tokenizer.json") if path.exists()), None)
        self._tokenizer = Tokenizer.from_buffer(found.read_bytes()) if found else None

    def find(self, wanted: EpisodeFilter) -> Iterator[Shown]:
        """From the newest step back."""
        return self._evaluated(wanted) if wanted.evaluation else self._journalled(wanted)

    def _evaluated(self, wanted: EpisodeFilter) -> Iterator[Shown]:
        run = self._run
        tasks = [task.name for task in run.job().spec.evaluation_tasks]
        tasks = list(dict.fromkeys(tasks + [line["task"] for line in lines.read(run.evaluations)]))
        steps = list(evaluations.paths(run))
        if wanted.task not in (None, *tasks):
            raise InputError(f"--task: no evaluation task is {wanted.task!r}; {suggest(wanted.task or '', tasks)}")
        if wanted.outcome in ("trained", "filtered"):
            raise InputError(f"--outcome: an evaluation's episodes are evaluated or failed, and never {wanted.outcome}")
        if not steps:
            raise InputError(f"--evaluation: {run.path} has kept no evaluation's episodes")
        if wanted.step not in (None, *steps):
            raise InputError(f"--step {wanted.step}: {run.path} has evaluations at steps {excerpt(steps, 200)}")
        for step in reversed(steps) if wanted.step is None else [wanted.step]:
            chosen = list(filter(wanted.matches, evaluations.listing(run, step)))
            yield from (self.show(step, episode) for episode in evaluations.read(run, step, chosen))

    def _journalled(self, wanted: EpisodeFilter) -> Iterator[Shown]:
        tasks = [task.name for task in self._run.job().spec.tasks]
        steps = self._run.journalled_steps()
        if wanted.task not in (None, *tasks):
            raise InputError(f"--task: no training task is {wanted.task!r}; {suggest(wanted.task or '', tasks)}")
        if wanted.outcome == "evaluated":
            raise InputError("--outcome evaluated: add --evaluation")
        seen = set()
        if (last := journal.read_failures(self._run)) and wanted.step in (None, last.step):
            for shown in filter(wanted.matches, (self.show(last.step, episode) for episode in last.episodes)):
                seen.add(shown["episode_id"])
                yield shown
            if wanted.step:
                return
        if wanted.step not in (None, *steps):
            kept = f"has steps {steps[0]} to {steps[-1]}" if steps else "is empty"
            raise InputError(f"--step {wanted.step}: the journal of {self._run.path} {kept}")
        for step in reversed(steps) if wanted.step is None else [wanted.step]:
            try:
                rows = journal.columns(self._run, step, "episode_id", "task", "row", "reward", "ending", "outcome")
                chosen = {row["episode_id"] for row in rows if wanted.matches(row)}
                chosen -= {row["episode_id"] for row in rows if row["outcome"] == "failed"} & seen
                episodes = journal.read(self._run, step).episodes if chosen else ()
            except FileNotFoundError:  # pruned meanwhile
                return
            yield from (self.show(step, episode) for episode in episodes if episode.id in chosen)

    def show(self, step: int, episode: Episode) -> Shown:
        sequences = [list(self._spans(each, episode.trained)) for each in episode.sequences]
        given = [span["text"] for span in sequences[-1] if not span["sampled"]]
        return {
            "step": step,
            "episode_id": episode.id,
            "group_id": str(episode.group),
            "task": episode.group.task,
            "row": episode.group.row,
            "evaluation": episode.held_out,
            "outcome": episode.outcome,
            "ending": episode.ending,
            "reward": episode.reward,
            "advantage": episode.advantage,
            "scores": dict(episode.scores),
            "details": json.loads(episode.details_json),
            "error": episode.error,
            "turns": episode.counts.get("turns"),
            "sampled_tokens": episode.sampled_tokens,
            "messages": list(episode.messages),
            "sequences": sequences,
            "in_reasoning": bool(given) and reasoning.is_opened_by(given[-1]),
        }

    def _spans(self, sequence: Sample, trained: bool) -> Iterator[dict[str, Any]]:
        token_ids = sequence.token_ids.tolist()
        start = 0
        for sampled, same in itertools.groupby(sequence.loss_mask.tolist()):
            end = start + len(list(same))
            # Some tokenizers drop a leading space, unless there is a token before it.
            before = self._decode(token_ids[max(start - 1, 0) : start])
            joined = self._decode(token_ids[max(start - 1, 0) : end])
            text = joined[len(before) :] if joined.startswith(before) else self._decode(token_ids[start:end])
            span = {"text": text, "tokens": end - start, "sampled": sampled, "trained": sampled and trained}
            media = [image.hash for image in sequence.placed_media() if start <= image.start < end]
            yield span | ({"media": media} if media else {})
            start = end

    def _decode(self, token_ids: list[int]) -> str:
        if self._tokenizer is None:
            return "".join(f"<{token}>" for token in token_ids)
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))


def text(shown: Shown, *, colour: bool) -> str:
    def painted(code: int, words: str) -> str:
        return f"\x1b[{code}m{words}\x1b[0m" if colour else words

    figures = [f"{name} {shown[name]:.4g}" for name in ("reward", "advantage") if shown[name] is not None]
    facts = [f"step {shown['step']}", shown["episode_id"], shown["outcome"], f"ending {shown['ending']}", *figures]
    out = [painted(1, printable("  ".join([*facts, f"{shown['sampled_tokens']} tokens"])))]
    notes = [f"{name} {value:.4g}" for name, value in shown["scores"].items()]
    notes += [f"{name} {json.dumps(value, ensure_ascii=False)}" for name, value in shown["details"].items()]
    out += [printable(each).replace("\n", "\n  ") for each in ("  ".join(notes), shown["error"]) if each]
    marked = "sampled" if shown.get("evaluation") else "trained"
    for spans in shown["sequences"]:
        body = "".join(painted(32, f"⟦{_inert(s['text'])}⟧") if s[marked] else _inert(brief(s)) for s in spans)
        images = [f"media/{name}" for span in spans for name in span.get("media", ())]
        out += ["│ " + body.replace("\n", "\n│ "), *images, ""]
    return "\n".join(out)


def brief(span: Shown) -> str:
    """Its text, with each run of an image's token written once, and counted."""
    words: str = span["text"]
    return _RUN.sub(lambda run: f"{run[1]}×{len(run[0]) // len(run[1])}", words) if "media" in span else words  # noqa: RUF001


def spread(items: Sequence[T], count: int) -> Sequence[T]:
    """With the first and the last."""
    return items if len(items) <= count else [items[round(n * (len(items) - 1) / (count - 1))] for n in range(count)]


def _inert(words: str) -> str:
    """So that a model cannot forge our marks."""
    return printable(words).replace("⟦", "\\u27e6").replace("⟧", "\\u27e7")
