from pathlib import Path

import pytest

from kuberl.errors import InputError
from kuberl.spec import document, manifest
from kuberl.verl import script
from kuberl.verl.convert import convert

SCRIPT = Path(__file__).parent / "data/verl/run_gsm8k.sh"


def converted(*overrides, path=SCRIPT):
    text, notes = convert(path, [each.replace("A.", "actor_rollout_ref.") for each in overrides])
    return document.parse(text)[0]["spec"], notes


def test_a_launch_script_keeps_its_meaning_and_is_not_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, notes = convert(SCRIPT, [])
    assert not list(tmp_path.iterdir())
    (tmp_path / "job.yaml").write_text(text)
    spec = (job := manifest.read(tmp_path / "job.yaml")).spec
    algorithm, (task,) = spec.algorithm, spec.tasks
    assert (job.metadata.name, spec.model.name) == ("qwen2-5-7b-gsm8k", "Qwen/Qwen2.5-7B-Instruct")
    assert (algorithm.name, algorithm.max_staleness, algorithm.kl_coefficient) == ("grpo", 0, 0.001)
    assert (algorithm.groups_per_step, algorithm.group_size, algorithm.mini_batches) == (1024, 5, 4)
    assert (spec.training.epochs, spec.training.weight_decay, spec.sampling.max_new_tokens) == (15, 0.01, 1024)
    assert (task.data.path, task.data.max_prompt_tokens, task.data.overlong) == ("./gsm8k/train.parquet", 512, "skip")
    assert (task.rewards[0].python, task.rewards[0].args) == ("reward.py:compute_score", {"tidiness": 0.2})
    assert (spec.evaluation.every_steps, spec.evaluation.tasks[0].data.path) == (5, "./gsm8k/test.parquet")
    assert (spec.trainer.gpus, spec.rollout.replicas, spec.rollout.gpus, spec.checkpoint.every_steps) == (4, 2, 2, 20)
    dropped = "truncation use_remove_padding ppo_micro_batch_size_per_gpu param_offload name gpu_memory_utilization"
    assert {line.rpartition(".")[2] for line in notes.splitlines() if line.startswith("  ")} == set(dropped.split())


@pytest.mark.parametrize(
    ("overrides", "section", "expected"),
    [
        ("algorithm.norm_adv_by_std_in_grpo=false", "algorithm", {"name": "dr-grpo", "lossAggregation": "token-mean"}),
        (
            "A.actor.policy_loss.loss_mode=gspo",
            "algorithm",
            {"name": "gspo", "clipLow": 0.2, "lossAggregation": "token-mean"},
        ),
        ("A.actor.clip_ratio_high=0.28 A.actor.clip_ratio_c=10", "algorithm", {"clipHigh": 0.28, "dualClip": 10}),
        (
            "A.actor.ppo_mini_batch_size=1024 A.actor.clip_ratio_high=0.28",
            "algorithm",
            {"miniBatches": 1, "clipHigh": None},
        ),
        ("A.actor.clip_ratio=0.1 A.actor.clip_ratio_low=null", "algorithm", {"clipLow": 0.1, "clipHigh": 0.2}),
        ("A.actor.use_kl_loss=False", "algorithm", {"klCoefficient": None}),
        (
            "algorithm.adv_estimator=gae A.rollout.n=1 trainer.critic_warmup=3 algorithm.lam=0.95 critic.optim.lr=2e-5",
            "algorithm",
            {"name": "ppo", "critic": {"learningRate": 2e-5, "warmupSteps": 2, "gamma": 1, "lambda": 0.95}},
        ),
        (
            "+algorithm.filter_groups={enable:true,metric:acc,max_num_gen_batches:10} +data.gen_batch_size=3072",
            "algorithm",
            {"filterGroups": {"metric": "compute_score/acc", "maxAttempts": 30}},
        ),
        (
            "reward_model.reward_manager=dapo +reward_model.overlong_buffer={enable:true,len:256,penalty_factor:1.0}",
            "algorithm",
            {"overlongBuffer": {"length": 256, "penalty": 1}},
        ),
        (
            "+reward_model.overlong_buffer={enable:true,len:256,penalty_factor:1.0}",
            "algorithm",
            {"overlongBuffer": None},
        ),
        (
            "trainer.total_training_steps=200 A.actor.optim.lr_warmup_steps_ratio=0.1 A.actor.grad_clip=0.5",
            "training",
            {"steps": 200, "epochs": None, "warmupSteps": 20, "maxGradNorm": 0.5},
        ),
        ("A.model.lora_rank=32", "model", {"lora": {"rank": 32, "alpha": 16}}),
        (
            "+data.apply_chat_template_kwargs.enable_thinking=False",
            "model",
            {"templateArgs": {"enable_thinking": False}},
        ),
        (
            "A.rollout.val_kwargs.temperature=0.6 A.rollout.val_kwargs.n=4",
            "evaluation",
            {"temperature": 0.6, "samples": 4},
        ),
        (
            "A.actor.megatron.router_replay.mode=R3 A.rollout.enable_rollout_routing_replay=True",
            "algorithm",
            {"routerReplay": True},
        ),
        ("trainer.nnodes=4", "rollout", {"replicas": 8, "gpus": 2}),
        (
            "trainer.logger=[wandb,tensorboard]",
            "tracking",
            {"tensorboard": True, "wandb": {"project": "verl_examples"}},
        ),
    ],
)
def test_what_keys_become(overrides, section, expected):
    found = converted(*overrides.split())[0][section]
    assert {key: found.get(key) for key in expected} == expected


