"""`kuberl status`: is it learning, what holds it back, and what broke."""

import contextlib
import dataclasses
import json
import re
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from kuberl.coordinator.phases import LONG_STEP
from kuberl.episodes import COUNTED
from kuberl.inspection import bottleneck
from kuberl.inspection.queue import slurm_job
from kuberl.runs import lines
from kuberl.runs.folder import RunFolder
from kuberl.runs.lines import Line
from kuberl.spec.job import JobSpec
from kuberl.text import printable

RECENT = 10  # steps
# `kuberl run` updates its live file at least once a second.
_SILENT_SECONDS = 30
ENDED = ("complete", "failed", "stopped", "suspended")

# What a count in metrics.jsonl means for the user, where it is not the model's own mistake.
TROUBLES = {
    "tool_errors": "{:,} tool calls gave an error; the environment's log has the first of each kind.",
    "reward_timeouts": "{:,} gradings passed their timeoutSeconds or memory limit, and scored 0.",
    "ignored_parameters": "{:,} parameters of agents' calls were ignored; the coordinator's log names each.",
}

Status = dict[str, Any]


def blank(name: str) -> Status:
    """Every key that --json has."""
    keys = "state activity error step steps last_step_time step_seconds sampled_tokens_per_second reward last_step"
    lists: Status = {"evaluations": {}, "time_shares": {}, "bottleneck": None, "restarts": 0, "last_restart": None}
    return {"name": name, **dict.fromkeys(keys.split()), **lists, "groups": {}, **troubles([]), "notices": []}


def troubles(steps: Sequence[Line]) -> dict[str, int]:
    return {name: sum(line.get(name, 0) for line in steps) for name in ("failed_episodes", *COUNTED)}


def notice_text(notice: Line) -> str:
    return f"After step {notice['step']}: {notice['text']}"


def liveness(run: RunFolder) -> Status:
    """The run's state, activity and restarts, without reading its metrics."""
    state = run.state()
    status: Status = {"state": state.state, "error": state.error}
    with contextlib.suppress(OSError, ValueError):
        live = json.loads(run.live.read_bytes())
        status |= {key: live[key] for key in ("restarts", "last_restart")}
        if state.state == "running" and live["time"] < time.time() - _SILENT_SECONDS:
            status["state"] = "stopped"
        elif state.state == "running":
            status |= {"activity": live["activity"], "steps": live["steps"]}
    # A job that Slurm has started still checks its rows, and one that it has just requeued is still ending.
    if "activity" not in status and (job := slurm_job(run)) and (job[1] == "PENDING" or status["state"] == "stopped"):
        status |= {"state": "pending", "error": None, "activity": f"waiting for Slurm job {job[0]} to start"}
    return status


