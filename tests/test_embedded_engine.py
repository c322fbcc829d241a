import asyncio
import math
import random

import pytest
import torch

from kuberl.models import loading, onednn
from kuberl.rollout import embedded, shared_prompts
from kuberl.rollout.cache import Cache
from kuberl.rollout.rows import Asked, PackedRows
from kuberl.rollout.sampling import sample
from kuberl.spec.model import Model
from kuberl.v1.rollout_pb2 import GenerateRequest
from kuberl.weights.layout import Layout
from tests.support import contract, tiny
from tests.support.contract import PROMPT, EngineContract, Reply, assert_sampled_from, serve_replica


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    sizes = {"intermediate_size": onednn.SMALLEST_LAYER // 32}  # so that it has packed weights to renew
    with serve_replica(tmp_path_factory.mktemp("replica"), rollout={"engine": "transformers"}, sizes=sizes) as served:
        yield served


class TestEmbeddedEngine(EngineContract):
    pass


async def test_it_takes_buckets_and_serves_nothing_after_an_update_that_broke_off(tmp_path):
    options = {"patch": contract.SMALL_BUCKETS, "sizes": {"intermediate_size": 1500}}
    with serve_replica(tmp_path, rollout={"engine": "transformers", "staging": "buckets"}, **options) as served:
        await contract.check_buckets(served)


def test_the_log_probability_includes_the_temperature_once():
    token, logprob = sample(torch.tensor([[2.0, 0.0]]), torch.tensor([0.5]), torch.ones(1), torch.zeros(1).double())
    assert token == 0
    assert logprob.item() == pytest.approx(-math.log1p(math.exp(-4)), abs=1e-6)


@pytest.mark.parametrize("size", [5, 256, 1000])
def test_a_draw_is_the_token_at_which_the_running_sum_passes_it(size):
    draw = torch.Generator().manual_seed(size)
    logits = (3 * torch.randn(400, size, generator=draw)).masked_fill(torch.arange(size) % 4 < 1, -torch.inf)
    logits[:, -1] = -torch.inf
    uniforms = torch.rand(400, generator=draw, dtype=torch.float64)
    uniforms[:2] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    tokens, logprobs = sample(logits, torch.ones(400), torch.ones(400), uniforms)
    ends = logits.double().softmax(-1).cumsum(-1).gather(-1, tokens[:, None])[:, 0]
    assert logprobs.isfinite().all()
    assert ((ends - logprobs.exp() - 1e-6 <= uniforms) & (uniforms <= ends + 1e-6)).all()


async def generate_all(folder, prompts, later=(), **options):
    model = loading.pretrained(Model(name=str(folder)), torch.float32)
    engine = embedded.EmbeddedEngine(model, Layout.of(model.named_parameters(), "float32"), **options)
    computed = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))

    async def one(seed, prompt):
        request = GenerateRequest(token_ids=prompt, max_new_tokens=6, temperature=0.7, top_p=1, seed=seed)
        pieces = [piece async for piece in engine.generate(request)]
        return Reply([new.token_ids[0] for new in pieces], [new.logprobs[0] for new in pieces], set(), 0)

    running = asyncio.create_task(engine.run())
    replies = await asyncio.gather(*(one(seed, prompt) for seed, prompt in enumerate(prompts)))
    replies += [await one(0, prompt) for prompt in later]
    running.cancel()
    return replies, computed


async def test_a_prompt_is_computed_once_even_when_its_group_must_queue(tiny_model, monkeypatch):
    monkeypatch.setattr(embedded, "MAX_ROWS", 3)
    _, computed = await generate_all(tiny_model, [PROMPT] * 8)
    assert sum(computed) == len(PROMPT) + 8 * 5
    assert sorted(computed)[-2] == 3


async def test_a_prompt_goes_on_from_one_that_begins_alike(tiny_model):
    together, later = [PROMPT[:30], [*PROMPT[:20], 5, 6]], [PROMPT[:50], PROMPT[:40], PROMPT[::-1]]
    replies, computed = await generate_all(tiny_model, together, later)
    assert computed[::6] == [30 + 2, 20, 1, len(PROMPT)]
    for reply, prompt in zip(replies, together + later, strict=True):
        assert_sampled_from(tiny.plain(tiny_model), reply, prompt)


async def test_rows_read_one_copy_of_their_prompt_while_others_join_and_leave(tiny_model, monkeypatch):
    calls, attend = [], shared_prompts.SharedPrompts.attend
    monkeypatch.setattr(shared_prompts, "LEAST_SAVING", 1)
    monkeypatch.setattr(shared_prompts.SharedPrompts, "attend", lambda *args: calls.append(1) or attend(*args))
    model = loading.pretrained(Model(name=str(tiny_model)), torch.float32).requires_grad_(False)
    rows, plain, draw, sequences = PackedRows(model, 4096), tiny.plain(tiny_model), random.Random(0), []
    prompts = [PROMPT[:20], PROMPT[:33], PROMPT[::-1]]
    for step in range(30):
        if step % 5 == 0:
            joining = [list(draw.choice(prompts[step // 15 :])) for _ in range(7)]
            rows.add([Asked(tuple(each)) for each in joining])
            sequences += joining
        rows.remove(row := draw.randrange(len(sequences)))
        sequences[row] = sequences[-1]
        sequences = [[*each, draw.randrange(200)] for each in sequences[:-1]]
        with torch.no_grad():
            found = rows.extend([each[-1] for each in sequences])
            expected = torch.stack([plain(torch.tensor([each])).logits[0, -1] for each in sequences])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert 10 < len(calls) < 60


async def test_the_cache_stays_within_its_plan_when_long_prompts_follow_many_short_ones(tiny_model, monkeypatch):
    reserved, resized = [], Cache._resized
    monkeypatch.setattr(Cache, "_resized", lambda self, old: reserved.append(new := resized(self, old)) or new)
    prompts = [PROMPT[:2]] * 20 + [PROMPT[:9]] * 7 + [PROMPT * 2] * 3 + [PROMPT[:3]] * 20
    replies, _ = await generate_all(tiny_model, prompts, cache_tokens=300)
    assert max(each.shape[0] * each.shape[2] for each in reserved) <= 600
    for reply, prompt in zip(replies, prompts, strict=True):
        assert_sampled_from(tiny.plain(tiny_model), reply, prompt)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", {"tie_word_embeddings": False}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": 5}),
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
        ("gpt2", {}),
    ],
)
async def test_other_architectures(tmp_path, monkeypatch, kind, settings):
    monkeypatch.setattr(onednn, "SMALLEST_LAYER", 1)
    monkeypatch.setattr(shared_prompts, "LEAST_SAVING", 1)
    prompts = [PROMPT[:3], PROMPT[:20], PROMPT[:27]] * 3
    replies, _ = await generate_all(tiny.save(tmp_path, kind, **settings), prompts)
    for reply, prompt in zip(replies, prompts, strict=True):
        assert_sampled_from(tiny.plain(tmp_path), reply, prompt)
