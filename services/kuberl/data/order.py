"""The order in which rows are drawn: a function of the seed and of which groups are settled, never of a cursor."""

import itertools
import random
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set

from kuberl.episodes import GroupId


def draw(
    rows: Mapping[str, Sequence[int]],
    weights: Mapping[str, float],
    epochs: int | None,
    seed: int,
    settled: Set[GroupId],
    unshuffled: Set[str] = frozenset(),
) -> Iterator[GroupId]:
    """Every group not yet settled. Each task goes through its rows in epochs, endless if `epochs` is None."""
    shares = {task: weights[task] if epochs is None else len(rows[task]) for task in rows}
    drawn = Counter(group.task for group in settled)
    streams = {task: _epochs(task, rows[task], epochs, None if task in unshuffled else seed, settled) for task in rows}
    while streams:
        # The task furthest behind its share, so that every stretch of the run has the stated mix.
        task = min(streams, key=lambda name: (drawn[name] + 0.5) / shares[name])
        if (group := next(streams[task], None)) is None:
            del streams[task]
        else:
            drawn[task] += 1
            yield group


def remaining(rows: Mapping[str, Sequence[int]], epochs: int, settled: Set[GroupId]) -> int:
    return epochs * sum(map(len, rows.values())) - sum(group.epoch < epochs for group in settled)


def _epochs(
    task: str, rows: Sequence[int], epochs: int | None, seed: int | None, settled: Set[GroupId]
) -> Iterator[GroupId]:
    for epoch in itertools.count() if epochs is None else range(epochs):
        order = array("q", rows)
        if seed is not None:
            random.Random(f"{seed}/{task}/{epoch}").shuffle(order)
        yield from (group for row in order if (group := GroupId(task, epoch, row)) not in settled)
