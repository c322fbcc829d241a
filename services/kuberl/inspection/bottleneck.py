"""What holds a job back, from where its trainer's time went. No I/O here."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kuberl.runs.lines import Line
from kuberl.spec.job import JobSpec


@dataclass(frozen=True)
class Bottleneck:
    phase: str
    share: float | None  # None for a step that is still open
    setting: str | None
    advice: str


def shares(lines: Sequence[Line]) -> dict[str, float]:
    """Of these steps' time, by phase, the largest first."""
    seconds: dict[str, float] = defaultdict(float)
    for line in lines:
        for phase, spent in line.get("phase_seconds", {}).items():
            seconds[phase] += spent
    total = sum(seconds.values())
    return {phase: spent / total for phase, spent in sorted(seconds.items(), key=lambda each: -each[1]) if spent}


def find(lines: Sequence[Line], spec: JobSpec) -> Bottleneck | None:
    if not (found := shares(lines)):
        return None
    phase, share = next(iter(found.items()))
    setting, advice = fix(phase, spec)
    timeouts, episodes = (sum(line.get(name, 0) for line in lines) for name in ("reward_timeouts", "episodes"))
    if phase == "reward" and timeouts > episodes / 10:
        advice = "Gradings run into their timeoutSeconds and score 0. Raise that, or mend the reward."
        return Bottleneck(phase, share, "tasks.rewards.timeoutSeconds", advice)
    work = found.get("training", 0)
    waits = sum(found.get(each, 0) for each in ("generation", "environment", "reward", "teacher", "sync"))
    if (
        not (spec.algorithm.max_staleness or spec.algorithm.supervised or spec.rollout.colocate)
        and min(work, waits) > 0.2
    ):
        advice += " Or raise algorithm.maxStaleness from 0, so that episodes and training overlap."
    return Bottleneck(phase, share, setting, advice)


def fix(phase: str, spec: JobSpec) -> tuple[str | None, str]:
    match phase:
        case "training" if spec.trainer.offload:
            return "trainer.offload", "Turn trainer.offload off if memory allows, or raise trainer.gpus."
        case "training":
            return "trainer.gpus", "Raise trainer.gpus or, if memory allows, training.maxTokensPerMicroBatch."
        case "generation":
            setting = "rollout.autoscale.maxReplicas" if spec.rollout.autoscale else "rollout.replicas"
            return setting, f"Raise {setting}. If a few long replies are the cause, lower sampling.maxNewTokens."
        case "reward":
            return "reward.replicas", "Raise reward.replicas, or make the slowest reward faster."
        case "teacher":
            return "teacher.replicas", "Raise teacher.replicas, or teacher.gpus."
        case "environment":
            sandbox = " or sandbox.replicas" if spec.sandbox_in_use else ""
            return "environment.replicas", f"Raise environment.replicas{sandbox}, or make the slowest tool faster."
        case "sync":
            return "model.dtype", "With model.dtype bfloat16 only changes are sent; with broadcast.gpus, over NCCL."
        case "checkpoint":
            setting = "checkpoint.everySteps" if spec.checkpoint.every_steps else "checkpoint.everyMinutes"
            return setting, f"Raise {setting}; steps since a checkpoint are replayed, not lost."
        case "evaluation":
            return "evaluation.everySteps", "Raise evaluation.everySteps, or give its tasks a data.limit."
        case "recovery":
            return None, "Processes were missing or replaying; `kuberl logs` shows why."
    return "algorithm.groupsPerStep", "Steps are so small that bookkeeping counts; raise algorithm.groupsPerStep."
