"""The learning rate and a step's other settings, as functions of the step alone."""

import math
from typing import Any

from kuberl.spec.job import JobSpec, Training


def learning_rate(training: Training, step: int, steps: int) -> float:
    """For step 1 to `steps`. It is never 0: a decay would reach 0 one step after the last."""
    if step <= training.warmup_steps:
        return training.learning_rate * step / training.warmup_steps
    progress = (step - 1 - training.warmup_steps) / (steps - training.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return training.learning_rate * factors[training.schedule]


def step_settings(spec: JobSpec, step: int, steps: int) -> dict[str, Any]:
    """The fields of a StepSettings message."""
    algorithm = spec.algorithm
    preset = spec.algorithm.preset
    rate = learning_rate(spec.training, step, steps)
    settings: dict[str, Any] = {
        "learning_rate": rate,
        "weight_decay": spec.training.weight_decay,
        "max_grad_norm": spec.training.max_grad_norm,
        "temperature": spec.sampling.temperature,
        "longest_response": spec.sampling.longest_response,
        "supervised": algorithm.supervised,
        **{name: getattr(preset, name) for name in ("loss", "loss_aggregation", "clip_low", "clip_high", "dual_clip")},
        **{
            name: getattr(algorithm, name)
            for name in ("behavior_weight_cap", "mini_batches", "kl_coefficient", "entropy_coefficient")
        },
    }
    if algorithm.distills or algorithm.teacher_coefficient:
        settings["teacher_coefficient"] = algorithm.teacher_coefficient or 1.0
    if kl := algorithm.kl_in_reward:
        settings |= {
            "reward_kl_coefficient": kl.coefficient,
            "reward_kl_target": kl.target or 0.0,
            "reward_kl_horizon": kl.horizon,
            "advantage": preset.advantage,
            "whitened": preset.whitened,
        }
    if critic := algorithm.critic:
        settings |= {
            "critic_learning_rate": critic.learning_rate * rate / spec.training.learning_rate,
            "critic_only": step <= critic.warmup_steps,
            "gamma": critic.gamma,
            "gae_lambda": critic.lambda_,
        }
    return settings
