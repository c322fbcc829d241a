"""Where a model comes from, and whether it can be trained rightly. Nothing here reads weights."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from kuberl.errors import InputError, check_reachable
from kuberl.spec.model import Model


def hub_options(model: Model) -> dict[str, Any]:
    return {"revision": model.revision, "trust_remote_code": model.trust_remote_code}


def load_config(model: Model) -> PreTrainedConfig:
    if Path(model.location).is_absolute():
        if not Path(model.location, "config.json").is_file():
            raise InputError(f"spec.model.name: {model.location} is not a model folder: it has no config.json")
        if model.revision:
            raise InputError("spec.model.revision: has no effect on a folder; remove it")
    try:
        config: PreTrainedConfig = AutoConfig.from_pretrained(model.location, **hub_options(model))
    except (OSError, ValueError) as error:
        check_reachable(error, model.location)
        fix = (
            "set model.trustRemoteCode"
            if "trust_remote_code" in str(error)
            else "check the name, and HF_TOKEN if it is gated"
        )
        raise InputError(
            f"spec.model.name: cannot load {model.location}; {fix}. {str(error).splitlines()[0]}"
        ) from None
    return config


def skeleton(model: Model) -> PreTrainedModel:
    """The model with names and shapes but no memory. Raises if it is of a kind that we would get wrong."""
    config = load_config(model)

    def refuse(reason: str) -> InputError:
        return InputError(f"spec.model.name: {model.location} cannot be trained: {reason}")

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
    if learnt := sorted(built.state_dict().keys() - dict(built.named_parameters(remove_duplicate=False))):
        raise refuse(f"it keeps state that is no parameter, such as {learnt[0]}, and replicas would not get that")
    return built


def as_published(
    built: PreTrainedModel, parameters: Iterable[tuple[str, torch.Tensor]]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Under the names of the model's checkpoints, which vLLM loads by. These may split a parameter, as with experts."""
    whole: dict[str, torch.Tensor] = dict(built.named_parameters())
    keys = {id(tensor): key for key, tensor in revert_weight_conversion(built, dict(whole)).items()}
    for name, tensor in parameters:
        key = keys.get(id(whole[name]))
        yield from [(key, tensor)] if key else published_parts(built, name, tensor).items()


def published_parts(built: PreTrainedModel, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors that make up a parameter. Slices of it, such as experts, come as views."""
    with _NoPacking():
        return dict(revert_weight_conversion(built, {name: tensor}))


class _NoPacking(TorchFunctionMode):
    """transformers copies each slice to make it contiguous, which only a file needs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **kwargs or {})
