import pytest

from kuberl.coordinator.orders import Standing, next_action
from kuberl.spec.job import Checkpoint
from kuberl.v1.coordinator_pb2 import Order, TrainerState

TRAINER = {"version": 5, "saved": 0, "published_to": "b"}
STANDING = {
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
}


@pytest.mark.parametrize(("trainer", "standing", "expected"), CASES.values(), ids=CASES)
def test_next_action(trainer, standing, expected):
    action = next_action(TrainerState(**TRAINER | trainer), Standing(**STANDING | standing), Checkpoint(everySteps=10))
    assert Order.Action.Name(action) == expected
