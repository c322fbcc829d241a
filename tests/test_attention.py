"""The GPU's one-kernel attention, with plain torch in place of the kernel. tests/gpu has the real one."""

import pytest
import torch

from tests.support import flash
from tests.support.attention import output_and_gradients


@pytest.mark.parametrize("window", [None, 4])
def test_one_kernel_for_all_sequences_gives_what_one_for_each_does(monkeypatch, window):
    expected = output_and_gradients(window, "cpu", torch.float32)
    flash.pretend(monkeypatch.setattr)
    flash.KEY_HEADS.clear()
    torch.testing.assert_close(output_and_gradients(window, "cpu", torch.float32), expected, atol=1e-4, rtol=0)
    assert {2} == flash.KEY_HEADS, "keys are not copied for each of the four query heads"
