from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kuberl.errors import InputError
from kuberl.spec import document, manifest
from kuberl.verl import scorer, script
from kuberl.verl.convert import convert

SCRIPT = Path(__file__).parent / "data/verl/run_gsm8k.sh"
LOSS = "distillation.distillation_loss"
DISTILL = f"distillation.enabled=True {LOSS}.loss_mode=k1 {LOSS}.use_policy_gradient=True"
DISTILL += " distillation.teacher_models.teacher_model.model_path=org/large"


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
        (
            "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive algorithm.kl_ctrl.kl_coef=0.02",
            "algorithm",
            {"klInReward": {"coefficient": 0.02, "target": 0.1, "horizon": 10000}},
        ),
        (
            "A.actor.policy_loss.loss_mode=sapo A.actor.tau_neg=2",
            "algorithm",
            {"loss": {"python": "kuberl.verl.functions:sapo", "args": {"tau_pos": 1, "tau_neg": 2}}},
        ),
        (
            "algorithm.adv_estimator=reinforce_plus_plus_baseline",
            "algorithm",
            {"name": "reinforce++", "advantage": {"python": "kuberl.verl.functions:baseline"}},
        ),
        ("A.actor.policy_loss.loss_mode=cispo A.actor.clip_ratio_low=10", "algorithm", {"name": "cispo", "clipLow": 1}),
        (f"{DISTILL} {LOSS}.use_task_rewards=False", "algorithm", {"name": "distill", "klCoefficient": None}),
        (f"{DISTILL} {LOSS}.use_task_rewards=False algorithm.adv_estimator=gae", "algorithm", {"critic": None}),
        (
            "trainer.total_training_steps=100 A.actor.optim.lr_warmup_steps=0 A.actor.optim.lr_warmup_steps_ratio=0.1",
            "training",
            {"warmupSteps": 10},
        ),
        (f"{DISTILL} {LOSS}.distillation_loss_coef=0.5", "algorithm", {"name": "grpo", "teacherCoefficient": 0.5}),
        (DISTILL, "teacher", {"replicas": 4, "gpus": 2}),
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
        "A.rollout.ignore_eos=True",
        "algorithm.adv_estimator=remax",
        "A.rollout.top_p=0.9",
        "A.rollout.agent.default_agent_loop=my_loop",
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
    spec, _ = converted("~A.rollout.top_k", path=path)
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
        ("a=1\nif grep -q x y; then a=2; fi", "$a", None),
        ("", "${A:-1e-6},${B:-$((2 * 4))},${C:-\"['$HOME']\"}", "1e-6,8,['/home/ann']"),
        ('b=x\nif [ "$b" = y ]; then a=1; elif [[ $b == x* && ! -z $b ]]; then a=2; else a=3; fi', "$a", "2"),
        ('a=1\nif [ "${U:-1}" != 0 ] && { [ a = b ] || [ 2 -lt 1 ]; }; then a=2; fi', "$a", "1"),
        ("a=1\nif [ -f x ] && [ a = b ]; then a=2; fi", "$a", "1"),
        ("a=1\nif [ -f x ]; then :; else a=2; fi", "$a", None),
        ('a=1\n[ "x" = "*" ] || a=2', "$a", "2"),
        ('a=x\ncase "${D:-gpu}" in npu) a=n;; cpu | g*) a+=g;; *) a=z;; esac', "$a", "xg"),
        ('a=1\ncase "$(uname)" in Linux) a=2;; esac', "$a", None),
        ("a=$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)", "$a", "gpu"),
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


@pytest.mark.parametrize(
    "key",
    [
        "data.truncation=left",
        "A.actor.shuffle=True",
        "A.actor.grad_clip=0",
        "A.actor.fsdp_config.model_dtype=bf16",
        "+A.rollout.engine_kwargs.vllm.quantization=fp8",
        "+A.actor.something_new=False",
        "+algorithm.something_new=0",
    ],
)
def test_a_key_that_changes_training_is_never_dropped_as_harmless(key):
    notes = converted("data.filter_overlong_prompts=False", key)[1]
    name = key.lstrip("+").replace("A.", "actor_rollout_ref.").partition("=")[0]
    assert notes.count(name) == 1 and name in notes.partition("training differs")[2]


