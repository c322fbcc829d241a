import asyncio
import functools
import importlib.util
import os
import re
import signal

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from benchmarks.training import batch, planned_for
from kuberl import host
from kuberl.memory.plan import total
from kuberl.models import loading
from kuberl.models.forward import Scaling
from kuberl.reward.classifier import Classifier
from kuberl.rollout.rows import PackedRows
from kuberl.spec.model import Model
from kuberl.spec.tasks import Reward
from kuberl.trainer import head
from kuberl.trainer.learner import Learner
from tests.support import audit, graphs, ranks, reference, shapes, tiny, vision
from tests.support.attention import output_and_gradients
from tests.support.contract import EngineContract, assert_sampled_from, serve_replica
from tests.test_colocation import steps_around_a_pause

GPUS = torch.cuda.device_count()


def needs(count):
    return pytest.mark.skipif(count > GPUS, reason=f"needs {count} CUDA GPU(s), and there are {GPUS}")


needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
needs_sglang = pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang")
pytestmark = needs(1)


ENGINE_NAMES = ["transformers", pytest.param("vllm", marks=needs_vllm), pytest.param("sglang", marks=needs_sglang)]
ENGINES = [
    pytest.param(("transformers", 1), id="embedded"),
    pytest.param(("vllm", 1), id="vllm", marks=needs_vllm),
    pytest.param(("vllm", 2), id="vllm-tensor-parallel", marks=[needs_vllm, needs(2)]),
    pytest.param(("sglang", 1), id="sglang", marks=needs_sglang),
    pytest.param(("sglang", 2), id="sglang-tensor-parallel", marks=[needs_sglang, needs(2)]),
]


@pytest.fixture(scope="class", params=ENGINES)
def replica(request, tmp_path_factory):
    rollout = dict(zip(("engine", "gpus"), request.param, strict=True))
    # TF32 would round away the agreement that these tests ask for.
    env = os.environ | {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee", "NCCL_SOCKET_IFNAME": "lo"}
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    with serve_replica(tmp_path_factory.mktemp("replica"), env, sizes=sizes, rollout=rollout) as served:
        yield served


class TestEngines(EngineContract):
    pass


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=needs(2))])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
@pytest.mark.parametrize("offload", [False, True])
def test_the_gradient_is_that_of_plain_transformers(project, count, dtype, tolerance, offload):
    project.manifest(model={"name": str(project.model), "dtype": dtype}, trainer={"gpus": count, "offload": offload})
    spec = project.job().spec
    cases = {size: (spec, ranks.samples(), size, 1) for size in ranks.MICRO_BATCHES}
    (expected,), _ = reference.gradients(spec, ranks.samples(), 1, {})
    for report in ranks.run(project.folder / "ranks", count, ranks.gradients, cases, gpus=True)[0].values():
        for name, gradient in report["updates"][0].items():
            assert (gradient - expected[name]).norm() < tolerance * expected[name].norm(), name


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=needs(2))])
@pytest.mark.parametrize("settings", [[], ["training.gradientCheckpointing=true"], ["trainer.compile=false"]])
def test_gathering_once_gives_that_gradient_too(project, count, settings):
    spec = project.job(f"trainer.gpus={count}", *settings).spec
    (expected,), _ = reference.gradients(spec, ranks.samples(), 1, {})
    gathered, cases = functools.partial(ranks.gradients, keeps_gathered=True), {"": (spec, ranks.samples(), 20, 1)}
    (found,) = ranks.run(project.folder / "ranks", count, gathered, cases, gpus=True)[0][""]["updates"]
    assert all((found[name] - each).norm() < 0.1 * each.norm() for name, each in expected.items())


def peak_of_a_step(device, spec, settings):
    head.CHUNK_LOGITS = 1 << 26  # as outside the tests
    ranks.step(Learner(spec, device, settings), spec, batch(np.random.default_rng(0), 1000, 4, 400, 624), 8192)
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("settings", [[], ["training.gradientCheckpointing=true"], ["model.lora={}"]])
def test_a_step_stays_within_its_plan(project, settings):
    config = shapes.config("Qwen3-0.6B", num_hidden_layers=8)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(project.folder / "wide")
    project.manifest(model={"name": "./wide"}, trainer={"gpus": 1}, algorithm={})
    spec = project.job("training.maxTokensPerMicroBatch=8192", *settings).spec
    planned = planned_for(spec, config, host.gpu_memory(0), 1024)
    (peak,) = ranks.run(project.folder / "ranks", 1, peak_of_a_step, spec, planned.settings, gpus=True)
    assert 0.4 < peak / (total(planned.device) - planned.device["CUDA"]) <= 1


@pytest.mark.parametrize("engine", ENGINE_NAMES)
def test_trainer_and_replica_share_a_card_and_the_replica_comes_back_to_its_part(project, monkeypatch, engine):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    project.manifest(trainer={"gpus": 1}, rollout={"gpus": 1, "engine": engine}, training={"steps": 4})
    project.hold_at(1)
    project.start()
    project.wait_for(project.lines)
    os.kill(project.pids()["rollout-0"], signal.SIGKILL)
    project.hold_at(None)
    project.finish()
    first, second = re.findall("planned: .*", project.log("rollout-0"))
    assert first == second and "sharing the GPU" in (project.folder / "launcher.log").read_text()


@pytest.mark.parametrize("window", [None, 4])
def test_flash_attention_over_shared_prompts(window):
    found, expected = (output_and_gradients(window, *on) for on in (("cuda", torch.bfloat16), ("cpu", torch.float32)))
    assert all((ours - theirs).norm() < 0.03 * theirs.norm() for ours, theirs in zip(found, expected, strict=True))


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2"])
def test_decoding_steps_are_replayed_from_cuda_graphs(tmp_path, monkeypatch, kind):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    model = loading.pretrained(Model(name=str(tiny.save(tmp_path, kind))), torch.float32).requires_grad_(False)
    graphs.assert_decodes_as(tiny.plain(tmp_path), PackedRows(model.cuda(), 4096))
    assert len(replays) > 35


