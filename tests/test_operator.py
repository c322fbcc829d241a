"""The operator's plan: given this state, what happens? Whether Kubernetes agrees is for tests/cluster."""

import asyncio
import copy
import json
from datetime import UTC, datetime, timedelta

import pytest

from kuberl.spec import manifest
from kuberl.v1.coordinator_pb2 import JobStatus
from kuberl_operator import certificates, pods, ties
from kuberl_operator.cache import Cache
from kuberl_operator.observed import Observed, Refusal
from kuberl_operator.plan import CHECKPOINT_SECONDS, Settings, parse, plan
from kuberl_operator.status import Images
from kuberl_operator.watching import Watcher
from kuberl_operator.work import WorkQueue

GLOO = "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"
NEEDS = [{"role": "trainer", "memory": 40 << 30, "disk": 15 << 30}, {"role": "rollout", "memory": 1 << 30, "disk": 0}]


class World:
    """Remembers what each plan asked for, and lets a test say what became of it."""

    def __init__(self, mode="ReadWriteMany", **spec):
        task = {"name": "t", "data": {"path": "x"}, "rewards": [{"builtin": "math"}]}
        spec = {"model": {"name": "m"}, "tasks": [task], "training": {"steps": 9}, "trainer": {"replicas": 2}} | spec
        names = {
            "name": "j",
            "namespace": "ns",
            "uid": "12345678",
            "generation": 1,
            "creationTimestamp": "2029-06-01T00:00:00Z",
        }
        self.job = {"apiVersion": "kuberl.dev/v1alpha1", "kind": "RLJob", "metadata": names, "spec": spec}
        made = {"creationTimestamp": "2029-06-01T00:00:01Z", "labels": {"kuberl.dev/job": "j"}}
        self.claims = {"j-runs": {"metadata": made, "spec": {"accessModes": [mode]}, "status": {"phase": "Bound"}}}
        self.pods, self.children, self.events = {}, {}, []
        self.now, self.images = datetime(2030, 1, 1, tzinfo=UTC), Images(cpu="cpu:1", cuda="cuda:1")

    def plan(self, **seen):
        observed = Observed(self.job, self.pods, self.children, self.claims, **seen)
        before = copy.deepcopy(observed)
        planned = plan(observed, parse(self.job), Settings(self.images, "system"), self.now)
        assert observed == before
        return planned

    def step(self, seconds=0, **seen):
        self.now += timedelta(seconds=seconds)
        self.last = planned = self.plan(**seen)
        self.job["status"] = planned.status.json_value()
        self.events += [event.reason for event in planned.events]
        for each in planned.delete:
            grace = each.grace_seconds or 30
            until = (self.now + timedelta(seconds=grace)).isoformat()
            each.target["metadata"] |= {"deletionTimestamp": until, "deletionGracePeriodSeconds": grace}
        issued = certificates.issue(self.job, self.children, self.now) if planned.issue_certificates else ()
        self.children |= {each["metadata"]["name"]: each for each in (*issued, *planned.apply)}
        self.pods |= {pod["metadata"]["name"]: pod for pod in planned.create}
        return planned.status

    def start(self):
        if self.step().pods[0].role == "check":
            self.end("check-0", 0, json.dumps(NEEDS))
            self.step()
            self.reap()
        for pod in self.pods.values():
            pod["spec"]["nodeName"] = "node"
            pod.setdefault("status", {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]})
        self.step()
        return self

    def pod(self, place):
        name = next(slot["name"] for slot in self.job["status"]["pods"] if f"{slot['role']}-{slot['index']}" == place)
        return self.pods[name]

    def end(self, place, code, message="", reason="Error"):
        ended = {"exitCode": code, "message": message, "reason": reason, "finishedAt": self.now.isoformat()}
        phase = "Failed" if code else "Succeeded"
        self.pod(place)["status"] = {
            "phase": phase,
            "containerStatuses": [{"name": "main", "state": {"terminated": ended}}],
        }

    def disrupt(self, place, kind="DisruptionTarget"):
        self.pod(place)["status"]["conditions"] = [{"type": kind, "status": "True", "reason": "Preempted"}]

    def cannot_place(self, place):
        refused = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no node"}
        self.pod(place)["spec"].pop("nodeName", None)
        self.pod(place)["status"] = {"conditions": [refused | {"lastTransitionTime": self.now.isoformat()}]}

    def reap(self):
        self.pods = {name: pod for name, pod in self.pods.items() if "deletionTimestamp" not in pod["metadata"]}

    def made(self):
        return places(self.last.create)

    def deleted(self):
        return places(each.target for each in self.last.delete)


