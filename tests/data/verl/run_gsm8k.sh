#!/usr/bin/env bash
# GRPO on GSM8K, in the manner of verl's examples.
set -x
touch it-was-run

data_dir=./gsm8k
MODEL=${MODEL_FOR_VERL:-"Qwen/Qwen2.5-7B-Instruct"}
response=$((256 * 4))
EVALUATION=(
    trainer.test_freq=5  # as often as it is worth
    data.val_files="['$data_dir/test.parquet']"
)

PYTHONUNBUFFERED=1 python3 -m verl.trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    algorithm.use_kl_in_reward=False \
    data.train_files=$data_dir/train.parquet \
    data.train_batch_size=1024 \
    data.max_prompt_length=512 \
    data.max_response_length=${response} \
    data.filter_overlong_prompts=True \
    data.truncation='error' \
    custom_reward_function.path=reward.py \
    +custom_reward_function.reward_kwargs.tidiness=0.2 \
    actor_rollout_ref.model.path="$MODEL" \
    actor_rollout_ref.model.use_remove_padding=True \
    actor_rollout_ref.actor.optim.lr=1e-6 \
    actor_rollout_ref.actor.ppo_mini_batch_size=256 \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=40 \
    actor_rollout_ref.actor.use_kl_loss=True \
    actor_rollout_ref.actor.kl_loss_coef=0.001 \
    actor_rollout_ref.actor.kl_loss_type=low_var_kl \
    actor_rollout_ref.actor.entropy_coeff=0 \
    actor_rollout_ref.actor.fsdp_config.param_offload=False \
    actor_rollout_ref.rollout.name=vllm \
    actor_rollout_ref.rollout.n=5 \
    actor_rollout_ref.rollout.tensor_model_parallel_size=2 \
    actor_rollout_ref.rollout.gpu_memory_utilization=0.6 \
    trainer.logger='["console"]' \
    trainer.experiment_name='Qwen2.5_7B GSM8K' \
    trainer.n_gpus_per_node=8 \
    trainer.nnodes=1 \
    trainer.save_freq=20 \
    "${EVALUATION[@]}" \
    trainer.total_epochs=15 "$@" 2>&1 | tee run.log
