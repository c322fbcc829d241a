import json
import os
import signal
import urllib.request

from tests.support import audit
from tests.support.jobs import alive, until


def test_ctrl_c_on_two_ranks_goes_on_with_one(project):
    # 12 rows in steps of 5: the second epoch begins within a step, and the last step is short.
    project.manifest(
        algorithm={"groupSize": 4, "groupsPerStep": 5, "maxStaleness": 0}, training={"epochs": 2, "learningRate": 1e-3}
    )
    project.hold_at(2)
    launcher = project.start("trainer.processes=2")
    project.wait_for(lambda: len(project.lines()) == 2)
    pids = project.pids()
    assert set(pids) == {"coordinator-0", "trainer-0", "trainer-1", "broadcast-0", "rollout-0", "reward-0"}
    for entry in json.loads((project.run / "processes.json").read_text()):
        assert b"process_resident_memory_bytes" in urllib.request.urlopen(entry["metrics_url"]).read()
    assert "another `kuberl run` is using it" in project.train(status=2).stderr

    launcher.send_signal(signal.SIGINT)
    project.finish(status=130)
    assert not any(map(alive, pids.values()))
    assert len(list(project.run.glob("checkpoints/step-000002/*.distcp"))) == 2

    before = project.journal()
    project.hold_at(None)
    assert "Going on from step 2" in project.train().stderr
    assert "replayed" not in project.log("trainer-0")
    assert before.items() <= project.journal().items()
    audit.assert_each_row_once(project, rows=12, epochs=2, group_size=4)
    audit.assert_trained_as_journalled(project)

    project.train("training.epochs=3", "checkpoint={keep: 1, journalSteps: 2}")
    assert [path.name for path in project.run.glob("checkpoints/*")] == ["step-000008"]
    assert list(project.journal()) == [7, 8]
    assert {row["epoch"] for rows in project.journal().values() for row in rows} == {2}


def test_an_asynchronous_job_survives_the_death_of_each_role_and_of_the_launcher(project):
    project.manifest(
        algorithm={"groupSize": 4, "groupsPerStep": 2, "maxStaleness": 1}, training={"epochs": 5, "learningRate": 1e-3}
    )
    project.hold_at(1)
    launcher = project.start()
    for victim in ("rollout-0", "broadcast-0", "trainer-0", "reward-0", "coordinator-0"):
        step = int((project.folder / "hold").read_text())
        project.wait_for(lambda step=step: len(project.lines()) >= step)
        os.kill(project.pids()[victim], signal.SIGKILL)
        # Further than the groups that are already scored can take it.
        project.hold_at(step + 5)
    project.wait_for(lambda: len(project.lines()) >= 26)
    assert (project.folder / "launcher.log").read_text().count("Restarting") == 5
    assert "replayed step 1" in project.log("trainer-0")

    pids, before = project.pids(), project.journal()
    launcher.kill()
    until(lambda: not any(map(alive, pids.values())))
    project.hold_at(None)
    project.train()
    assert before.items() <= project.journal().items()
    assert max(line["staleness_max"] for line in project.lines()) == 1
    audit.assert_each_row_once(project, rows=12, epochs=5, group_size=4)
    audit.assert_trained_as_journalled(project)
    audit.assert_replay_gives_the_same_bits(project)
