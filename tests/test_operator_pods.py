"""What the operator makes for a job: its check, its pods and their policies."""

import json

import pytest

from kuberl.spec import manifest
from kuberl_operator import pods
from kuberl_operator.plan import parse
from tests.support.planner import World, places


@pytest.mark.parametrize(
    ("workers", "ports"), [(0, {"port": 7701}), (1, {"port": 7701}), (3, {"port": 7701, "endPort": 7703})]
)
def test_agents_may_reach_every_workers_endpoint(workers, ports):
    task = {"name": "t", "data": {"path": "x"}, "agent": {"python": "a.py:agent"}}
    world = World(tasks=[task], coordinator={"workers": workers}).start()
    assert world.children["j-mesh"]["spec"]["ingress"][-1]["ports"] == [ports]


def test_the_check_neither_binds_a_mount_nor_takes_the_coordinators_probes():
    probe = {"spec": {"containers": [{"name": "main", "livenessProbe": {"failureThreshold": 30}}]}}
    world = World(trainer={"gpus": 1}, coordinator={"podTemplate": probe}, mounts=[{"claimName": "c", "path": "/c"}])
    world.claims["c"] = {"spec": {"accessModes": ["ReadWriteOnce"]}, "status": {"phase": "Pending"}}
    assert "trainer-0" in places(world.plan().create)
    world.claims["c"]["status"]["phase"] = "Bound"
    (check,) = world.plan().create
    assert "livenessProbe" not in check["spec"]["containers"][0] and "podAffinity" not in check["spec"]["affinity"]


def test_a_gpu_job_is_checked_first_and_requests_what_the_manifest_leaves_open():
    def requests(place):
        return world.pod(place)["spec"]["containers"][0]["resources"]["requests"]

    limited = {"spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": "600Mi"}}}]}}
    world = World(trainer={"gpus": 8}, rollout={"gpus": 1, "podTemplate": limited})
    world.claims["j-runs"]["status"]["phase"] = "Pending"
    assert world.step().condition("Ready").reason == "Checking" and world.made() == ["check-0"]
    assert not any("persistentVolumeClaim" in volume for volume in world.pod("check-0")["spec"]["volumes"])
    assert world.start().last.status.phase == "Running"
    assert requests("trainer-0") == {"cpu": "9", "memory": "40960Mi", "ephemeral-storage": "15360Mi"}
    assert (requests("rollout-0"), requests("reward-0")) == (
        {"cpu": "2", "memory": "512Mi"},
        {"cpu": "100m", "memory": "512Mi"},
    )
    kept = [name for name, pod in world.pods.items() if "karpenter.sh/do-not-disrupt" in pod["metadata"]["annotations"]]
    assert places(map(world.pods.get, kept)) == ["coordinator-0", "trainer-0"]
    # As an older operator left it.
    del world.job["status"]["needs"]
    assert world.step().phase == "Running" and not world.deleted()


@pytest.mark.parametrize(("message", "phase"), [("", "Pending"), ("train.jsonl:2: no field", "Failed")])
def test_a_check_fails_the_job_unless_its_image_is_too_old_for_it(message, phase):
    world = World(trainer={"gpus": 1})
    world.step()
    world.end("check-0", 2, message)
    assert world.step().phase == phase and ("trainer-0" in world.made()) == (phase == "Pending")


def test_a_silent_node_is_tolerated_briefly_unless_the_manifest_says_otherwise():
    own = {"key": "node.kubernetes.io/unreachable", "operator": "Exists", "tolerationSeconds": 900}
    world = World(trainer={"podTemplate": {"spec": {"tolerations": [own]}}}).start()
    for place, seconds in (("trainer-0", [900, 10]), ("reward-0", [10, 10])):
        assert [each["tolerationSeconds"] for each in world.pod(place)["spec"]["tolerations"]] == seconds


def test_under_default_deny_every_pod_but_the_sandbox_may_call_the_job_and_dns():
    world = World(tasks=[{"name": "t", "data": {"path": "x"}, "rewards": [{"builtin": "code"}]}])
    world.step(denies_egress=True)
    policy = world.children["j-calls"]["spec"]
    running = {pod["metadata"]["labels"]["kuberl.dev/role"] for pod in world.pods.values()}
    assert running - set(policy["podSelector"]["matchExpressions"][0]["values"]) == {"sandbox"}
    assert policy["egress"][0] == {"to": [{"podSelector": {"matchLabels": {"kuberl.dev/job": "j"}}}]}
    assert [each.target["metadata"]["name"] for each in world.plan().delete] == ["j-calls"]


def test_a_pod_template_is_merged_last_but_cannot_disown_the_pod():
    main = {"name": "main", "env": [{"name": "HOME", "valueFrom": {"a": "b"}}], "livenessProbe": None}
    spec = {"containers": [{"name": "side"}, main], "restartPolicy": "Always", "securityContext": {"runAsUser": 5}}
    template = {"metadata": {"name": "x", "labels": {"team": "a", "kuberl.dev/role": "trainer"}}, "spec": spec}
    pod = World(reward={"podTemplate": template}).start().pod("reward-0")
    ours, side = pod["spec"]["containers"]
    assert side == {"name": "side"} and "livenessProbe" not in ours and ours["command"] == ["kuberl", "serve", "reward"]
    assert [each for each in ours["env"] if each["name"] == "HOME"] == main["env"]
    assert pod["spec"]["securityContext"]["runAsUser"] == 5 and pod["spec"]["securityContext"]["runAsNonRoot"]
    assert pod["metadata"]["labels"].items() >= {"team": "a", "kuberl.dev/role": "reward"}.items()
    assert pod["spec"]["restartPolicy"] == "Never"


@pytest.mark.parametrize("text", ["$(HOME) {{x}} 1e-6", "\U0001f600 \u2028 \x7f \x85 \ufeff \t\n\"'\\ x" * 80])
def test_a_pod_reads_the_manifest_that_was_applied(tmp_path, text):
    world = World()
    world.job["spec"]["tasks"][0]["systemPrompt"] = text
    (tmp_path / "job.yaml").write_text(world.start().pod("reward-0")["metadata"]["annotations"][pods.MANIFEST])
    assert manifest.read(tmp_path / "job.yaml") == parse(json.loads(json.dumps(world.job)))


@pytest.mark.parametrize(("colocate", "trainer"), [(False, "cuda:1"), (True, "sglang:1")])
def test_pods_that_run_sglang_get_its_image(colocate, trainer):
    world = World(trainer={"gpus": 1}, rollout={"gpus": 1, "engine": "sglang", "colocate": colocate})
    world.images = world.images.model_copy(update={"sglang": "sglang:1"})
    images = {places([pod])[0]: pod["spec"]["containers"][0]["image"] for pod in world.start().pods.values()}
    assert (images["coordinator-0"], images["trainer-0"]) == ("cpu:1", trainer)
    assert images.get("rollout-0") == (None if colocate else "sglang:1")
