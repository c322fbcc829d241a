import contextlib
import dataclasses
import itertools
import json
import random
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest

from kuberl import estimates
from kuberl.episodes import Episode, GroupId
from kuberl.images import hash_of
from kuberl.inspection import comparison
from kuberl.inspection.records import Folder
from kuberl.runs import evaluations, journal
from kuberl.runs.folder import RunFolder
from kuberl.samples import PlacedImage, SampleBuilder
from tests.support import vision
from tests.support.journals import MARKUP, write_evaluated, write_run


def test_pass_at_k_is_the_share_of_all_choices_of_k_that_have_a_pass():
    draw = random.Random(0)
    rows = [[draw.choice([-1, 0, 0.9, 1, 2]) for _ in range(size)] for size in [6] * 20 + [3, 1]]
    for k, found in (by_k := estimates.pass_at_k(rows, 6)).items():
        choices = [list(itertools.combinations(row, int(k))) for row in rows if len(row) >= int(k)]
        assert found == pytest.approx(statistics.mean(statistics.mean(max(c) >= 1 for c in each) for each in choices))
    assert list(by_k) == ["1", "2", "4", "6"] and estimates.pass_at_k([], 4) == {}


@pytest.mark.parametrize(("rows", "tabled"), [(2, 12.706), (3, 4.303), (4, 3.182), (11, 2.228), (101, 1.984)])
def test_the_interval_is_students(rows, tabled):
    low, high = estimates.interval(values := range(rows))
    assert (high - low) / 2 / estimates.standard_error(values) == pytest.approx(tabled, rel=2e-3)


def test_the_interval_covers_the_true_difference_as_often_as_it_says():
    draw, covered = np.random.default_rng(0), 0
    for _ in range(400):
        chances = draw.uniform(0, 0.9, 60)
        a, b = (
            {row: (row, mean) for row, mean in enumerate(draw.binomial(4, chances + gain) / 4)} for gain in (0, 0.1)
        )
        low, high = comparison.paired(a, b)["interval"]
        covered += low <= 0.1 <= high
    assert 0.92 < covered / 400 < 0.98


def test_rows_are_paired_by_what_they_ask_and_not_by_their_place(project):
    a, b = (RunFolder(project.folder / name) for name in "ab")
    write_evaluated(
        project, a, {0: [[1, 1], [0, 0], [1, None], [0, 1], [1, 1]]}, prompts=["p", MARKUP, "r", "r", "gone"]
    )
    secret = "env=[{name: KEY, value: s3cret}]"
    write_evaluated(project, b, {0: [[1, 0], [0, 0], [1, 1], [None, None]]}, secret, prompts=[MARKUP, "p", "r", "r"])
    found = comparison.compare(Folder(a), Folder(b), None, 10)
    held = found["evaluations"]["held"]
    assert held["worse"] == [{"rows": [0, 1], "rewards": [1, 0], "prompt": "p"}]
    assert held["better"] == [{"rows": [1, 0], "rewards": [0, 0.5], "prompt": MARKUP}]
    assert [(each["rows"], each["unpaired_rows"]) for each in held["differences"]] == [(3, 2)]
    text = comparison.text(found, 10)
    assert "may be noise" in text and "1 worse, 1 better, 1 the same" in text and "\x1b" not in text
    assert "env.0.value" in text and "s3cret" not in json.dumps(found)


def test_a_run_is_compared_with_its_own_start(project):
    write_evaluated(project, RunFolder(project.run), {0: [[0]] * 30, 5: [[0]] * 30, 9: [[n % 2] for n in range(30)]})
    text = project.kuberl("compare", "run", "run", "--limit=2").stdout
    assert "0, 5" in text and "B is better than A" in text and "Better, the first 2:" in text
    assert "at steps [0, 5, 9], not 4" in project.kuberl("compare", "run", "run", "--steps", "0", "4", status=2).stderr
    assert "given twice" in project.kuberl("report", "run", "run", status=2).stderr
    assert "up to 20 runs" in project.kuberl("report", *(f"./{n}" for n in range(21)), status=2).stderr


def test_runs_with_nothing_to_pair_say_why(project):
    shutil.copytree(Path(__file__).parent / "data/format-1/run", project.folder / "old")
    for name in "ab":
        write_evaluated(project, RunFolder(project.folder / name), {0: [[1]]}, prompts=[name])
    assert "no row in common" in project.kuberl("compare", "a", "b").stdout
    assert "held is not compared: only B has it" in project.kuberl("compare", "old", "a").stdout
    assert "its episodes were not kept" in project.kuberl("compare", "old", "old").stdout
    assert "no episodes of the same row" in project.kuberl("report", "old", "a", "b", "--to=-").stdout


