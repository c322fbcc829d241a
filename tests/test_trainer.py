import dataclasses
import functools
import math
import random

import pytest
import torch

from kuberl.weights.layout import covers
from tests.support import ranks, reference, tiny
from tests.support.jobs import Project
from tests.support.ranks import flat

LORA = "model.lora={rank: 3, alpha: 12}"
TEACHER = "tasks.0.teacher.name=any"
ALGORITHMS = {
    "grpo": ["algorithm={}"],
    "dapo": ["algorithm={name: dapo, miniBatches: 2, dualClip: 1.1}"],
    "dr-grpo": ["algorithm={name: dr-grpo, miniBatches: 2}"],
    "token-sum": ["algorithm={lossAggregation: seq-mean-token-sum, miniBatches: 3}"],
    "gspo": ["algorithm={name: gspo, miniBatches: 2, clipLow: 0.1, clipHigh: 0.1}"],
    "cispo": ["algorithm={name: cispo, miniBatches: 2}"],
    "kl and entropy": ["algorithm={klCoefficient: 0.5, entropyCoefficient: 0.1, miniBatches: 2}"],
    "ppo": ["algorithm={name: ppo, miniBatches: 2, critic: {learningRate: 1e-3, gamma: 0.9, lambda: 0.8}}"],
    "distill": ["algorithm={name: distill, miniBatches: 2}", TEACHER],
    "rewards and teachers": ["algorithm={teacherCoefficient: 0.3}", TEACHER],
    "kl in the reward": [
        "algorithm={klInReward: {coefficient: 0.5, target: 0.1, horizon: 4}, groupSize: 2, groupsPerStep: 4}"
    ],
    "reinforce++ with kl": [LORA, "algorithm={name: reinforce++, klInReward: {coefficient: 2}}"],
    "ppo with kl and teachers": [
        "algorithm={name: ppo, klInReward: {coefficient: 0.3}, teacherCoefficient: 0.2}",
        TEACHER,
    ],
    "sft": ["algorithm={name: sft}", "tasks.0.rewards=null", "sampling=null"],
    "own loss": ["algorithm={loss: {python: 'own.py:loss'}, miniBatches: 2}"],
    "lora with kl": [LORA, "algorithm={klCoefficient: 0.5, miniBatches: 2}"],
    "recomputed": [LORA, "training.gradientCheckpointing=true"],
}
# In a first step the KL is 0.
STEPS = dict.fromkeys(("ppo", "recomputed", "kl in the reward", "reinforce++ with kl", "ppo with kl and teachers"), 2)
OWN = """
def loss(logprobs, proximal_logprobs, advantages):
    return (logprobs - proximal_logprobs).square() - advantages * logprobs
"""
# Ranks, tokens in a micro-batch, and whether weights and gradients stay gathered through an update.
LAYOUTS = [(1, 1, True), (1, 4096, True), (2, 4096, False), (3, 40, False), (2, 20, True)]


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny_model):
    project = Project(tmp_path_factory.mktemp("ranks"), tiny_model)
    project.write("own.py", OWN)
    return project


@pytest.fixture(scope="module")
def cases(home):
    def samples(name):
        if name == "distill":
            return [dataclasses.replace(row, advantage=0.0) for row in ranks.taught(ranks.samples())]
        return ranks.taught(ranks.samples(), but="2") if "teachers" in name else ranks.samples()

    made = {name: (home.job(*settings).spec, samples(name)) for name, settings in ALGORITHMS.items()}
    return made | {
        "one sample": (home.job().spec, ranks.samples()[:1]),
        "a tree": (home.job().spec, ranks.branching(random.Random(1), 14, longest=20)),
    }


@pytest.fixture(scope="module")
def computed(home, cases):
    def on(count, size, keeps_gathered):
        sized = {name: (*case, size, STEPS.get(name, 1)) for name, case in cases.items()}
        return ranks.run(
            home.folder / f"{count}-{size}",
            count,
            functools.partial(ranks.gradients, keeps_gathered=keeps_gathered),
            sized,
        )

    return {layout: on(*layout) for layout in LAYOUTS}


@pytest.mark.parametrize("name", [*ALGORITHMS, "one sample", "a tree"])
def test_every_gradient_is_that_of_plain_transformers_on_any_ranks_and_micro_batches(cases, computed, name):
    first = computed[LAYOUTS[0]][0][name]
    expected, policy = reference.gradients(*cases[name], STEPS.get(name, 1), first["first"])
    for reports in computed.values():
        report = reports[0][name]
        for update, (found, wanted) in enumerate(zip(report["updates"], expected, strict=True)):
            # Later updates follow one of Adam's, which magnifies rounding in the gradients that are almost 0.
            error = flat(found[key] - wanted[key] for key in wanted).norm() / (flat(wanted.values()).norm() + 1e-9)
            assert found.keys() == wanted.keys() and error < (2e-3 if update else 1e-5), (update, error)
        assert report["metrics"][0] == pytest.approx(first["metrics"][0], rel=2e-3, abs=1e-5, nan_ok=True)
        assert report["metrics"][0]["clip_fraction"] > 0 or name not in ("dapo", "gspo", "cispo", "ppo")
        if cases[name][0].model.lora:
            assert_served_merged([each[name]["shards"] for each in reports], policy, cases[name][0])


def assert_served_merged(shards, adapted, spec):
    served, tokens = tiny.plain(spec.model.name), range(20)
    data = torch.cat([data for _, data in sorted((each for rank in shards for each in rank), key=lambda s: s[0])])
    before = tiny.logprobs(served, tokens, 1)
    torch.nn.utils.vector_to_parameters(data.view(torch.float32), served.parameters())
    torch.testing.assert_close(tiny.logprobs(served, tokens, 1), tiny.logprobs(adapted, tokens, 1), atol=1e-3, rtol=0)
    assert (tiny.logprobs(served, tokens, 1) - before).abs().max() > 0.02


@pytest.fixture(scope="module")
def reports(home):
    """By rank count. Two ranks save a checkpoint; one and three go on from it."""
    spec = home.job("training.weightDecay=0.1", "training.maxGradNorm=0.05").spec
    return {n: ranks.run(home.folder / str(n), n, ranks.updates, spec, home.folder / "saved") for n in (2, 3, 1)}


@pytest.mark.parametrize("count", [1, 2, 3])
def test_updates_are_plain_adamw_across_a_checkpoint_and_skipped_steps(reports, tiny_model, count):
    model, norms = tiny.plain(tiny_model), []
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.1)
    for batch in (ranks.samples(), ranks.samples()[9:], ranks.samples()):
        tiny.reference_loss(model, [vars(sample) for sample in batch], 0.7).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05).item())
        optimiser.step()
        optimiser.zero_grad()
    assert norms[0] > 0.05
    assert [step["grad_norm"] for step in reports[2][0]["steps"]] == pytest.approx(norms[:2], rel=1e-4)
    assert not any(math.isfinite(report["poisoned"]["grad_norm"]) for report in reports[count])
    torch.testing.assert_close(reports[count][0]["weights"], dict(model.named_parameters()), atol=3e-5, rtol=0)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_ranks_shards_make_up_the_weights(reports, count):
    expected = flat(reports[count][0]["weights"].values()).view(torch.uint8)
    shards = [shard for report in reports[count] for shard in report["shards"]]
    assert covers([(offset, offset + len(data)) for offset, data in shards], len(expected))
    assert all(torch.equal(data, expected[offset : offset + len(data)]) for offset, data in shards)
