"""The settings with which vLLM runs on a CPU."""

from pathlib import Path

ENV = {
    "PYTHONPATH": str(Path(__file__).parents[2]),
    # vLLM inspects each architecture once, in a process of its own that takes as long as a start.
    "VLLM_CACHE_ROOT": str(Path(__file__).parents[2] / ".cache/vllm"),
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}
ROLLOUT = {
    "engine": "vllm",
    "env": [{"name": name, "value": value} for name, value in ENV.items()],
    "engineArgs": {
        "worker_cls": "tests.vllm.cpu_worker.Worker",
        "enforce_eager": True,
        "block_size": 32,
        "kv_cache_memory_bytes": 1 << 26,
        "compilation_config": {"custom_ops": ["none"]},
    },
}
# For a pretended GPU, whose cache the plan sizes.
PLANNED = ROLLOUT | {"gpus": 1, "engineArgs": ROLLOUT["engineArgs"] | {"kv_cache_memory_bytes": None}}
