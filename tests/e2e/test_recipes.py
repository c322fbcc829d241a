"""Each algorithm, as a whole job."""

import json
import statistics
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support import audit, templates, tiny

OWN = Path(__file__).parents[2] / "examples/custom-algorithm/algorithm.py"


def learn(project, *settings, steps=12):
    project.manifest(
        algorithm={"groupSize": 8, "groupsPerStep": 4, "maxStaleness": 0},
        sampling={"temperature": 0.7, "maxNewTokens": 5},
        training={"steps": steps, "learningRate": 5e-3},
    )
    project.train(*settings)
    assert_reward_rose(project)


def assert_reward_rose(project):
    rewards = [line["scores"]["letters"] for line in project.lines()]
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:2]) + 0.15, rewards


@pytest.mark.parametrize(
    "settings",
    [
        "name=dr-grpo klCoefficient=0.001 entropyCoefficient=0.001",
        pytest.param("name=rloo", marks=pytest.mark.exhaustive),
        "name=reinforce++",
        "name=gspo miniBatches=2",
        pytest.param("name=cispo miniBatches=2", marks=pytest.mark.exhaustive),
        f"advantage.python={OWN}:by_rank loss.python={OWN}:soft_gate loss.args.sharpness=1 miniBatches=2",
    ],
    ids=lambda settings: settings.split()[0].replace(str(OWN), ""),
)
def test_it_raises_the_reward(project, settings):
    learn(project, *(f"algorithm.{each}" for each in settings.split()))


def test_dapo_trains_only_groups_that_differ_and_shapes_long_replies(project):
    project.write("parity.py", "def odd(answer, completion):\n    return answer % 2 * sum(completion.encode())\n")
    learn(
        project,
        "tasks.0.rewards.1={python: 'parity.py:odd', weight: 0}",
        "algorithm={name: dapo, groupSize: 8, groupsPerStep: 4, miniBatches: 2, maxStaleness: 1}",
        "algorithm.filterGroups.metric=odd",
        "algorithm.overlongBuffer={length: 2, penalty: 0.02}",
        "training.learningRate=2e-3",
        steps=11,
    )
    for rows, line in zip(project.journal().values(), project.lines(), strict=True):
        trained = [row for row in rows if row["outcome"] == "trained"]
        assert len(trained) == 32 and all(row["row"] % 2 for row in trained)
        assert line["filtered_episodes"] == len(rows) - 32
        for row in rows:
            penalty = 0.01 * max(sum(row["loss_mask"]) - 3, 0)
            assert row["reward"] == pytest.approx(dict(row["scores"])["letters"] - penalty)
    assert sum(line["filtered_episodes"] for line in project.lines()) > 100


def test_filtering_that_finds_nothing_fails_the_job_with_the_reason(project):
    error = project.train(
        "algorithm.name=dapo", "algorithm.overlongBuffer.penalty=0", "tasks.0.rewards=[{builtin: exact}]", status=1
    )
    assert "only 0 of 20 groups" in error.stderr and "too hard or too easy" in error.stderr


def test_ppo_raises_the_reward_and_its_critic_is_saved_and_replayed(project):
    critic = "algorithm.critic={learningRate: 2e-3, warmupSteps: 2, lambda: 0.95}"
    settings = ("algorithm.name=ppo", critic, "trainer.processes=2", "checkpoint.everySteps=2")
    learn(project, *settings, steps=14)
    lines, models = project.lines(), audit.versions(project)
    assert [line["grad_norm"] > 0 for line in lines[:4]] == [False, False, True, True]
    assert all(map(torch.equal, models[0].parameters(), models[2].parameters()))
    assert lines[0]["value_mean"] == 0 and abs(lines[-1]["value_mean"] - lines[-1]["reward_mean"]) < 0.2
    # Steps 15 and 16 start from a checkpoint here, and from step 0 in the replay.
    project.train(*settings, "training.steps=16")
    audit.assert_replay_gives_the_same_bits(project)


def test_lora_raises_the_reward_saves_only_adapters_and_serves_them(project):
    targets = "model.lora={rank: 4, alpha: 16, targets: [v_proj, o_proj, up_proj, down_proj]}"
    learn(project, targets, "checkpoint.everySteps=1", "trainer.processes=2", steps=16)
    audit.assert_sampler_is_exact(project)
    before, after = (load_file(folder / "model.safetensors") for folder in (project.model, project.run / "model"))
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys() and changed == {"v_proj", "o_proj", "up_proj", "down_proj"}
    saved = torch.distributed.checkpoint.FileSystemReader(project.run / "checkpoints/step-000016").read_metadata()
    names = saved.state_dict_metadata.keys() - {"reward_kl_scale"}
    assert len(names) == 3 * 16 and all(".lora_" in name for name in names)
    assert (
        "did you mean 'q_proj'?"
        in project.kuberl("check", "job.yaml", "--set=model.lora.targets=[qproj]", status=2).stderr
    )


