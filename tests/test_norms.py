import pytest
import torch

from kuberl.models.forward import fuse_norms
from tests.support import tiny


@pytest.mark.parametrize(("kind", "fused"), [("llama", 5), ("qwen3", 9), ("gemma2", 0), ("gpt2", 0)])
def test_only_the_usual_norms_are_fused_and_the_output_stays(tmp_path, kind, fused):
    model, token_ids = tiny.plain(tiny.save(tmp_path, kind)), torch.arange(9)[None]
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    expected = model(token_ids).logits
    fuse_norms(model)
    assert sum("forward" in vars(module) for module in model.modules()) == fused
    torch.testing.assert_close(model(token_ids).logits, expected, atol=1e-4, rtol=0)
