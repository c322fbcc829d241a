"""A job's steps in plain transformers, peft and AdamW, a row at a time, with the formulas written out again."""

import itertools

import numpy as np
import peft
import torch

from tests.support import tiny


def gradients(spec, batch, steps, adapters):
    """The gradient of every update, the critic's before the policy's; and the policy at the end."""
    algorithm, found = spec.algorithm, []
    policy, first, critic = (tiny.plain(spec.model.name) for _ in range(3))
    critic.lm_head = torch.nn.Linear(critic.config.hidden_size, 1)
    for parameter in critic.lm_head.parameters():
        parameter.data.zero_()
    if lora := spec.model.lora:
        config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets or "all-linear")
        peft.inject_adapter_in_model(config, policy).load_state_dict(adapters, strict=False)
    rates = {policy: spec.training.learning_rate, critic: algorithm.critic.learning_rate if algorithm.critic else 1}
    optimisers = {model: torch.optim.AdamW(model.parameters(), rate, weight_decay=0) for model, rate in rates.items()}

    def update(model, losses):
        _aggregate(algorithm.loss_aggregation, losses, spec.sampling.max_new_tokens).backward()
        found.append({name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad})
        torch.nn.utils.clip_grad_norm_(model.parameters(), spec.training.max_grad_norm)
        optimisers[model].step()
        optimisers[model].zero_grad()

    episodes = [list(same) for _, same in itertools.groupby(batch, lambda sample: sample.episode)]
    coefficient = algorithm.kl_in_reward.coefficient if algorithm.kl_in_reward else 0
    for _ in range(steps):
        with torch.no_grad():
            before = {id(row): _logprobs(policy, row, spec)[0] for row in batch}
            values = [_values(critic, episode) for episode in episodes]
            kls = [torch.cat([before[id(row)] - _logprobs(first, row, spec)[0] for row in each]) for each in episodes]
        advantages, returns = _advantages(algorithm, episodes, values, [coefficient * kl for kl in kls])
        if (control := algorithm.kl_in_reward) and control.target:
            error = np.clip(np.mean([kl.mean() for kl in kls]) / control.target - 1, -0.2, 0.2)
            coefficient *= 1 + float(error) * len(episodes) / control.horizon
        for chosen in np.array_split(np.arange(len(episodes)), algorithm.mini_batches):
            if algorithm.critic:
                update(critic, [_value_loss(_values(critic, episodes[n]), values[n], returns[n]) for n in chosen])
            update(policy, [_loss(spec, policy, first, episodes[n], before, advantages[n]) for n in chosen])
    return found, policy


def _outputs(model, row):
    return model(torch.tensor(row.token_ids)[None].long()).logits[0, :-1][torch.tensor(row.loss_mask[1:])]


def _logprobs(model, row, spec):
    choice = torch.distributions.Categorical(logits=_outputs(model, row) / spec.sampling.temperature)
    return choice.log_prob(torch.tensor(row.token_ids[row.loss_mask])), choice.entropy()


def _values(critic, episode):
    return torch.cat([_outputs(critic, row)[:, 0] for row in episode])


def _advantages(algorithm, episodes, values, penalties):
    if algorithm.kl_in_reward and algorithm.name == "reinforce++":
        to_go = [each[0].reward - own.flip(0).cumsum(0).flip(0) for each, own in zip(episodes, penalties, strict=True)]
        return _whitened(to_go), None
    if not (critic := algorithm.critic):
        given = _grpo(episodes, penalties) if algorithm.kl_in_reward else [each[0].advantage for each in episodes]
        return [torch.full_like(value, each) for each, value in zip(given, values, strict=True)], None
    raw = [-each for each in penalties]
    for episode, value, advantage in zip(episodes, values, raw, strict=True):
        advantage[-1] += episode[0].reward - value[-1]
        for t in reversed(range(len(value) - 1)):
            advantage[t] += critic.gamma * (value[t + 1] + critic.lambda_ * advantage[t + 1]) - value[t]
    return _whitened(raw), list(map(torch.add, raw, values))


def _grpo(episodes, penalties):
    rewards = np.array([each[0].reward - own.sum().item() for each, own in zip(episodes, penalties, strict=True)])
    groups = np.array([each[0].episode.partition("/")[0] for each in episodes])
    peers = [rewards[groups == group] for group in groups]
    return [(reward - own.mean()) / (own.std(ddof=1) + 1e-6) for reward, own in zip(rewards, peers, strict=True)]


def _whitened(raw):
    deviation, mean = torch.std_mean(torch.cat(raw))
    return [(each - mean) / deviation for each in raw]


def _value_loss(now, before, returns):
    return torch.maximum((now - returns) ** 2, (before + (now - before).clamp(-0.5, 0.5) - returns) ** 2) / 2


def _loss(spec, policy, first, episode, before, advantages):
    algorithm, parts = spec.algorithm, []
    for row, advantage in zip(episode, advantages.split([int(r.loss_mask.sum()) for r in episode]), strict=True):
        logprobs, entropy = _logprobs(policy, row, spec)
        if row.teacher is not None:
            gap = torch.tensor((row.teacher - row.logprobs)[row.loss_mask])
            advantage = gap if algorithm.name == "distill" else advantage + algorithm.teacher_coefficient * gap
        change = logprobs - before[id(row)]
        ratio = change.mean().exp() if algorithm.name == "gspo" else change.exp()
        weight = (before[id(row)] - torch.tensor(row.logprobs[row.loss_mask])).exp().clamp(max=2)
        if algorithm.name == "gspo":
            ratio = ratio.detach() * (logprobs - logprobs.detach()).exp()
        clipped = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
        if algorithm.name == "sft":
            loss, weight = -logprobs, 1
        elif algorithm.loss:
            loss = change.square() - advantage * logprobs
        elif algorithm.name == "cispo":
            loss = -clipped.detach() * advantage * logprobs
        else:
            loss = -torch.minimum(ratio * advantage, clipped * advantage)
            if algorithm.name != "gspo":
                loss = torch.where(advantage < 0, torch.minimum(loss, -algorithm.dual_clip * advantage), loss)
        away = _logprobs(first, row, spec)[0].detach() - logprobs
        kl = (away.exp() - away - 1).clamp(max=10)
        parts.append(weight * loss + algorithm.kl_coefficient * kl - algorithm.entropy_coefficient * entropy)
    return torch.cat(parts)


def _aggregate(mode, losses, longest):
    if mode == "token-mean":
        return torch.cat(losses).mean()
    per_episode = torch.stack([each.mean() if mode == "seq-mean-token-mean" else each.sum() for each in losses])
    return per_episode.mean() / (longest if mode.endswith("norm") else 1)
