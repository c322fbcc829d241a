"""Which engine a job gets here."""

import importlib.util

from kuberl.errors import InputError
from kuberl.spec.job import JobSpec


def choose_engine(spec: JobSpec) -> str:
    installed = importlib.util.find_spec("vllm") is not None
    name = spec.rollout.engine
    if name == "auto":
        name = "vllm" if installed and spec.rollout.gpus else "transformers"
    if name == "vllm" and not installed:
        raise InputError("spec.rollout.engine: vLLM is not installed; install the vllm extra, or use transformers")
    if name != "vllm" and spec.rollout.gpus > 1:
        raise InputError("spec.rollout.gpus: more than one per replica needs vLLM; install the vllm extra")
    return name
