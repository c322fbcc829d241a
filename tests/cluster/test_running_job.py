"""One job with two trainer pods and two rollout pods, to which one thing after another is done while it trains."""

import base64
import contextlib
import datetime
import json
import re
import shutil
import sys
import time

import pytest
import yaml

from kuberl.mesh import identity
from kuberl_operator.certificates import read_identity
from tests.cluster import kube
from tests.cluster.kube import until
from tests.support import audit
from tests.support.jobs import Project

EPOCHS = 16


def spread(role):
    term = {"labelSelector": {"matchLabels": {"kuberl.dev/role": role}}, "topologyKey": "kubernetes.io/hostname"}
    apart = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": term}]}
    return {"podTemplate": {"spec": {"affinity": {"podAntiAffinity": apart}}}}


class Job(kube.Space):
    def __init__(self, disk, project):
        super().__init__(disk)
        self.project = project
        project.manifest(
            algorithm={"groupSize": 4, "groupsPerStep": 2, "maxStaleness": 1},
            training={"epochs": EPOCHS, "learningRate": 1e-3},
        )
        project.hold_at(1)
        files = {name: project.folder / name for name in ("train.jsonl", "rewards.py", "hold")}
        self.mount(files | {"model": project.model})
        disk.sh(f"ln -s {self.name}/test /disk/{self.name}/run")
        self.kubectl("create", "secret", "generic", "hub", "--from-literal=token=s3cret")
        rewards = [{"python": "/data/rewards.py:letters", "timeoutSeconds": 600}]
        spec = yaml.safe_load(project.path.read_text())["spec"]
        self.apply(
            **{key: spec[key] for key in ("algorithm", "sampling", "training")},
            tasks=[project.task(data={"path": "/data/train.jsonl"}, rewards=rewards)],
            env=[{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}],
            trainer={"replicas": 2, **spread("trainer")},
            rollout={"replicas": 2, **spread("rollout")},
            backoffLimit=0,
        )

    def steps_on_disk(self):
        return int(self.disk.sh(f"cat /disk/{self.name}/run/metrics.jsonl | wc -l"))

    def hold_at(self, step):
        self.disk.sh(f"cd /disk/{self.name}; echo {step} > hold.new; mv hold.new hold")

    def train_on(self):
        """Further than the groups that are already scored can take it."""
        self.hold_at(goal := self.steps_on_disk() + 3)
        return self.wait(phase="Running", step=lambda step: step >= goal)

    def log(self, place):
        return self.kubectl("logs", self.names()[place])

    @contextlib.contextmanager
    def cut_off(self, place):
        """From other pods, but not from the kubelet or the volume, so that nothing ends it."""
        pod = self.pods()[place]
        iptables = ("nsenter", f"--net=/run/netns/kuberl-test-{pod['spec']['nodeName']}", "iptables", "-w")
        for side in ("-s", "-d"):
            kube.run(*iptables, "-I", "FORWARD", side, pod["status"]["podIP"], "-j", "DROP")
        try:
            yield
        finally:
            for side in ("-s", "-d"):
                kube.run(*iptables, "-D", "FORWARD", side, pod["status"]["podIP"], "-j", "DROP")

    def evict(self, pod, **options):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{self.name}/pods/{pod}/eviction"
        return kube.kubectl("create", "--raw", path, "-f-", stdin=eviction, **options)


@pytest.fixture(scope="module")
def space(disk, tmp_path_factory, tiny_model):
    job = Job(disk, Project(tmp_path_factory.mktemp("job"), tiny_model))
    yield job
    job.close()


def replaced(before, after):
    return {place for place in before if after.get(place) != before[place]}


