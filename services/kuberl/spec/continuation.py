"""Which changes to its manifest a run can be continued with."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from kuberl.spec.job import JobSpec
from kuberl.text import excerpt

# What shapes the episodes and the gradient. All other sections may change freely.
FIXED_SECTIONS = ("model", "tasks", "algorithm", "sampling", "training")
# The settings in those sections that may change all the same. The planned ones do not change the result.
_PLANNED = ("maxTokensPerMicroBatch", "gradientCheckpointing")
FREE_IN_TRAINING = ("steps", "epochs", "learningRate", "maxFailedFraction", *_PLANNED)
_FREE = re.compile(
    rf"training\.({'|'.join(FREE_IN_TRAINING)})"
    r"|tasks\.\d+\.(rewards\.\d+\.)?timeoutSeconds"
    r"|tasks\.\d+\.data\.imageField"  # the rows' digest tells whether that changes them
    r"|tasks\.\d+\.(rewards\.\d+\.judge\.(apiKeyEnv|concurrency)|tools\.\d+\.headersEnv\..*)"
)


class Change(NamedTuple):
    path: str
    was: Any
    now: Any

    @property
    def is_allowed(self) -> bool:
        return bool(_FREE.fullmatch(self.path))

    def __str__(self) -> str:
        return f"spec.{self.path}: {excerpt(self.was, 200)} -> {excerpt(self.now, 200)}"


def changes(
    before: JobSpec, after: JobSpec, moved: tuple[str, str], sections: tuple[str, ...] = FIXED_SECTIONS
) -> list[Change]:
    """`moved` is the manifest's folder then and now: a path that moved along with it has not changed."""
    old, new = (dict(_leaves("", {name: spec.model_dump()[name] for name in sections})) for spec in (before, after))
    found = (
        Change(path, old.get(path), new.get(path))
        for path in old | new
        if path.removeprefix("training.") not in _PLANNED
    )
    return [
        each
        for each in found
        if each.was != each.now and _relative(each.was, moved[0]) != _relative(each.now, moved[1])
    ]


def settings(spec: JobSpec, folder: str) -> dict[str, Any]:
    """Every setting by its path, with the files in the manifest's `folder` named from there."""
    return {path: _relative(value, folder) for path, value in _leaves("", spec.model_dump())}


def adds_steps(before: JobSpec, after: JobSpec, last: int) -> bool:
    """Whether a run that was complete at step `last` has more to train."""
    old, new = before.training, after.training
    more_data = new.epochs is None or last == old.steps or new.epochs > (old.epochs or 0)
    return more_data and (new.steps is None or new.steps > last)


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{path}.{key}" if path else str(key), child)
    else:
        yield path, value


def _relative(value: Any, folder: str) -> Any:
    return value.removeprefix(f"{folder}/") if isinstance(value, str) else value
