import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SLOW_REWARD = "import time\ndef score(completion):\n    time.sleep(0.7)\n    return len(completion)"
SLOW_LOSS = "import time\ndef loss(logprobs, advantages):\n    time.sleep(3)\n    return -logprobs * advantages"
BROKEN_TRACKER = """
from kuberl.coordinator.tracking import TensorBoard
TensorBoard.add = lambda *_: 1 / 0
from kuberl.coordinator import history
history.OVERDUE_SECONDS = 1
"""


def status(project, *flags):
    return json.loads(project.kuberl("status", "run", "--json", *flags).stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("override", "phase", "setting"),
    [
        ("tasks.0.rewards.0.python=reward.py:score", "reward", "reward.replicas"),
        ("algorithm.loss.python=loss.py:loss", "training", "trainer.gpus"),
    ],
)
def test_status_names_the_bottleneck(project, override, phase, setting):
    project.write("reward.py", SLOW_REWARD)
    project.write("loss.py", SLOW_LOSS)
    project.train(override, "reward.env=[{name: KUBERL_CPU_LIMIT, value: '2'}]")
    assert status(project)["bottleneck"].items() >= {"phase": phase, "setting": setting}.items()
    assert f"Bottleneck  {phase}. Raise {setting}" in project.kuberl("status", "run").stdout


def test_a_live_run_is_watched_and_a_trackers_failure_stops_nothing(project):
    project.patch = BROKEN_TRACKER
    project.hold_at(1)
    project.start("tracking.tensorboard=true")
    project.wait_for(lambda: project.lines() and "ZeroDivisionError" in project.log("coordinator-0"))
    assert status(project).items() >= {"state": "running", "step": 1, "steps": 3, "restarts": 0}.items()
    project.wait_for(lambda: status(project)["activity"] == "a long step, mostly reward")
    assert status(project)["bottleneck"]["setting"] == "reward.replicas"
    project.hold_at(None)
    assert "coordinator-0 | " in project.kuberl("logs", "run", "--follow", "coordinator").stdout
    assert status(project, "--watch").items() >= {"state": "complete", "step": 3}.items()
    project.finish()
    places = [line.split()[0] for line in project.kuberl("logs", "run", "--tail=1").stdout.splitlines()]
    assert sorted(places) == ["broadcast-0", "coordinator-0", "reward-0", "rollout-0", "trainer-0"]
    assert "did you mean 'trainer'" in project.kuberl("logs", "run", "traner", status=2).stderr


def test_trackers_get_every_step_once(project, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONFIG_DIR": str(project.folder)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    project.manifest(evaluation={"tasks": [project.task("held")]})
    project.train("training.steps=1", "tracking.tensorboard=true")
    project.train("tracking={tensorboard: true, wandb: {project: sums}}")
    events = EventAccumulator(str(project.run / "tensorboard")).Reload()
    rewards = [(line["step"], pytest.approx(line["reward_mean"])) for line in project.lines()]
    assert [(event.step, event.value) for event in events.Scalars("reward_mean")] == rewards
    assert [event.step for event in events.Scalars("evaluation/held/reward_mean")] == [0, 1, 3]
    (sent,) = (path.read_bytes() for path in project.run.glob("wandb/offline-run-*/*.wandb"))
    assert b"sums" in sent and b"evaluation/held/reward_mean" in sent
    assert all(repr(line["entropy"]).encode() in sent for line in project.lines())
