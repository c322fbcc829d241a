"""The trial that picks a model's path, and what the paths do that a survey in float32 does not show."""

import dataclasses
import itertools
import sys
import types

import pytest
import torch
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.llama import modeling_llama
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from kuberl.errors import InputError
from kuberl.models import attention, forward, linear_attention, loading, source, trial
from kuberl.models.attention import Packed, PrefixGroup
from kuberl.runs.export import export
from kuberl.spec.model import Model
from kuberl.trainer.learner import Learner
from kuberl.v1.weights_pb2 import Manifest
from kuberl.weights.layout import Layout
from tests.support import architectures, ranks, tiny
from tests.support.jobs import Project


@pytest.fixture(autouse=True)
def untried(monkeypatch):
    monkeypatch.setattr(trial, "PATHS", {})


def described(folder, kind, **settings):
    """At its published size, with no weights."""
    AutoConfig.for_model(kind, **settings).save_pretrained(folder)
    return Model(name=str(folder))


def path(folder, kind, **settings):
    return trial.path_of(source.skeleton(described(folder, kind, **settings)))


def test_a_window_of_any_size_on_the_wrong_layers_fails_the_trial(tmp_path, monkeypatch):
    settings = {"num_hidden_layers": 4, "use_sliding_window": True, "sliding_window": 4096, "max_window_layers": 2}
    assert path(tmp_path, "qwen2_moe", **settings).packs
    trial.PATHS.clear()
    monkeypatch.setattr(attention, "_window", lambda module: module.config.sliding_window)
    assert "a packed trial is off by" in str(found := path(tmp_path, "qwen2_moe", **settings)) and not found.packs


@pytest.mark.parametrize(
    ("kind", "settings", "lost"), [("gpt_oss", {}, "sinks"), ("gemma2", {}, "softcap"), ("mistral", {}, "window")]
)
def test_the_trial_notices_each_thing_that_attention_could_leave_out(tmp_path, monkeypatch, kind, settings, lost):
    real = Packed.__call__
    assert path(tmp_path, kind, num_hidden_layers=2, **settings).packs
    trial.PATHS.clear()
    monkeypatch.setattr(
        Packed, "__call__", lambda self, layer, *rest: real(self, dataclasses.replace(layer, **{lost: None}), *rest)
    )
    assert not path(tmp_path, kind, num_hidden_layers=2, **settings).packs


@pytest.mark.parametrize("kind", ["doge", "kolibri1_1"])
def test_a_model_whose_layers_make_their_own_mask_is_not_packed(tmp_path, kind):
    if kind not in CONFIG_MAPPING:
        pytest.skip("this transformers does not have it")
    assert "make a mask of their own" in str(path(tmp_path, kind, num_hidden_layers=5))


def test_a_bias_that_is_a_frozen_parameter_is_not_rounded(tmp_path):
    architectures.save(tmp_path, "ernie4_5_moe")
    layout = loading.layout_of(source.skeleton(model := Model(name=str(tmp_path))), "bfloat16")
    assert layout.exact and all(name.endswith("e_score_correction_bias") for name in layout.exact)
    export(model, None, tmp_path / "exported", "bfloat16")
    published, exported = (load_file(each / "model.safetensors") for each in (tmp_path, tmp_path / "exported"))
    biases = [name for name in published if name.endswith("correction_bias")]
    assert biases and all(torch.equal(published[name], exported[name]) for name in biases)


class Experts(torch.nn.Module):
    """As much code from the hub has them: a list of modules, of which only the chosen ones run."""

    def __init__(self, config):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(config.hidden_size, config.hidden_size) for _ in range(64))

    def forward(self, hidden):
        chosen, output = hidden[..., :64].argmax(-1), torch.zeros_like(hidden)
        for index in chosen.unique().tolist():
            output[chosen == index] = self.experts[index](hidden[chosen == index])
        return output


def with_experts(device, cases):
    modeling_llama.LlamaMLP = Experts
    return ranks.gradients(device, cases)


def test_ranks_that_use_different_experts_get_the_right_gradient(project, monkeypatch):
    monkeypatch.setattr(modeling_llama, "LlamaMLP", Experts)
    project.model = tiny.save(project.folder / "experts")
    project.manifest()
    model, rows = tiny.plain(project.model), ranks.samples()
    tiny.reference_loss(model, list(map(vars, rows)), 0.7).backward()
    found = ranks.run(project.folder / "ranks", 2, with_experts, {0: (project.job().spec, rows, 40, 1)})[0][0]
    for name, parameter in model.named_parameters():
        expected = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        torch.testing.assert_close(found["updates"][0][name], expected, atol=1e-5, rtol=1e-3)


