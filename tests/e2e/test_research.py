"""Two runs, and what a researcher then asks of them."""

import json
import math
import os
import signal
import statistics

import peft
import pyarrow.parquet as pq
import pytest
import torch

from tests.support import audit, tiny
from tests.support.jobs import REWARDS, Project

PASSES = "\n\ndef passes(completion):\n    return float(letters(completion)['score'] > 0.3)\n"
KL = {"coefficient": 0.05, "target": 0.001, "horizon": 16}


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny_model):
    """`run` has adapters and an adaptive KL penalty, and loses its trainer on the way. `other` has neither."""
    project = Project(tmp_path_factory.mktemp("research"), tiny_model)
    project.write("rewards.py", REWARDS + PASSES)
    held = [project.task(name, rewards=[{"python": "rewards.py:passes", "timeoutSeconds": 600}]) for name in ("a", "b")]
    project.manifest(
        model={"name": str(tiny_model), "lora": {"rank": 4}},
        tasks=[project.task(data={"path": "train.jsonl", "shuffle": False})],
        evaluation={"tasks": held, "temperature": 1, "samples": 6, "everySteps": 4},
        algorithm={"groupSize": 4, "groupsPerStep": 2, "maxStaleness": 0, "klInReward": KL},
        training={"steps": 7, "learningRate": 2e-2},
        checkpoint={"everySteps": 2},
    )
    project.hold_at(3)
    project.start()
    project.wait_for(lambda: len(project.lines()) == 3)
    os.kill(project.pids()["trainer-0"], signal.SIGKILL)
    project.hold_at(None)
    project.finish()
    project.write("rewards.py", REWARDS + PASSES + "# edited\n")
    changes = ["model.lora=null", "algorithm.klInReward=null", "training.steps=4", "training.learningRate=1e-3"]
    project.kuberl("run", "job.yaml", "--dir=other", *(f"--set={each}" for each in changes))
    yield project
    project.close()


def rewards_by_row(path, task):
    rows = [row for row in pq.read_table(path).to_pylist() if row["task"] == task]
    return [[row["reward"] for row in rows if row["row"] == index] for index in range(12)]


def test_the_kl_controller_survives_a_restart_and_a_replay(project):
    assert "going on from" in project.log("trainer-0") and "replayed step 3" in project.log("trainer-0")
    coefficient = KL["coefficient"]
    for line in project.lines():
        assert line["reward_kl_coefficient"] == pytest.approx(coefficient)
        coefficient *= 1 + min(max(line["reward_kl"] / KL["target"] - 1, -0.2), 0.2) * 8 / KL["horizon"]
    assert project.lines()[0]["reward_kl"] == 0 and project.lines()[-1]["reward_kl"]
    audit.assert_replay_gives_the_same_bits(project)


def test_unshuffled_rows_come_in_the_files_order(project):
    assert [row["row"] for step in project.journal().values() for row in step[::4]] == [*range(12), 0, 1]


def test_an_evaluation_keeps_its_episodes_and_says_how_sure_it_is(project):
    assert [line["step"] for line in project.lines("evaluations.jsonl")] == [0, 0, 4, 4, 7, 7]
    for line in project.lines("evaluations.jsonl"):
        rows = rewards_by_row(path := project.run / f"evaluations/step-{line['step']:06d}.parquet", line["task"])
        assert pq.read_schema(path).names == pq.read_schema(project.run / "journal/step-000001.parquet").names
        assert line["reward_stderr"] == pytest.approx(statistics.stdev(map(statistics.mean, rows)) / math.sqrt(12))
        assert list(line["pass_at_k"]) == ["1", "2", "4", "6"] and {len(row) for row in rows} == {6}
        assert line["pass_at_k"]["1"] == pytest.approx(line["reward_mean"])
        assert line["pass_at_k"]["6"] == pytest.approx(statistics.mean(map(max, rows)))
    shown = project.kuberl("episodes", "run", "--evaluation", "--json", "--task=b", "--row=3", "--limit=7").stdout
    found = [(each["step"], each["episode_id"]) for each in map(json.loads, shown.splitlines())]
    assert found == [*((7, f"b/0/3/{number}") for number in range(6)), (4, "b/0/3/0")]
    assert "evaluated" in (text := project.kuberl("episodes", "run", "--evaluation").stdout) and "⟦" in text
    assert "at steps [0, 4, 7]" in project.kuberl("episodes", "run", "--evaluation", "--step=5", status=2).stderr
    assert "pass@6" in project.kuberl("status", "run").stdout