def places(objects):
    return sorted(each["metadata"]["name"][2:-6] for each in objects)


def test_when_nothing_changes_nothing_is_written():
    world = World(rollout={"replicas": 3}).start()
    world.now += timedelta(days=14)
    planned = world.plan()
    assert planned.status.json_value() == world.job["status"] and planned.status.phase == "Running"
    assert not any((planned.events, planned.delete, planned.apply, planned.create, planned.issue_certificates))
    world.now += timedelta(days=2)
    assert world.plan().issue_certificates


@pytest.mark.parametrize(
    ("workers", "ports"), [(0, {"port": 7701}), (1, {"port": 7701}), (3, {"port": 7701, "endPort": 7703})]
)
def test_agents_may_reach_every_workers_endpoint(workers, ports):
    task = {"name": "t", "data": {"path": "x"}, "agent": {"python": "a.py:agent"}}
    world = World(tasks=[task], coordinator={"workers": workers}).start()
    assert world.children["j-mesh"]["spec"]["ingress"][-1]["ports"] == [ports]


def test_a_plan_that_was_cut_short_after_its_status_is_made_again():
    world = World().start()
    world.end("trainer-0", 139)
    first = world.plan()
    world.job["status"] = first.status.json_value()
    second = world.plan()
    assert (second.create, second.delete, second.status.restarts) == (first.create, first.delete, 1)


@pytest.mark.parametrize(
    ("harm", "reason", "failures"),
    [
        (lambda world: world.disrupt("trainer-1"), "Disrupted", 0),
        (lambda world: world.pods.pop(world.pod("trainer-1")["metadata"]["name"]), "Deleted", 0),
        (lambda world: world.end("trainer-1", 137, reason="OOMKilled"), "OOMKilled", 1),
        (lambda world: world.end("trainer-1", 3, "OutOfMemoryError: CUDA"), "Crashed", 1),
        (lambda world: world.end("trainer-1", 1), "Crashed", 1),
    ],
)
def test_a_gang_is_judged_by_the_cause_even_if_the_effect_is_seen_first(harm, reason, failures):
    world = World().start()
    world.end("trainer-0", 3, GLOO)
    assert world.step().restarts == 0
    harm(world)
    status = world.step(1)
    assert (status.restarts, status.failures, status.last_restart.reason) == (1, failures, reason)
    assert "trainer-1" in status.last_restart.pod and world.made() == ["trainer-0", "trainer-1"]
    gangs = {arg for pod in world.last.create for arg in pod["spec"]["containers"][0]["args"] if "--gang" in arg}
    assert len(gangs) == 1


def test_a_gang_does_not_wait_long_for_a_cause():
    world = World().start()
    world.end("trainer-0", 3, GLOO)
    world.step()
    assert world.step((world.last.again_at - world.now).seconds).failures == 1
    assert world.deleted() == ["trainer-1"]


def test_only_the_first_and_the_last_crashed_pod_are_kept():
    world = World(backoffLimit=3).start()
    for _ in range(3):
        world.end("reward-0", 139)
        world.step()
        assert world.made() == ["reward-0"] * (world.last.status.failures == 1)
        world.now += timedelta(seconds=20)
        world.start().reap()
    assert places(world.pods.values()).count("reward-0") == 3
    world.end("reward-0", 139)
    assert world.step().condition("Failed").reason == "BackoffLimitExceeded" and len(world.deleted()) == 5


