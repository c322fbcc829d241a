"""The GPU's one-kernel attention, with plain torch in place of the kernel. tests/gpu has the real one."""

import itertools

import pytest
import torch

from kuberl.models import attention
from tests.support.attention import output_and_gradients


def kernel(query, key, value, query_starts, key_starts, most_queries, most_keys, *, scale, window_size):
    """What flash attention's variable-length form is documented to do."""
    assert (most_queries, most_keys) == (query_starts.diff().max(), key_starts.diff().max())
    outputs = []
    for q, k in zip(
        *(itertools.starmap(slice, itertools.pairwise(s.tolist())) for s in (query_starts, key_starts)), strict=True
    ):
        scores = torch.einsum("qhd,khd->hqk", query[q], key[k]) * scale
        queries, keys = scores.shape[1:]
        behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        hidden = (behind < -window_size[1]) | (behind > (keys if window_size[0] < 0 else window_size[0]))
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value[k]))
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [None, 4])
def test_one_kernel_for_all_sequences_gives_what_one_for_each_does(monkeypatch, window):
    expected = output_and_gradients(window, "cpu", torch.float32)
    monkeypatch.setattr(attention, "has_flash", lambda query: True)
    monkeypatch.setattr(attention, "varlen_attn", kernel)
    torch.testing.assert_close(output_and_gradients(window, "cpu", torch.float32), expected, atol=1e-4, rtol=0)