def test_sft_lowers_its_loss_and_rl_goes_on_from_it(project):
    def turn(role, content):
        return {"role": role, "content": content}

    talks = [
        [turn("user", f"{n}?"), turn("assistant", "ab"), turn("user", "So?"), turn("assistant", "b A")]
        for n in range(8)
    ]
    project.rows("talks.jsonl", [{"messages": messages} for messages in talks])
    sft = ("algorithm={name: sft, groupsPerStep: 4}", "sampling=null", "training={epochs: 4, learningRate: 5e-3}")
    project.run = project.folder / "sft"
    template = project.write("chat.jinja", tiny.CHATML)
    project.train(*sft, "tasks=[{name: talks, data: {path: talks.jsonl}}]", "model.chatTemplate=chat.jinja")
    template.unlink()  # the runs that go on from this one must not need it
    losses, tokenizer = [line["loss"] for line in project.lines()], AutoTokenizer.from_pretrained(project.model)
    assert len(losses) == 8 and losses[-1] < losses[0] / 2
    assert {path.stem for path in project.run.glob("logs/*")} == {"coordinator-0", "trainer-0"}
    for row in project.journal()[1]:
        assert tokenizer.decode(torch.tensor(row["token_ids"])[row["loss_mask"]]) == "ab<|im_end|>b A<|im_end|>"
        assert (
            tokenizer.apply_chat_template(talks[row["row"]], tokenize=False)
            == tokenizer.decode(row["token_ids"]) + "\n"
        )

    # It is evaluated on replicas, but trains without them.
    evaluation = f"evaluation={json.dumps({'everySteps': 4, 'tasks': [project.task()]})}"
    project.run = project.folder / "evaluated"
    project.train(*sft, "sampling.maxNewTokens=8", "tasks=[{name: talks, data: {path: talks.jsonl}}]", evaluation)
    assert [line["loss"] for line in project.lines()] == losses
    assert [line["step"] for line in project.lines("evaluations.jsonl")] == [0, 4, 8]
    last = project.lines("evaluations.jsonl")[-1]["reward_mean"]
    alone = project.kuberl("eval", "job.yaml", "--set=model.from.run=./sft", f"--set={evaluation}")
    assert json.loads(alone.stdout)["reward_mean"] == last

    project.run, project.model = project.folder / "run", project.folder / "sft/model"
    project.train("model.from.run=sft", "checkpoint.everySteps=1")
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)
    (project.folder / "sft").rename(project.folder / "gone")
    project.train("model.from.run=sft", "training.steps=4")
    audit.assert_replay_gives_the_same_bits(project)


def test_a_branch_takes_the_optimiser_and_the_journal_and_leaves_its_source_alone(project):
    project.run = project.folder / "trunk"
    project.train("training={epochs: 1, learningRate: 1e-3}", "checkpoint.everySteps=3")
    trunk, project.run = project.journal(), project.folder / "run"
    branch = ("model.from={run: trunk, step: 3, restore: all}", "training={epochs: 1, learningRate: 3e-3}")
    assert "it has 3, 6" in project.train(*branch, "model.from.step=2", status=2).stderr
    assert "other tasks or rows" in project.train(*branch, "tasks.0.data.limit=11", status=2).stderr
    project.train(*branch)
    assert [line["learning_rate"] for line in project.lines()] == [1e-3] * 3 + [3e-3] * 3
    assert all(project.journal()[step] == trunk[step] for step in (1, 2, 3)) and project.journal()[6] != trunk[6]
    audit.assert_each_row_once(project, rows=12, epochs=1, group_size=4)
    audit.assert_trained_as_journalled(project)
    project.run = project.folder / "trunk"
    assert project.journal() == trunk


def test_a_reward_model_scores_each_sample_on_its_own_messages_under_its_own_template(project):
    folder = tiny.save(project.folder / "judge", "qwen2", seed=5, chat=templates.STYLES["llama3"])
    torch.manual_seed(0)
    judge = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).eval()
    judge.save_pretrained(folder)
    chats = [
        [
            {"role": "system", "content": "Be brief." * (n % 3 + 1)},
            {"role": "user", "content": f"question {n}" + "!" * 3 * n},
        ]
        for n in range(12)
    ]
    project.rows("train.jsonl", [{"prompt": chat} for chat in chats])
    project.train(
        "tasks.0.rewards=[{model: judge}]",
        "algorithm={groupSize: 5, groupsPerStep: 4}",
        "training.maxTokensPerMicroBatch=70",
    )
    theirs, ours = AutoTokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(project.model)
    rows = [row for step in project.journal().values() for row in step]
    assert len({row["reward"] for row in rows}) == len(rows) == 60
    for row in rows:
        start = row["loss_mask"].index(True)
        assert ours.decode(row["token_ids"][:start]) == ours.apply_chat_template(
            chats[row["row"]], add_generation_prompt=True, tokenize=False
        )
        reply = {"role": "assistant", "content": ours.decode(row["token_ids"][start:], skip_special_tokens=True)}
        inputs = theirs.apply_chat_template([*chats[row["row"]], reply], return_tensors="pt")
        assert row["reward"] == pytest.approx(judge(**inputs).logits.item(), abs=1e-4)
    audit.assert_trained_as_journalled(project)
    error = project.kuberl("check", "job.yaml", f"--set=tasks.0.rewards=[{{model: {project.model}}}]", status=2).stderr
    assert "spec.tasks.0.rewards.0.model: " in error and "is not a sequence classifier" in error
