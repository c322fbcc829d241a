import asyncio
from pathlib import Path

import pytest

from kuberl.launch.fit import fit
from kuberl.launch.local import LocalJob
from kuberl.runs.folder import RunFolder
from kuberl.spec import manifest, roles

RECIPE = Path(__file__).parents[1] / "examples/gsm8k/job.yaml"


@pytest.mark.parametrize(
    ("gpus", "devices", "transport"),
    [
        (8, {"trainer": ["0,1", "0,1"], "broadcast": ["2"], "rollout": list("34567")}, "nccl"),
        (4, {"trainer": ["0,1", "0,1"], "broadcast": [""], "rollout": ["2", "3"]}, "gloo"),
        (2, {"trainer": ["0"], "broadcast": [""], "rollout": ["1"]}, "gloo"),
        (1, {"trainer": ["0"], "broadcast": [""], "rollout": ["0"]}, "gloo"),
        (0, {"trainer": [""], "broadcast": [""], "rollout": ["", ""]}, "gloo"),
    ],
)
def test_the_recipe_is_fitted_to_the_machine(tmp_path, monkeypatch, gpus, devices, transport):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    job = manifest.load(RECIPE)
    fitted = fit(job.spec, gpus, cpu_cores=2)
    local = LocalJob(job, fitted.spec, tmp_path, RunFolder(tmp_path), tmp_path, list("01234567")[:gpus], "train", None)
    asyncio.run(local.close())
    assert {
        role: [p.env.get("CUDA_VISIBLE_DEVICES", "") for p in local.processes if p.role == role] for role in devices
    } == devices
    assert (roles.transport(fitted.spec), roles.serving_dtype(fitted.spec)) == (
        transport,
        "bfloat16" if gpus else "float32",
    )
    assert bool(fitted.notes) == (gpus < 8)
    assert all(("--shared-gpu" in p.flags.arguments()) == (gpus == 1) for p in local.processes)
    threads = {p.env["OMP_NUM_THREADS"] for p in local.processes if p.role == "rollout"}
    assert threads == {"1"} or not gpus
