"""Whole jobs on the real vLLM."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from kuberl.runs.export import export
from tests.support import audit, quantised, tiny, vision
from tests.support.jobs import pretend_gpus
from tests.support.stage import call
from tests.vllm.on_cpu import ENV, PLANNED, ROLLOUT

DISTILL = {"name": "distill", "groupSize": 4, "groupsPerStep": 2, "maxStaleness": 0}


def test_the_whole_loop_as_it_is_planned_for_a_card(project):
    # A role with a GPU is started afresh, and not forked from the patched launcher.
    project.patch = pretend_gpus(1, 2)
    site = project.write("site/sitecustomize.py", project.patch).parent
    variables = ENV | {"PYTHONPATH": f"{site}:{ENV['PYTHONPATH']}"}
    project.manifest(
        model={"name": str(project.model), "dtype": "float32"},
        algorithm={"groupSize": 4, "groupsPerStep": 4, "maxStaleness": 1},
        sampling={"temperature": 0.7, "maxNewTokens": 40},
        training={"epochs": 2, "learningRate": 2e-3},
        evaluation={"tasks": [project.task()]},
        checkpoint={"everySteps": 1},
        rollout=PLANNED | {"env": [{"name": name, "value": value} for name, value in variables.items()]},
    )
    planned = re.search(r"max_model_len (\d+), kv_cache_memory_bytes \d+", project.train().stderr)
    assert "engine vllm" in project.log("rollout-0") and planned[0] in project.log("rollout-0")
    rows = [row for step in project.journal().values() for row in step]
    assert max(len(row["token_ids"]) for row in rows) == int(planned[1])
    assert all(sum(row["loss_mask"]) == 40 for row in rows if row["ending"] == "length")
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)
    audit.assert_each_row_once(project, rows=12, epochs=2, group_size=4)
    # Here vLLM reads the weights from the exported folder itself.
    alone = json.loads(project.kuberl("eval", "job.yaml", "--set=model.name=run/model").stdout)
    assert alone["reward_mean"] == pytest.approx(project.lines("evaluations.jsonl")[-1]["reward_mean"], abs=0.02)


def test_a_misspelt_engine_argument_is_refused(project):
    project.manifest(rollout=ROLLOUT)
    assert "did you mean 'max_num_seqs'?" in project.train("rollout.engineArgs.max_num_seq=4", status=2).stderr


@pytest.mark.exhaustive
def test_adapted_weights_and_fused_experts_reach_a_vllm_that_sleeps_in_between(project):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    project.model = tiny.save(project.folder / "experts", "qwen3_moe", **experts)
    project.manifest(checkpoint={"everySteps": 1}, rollout=ROLLOUT)
    project.train("model.lora.rank=4", "rollout.colocate=true")
    assert project.log("rollout-0").count("asleep for the trainer's turn") >= 3
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in project.lines())
    audit.assert_sampler_is_exact(project)


@pytest.mark.exhaustive
def test_a_routers_bias_reaches_vllm_from_a_model_that_was_published_in_fp8(project):
    settings = {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "tie_word_embeddings": False,
    }
    project.model = tiny.save(published := project.folder / "published", "glm4_moe", **settings)
    tensors = load_file(published / "model.safetensors")
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"] = torch.tensor([0.3, -0.3, 0.1, 0.0])
    save_file(tensors, published / "model.safetensors", {"format": "pt"})
    quantised.to_fp8(published)
    project.manifest(checkpoint={"everySteps": 1}, rollout=ROLLOUT)
    project.train()
    export(project.job().spec.model, None, project.folder / "dequantised", "float32")
    project.model = project.folder / "dequantised"
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)


@pytest.mark.exhaustive
def test_an_episode_with_tools_and_the_sandbox_is_exact_to_the_token(project, chat_models):
    # A random model calls no tool, so the prefill does it.
    task = project.task(tools=[{"builtin": "python"}], prefill=call("python", code="print(6 * 7)"))
    project.model = chat_models["chatml"]
    project.manifest(tasks=[task], checkpoint={"everySteps": 1}, rollout=ROLLOUT)
    project.train()
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)
    for row in (row for step in project.journal().values() for row in step):
        _, _, observation, reply = json.loads(row["messages"])
        assert (observation["role"], observation["content"].strip(), reply["role"]) == ("tool", "42", "assistant")
        assert re.fullmatch("0+1+0+1+", "".join(str(int(trained)) for trained in row["loss_mask"]))


@pytest.mark.exhaustive
def test_a_job_with_images_whose_tower_learns(project):
    project.model = vision.save(project.folder / "smolvlm", "idefics3")
    model = {"name": str(project.model), "trainVision": True, "processorArgs": {"size": {"longest_edge": 16}}}
    project.manifest(model=model, tasks=vision.two_tasks(project), checkpoint={"everySteps": 1}, rollout=ROLLOUT)
    project.train()
    assert max(len(row["media"]) for step in project.journal().values() for row in step) == 2
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)


@pytest.mark.exhaustive
def test_a_replica_is_killed_in_mid_generation_and_another_joins(project):
    def metric(name):
        found = re.search(rf"^kuberl_rollout_{name}{{.*}} (\S+)", project.get("rollout-0", "/metrics") or "", re.M)
        return float(found[1]) if found else 0

    project.model = tiny.save(project.folder / "long", max_position_embeddings=1024)
    project.manifest(
        algorithm={"groupSize": 4, "groupsPerStep": 4, "maxStaleness": 1},
        sampling={"temperature": 0.7, "maxNewTokens": 80},
        training={"epochs": 2, "learningRate": 1e-3},
        checkpoint={"everySteps": 1},
        rollout=ROLLOUT,
    )
    project.start()
    project.wait_for(lambda: project.lines() and metric("open_requests") >= 4)
    os.kill(killed := project.pids()["rollout-0"], signal.SIGKILL)
    project.wait_for(lambda: project.pids().get("rollout-0") not in (killed, None) and metric("sampled_tokens_total"))
    project.finish()
    assert "rollout-0 caught up to version" in project.log("broadcast-0")
    assert not any(line["failed_episodes"] for line in project.lines())
    audit.assert_each_row_once(project, rows=12, epochs=2, group_size=4)
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)


@pytest.mark.exhaustive
def test_a_teacher_scores_sequences_that_fill_its_context(project):
    tiny.save(project.folder / "teacher", "qwen3", seed=1)
    project.rows("train.jsonl", [{"prompt": "question " * 20 + str(number)} for number in range(4)])
    project.manifest(tasks=[project.task(teacher={"name": "teacher"})], teacher=ROLLOUT, algorithm=DISTILL)
    prompt = int(re.search(r"prompts of up to (\d+)", project.kuberl("check", "job.yaml").stdout)[1])
    # The prompt is then computed in several chunks.
    limits = {"max_model_len": prompt + 8, "max_num_batched_tokens": 32, "max_num_seqs": 4}
    project.train(*(f"teacher.engineArgs.{name}={value}" for name, value in limits.items()))
    assert "engine vllm" in project.log("teacher-0")
    assert max(len(row["token_ids"]) for row in project.journal()[1]) == prompt + 8
    audit.assert_teachers_are_exact(project)
    audit.assert_trained_as_journalled(project)


@pytest.mark.exhaustive
def test_a_teacher_sees_images(project):
    project.model = vision.save(project.folder / "smolvlm", "idefics3")
    vision.save(project.folder / "teacher", "idefics3", seed=1)
    model = {"name": str(project.model), "processorArgs": {"size": {"longest_edge": 16}}}
    tasks = [task | {"teacher": {"name": "teacher"}} for task in vision.two_tasks(project)]
    project.manifest(model=model, tasks=tasks, teacher=ROLLOUT, algorithm=DISTILL)
    project.train()
    audit.assert_teachers_are_exact(project)


WITH_ADAPTER = """
import json, sys, vllm, vllm.lora.request

