"""The autoscaler against a simulated job, whose steps take as long as their slowest part."""

import itertools
import random

import pytest

from kuberl.coordinator.autoscale import Autoscaler
from kuberl.spec.services import Autoscale


def sizes(start, work, train, tail=0.0, reward=0.0, seed=0):
    """The pool's size at each of 600 steps. `work` is replica-seconds a step, which no pool finishes under `tail`."""
    scaler, draw, replicas, seen = Autoscaler(Autoscale(maxReplicas=32)), random.Random(seed), start, []
    for step in range(600):
        generating = max(work / replicas, tail) * draw.uniform(0.9, 1.1)
        edges = sorted({0, generating, train, max(generating, train, reward)})
        for begin, end in itertools.pairwise(edges):
            scaler.observe(end - begin, step, replicas, replicas * (begin < generating), begin >= train)
        scaler.observe(0, step + 1, replicas, 0, False)
        seen.append(replicas := scaler.wanted or replicas)
    return seen


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("job", "low", "high"),
    [
        ({"start": 1, "work": 80, "train": 10}, 6, 10),
        ({"start": 32, "work": 40, "train": 10}, 4, 8),
        ({"start": 1, "work": 80, "train": 10, "tail": 20}, 4, 7),
        ({"start": 8, "work": 20, "train": 5, "reward": 60}, 1, 2),
        ({"start": 2, "work": 9000, "train": 10}, 32, 32),
    ],
    ids=["starved", "idle", "long tail", "slow reward", "at the bound"],
)
def test_it_settles_where_the_trainer_is_fed_and_does_not_flap(job, low, high, seed):
    late = sizes(**job, seed=seed)[200:]
    assert low <= min(late) <= max(late) <= high
    assert sum(a != b for a, b in itertools.pairwise(late)) <= 8
