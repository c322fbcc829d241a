import json
import os
from pathlib import Path

import pytest

from tests.support import audit, tiny
from tests.support.contract import EngineContract, serve_replica

ENV = {
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}
ROLLOUT = {
    "engine": "vllm",
    "env": [{"name": name, "value": value} for name, value in ENV.items()],
    "engineArgs": {
        "worker_cls": "tests.vllm.cpu_worker.Worker",
        "enforce_eager": True,
        "block_size": 32,
        "kv_cache_memory_bytes": 1 << 26,
        "compilation_config": {"custom_ops": ["none"]},
    },
}


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    with serve_replica(tmp_path_factory.mktemp("replica"), os.environ | ENV, rollout=ROLLOUT) as served:
        yield served


class TestVllm(EngineContract):
    pass


def test_the_whole_loop(project):
    project.manifest(
        algorithm={"groupSize": 4, "groupsPerStep": 4, "maxStaleness": 1},
        sampling={"temperature": 0.7, "maxNewTokens": 40},
        training={"epochs": 2, "learningRate": 2e-3},
        evaluation={"tasks": [project.task()]},
        checkpoint={"everySteps": 1},
        rollout=ROLLOUT,
    )
    project.train()
    assert "engine vllm" in project.log("rollout-0")
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)
    audit.assert_each_row_once(project, rows=12, epochs=2, group_size=4)
    # Here vLLM reads the weights from the exported folder itself.
    alone = json.loads(project.kuberl("eval", "job.yaml", "--set=model.name=run/model").stdout)
    assert alone["reward_mean"] == pytest.approx(project.lines("evaluations.jsonl")[-1]["reward_mean"], abs=0.02)


def test_a_misspelt_engine_argument_is_refused(project):
    project.manifest(rollout=ROLLOUT)
    assert "did you mean 'max_num_seqs'?" in project.train("rollout.engineArgs.max_num_seq=4", status=2).stderr


def test_adapted_weights_and_fused_experts_reach_vllm(project):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    project.model = tiny.save(project.folder / "experts", "qwen3_moe", **experts)
    project.manifest(checkpoint={"everySteps": 1}, rollout=ROLLOUT)
    project.train("model.lora.rank=4")
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in project.lines())
    audit.assert_sampler_is_exact(project)
