"""Computes tests/data/oracles.json again with verl, from the random inputs that the file holds: `make oracles`."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from verl.trainer.ppo import core_algos as verl
from verl.workers.config import ActorConfig

CLIPS = {"clip_ratio_low": 0.2, "clip_ratio_high": 0.28, "clip_ratio_c": 3.0}


def advantages(given: dict[str, Tensor], penalties: Tensor | float = 0.0) -> dict[str, Tensor]:
    mask = given["mask"]
    last_token = mask.cumsum(1).argmax(1, keepdim=True)
    rewards = torch.zeros_like(mask).scatter(1, last_token, given["rewards"][:, None]) - penalties
    groups = np.array(given["group"].int().tolist())
    gae, returns = verl.compute_gae_advantage_return(rewards, given["old_values"], mask, 0.99, 0.95)
    return {
        "grpo": verl.compute_grpo_outcome_advantage(rewards, mask, groups)[0],
        "dr-grpo": verl.compute_grpo_outcome_advantage(rewards, mask, groups, norm_adv_by_std_in_grpo=False)[0],
        "rloo": verl.compute_rloo_outcome_advantage(rewards, mask, groups)[0],
        "reinforce++ (gamma 1)": verl.compute_reinforce_plus_plus_outcome_advantage(
            rewards, mask, verl.AlgoConfig(gamma=1.0)
        )[0],
        "reinforce++ with a baseline": verl.compute_reinforce_plus_plus_baseline_outcome_advantage(
            rewards, mask, groups
        )[0],
        "gae (gamma 0.99, lambda 0.95, whitened)": gae * mask,
        "gae returns": returns * mask,
    }


def with_kl_in_reward(given: dict[str, Tensor]) -> dict[str, Any]:
    mask = given["mask"]
    kl = verl.kl_penalty(given["proximal_logprobs"], given["reference_logprobs"], "kl") * mask
    controller = verl.AdaptiveKLController(0.3, 0.05, 20)
    found = advantages(given, controller.value * kl)
    controller.update((kl.sum(1) / mask.sum(1)).mean().item(), len(mask))
    return {"advantages": found, "next coefficient (from 0.3, target 0.05, horizon 20)": controller.value}


def losses(given: dict[str, Tensor], found: dict[str, Tensor]) -> dict[str, Any]:
    mask = given["mask"]
    proximal = given["proximal_logprobs"]
    config = ActorConfig(strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1, **CLIPS)

    def policy(name: str, aggregation: str, weights: Tensor | None = None) -> dict[str, Tensor]:
        logprobs = given["logprobs"].clone().requires_grad_()
        loss, _ = verl.get_policy_loss_fn(name)(proximal, logprobs, found["grpo"], mask, aggregation, config, weights)
        return {"loss": loss, "gradient": torch.autograd.grad(loss, logprobs)[0]}

    weights = (proximal - given["sampler_logprobs"]).exp().clamp(max=2)
    value_loss, _ = verl.compute_value_loss(given["new_values"], found["gae returns"], given["old_values"], mask, 0.5)
    ppo = "ppo, dual clip 3"
    return {
        **{
            f"{ppo}, {each}": policy("vanilla", each)
            for each in ("token-mean", "seq-mean-token-mean", "seq-mean-token-sum")
        },
        f"{ppo}, seq-mean-token-sum-norm (divisor 7)": policy("vanilla", "seq-mean-token-sum-norm"),
        f"{ppo}, token-mean, weighted by min(exp(proximal - sampler), 2)": policy("vanilla", "token-mean", weights),
        "gspo, seq-mean-token-mean": policy("gspo", "seq-mean-token-mean"),
        "sapo, seq-mean-token-mean": policy("sapo", "seq-mean-token-mean"),
        "geo_mean, seq-mean-token-mean": policy("geo_mean", "seq-mean-token-mean"),
        "cispo, token-mean": policy("cispo", "token-mean"),
        "value, clip 0.5, token-mean, against gae returns": {"loss": value_loss},
    }


def main(path: Path) -> None:
    torch.set_default_dtype(torch.float64)
    oracles = json.loads(path.read_text())
    given = {name: torch.tensor(values, dtype=torch.float64) for name, values in oracles["inputs"].items()}
    oracles["advantages"] = advantages(given)
    oracles["losses"] = losses(given, oracles["advantages"])
    oracles["kl in the reward"] = with_kl_in_reward(given)
    oracles["kl"] = {
        name: verl.kl_penalty(given["logprobs"], given["reference_logprobs"], name) * given["mask"]
        for name in ("k1", "k2", "k3")
    }
    path.write_text(json.dumps(oracles, default=Tensor.tolist))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
