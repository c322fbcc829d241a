"""A whole job on each family of models, on two ranks, held to plain transformers."""

import functools

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import architectures, audit, tiny

further = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        further("qwen2", {"tie_word_embeddings": False}),
        further("qwen3", {}),
        further("gemma", {}),
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
        further("gemma3_text", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}),
        further("gpt2", {}),
        ("qwen3_moe", tiny.EXPERTS),
    ],
)
def test_log_probabilities_and_updates(project, kind, settings):
    project.model = tiny.save(project.folder / kind, kind, **settings)
    project.manifest(trainer={"processes": 2}, checkpoint={"everySteps": 1})
    project.train()
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in project.lines())
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)


def test_lora_on_layers_that_store_their_weights_transposed(project):
    project.model = tiny.save(project.folder / "gpt2", "gpt2")
    project.manifest(trainer={"processes": 2}, checkpoint={"everySteps": 1})
    project.train("model.lora.rank=3")
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in project.lines())
    audit.assert_sampler_is_exact(project)


def test_a_short_row_keeps_its_rotary_factors_beside_a_long_one(project):
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "original_max_position_embeddings": 64}
    rotary = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    project.model = tiny.save(
        project.folder / "phi3", "phi3", rope_parameters=rotary, original_max_position_embeddings=64
    )
    project.rows("train.jsonl", [{"prompt": prompt, "answer": 1} for prompt in ("a", "b", "x y " * 30)])
    project.manifest(
        algorithm={"name": "grpo", "groupSize": 3, "groupsPerStep": 3, "maxStaleness": 0},
        training={"steps": 2, "learningRate": 1e-3},
        trainer={"processes": 2},
        checkpoint={"everySteps": 1},
    )
    assert "model phi3: plain path, since a packed trial is off by" in project.kuberl("check", "job.yaml").stdout
    project.train()
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)


def test_a_multimodal_model_is_exported_whole_and_starts_another_run(project):
    project.model = project.folder / "multimodal"
    architectures.save(project.model, "qwen3_5", vocabulary=tiny.VOCABULARY)
    first = load_file(project.model / "model.safetensors") | {"mtp.fc.weight": torch.rand(3, 3)}
    save_file(first, project.model / "model.safetensors", {"format": "pt"})
    (project.model / "preprocessor_config.json").write_text("{}")
    project.manifest(training={"steps": 2, "learningRate": 1e-3, "weightDecay": 0.1})
    project.train()
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-4 for line in project.lines())
    project.manifest(model={"from": {"run": str(project.run)}}, training={"steps": 1, "learningRate": 1e-3})
    project.run = project.folder / "second"
    project.train()
    last = load_file(project.run / "model/model.safetensors")
    assert last.keys() == first.keys() and (project.run / "model/preprocessor_config.json").exists()
    for name, tensor in first.items():
        assert torch.equal(last[name], tensor) == name.startswith(("model.visual.", "mtp.")), name
