"""Router replay."""

import asyncio
import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from kuberl.errors import InputError
from kuberl.models import loading, routing, source
from kuberl.rollout.embedded import EmbeddedEngine
from kuberl.spec.model import Model
from kuberl.v1.rollout_pb2 import GenerateRequest
from kuberl.weights.layout import Layout
from tests.support import architectures, audit, ranks, routes, templates, tiny
from tests.support.stage import call

SIZES = tiny.EXPERTS | {"num_experts": 8, "num_attention_heads": 4, "num_key_value_heads": 2, "norm_topk_prob": True}


class Routed(ranks.Row):
    def sample(self):
        return dataclasses.replace(plain := super().sample(), columns=plain.columns | {"routed_experts": self.routes})


async def sampled(folder):
    """Two groups of three. The third of each finds its prompt in the cache."""
    model = loading.pretrained(Model(name=str(folder)), torch.float32)
    engine = EmbeddedEngine(model, Layout.of(model.named_parameters(), "float32"), routes=True)

    async def one(n):
        prompt = list(range(10, 15 + 12 * (n % 2)))
        settings = {"max_new_tokens": 3 + n, "temperature": 0.7, "top_p": 1, "seed": n, "given_tokens": len(prompt)}
        pieces = [piece async for piece in engine.generate(GenerateRequest(token_ids=prompt, **settings))]
        token_ids = np.array(prompt + [piece.token_ids[0] for piece in pieces], np.int32)
        logprobs = np.array([np.nan] * len(prompt) + [piece.logprobs[0] for piece in pieces], np.float32)
        row = Routed(token_ids, ~np.isnan(logprobs), logprobs, n - 2.5, str(n))
        parts = [pieces[0].given, *(piece.columns for piece in pieces)]
        row.routes = np.concatenate([part["routed_experts"] for part in parts])
        return row

    running = asyncio.create_task(engine.run())
    rows = [*await asyncio.gather(*map(one, range(4))), *await asyncio.gather(one(4), one(5))]
    running.cancel()
    return rows


def test_the_trainer_keeps_to_the_samplers_experts_after_the_router_is_nudged(project):
    model = tiny.plain(folder := tiny.save(project.folder / "mixture", "qwen3_moe", **SIZES))
    rows = asyncio.run(sampled(folder))
    plain = [vars(row) | {"routed_experts": row.routes.tolist()} for row in rows]
    assert all(routes.own(model, row["token_ids"]).equal(routes.recorded(model, row)) for row in plain)
    for layer in model.model.layers:
        layer.mlp.gate.weight.data += 0.02 * torch.randn_like(layer.mlp.gate.weight)
    model.save_pretrained(folder)
    assert not any(routes.own(model, row["token_ids"]).equal(routes.recorded(model, row)) for row in plain)

    project.manifest(model={"name": str(folder)}, training={"steps": 1, "maxGradNorm": 1e9})
    cases = {on: (project.job(f"algorithm.routerReplay={on}").spec, rows, 30, 1) for on in (True, False)}
    found = ranks.run(project.folder / "ranks", 2, ranks.gradients, cases)[0]
    tiny.reference_loss(model, plain, 0.7, of_row=routes.row_logprobs).backward()
    wanted = ranks.flat(each.grad for each in model.parameters())
    errors = {on: (ranks.flat(found[on]["updates"][0].values()) - wanted).norm() / wanted.norm() for on in cases}
    assert errors[True] < 1e-5 and errors[False] > 1e-2
    assert found[True]["metrics"][0]["logprob_gap"] < found[False]["metrics"][0]["logprob_gap"]


def test_a_whole_job_with_tools_stale_samples_and_a_layout(project):
    chat = {"chat": templates.STYLES["chatml"], "max_position_embeddings": 4096}
    project.model = tiny.save(project.folder / "mixture", "qwen3_moe", **SIZES | chat)
    project.manifest(
        tasks=[project.task(tools=[{"builtin": "python"}], prefill=call("python", code="print(6 * 7)"))],
        algorithm={"groupSize": 2, "groupsPerStep": 2, "maxStaleness": 1, "routerReplay": True},
        training={"steps": 3, "learningRate": 1e-3, "gradientCheckpointing": True},
        trainer={"processes": 2, "parallelism": {"context": 2, "expert": 2}},
        checkpoint={"everySteps": 1},
    )
    project.train()
    audit.assert_trained_as_journalled(project)
    column = pq.read_schema(project.run / "journal/step-000001.parquet").field("routed_experts")
    assert column.type.value_type == pa.binary(4)
    first = tiny.plain(project.model)
    for row in project.journal()[1]:
        assert routes.own(first, row["token_ids"]).equal(routes.recorded(first, row))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "deepseek_v3", "qwen3_next", "glm4_moe"])
def test_other_routers_obey(tmp_path, kind):
    architectures.save(tmp_path, kind, **{"first_k_dense_replace": 1} if kind == "deepseek_v3" else {})
    routing.check(skeleton := source.skeleton(Model(name=str(tmp_path))))
    assert routing.routed_layers(skeleton)


@pytest.mark.parametrize(("kind", "cause"), [("llama", "has no experts"), ("phimoe", "cannot be replayed")])
def test_what_cannot_be_replayed_is_refused(tmp_path, kind, cause):
    architectures.save(tmp_path, kind)
    with pytest.raises(InputError, match=f"spec.algorithm.routerReplay: .*{cause}"):
        routing.check(source.skeleton(Model(name=str(tmp_path))))
