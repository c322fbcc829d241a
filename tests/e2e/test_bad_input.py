import json
import shutil

import pytest


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.learning_rte=1e-6", "did you mean 'learningRate'?"),
        ("tasks.0.rewards.0.python=rewards.py:leters", "job.yaml: spec.tasks.0.rewards.0.python: "),
        (
            "tasks.0={name: t, data: {path: labels.jsonl}, rewards: [{builtin: math}]}",
            "labels.jsonl:2: field 'answer': the math",
        ),
    ],
)
def test_bad_input_exits_2_before_anything_starts(project, override, message):
    project.rows(
        "labels.jsonl", [{"prompt": "a", "answer": "\\frac{1}{2}"}, {"prompt": "b", "answer": "so \x1b[2J ####"}]
    )
    result = project.train(override, status=2)
    assert message in result.stderr
    assert "Traceback" not in result.stderr and "\x1b" not in result.stderr
    assert result.stdout == "" and not project.run.exists()


def test_a_service_that_fails_at_start_shows_its_own_error(project):
    broken = shutil.copytree(project.model, project.folder / "broken")
    (broken / "model.safetensors").write_bytes((broken / "model.safetensors").read_bytes()[:5000])
    assert (
        "cannot load the weights of" in project.kuberl("check", "job.yaml", "--set=model.name=broken", status=2).stderr
    )
    (broken / "model.safetensors").unlink()
    result = project.train("model.name=broken", status=2)
    assert "cannot load the weights of" in result.stderr and "Traceback" not in result.stderr
    assert json.loads((project.run / "run.json").read_text())["state"] == "failed"
    assert project.pids() == {}


def test_failed_episodes_are_left_out_until_there_are_too_many(project):
    project.write(
        "flaky.py",
        "import pathlib\n"
        "def reward(answer, completion):\n"
        "    metrics = pathlib.Path(__file__).parent / 'run/metrics.jsonl'\n"
        "    if answer == 3 or (metrics.exists() and len(metrics.read_text().splitlines()) >= 6):\n"
        "        raise KeyError('no such judge')\n"
        "    return len(completion)\n",
    )
    result = project.train(
        "tasks.0.rewards.0.python=flaky.py:reward", "training.steps=9", "training.maxFailedFraction=0.6", status=1
    )
    assert "over training.maxFailedFraction (0.6)" in result.stderr
    assert "train.jsonl:4: reward reward raised" in result.stderr and 'flaky.py", line 5' in result.stderr
    rows = [row for step in project.journal().values() for row in step]
    assert {(row["row"], row["reward"], row["advantage"]) for row in rows if row["outcome"] == "failed"} == {
        (3, None, None)
    }
    assert [line["episodes"] for line in project.lines()] == [8] * 6


def test_check_prints_rows_as_they_were_understood(project):
    result = project.kuberl("check", "job.yaml", "--rows", "--set=tasks.0.data.limit=2")
    assert json.loads(result.stdout.splitlines()[1]) == {
        "task": "letters",
        "row": 1,
        "messages": [{"role": "user", "content": "question number 1?"}],
        "answer": 1,
    }
    assert "task letters: 2 rows" in result.stderr


def test_score(project):
    replies = [(7, "7"), (7, "8"), (2, "$9^{9^{9^{9}}}$"), (2, "It is 2.")]
    project.rows("replies.jsonl", [{"row": row, "completion": text} for row, text in replies])
    command = ("score", "job.yaml", "replies.jsonl", "--set=tasks.0.rewards=[{builtin: math, timeoutSeconds: 2}]")
    assert [tuple(json.loads(line).values())[:3] for line in project.kuberl(*command).stdout.splitlines()] == [
        (7, 1, "ok"),
        (7, 0, "ok"),
        (2, 0, "timeout"),
        (2, 1, "ok"),
    ]
    project.rows("replies.jsonl", [{"row": 12, "completion": ""}])
    assert "replies.jsonl:1: field 'row': should be an index from 0 to 11" in project.kuberl(*command, status=2).stderr
