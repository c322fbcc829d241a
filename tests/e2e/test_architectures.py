"""A whole job on each family of models, on two ranks, held to plain transformers."""

import pytest

from tests.support import audit, tiny


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", {"tie_word_embeddings": False}),
        ("qwen3", {}),
        ("gemma", {}),
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
        ("gemma3_text", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}),
        ("gpt2", {}),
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


def test_a_model_that_the_trainer_would_get_wrong_is_refused_before_any_step(project):
    sinks = tiny.save(project.folder / "sinks", "gpt_oss", num_local_experts=2, num_experts_per_tok=1)
    assert "log-probabilities are off" in project.train(f"model.name={sinks}", status=2).stderr
    assert not project.journal()
