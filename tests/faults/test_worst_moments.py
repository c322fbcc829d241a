"""Deaths in the middle of each kind of write, and processes that come back after they were replaced."""

import contextlib
import json
import os
import signal
import subprocess
import sys

from tests.support import audit
from tests.support.jobs import alive, until

ASYNC = {"groupSize": 4, "groupsPerStep": 2, "maxStaleness": 1}

MOMENTS = """
import os, pathlib, sys
from kuberl.coordinator import summaries
from kuberl.broadcast import assembly
from kuberl.rollout import replica
from kuberl.runs import checkpoints, export, files
from kuberl.trainer import learner, publisher

def die_in(moment, owner, name, when):
    real, calls = getattr(owner, name), []

    def dying(*args, **options):
        calls.append(None)
        if when(len(calls), *args) and not os.path.exists(marker := f"died-{moment}"):
            open(marker, "x").close()
            os.kill(os.getpid(), 9)
        return real(*args, **options)

    setattr(owner, name, dying)

def died(moment):
    return os.path.exists(f"died-{moment}")

die_in("journal", files, "_flush", lambda _, file: "step-000002.parquet" in file.name)
die_in("checkpoint", checkpoints, "commit", lambda _, run, staged, step, *rest: step == 8)
die_in("replay", learner.Learner, "step", lambda call, *_: call == 2 and died("checkpoint"))
die_in("publishing", publisher, "SharedRange", lambda call, *_: call == 70 and died("replay"))
die_in("assembly", assembly._Assembly, "take", lambda call, *_: call == 110)
die_in("receiving", replica, "checksum", lambda call, *_: call == 3)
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
    project.patch = MOMENTS
    assert project.train().stderr.count("Restarting") == len(list(project.folder.glob("died-*"))) == 8
    assert [line["step"] for line in project.lines("evaluations.jsonl")] == [0, 6, 12, 18]
    audit.assert_each_row_once(project, rows=12, epochs=3, group_size=4)
    audit.assert_trained_as_journalled(project)
    audit.assert_replay_gives_the_same_bits(project)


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
