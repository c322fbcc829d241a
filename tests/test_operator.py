"""The operator's plan: given this state, what happens? Whether Kubernetes agrees is for tests/cluster."""

from datetime import timedelta

import pytest

from kuberl.v1.coordinator_pb2 import JobStatus
from kuberl_operator.observed import Refusal
from kuberl_operator.plan import CHECKPOINT_SECONDS
from kuberl_operator.status import Images
from tests.support.planner import World, places

GLOO = "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"


def test_when_nothing_changes_nothing_is_written():
    world = World(rollout={"replicas": 3}).start()
    world.now += timedelta(days=14)
    planned = world.plan()
    assert planned.status.json_value() == world.job["status"] and planned.status.phase == "Running"
    assert not any((planned.events, planned.delete, planned.apply, planned.create, planned.issue_certificates))
    world.now += timedelta(days=2)
    assert world.plan().issue_certificates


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


def test_a_job_that_an_older_crd_filled_in_keeps_its_revision():
    """Or an upgrade would restart every running job, and reopen every finished one."""

    def revision(**training):
        filled = {"training": {"steps": 9} | training, "trainer": {"replicas": 2, "offload": False}}
        return World(**filled).step().revision

    former = {"maxTokensPerMicroBatch": 4096, "gradientCheckpointing": False}
    assert revision(**former) == "0da0afd74c"
    assert len({revision(**former), revision(), revision(gradientCheckpointing=False)}) == 3