def test_steps_rise_in_kubectl_get(space):
    def row():
        return dict(zip(*map(str.split, space.kubectl("get", "rljob").splitlines()), strict=True))

    space.wait(phase="Running", rollouts=2, step=lambda step: step >= 1)
    first, status = row(), space.train_on()
    assert list(first) == ["NAME", "PHASE", "STEP", "REWARD", "ROLLOUTS", "RESTARTS", "AGE"]
    assert (first["PHASE"], first["ROLLOUTS"], first["RESTARTS"]) == ("Running", "2", "0")
    assert int(row()["STEP"]) > int(first["STEP"]) and 0 < float(first["REWARD"]) < 1
    assert (status["steps"], status["transport"]) == (6 * EPOCHS, "gloo")
    assert "went to 2 replicas by gloo" in space.log("broadcast-0")


@kube.needs_own_cluster
def test_the_gang_and_the_weights_span_the_nodes(space):
    nodes = space.nodes()
    assert nodes["trainer-0"] != nodes["trainer-1"] and nodes["rollout-0"] != nodes["rollout-1"]
    for replica in ("rollout-0", "rollout-1"):
        assert re.search("serving version [1-9]", space.log(replica))
    space.assert_the_journal_is_whole()


def test_what_a_pod_is_given(space):
    script = "echo $HF_TOKEN; ls /kuberl /var/run/secrets 2>/dev/null"
    script += "; grep ' /dev/shm ' /proc/mounts; cat /kuberl/identity/tls.key"
    seen = space.kubectl("exec", space.names()["reward-0"], "--", "sh", "-c", script)
    assert seen.split()[:7] == ["s3cret", "/kuberl:", "home", "identity", "job", "tmpfs", "/dev/shm"]
    assert read_identity(space.get("secret/test-identities"), "reward").key.decode() in seen


def test_an_eviction_is_no_failure_and_takes_one_replica_at_a_time(space):
    before, restarts = space.names(), space.wait(rollouts=2)["restarts"]
    until(lambda: space.get("pdb/test-rollout-budget")["status"]["disruptionsAllowed"] == 1)
    space.evict(before["rollout-0"])
    assert "disruption budget" in space.evict(before["rollout-1"], fails=True)
    status = space.wait(restarts=restarts + 1)
    assert (status["lastRestart"]["reason"], status["failures"], status["phase"]) == ("Disrupted", 0, "Running")
    space.train_on()
    space.wait(rollouts=2)
    assert replaced(before, space.names()) == {"rollout-0"}


@kube.needs_own_cluster
def test_pods_that_are_cut_off_come_back_by_themselves(space):
    before = space.names()
    with space.cut_off("rollout-1"):
        step = space.train_on()["step"]
        until(lambda: "rollout-1 has gone silent" in space.log("coordinator-0"))
    until(lambda: max(map(int, re.findall(r"serving version (\d+)", space.log("rollout-1")))) >= step)
    for place in ("coordinator-0", "trainer-1", "broadcast-0"):
        with space.cut_off(place):
            space.hold_at(space.steps_on_disk() + 2)
            time.sleep(6)  # longer than a member may be silent
        space.train_on()
    assert space.names() == before


@kube.needs_own_cluster
def test_a_drain(space):
    space.wait(phase="Running", rollouts=2)
    with kube.cordoned("node2"):
        kube.kubectl("drain", "node2", "--pod-selector=kuberl.dev/job", "--delete-emptydir-data", "--timeout=200s")
        status = space.train_on()
        assert set(space.nodes().values()) == {"node1"}
    assert (status["failures"], status["lastRestart"]["reason"]) == (0, "Disrupted")
    space.assert_the_journal_is_whole()


