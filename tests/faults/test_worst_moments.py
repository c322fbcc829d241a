"""Deaths in the middle of each kind of write, and processes that come back after they were replaced."""

import contextlib
import json
import os
import signal
import subprocess
import sys

from tests.support import audit, tiny
from tests.support.deaths import DIE_IN
from tests.support.jobs import alive, until

ASYNC = {"groupSize": 4, "groupsPerStep": 2, "maxStaleness": 1}

MOMENTS = """
from kuberl.coordinator import summaries
from kuberl.broadcast import assembly
from kuberl.rollout import receiving
from kuberl.runs import checkpoints, export, files
from kuberl.trainer import learner, publisher

die_in("journal", files, "_flush", lambda _, file: "step-000002.parquet" in file.name)
die_in("checkpoint", checkpoints, "commit", lambda _, run, staged, step, *rest: step == 8)
die_in("replay", learner.Learner, "step", lambda call, *_: call == 2 and died("checkpoint"))
die_in("publishing", publisher, "SharedRange", lambda call, *_: call == 70 and died("replay"))
die_in("assembly", assembly._Assembly, "take", lambda call, *_: call == 110)
die_in("receiving", receiving.Delivery, "verify", lambda call, *_: call == 3)
die_in("evaluation", summaries, "of_rewards", lambda _, episodes: len(episodes) == 12 and died("replay"))
die_in("export", export, "_describe", lambda *_: True)
"""


def test_a_death_at_each_of_the_worst_moments(project):
    project.manifest(
        algorithm=ASYNC,
        training={"epochs": 3, "learningRate": 1e-3},
        evaluation={"tasks": [project.task()], "everySteps": 6},
        checkpoint={"everySteps": 4},
    )
    project.patch = DIE_IN + MOMENTS
    assert project.train().stderr.count("Restarting") == len(list(project.folder.glob("died-*"))) == 8
    assert [line["step"] for line in project.lines("evaluations.jsonl")] == [0, 6, 12, 18]
    audit.assert_each_row_once(project, rows=12, epochs=3, group_size=4)
    audit.assert_trained_as_journalled(project)
    audit.assert_replay_gives_the_same_bits(project)


IN_A_DIVIDED_SYNC = """
from kuberl.broadcast import assembly, delivery
from kuberl.rollout import embedded
from kuberl.weights import collective

collective.BUCKET_BYTES = 1 << 20
die_in("assembling", assembly._Assembly, "version", lambda _, self, version: (self._part.index, version) == (0, 2))
die_in("sending", collective.Collective, "_send", lambda call, *_: call == 4 and died("assembling"))
die_in("waiting", delivery.Replica, "load", lambda _, self, sent, *__: sent.version.part.index and died("sending"))
die_in("loading", embedded.EmbeddedEngine, "_load", lambda _, self, offset, data: offset and died("waiting"))
"""


def test_deaths_in_a_sync_that_is_divided_and_goes_in_buckets(project):
    project.model = tiny.save(project.folder / "wide", intermediate_size=4000)
    project.manifest(
        algorithm=ASYNC,
        training={"epochs": 2, "learningRate": 1e-4},
        checkpoint={"everySteps": 1},
        broadcast={"replicas": 3},
        rollout={"replicas": 2, "staging": "buckets"},
    )
    project.patch = DIE_IN + IN_A_DIVIDED_SYNC
    project.train()
    assert len(list(project.folder.glob("died-*"))) == 4
    assert "an update broke off" in project.log("rollout-0") + project.log("rollout-1")
    audit.assert_each_row_once(project, rows=12, epochs=2, group_size=4)
    audit.assert_sampler_is_exact(project)


TELL_ARGUMENTS = """
import json, pathlib, sys
from kuberl.trainer import main

real = main.main

def noting_arguments(*args, **kwargs):
    pathlib.Path("arguments").write_text(json.dumps(sys.argv[1:]))
    return real(*args, **kwargs)

main.main = noting_arguments
"""


def test_an_old_trainer_and_then_a_whole_old_job_come_back_to_life(project):
    def train_on():
        project.hold_at(goal := len(project.lines()) + 4)
        until(lambda: len(project.lines()) >= goal)

    project.manifest(algorithm=ASYNC, training={"epochs": 5, "learningRate": 1e-3}, checkpoint={"everySteps": 1})
    project.patch = TELL_ARGUMENTS
    project.hold_at(1)
    launcher = project.start()
    project.wait_for(project.lines)
    old = project.pids()
    # With its launcher stopped, nothing ends an old process: it is as on a node that was cut off.
    launcher.send_signal(signal.SIGSTOP)
    project.freeze(old["trainer-0"])
    arguments = [*json.loads((project.folder / "arguments").read_text()), "--gang=new", "--http-port=0"]
    options = {"stdin": subprocess.PIPE, "cwd": project.folder, "start_new_session": True}
    with (
        subprocess.Popen([sys.executable, "-m", "kuberl", *arguments], **options) as second,
        contextlib.closing(project),
    ):
        train_on()
        os.kill(old["trainer-0"], signal.SIGCONT)
        until(lambda: not alive(old["trainer-0"]))
        assert "trainer 1 was replaced by trainer 2" in project.log("trainer-0")

        train_on()
        for pid in (old["coordinator-0"], second.pid):
            project.freeze(pid)
        (project.run / ".lock").unlink()
        project.start()
        train_on()
        before = project.journal()
        project.hold_at(None)
        for pid in (old["coordinator-0"], second.pid):
            os.kill(pid, signal.SIGCONT)
        until(lambda: not alive(old["coordinator-0"]))
        assert "a newer coordinator" in project.log("coordinator-0")
        project.finish()
    assert before.items() <= project.journal().items()
    audit.assert_each_row_once(project, rows=12, epochs=5, group_size=4)
    audit.assert_trained_as_journalled(project)
