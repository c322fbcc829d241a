import dataclasses
import json
from pathlib import Path

import pytest
import torch

from kuberl.algorithms import advantages, functions, kl_penalty, losses
from kuberl.algorithms.schedules import learning_rate
from kuberl.coordinator import service, shaping
from kuberl.episodes import Episode, GroupId
from kuberl.errors import InputError, JobError
from kuberl.runner.groups import with_overlong_penalty
from kuberl.samples import SampleBuilder
from kuberl.spec.algorithm import Algorithm, FilterGroups, Function, OverlongBuffer
from kuberl.spec.job import Training
from kuberl.trainer.objective import Tokens, objective
from kuberl.v1.coordinator_pb2 import StepSettings

ORACLES = json.loads((Path(__file__).parent / "data/oracles.json").read_text())
INPUTS = {name: torch.tensor(values, dtype=torch.float64) for name, values in ORACLES["inputs"].items()}
MASK = INPUTS["mask"].bool()
LENGTHS = MASK.sum(1)
KL = (INPUTS["proximal_logprobs"] - INPUTS["reference_logprobs"])[MASK]


def assert_matches(found, expected):
    expected = torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(found, expected[MASK] if expected.dim() else expected, atol=1e-7, rtol=0)


def episode(reward, length=1, **scores):
    tokens = SampleBuilder()
    tokens.add_sampled([1] * length, [0] * length, 0)
    error = "lost" if reward is None else None
    return Episode(GroupId("t", 0, 0), 0, [tokens.build()], [], "stop", reward, scores, error=error)


def token_advantages(name):
    algorithm, rows = Algorithm(name=name), list(map(episode, INPUTS["rewards"].tolist(), LENGTHS.tolist()))
    function = functions.advantage_of(algorithm)
    step = [each for group in (rows[:4], rows[4:]) for each in shaping.with_advantages(group, function)]
    step = shaping.with_whitened_advantages(step) if algorithm.preset.whitened else step
    return torch.tensor([each.advantage for each in step], dtype=torch.float64).repeat_interleave(LENGTHS)


@pytest.mark.parametrize("oracle", ["grpo", "dr-grpo", "rloo", "reinforce++ (gamma 1)"])
def test_advantages_match_verl(oracle):
    assert_matches(token_advantages(oracle.split()[0]), ORACLES["advantages"][oracle])


