"""verl's keys that have no counterpart: those that do not matter here, and those that must be as verl has them."""

import re
from typing import Any

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))

_ONLY_TEMPERATURE = "training samples by temperature alone, since the trainer must reproduce the distribution"
_ADAMW = "the optimiser is AdamW with its usual constants"
_MERGE = "merge that adapter into its model, and give the result as the model"
_NO_SUCH = "KubeRL has nothing like it"
_YOUR_CODE = "give your own code as data.python; see docs/tasks.md"

# Each key's values that mean what KubeRL does, and what to say of any other.
FIXED: dict[str, tuple[list[Any], str]] = {
    "algorithm.use_pf_ppo": ([False], _NO_SUCH),
    "algorithm.rollout_correction.rollout_is": (["token"], "importance weights are per token"),
    "algorithm.rollout_correction.rollout_rs": ([], "weights are capped, and nothing is rejected"),
    "algorithm.rollout_correction.bypass_mode": ([False], "the ratio is always against the trainer's own policy"),
    "algorithm.rollout_correction.rollout_is_batch_normalize": ([False], _NO_SUCH),
    f"{ACTOR}.ppo_epochs": ([1], "each episode is trained once"),
    f"{ACTOR}.optim.optimizer": (["AdamW", "adam"], _ADAMW),
    f"{ACTOR}.optim.betas": ([[0.9, 0.999]], _ADAMW),
    f"{ACTOR}.optim.min_lr_ratio": ([0], "a decay goes to 0"),
    f"{ACTOR}.optim.num_cycles": ([0.5], "a cosine is half a cycle"),
    f"{ACTOR}.optim.lr_decay_style": (["constant"], f"set {ACTOR}.optim.lr_scheduler_type instead"),
    f"{ROLLOUT}.top_p": ([1], _ONLY_TEMPERATURE),
    f"{ROLLOUT}.top_k": ([-1, 0], _ONLY_TEMPERATURE),
    f"{ROLLOUT}.do_sample": ([True], _ONLY_TEMPERATURE),
    f"{ROLLOUT}.dtype": (["bfloat16"], "GPUs compute in bfloat16, unless model.dtype is float32"),
    f"{ROLLOUT}.logprobs_mode": (["processed_logprobs"], _ONLY_TEMPERATURE),
    f"{ROLLOUT}.multi_turn.num_repeat_rollouts": ([], _NO_SUCH),
    f"{MODEL}.mtp.enable": ([False], _NO_SUCH),
    f"{MODEL}.lora_adapter_path": ([], _MERGE),
    f"{MODEL}.torch_dtype": (["bfloat16"], "GPUs compute in bfloat16, unless model.dtype is float32"),
    f"{MODEL}.lora.rank": ([0], f"that is Megatron's; set {MODEL}.lora_rank"),
    f"{MODEL}.lora.adapter_path": ([], _MERGE),
    f"{ACTOR}.qat.enable": ([False], _NO_SUCH),
    f"{ROLLOUT}.ignore_eos": ([False], "a reply ends at its stop token"),
    f"{ROLLOUT}.over_sample_rate": ([0], "no slow episode is dropped"),
    "trainer.v1.trainer_mode": (["sync"], "remove it, and set algorithm.maxStaleness"),
    **{
        f"skip.{name}.enable": ([False], "every step samples anew")
        for name in ("rollout", "rollout_tq", "async_rollout")
    },
    "reward.reward_manager.source": (["register"], "write the reward as a function"),
    "data.audio_key": (["audios"], "only text and images are trained"),
    "data.video_key": (["videos"], "only text and images are trained"),
    "data.reward_fn_key": (["data_source"], "a reward's data_source is the column of that name"),
    "data.train_max_samples": ([-1], "verl draws them at random; remove it, and set data.limit for the first rows"),
    "data.val_max_samples": ([-1], "verl draws them at random; remove it, and set data.limit for the first rows"),
    "data.custom_cls.path": ([], _YOUR_CODE),
    "data.sampler.class_path": ([], _NO_SUCH),
    "data.datagen.path": ([], _YOUR_CODE),
    "reward_manager.source": (["register"], "write the reward as a function"),
    "trainer.val_only": ([False], "remove it, and use `kuberl eval`"),
}

# The actor's keys for each of trainer.parallelism's sizes.
LAYOUT = {
    "tensor": ("megatron.tensor_model_parallel_size",),
    "context": (
        "ulysses_sequence_parallel_size",
        "fsdp_config.ulysses_sequence_parallel_size",
        "megatron.context_parallel_size",
        "veomni.ulysses_parallel_size",
    ),
    "expert": ("megatron.expert_model_parallel_size", "veomni.expert_parallel_size"),
}

