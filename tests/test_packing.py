import random

import numpy as np
import pytest
import torch

from kuberl.models.attention import Packed
from kuberl.trainer.packing import divide
from kuberl.v1.coordinator_pb2 import StepSettings
from tests.support import ranks

SETTINGS = StepSettings(mini_batches=1, loss_aggregation="token-mean")


def test_a_groups_prompt_is_packed_once_and_nothing_is_padded():
    group = ranks.samples()[:3]
    (share,) = divide(ranks.episodes(group), 1, 4096, SETTINGS)
    (micro_batch,) = share.updates[0]
    assert len(micro_batch.token_ids) == 9 + sum(len(sample.token_ids) - 9 - 1 for sample in group)


@pytest.mark.parametrize("seed", range(40))
def test_packing_keeps_each_token_with_its_own_sample(seed):
    draw, batch = random.Random(seed), []
    count, limit = draw.randint(1, 5), draw.randint(1, 120)
    for index in range(draw.randint(1, 30)):
        prompt = [7] * draw.choice([1, 4, 25])
        token_ids = np.array(prompt + [1000 * (index + 1) + n for n in range(draw.randint(1, 30))], np.int32)
        mask = token_ids >= 1000
        batch.append(ranks.Row(token_ids, mask, -token_ids.astype(np.float32), float(index % 5 and index), str(index)))
    shares = divide(ranks.episodes(batch), count, limit, SETTINGS)
    assert len({tuple(micro_batch.learns for micro_batch in share.updates[0]) for share in shares}) == 1
    found = []
    for micro_batch in (micro_batch for share in shares for micro_batch in share.updates[0]):
        assert len(micro_batch.token_ids) <= limit or len(micro_batch.episodes) == 1
        before = micro_batch.token_ids[micro_batch.sources]
        found += zip(
            micro_batch.targets, before, micro_batch.columns["logprobs"], micro_batch.columns["advantages"], strict=True
        )
    expected = [
        (s.token_ids[i], s.token_ids[i - 1], s.logprobs[i], s.advantage)
        for s in batch
        for i in np.flatnonzero(s.loss_mask)
    ]
    assert sorted(found) == sorted(expected)
    assert {share.episode_tokens.sum() for share in shares} == {len(expected)}


@pytest.mark.parametrize("seed", range(20))
def test_the_copies_of_prompts_keys_stay_within_their_limit(seed):
    draw, batch = random.Random(seed), []
    for index in range(150):
        prompt = [7] * draw.choice([3, 40, 90])
        token_ids = np.array(prompt + [8] * draw.randint(2, 4), np.int32)
        batch.append(ranks.Row(token_ids, token_ids == 8, np.zeros(len(token_ids), np.float32), 1.0, str(index)))

    def most_keys(**limit):
        micro_batches = [
            each for share in divide(ranks.episodes(batch), 2, 200, SETTINGS, **limit) for each in share.updates[0]
        ]
        assert sum(len(each.episodes) for each in micro_batches) == 150
        return max(len(Packed(each.groups, torch.device("cpu")).flash.seen) for each in micro_batches)

    assert most_keys(keys_per_token=9) <= 9 * 200 < most_keys()


@pytest.mark.parametrize("seed", range(60))
def test_each_trained_token_of_a_tree_sees_its_own_history_and_nothing_else(seed):
    draw = random.Random(seed)
    batch = ranks.branching(draw, draw.randint(1, 25), vocabulary=3)
    limit, keys = draw.choice([1, 150, 400, 10_000]), draw.choice([2, 9])
    found = []
    for share in divide(ranks.episodes(batch), draw.randint(1, 3), limit, SETTINGS, keys_per_token=keys):
        for each in share.updates[0]:
            flash = (packed := Packed(each.groups, torch.device("cpu"))).flash
            assert (len(each.token_ids) <= limit and len(flash.seen) <= keys * limit) or len(each.episodes) <= 1
            for source, target in zip(each.sources, each.targets, strict=True):
                segment = int(torch.searchsorted(flash.query_starts, source, right=True)) - 1
                seen = flash.seen[flash.key_starts[segment] :][: packed.positions[source] + 1]
                assert seen[-1] == source
                found.append([*each.token_ids[seen.numpy()], target])
    assert sorted(found) == sorted(list(s.token_ids[: i + 1]) for s in batch for i in np.flatnonzero(s.loss_mask))


def test_a_history_that_is_rewritten_at_each_turn_is_packed_once():
    draw, history, batch = np.random.default_rng(0), [], []
    for _ in range(8):
        history += list(draw.integers(1000, size=50))
        token_ids = np.array([*history, *draw.integers(1000, 2000, size=20)], np.int32)
        batch.append(ranks.Row(token_ids, token_ids >= 1000, np.zeros(len(token_ids), np.float32), 1.0, "0"))
    (share,) = divide(ranks.episodes(batch), 1, 4096, SETTINGS)
    assert [len(each.token_ids) for each in share.updates[0]] == [8 * (50 + 19)]
