"""What a person sees of a run: a live bar on a terminal, plain lines elsewhere, and a closing summary."""

import statistics
import sys
import threading
import time
from collections import deque
from typing import Any

from rich import progress as bars
from rich.console import Console

from kuberl.inspection.status import TROUBLES, change, duration, evaluations, notice_text, number, result, troubles
from kuberl.runs.folder import RunFolder
from kuberl.runs.lines import LineReader, read
from kuberl.text import printable
from kuberl.v1.coordinator_pb2 import JobStatus

_COMMAND_BEGAN = time.time()


class Progress:
    def __init__(self, run: RunFolder) -> None:
        self._metrics = LineReader(run.metrics)
        self._evaluations = LineReader(run.evaluations)
        self._step = next(reversed(self._metrics.read_new()), {"step": 0})["step"]
        self._evaluations.read_new()
        self._notices = LineReader(run.notices)
        self._troubles: set[str] = set()  # those that have been shown
        self._recent: deque[dict[str, Any]] = deque(maxlen=10)
        self._steps = 0
        self._activity = "starting"
        self._showing = threading.Lock()
        self._live = sys.stderr.isatty()
        self._bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.BarColumn(20),
            bars.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            disable=not self._live,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("starting", total=None)

    def __enter__(self) -> "Progress":
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def note(self, text: str) -> None:
        self._bar.console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def show(self, status: JobStatus | None) -> None:
        """`status` is None while the coordinator does not answer."""
        with self._showing:
            self._show(status)

    def _show(self, status: JobStatus | None) -> None:
        if status:
            if not self._live and status.activity not in (self._activity, "training"):
                self.note(status.activity)
            self._steps = status.steps
            self._activity = status.activity
        for line in self._metrics.read_new():
            self._step = line["step"]
            self._recent.append(line)
            if not self._live:
                self.note(self._figures())
            for name in TROUBLES.keys() - self._troubles:
                if line.get(name):
                    self._troubles.add(name)
                    self.note(f"Step {line['step']}: {TROUBLES[name].format(line[name])}")
        for notice in self._notices.read_new():
            if notice["time"] >= _COMMAND_BEGAN:
                self.note(notice_text(notice))
        for line in self._evaluations.read_new():
            self.note(f"evaluation at step {line['step']}: {line['task']} {result(line)} ({line['episodes']} episodes)")
        description = f"{self._figures()}  {self._activity}" if self._steps else self._activity
        self._bar.update(self._task, description=description, completed=self._step, total=self._steps or None)

    def _figures(self) -> str:
        text = f"step {self._step}/{self._steps}"
        if self._recent:
            last = self._recent[-1]
            pace = statistics.median(line["step_seconds"] for line in self._recent)
            rate = sum(line["sampled_tokens"] for line in self._recent) / max(
                sum(line["step_seconds"] for line in self._recent), 1e-9
            )
            left = duration(pace * max(self._steps - self._step, 0))
            if last["reward_mean"] is not None or not last["episodes"]:
                text += f"  reward {number(last['reward_mean'])}"
            elif "teacher_kl" not in last:
                text += f"  loss {number(last['loss'])}"
            text += f"  teacher KL {number(last['teacher_kl'])}" if "teacher_kl" in last else ""
            text += f"  {rate:,.0f} tokens/s  {left} left"
        return text


def summary(run: RunFolder) -> str:
    steps = read(run.metrics)
    tokens, seconds = (sum(line[key] for line in steps) for key in ("sampled_tokens", "step_seconds"))
    lines = [f"Trained {len(steps)} steps on {tokens:,} sampled tokens in {duration(seconds)}."]
    lines += [f"Evaluation {task}: {change(ends)}" for task, ends in evaluations(run).items()]
    lines += [TROUBLES[name].format(count) for name, count in troubles(steps).items() if count and name in TROUBLES]
    return "\n".join([*lines, f"Model: {run.model}"])
