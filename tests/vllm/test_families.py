"""The main families on vLLM's own model code. Its first weights are dummies, so all must come with the update."""

import os

import pytest

from tests.support import architectures, tiny, vision
from tests.support.contract import Replica, assert_sampled_from, serve_model
from tests.support.jobs import Project
from tests.vllm.on_cpu import ENV, ROLLOUT

FAMILIES = {
    "qwen3_5": {},
    "qwen3_next": {},
    "gemma3": {},
    "gpt_oss": {},
    # vLLM goes by two settings that the published model has. The width is cut to one that the CPU's experts take.
    "deepseek_v3": {
        "first_k_dense_replace": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "hidden_size": 8192,
    },
}


def each_of(kinds, always=()):
    return [kind if kind in always else pytest.param(kind, marks=pytest.mark.exhaustive) for kind in kinds]


@pytest.mark.parametrize("kind", each_of(FAMILIES, always=("qwen3_5",)))
async def test_it_samples_as_transformers_does(tmp_path, kind):
    cls = architectures.save(folder := tmp_path / "model", kind, tiny.VOCABULARY, **FAMILIES[kind])
    model = architectures.load(cls, folder)
    rollout = ROLLOUT | {"engineArgs": ROLLOUT["engineArgs"] | {"max_model_len": 128}}
    env = os.environ | ENV | {"VLLM_MLA_DISABLE": "1"}
    with serve_model(Project(tmp_path, folder), env, rollout=rollout) as (mesh, address):
        replica = Replica(mesh, address, [model])
        await replica.load(model)
        for seed in range(2):  # the second finds the prompt in the cache
            assert_sampled_from(model, await replica.generate(seed=seed))


# SmolVLM is in a whole job.
@pytest.mark.parametrize("kind", each_of([kind for kind in vision.KINDS if kind != "idefics3"]))
async def test_it_sees_images_as_transformers_does(tmp_path, kind):
    folders = [vision.save(tmp_path / str(seed), kind, seed) for seed in range(2)]
    models = list(map(vision.plain, folders))
    with serve_model(Project(tmp_path, folders[0]), os.environ | ENV, images=True, rollout=ROLLOUT) as (mesh, address):
        await vision.check_sampling(Replica(mesh, address, models), folders[0], models)
