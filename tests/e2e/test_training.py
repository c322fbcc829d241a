"""One real job, run once, and then looked at from many sides."""

import contextlib
import json
import os
import pty
import statistics
import threading

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import audit, tiny
from tests.support.jobs import Project

STEPS = 12


@pytest.fixture(scope="module")
def done(tmp_path_factory, tiny_model):
    project = Project(tmp_path_factory.mktemp("job"), tiny_model)
    project.manifest(
        tasks=[project.task(weight=3), project.task("other", prefill="Well,", systemPrompt="Be brief.")],
        evaluation={"tasks": [project.task("held-out")], "everySteps": 5, "temperature": 0.7, "samples": 4},
        algorithm={"groupSize": 8, "groupsPerStep": 4, "maxStaleness": 0},
        training={"steps": STEPS, "learningRate": 5e-3, "schedule": "cosine", "warmupSteps": 2, "weightDecay": 0.1},
        checkpoint={"everySteps": 1},
        trainer={"processes": 2},
        rollout={"replicas": 2},
    )
    project.result = project.train()
    return project


def test_it_learns(done):
    evaluations = done.lines("evaluations.jsonl")
    assert [(line["step"], line["task"], line["episodes"]) for line in evaluations] == [
        (n, "held-out", 48) for n in (0, 5, 10, 12)
    ]
    assert evaluations[-1]["reward_mean"] > evaluations[0]["reward_mean"] + 0.25


def test_every_sampled_token_has_its_versions_log_probability(done):
    audit.assert_sampler_is_exact(done)


def test_the_model_is_what_plain_adamw_makes_of_the_journal(done):
    audit.assert_trained_as_journalled(done)


def test_the_metrics_agree_with_the_journal(done):
    for (step, rows), line in zip(done.journal().items(), done.lines(), strict=True):
        assert (line["step"], line["staleness_max"], line["episodes"]) == (step, 0, 32)
        assert line["reward_mean"] == pytest.approx(statistics.mean(row["reward"] for row in rows))
        assert line["sampled_tokens"] == sum(sum(row["loss_mask"]) for row in rows)
        assert line["prompt_tokens"] + line["sampled_tokens"] == sum(len(row["token_ids"]) for row in rows)
        assert line["logprob_gap"] < 1e-4 < line["entropy"]
        assert line["sync_bytes"] == 4 * tiny.plain(done.model).num_parameters()
        assert line["scores"].keys() == {"letters", "letters/chars"}
        assert sum(row["task"] == "letters" for row in rows) == 24


def test_only_the_reply_bears_loss(done):
    tokenizer = AutoTokenizer.from_pretrained(done.run / "model")
    for row in done.journal()[1]:
        *asked, reply = json.loads(row["messages"])
        prefill, start = "Well," * (row["task"] == "other"), row["loss_mask"].index(True)
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False) + prefill
        assert tokenizer.decode(row["token_ids"][:start]) == prompt
        assert all(row["loss_mask"][start:])
        assert reply["content"] == prefill + tokenizer.decode(row["token_ids"][start:], skip_special_tokens=True)
        assert (row["ending"] == "stop") == (row["token_ids"][-1] in (0, tiny.END_OF_TURN))


def test_both_replicas_were_in_the_collective(done):
    assert f"version {STEPS} went to 2 replicas by gloo" in done.log("broadcast-0")


def test_what_the_user_is_shown(done):
    first, *_, last = done.lines("evaluations.jsonl")
    before, after = (
        f"{each['reward_mean']:.3f} ± {each['reward_stderr']:.3f}, pass@4 {each['pass_at_k']['4']:.3f}"
        for each in (first, last)
    )
    assert f"held-out: {before} at step 0 -> {after} at step 12" in done.result.stdout
    assert "Model: run/model" in done.result.stdout
    assert sum(line.startswith("step ") and "tokens/s" in line for line in done.result.stderr.splitlines()) == STEPS
    assert "\x1b" not in done.result.stderr and "Traceback" not in done.logs()
    assert json.loads((done.run / "run.json").read_text())["state"] == "complete"
    assert done.pids() == {}


def test_a_complete_run_is_left_as_it_is(done):
    assert done.train().stdout == done.result.stdout
    assert "spec.sampling.temperature: 0.7 -> 1.0" in done.train("sampling.temperature=1", status=2).stderr


def test_export(done):
    assert "it has 1, 2, 3" in done.kuberl("export", "run", "--step=99", "--to=out", status=2).stderr
    assert "is in use" in done.kuberl("export", "run", "--to=run", status=2).stderr
    done.kuberl("export", "run", "--step=3", "--to=out")
    model, row = tiny.plain(done.folder / "out"), done.journal()[4][0]
    mask = torch.tensor(row["loss_mask"])
    torch.testing.assert_close(
        tiny.logprobs(model, row["token_ids"], 0.7)[mask], torch.tensor(row["logprobs"])[mask], atol=1e-4, rtol=0
    )
    assert tiny.END_OF_TURN in model.generation_config.eos_token_id


def test_eval_of_the_final_model_repeats_the_last_evaluation(done):
    result = done.kuberl("eval", "job.yaml", "--set=model.name=run/model", "--set=rollout.replicas=1")
    assert json.loads(result.stdout)["reward_mean"] == pytest.approx(
        done.lines("evaluations.jsonl")[-1]["reward_mean"], abs=0.03
    )


def test_a_terminal_gets_a_live_display(project):
    screen, terminal = pty.openpty()
    shown = bytearray()

    def read():
        with contextlib.suppress(OSError):
            while data := os.read(screen, 4096):
                shown.extend(data)

    threading.Thread(target=read, daemon=True).start()
    project.hold_at(2)
    project.start("broadcast.transport=stream", stderr=os.ttyname(terminal))
    project.wait_for(lambda: b"step 2/3  reward" in shown)
    project.hold_at(None)
    project.finish()
    os.close(terminal)
    assert b"\x1b[2K" in shown and b"tokens/s" in shown
    assert "went to 1 replicas by stream" in project.log("broadcast-0")


def test_in_bfloat16_at_a_usual_rate_only_a_small_part_of_the_weights_travels(project):
    project.manifest(trainer={"processes": 2}, training={"steps": 4, "learningRate": 1e-6})
    project.train("model.dtype=bfloat16")
    whole = 2 * tiny.plain(project.model).num_parameters()
    assert all(0 < line["sync_bytes"] < whole / 15 and line["logprob_gap"] < 0.05 for line in project.lines())
