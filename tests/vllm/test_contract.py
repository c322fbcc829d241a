"""Single replicas on the real vLLM."""

import os
import re

import pytest

from tests.support import contract, tiny
from tests.support.contract import LONGEST, EngineContract, serve_replica
from tests.support.jobs import pretend_gpus
from tests.vllm.on_cpu import ENV, PLANNED, ROLLOUT

# Two workers on the CPU, which reduce over gloo. Their memory is planned, as for two cards.
TENSOR_PARALLEL = {"patch": pretend_gpus(2, 2), "rollout": PLANNED | {"gpus": 2}}


class TestOneWorker(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def replica(cls, tmp_path_factory):
        with serve_replica(tmp_path_factory.mktemp("replica"), os.environ | ENV, rollout=ROLLOUT) as served:
            yield served

    def test_it_has_the_defaults_for_throughput(self, replica):
        assert "vLLM runs up to 256 sequences and 4096 tokens at once" in replica.log()


@pytest.mark.exhaustive
class TestTensorParallel(EngineContract):
    @pytest.fixture(scope="class")
    @classmethod
    def replica(cls, tmp_path_factory):
        folder, sizes = tmp_path_factory.mktemp("replica"), {"num_attention_heads": 4, "num_key_value_heads": 2}
        with serve_replica(folder, os.environ | ENV, sizes=sizes | {"hidden_size": 128}, **TENSOR_PARALLEL) as served:
            yield served

    def test_it_has_two_workers_and_the_cache_that_was_planned(self, replica):
        log = replica.log()
        assert "Worker_TP1" in log and f"max_model_len {LONGEST}," in log
        # Each worker holds one key head of 32 float32 values, and as many values, in each of two layers.
        planned = int(re.search(r"kv_cache_memory_bytes (\d+)", log)[1]) // (2 * 32 * 4 * 2)
        assert int(re.search(r"KV cache size: ([\d,]+) tokens", log)[1].replace(",", "")) == pytest.approx(
            planned, 0.02
        )


@pytest.mark.parametrize(
    ("kind", "settings", "tied"),
    [
        ("qwen3_moe", TENSOR_PARALLEL, False),
        pytest.param("mixtral", {"patch": "", "rollout": ROLLOUT}, True, marks=pytest.mark.exhaustive),
    ],
    ids=["two", "one"],
)
async def test_a_mixture_of_experts_takes_updates_in_buckets(tmp_path, kind, settings, tied):
    sizes = {"num_local_experts": 5, "moe_intermediate_size": 320, "intermediate_size": 320}
    sizes = tiny.EXPERTS | sizes | {"tie_word_embeddings": tied}
    options = {"patch": settings["patch"] + contract.SMALL_BUCKETS, "kind": kind, "sizes": sizes}
    rollout = settings["rollout"] | {"staging": "buckets"}
    with serve_replica(tmp_path, os.environ | ENV, rollout=rollout, **options) as replica:
        await contract.check_buckets(replica)
