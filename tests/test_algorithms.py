import json
from pathlib import Path

import pytest
import torch

from kuberl.algorithms.advantages import grpo
from kuberl.algorithms.losses import TrainedTokens, behavior_weights, clipped_surrogate
from kuberl.algorithms.schedules import learning_rate
from kuberl.coordinator.groups import with_advantages
from kuberl.episodes import Episode, GroupId
from kuberl.spec.job import Training

ORACLES = json.loads((Path(__file__).parent / "data/oracles.json").read_text())
INPUTS = {name: torch.tensor(values, dtype=torch.float64) for name, values in ORACLES["inputs"].items()}
MASK = INPUTS["mask"].bool()


def assert_matches(found, expected):
    torch.testing.assert_close(found, torch.tensor(expected, dtype=torch.float64), atol=1e-9, rtol=0)


def token_advantages():
    return torch.cat([grpo(INPUTS["rewards"][INPUTS["group"] == group]) for group in (0, 1)])[:, None] * MASK


def test_grpo_advantages_match_verl():
    assert_matches(token_advantages(), ORACLES["advantages"]["grpo"])


@pytest.mark.parametrize("weighted", [False, True])
def test_the_loss_and_its_gradient_match_verl(weighted):
    logprobs = INPUTS["logprobs"].clone().requires_grad_()
    arrays = (logprobs, INPUTS["proximal_logprobs"], INPUTS["sampler_logprobs"], token_advantages())
    tokens = TrainedTokens(*(array[MASK] for array in arrays))
    losses = clipped_surrogate(tokens, 0.2, 0.28, dual_clip=3) * (behavior_weights(tokens, 2) if weighted else 1)
    losses.mean().backward()
    expected = ORACLES["losses"][
        "ppo, dual clip 3, token-mean" + ", weighted by min(exp(proximal - sampler), 2)" * weighted
    ]
    assert_matches(losses.mean(), expected["loss"])
    assert_matches(logprobs.grad, expected["gradient"])


@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [1.0]])
def test_equal_or_lone_rewards_give_exactly_no_advantage(rewards):
    assert grpo(torch.tensor(rewards, dtype=torch.float64)).tolist() == [0] * len(rewards)


def test_a_failed_episode_is_left_out_of_its_group():
    group = [Episode(GroupId("t", 0, 0), n, [], [], "stop", reward) for n, reward in enumerate([1.0, None, 1.0, 0.0])]
    third = 3**-0.5
    advantages = [episode.advantage for episode in with_advantages(group)]
    assert advantages.pop(1) is None
    assert advantages == pytest.approx([third, third, -2 * third], 1e-5)


def test_an_extreme_ratio_stays_finite():
    logprobs = torch.tensor([0.0, -200.0], requires_grad=True)
    tokens = TrainedTokens(
        logprobs, torch.tensor([-200.0, 0.0]), torch.tensor([-400.0, 0.0]), torch.tensor([-1.0, 1.0])
    )
    loss = (clipped_surrogate(tokens) * behavior_weights(tokens, 2)).sum()
    loss.backward()
    assert loss.isfinite() and logprobs.grad.isfinite().all()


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