def test_a_step_clears_the_crashes_before_it():
    world = World(backoffLimit=1).start()
    for day in range(1, 8):
        world.end("rollout-0", 139)
        status = world.step(86_400, progress=JobStatus(step=day, steps=9))
        assert (status.failures, status.first_failure, world.made()) == (1, status.last_restart, ["rollout-0"])
        world.start().reap()
    world.end("rollout-0", 139)
    assert world.step().phase == "Failed"


@pytest.mark.parametrize(
    ("reason", "message", "failures"),
    [("UnexpectedAdmissionError", "Pod was rejected: no GPU", 0), ("Evicted", "Pod ephemeral local storage", 1)],
)
def test_a_kubelets_rejection_is_a_disruption_but_passing_a_limit_is_not(reason, message, failures):
    world = World().start()
    world.pod("rollout-0")["status"] = {"phase": "Failed", "reason": reason, "message": message}
    assert (world.step().restarts, world.last.status.failures) == (1, failures)


def test_disruptions_of_one_place_back_off_until_there_is_a_step():
    def wait_after(place):
        world.disrupt(place)
        started, status = world.now, world.step()
        while not world.made():
            assert status.condition("Ready").reason == "BackingOff" and "Preempted" in status.message
            status = world.step((world.last.again_at - world.now).total_seconds())
        world.start().reap()
        return (world.now - started).seconds

    world = World().start()
    assert [wait_after("trainer-1") for _ in range(8)] == [0, 10, 20, 40, 80, 160, 160, 160]
    assert wait_after("reward-0") == 0 and "BackingOff" in world.events
    world.step(progress=JobStatus(step=1, steps=9))
    assert wait_after("trainer-0") == 0 and world.last.status.failures == 0


def test_only_an_invalid_pod_of_a_job_that_has_not_run_fails_it():
    denial, invalid = Refusal(400, 'admission webhook "w" denied the request'), Refusal(422, "Pod is invalid")
    assert World().step(refusal=denial).condition("Ready").reason == "Forbidden"
    assert World().step(refusal=invalid).condition("Failed").reason == "InvalidSpec"
    for refusal in (denial, invalid):
        world = World().start()
        world.disrupt("reward-0")
        world.step()
        assert world.step(refusal=refusal).message == refusal.message and world.deleted() == []
        assert world.last.again_at and world.last.status.phase == "Restarting"


def test_tied_pods_move_together_once_and_no_pod_on_a_lost_node_draws_them_back():
    world = World("ReadWriteOnce", trainer={}).start()
    old = world.pod("coordinator-0")
    world.disrupt("trainer-0")
    world.step()
    world.cannot_place("trainer-0")
    world.step(44)
    assert world.made() == [] and world.last.again_at == world.now + timedelta(seconds=1)
    assert world.step(1).failures == 0
    assert world.pod("coordinator-0") is not old and "deletionTimestamp" in old["metadata"]
    affinity = world.pod("trainer-0")["spec"]["affinity"]["podAffinity"]
    (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]
    assert term["labelSelector"]["matchLabels"][ties.TIED] != old["metadata"]["labels"][ties.TIED]
    world.start().cannot_place("coordinator-0")
    assert world.step(600).restarts == 2 and world.last.status.condition("Ready").reason == "Unschedulable"


def test_tied_pods_that_are_all_lost_do_not_wait_for_their_node():
    world = World("ReadWriteOnce", trainer={}).start()
    for place in ("trainer-0", "coordinator-0"):
        world.disrupt(place)
        before = world.step().placement
    world.cannot_place("trainer-0")
    assert world.step().placement > before and world.made() == ["coordinator-0", "trainer-0"]


def test_the_check_neither_binds_a_mount_nor_takes_the_coordinators_probes():
    probe = {"spec": {"containers": [{"name": "main", "livenessProbe": {"failureThreshold": 30}}]}}
    world = World(trainer={"gpus": 1}, coordinator={"podTemplate": probe}, mounts=[{"claimName": "c", "path": "/c"}])
    world.claims["c"] = {"spec": {"accessModes": ["ReadWriteOnce"]}, "status": {"phase": "Pending"}}
    assert "trainer-0" in places(world.plan().create)
    world.claims["c"]["status"]["phase"] = "Bound"
    (check,) = world.plan().create
    assert "livenessProbe" not in check["spec"]["containers"][0] and "podAffinity" not in check["spec"]["affinity"]


