"""The learning rate, as a function of the step alone."""

import math

from kuberl.spec.job import Training


def learning_rate(training: Training, step: int, steps: int) -> float:
    """For step 1 to `steps`. It is never 0: a decay would reach 0 one step after the last."""
    if step <= training.warmup_steps:
        return training.learning_rate * step / training.warmup_steps
    progress = (step - 1 - training.warmup_steps) / (steps - training.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return training.learning_rate * factors[training.schedule]
