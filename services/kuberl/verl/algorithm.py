"""verl's algorithm and optimiser as a manifest's sections. The defaults here are verl's."""

import math
from typing import Any

from kuberl.spec.algorithm import PRESETS
from kuberl.verl.config import Config
from kuberl.verl.key_table import ACTOR, MODEL, ROLLOUT

Section = dict[str, Any]
_ESTIMATORS = {"gae": "ppo", "grpo": "grpo", "rloo": "rloo", "reinforce_plus_plus": "reinforce++"}
_OPTIM = f"{ACTOR}.optim"
_OPTIM_DEFAULTS = {
    "weight_decay": 0.01,
    "lr_warmup_steps": -1,
    "lr_warmup_steps_ratio": 0.0,
    "clip_grad": 1.0,
    "betas": [0.9, 0.999],
    "lr_scheduler_type": "constant",
    "warmup_style": "constant",
    "optimizer": "AdamW",
    "min_lr_ratio": 0.0,
    "num_cycles": 0.5,
    "total_training_steps": -1,
}


def algorithm(config: Config, reward: str, longest: int) -> Section:
    """`reward` is the name of the task's score."""
    name = _preset(config)
    groups = config.size("data.train_batch_size", 1024)
    if groups % (mini := config.size(f"{ACTOR}.ppo_mini_batch_size", 256)):
        config.refuse(f"{ACTOR}.ppo_mini_batch_size", f"{mini} must divide data.train_batch_size ({groups})")
    section = {"name": name, "groupSize": config.size(f"{ROLLOUT}.n", 1), "groupsPerStep": groups}
    section |= {"miniBatches": max(groups // mini, 1), "maxStaleness": 0}
    if section["miniBatches"] == 1:
        for key in ("clip_ratio", "clip_ratio_low", "clip_ratio_high", "clip_ratio_c"):
            config.drop(f"{ACTOR}.{key}", "with one mini-batch the ratio is 1, so no clip acts")
    else:
        # In verl these two have defaults of their own, which hide clip_ratio unless they are null.
        for side in ("low", "high"):
            key = f"{ACTOR}.clip_ratio_{side}"
            fallback = config.get(f"{ACTOR}.clip_ratio", 0.2) if config.values.get(key, 0) is None else 0.2
            section[f"clip{side.title()}"] = config.get(key, fallback)
        if f"{ACTOR}.clip_ratio" in config.unread():
            config.drop(f"{ACTOR}.clip_ratio", "in verl too, clip_ratio_low and clip_ratio_high win over it")
        section |= {"dualClip": config.get(f"{ACTOR}.clip_ratio_c", 3.0)} if PRESETS[name].loss == "ppo" else {}
    section["lossAggregation"] = config.get(f"{ACTOR}.loss_agg_mode", "token-mean")
    if section["lossAggregation"] == "seq-mean-token-sum-norm":
        config.expect(f"{ACTOR}.loss_scale_factor", [longest], "the divisor is data.max_response_length")
    if config.get(f"{ACTOR}.use_kl_loss", False):
        config.expect(f"{ACTOR}.kl_loss_type", ["low_var_kl", "k3"], "the estimate of KL is k3, or low_var_kl")
        first = [config.get(f"{MODEL}.path", "")]
        config.expect("actor_rollout_ref.ref.model.path", first, "KL is always against the run's first weights")
        section["klCoefficient"] = config.get(f"{ACTOR}.kl_loss_coef", 0.001)
    if entropy := config.get(f"{ACTOR}.entropy_coeff", 0.0):
        section["entropyCoefficient"] = entropy
    if config.get("algorithm.rollout_correction.rollout_is", ""):
        section["behaviorWeightCap"] = config.get("algorithm.rollout_correction.rollout_is_threshold", 2.0)
    section |= _router_replay(config)
    return section | _critic(config, name, mini) | _filter(config, reward, groups) | _overlong(config, longest)


def _router_replay(config: Config) -> Section:
    key = config.spelling(*(f"{ACTOR}.{engine}router_replay.mode" for engine in ("", "megatron.", "veomni.")))
    config.drop(f"{ROLLOUT}.enable_rollout_routing_replay", "engines give routes whenever the trainer replays them")
    config.expect(key, ["disabled", "R3"], "only the sampler's routes are replayed, which is R3")
    return {"routerReplay": True} if config.get(key, "disabled") == "R3" else {}


def _preset(config: Config) -> str:
    if (estimator := config.get("algorithm.adv_estimator", "gae").removesuffix("_vectorized")) not in _ESTIMATORS:
        config.refuse("algorithm.adv_estimator", f"use {', '.join(_ESTIMATORS)}, or write it as algorithm.advantage")
    name = _ESTIMATORS.get(estimator, "grpo")
    if name == "grpo" and not config.get("algorithm.norm_adv_by_std_in_grpo", True):
        name = "dr-grpo"
    if name == "reinforce++":
        config.expect("algorithm.gamma", [1], "reinforce++ has no discount")
    if (loss := config.get(f"{ACTOR}.policy_loss.loss_mode", "vanilla")) == "vanilla":
        return name
    if loss in ("gspo", "cispo") and name == "grpo":
        if loss == "gspo" and f"{ACTOR}.loss_agg_mode" not in config.values:
            config.caveats.append("verl 0.7 and older take seq-mean-token-mean for gspo, whatever loss_agg_mode says.")
        return str(loss)
    config.refuse(
        f"{ACTOR}.policy_loss.loss_mode", "use vanilla, or gspo or cispo with grpo, or write it as algorithm.loss"
    )
    return name


def _critic(config: Config, name: str, mini: int) -> Section:
    if name != "ppo":
        config.drop("critic", "only gae has a critic")
        config.expect("trainer.critic_warmup", [0], "only gae has a critic to warm up")
        return {}
    shared = {
        "model.path": config.get(f"{MODEL}.path", ""),
        "model.tokenizer_path": config.get(f"{MODEL}.path", ""),
        "ppo_mini_batch_size": mini,
        "loss_agg_mode": config.get(f"{ACTOR}.loss_agg_mode", "token-mean"),
        "ppo_epochs": 1,
    }
    for key, value in shared.items():
        config.expect(f"critic.{key}", [value], "the critic shares this with the actor")
    for key, default in _OPTIM_DEFAULTS.items():
        if config.get(f"critic.optim.{key}", default) != _optim(config, key):
            config.refuse(f"critic.optim.{key}", "the critic shares this with the actor; set both alike")
    for key, actors, usual in (("model.lora_rank", f"{MODEL}.lora_rank", 0), ("grad_clip", f"{ACTOR}.grad_clip", 1.0)):
        if config.get(f"critic.{key}", usual) != config.get(actors, usual):
            config.refuse(f"critic.{key}", "the critic shares this with the actor; set both alike")
    config.expect("critic.cliprange_value", [0.5], "a value is held within 0.5")
    config.expect("critic.enable", [True], "gae needs a critic")
    settings = {
        "learningRate": config.get("critic.optim.lr", 1e-5),
        "warmupSteps": max(config.get("trainer.critic_warmup", 0) - 1, 0),  # verl's is the actor's first step
        "gamma": config.get("algorithm.gamma", 1.0),
        "lambda": config.get("algorithm.lam", 1.0),
    }
    for key in [key for key in config.unread() if key.startswith("critic.") and ".optim." not in key]:
        config.drop(key, "the critic is run as the actor is")
    return {"critic": settings}


def _filter(config: Config, reward: str, groups: int) -> Section:
    if not config.get("algorithm.filter_groups.enable", False):
        return {}
    metric = config.get("algorithm.filter_groups.metric", "acc")
    named = {"seq_final_reward": "reward", "seq_reward": "reward", "score": reward}.get(metric, f"{reward}/{metric}")
    draws = config.get("algorithm.filter_groups.max_num_gen_batches", 0)
    drawn = config.size("data.gen_batch_size", groups)
    return {"filterGroups": {"metric": named, "maxAttempts": math.ceil(draws * drawn / groups) if draws > 0 else 1000}}


def _overlong(config: Config, longest: int) -> Section:
    places = (f"{section}.reward_kwargs.overlong_buffer_cfg" for section in ("reward_model", "reward"))
    buffer = config.spelling("reward_model.overlong_buffer", *places)
    if not (config.reward_manager() == "dapo" and config.get(f"{buffer}.enable", False)):
        config.drop(buffer, "verl applies it only if it is enabled, and the reward manager is dapo")
        return {}
    for section in ("reward_model", "reward"):
        config.expect(f"{section}.reward_kwargs.max_resp_len", [longest], "the buffer ends at data.max_response_length")
    config.drop(f"{buffer}.log", "the penalty is always a score")
    length = config.size(f"{buffer}.len", 1)
    penalty = config.get(f"{buffer}.penalty_factor", 0.0)
    return {"overlongBuffer": {"length": length, "penalty": penalty}} if penalty else {}


def _optim(config: Config, key: str) -> Any:
    return config.get(f"{_OPTIM}.{key}", _OPTIM_DEFAULTS[key])


def training(config: Config) -> Section:
    steps = config.get("trainer.total_training_steps", 0)
    section: Section = {"steps": steps} if steps > 0 else {"epochs": config.size("trainer.total_epochs", 30)}
    if steps > 0:
        config.drop("trainer.total_epochs", "total_training_steps is taken; verl would stop at whichever came first")
    config.expect(f"{_OPTIM}.total_training_steps", [-1, steps], "the schedule spans the run")
    section |= {
        "learningRate": config.get(f"{_OPTIM}.lr", 1e-6),
        "weightDecay": _optim(config, "weight_decay"),
    }
    schedule = config.get(f"{_OPTIM}.warmup_style", _optim(config, "lr_scheduler_type"))
    warmup = _optim(config, "lr_warmup_steps")
    ratio = _optim(config, "lr_warmup_steps_ratio")
    if warmup < 0 and ratio and steps <= 0:
        config.refuse(
            f"{_OPTIM}.lr_warmup_steps_ratio", f"the number of steps is not known; give {_OPTIM}.lr_warmup_steps"
        )
    norms = {config.get(key, 1.0) for key in (f"{ACTOR}.grad_clip", f"{_OPTIM}.clip_grad")} - {1}
    if len(norms) > 1:
        config.refuse(f"{ACTOR}.grad_clip", f"differs from {_OPTIM}.clip_grad; keep one")
    unusual = {
        "schedule": schedule != "constant" and schedule,
        "warmupSteps": warmup if warmup >= 0 else int(ratio * max(steps, 0)),
        "maxGradNorm": next(iter(norms), None),
        "maxTokensPerMicroBatch": config.get(f"{ACTOR}.use_dynamic_bsz", False)
        and config.size(f"{ACTOR}.ppo_max_token_len_per_gpu", 16384),
        "gradientCheckpointing": config.get(f"{MODEL}.enable_gradient_checkpointing", True),
        "seed": config.get("data.seed", 0),
    }
    return section | {key: value for key, value in unusual.items() if value}
