"""Trainer and replicas that take turns, with deaths in each one's turn."""

import contextlib

import pytest

from tests.support import audit
from tests.support.deaths import DIE_IN
from tests.support.jobs import Project

# Each notes when it begins and ends its use of the device.
WATCHED = """
import os
from kuberl.rollout.embedded import EmbeddedEngine
from kuberl.trainer.learner import Learner

def note(owner, name, before="", after=""):
    real = getattr(owner, name)

    def noting(*args):
        with open("events", "a", buffering=1) as events:
            events.write(f"{os.getpid()} {before}\\n" * bool(before))
            result = real(*args)
            events.write(f"{os.getpid()} {after}\\n" * bool(after))
        return result

    setattr(owner, name, noting)

note(EmbeddedEngine, "_load", after="wakes")
note(EmbeddedEngine, "_sleep", before="sleeps")
note(Learner, "step", after="stepped")
"""
DEATHS = """
from kuberl.broadcast import assembly

die_in("stepping", Learner, "step", lambda call, *_: call == 2)
die_in("waking", EmbeddedEngine, "_load", lambda call, *_: call == 3)
die_in("assembling", assembly._Assembly, "version", lambda _, self, version: version == 4)
die_in("leaving its turn", Learner, "park", lambda call, *_: call == 5 and died("assembling"))
"""
SECTIONS = {
    "training": {"epochs": 2, "learningRate": 1e-3},
    "trainer": {"processes": 2},
    "checkpoint": {"everySteps": 5},
}


def test_the_journal_is_the_same_as_without_it(project):
    project.manifest(**SECTIONS, rollout={"replicas": 2, "colocate": True})
    project.patch = DIE_IN + WATCHED + DEATHS
    project.train()
    assert len(list(project.folder.glob("died-*"))) == 4
    awake, steps = set(), 0
    for pid, event in map(str.split, (project.folder / "events").read_text().splitlines()):
        assert not (event == "stepped" and awake)
        awake = awake | {pid} if event == "wakes" else awake - {pid}
        steps += event == "stepped"
    assert steps >= 2 * 12
    audit.assert_trained_as_journalled(project)

    (folder := project.folder / "apart").mkdir()
    with contextlib.closing(Project(folder, project.model)) as apart:
        apart.manifest(**SECTIONS)
        apart.train()
    for ours, theirs in zip(project.journal().values(), apart.journal().values(), strict=True):
        for row, other in zip(ours, theirs, strict=True):
            assert all(row[key] == other[key] for key in ("episode_id", "token_ids", "versions", "advantage"))
            assert row["logprobs"] == pytest.approx(other["logprobs"], abs=1e-4, nan_ok=True)


def test_a_replica_that_dies_in_its_turn_gives_it_up(project):
    project.manifest(**SECTIONS, rollout={"colocate": True}, evaluation={"tasks": [project.task()], "everySteps": 3})
    project.patch = DIE_IN + WATCHED + 'die_in("sampling", EmbeddedEngine, "_step", lambda call, *_: call == 30)'
    project.train("trainer.processes=1", "training.epochs=1")
    assert (project.folder / "died-sampling").exists()
    assert [line["step"] for line in project.lines("evaluations.jsonl")] == [0, 3, 6]
    audit.assert_each_row_once(project, rows=12, epochs=1, group_size=4)
    audit.assert_trained_as_journalled(project)