def test_a_job_trains_exactly_in_float32(project):
    project.manifest(trainer={"gpus": 1}, rollout={"gpus": 1, "engine": "transformers"}, checkpoint={"everySteps": 1})
    project.train("model.dtype=float32")
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)


@pytest.mark.parametrize("engine", ENGINE_NAMES)
@pytest.mark.parametrize("kind", vision.KINDS)
def test_a_job_with_images_trains_in_bfloat16(project, vision_models, kind, engine):
    if engine == "sglang" and not kind.startswith("qwen"):
        pytest.skip("SGLang has no SmolVLM, and is refused Gemma 3's images")
    model = {"name": str(vision_models[kind]), "trainVision": kind == "qwen3_vl"}
    roles = {"trainer": {"gpus": 1}, "rollout": {"gpus": 1, "engine": engine}}
    project.manifest(model=model, tasks=vision.two_tasks(project), **roles)
    project.train()
    assert [line["logprob_gap"] < 0.05 and line["grad_norm"] > 0 for line in project.lines()] == [True] * 3


def test_a_job_trains_in_bfloat16(project):
    project.manifest(trainer={"gpus": 1}, rollout={"gpus": 1}, training={"steps": 3, "gradientCheckpointing": True})
    project.train()
    assert [line["logprob_gap"] < 0.05 and line["grad_norm"] > 0 for line in project.lines()] == [True] * 3


@pytest.mark.parametrize("settings", [["algorithm.name=ppo", "algorithm.klCoefficient=0.1"], ["model.lora.rank=4"]])
def test_a_critic_a_reference_and_adapters_train_offloaded_in_bfloat16(project, settings):
    project.manifest(trainer={"gpus": 1, "offload": True}, rollout={"gpus": 1})
    project.train(*settings)
    assert [line["logprob_gap"] < 0.05 and line["grad_norm"] > 0 for line in project.lines()] == [True] * 3


async def test_a_reward_model_gives_the_cpus_scores(tmp_path):
    AutoModelForSequenceClassification.from_pretrained(tiny.save(tmp_path), num_labels=1).save_pretrained(tmp_path)
    episode, scores = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}, []
    for gpu in (False, True):
        (grader := Classifier(Reward(model=str(tmp_path)), "here")).load(gpu)
        scores.append((await grader.grade(episode))["score"])
    assert scores[1] == pytest.approx(scores[0], abs=1e-2)


@pytest.mark.parametrize("engine", ENGINE_NAMES)
def test_a_colocated_job_replays_its_routes(project, engine):
    project.model = tiny.save(project.folder / "mixture", "qwen3_moe", **tiny.EXPERTS | {"num_experts": 8})
    project.manifest(trainer={"gpus": 1}, rollout={"gpus": 1, "engine": engine, "colocate": True})
    project.train("algorithm.routerReplay=true", "sampling.maxNewTokens=200")
    assert [line["logprob_gap"] < 0.05 and line["grad_norm"] > 0 for line in project.lines()] == [True] * 3
    assert all(len(row["routed_experts"]) == len(row["token_ids"]) for row in project.journal()[3])


def test_a_parked_trainer_frees_the_card_and_goes_on(project):
    spec = project.job("trainer.gpus=1").spec
    [((before, expected), (parked, found))] = ranks.run(project.folder / "r", 1, steps_around_a_pause, spec, gpus=True)
    assert before > 0 == parked
    torch.testing.assert_close(found, expected)


@needs(4)
def test_weights_go_over_nccl(project):
    rollout = {"replicas": 2, "gpus": 1, "engine": "transformers"}
    project.manifest(trainer={"gpus": 1}, broadcast={"gpus": 1}, rollout=rollout, checkpoint={"everySteps": 1})
    project.train("model.dtype=float32")
    assert "version 3 went to 2 replicas by nccl" in project.log("broadcast-0")
    audit.assert_sampler_is_exact(project)


@pytest.mark.parametrize("staging", ["whole", "buckets"])
@pytest.mark.parametrize("engine", ENGINE_NAMES)
def test_nccl_between_two_processes_on_one_gpu(tmp_path, engine, staging):
    """NCCL refuses two ranks on one GPU unless it takes them for different hosts."""
    env = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    sections = {"rollout": {"engine": engine, "gpus": 1, "staging": staging}, "broadcast": {"gpus": 1}}
    with (
        serve_replica(tmp_path, env | {"NCCL_HOSTID": "replica"}, **sections) as served,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in (env | {"NCCL_HOSTID": "broadcast"}).items():
            patch.setenv(name, value)

        async def check():
            await served.load_by_collective(served.models[1], "nccl")
            assert_sampled_from(served.models[1], await served.generate())

        asyncio.run(check())


@pytest.mark.parametrize("entropy_learns", [False, True])
def test_the_compiled_head_gives_what_the_plain_one_does(entropy_learns):
    raw, found = torch.randn(37, 5001, device="cuda").bfloat16().requires_grad_(), []
    targets = torch.randint(5001, (37,), device="cuda")
    for function in (torch.compile(head._from_scores, fullgraph=True), head._from_scores):
        logprobs, entropy = function(raw, targets, Scaling(0.5, 3.0), 0.7, entropy_learns)
        found.append((logprobs, entropy, *torch.autograd.grad((logprobs + entropy).sum(), raw)))
    torch.testing.assert_close(*found)