def test_unshuffled_rows_and_a_reward_model():
    model = ["reward_model.enable=True", "reward_model.model.path=org/rm", "reward_model.micro_batch_size_per_gpu=4"]
    spec, _ = converted("data.shuffle=False", "~custom_reward_function", *model)
    assert (spec["tasks"][0]["data"]["shuffle"], spec["tasks"][0]["rewards"]) == (False, [{"model": "org/rm"}])
    assert (spec["trainer"]["gpus"], spec["rollout"], spec["reward"]) == (
        4,
        {"replicas": 1, "gpus": 2},
        {"replicas": 2, "gpus": 1},
    )
    with pytest.raises(InputError, match="the reward function would ask this model"):
        converted(*model)


def test_what_the_data_says_is_used(tmp_path):
    for name, source in (("a", "openai/gsm8k"), ("b", "aime24"), ("c", "codeforces")):
        pq.write_table(pa.table({"data_source": [source] * 2048}), tmp_path / f"{name}.parquet")
    teachers = [
        f"+distillation.teacher_models.{n}={{key:{key},model_path:org/{n}}}"
        for n, key in enumerate(("aime24", "openai/gsm8k"))
    ]
    keys = [*DISTILL.split()[:3], *teachers, "~custom_reward_function", "A.actor.optim.lr_warmup_steps_ratio=0.1"]
    spec, _ = converted(*keys, f"data.train_files=[{tmp_path}/a.parquet,{tmp_path}/b.parquet]")
    assert [task["teacher"]["name"] for task in spec["tasks"]] == ["org/1", "org/0"] and spec["training"][
        "warmupSteps"
    ] == 6
    assert spec["tasks"][0]["rewards"][0]["python"] == "kuberl.verl.scorer:compute_score"
    model = ["reward_model.enable=True", "reward_model.model.path=org/rm", f"data.val_files={tmp_path}/a.parquet"]
    (held_out,) = converted("~custom_reward_function", *model)[0]["evaluation"]["tasks"]
    assert held_out["rewards"] == [*spec["tasks"][0]["rewards"], {"model": "org/rm", "weight": 0}]
    with pytest.raises(InputError, match=r"c\.parquet has the data_source 'codeforces'"):
        converted("~custom_reward_function", f"data.train_files={tmp_path}/c.parquet")


@pytest.mark.parametrize(
    ("source", "reply", "label", "expected"),
    [
        ("openai/gsm8k", "#### 7\nNo: #### 1,200", "1200", 1),
        ("openai/gsm8k", "It is 1200", "1200", 0),
        ("openai/gsm8k", "#### 1200" + " " * 300, "1200", 0),
        ("HuggingFaceH4/MATH-500", r"\boxed{1} or \boxed{\dfrac{1}{2}}", r"\frac{1}{2}", 1),
        ("HuggingFaceH4/MATH-500", "It is 2", "2", 0),
        ("HuggingFaceH4/MATH-500", r"\boxed{2", "2", 0),
        ("hiyouga/geometry3k", r"<think>so</think> \boxed{3}", "4", 0.1),
        ("hiyouga/geometry3k", r"\boxed{4}", "4", 0.9),
        ("math_dapo", "Answer: 3\nANSWER: $1,024$", "1024", 1),
        ("aime2024", r"So \boxed{5}", "5", 1),
        *(("math", f"Answer: {text}", "5", 1) for text in ("$5$.", "It is $5$, as 2+3", "5 dollars", "$x = 5$")),
        ("math", "Answer: 5x", "5", -1),
        ("math_dapo", "It is 5", "5", -1),
    ],
)
def test_the_built_in_scorer_reads_a_reply_as_verls_does(source, reply, label, expected):
    found = scorer.compute_score(source, reply, label)
    assert (found["score"] if isinstance(found, dict) else found) == pytest.approx(expected)
