import asyncio

import pytest
import torch

from kuberl.models import loading, source
from kuberl.rollout import decoding
from kuberl.rollout.main import build_engine
from kuberl.rollout.rows import Asked, PackedRows
from kuberl.spec.model import Model
from kuberl.v1.rollout_pb2 import GenerateRequest
from tests.support import architectures, graphs, tiny
from tests.support.architecture_settings import FAMILIES


@pytest.fixture
def captured(monkeypatch):
    monkeypatch.setattr(decoding, "KEYS_AT_ONCE", 16)
    monkeypatch.setattr(decoding, "MOST_GRAPHS", 2)
    return graphs.pretend(monkeypatch)


def load(folder):
    return loading.pretrained(Model(name=str(folder)), torch.float32).requires_grad_(False)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("qwen3", {}), ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.5})],
)
def test_replayed_steps_give_the_logits_of_plain_transformers(tmp_path, captured, kind, settings):
    folder = tiny.save(tmp_path, kind, **settings)
    graphs.assert_decodes_as(tiny.plain(folder), PackedRows(load(folder), 4096))
    assert len(captured) + sum(each.replays for each in captured) == 45
    assert 3 < len(captured) < 10


@pytest.mark.parametrize("family", ["Qwen3.5", "gpt-oss"])
def test_recurrent_states_and_sinks_are_replayed_too(tmp_path, captured, family):
    kind, settings, _ = FAMILIES[family]
    plain = architectures.load(architectures.save(tmp_path, kind, **settings), tmp_path)
    graphs.assert_decodes_as(plain, PackedRows(load(tmp_path), 4096), steps=7)
    assert sum(each.replays for each in captured) > 3


def test_a_model_whose_step_waits_for_the_gpu_is_not_captured(tmp_path, captured):
    folder = tiny.save(tmp_path, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    graphs.assert_decodes_as(tiny.plain(folder), PackedRows(load(folder), 4096), steps=3)
    assert not captured


@pytest.mark.parametrize("eager", [False, True])
async def test_enforce_eager_turns_them_off(project, captured, eager):
    project.manifest()
    spec = project.job(f"rollout={{engine: transformers, engineArgs: {{enforce_eager: {eager}}}}}").spec
    layout = loading.layout_of(source.skeleton(spec.model), "float32")
    engine = build_engine(spec, layout, "127.0.0.1", None, pretrained=True)
    running = asyncio.create_task(engine.run())
    asked = GenerateRequest(token_ids=[1, 2, 3], max_new_tokens=4, temperature=1, top_p=1)
    assert len([piece async for piece in engine.generate(asked)]) == 4
    running.cancel()
    engine.close()
    assert bool(captured) != eager


def wake(model, rows):
    for each in model.parameters():
        each.data = each.data.clone()
    rows.forget_weights()


def grow_the_cache(model, rows):
    rows.add([Asked((7,))] * 8)
    for row in range(8, 0, -1):
        rows.remove(row)


def empty_the_cache(model, rows):
    rows.remove(0)
    rows.add([Asked((1, 2, 3, 4))])


@pytest.mark.parametrize("move", [wake, grow_the_cache, empty_the_cache])
@torch.inference_mode()
def test_it_captures_again_once_memory_has_moved(tiny_model, captured, move):
    rows = PackedRows(model := load(tiny_model), 4096)
    rows.add([Asked((1, 2, 3))])
    rows.extend([4])
    move(model, rows)
    rows.extend([5])
    expected = tiny.plain(tiny_model)(torch.tensor([[1, 2, 3, 4, 5, 6]])).logits[:, -1]
    torch.testing.assert_close(rows.extend([6]), expected, atol=1e-4, rtol=0)
    assert [each.replays for each in captured] == [0, 1]