@kube.needs_own_cluster
@pytest.mark.exhaustive
def test_a_node_goes_silent_with_the_coordinator_and_the_operators_leader_and_comes_back(space):
    def leader():
        holder = kube.kubectl("get", *operator, "lease/kuberl-operator", "-o=jsonpath={.spec.holderIdentity}")
        return kube.kubectl("get", *operator, f"pod/{holder}", "-o=jsonpath={.spec.nodeName}")

    operator = ("-n", kube.SYSTEM)
    with kube.cordoned("node1"):
        kube.kubectl("delete", *operator, "pods", "--all")
        space.kubectl("delete", "pod", space.names()["coordinator-0"], "--grace-period=1")
        space.train_on()
    with kube.cordoned("node2"):
        kube.install("operator.replicas=2")
    old = space.names()["coordinator-0"]
    assert (space.nodes()["coordinator-0"], leader()) == ("node2", "node2")
    try:
        with kube.silent("node2"):
            since = datetime.datetime.now(datetime.UTC)
            status = space.train_on()
            assert (space.nodes()["coordinator-0"], leader(), status["failures"]) == ("node1", "node1", 0)
            lost = datetime.datetime.fromisoformat(status["lastRestart"]["time"]) - since
            print(f"replaced after {lost.seconds} s")
            assert space.get(f"pod/{old}")["status"]["phase"] == "Running"
        space.train_on()
        until(lambda: old not in space.kubectl("get", "pods"))
        space.assert_the_journal_is_whole()
    finally:
        kube.install()


def test_an_admission_policy_that_denies_a_replacement_is_waited_out(space):
    before = space.names()
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    here = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": space.name}}}
    policy = {"matchConstraints": {"resourceRules": [rule], **here}, "validations": [{"expression": "false"}]}
    binding = {"policyName": space.name, "validationActions": ["Deny"]}
    kinds = {"ValidatingAdmissionPolicy": policy, "ValidatingAdmissionPolicyBinding": binding}
    for kind, spec in kinds.items():
        space.make("admissionregistration.k8s.io/v1", kind, space.name, spec=spec)
    time.sleep(3)  # the API server reads its policies once a second
    space.kubectl("delete", "pod", before["reward-0"], "--grace-period=1")
    assert "denied request" in space.wait(phase="Restarting", reason="Forbidden")["message"]
    kube.kubectl("delete", ",".join(kinds), space.name)
    space.train_on()
    assert replaced(before, space.names()) == {"reward-0"}


def test_scaling_up_and_down_touches_nothing_else(space):
    before, restarts = space.names(), space.wait(phase="Running")["restarts"]
    space.kubectl("scale", "rljob/test", "--replicas=3")
    space.wait(rollouts=3)
    space.train_on()
    assert "went to 3 replicas by gloo" in space.log("broadcast-0")
    kube.run(sys.executable, "-m", "kuberl", "scale", "test", "1", "-n", space.name)
    space.wait(rollouts=1)
    assert space.train_on()["restarts"] == restarts
    assert space.names() == {place: name for place, name in before.items() if place != "rollout-1"}
    assert space.get("pdb")["items"] == [] and "Scaled" in space.events()


def test_a_deleted_trainer_pod_restarts_the_gang(space):
    before, restarts = space.names(), space.wait(phase="Running")["restarts"]
    space.kubectl("delete", "pod", before["trainer-1"], "--wait=false")
    space.wait(phase="Restarting")
    status = space.train_on()
    assert replaced(before, space.names()) == {"trainer-0", "trainer-1"}
    assert (status["restarts"], status["failures"]) == (restarts + 1, 0)
    assert status["lastRestart"]["pod"] == before["trainer-1"]


@pytest.mark.parametrize("place", ["coordinator-0", "broadcast-0"])
def test_a_deleted_pod_is_replaced_alone(space, place):
    before = space.names()
    space.kubectl("delete", "pod", before[place], "--grace-period=1")
    assert space.train_on()["failures"] == 0
    assert replaced(before, space.names()) == {place}


def test_training_goes_on_while_the_operator_is_dead(space):
    before, operator = space.names(), ("-n", kube.SYSTEM)
    kube.kubectl("scale", *operator, "deploy/kuberl-operator", "--replicas=0")
    kube.kubectl("delete", *operator, "pods", "--all")
    reported = space.status()["step"]
    space.hold_at(goal := space.steps_on_disk() + 3)
    until(lambda: space.steps_on_disk() >= goal)
    assert space.status()["step"] == reported
    kube.kubectl("scale", *operator, "deploy/kuberl-operator", "--replicas=1")
    space.wait(step=lambda step: step >= goal)
    assert space.names() == before