def test_tied_pods_that_kueue_sends_to_different_flavors_fail_the_job():
    world = World("ReadWriteOnce", trainer={}, queueName="q").start()
    world.cannot_place("coordinator-0")
    world.pod("coordinator-0")["spec"]["nodeSelector"] = {"kubernetes.io/os": "linux"}
    assert world.step(100).phase == "Restarting"
    for place, pool in (("coordinator-0", "cpu"), ("trainer-0", "gpu")):
        world.pod(place)["spec"]["nodeSelector"] = {"pool": pool}
    assert world.step().condition("Failed").reason == "StorageUnusable"


def test_a_job_that_kueues_default_queue_takes_starts_again_as_a_group():
    world = World()
    world.step()
    for pod in world.pods.values():
        pod["metadata"]["labels"] |= {"kueue.x-k8s.io/queue-name": "default", "kueue.x-k8s.io/managed": "true"}
    assert world.step().default_queue and len(world.deleted()) == 6
    world.reap()
    assert world.step().restarts == 0 and len(world.made()) == 6
    for pod in world.pods.values():
        assert pod["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "6"
        assert pod["spec"]["containers"][0]["startupProbe"]["httpGet"]["path"] == "/readyz?after=900"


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


def test_the_cache_keeps_the_newest_whatever_the_order():
    def service(version, job="j"):
        names = {"namespace": "ns", "name": "s", "resourceVersion": str(version), "labels": {"kuberl.dev/job": job}}
        return {"kind": "Service", "metadata": names}

    cache = Cache()
    assert cache.put(service(10)) and not cache.put(service(9)) and not cache.put(service(10))
    assert cache.delete(service(11)) and not cache.put(service(10)) and cache.get("Service", "ns", "s") is None
    assert cache.put(service(12)) and not cache.delete(service(11)) and cache.put(service(13, "k"))
    assert (cache.labelled("Service", "ns", "j"), cache.labelled("Service", "ns", "k")) == ({}, {"s": service(13, "k")})


async def test_a_resync_finds_what_was_deleted_while_a_watch_was_broken():
    class Cluster:
        async def list(self, kind, namespace, **_):
            for name in present if kind == "Service" else ():
                yield {"kind": kind, "metadata": {"namespace": "ns", "name": name, "resourceVersion": "1"}}

    present, changed, cache = ["a", "b"], [], Cache()
    watcher = Watcher(Cluster(), cache, [], lambda thing: changed.append(thing["metadata"]["name"]))
    await watcher.fill()
    for everything in (True, False):
        present.pop()
        await watcher.resync(everything=everything)
        assert [place[2] for place in cache.all("Service")] == present
    assert changed == ["a", "b", "b", "a"]


def test_suspending_stops_the_coordinator_first():
    world = World(activeDeadlineSeconds=100).start()
    world.job["spec"]["suspend"] = True
    assert world.step(90).phase == "Stopping"
    assert [each.grace_seconds for each in world.last.delete] == [CHECKPOINT_SECONDS]
    assert world.step(600).phase == "Stopping" and world.deleted() == []
    world.reap()
    world.step()
    assert len(world.deleted()) == 5
    world.reap()
    assert world.step().phase == "Suspended"
    world.job["spec"]["suspend"] = False
    assert world.start().step(99).phase == "Running" and world.last.status.restarts == 0
    assert world.step(1).condition("Failed").reason == "DeadlineExceeded"


def test_pods_on_a_lost_node_do_not_hold_up_a_restart_for_good():
    world = World().start()
    for pod in world.pods.values():
        pod["status"]["conditions"] = []
    world.job["spec"]["training"]["learningRate"] = 1e-5
    assert world.step().phase == "Stopping" and len(world.deleted()) == 6
    world.step(61)
    assert len(world.made()) == 6


def test_completion_the_ttl_and_more_steps():
    world = World(ttlSecondsAfterFinished=60).start()
    world.step(progress=JobStatus(step=8, steps=9, transport="nccl"))
    world.end("rollout-0", 0)
    assert (world.step().phase, world.last.status.restarts) == ("Running", 0)
    world.end("coordinator-0", 0, '{"step": "9", "steps": "9", "rewardMean": 0.123456}')
    status = world.step()
    assert (status.phase, status.step, status.reward, status.transport) == ("Complete", 9, 0.1235, "nccl")
    world.step(5)
    assert world.deleted() == ["broadcast-0", "reward-0", "trainer-0", "trainer-1"]
    world.reap()
    world.now += timedelta(seconds=55)
    assert [each.target for each in world.plan().delete] == [world.job]
    world.job["spec"]["training"]["steps"] = 20
    assert world.step().condition("Complete").status == "False" and len(world.made()) == 6


def test_a_pod_that_exits_0_in_the_middle_is_a_crash():
    world = World().start()
    world.end("reward-0", 0)
    assert world.step(30).failures == 1


def test_new_default_images_restart_only_a_job_that_cannot_pull_its_own():
    world = World().start()
    world.images = Images(cpu="cpu:2", cuda="cuda:2")
    assert world.step().images.cpu == "cpu:1" and not world.deleted()
    waiting = {"name": "main", "image": "cpu:1", "state": {"waiting": {"reason": "ErrImagePull"}}}
    world.pod("reward-0")["status"] = {"phase": "Pending", "containerStatuses": [waiting]}
    for _ in range(3):
        world.step()
        world.reap()
    assert {pod["spec"]["containers"][0]["image"] for pod in world.pods.values()} == {"cpu:2"}


def test_a_running_job_says_why_a_further_replica_is_missing():
    world = World().start()
    world.job["spec"]["rollout"] = {"replicas": 2}
    status = world.step(refusal=Refusal(403, "exceeded quota: gpus"))
    assert (status.phase, status.message) == ("Running", "running; exceeded quota: gpus")


def test_a_replica_that_cannot_start_does_not_block_a_drain():
    world = World(rollout={"replicas": 2}).start()
    assert world.children["j-rollout-budget"]["spec"]["minAvailable"] == 1
    world.pod("rollout-1")["spec"]["schedulingGates"] = [{"name": "any"}]
    world.step()
    assert world.children["j-rollout-budget"]["spec"]["minAvailable"] == 0


def test_autoscaling_holds_until_the_user_scales():
    world = World(rollout={"autoscale": {"maxReplicas": 3}}).start()
    world.step(progress=JobStatus(steps=9, wanted_rollouts=3))
    assert world.made() == ["rollout-1", "rollout-2"]
    assert world.start().step().rollouts == 3 and not world.deleted()
    world.job["spec"]["rollout"]["replicas"] = 2
    assert world.step().autoscaled is None and world.deleted() == ["rollout-2"]


def test_progress_stands_while_the_coordinator_cannot_be_reached():
    world = World().start()
    world.step(progress=JobStatus(activity="training", step=7, steps=9))
    status = world.step(progress=JobStatus(activity="cannot reach"))
    assert (status.step, status.steps, status.message) == (7, 9, "cannot reach")


def test_kueue_gets_one_group_and_then_single_replicas():
    def group(pod):
        return pod["metadata"]["labels"].get("kueue.x-k8s.io/pod-group-name")

    world = World(queueName="q", rollout={"replicas": 3}, activeDeadlineSeconds=10)
    world.step()
    (first,) = {group(pod) for pod in world.pods.values()}
    for pod in world.pods.values():
        assert pod["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == str(len(world.pods))
        pod["spec"]["schedulingGates"] = [{"name": "kueue.x-k8s.io/admission"}]
    assert world.step(1000).phase == "Queued" and world.made() == []
    for pod in world.pods.values():
        del pod["spec"]["schedulingGates"]
    world.step()
    assert world.made() == ["rollout-1", "rollout-2"] and not any(map(group, world.last.create))
    world.start().disrupt("trainer-0", "TerminationTarget")
    for _ in range(3):
        status = world.step()
        world.reap()
    assert (status.restarts, status.failures) == (1, 0) and group(world.pod("trainer-0")) not in (first, None)


def test_a_replacement_joins_kueues_group_only_once_there_is_room():
    world = World(queueName="q").start()
    other = world.pod("trainer-0")
    world.end("trainer-1", 139)
    assert world.step().restarts == 1 and world.made() == []
    other["status"]["phase"] = "Failed"
    assert world.step().start == 1 and world.made() == ["trainer-0", "trainer-1"]


def test_a_pod_that_never_leaves_kueues_group_makes_the_job_queue_again():
    world = World(queueName="q").start()
    world.disrupt("trainer-0")
    world.step()
    assert world.step(120).pods == [] and world.made() == []


def test_a_read_write_once_claim_ties_the_coordinator_to_the_trainers_node():
    toleration = {"key": "team", "operator": "Exists"}
    world = World("ReadWriteOnce", trainer={"gpus": 8, "podTemplate": {"spec": {"tolerations": [toleration]}}}).start()
    coordinator, trainer = world.pod("coordinator-0"), world.pod("trainer-0")

    def follows(pod, other):
        (term,) = pod["spec"]["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        return term["labelSelector"]["matchLabels"].items() <= other["metadata"]["labels"].items()

    assert follows(coordinator, trainer) and not follows(coordinator, coordinator)
    assert follows(trainer, coordinator) and follows(trainer, trainer)
    assert coordinator["spec"]["tolerations"] == trainer["spec"]["tolerations"]
    assert "affinity" not in world.pod("rollout-0")["spec"]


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


async def test_the_queue_gives_a_key_to_one_worker_at_a_time_and_urgent_ones_first():
    queue = WorkQueue()
    for key in "abac":
        queue.add(("ns", key), urgent=key == "c")
    assert [(await queue.take())[1] for _ in range(3)] == ["c", "a", "b"]
    queue.add(("ns", "a"))
    waiting = asyncio.create_task(queue.take())
    await asyncio.sleep(0)
    assert not waiting.done()
    queue.done(("ns", "a"), None)
    assert await waiting == ("ns", "a")


def test_the_claim_of_the_run_that_a_job_starts_from_is_needed_only_until_its_first_step():
    def claims_of_coordinator(planned):
        (pod,) = (pod for pod in planned.create if "coordinator" in pod["metadata"]["name"])
        return [v["persistentVolumeClaim"]["claimName"] for v in pod["spec"]["volumes"] if "persistentVolumeClaim" in v]

    world = World(model={"from": {"run": "first"}})
    assert "claim first-runs does not exist" in world.plan().status.message
    assert claims_of_coordinator(world.plan(progress=JobStatus(step=1, steps=9))) == ["j-runs"]
    world.claims["first-runs"] = world.claims["j-runs"]
    assert claims_of_coordinator(world.plan()) == ["j-runs", "first-runs"]
    world.claims["first-runs"] = world.claims["j-runs"] | {"metadata": {"deletionTimestamp": ""}}
    assert "claim first-runs is being deleted" in world.plan().status.message
    # A job that is made again finds its own run, which needs the other no more.
    world.job["metadata"]["creationTimestamp"] = "2029-07-01T00:00:00Z"
    assert claims_of_coordinator(world.plan()) == ["j-runs"]


def test_a_job_that_an_older_crd_filled_in_keeps_its_revision():
    """Or an upgrade would restart every running job, and reopen every finished one."""

    def revision(**training):
        filled = {"training": {"steps": 9} | training, "trainer": {"replicas": 2, "offload": False}}
        return World(**filled).step().revision

    former = {"maxTokensPerMicroBatch": 4096, "gradientCheckpointing": False}
    assert revision(**former) == "0da0afd74c"
    assert len({revision(**former), revision(), revision(gradientCheckpointing=False)}) == 3
