"""Fused experts, between a checkpoint's separate tensors and the model's one."""

import pytest
import torch
from safetensors.torch import load_file

from kuberl.models import source, stored
from kuberl.spec.model import Model
from tests.support import tiny

FUSED = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.fixture(params=["qwen3_moe", "mixtral"])
def model(request, tmp_path):
    return Model(name=str(tiny.save(tmp_path, request.param, **tiny.EXPERTS, num_local_experts=5)))


def test_they_are_passed_on_as_views_under_the_checkpoints_names(model):
    parameters = {name: each.detach() for name, each in tiny.plain(model.name).named_parameters()}
    published = dict(source.Publishing(source.skeleton(model)).renamed(parameters.items()))
    torch.testing.assert_close(published, load_file(f"{model.name}/model.safetensors"), atol=0, rtol=0)
    memories = {each.untyped_storage().data_ptr() for each in parameters.values()}
    assert len(published) > len(parameters)
    assert all(each.untyped_storage().data_ptr() in memories for each in published.values())


@pytest.mark.parametrize("rows", [slice(0, 2), slice(2, 5), slice(6, 6)])
def test_a_rank_reads_only_its_own_experts(model, monkeypatch, rows):
    weights, read, mapped = stored.StoredWeights(model, source.skeleton(model)), [], stored.StoredWeights._mapped
    monkeypatch.setattr(stored.StoredWeights, "_mapped", lambda *args: read.append(args[1]) or mapped(*args))
    expected = tiny.plain(model.name).get_parameter(FUSED)[rows]
    assert torch.equal(weights.read(FUSED, rows), expected) and len(read) == 2 * len(expected)


def test_stored_tensors_that_are_no_views_are_placed_by_number(model, monkeypatch):
    monkeypatch.setattr(
        source._NoPacking, "__torch_function__", lambda _, func, __, args=(), kwargs=None: func(*args, **kwargs or {})
    )
    found = stored.StoredWeights(model, source.skeleton(model)).read(FUSED, slice(1, 4))
    assert torch.equal(found, tiny.plain(model.name).get_parameter(FUSED)[1:4])