def of_folder(run: RunFolder) -> Status:
    job = run.job()
    steps = lines.read(run.metrics)
    status = blank(job.metadata.name) | liveness(run)
    status |= {"step": 0, "steps": status["steps"] or job.spec.training.steps}
    status |= {"evaluations": evaluations(run), "notices": lines.read(run.notices), **troubles(steps)}
    if steps:
        # The first step has the start-up in it.
        recent = steps[1:][-RECENT:] or steps
        seconds = sum(line["step_seconds"] for line in recent)
        found = bottleneck.find(recent, job.spec)
        window = max(min(RECENT, len(steps) // 2), 1)
        status |= {
            "step": steps[-1]["step"],
            "steps": steps[-1]["step"] if status["state"] == "complete" else status["steps"],
            "last_step_time": steps[-1]["time"],
            "step_seconds": seconds / len(recent),
            "sampled_tokens_per_second": sum(line["sampled_tokens"] for line in recent) / max(seconds, 1e-9),
            "reward": {"window": window, "first": mean_reward(steps[:window]), "last": mean_reward(steps[-window:])},
            "last_step": steps[-1],
            "time_shares": bottleneck.shares(recent),
            "bottleneck": found and dataclasses.asdict(found),
            "groups": dict(sum((Counter(line.get("groups", {})) for line in steps[-RECENT:]), Counter[str]())),
        }
    return with_open_step(status, job.spec)


def with_open_step(status: Status, spec: JobSpec) -> Status:
    """Finished steps do not say what holds up one that is overdue."""
    if not (found := re.match(rf"{LONG_STEP}(\w+)", status["activity"] or "")):
        return status
    cause = bottleneck.Bottleneck(found[1], None, *bottleneck.fix(found[1], spec))
    return status | {"bottleneck": dataclasses.asdict(cause)}


def evaluations(run: RunFolder) -> Status:
    """Each task's first and last."""
    found: Status = {}
    for line in lines.read(run.evaluations):
        point = {"step": line["step"], "reward_mean": line["reward_mean"]}
        point |= {name: line[name] for name in ("reward_stderr", "pass_at_k", "teacher_kl") if name in line}
        found.setdefault(line["task"], {"first": point})["last"] = point
    return found


def change(ends: Status) -> str:
    return " -> ".join(dict.fromkeys(f"{result(each)} at step {each['step']}" for each in ends.values()))


def result(line: Line) -> str:
    """An evaluation's figures."""
    error = "" if line.get("reward_stderr") is None else f" ± {number(line['reward_stderr'])}"
    parts = [number(line["reward_mean"]) + error] * (line["reward_mean"] is not None or "teacher_kl" not in line)
    if (most := max(map(int, line.get("pass_at_k", ())), default=1)) > 1:
        parts.append(f"pass@{most} {number(line['pass_at_k'][str(most)])}")
    if "teacher_kl" in line:
        parts.append(f"teacher KL {number(line['teacher_kl'])}")
    return ", ".join(parts)


def mean_reward(steps: Sequence[Line]) -> float | None:
    rewards = [line["reward_mean"] for line in steps if line["reward_mean"] is not None]
    return statistics.fmean(rewards) if rewards else None


def text(status: Status, now: float) -> str:
    indent = "\n" + " " * 12
    shown = (f"{label:<12}{printable(value).replace(chr(10), indent)}" for label, value in rows(status, now))
    return "\n".join(shown)


def rows(status: Status, now: float) -> Iterator[tuple[str, str]]:
    activity = f": {status['activity']}" if status["activity"] else ""
    yield "Job", f"{status['name']}, {status['state']}{activity}"
    if status["error"]:
        yield "Error", status["error"]
    progress = f"{status['step'] or 0} of {status['steps'] or '?'}"
    if not (last := status["last_step"]):
        yield "Step", progress
    else:
        progress += f", {status['step_seconds']:.3g} s each, {status['sampled_tokens_per_second']:,.0f} tokens/s"
        if status["state"] not in ENDED:
            progress += f"; the last was {duration(now - status['last_step_time'])} ago"
            if status["steps"] and not str(status["activity"]).startswith(LONG_STEP):
                progress += f", and {duration(status['step_seconds'] * (status['steps'] - status['step']))} is left"
        yield "Step", progress
        if (reward := status["reward"])["last"] is not None:
            ends = f"{number(reward['first'])} -> {number(reward['last'])}"
            yield "Reward", f"{ends} (means of the first and the last {reward['window']})"
    for task, ends in status["evaluations"].items():
        yield "Evaluation", f"{task}: {change(ends)}"
    if last:
        fields = (
            "loss",
            "teacher_kl",
            "reward_kl",
            "entropy",
            "grad_norm",
            "logprob_gap",
            "truncated_fraction",
            "staleness_max",
        )
        yield "Last step", ", ".join(f"{name} {last[name]:.3g}" for name in fields if last.get(name) is not None)
    if groups := status["groups"]:
        all_equal = "no_advantage" in groups and "trained" not in groups
        idle = " No group's rewards differ, so nothing is learnt." if all_equal else ""
        yield "Groups", f"{', '.join(f'{count} {name}' for name, count in groups.items())} in recent steps.{idle}"
    if status["failed_episodes"]:
        yield "Failures", f"{status['failed_episodes']} episodes so far; see `kuberl episodes RUN --outcome failed`"
    if last and (last.get("turns_mean") not in (None, 1) or status["tool_calls"]):
        yield "Turns", f"{last.get('turns_mean') or 0:.3g} replies in an episode of the last step, on average"
    if last and (sequences := last.get("sequences_mean") or 1) > 1:
        yield "Sequences", f"{sequences:.3g} in an episode; a call or a template that rewrites history begins a new one"
    if calls := status["tool_calls"]:
        yield (
            "Tools",
            f"{calls:,} calls so far: {status['malformed_calls']:,} malformed, {status['tool_errors']:,} errors",
        )
    yield from (("Trouble", text.format(status[name])) for name, text in TROUBLES.items() if status[name])
    yield from (("Notice", notice_text(each)) for each in status["notices"][-RECENT:])
    if shares := status["time_shares"]:
        yield "Time", ", ".join(f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.01)
    if found := status["bottleneck"]:
        when = ", in the step that is overdue" if found["share"] is None else ""
        yield "Bottleneck", f"{found['phase']}{when}. {found['advice']}"
    if status["restarts"]:
        yield "Restarts", f"{status['restarts']}. The last: {status['last_restart']}"


def number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(max(seconds, 0)), 60)
    return f"{minutes // 60}h{minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m{rest:02d}s"
