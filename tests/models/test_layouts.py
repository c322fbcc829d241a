"""Every layout against one process, which other tests hold to plain transformers."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from kuberl.images import hash_of
from kuberl.models import miniature
from kuberl.trainer.learner import Learner
from kuberl.trainer.optimiser import Optimiser
from kuberl.weights.layout import covers
from tests import test_vision
from tests.support import architectures, ranks, tiny, vision
from tests.support.jobs import Project

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
# Each one's settings, samples and tokens in a micro-batch.
CASES = {
    "reference and entropy": (["algorithm={klCoefficient: 0.5, entropyCoefficient: 0.1}"], ranks.samples(), 30),
    "a loss of whole sequences": (["algorithm={name: gspo}", "training.maxGradNorm=0.01"], ranks.samples(), 4096),
    "critic": (["algorithm={name: ppo, critic: {learningRate: 1e-2}}"], ranks.samples(), 4096),
    "lora": (["model.lora={rank: 3}", "training.gradientCheckpointing=true"], ranks.samples(), 40),
    "ranks with no tokens": ([], ranks.samples()[:1], 4096),
}
DENSE = [
    (4, {"replicate": 2}),
    pytest.param(4, {"tensor": 2}, marks=pytest.mark.exhaustive),
    (4, {"context": 4}),
    (4, {"tensor": 2, "context": 2}),
    pytest.param(4, {"replicate": 2, "tensor": 2}, marks=pytest.mark.exhaustive),
    pytest.param(4, {"replicate": 2, "context": 2}, marks=pytest.mark.exhaustive),
]
EXPERTS = [
    pytest.param(4, {"expert": 4}, marks=pytest.mark.exhaustive),
    (4, {"expert": 2, "context": 2}),
    (4, {"expert": 2, "replicate": 2}),
    (4, {"expert": 4, "tensor": 2}),
    (2, {"tensor": 2}),
]


def second_steps(device, cases, start, end):
    """From the checkpoints in `start`, which the first caller makes. After a step, adapters and a critic are not 0."""
    real, found = Optimiser.step, {}

    def recording(self, *args):
        parts = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in self.parameters.items()}
        updates.append(ranks.whole(self, parts))
        return real(self, *args)

    Optimiser.step = recording
    for name, (spec, batch, size) in cases.items():
        files, updates = {hash_of(file): file for row in batch for file, _ in row.images}, []
        learner = Learner(spec, device, read_image=files.get)
        if not (start / name).exists():
            ranks.step(learner, spec, batch, size)
            learner.save(start / name)
        learner.load(start / name, 1)
        learner.save(end / name)
        shards, updates = ranks.shards(learner), []
        found[name] = {"metrics": ranks.step(learner, spec, batch, size), "updates": updates, "shards": shards}
    dist.barrier()
    return found


class Model:
    def __init__(self, folder, cases):
        self._project, self._cases = Project(folder, folder / "model"), cases
        self._alone = self._run(1, {})

    def assert_agrees(self, count, layout, within=1e-5):
        for name, found in self._run(count, layout).items():
            alone = self._alone[name]
            for ours, wanted in zip(found["updates"], alone["updates"], strict=True):
                # Some are 0 but for rounding, as that of a key's bias is.
                floor = 1e-2 * ranks.flat(wanted.values()).norm()
                errors = {key: (ours[key] - each).norm() / max(each.norm(), floor) for key, each in wanted.items()}
                assert ours.keys() == wanted.keys() and max(errors.values()) < within, (
                    name,
                    max(errors, key=errors.get),
                )
            assert found["metrics"] == pytest.approx(alone["metrics"], rel=1e-5, abs=1e-6, nan_ok=True), name
            torch.testing.assert_close(found["served"], alone["served"], atol=1e-7, rtol=0)
            torch.testing.assert_close(found["saved"], alone["saved"], atol=0, rtol=0)

    def _run(self, count, layout):
        project, settings = self._project, [f"trainer={{processes: {count}, parallelism: {layout}}}"]
        cases = {name: (project.job(*own, *settings).spec, *rest) for name, (own, *rest) in self._cases.items()}
        folder = project.folder / f"{count} {layout}"
        reports = ranks.run(folder, count, second_steps, cases, project.folder / "start", folder)
        for name, found in reports[0].items():
            shards = sorted((each for report in reports for each in report[name]["shards"]), key=lambda each: each[0])
            data = torch.cat([data for _, data in shards])
            assert covers([(offset, offset + len(each)) for offset, each in shards], len(data))
            assert len({report[name]["metrics"]["grad_norm"] for report in reports}) == 1
            dcp_to_torch_save(folder / name, folder / "whole.pt")
            found |= {"served": data.view(torch.float32), "saved": torch.load(folder / "whole.pt")}
        return reports[0]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    tiny.save((folder := tmp_path_factory.mktemp("dense")) / "model", "qwen3", attention_bias=True, **HEADS)
    return Model(folder, CASES)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    sizes = tiny.EXPERTS | HEADS | {"num_experts": 8}
    tiny.save((folder := tmp_path_factory.mktemp("mixture")) / "model", "qwen3_moe", **sizes)
    return Model(folder, CASES)


@pytest.mark.parametrize(("count", "layout"), DENSE, ids=str)
def test_a_dense_model(dense, count, layout):
    dense.assert_agrees(count, layout)


@pytest.mark.parametrize(("count", "layout"), EXPERTS, ids=str)
def test_a_mixture_of_experts(mixture, count, layout):
    mixture.assert_agrees(count, layout)


@pytest.mark.parametrize(
    ("kind", "settings", "layout"),
    [
        ("gpt_oss", {}, {"context": 2, "expert": 2}),  # sinks, windows, and experts with biases
        ("qwen3_next", {}, {"context": 2, "expert": 2}),  # linear attention
        ("deepseek_v3", {"first_k_dense_replace": 1}, {"tensor": 2, "expert": 2}),  # latent attention
    ],
    ids=str,
)
def test_other_kinds_of_layer(tmp_path, kind, settings, layout):
    architectures.save(tmp_path / "model", kind, **settings)
    Model(tmp_path, {"full": ([], architectures.rows(), 4096)}).assert_agrees(2, layout)


def test_an_mlp_that_takes_a_mean_over_its_width_stays_whole(tmp_path, monkeypatch):
    def with_two_key_heads(config, cut_down=miniature.cut_down):
        (config := cut_down(config)).update(HEADS)
        return config

    monkeypatch.setattr(miniature, "cut_down", with_two_key_heads)
    architectures.save(tmp_path / "model", "gemma3n_text")
    # With its MLP divided, the error is about 1.
    Model(tmp_path, {"full": ([], architectures.rows(), 4096)}).assert_agrees(2, {"tensor": 2}, within=2e-4)


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_images_are_divided_with_their_tokens(tmp_path, kind):
    rows = test_vision.batch(vision.save(tmp_path / "model", kind))
    Model(tmp_path, {"tower": (["model.trainVision=true"], rows, 90)}).assert_agrees(4, {"context": 2})
