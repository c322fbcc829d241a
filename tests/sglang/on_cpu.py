"""The settings with which SGLang runs on a CPU."""

from pathlib import Path

ENV = {
    "PYTHONPATH": f"{Path(__file__).parent / 'kernels'}:{Path(__file__).parents[2] / 'services'}",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_NCCL_SO_PATH": "absent",  # it would use the NCCL that comes with torch, even on a CPU
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
}
ROLLOUT = {
    "engine": "sglang",
    "env": [{"name": name, "value": value} for name, value in ENV.items()],
    "engineArgs": {
        "device": "cpu",
        "attention_backend": "torch_native",
        "disable_overlap_schedule": True,
        "max_total_tokens": 16384,
        "mem_fraction_static": 0.8,
        "sleep_on_idle": True,
    },
}
