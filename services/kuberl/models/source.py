"""Where a model comes from, and whether it can be trained rightly. Nothing here reads weights."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from kuberl.errors import InputError, check_reachable
from kuberl.spec.job import Model


def hub_options(model: Model) -> dict[str, Any]:
    return {"revision": model.revision, "trust_remote_code": model.trust_remote_code}


def load_config(model: Model) -> PreTrainedConfig:
    if Path(model.name).is_absolute():
        if not Path(model.name, "config.json").is_file():
            raise InputError(f"spec.model.name: {model.name} is not a model folder: it has no config.json")
        if model.revision:
            raise InputError("spec.model.revision: has no effect on a folder; remove it")
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(model.name, **hub_options(model))
    except (OSError, ValueError) as error:
        check_reachable(error, model.name)
        cure = (
            "set model.trustRemoteCode"
            if "trust_remote_code" in str(error)
            else "check the name, and HF_TOKEN if it is gated"
        )
        raise InputError(f"spec.model.name: cannot load {model.name}; {cure}. {str(error).splitlines()[0]}") from None
    return config


def skeleton(model: Model) -> PreTrainedModel:
    """The model with names and shapes but no memory. Raises if it is of a kind that we would get wrong."""
    config = load_config(model)

    def refuse(reason: str) -> InputError:
        return InputError(f"spec.model.name: {model.name} cannot be trained: {reason}")

    if getattr(config, "quantization_config", None):
        raise refuse("it is quantised; use the model that it was made from")
    if config.get_text_config() is not config or config.is_encoder_decoder:
        raise refuse("it is not a text-only decoder")
    if odd := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise refuse(f"its {', '.join(sorted(odd))} layers would mix packed sequences")
    try:
        with torch.device("meta"):
            built: PreTrainedModel = AutoModelForCausalLM.from_config(config, trust_remote_code=model.trust_remote_code)
    except ValueError:
        raise refuse(f"transformers has no causal language model of type {config.model_type}") from None
    if not built._supports_attention_backend:
        raise refuse("it does not use transformers' attention interface, which packed sequences need")
    return built


def check_vllm_takes(built: PreTrainedModel) -> None:
    """vLLM loads by the checkpoint's names, which may be other than the parameters', as with fused experts."""
    parameters: dict[str, torch.Tensor] = dict(built.named_parameters())
    if renamed := sorted(parameters.keys() - revert_weight_conversion(built, dict(parameters)).keys()):
        raise InputError(
            f"spec.rollout.engine: vLLM cannot take this model's weights yet, as its checkpoints do not hold "
            f"{renamed[0]} under that name; use engine transformers"
        )
