import random

import pytest
import torch

from kuberl.weights.frames import delta, place


@pytest.mark.parametrize("seed", range(30))
def test_a_delta_gives_back_every_bit(seed):
    """Of any bits at all, so NaNs and both zeros are among them."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    words, share = draw.choice([500, 70_001, 1 << 19]), draw.choice([0, 1e-5, 0.01, 0.25])
    old, noise = torch.randint(-(1 << 15), 1 << 15, (2, words), dtype=torch.int16, generator=generator)
    new = torch.where(torch.rand(words, generator=generator) < share, noise, old)
    new[draw.choice([0, -1])] += 1
    old, new = old.view(torch.uint8), new.view(torch.uint8)
    frame, base = delta(old, new, 6), torch.cat([torch.zeros(6, dtype=torch.uint8), old])
    for target in (torch.zeros_like(base), base):
        assert place(frame, target, base) == (6, len(base)) and torch.equal(target[6:], new)


@pytest.mark.parametrize("words", [10, 100_000])
def test_a_range_that_has_mostly_changed_goes_as_it_is(words):
    assert delta(torch.zeros(2 * words, dtype=torch.uint8), torch.ones(2 * words, dtype=torch.uint8), 0) is None
