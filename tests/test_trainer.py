import math
import random

import numpy as np
import pytest
import torch

from kuberl.trainer.packing import Sample, divide
from kuberl.weights.layout import covers
from tests.support import ranks, tiny
from tests.support.jobs import Project


@pytest.fixture(scope="module")
def reports(tmp_path_factory, tiny_model):
    """By rank count. Two ranks save a checkpoint; one and three go on from it, and one recomputes activations."""
    project = Project(tmp_path_factory.mktemp("ranks"), tiny_model)
    found = {2: ranks.run(project.path, project.folder / "2", 2)}
    found[3] = ranks.run(project.path, project.folder / "3", 3, project.folder / "2/checkpoint")
    project.manifest(training={"steps": 1, "gradientCheckpointing": True})
    found[1] = ranks.run(project.path, project.folder / "1", 1, project.folder / "2/checkpoint")
    return found


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("case", [*ranks.MICRO_BATCHES, "one sample"])
def test_the_gradient_is_that_of_plain_transformers(reports, tiny_model, count, case):
    loss, expected = ranks.reference_gradient(tiny_model, ranks.samples()[: 1 if case == "one sample" else None])
    metrics, gradient = reports[count][0][case]
    assert metrics["loss"] == pytest.approx(loss, abs=1e-5)
    torch.testing.assert_close(gradient, expected, atol=5e-6, rtol=1e-4)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_updates_are_plain_adamw_across_a_checkpoint_and_skipped_steps(reports, tiny_model, count):
    model, settings, norms = tiny.plain(tiny_model), ranks.SETTINGS, []
    optimiser = torch.optim.AdamW(model.parameters(), settings.learning_rate, weight_decay=settings.weight_decay)
    for batch in (ranks.samples(), ranks.samples()[9:], ranks.samples()):
        tiny.reference_loss(model, [vars(sample) for sample in batch], settings.temperature).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm).item())
        optimiser.step()
        optimiser.zero_grad()
    assert norms[0] > settings.max_grad_norm
    assert [step["grad_norm"] for step in reports[2][0]["steps"]] == pytest.approx(norms[:2], rel=1e-4)
    assert not any(math.isfinite(report["poisoned"]["grad_norm"]) for report in reports[count])
    torch.testing.assert_close(reports[count][0]["weights"], dict(model.named_parameters()), atol=3e-5, rtol=0)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_ranks_shards_make_up_the_weights(reports, count):
    expected = torch.cat([tensor.flatten() for tensor in reports[count][0]["weights"].values()]).view(torch.uint8)
    shards = [shard for report in reports[count] for shard in report["shards"]]
    assert covers([(offset, offset + len(data)) for offset, data in shards], len(expected))
    assert all(torch.equal(data, expected[offset : offset + len(data)]) for offset, data in shards)


def test_a_groups_prompt_is_packed_once_and_nothing_is_padded():
    group = ranks.samples()[:3]
    (share,) = divide(group, 1, 4096)
    (micro_batch,) = share.micro_batches
    assert len(micro_batch.token_ids) == 9 + sum(len(sample.token_ids) - 9 - 1 for sample in group)


@pytest.mark.parametrize("seed", range(40))
def test_packing_keeps_each_token_with_its_own_sample(seed):
    draw, batch = random.Random(seed), []
    count, limit = draw.randint(1, 5), draw.randint(1, 120)
    for index in range(draw.randint(1, 30)):
        prompt = [7] * draw.choice([1, 4, 25])
        token_ids = np.array(prompt + [1000 * (index + 1) + n for n in range(draw.randint(1, 30))], np.int32)
        mask = token_ids >= 1000
        batch.append(Sample(token_ids, mask, -token_ids.astype(np.float32), float(index % 5 and index)))
    shares = divide(batch, count, limit)
    assert len({tuple(micro_batch.learns for micro_batch in share.micro_batches) for share in shares}) == 1
    found = []
    for micro_batch in (micro_batch for share in shares for micro_batch in share.micro_batches):
        assert len(micro_batch.token_ids) <= limit or sum(len(bundle.replies) for bundle in micro_batch.bundles) == 1
        before = micro_batch.token_ids[micro_batch.sources]
        found += zip(micro_batch.targets, before, micro_batch.sampler_logprobs, micro_batch.advantages, strict=True)
    expected = [
        (s.token_ids[i], s.token_ids[i - 1], s.logprobs[i], s.advantage)
        for s in batch
        for i in np.flatnonzero(s.loss_mask)
    ]
    assert sorted(found) == sorted(expected)
    assert {share.step_tokens for share in shares} == {len(expected)}
