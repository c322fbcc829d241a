"""Whether a process has started does not depend on when the launcher happens to probe it."""

import pytest

from tests.support import starts


@pytest.mark.parametrize(
    ("fault", "reason"), [("os._exit(1)", "it ended with status 1"), ("time.sleep(600)", "it has not answered")]
)
def test_a_fault_right_after_it_is_ready_is_a_restart(project, fault, reason):
    project.patch = starts.fault(project, "rollout", after=fault)
    project.start()
    project.finish()
    assert f"Restarting rollout-0: {reason}" in (project.folder / "launcher.log").read_text()
    assert [line["step"] for line in project.lines()] == [1, 2, 3]


# The trainer serves first, and is ready only once it has loaded the model.
@pytest.mark.parametrize(("role", "moment"), [("rollout", "before"), ("trainer", "after")])
def test_an_error_before_it_is_ready_fails_the_job(project, role, moment):
    project.patch = starts.fault(project, role, **{moment: "os._exit(1)"})
    said = project.train(status=1).stderr
    assert f"{role}-0 failed to start" in said and "Restarting" not in said