def test_a_steps_file_keeps_each_task_whole_and_its_images_outlast_pruning(project):
    def episode(task, row, image=b""):
        (tokens := SampleBuilder()).add_given([1] * (row + 1), [PlacedImage(hash_of(image), 0)] if image else [])
        tokens.add_sampled([2], [-1.0], 0)
        made = Episode(GroupId(task, 0, row), 0, [tokens.build()] * 3, [], "stop", row, held_out=True)
        return dataclasses.replace(made, images={hash_of(image): image} if image else {})

    write_run(project, run := RunFolder(project.run), image=vision.drawn(1))
    # The second task is there twice, as when a coordinator dies before it writes the task's line.
    for task, image in (("a", b""), ("b", b""), ("b", shown := vision.drawn(2))):
        with contextlib.closing(evaluations.Writer(run, 2, task)) as writer:
            writer.add([episode(task, row) for row in reversed(range(1, 200))])
            writer.add([episode(task, 0, image)])
            writer.commit({row: str(row) for row in range(200)})
    found = list(evaluations.read(run, 2, evaluations.listing(run, 2)))
    assert [(each.id, each.reward) for each in found] == [
        (f"{task}/0/{row}/0", row) for task in "ab" for row in range(200)
    ]
    assert all([len(sample.token_ids) for sample in each.sequences] == [each.group.row + 2] * 3 for each in found)
    (damaged := run.evaluation_episodes / "step-000000.parquet").write_text("PAR1")
    journal.prune(run, 1)
    assert len(list(run.media.iterdir())) == 2
    damaged.unlink()
    journal.prune(run, 2)
    assert [path.name for path in run.media.iterdir()] == [hash_of(shown)] == list(found[200].sequences[0].media)


CONVERSATION = [
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]},
    {"role": "tool", "content": "42"},
    {"role": "assistant", "content": "It is 42"},
]
COUNTS = """
def counts(messages, completion, solution_str, ending):
    return {"score": len(messages), "last": len(completion), "all": len(solution_str), "cut": ending == "length"}
"""


def test_score_takes_conversations_with_or_without_their_prompt(project):
    project.write("counts.py", COUNTS)
    project.manifest(tasks=[project.task(systemPrompt="Hi", rewards=[{"python": "counts.py:counts", "weight": 2}])])
    prompt = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "question number 0"}]
    lines = [{"row": 0, "messages": [*prompt[skip:], *CONVERSATION], "ending": "length"} for skip in range(3)]
    project.rows("said.jsonl", lines)
    scores = {"counts": 5, "counts/last": 8, "counts/all": 12, "counts/cut": 1}
    found = list(map(json.loads, project.kuberl("score", "job.yaml", "said.jsonl").stdout.splitlines()))
    assert found == [{"row": 0, "reward": 10, "status": "ok", "scores": scores}] * 3
    project.rows("said.jsonl", [{"row": 0, "messages": prompt}, lines[0]])
    result = project.kuberl("score", "job.yaml", "said.jsonl")
    assert [json.loads(line)["status"] for line in result.stdout.splitlines()] == ["error", "ok"]
    assert "said.jsonl:1: the assistant has no turn" in result.stderr
    for change, message in (
        ({"messages": [{"content": "x"}]}, "'messages': message 0 needs a role"),
        ({"task": "other"}, "'task': only episodes of the training task letters"),
    ):
        project.rows("said.jsonl", [lines[0], lines[0] | change])
        assert f"said.jsonl:2: field {message}" in project.kuberl("score", "job.yaml", "said.jsonl", status=2).stderr


def test_a_reply_that_was_cut_off_in_its_reasoning_is_scored_as_in_training(project):
    project.manifest(tasks=[project.task(rewards=[{"builtin": "exact"}])])
    line = {"row": 5, "messages": [{"role": "assistant", "content": "5"}]}
    project.rows("said.jsonl", [line, line | {"in_reasoning": True}])
    found = project.kuberl("score", "job.yaml", "said.jsonl").stdout.splitlines()
    assert [json.loads(each)["reward"] for each in found] == [1, 0]
