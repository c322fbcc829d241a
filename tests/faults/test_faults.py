"""Freezes, stops, scaling, and the faults that must end a job."""

import os
import signal
import subprocess

import pytest

from tests.support import audit
from tests.support.jobs import alive, until

ASYNC = {"groupSize": 4, "groupsPerStep": 2, "maxStaleness": 1}


def test_scaling_freezes_and_a_stop(project):
    def train_on():
        project.hold_at(goal := len(project.lines()) + 4)
        project.wait_for(lambda: len(project.lines()) >= goal)

    project.manifest(algorithm=ASYNC, training={"epochs": 7, "learningRate": 1e-3}, trainer={"processes": 2})
    project.hold_at(1)
    project.start()
    project.wait_for(project.lines)
    project.kuberl("scale", "run", 2)
    project.wait_for(lambda: "serving version" in project.log("rollout-1"))
    train_on()
    assert "went to 2 replicas by gloo" in project.log("broadcast-0")

    for victim in ("rollout-0", "trainer-1"):
        project.freeze(frozen := project.pids()[victim])
        train_on()
        project.wait_for(lambda frozen=frozen: not alive(frozen))
    assert "rollout-0 has gone silent" in project.log("coordinator-0")

    leaving = project.pids()["rollout-1"]
    project.kuberl("scale", "run", 1)
    until(lambda: not alive(leaving))
    os.kill(project.pids()["trainer-1"], signal.SIGTERM)
    project.wait_for(lambda: "going on from" in project.log("trainer-0"))
    project.hold_at(None)
    project.finish()
    assert (project.folder / "launcher.log").read_text().count("Restarting") == 3
    assert "replayed" not in project.log("trainer-0").partition("going on from")[2]
    audit.assert_each_row_once(project, rows=12, epochs=7, group_size=4)
    audit.assert_trained_as_journalled(project)


# Each replica takes a fixed time over a reply, and one reply at a time, so more of them do help.
SLOW = """
import asyncio
from kuberl.rollout.replica import RolloutService

original, turn = RolloutService._sample, asyncio.Lock()

async def sample(*args):
    async with turn:
        await asyncio.sleep(0.1)
    await original(*args)

RolloutService._sample = sample
"""


def test_autoscaling_adds_a_replica_for_which_the_trainer_waits(project):
    project.patch = SLOW
    project.manifest(algorithm=ASYNC, training={"steps": 10_000}, rollout={"autoscale": {"maxReplicas": 2}})
    project.start()
    project.wait_for(lambda: project.lines() and "went to 2 replicas" in project.log("broadcast-0"))
    assert "Scaling from 1 to 2" in (project.folder / "launcher.log").read_text()


KILLER = """
import os, pathlib
from kuberl.trainer.learner import Learner

original = Learner._logprobs

def logprobs(self, policy, batch, settings):
    fatal = pathlib.Path("fatal").read_text()
    if self.optimiser.updates == 1 and (fatal in batch.episodes or len(batch.episodes) > 1):
        os._exit(9)
    return original(self, policy, batch, settings)

Learner._logprobs = logprobs
"""


def test_a_batch_that_kills_the_trainer(project):
    project.rows("train.jsonl", [{"prompt": "question"}])
    project.manifest(algorithm={"groupSize": 4, "groupsPerStep": 1})
    project.patch = KILLER
    project.write("fatal", "letters/1/0/2")
    error = project.train("algorithm.maxStaleness=0", status=1).stderr
    assert "died 4 times in step 2" in error and "in episode letters/1/0/2 " in error
    # Once no single sequence is fatal, the step goes through in the micro-batches that it was last tried in.
    project.write("fatal", "none")
    assert "Restarting" not in project.train("algorithm.maxStaleness=0").stderr
    audit.assert_trained_as_journalled(project)


def test_a_sampler_that_disagrees_stops_the_job(project):
    project.patch = "import kuberl.rollout.embedded as e; f = e.sample; e.sample = lambda s, t, *r: f(s, t / 9, *r)"
    error = project.train(status=1).stderr
    assert "step 1: sampler and trainer disagree" in error and "Likely causes" in error
    assert len(project.lines()) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_full_disk_leaves_the_run_whole(project):
    project.manifest(checkpoint={"everySteps": 1})
    project.run.mkdir()
    # Room for one checkpoint, but not for two.
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", project.run], check=True)
    try:
        error = project.train(status=1).stderr
        assert "the disk is full" in error and "Traceback" not in error and "Restarting" not in error
        assert [path.name for path in project.run.glob("checkpoints/*")] == ["step-000001"]
        subprocess.run(["mount", "-o", "remount,size=20m", project.run], check=True)
        project.train()
        audit.assert_trained_as_journalled(project)
    finally:
        subprocess.run(["umount", "--lazy", project.run], check=True)