def test_helm_upgrade_changes_the_crd_and_no_running_pod(space, tmp_path):
    before, chart = space.names(), shutil.copytree(kube.CHART, tmp_path / "next")
    for name, old, new in (
        ("files/crd.yaml", "name: Message", "name: Upgraded"),
        ("templates/operator.yaml", "kuberl-cpu:", "kuberl-next:"),
    ):
        (chart / name).write_text((chart / name).read_text().replace(old, new))
    try:
        kube.install(chart=chart)
        assert "UPGRADED" in space.kubectl("get", "rljob", "-o=wide")
        space.train_on()
        assert space.names() == before
        # A replacement has the image that the rest of the job has.
        space.kubectl("delete", "pod", before["reward-0"])
        until(lambda: "reward-0" in space.pods())
        assert "kuberl-cpu:" in space.pods()["reward-0"]["spec"]["containers"][0]["image"]
        space.train_on()
    finally:
        kube.install()


def test_certificates_are_renewed_and_a_deleted_service_comes_back(space):
    now, authority = datetime.datetime.now(datetime.UTC), read_identity(space.get("secret/test-authority"), "authority")
    old = identity.issue(authority, "rollout", now, datetime.timedelta(days=14))
    data = {
        "rollout.crt": base64.b64encode(old.certificate).decode(),
        "rollout.key": base64.b64encode(old.key).decode(),
    }
    space.kubectl("patch", "secret/test-identities", "-p", json.dumps({"data": data}))
    space.kubectl("delete", "service/test-coordinator")
    until(lambda: (read_identity(space.get("secret/test-identities"), "rollout").expiry() - now).days >= 29)
    assert read_identity(space.get("secret/test-identities"), "rollout").authority == authority.certificate
    until(lambda: space.get("services")["items"])
    space.train_on()


def test_suspend_saves_and_frees_every_pod_and_resume_goes_on(space):
    space.patch(suspend=True)
    space.kubectl("wait", "rljob/test", "--for=condition=Suspended", "--timeout=200s")
    until(lambda: not space.get("pods")["items"])
    step = space.steps_on_disk()
    assert space.disk.sh(f"ls /disk/{space.name}/run/checkpoints").decode().split()[-1] == f"step-{step:06d}"
    assert space.status()["step"] == step and "startTime" not in space.status()
    space.patch(suspend=False)
    space.train_on()
    assert f"step-{step:06d}" in space.log("trainer-0") and "replayed" not in space.log("trainer-0")
    assert {"Suspended", "Resumed"} <= space.events().keys()


def test_it_completes_with_the_model_on_the_volume(space):
    space.hold_at(10**6)
    space.kubectl("wait", "rljob/test", "--for=condition=Complete", "--timeout=300s")
    until(lambda: not space.pods())
    assert (space.status()["step"], space.status()["failures"]) == (6 * EPOCHS, 0)
    assert "journalled step" in space.kubectl("logs", "-l", "kuberl.dev/role=coordinator")
    space.disk.fetch(f"{space.name}/run", space.project.run)
    audit.assert_each_row_once(space.project, rows=12, epochs=EPOCHS, group_size=4)
    audit.assert_trained_as_journalled(space.project)


def test_deleting_it_leaves_nothing_but_storage(space):
    def left():
        kinds = "rljobs,pods,services,secrets,configmaps,networkpolicies,pdb,pvc"
        return set(space.kubectl("get", kinds, "-o=name").split())

    theirs = {"secret/hub", "configmap/kube-root-ca.crt", "persistentvolumeclaim/data"}
    assert len(left() - theirs) > 5 and "finalizers" not in space.get("rljob/test")["metadata"]
    space.kubectl("delete", "rljob/test")
    until(lambda: left() == theirs)
    assert b"model.safetensors" in space.disk.sh(f"ls /disk/{space.name}/run/model")