@pytest.mark.parametrize("oracle", ["grpo", "dr-grpo", "rloo", "reinforce++ (gamma 1)", "reinforce++ with a baseline"])
def test_advantages_with_kl_in_the_reward_match_verl(oracle):
    own = Function(python="kuberl.verl.functions:baseline") if "baseline" in oracle else None
    algorithm = Algorithm(name=oracle.split()[0], advantage=own, groupSize=4)
    scored = [kl_penalty.Scored(str(index // 4), each, {}) for index, each in enumerate(INPUTS["rewards"].tolist())]
    preset = algorithm.preset
    found = kl_penalty.token_advantages(algorithm, preset.advantage, scored, LENGTHS, 0.3 * KL, whiten=preset.whitened)
    assert_matches(found, ORACLES["kl in the reward"]["advantages"][oracle])


def test_gae_with_kl_in_the_reward_and_the_controller_match_verl():
    expected, values = ORACLES["kl in the reward"], INPUTS["old_values"][MASK]
    raw = advantages.gae(values, INPUTS["rewards"], LENGTHS, 0.99, 0.95, 0.3 * KL)
    assert_matches(raw + values, expected["advantages"]["gae returns"])
    scale = kl_penalty.adapted(1, (kl_penalty.sums(KL, LENGTHS) / LENGTHS).mean().item(), 0.05, len(LENGTHS), 20)
    assert 0.3 * scale == pytest.approx(expected["next coefficient (from 0.3, target 0.05, horizon 20)"])


def test_gae_and_the_value_loss_match_verl():
    values = INPUTS["old_values"][MASK]
    raw = advantages.gae(values, INPUTS["rewards"], LENGTHS, 0.99, 0.95)
    assert_matches(raw + values, ORACLES["advantages"]["gae returns"])
    expected = ORACLES["advantages"]["gae (gamma 0.99, lambda 0.95, whitened)"]
    assert_matches(advantages.whitened(raw, torch.ones_like(raw)), expected)
    loss = losses.value_loss(INPUTS["new_values"][MASK], values, raw + values).mean()
    assert_matches(loss, ORACLES["losses"]["value, clip 0.5, token-mean, against gae returns"]["loss"])


@pytest.mark.parametrize("oracle", [name for name in ORACLES["losses"] if not name.startswith("value")])
def test_each_loss_and_its_gradient_match_verl(oracle):
    name, *words = oracle.replace(",", "").split()
    weights = losses.token_weights(next(word for word in words if "-mean" in word), LENGTHS.numpy(), 7)
    logprobs, proximal = INPUTS["logprobs"][MASK].requires_grad_(), INPUTS["proximal_logprobs"][MASK]
    tokens = Tokens(
        logprobs,
        torch.zeros_like(proximal),
        proximal,
        INPUTS["sampler_logprobs"][MASK] if "weighted" in words else proximal,
        None,
        token_advantages("grpo"),
        MASK.nonzero()[:, 0],
        torch.tensor(weights).repeat_interleave(LENGTHS),
        MASK[MASK],
    )
    settings = StepSettings(loss=name, clip_low=0.2, clip_high=0.28, dual_clip=3, behavior_weight_cap=2)
    own = {"sapo": {"tau_pos": 1.0, "tau_neg": 1.05}, "geo_mean": {}}.get(name)
    algorithm = Algorithm(loss=None if own is None else Function(python=f"kuberl.verl.functions:{name}", args=own))
    loss, _ = objective(functions.loss_of(algorithm, name), tokens, settings)
    loss.backward()
    assert_matches(loss, ORACLES["losses"][oracle]["loss"])
    assert_matches(logprobs.grad, ORACLES["losses"][oracle]["gradient"])


def test_the_kl_estimate_matches_verl():
    assert_matches(losses.kl_estimate(INPUTS["logprobs"], INPUTS["reference_logprobs"])[MASK], ORACLES["kl"]["k3"])


@pytest.mark.parametrize("function", [advantages.grpo, advantages.centred, advantages.leave_one_out])
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [1.0]])
def test_equal_or_lone_rewards_give_exactly_no_advantage(function, rewards):
    assert function(torch.tensor(rewards, dtype=torch.float64)).tolist() == [0] * len(rewards)


def test_one_reward_that_differs_gives_bounded_advantages():
    found = advantages.grpo(torch.tensor([0.35] * 7 + [0], dtype=torch.float64))
    assert found.tolist() == pytest.approx([8**-0.5] * 7 + [-7 * 8**-0.5], rel=1e-4)


def test_an_episode_counts_once_in_its_group_however_many_sequences_it_has():
    group = list(map(episode, [1.0, 0.0, 1.0, 0.0]))
    group[0] = dataclasses.replace(group[0], sequences=group[0].sequences * 3)
    found = shaping.with_advantages(group, functions.advantage_of(Algorithm(name="dr-grpo")))
    sent = [each.advantage for part in service._parts(found) for each in part.sequences]
    assert sent == [0.5, 0.5, 0.5, -0.5, 0.5, -0.5]


def test_a_failed_episode_is_left_out_of_its_group():
    group, third = list(map(episode, [1.0, None, 1.0, 0.0])), 3**-0.5
    found = [each.advantage for each in shaping.with_advantages(group, functions.advantage_of(Algorithm()))]
    assert found.pop(1) is None
    assert found == pytest.approx([third, third, -2 * third], 1e-5)


def test_an_extreme_ratio_stays_finite():
    logprobs, proximal = torch.tensor([0.0, -200.0], requires_grad=True), torch.tensor([-200.0, 0.0])
    loss = losses.ppo(logprobs, proximal, torch.tensor([-1.0, 1.0]), 0.2, 0.2, 3)
    loss = loss * losses.behavior_weights(proximal, torch.tensor([-400.0, 0.0]), 2)
    (loss + losses.kl_estimate(logprobs, proximal)).sum().backward()
    assert loss.isfinite().all() and logprobs.grad.isfinite().all()


@pytest.mark.parametrize(("tokens", "penalty"), [(1, 0), (16384, 0), (17408, -0.25), (20480, -1)])
def test_the_overlong_buffer_is_the_papers(tokens, penalty):
    shaped = with_overlong_penalty(episode(1.0), tokens, 20480, OverlongBuffer())
    assert (shaped.reward, shaped.scores["overlong"]) == (1 + penalty, penalty)


def test_filtering_goes_by_the_named_score_and_gives_up_with_the_reason():
    sieve = shaping.GroupFilter(FilterGroups(metric="right", maxAttempts=2), groups_per_step=1)
    alike = [episode(0.5, right=0.1), episode(0.2, right=0.1), episode(0.1, right=0.1), episode(None)]
    unlike = [episode(1.0, right=0.0), episode(1.0, right=1.0)]
    for _ in range(3):
        assert [each.filtered for each in sieve.apply(alike)] == [True, True, True, False]
        assert all(each.trained for each in sieve.apply(unlike))
    with pytest.raises(InputError, match="no score is 'rigt'; did you mean 'right'"):
        shaping.GroupFilter(FilterGroups(metric="rigt", maxAttempts=9), groups_per_step=1).apply(unlike)
    assert shaping.GroupFilter(FilterGroups(metric="right/acc"), groups_per_step=1).apply(unlike)[0].trained
    sieve.apply(alike)
    with pytest.raises(JobError, match=r"only 0 of 2 groups .* differ in right.* 0\.1 throughout"):
        sieve.apply(alike)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def f(logprobs): return logprobs.sum()", r"should return a tensor of shape \(3,\), not one of shape \(\)"),
        ("def f(advantages): return advantages", "has no gradient"),
        ("def f(log_probs): return log_probs", "log_probs"),
        ("def f(logprobs): return 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_users_loss_is_tried_before_the_job_starts(project, body, message):
    project.write("own.py", body)
    with pytest.raises(InputError, match=f"(?s)spec.algorithm.loss.*{message}"):
        functions.check(project.job("algorithm.loss.python=own.py:f").spec.algorithm)


def test_a_users_advantage_is_tried_too_and_need_not_think_of_a_lone_survivor(project):
    project.write("own.py", "def f(rewards): return rewards / rewards.std()\ndef g(rewards): return rewards.tolist()")
    function = functions.advantage_of(project.job("algorithm.advantage.python=own.py:f").spec.algorithm)
    with pytest.warns(UserWarning, match="degrees of freedom"):
        assert [each.advantage for each in shaping.with_advantages([episode(1.0), episode(None)], function)] == [
            0,
            None,
        ]
    with pytest.raises(InputError, match=r"spec\.algorithm\.advantage: should return a tensor"):
        functions.check(project.job("algorithm.advantage.python=own.py:g").spec.algorithm)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_schedules(schedule, expected):
    training = Training(steps=6, learningRate=1, schedule=schedule, warmupSteps=2)
    assert [learning_rate(training, step, 6) for step in range(1, 7)] == pytest.approx(expected, abs=1e-6)
