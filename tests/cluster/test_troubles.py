"""A job that cannot start, or that fails, says why."""

import json

import pytest

from tests.cluster import kube
from tests.cluster.kube import IDLE, PARKED, until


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


def test_a_claim_that_cannot_bind_says_what_to_set_and_is_not_taken_over(space):
    space.apply(storage={}, mounts=[])
    assert "no default StorageClass: set storage.className" in space.wait(reason="VolumeUnbound")["message"]
    space.kubectl("delete", "rljob/test")
    space.volume("ReadWriteOnce")
    space.apply_parked(storage={"className": space.name}, mounts=[])
    assert "kubectl delete pvc test-runs" in space.wait(reason="VolumeUnbound")["message"]
    space.kubectl("delete", "pvc/test-runs")
    space.wait(reason="Unschedulable")
    assert space.get("pvc/test-runs")["spec"]["storageClassName"] == space.name


@kube.needs_own_cluster
def test_a_pod_that_its_kubelet_keeps_rejecting_backs_off_and_fails_nothing(space):
    space.mount({})
    too_large = {"resources": {"requests": {"cpu": 1000}}, "podTemplate": {"spec": {"nodeName": "node1"}}}
    space.apply_parked(reward=too_large, backoffLimit=0)
    status = space.wait(reason="BackingOff")
    assert status["failures"] == 0 and "OutOfcpu" in status["message"]


@kube.needs_own_cluster
@pytest.mark.exhaustive
def test_pods_that_share_a_volume_leave_a_cordoned_node_together(space):
    def tied():
        return {node for place, node in space.nodes().items() if place in ("coordinator-0", "trainer-0")}

    space.disk.put(space.name, {})
    space.volume("ReadWriteOnce")
    space.apply_parked(trainer=IDLE, coordinator=IDLE, storage={"className": space.name}, mounts=[])
    (first,) = until(lambda: len(space.pods()) == 5 and None not in (nodes := tied()) and nodes)
    before = space.names()
    with kube.cordoned(first):
        space.kubectl("delete", "pod", before["trainer-0"])
        assert "move together" in space.wait(restarts=2)["lastRestart"]["message"]
        until(lambda: len(space.pods()) == 5 and tied() == {"node1", "node2"} - {first})
    assert space.names()["reward-0"] == before["reward-0"]


def test_a_default_deny_policy_gets_the_job_a_way_to_its_own_pods(space):
    def has_policy():
        return "test-calls" in space.kubectl("get", "networkpolicies")

    space.mount({})
    space.apply_parked()
    until(lambda: len(space.pods()) == 5)
    assert not has_policy()
    space.make("networking.k8s.io/v1", "NetworkPolicy", "deny", spec={"policyTypes": ["Ingress", "Egress"]})
    until(has_policy)
    space.kubectl("delete", "networkpolicy/deny")
    until(lambda: not has_policy())


@pytest.mark.exhaustive
def test_a_missing_secret_and_then_a_missing_config_map(space):
    space.mount({})
    space.apply_parked(trainer={"env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "a"}}}]})
    # A kubelet may first be refused the claim, until the API server knows that the pod is on its node.
    space.wait(reason="PodSetupFailed", message=lambda text: 'secret "absent" not found' in text)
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


def test_a_gpu_job_is_checked_first_and_then_scheduled_on_pretend_gpus(space, project):
    def pretend(count):
        gpus = {"nvidia.com/gpu": count}
        change = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
        kube.kubectl("patch", node, "--subresource=status", "--type=merge", "-p", change)

    node = kube.kubectl("get", "nodes", "-o=name").split()[0]
    reward = project.write("trl.py", "def score(completions, anwser):\n    return [1]")
    space.mount({"model": project.model, "train.jsonl": project.folder / "train.jsonl", "trl.py": reward})
    task = {"name": "t", "data": {"path": "/data/train.jsonl"}, "rewards": [{"python": "/data/trl.py:score"}]}
    small = {"resources": {"requests": {"cpu": "50m"}}, **IDLE}
    gpus = {role: {"gpus": count, **small} for role, count in (("trainer", 2), ("broadcast", 1), ("rollout", 1))}
    space.apply(tasks=[task], sampling={"maxNewTokens": 8}, **gpus)
    status = space.wait(phase="Failed")
    assert status["reason"] == "InvalidInput" and "'anwser'" in status["message"]
    assert [pod["metadata"]["labels"]["kuberl.dev/role"] for pod in space.get("pods")["items"]] == ["check"]

    space.disk.sh(f"sed -i s/anwser/answer/ /disk/{space.name}/trl.py")
    space.patch(reward=PARKED)
    assert "Insufficient nvidia.com/gpu" in space.wait(reason="GPUsUnavailable")["message"]
    try:
        pretend("4")
        until(lambda: sum(map(bool, space.nodes().values())) == 4)
        main = {place: pod["spec"]["containers"][0] for place, pod in space.pods().items()}
        asked = {place: each["resources"]["requests"].get("nvidia.com/gpu") for place, each in main.items()}
        assert asked == {
            "trainer-0": "2",
            "broadcast-0": "1",
            "rollout-0": "1",
            "coordinator-0": None,
            "reward-0": None,
        }
        requests = main["trainer-0"]["resources"]["requests"]
        assert requests["cpu"] == "50m" and int(requests["memory"].removesuffix("Mi")) > 4096
        assert all(("kuberl-cuda:" in each["image"]) == bool(asked[place]) for place, each in main.items())
    finally:
        pretend(None)
