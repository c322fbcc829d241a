"""Which changes to its manifest a run can be continued with."""

from collections.abc import Iterator
from typing import Any

from kuberl.spec.job import JobSpec
from kuberl.text import excerpt

# What shapes the episodes and the gradient. All other sections may change freely.
FIXED_SECTIONS = ("model", "tasks", "algorithm", "sampling", "training")
FREE_IN_TRAINING = ("steps", "epochs", "learningRate", "maxTokensPerMicroBatch", "gradientCheckpointing")
PLANNED = {"training": {"max_tokens_per_micro_batch", "gradient_checkpointing"}, "trainer": {"offload"}}


def same_work(before: JobSpec, after: JobSpec) -> bool:
    """Whether they differ at most in the planned settings, which older runs recorded even where nobody set them."""
    return before.model_dump(exclude=PLANNED) == after.model_dump(exclude=PLANNED)


def forbidden_changes(before: JobSpec, after: JobSpec, moved: tuple[str, str]) -> list[str]:
    """`moved` is the manifest's folder then and now: a path that moved along with it has not changed."""
    old, new = dict(_fixed(before)), dict(_fixed(after))
    changes = []
    for path in old | new:
        was, now = old.get(path), new.get(path)
        if was != now and _relative(was, moved[0]) != _relative(now, moved[1]):
            changes.append(f"spec.{path}: {excerpt(was, 200)} -> {excerpt(now, 200)}")
    return changes


def _fixed(spec: JobSpec) -> Iterator[tuple[str, Any]]:
    settings = spec.model_dump()
    for key in FREE_IN_TRAINING:
        del settings["training"][key]
    for section in FIXED_SECTIONS:
        yield from _leaves(section, settings[section])


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{path}.{key}", child)
    else:
        yield path, value


def _relative(value: Any, folder: str) -> Any:
    return value.removeprefix(f"{folder}/") if isinstance(value, str) else value
