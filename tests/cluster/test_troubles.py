"""A job that cannot start, or that fails, says why."""

import json

import pytest

from tests.cluster import kube
from tests.cluster.kube import PARKED, until


def test_a_bad_image_and_its_cure(space):
    space.mount({})
    space.apply_parked(trainer={"image": "localhost/kuberl-no-such-image:1"})
    status = space.wait(reason="ImagePullFailed")
    assert status["phase"] == "Pending" and "kuberl-no-such-image" in status["message"]
    until(lambda: "ImagePullFailed" in space.events())
    space.patch(trainer={"image": None, **PARKED})
    space.wait(reason="Unschedulable", restarts=0)
    assert "kuberl-cpu" in space.pods()["trainer-0"]["spec"]["containers"][0]["image"]


def test_oom_kills_count_until_the_job_fails(space):
    space.mount({})
    space.apply_parked(reward={"resources": {"limits": {"memory": "24Mi"}}}, backoffLimit=1)
    status = space.wait(phase="Failed")
    assert (status["reason"], status["restarts"], status["failures"]) == ("BackoffLimitExceeded", 1, 2)
    assert (status["firstFailure"]["reason"], status["firstFailure"]["exitCode"]) == ("OOMKilled", 137)
    assert "resources.limits.memory" in status["message"]
    until(lambda: not space.pods())


def test_bad_data_fails_the_job_at_once(space, project):
    rows = project.rows("bad.jsonl", [{"prompt": "one", "answer": 1}, {"question": "two", "answer": 2}])
    space.mount({"model": project.model, "train.jsonl": rows})
    space.apply_parked(coordinator={}, sampling={"maxNewTokens": 8})
    status = space.wait(phase="Failed")
    assert (status["reason"], status["restarts"]) == ("InvalidInput", 0)
    assert status["message"].startswith("/data/train.jsonl:2: no field 'prompt'")
    assert "no field 'prompt'" in status["firstFailure"]["logTail"]
    until(lambda: not space.pods())
    assert "no field 'prompt'" in space.kubectl("logs", status["firstFailure"]["pod"])


def test_a_quota_and_its_cure(space):
    space.mount({})
    space.kubectl("create", "quota", "small", "--hard=pods=2")
    until(lambda: space.get("quota/small").get("status"))
    space.apply_parked()
    assert "exceeded quota: small" in space.wait(reason="QuotaExceeded")["message"]
    space.kubectl("delete", "quota/small")
    space.wait(reason="Unschedulable")
    assert len(space.pods()) == 5


def test_a_missing_claim_and_then_an_unbound_one(space):
    space.apply()
    assert "claim data does not exist" in space.wait(reason="VolumeUnbound")["message"]
    space.claim()
    space.wait(reason="VolumeUnbound", message=lambda text: "claim data is not bound" in text and space.name in text)


def test_a_missing_secret_and_then_a_missing_config_map(space):
    space.mount({})
    space.apply_parked(trainer={"env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "a"}}}]})
    assert 'secret "absent" not found' in space.wait(reason="PodSetupFailed")["message"]
    space.patch(code={"configMap": "lost"})
    space.wait(reason="PodSetupFailed", message=lambda text: 'configmap "lost" not found' in text)


@pytest.mark.parametrize(
    ("sections", "reason", "message"),
    [
        ({"trainer": {"replicas": 2}}, "StorageUnusable", "ReadWriteOnce, which only one node can mount"),
        ({"reward": {"podTemplate": {"spec": {"nodeSelecter": {}}}}}, "InvalidSpec", "spec.nodeSelecter"),
        ({"rollout": {"engineArgs": {"dtype": "half"}}}, "InvalidSpec", "use model.dtype"),
    ],
)
def test_what_cannot_work_fails_the_job(space, sections, reason, message):
    space.claim("ReadWriteOnce")
    space.apply_parked(**sections)
    status = space.wait(phase="Failed")
    assert status["reason"] == reason and message in status["message"]
    until(lambda: not space.pods())


def test_an_object_of_someone_elses_is_left_alone(space):
    space.claim()
    space.kubectl("create", "secret", "generic", "test-identities", "--from-literal=mine=1")
    space.apply_parked()
    assert "Secret test-identities is not this job's" in space.wait(reason="NameTaken")["message"]
    assert list(space.get("secret/test-identities")["data"]) == ["mine"] and not space.pods()


def test_the_deadline_and_then_the_ttl_which_leaves_the_claim_that_was_made(space):
    space.apply_parked(storage={"size": "2Gi", "className": space.name}, mounts=[], activeDeadlineSeconds=2)
    assert space.wait(phase="Failed")["reason"] == "DeadlineExceeded"
    until(lambda: not space.pods())
    space.patch(ttlSecondsAfterFinished=1)
    until(lambda: not space.get("rljobs")["items"] and not space.get("secrets")["items"])
    assert space.get("pvc/test-runs")["spec"]["resources"]["requests"] == {"storage": "2Gi"}


def test_gpu_requests_are_scheduled_on_pretend_gpus(space):
    def pretend(count):
        gpus = {"nvidia.com/gpu": count}
        change = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
        kube.kubectl("patch", node, "--subresource=status", "--type=merge", "-p", change)

    node = kube.kubectl("get", "nodes", "-o=name").split()[0]
    idle = {"podTemplate": {"spec": {"containers": [{"name": "main", "command": ["sleep", "600"], "args": []}]}}}
    idle["podTemplate"]["spec"]["terminationGracePeriodSeconds"] = 0
    space.mount({})
    space.apply_parked(trainer={"gpus": 2, **idle}, broadcast={"gpus": 1, **idle}, rollout={"gpus": 1, **idle})
    assert "Insufficient nvidia.com/gpu" in space.wait(reason="GPUsUnavailable")["message"]
    try:
        pretend("4")
        until(lambda: sum("nodeName" in pod["spec"] for pod in space.pods().values()) == 3)
        main = {place: pod["spec"]["containers"][0] for place, pod in space.pods().items()}
        asked = {place: each["resources"]["requests"].get("nvidia.com/gpu") for place, each in main.items()}
        assert asked == {
            "trainer-0": "2",
            "broadcast-0": "1",
            "rollout-0": "1",
            "coordinator-0": None,
            "reward-0": None,
        }
        assert all(("kuberl-cuda:" in each["image"]) == bool(asked[place]) for place, each in main.items())
    finally:
        pretend(None)
