"""Layouts in the manifest, at `check`, and in a whole job. tests/models holds their gradients to one process."""

import pytest

from kuberl.errors import InputError
from kuberl.launch.fit import fit
from kuberl.models import division, source
from kuberl.spec.model import Model
from kuberl.spec.services import Parallelism
from tests.support import audit, tiny

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("{tensor: 2, context: 4}", "tensor 2 with context 4 needs a multiple of 8 ranks, and the trainer has 4"),
        ("{replicate: 2, expert: 4}", "replicate 2 with expert 4 needs a multiple of 8 ranks"),
    ],
)
def test_a_layout_must_suit_the_ranks(project, layout, message):
    with pytest.raises(InputError, match=f"spec.trainer.parallelism: {message}"):
        project.job(f"trainer={{processes: 4, parallelism: {layout}}}")


@pytest.mark.parametrize(
    ("kind", "settings", "layout", "message"),
    [
        ("llama", HEADS, {"tensor": 4}, "tensor: 4 does not divide the model's 2 key heads"),
        ("llama", HEADS | {"intermediate_size": 97}, {"tensor": 2}, "tensor: .* width of 97"),
        (
            "llama",
            HEADS,
            {"tensor": 2, "context": 4},
            "context: 4, times tensor 2, does not divide the model's 4 heads",
        ),
        ("llama", {}, {"expert": 2}, "expert: llama has no experts"),
        ("qwen3_moe", tiny.EXPERTS, {"expert": 2}, "expert: 2 does not divide the model's 5 experts"),
        ("gpt2", {}, {"tensor": 2}, "tensor: transformers has no plan"),
        ("mamba", {}, {"context": 2}, "context: needs the packed path"),
    ],
)
def test_a_layout_must_suit_the_model(tmp_path, kind, settings, layout, message):
    skeleton = source.skeleton(Model(name=str(tiny.save(tmp_path, kind, **settings))))
    with pytest.raises(InputError, match=f"spec.trainer.parallelism.{message}"):
        division.check(skeleton, Parallelism(**layout))


def test_a_layout_shrinks_with_its_ranks(project):
    spec = project.job("trainer={gpus: 8, replicas: 2, parallelism: {replicate: 2, context: 4, expert: 8}}").spec
    fitted = fit(spec, gpus=4, cpu_cores=2)
    assert fitted.spec.trainer.parallelism == Parallelism(context=4, expert=4) and "context 4" in fitted.notes[1]
    assert fit(spec, gpus=1, cpu_cores=2).spec.trainer.parallelism == Parallelism()


def test_a_job_goes_on_under_another_layout(project):
    project.model = tiny.save(project.folder / "mixture", "qwen3_moe", **tiny.EXPERTS | HEADS | {"num_experts": 4})
    project.manifest(checkpoint={"everySteps": 1})
    assert "does not divide" in project.train("trainer={processes: 3, parallelism: {context: 3}}", status=2).stderr
    project.train("trainer={processes: 2, parallelism: {tensor: 2, expert: 2}}", "training.steps=2")
    project.train("trainer={processes: 4, parallelism: {replicate: 2, context: 2}}", "training.steps=4")
    audit.assert_sampler_is_exact(project)
    audit.assert_trained_as_journalled(project)


def test_check_warns_of_several_pods_with_no_rdma_device(project):
    project.manifest(trainer={"replicas": 2, "gpus": 1})
    assert "no RDMA device" in project.kuberl("check", "job.yaml").stderr
    device = "--set=trainer.resources={limits: {vpc.amazonaws.com/efa: 32}}"
    assert "RDMA" not in project.kuberl("check", "job.yaml", device).stderr