def test_all_that_would_change_the_meaning_is_refused_at_once():
    keys = [
        "algorithm.use_kl_in_reward=True",
        "algorithm.adv_estimator=remax",
        "A.rollout.top_p=0.9",
        "A.rollout.multi_turn.enable=True",
        "A.actor.ppo_epochs=2",
        "A.actor.router_replay.mode=R2",
        "A.actor.kl_loss_type=mse",
        "A.actor.ppo_mini_batch_size=300",
        "A.actor.optim.lr=fast",
        "data.train_batch_size=0",
        "+A.ref.model.path=org/other",
        "data.video_key=clips",
        "data.max_prompt_length=${data.not_given}",
        "+algorithm.something_new=1",
    ]
    with pytest.raises(InputError) as caught:
        converted(*keys)
    named = {line.split(": ")[1].partition("=")[0] for line in str(caught.value).splitlines()[1:]}
    assert named == {key.lstrip("+").replace("A.", "actor_rollout_ref.").partition("=")[0] for key in keys}


def test_the_tower_learns_as_it_would_in_verl():
    keys = ["data.image_key=images", "+data.mm_processor_kwargs.max_pixels=512"]
    model = converted(*keys)[0]["model"]
    assert (model["trainVision"], model["processorArgs"]) == (True, {"max_pixels": 512})
    assert not converted(*keys, "A.actor.freeze_vision_tower=true")[0]["model"].get("trainVision")


@pytest.mark.parametrize("key", ["critic.grad_clip=0.1", "critic.optim.optimizer=SGD", "+critic.optim.momentum=0.9"])
def test_a_critic_that_learns_otherwise_than_the_actor_is_refused(key):
    with pytest.raises(InputError, match=key.lstrip("+").partition("=")[0]):
        converted("algorithm.adv_estimator=gae", key)


def test_what_is_not_followed_is_noted(tmp_path):
    (path := tmp_path / "run.sh").write_text("source env.sh\ncd work\n" + SCRIPT.read_text())
    notes = converted("A.model.path=org/model", path=path)[1]
    assert "run.sh:1: the sourced file was not read" in notes and "run.sh:2: the script changes folder" in notes


