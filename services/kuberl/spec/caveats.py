"""What a sound job does that its author may not expect."""

from collections.abc import Iterator

from kuberl.spec.job import JobSpec

_WITHOUT_CLIPPING = {
    "gspo": "gspo's clipping does nothing, and it trains as grpo does with the same lossAggregation",
    "cispo": "cispo's clipping does nothing, and it trains as grpo does",
    "dapo": "dapo's clip-higher does nothing",
}


def caveats(spec: JobSpec) -> Iterator[str]:
    algorithm = spec.algorithm
    if algorithm.mini_batches == 1 and not algorithm.loss and (effect := _WITHOUT_CLIPPING.get(algorithm.name)):
        yield f"With one mini-batch the ratio is always 1, so {effect}. Raise algorithm.miniBatches."
    buffer = algorithm.overlong_buffer
    if algorithm.filters and algorithm.filters.metric == "reward" and buffer and buffer.penalty:
        scores = dict.fromkeys(reward.score_name for task in spec.tasks for reward in task.rewards)
        example = f", such as {next(iter(scores))}" if scores else ""
        yield (
            f"{algorithm.name} filters groups on the reward after the length penalty, so a group that is all right or "
            "all wrong is kept if its penalties differ. The DAPO paper filters on correctness: "
            f"for that, set algorithm.filterGroups.metric to a score{example}."
        )
    if (temperature := spec.sampling.temperature) != 1 and any(task.teacher for task in spec.tasks):
        yield (
            f"Teachers score at temperature 1, so the model learns to match them when it is sampled at {temperature:g}."
        )