def test_a_checkpoint_is_evaluated_as_the_run_evaluated_it(project):
    command = ("eval", "job.yaml", "--set=model.from={run: ./run, step: 4}", "--dir=kept")
    printed = list(map(json.loads, project.kuberl(*command).stdout.splitlines()))
    assert printed == project.lines("../kept/evaluations.jsonl") and not (project.folder / "kept/base").exists()
    compared = json.loads(project.kuberl("compare", "run", "kept", "--steps", "4", "0", "--json").stdout)
    for each in compared["evaluations"].values():
        assert (each["differences"][0]["rows"], each["better"], each["worse"]) == (12, [], [])
    assert "is in use" in project.kuberl(*command, status=2).stderr
    assert "choose another folder" in project.kuberl("run", "job.yaml", "--dir=kept", status=2).stderr


def test_two_runs_are_compared(project):
    found = json.loads(project.kuberl("compare", "other", "run", "--json", "--limit=0").stdout)
    assert found["settings"]["training.learningRate"] == [1e-3, 2e-2] and found["settings"]["model.lora.rank"] == [
        None,
        4,
    ]
    assert list(found["code"]) == ["rewards.py"] and found["code"]["rewards.py"].endswith("-# edited")
    evaluation = found["evaluations"]["a"]
    assert [each["steps"] for each in evaluation["differences"]] == [[0, 0], [4, 4], [4, 7]]
    a, b = (
        list(map(statistics.mean, rewards_by_row(project.folder / path, "a")))
        for path in ("other/evaluations/step-000004.parquet", "run/evaluations/step-000007.parquet")
    )
    assert evaluation["differences"][-1]["difference"] == pytest.approx(statistics.mean(b) - statistics.mean(a))
    for name, sign in (("better", 1), ("worse", -1)):
        assert {row["rows"][0] for row in evaluation[name]} == {n for n in range(12) if sign * (b[n] - a[n]) > 1e-9}
        assert all(row["prompt"].startswith(f"question number {row['rows'][0]}") for row in evaluation[name])
    assert evaluation["better"] or evaluation["worse"]
    assert "training.steps: 4 -> 7" in project.kuberl("compare", "other", "run").stdout
    assert "Evaluation: a" in project.kuberl("report", "run", "--to=-", "other").stdout


def test_the_journals_conversations_are_scored_again(project):
    project.write("again.jsonl", shown := project.kuberl("episodes", "run", "--json", "--limit=0").stdout)
    scored = project.kuberl("score", "job.yaml", "again.jsonl").stdout
    for episode, line in zip(*(map(json.loads, text.splitlines()) for text in (shown, scored)), strict=True):
        assert (line["reward"], line["scores"]) == (episode["reward"], episode["scores"])


def test_peft_loads_the_exported_adapter(project):
    project.kuberl("export", "run", "--adapter", "--to=adapter")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(project.folder / "adapter")
    found, merged, first = (
        tiny.logprobs(model, range(20), 1)
        for model in (adapted, *map(tiny.plain, (project.run / "model", project.model)))
    )
    torch.testing.assert_close(found, merged, atol=1e-4, rtol=0)
    assert (found - first).abs().max() > 0.1
    assert "without model.lora" in project.kuberl("export", "other", "--adapter", "--to=none", status=2).stderr
