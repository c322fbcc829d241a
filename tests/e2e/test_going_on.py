"""What a run folder says after it was changed or damaged."""

import json
import shutil
import signal

from tests.support import audit


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_goes_on_through_damage_and_changes_and_says_so(project):
    project.rows("train.jsonl", [{"prompt": f"question {n}", "hint": 1, "other": n} for n in range(12)])
    project.manifest(checkpoint={"everySteps": 1})
    project.train()
    before = snapshot(project.run)
    result = project.train("training.learningRate=3e-4")
    assert "is complete" in result.stderr and "--dir" in result.stderr and "0.001 -> 0.0003" in result.stderr
    assert not result.stdout and snapshot(project.run) == before
    assert "model.from with restore: all" in project.train("training.seed=1", status=2).stderr

    shutil.move(last := project.run / "journal/step-000003.parquet", project.folder / "aside")
    assert "step-000003.parquet: is missing" in project.train("training.steps=5", status=2).stderr
    branch = ("run", "job.yaml", "--dir=branch", "--set=model.from={run: ./run, restore: all}")
    assert "step-000003.parquet: is missing" in project.kuberl(*branch, status=2).stderr
    shutil.move(project.folder / "aside", last)

    with (project.run / "checkpoints/step-000003/__0_0.distcp").open("r+b") as file:
        file.seek(100_000)
        file.write(bytes(1000))
    assert "__0_0.distcp fails its checksum" in project.kuberl("export", "run", "--to=out", status=2).stderr
    lines = project.lines()
    project.write("run/metrics.jsonl", json.dumps(lines[1]) + "\n")
    old = (project.folder / "rewards.py").read_text()
    project.write("rewards.py", old + "# edited\n")
    project.rows("train.jsonl", [{"prompt": f"question {n}", "hint": 2, "other": n} for n in range(12)])
    assert "rewards.py was edited" in project.train().stderr
    project.write("run/metrics.jsonl", json.dumps(lines[1]) + "\n")
    said = project.train(
        "training.steps=5", "training.maxFailedFraction=0.5", "tasks.0.rewards.0.timeoutSeconds=99"
    ).stderr
    for notice in (
        "After step 3: changed since the last start: rewards.py, column 'hint' of task letters\n",
        "timeoutSeconds: 600.0 -> 99.0",
        "metrics.jsonl lacked 2 steps from 1 on",
        "checkpoint step-000003 is damaged",
    ):
        assert notice in said and notice in project.kuberl("status", "run").stdout + "\n"
    kept = [path.read_text() for path in sorted(project.run.glob("code/*/rewards.py"))]
    assert kept == [old, old + "# edited\n"] and (project.run / "code/step-000004").is_dir()
    assert [line["reward_mean"] for line in project.lines()[:3]] == [line["reward_mean"] for line in lines]
    assert [line["step"] for line in project.lines()] == [1, 2, 3, 4, 5] and "replayed step 3" in project.log(
        "trainer-0"
    )
    audit.assert_sampler_is_exact(project)  # also just after going on
    assert "Calls and trouble" not in project.kuberl("report", "run", "--to=-").stdout

    project.write("rewards.py", old)
    assert "changed since the last start: rewards.py\n" in project.kuberl(*branch, "--set=training.steps=6").stderr


def test_a_restart_does_not_change_the_schedule_of_a_run_that_drops_groups(project):
    project.write("code.py", "def odd(answer, completion): return answer % 2 * len(set(completion))")
    rewards = [{"python": "code.py:odd"}, {"python": "rewards.py:letters", "weight": 0, "timeoutSeconds": 600}]
    project.manifest(
        tasks=[project.task(rewards=rewards)],
        algorithm={"groupSize": 4, "groupsPerStep": 2, "maxStaleness": 0, "filterGroups": {}},
        training={"epochs": 2, "learningRate": 1e-3, "schedule": "linear"},
    )
    project.hold_at(3)
    launcher = project.start()
    project.wait_for(lambda: len(project.lines()) == 3)
    launcher.send_signal(signal.SIGTERM)
    project.finish(status=130)
    project.hold_at(None)
    project.train()
    rates = [round(line["learning_rate"] * 12_000) for line in project.lines()]
    assert 4 < len(rates) < 12 and rates == list(range(12, 12 - len(rates), -1))


def test_the_episodes_that_ended_a_job_in_its_first_step_can_be_read(project):
    project.write("code.py", "def broken(completion): raise KeyError('oops')")
    project.manifest(tasks=[project.task(rewards=[{"python": "code.py:broken"}])])
    project.train(status=1)
    shown = project.kuberl("episodes", "run", "--outcome=failed").stdout
    assert "KeyError: 'oops'" in shown and "question number" in shown and not project.journal()
    assert "question number" in project.kuberl("report", "run", "--to=-").stdout


def test_a_write_that_is_refused_for_its_size_ends_the_job_with_the_reason(project):
    project.patch = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))"
    said = project.train(status=1).stderr
    assert "too large for `ulimit -f` (600,000 bytes)" in said and "Restarting" not in said


COUNTING_CHECKS = """
from kuberl.data import inspector, kept
kept.LEAST_BYTES = 1
real = inspector.Inspector.inspect
def counted(*args):
    print(file=open("checked", "a"), flush=True)
    return real(*args)
inspector.Inspector.inspect = counted
"""


def test_rows_are_checked_once_for_a_run_and_its_restart(project):
    project.patch = COUNTING_CHECKS.replace('"checked"', repr(str(checked := project.folder / "checked")))
    project.manifest()
    project.hold_at(1)
    launcher = project.start()
    project.wait_for(project.lines)
    launcher.kill()
    launcher.wait()
    project.hold_at(None)
    project.train()
    assert len(checked.read_text()) == 12 and len(project.lines()) == 3
    assert not any((project.run / ".rows").iterdir())
