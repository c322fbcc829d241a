"""The trainer as it runs on a GPU: compiled blocks, flash attention, and one gather and reduction for an update."""

import pytest
import torch
import torch._inductor.config

from tests.support import flash, ranks, reference, tiny
from tests.support.jobs import Project

LORA = "model.lora={rank: 3, alpha: 12}"
WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 6}
# A model's kind and settings, and the job's.
CASES = {
    "qwen3": ("qwen3", {}, []),
    "recomputed, with windows": ("qwen2", WINDOWED, ["training.gradientCheckpointing=true"]),
    "adapters and a reference": ("llama", {}, [LORA, "algorithm={klCoefficient: 0.5}"]),
}


def on_the_gpus_path(device, cases):
    flash.pretend()
    report = ranks.gradients(device, cases, keeps_gathered=True)
    counters = torch._dynamo.utils.counters
    return report, counters["stats"]["unique_graphs"], dict(counters["frames"]), list(counters["graph_break"])


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name in ("qwen3", "recomputed, with windows")))
        for name in CASES
    ],
)
def test_compiled_blocks_share_their_graphs_and_give_the_gradient_of_plain_transformers(tmp_path, name):
    kind, sizes, settings = CASES[name]
    project = Project(tmp_path, tiny.save(tmp_path / "model", kind, num_hidden_layers=12, **sizes))
    spec = project.job(*settings).spec
    results = ranks.run(tmp_path / "ranks", 2, on_the_gpus_path, {name: (spec, ranks.samples(), 30, 1)})
    report, graphs, frames, breaks = results[0]
    assert not breaks and frames["ok"] == frames["total"] and 2 <= graphs < 12
    (expected,), _ = reference.gradients(spec, ranks.samples(), 1, report[name]["first"])
    (found,) = report[name]["updates"]
    assert found.keys() == expected.keys()
    errors, wanted = zip(*((found[key] - each, each) for key, each in expected.items()), strict=True)
    assert ranks.flat(errors).norm() < 1e-4 * ranks.flat(wanted).norm()


def with_no_compiler(device, cases):
    torch._inductor.config.cpp.cxx = ("no-such-compiler",)
    torch._inductor.config.force_disable_caches = True
    return on_the_gpus_path(device, cases)


def test_with_no_c_compiler_nothing_but_the_trial_is_compiled(project):
    cases = {"": (project.job().spec, ranks.samples(), 30, 1)}
    ((report, _, frames, _),) = ranks.run(project.folder / "ranks", 1, with_no_compiler, cases)
    assert report[""]["metrics"][0]["grad_norm"] > 0 and frames.get("total", 0) <= 1