def test_a_model_that_sees_later_tokens_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(InputError, match=r"it is not causal.*set is_decoder"):
        loading.checked_skeleton(described(tmp_path, "bert", num_hidden_layers=2))


def test_a_model_with_state_in_its_modules_generates_with_no_cache(tmp_path):
    found = path(tmp_path, "recurrent_gemma", num_hidden_layers=3)
    assert (found.packs, found.caches, found.refusal) == (False, False, None)


def test_check_refuses_a_folder_that_lacks_a_tensor(project):
    project.model = tiny.save(project.folder / "short")
    AutoConfig.from_pretrained(project.model, num_hidden_layers=3).save_pretrained(project.model)
    project.manifest()
    assert "lacks some of its tensors, such as model.layers.2" in project.kuberl("check", "job.yaml", status=2).stderr
    (project.model / "model.safetensors").unlink()
    assert "has no weights, so `kuberl run` will refuse it" in project.kuberl("check", "job.yaml").stderr


@torch.no_grad()
def test_flash_linear_attention_is_given_every_sequence_with_its_own_state(tmp_path, monkeypatch):
    def kernel(query, key, value, *, g, beta, initial_state, cu_seqlens, **options):
        """What the library documents for sequences of variable length."""
        calls.append(len(cu_seqlens) - 1)
        results = []
        for index, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            parts = (each[:, start:end] for each in (query, key, value, g, beta))
            first = None if initial_state is None else initial_state[index : index + 1]
            results.append(torch_recurrent_gated_delta_rule(*parts, initial_state=first, **options))
        return torch.cat([output for output, _ in results], 1), torch.cat([state for _, state in results])

    architectures.save(tmp_path, "qwen3_next")
    built, calls = loading.pretrained(Model(name=str(tmp_path)), torch.float32), []
    packed = Packed([PrefixGroup(5, (3, 0, 70)), PrefixGroup(2, (1,))], torch.device("cpu"))
    expected = forward.hidden_states(built, torch.arange(81), packed.positions, packed)
    monkeypatch.setattr(linear_attention, "has_fla", lambda _: True)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", types.SimpleNamespace(chunk_gated_delta_rule=kernel))
    found = forward.hidden_states(built, torch.arange(81), packed.positions, packed)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert calls == [2, 3] * 3


def one_step(device, specs):
    reports = []
    for spec in specs:
        learner = Learner(spec, device)
        metrics = ranks.step(learner, spec, architectures.rows(), 4096 if learner.path.packs else 1)
        reports.append((metrics, ranks.shards(learner), learner.layout.manifest().SerializeToString()))
    return reports


def test_in_bfloat16_each_path_trains_and_a_routers_bias_is_sent_unrounded(tmp_path):
    kinds = {"glm4_moe": "ppo", "qwen3_5_text": "grpo", "gpt_oss": "grpo", "bloom": "ppo"}
    specs = []
    for kind, algorithm in kinds.items():
        architectures.save(tmp_path / kind, kind)
        settings = (f"algorithm={{name: {algorithm}, klCoefficient: 0.1}}", "training.gradientCheckpointing=true")
        specs.append(Project(tmp_path, tmp_path / kind).job("model.dtype=bfloat16", *settings).spec)
    (reports,) = ranks.run(tmp_path / "ranks", 1, one_step, specs)
    for metrics, _, _ in reports:
        assert 0 < metrics["grad_norm"] < 1e3 and metrics["kl"] < 1e-6
    _, shards, manifest = reports[0]
    layout = Layout.from_manifest(Manifest.FromString(manifest))
    sent = dict(layout.views(torch.cat([data for _, data in sorted(shards, key=lambda shard: shard[0])])))
    biases = source.stored_buffers(tiny.plain(tmp_path / "glm4_moe"))
    engine = source.stored_buffers(loading.pretrained(specs[0].model, torch.bfloat16))
    assert biases and all(
        torch.equal(sent[name], bias) and torch.equal(engine[name], bias) for name, bias in biases.items()
    )