def test_main_dapo_has_its_own_reward_manager(tmp_path):
    (path := tmp_path / "run.sh").write_text(SCRIPT.read_text().replace("main_ppo", "main_dapo"))
    buffer = "reward_model.overlong_buffer={enable:true,len:256,penalty_factor:1.0}"
    assert converted(buffer, path=path)[0]["algorithm"]["overlongBuffer"] == {"length": 256, "penalty": 1}
    with pytest.raises(InputError, match=r"max_resp_len=99: the buffer ends at data\.max_response_length"):
        converted(buffer, "+reward_model.reward_kwargs.max_resp_len=99", path=path)


def test_a_yaml_config(tmp_path):
    (path := tmp_path / "config.yaml").write_text(
        "defaults: [ppo_trainer, _self_]\n"
        "data: {train_files: [a/train.parquet, b/train.parquet], train_batch_size: 64}\n"
        "algorithm: {adv_estimator: rloo}\n"
        "actor_rollout_ref:\n"
        "  model: {path: org/model}\n"
        "  actor: {ppo_mini_batch_size: '${data.train_batch_size}'}\n"
        "  rollout: {n: 4, top_k: 50}\n"
    )
    with pytest.raises(InputError, match=r"config.yaml:7: actor_rollout_ref.rollout.top_k=50"):
        converted(path=path)
    with pytest.raises(InputError, match=r"custom_reward_function\.path: is not given, .*/gsm8k\.py"):
        converted("~A.rollout.top_k", path=path)
    spec, _ = converted("~A.rollout.top_k", "custom_reward_function.path=gsm8k.py", path=path)
    assert ([task["name"] for task in spec["tasks"]], spec["algorithm"]["miniBatches"]) == (["a-train", "b-train"], 1)


@pytest.mark.parametrize(
    ("before", "word", "expected"),
    [
        ('a=1; export b="$a $a"', '"x${b}y"', "x1 1y"),
        ("a=2\na=$((a * ($a + 1)))", "$a", "6"),
        ("", "${UNSET:-$HOME/m}", "/home/ann/m"),
        ("a=x", "'$a'\\ \"\\$a\"", "$a $a"),
        ("", "[a,'b']", "[a,b]"),
        ("a=$(touch it)", "$a", None),
        ("a=1\nif true; then a=2; fi", "$a", None),
        ("a=1\n[ -f x ] && a=2", "$a", None),
        ("for a in 1 2; do :; done", "$a", None),
        ("source other.sh", "${a:-1}", None),
        ("", "$UNSET", None),
    ],
)
def test_a_word_is_what_the_shell_would_make_of_it_or_unknown(before, word, expected):
    found, _ = script.training_command(
        "run.sh", f"{before}\npython main_ppo.py data.x={word}\n", {"HOME": "/home/ann"}
    )[-1]
    assert (None if script.unknown_part(found) else found.removeprefix("data.x=")) == expected


def test_what_only_running_could_tell_is_named_and_can_be_given(tmp_path):
    (path := tmp_path / "run.sh").write_text(SCRIPT.read_text().replace("$((256 * 4))", "$(cat length)"))
    with pytest.raises(InputError, match=r"run.sh:20: data.max_response_length: only running .* \$\(cat length\)"):
        converted(path=path)
    assert converted("data.max_response_length=9", path=path)[0]["sampling"]["maxNewTokens"] == 9


def test_the_actors_layout_is_kept_as_far_as_the_trainers_ranks_allow():
    sizes = {"tensor_model": 2, "expert_model": 32, "context": 2, "pipeline_model": 4}
    keys = [f"A.{role}.megatron.{key}_parallel_size={n}" for key, n in sizes.items() for role in ("actor", "ref")]
    spec, notes = converted(*keys, "trainer.nnodes=4")
    assert spec["trainer"] == {"replicas": 2, "gpus": 8, "parallelism": {"tensor": 2, "context": 2, "expert": 16}}
    assert all(words in notes for words in ("expert is 16, not 32", "no pipeline", "have the actor's layout"))
    spec, _ = converted(
        "A.actor.ulysses_sequence_parallel_size=4", "A.actor.fsdp_config.fsdp_size=8", "trainer.nnodes=4"
    )
    assert spec["trainer"]["parallelism"] == {"replicate": 2, "context": 4}