if __name__ == "__main__":
    engine = vllm.LLM(sys.argv[1], dtype="float32", enable_lora=True, **json.loads(sys.argv[2]))
    adapter = vllm.lora.request.LoRARequest("trained", 1, "adapter")
    asked = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0)
    (output,) = engine.generate({"prompt_token_ids": list(range(20))}, asked, lora_request=adapter)
    json.dump([0, *(output.prompt_logprobs[token][token].logprob for token in range(1, 20))], open("found.json", "w"))
"""


@pytest.mark.exhaustive
def test_vllm_loads_an_exported_adapter(project):
    project.train("model.lora.rank=8", "training.learningRate=2e-2")
    project.kuberl("export", "run", "--adapter", "--to=adapter")
    command = [
        sys.executable,
        project.write("adapted.py", WITH_ADAPTER),
        project.model,
        json.dumps(ROLLOUT["engineArgs"]),
    ]
    quiet = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, cwd=project.folder, env=os.environ | ENV | quiet, check=True)
    found = torch.tensor(json.loads((project.folder / "found.json").read_text()))
    merged, first = (tiny.logprobs(tiny.plain(each), range(20), 1) for each in (project.run / "model", project.model))
    assert (found - merged).abs().max() < 1e-3 and (found - first).abs().max() > 0.1
