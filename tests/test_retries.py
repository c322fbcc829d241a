import pytest

from kuberl.coordinator.retries import StepRetries
from kuberl.errors import JobError


def test_each_death_in_one_step_is_counted_through_the_replays_between():
    retries, sizes = StepRetries(4096), []
    for incarnation in range(1, 5):
        for step in (1, 2, 3):
            retries.note_request(incarnation)
            sizes.append(retries.begin_step(step, incarnation))
    assert sizes == [None] * 8 + [1024, None, None, 1]
    retries.note_episodes("trainer-0", ["t/0/5/1"])
    with pytest.raises(JobError, match=r"4 times in step 3.* in episode t/0/5/1"):
        retries.note_request(5)


def test_deaths_in_different_steps_and_stops_that_were_asked_for_are_not():
    retries = StepRetries(4096)
    for incarnation in range(1, 20):
        retries.note_request(incarnation)
        assert retries.begin_step(min(incarnation, 10), incarnation) is None
        if incarnation >= 10:
            retries.note_stop()
