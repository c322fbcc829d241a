"""Where and when a job's pods may run: the claims that tie them, and Kueue."""

from datetime import timedelta

from kuberl.v1.coordinator_pb2 import JobStatus
from kuberl_operator import ties
from tests.support.planner import World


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
