"""Which engine a job gets here, and whether it can take its arguments."""

import importlib.util

from kuberl.errors import InputError
from kuberl.spec.job import JobSpec
from kuberl.spec.roles import Mode

# Those with worker processes of their own and a paged cache, whose memory is planned alike.
PAGED = ("vllm", "sglang")
SGLANG_IS_CAUSAL = "this model's image tokens see one another, which SGLang does not keep to; use another engine"


def choose_engine(spec: JobSpec) -> str:
    installed = importlib.util.find_spec("vllm") is not None
    name = spec.rollout.engine
    if name == "auto":
        name = "vllm" if installed and spec.rollout.prefers_paged else "transformers"
    if name == "vllm" and not installed:
        raise InputError("spec.rollout.engine: vLLM is not installed; install the vllm extra, or use transformers")
    if name == "sglang" and importlib.util.find_spec("sglang") is None:
        raise InputError("spec.rollout.engine: SGLang is not installed; install the sglang extra, or use its image")
    if name not in PAGED and spec.rollout.gpus > 1:
        raise InputError("spec.rollout.gpus: more than one per replica needs vLLM; install the vllm extra")
    return name


def check_engine_args(spec: JobSpec, mode: Mode) -> None:
    """Refuses what the engine accepts but cannot serve here. The manifest allows it, since `auto` may ignore it."""
    rollout = spec.rollout
    place = "spec.rollout.engineArgs"
    if not rollout.prefers_paged:
        return
    for name in ("pipeline_parallel_size", "prefill_context_parallel_size"):
        if rollout.engine_args.get(name, 1) != 1:
            raise InputError(
                f"{place}.{name}: a replica's GPUs are all tensor-parallel; remove it, and use rollout.gpus"
            )
    for name in ("quantization", "quantization_config") if mode == "train" else ():
        if rollout.engine_args.get(name):
            raise InputError(
                f"{place}.{name}: a quantised engine cannot take the trainer's weights, and would sample from another "
                "model than is trained; remove it. To save memory, raise rollout.gpus."
            )
