"""verl's algorithm and optimiser as a manifest's sections. The defaults here are verl's."""

import math
from typing import Any

from kuberl.spec.algorithm import PRESETS
from kuberl.verl import data_files
from kuberl.verl.config import Config
from kuberl.verl.key_table import ACTOR, MODEL, ROLLOUT, how_it_differs

Section = dict[str, Any]
_ESTIMATORS = {"gae": "ppo", "grpo": "grpo", "rloo": "rloo", "reinforce_plus_plus": "reinforce++"}
_BASELINE = "reinforce_plus_plus_baseline"
_ESTIMATORS[_BASELINE] = "reinforce++"
_FUNCTIONS = "kuberl.verl.functions"
_LOSS = f"{ACTOR}.policy_loss.loss_mode"
# The settings that count only beside task rewards, each with verl's key.
_OF_REWARDS = {
    "klCoefficient": f"{ACTOR}.use_kl_loss",
    "entropyCoefficient": f"{ACTOR}.entropy_coeff",
    "advantage": "algorithm.adv_estimator",
    "critic": "critic",
    "klInReward": "algorithm.use_kl_in_reward",
    "filterGroups": "algorithm.filter_groups",
    "overlongBuffer": "reward_model.overlong_buffer",
}
_DISTILLATION = "distillation.distillation_loss"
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
    section: Section = {"name": name, "groupSize": config.size(f"{ROLLOUT}.n", 1), "groupsPerStep": groups}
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
        section["clipLow"] = min(section["clipLow"], 1.0)  # a ratio is never below 0
        if f"{ACTOR}.clip_ratio" in config.unread():
            config.drop(f"{ACTOR}.clip_ratio", "in verl too, clip_ratio_low and clip_ratio_high win over it")
        section |= {"dualClip": config.get(f"{ACTOR}.clip_ratio_c", 3.0)} if PRESETS[name].loss == "ppo" else {}
    section["lossAggregation"] = config.get(f"{ACTOR}.loss_agg_mode", "token-mean")
    if section["lossAggregation"] == "seq-mean-token-sum-norm":
        config.expect(f"{ACTOR}.loss_scale_factor", [longest], "the divisor is data.max_response_length")
    if config.get(f"{ACTOR}.use_kl_loss", False):
        config.expect(f"{ACTOR}.kl_loss_type", ["low_var_kl", "k3"], "the estimate of KL is k3, or low_var_kl")
        _expect_the_first_weights(config)
        section["klCoefficient"] = config.get(f"{ACTOR}.kl_loss_coef", 0.001)
    if entropy := config.get(f"{ACTOR}.entropy_coeff", 0.0):
        section["entropyCoefficient"] = entropy
    if config.get("algorithm.rollout_correction.rollout_is", ""):
        section["behaviorWeightCap"] = config.get("algorithm.rollout_correction.rollout_is_threshold", 2.0)
    section |= _router_replay(config) | _kl_in_reward(config) | _functions(config)
    section |= _critic(config, name, mini) | _filter(config, reward, groups) | _overlong(config, longest)
    return _with_distillation(config, section)


def _kl_in_reward(config: Config) -> Section:
    if not config.get("algorithm.use_kl_in_reward", False):
        return {}
    _expect_the_first_weights(config)
    config.expect("algorithm.kl_penalty", ["kl", "k1"], "the penalty is the plain difference of log-probabilities")
    config.expect("algorithm.kl_ctrl.type", ["fixed", "adaptive"], "verl has no other")
    section = {"coefficient": config.get("algorithm.kl_ctrl.kl_coef", 0.001)}
    if config.get("algorithm.kl_ctrl.type", "fixed") == "adaptive":
        section["target"] = config.get("algorithm.kl_ctrl.target_kl", 0.1)
        section["horizon"] = config.size("algorithm.kl_ctrl.horizon", 10_000)
    return {"klInReward": section} if section["coefficient"] else {}


def _expect_the_first_weights(config: Config) -> None:
    first = [config.get(f"{MODEL}.path", "")]
    config.expect("actor_rollout_ref.ref.model.path", first, "KL is always against the run's first weights")


def _functions(config: Config) -> Section:
    section: Section = {}
    estimator = config.get("algorithm.adv_estimator", "gae")
    # In verl a group of one episode has its reward for its advantage.
    if estimator == _BASELINE or (estimator in ("grpo", "rloo") and config.size(f"{ROLLOUT}.n", 1) == 1):
        section["advantage"] = {"python": f"{_FUNCTIONS}:baseline"}
    if (loss := config.get(_LOSS, "vanilla")) in ("sapo", "geo_mean"):
        config.drop(f"{ACTOR}.loss_agg_mode", f"in verl too, {loss} takes the mean of each sequence")
        section |= {"loss": {"python": f"{_FUNCTIONS}:{loss}"}, "lossAggregation": "seq-mean-token-mean"}
    if loss == "sapo":
        defaults = {"tau_pos": 1.0, "tau_neg": 1.05}
        keys = {name: config.spelling(f"{ACTOR}.{name}", f"{ACTOR}.policy_loss.{name}") for name in defaults}
        section["loss"]["args"] = {name: config.get(keys[name], default) for name, default in defaults.items()}
    return section