# Keys that change training a little, and are left out. Each has a pattern as below, the values with which nothing
# differs, and what does differ with any other.
_DIFFERENT: tuple[tuple[str, tuple[Any, ...], str], ...] = (
    (
        r"override_config\.max_position_embeddings",
        (),
        "the model keeps its context; for a longer one, edit its config.json",
    ),
    (r"\.(actor|critic)\.shuffle\.", (False,), "mini-batches take a step's episodes in order"),
    (r"(actor|critic)\..*fsdp_config\.model_dtype", ("fp32", "float32"), "the optimiser's weights are always float32"),
    (r"actor\.(fsdp_config|megatron)\.dtype", ("bfloat16", "bf16"), "GPUs compute in bfloat16, or as model.dtype says"),
    (r"actor\..*\.qat\.enable\.", (False,), "training is not aware of quantisation"),
    (
        r"engine_kwargs\..*(quantization|kv_cache_dtype)",
        ("auto",),
        "replicas sample from weights that are not quantised",
    ),
    (r"multi_turn\.use_inference_chat_template", (False,), "sampled tokens are always kept"),
    (r"rollout\.skip_rollout\.", (False,), "every step samples anew"),
    (r"rollout\.max_model_len\.", (), "it limits no reply here; set rollout.engineArgs.max_model_len if it should"),
    (r"^\.data\.image_patch_size\.", (14,), "images are sized by the model's processor alone"),
    (r"optim\.zero_indexed_step\.", (False,), "warm-up begins one step later on its line"),
    (r"\.rollout\.seed\.", (42,), "training.seed seeds the sampling too"),
)

# By reason: patterns that are looked for in a key, with a dot at each end of it.
_HARMLESS = {
    "the reference and the critic have the actor's layout": (r"(\.ref|^\.critic)\..*_parallel_size",),
    "KubeRL packs, batches and plans memory by itself": (
        r"micro_batch_size|use_dynamic_bsz|max_token_len_per_gpu|use_remove_padding|balance_batch|ulysses_|\.strategy\.",
        r"fsdp_config|\.(megatron|veomni|ref)\.|offload|torch_compile|fused_kernel|use_liger|tiled_mlp|use_shm",
        r"entropy_(from_logits|checkpointing)|sum_pi_squared|prefix_grouper|hybrid_engine|nccl_timeout|optimizer_impl",
        r"^\.(ray_kwargs|ray_init|transfer_queue|model_engine)\.|^\.trainer\.(ray_|device|use_legacy|use_v1|esi_)",
        r"precision_aware_optimizer|overlap_cpu_optimizer|\.load_weight\.|layer_name_map",
        r"attn_implementation|\._target_\.|actor\.(rollout_n|shuffle|data_loader_seed|calculate_entropy)\.",
        r"\.model\.lora\.merge\.|pad_to_length",
    ),
    "replicas have their own GPUs, and rollout.engineArgs takes vLLM's settings": (
        r"rollout\.(name|mode|gpu_memory_utilization|enforce_eager|free_cache_engine|max_num_|max_model_len|load_format)",
        r"rollout\.(enable_chunked|enable_prefix|cudagraph|layered_summon|multi_stage|scheduling|engine_kwargs|skip_)",
        r"rollout\.(\w+_parallel_size|checkpoint_engine|update_weights|calculate_log_probs|disable_log|agent\.num_workers)",
        r"rollout\.(disaggregation|n_gpus_per_node|nnodes|seed|full_determinism|sglang_rollout_mode|server)\.",
    ),
    "KubeRL has its own run folder, logs and metrics": (
        r"profiler|nsight|_metrics_interval|\.(prometheus|trace|checkpoint)\.|^\.trainer\.\w+_dir\.",
        r"^\.trainer\.(log_val_generations|resume_mode|del_local|max_critic_ckpt|profile_)",
    ),
    "KubeRL loads and scores rows by itself": (
        r"^\.data\.(return_|dataloader_|val_batch_size|validation_shuffle|filter_overlong_prompts_workers|image_patch)",
        r"^\.data\.trust_remote_code|^\.reward(_model)?\.(num_workers|launch_reward_fn_async|use_reward_loop)",
    ),
    "it belongs to something that this job does not use": (
        r"^\.algorithm\.(kl_ctrl|kl_penalty|pf_ppo|gamma|lam|norm_adv_by_std_in_grpo|filter_groups|rollout_correction)\.",
        r"actor\.(kl_loss_|tau_|freeze_vision|policy_loss\.|loss_scale_factor|clip_ratio)|\.(multi_turn|mtp|val_kwargs)\.",
        r"^\.(reward_model|reward\.reward_model|reward_manager)\.|model\.(lora_alpha|target_modules)|max_resp_len",
        r"^\.data\.gen_batch_size|^\.trainer\.project_name|\.qat\.|\.model\.lora\.|^\.(skip|trainer\.v1)\.",
        r"^\.reward\.(reward_manager\.module|sandbox_fusion)\.|optim\.zero_indexed_step",
    ),
}


def how_it_differs(key: str, value: Any) -> str | None:
    """None for a key that is not one of these, or that has a value with which nothing differs."""
    found = (how for pattern, same, how in _DIFFERENT if re.search(pattern, f".{key}.") and value not in (None, *same))
    return next(found, None)


def why_harmless(key: str) -> str | None:
    return next((why for why, patterns in _HARMLESS.items() if re.search("|".join(patterns), f".{key}.")), None)
