"""A job that adds a rollout pod while it waits for replies, and removes it once it waits for rewards instead."""

import pytest

from tests.cluster.kube import until

REWARD = """
import os, time

def score(completion):
    time.sleep(2 * os.path.exists("/data/slow"))
    return len(completion)
"""


@pytest.mark.exhaustive
def test_pods_are_added_and_removed(space, project):
    files = {"train.jsonl": project.folder / "train.jsonl", "reward.py": project.write("reward.py", REWARD)}
    space.mount(files | {"model": project.model})
    space.apply(
        tasks=[{"name": "t", "data": {"path": "/data/train.jsonl"}, "rewards": [{"python": "/data/reward.py:score"}]}],
        algorithm={"groupSize": 2, "groupsPerStep": 1, "maxStaleness": 0},
        sampling={"maxNewTokens": 150},
        training={"steps": 10_000},
        rollout={"autoscale": {"maxReplicas": 2}},
    )
    space.wait(rollouts=2)
    space.disk.sh(f"touch /disk/{space.name}/slow")
    status = space.wait(rollouts=1)
    assert (status["autoscaled"]["replicas"], status["restarts"]) == (1, 0)
    until(lambda: "rollout-1" not in space.kubectl("get", "pods"))
    space.wait(step=lambda step: step > status["step"])
    assert space.get("rljob/test")["spec"]["rollout"]["replicas"] == 1
    space.assert_the_journal_is_whole()
