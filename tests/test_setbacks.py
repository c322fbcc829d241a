import pytest

from kuberl.coordinator.setbacks import Setbacks
from kuberl.errors import JobError


def test_each_death_in_one_step_is_counted_through_the_replays_between():
    setbacks, sizes = Setbacks(4096), []
    for incarnation in range(1, 5):
        for step in (1, 2, 3):
            setbacks.came_back(incarnation)
            sizes.append(setbacks.give(step, incarnation))
    assert sizes == [None] * 8 + [1024, None, None, 1]
    setbacks.heard("trainer-0", ["t/0/5/1"])
    with pytest.raises(JobError, match=r"4 times in step 3.* in episode t/0/5/1"):
        setbacks.came_back(5)


def test_deaths_in_different_steps_and_stops_that_were_asked_for_are_not():
    setbacks = Setbacks(4096)
    for incarnation in range(1, 20):
        setbacks.came_back(incarnation)
        assert setbacks.give(min(incarnation, 10), incarnation) is None
        if incarnation >= 10:
            setbacks.excuse()
