"""Single replicas on the real SGLang."""

import asyncio
import os

import pytest

from kuberl.mesh.client import PeerError
from tests.sglang.on_cpu import ENV, ROLLOUT
from tests.support import contract, tiny, vision
from tests.support.contract import EngineContract, Replica, serve_model, serve_replica
from tests.support.jobs import Project, alive, pretend_gpus, until

ON_TWO = {"patch": pretend_gpus(2, 4), "rollout": ROLLOUT | {"gpus": 2}}
# Unless each rank is given cores, SGLang wants a NUMA node for each.
CORES = sorted(os.sched_getaffinity(0))
ENV_OF_TWO = ENV | {"SGLANG_CPU_OMP_THREADS_BIND": f"{CORES[0]}|{CORES[-1]}"}


def assert_on_loopback(replica):
    sockets = [each for process in replica.processes() for each in process.net_connections()]
    found = {address.ip.removeprefix("::ffff:") for each in sockets for address in (each.laddr, each.raddr) if address}
    assert found == {"127.0.0.1"}


class TestOneWorker(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def replica(cls, tmp_path_factory):
        rollout = ROLLOUT | {"engineArgs": ROLLOUT["engineArgs"] | {"log_level": "info", "decode_log_interval": 100}}
        with serve_replica(tmp_path_factory.mktemp("replica"), os.environ | ENV, rollout=rollout) as served:
            yield served

    async def test_a_prompt_is_cached_until_the_next_update(self, replica):
        cached = []
        for update in (True, False, True):
            if update:
                await replica.load(replica.models[0])
            before = replica.metric("prompt_tokens_total", "hit")
            await replica.generate()
            cached.append(replica.metric("prompt_tokens_total", "hit") - before)
        assert cached == [0, len(contract.PROMPT) - 1, 0]

    async def test_a_reply_that_nobody_waits_for_is_aborted(self, replica):
        await replica.load(replica.models[0])
        await replica.generate(max_new_tokens=110)
        assert "Decode batch" in replica.log()
        before, begun = replica.log().count("Decode batch"), asyncio.Event()
        generating = asyncio.create_task(replica.generate(max_new_tokens=4000, on_chunk=begun.set))
        await begun.wait()
        generating.cancel()
        await replica.load(replica.models[1])  # which SGLang takes only when it is idle
        assert replica.log().count("Decode batch") < before + 39

    def test_it_listens_and_calls_on_loopback_only(self, replica):
        assert_on_loopback(replica)

    async def test_the_models_own_end_token_does_not_end_a_reply(self, replica):
        await replica.load(model := replica.models[0])
        replies = await asyncio.gather(*(replica.generate(seed=n, max_new_tokens=60, temperature=5) for n in range(30)))
        [ended, *_] = (reply for reply in replies if model.config.eos_token_id in reply.token_ids[:-1])
        assert len(ended.token_ids) == 60
        contract.assert_sampled_from(model, ended, temperature=5)


@pytest.mark.exhaustive
class TestTensorParallel(EngineContract):
    """Two schedulers on the CPU, which reduce over gloo. Their memory is planned, as for two cards."""

    @pytest.fixture(scope="class")
    @classmethod
    def replica(cls, tmp_path_factory):
        sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 128}
        folder = tmp_path_factory.mktemp("replica")
        with serve_replica(folder, os.environ | ENV_OF_TWO, sizes=sizes, **ON_TWO) as served:
            yield served

    def test_it_has_two_schedulers_on_loopback_and_the_context_that_was_planned(self, replica):
        assert sum("scheduler" in " ".join(each.cmdline()) for each in replica.processes()) == 2
        assert f"context_length {contract.LONGEST}," in replica.log()
        assert_on_loopback(replica)


@pytest.mark.exhaustive
async def test_a_mixture_of_experts_takes_updates_in_buckets(tmp_path):
    sizes = tiny.EXPERTS | {"num_local_experts": 5, "moe_intermediate_size": 320, "intermediate_size": 320}
    options = {"patch": ON_TWO["patch"] + contract.SMALL_BUCKETS, "kind": "qwen3_moe", "sizes": sizes}
    rollout = ON_TWO["rollout"] | {"staging": "buckets"}
    with serve_replica(tmp_path, os.environ | ENV_OF_TWO, rollout=rollout, **options) as replica:
        await contract.check_buckets(replica)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
async def test_it_sees_images_as_transformers_does(tmp_path, monkeypatch, kind):
    # SGLang's Qwen2.5-VL takes patches of any other size for embeddings.
    monkeypatch.setitem(vision.RECIPES, "qwen2_5_vl", vision.QWEN2_5_WITH_PUBLISHED_PATCHES)
    folders = [vision.save(tmp_path / str(seed), kind, seed) for seed in range(2)]
    models = list(map(vision.plain, folders))
    with serve_model(Project(tmp_path, folders[0]), os.environ | ENV, images=True, rollout=ROLLOUT) as (mesh, address):
        await vision.check_sampling(Replica(mesh, address, models), folders[0], models)


MISNAMED = """
from kuberl.models.source import Publishing
real = Publishing.renamed
Publishing.renamed = lambda *args: ((name.replace("1.self_attn.v_", "1.w_"), each) for name, each in real(*args))
"""


@pytest.mark.exhaustive
async def test_a_tensor_that_sglang_skips_ends_the_replica(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(MISNAMED)
    env = os.environ | ENV | {"PYTHONPATH": f"{tmp_path}:{ENV['PYTHONPATH']}"}
    with serve_replica(tmp_path, env, rollout=ROLLOUT) as replica:
        running = replica.processes()
        with pytest.raises(PeerError):
            await replica.load(replica.models[0])
        until(lambda: not any(alive(each.pid) for each in running))
        assert "no weights for 1 parameters, such as model.layers.1.self_attn.qkv_proj.weight" in replica.log()
