"""Checkpoints in FP8 and MXFP4, against transformers' own dequantisation."""

import pytest
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from kuberl.errors import InputError
from kuberl.models import loading, source
from kuberl.models.stored import StoredWeights
from kuberl.runs.export import export
from kuberl.spec.model import Model
from tests.support import quantised, tiny

FORMATS = {
    "fp8": ("qwen3_moe", tiny.EXPERTS, quantised.to_fp8, FineGrainedFP8Config),
    "mxfp4": ("gpt_oss", {"num_local_experts": 3, "num_experts_per_tok": 2}, quantised.to_mxfp4, Mxfp4Config),
}


@pytest.mark.parametrize("name", FORMATS)
def test_it_loads_by_rows_and_is_exported_unquantised(tmp_path, name):
    kind, settings, quantise, config = FORMATS[name]
    quantise(folder := tiny.save(tmp_path / "model", kind, **settings))
    model = Model(name=str(folder))
    expected = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config(dequantize=True)
    )
    stored = StoredWeights(model, loading.checked_skeleton(model))
    stored.check()
    export(model, None, tmp_path / "exported", "float32")
    exported = tiny.plain(tmp_path / "exported")
    assert "quantization" not in (tmp_path / "exported/config.json").read_text()
    for key, parameter in expected.named_parameters():
        torch.testing.assert_close(stored.read(key, slice(1, 3)), parameter[1:3].float(), atol=1e-7, rtol=0)
        torch.testing.assert_close(exported.get_parameter(key), parameter.float(), atol=1e-7, rtol=0)


def test_a_block_at_the_edge_may_be_cut_short(tmp_path):
    before = tiny.plain(tiny.save(tmp_path))
    quantised.to_fp8(tmp_path, block=(40, 24))
    for name, parameter in loading.pretrained(Model(name=str(tmp_path)), torch.float32).named_parameters():
        torch.testing.assert_close(parameter, before.get_parameter(name), atol=1e-4, rtol=0.07)


@pytest.mark.parametrize("method", ["awq", "gptq", "compressed-tensors"])
def test_other_methods_are_refused_with_the_remedy(tmp_path, method):
    quantised.mark(tiny.save(tmp_path), {"quant_method": method})
    with pytest.raises(InputError, match=f"quantised with {method}.*use the model that it was made from"):
        source.skeleton(Model(name=str(tmp_path)))
