import pytest

from kuberl.coordinator.commands import next_command
from kuberl.coordinator.state import JobState
from kuberl.spec.job import Checkpoint
from kuberl.v1.coordinator_pb2 import Member, Order, TrainerState

TRAINER = {"version": 5, "saved": 0, "published_to": "b"}
STATE = {
    "journalled": 5,
    "recorded": 5,
    "published": 5,
    "broadcast": "b",
    "seconds_since_checkpoint": 0,
    "final": False,
    "stopping": False,
}
CASES = {
    "nothing new": ({}, {}, "WAIT"),
    "a journalled step": ({}, {"journalled": 6}, "TRAIN"),
    "a new version goes out first": ({"published_to": ""}, {"journalled": 6}, "PUBLISH"),
    "a new broadcast service is sent it again": ({}, {"broadcast": "c"}, "PUBLISH"),
    "training does not need a broadcast service": ({"published_to": ""}, {"broadcast": "", "journalled": 6}, "TRAIN"),
    "a replay publishes only its last step": ({"version": 3, "published_to": ""}, {}, "TRAIN"),
    "a checkpoint by steps": ({"version": 10}, {"journalled": 11, "recorded": 10}, "CHECKPOINT"),
    "a checkpoint by time": ({}, {"seconds_since_checkpoint": 900}, "CHECKPOINT"),
    "a checkpoint waits for its metrics": ({"version": 10}, {"journalled": 11, "recorded": 9}, "WAIT"),
    "a stop saves": ({}, {"stopping": True, "journalled": 6}, "CHECKPOINT"),
    "and then trains no more": ({"saved": 5}, {"stopping": True, "journalled": 6}, "WAIT"),
    "a trainer that is told to stop saves": ({}, {"trainer_stopping": True, "journalled": 6}, "CHECKPOINT"),
    "and then stops": ({"saved": 5}, {"trainer_stopping": True, "journalled": 6}, "STOP"),
    "the last step is saved": ({}, {"final": True}, "CHECKPOINT"),
    "and exported": ({"saved": 5}, {"final": True}, "EXPORT"),
    "once": ({"saved": 5, "exported": True}, {"final": True}, "WAIT"),
    "given rows are not published": ({"published_to": ""}, {"on_policy": False, "journalled": 6}, "TRAIN"),
    "unless they are to be evaluated": ({"published_to": ""}, {"on_policy": False, "evaluation_owed": True}, "PUBLISH"),
    "a failing coordinator gives no work": ({}, {"journalled": 6, "failure": OSError()}, "WAIT"),
}


def job_state(*members, **fields):
    state = JobState(**fields)
    for index, member in enumerate(members):
        state.members.renew(Member(**{"name": str(index), "id": str(index)} | member), 0)
    return state


@pytest.mark.parametrize(("trainer", "changes", "expected"), CASES.values(), ids=CASES)
def test_next_command(trainer, changes, expected):
    fields = STATE | changes
    broadcast = {"role": "broadcast", "id": fields.pop("broadcast")}
    rank = {"role": "trainer", "rendezvous": "here", "stopping": fields.pop("trainer_stopping", False)}
    seconds = fields.pop("seconds_since_checkpoint")
    state = job_state(broadcast, rank, **fields)
    action = next_command(TrainerState(**TRAINER | trainer), state, Checkpoint(everySteps=10), seconds)
    assert Order.Action.Name(action) == expected


def test_a_rank_of_an_older_gang_does_not_stop_the_trainer():
    new = {"role": "trainer", "gang": "new", "rendezvous": "here"}
    assert not job_state(new, {"role": "trainer", "gang": "old", "stopping": True}).trainer_stopping
    assert job_state(new, {"role": "trainer", "gang": "new", "stopping": True}).trainer_stopping


ACTIVITIES = {
    "training": {},
    "stopping": {"stopping": True},
    "waiting for trainer, sandbox": {"needed": ["trainer", "rollout", "sandbox"], "trainer": None},
    "replaying step 4": {"trainer": TrainerState(version=3)},
    "sending weights": {"admitting": False},
    "evaluating step 5": {"evaluating": True, "overdue_phase": "reward"},
    "saving the model": {"final": True},
    "a long step, mostly reward": {"overdue_phase": "reward"},
}


@pytest.mark.parametrize(("expected", "changes"), ACTIVITIES.items(), ids=ACTIVITIES)
def test_activity(expected, changes):
    fields = {"needed": ["trainer", "rollout"], "journalled": 5, "recorded": 5, "admitting": True}
    state = job_state(
        {"role": "trainer"}, {"role": "rollout"}, **fields | {"trainer": TrainerState(version=5)} | changes
    )
    assert state.status().activity == expected


def test_a_job_is_complete_once_its_last_step_is_evaluated_and_exported():
    done = {"final": True, "journalled": 5, "trainer": TrainerState(version=5, exported=True)}
    assert JobState(**done).complete and JobState(final=True, trains=False).complete
    for unfinished in ({"final": False}, {"evaluation_owed": True}, {"journalled": 6}, {"trainer": TrainerState()}):
        assert not JobState(**done | unfinished).complete