def _with_distillation(config: Config, section: Section) -> Section:
    if not config.get("distillation.enabled", False):
        config.drop("distillation", "it is not enabled")
        return section
    why = "only the sampled tokens are scored; give loss_mode=k1 and use_policy_gradient=True"
    if config.get(key := f"{_DISTILLATION}.loss_mode", "k3") not in ("k1", "kl"):
        config.refuse(key, why)
    if not config.get(key := f"{_DISTILLATION}.use_policy_gradient", False):
        config.refuse(key, why)
    config.drop(f"{_DISTILLATION}.topk", "k1 does not use it")
    for key, how in (("loss_max_clamp", "advantage"), ("log_prob_min_clamp", "log-probability")):
        if config.get(f"{_DISTILLATION}.{key}", None) is not None:
            config.differ(f"{_DISTILLATION}.{key}", f"a token's {how} is not clamped")
    config.expect(f"{_DISTILLATION}.policy_loss_mode", [config.get(_LOSS, "vanilla")], "both terms share one loss")
    config.drop(f"{_DISTILLATION}.clip_ratio", "in verl too, clip_ratio_low and clip_ratio_high win over it")
    for side in ("low", "high"):
        if config.get(key := f"{_DISTILLATION}.clip_ratio_{side}", 0.2) != section.get(f"clip{side.title()}", 0.2):
            config.differ(key, "the teacher's term has the actor's clips")
    if config.get(f"{_DISTILLATION}.use_task_rewards", True):
        return section | {"teacherCoefficient": config.get(f"{_DISTILLATION}.distillation_loss_coef", 1.0)}
    config.drop(f"{_DISTILLATION}.distillation_loss_coef", "in verl too, it counts only beside task rewards")
    for name in section.keys() & _OF_REWARDS.keys():
        config.drop(_OF_REWARDS[name], "without task rewards, only the teacher's term is trained")
    return {name: value for name, value in section.items() if name not in _OF_REWARDS} | {"name": "distill"}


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
    if estimator == "reinforce_plus_plus":
        config.expect("algorithm.gamma", [1], "reinforce++ has no discount")
    if (loss := config.get(_LOSS, "vanilla")) in ("vanilla", "sapo", "geo_mean"):
        return name
    if loss in ("gspo", "cispo") and name == "grpo":
        if loss == "gspo" and config.get(key := f"{ACTOR}.loss_agg_mode", "token-mean") != "seq-mean-token-mean":
            config.differ(key, "it is kept, as in verl 0.9.1. Other releases take seq-mean-token-mean for gspo")
        return str(loss)
    config.refuse(_LOSS, "use vanilla, sapo, geo_mean, or gspo or cispo with grpo; or write it as algorithm.loss")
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
        if config.get(f"critic.optim.{key}", default) == _optim(config, key):
            continue
        if key.startswith("lr_warmup"):
            config.differ(f"critic.optim.{key}", "the critic's learning rate warms up as the actor's does")
        else:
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
        if not how_it_differs(key, config.resolved(key)):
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
    if warmup <= 0 and ratio and steps <= 0:
        if (rows := data_files.rows(config.get("data.train_files", []))) is None:
            problem = "the data is not here, so the number of steps is not known"
            config.refuse(f"{_OPTIM}.lr_warmup_steps_ratio", f"{problem}; give {_OPTIM}.lr_warmup_steps")
        steps = (rows or 0) // config.size("data.train_batch_size", 1024) * section["epochs"]
    norms = {config.get(key, 1.0) for key in (f"{ACTOR}.grad_clip", f"{_OPTIM}.clip_grad")} - {1}
    if len(norms) > 1:
        config.refuse(f"{ACTOR}.grad_clip", f"differs from {_OPTIM}.clip_grad; keep one")
    for key in (key for key in (f"{ACTOR}.grad_clip", f"{_OPTIM}.clip_grad") if not config.get(key, 1.0)):
        config.differ(key, "the gradient is clipped to a norm of 1, and not of 0")
    unusual = {
        "schedule": schedule != "constant" and schedule,
        "warmupSteps": warmup if warmup > 0 else int(ratio * max(steps, 0)),
        "maxGradNorm": next(iter(norms), None),
        "maxTokensPerMicroBatch": config.get(f"{ACTOR}.use_dynamic_bsz", False)
        and config.size_if_known(f"{ACTOR}.ppo_max_token_len_per_gpu", 16384),
        "gradientCheckpointing": config.get(f"{MODEL}.enable_gradient_checkpointing", True),
        "seed": config.get("data.seed", 0),
    }
    return section | {key: value for key, value in unusual.items() if value}
