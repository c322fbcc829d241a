"""Where a model comes from, and what it is made of. Nothing here reads weights."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from kuberl.errors import InputError, check_reachable
from kuberl.models import quantisation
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


def refusal(model: Model, reason: str) -> InputError:
    return InputError(f"spec.model.name: {model.location} cannot be trained: {reason}")


def build(model: Model, dtype: torch.dtype) -> PreTrainedModel:
    """The whole published model, unquantised, with no weights read. The caller decides where its tensors live."""
    config = load_config(model)
    if problem := quantisation.problem(config):
        raise refusal(model, problem)
    quantisation.remove(config)
    if config.is_encoder_decoder:
        raise refusal(model, "it has an encoder and a decoder, and only causal language models are trained")
    for name, given in (("processorArgs", model.processor_args), ("trainVision", model.train_vision)):
        if given and not takes_images(config):
            raise InputError(
                f"spec.model.{name}: has no effect, since {model.location} is a text-only model; remove it"
            )
    kind: Any = AutoModelForImageTextToText if takes_images(config) else AutoModelForCausalLM
    try:
        built: PreTrainedModel = kind.from_config(
            config, dtype=dtype, attn_implementation="eager", trust_remote_code=model.trust_remote_code
        )
    except (ValueError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        raise refusal(model, f"transformers makes no causal language model of {config.model_type}: {reason}") from None
    # Evaluation mode for good: with dropout the trainer would not see what the sampler saw.
    built.eval()
    _make_frozen_biases_buffers(built)
    _set_up_towers(built, model.train_vision)
    return built


def _set_up_towers(built: PreTrainedModel, train_vision: bool) -> None:
    """What does not learn is frozen, or weight decay would wear it down."""
    if not is_multimodal(built.config):
        return
    outside = towers(built)
    for name, parameter in built.named_parameters():
        if parameter in outside and (not train_vision or "audio" in name):
            parameter.requires_grad_(False)
    # An image has thousands of patches, and eager attention would keep a score for every pair of them.
    vision = getattr(built.config, "vision_config", None)
    if any(
        each._supports_sdpa for each in built.modules() if isinstance(each, PreTrainedModel) and each.config is vision
    ):
        vision._attn_implementation = "sdpa"  # type: ignore[union-attr]


def _make_frozen_biases_buffers(built: PreTrainedModel) -> None:
    """Some routers keep their bias as a frozen parameter. It would be rounded with the others, and a buffer is not."""
    for module in built.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if name.endswith("_bias") and not parameter.requires_grad:
                delattr(module, name)
                module.register_buffer(name, torch.zeros(parameter.shape, dtype=torch.float32))


def skeleton(model: Model) -> PreTrainedModel:
    """The model with names and shapes but no memory."""
    with torch.device("meta"):
        built = build(model, torch.float32)
    # Published checkpoints and vLLM have `vision_model` in a CLIP or SigLIP tower's names. transformers puts it back
    # only for a model that it has loaded itself.
    built._weight_conversions = [  # type: ignore[assignment]
        each
        for each in get_model_conversion_mapping(built, add_legacy=False)
        if not isinstance(each, PrefixChange) or each.prefix_to_remove == "vision_model"
    ] or None
    return built


def is_multimodal(config: PreTrainedConfig) -> bool:
    return any(getattr(config, name) is config.get_text_config() for name in config.sub_configs)


def configured(config: PreTrainedConfig, name: str) -> Any:
    """A multimodal checkpoint keeps most of its language model's settings apart."""
    found = getattr(config, name, None)
    return getattr(config.get_text_config(), name, None) if found is None else found


def context_of(config: PreTrainedConfig) -> int | None:
    context: int | None = configured(config, "max_position_embeddings")
    return context


def takes_images(config: PreTrainedConfig) -> bool:
    return is_multimodal(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def decoder(built: PreTrainedModel) -> nn.Module:
    """The language model without its head."""
    found: nn.Module = built.get_decoder() if is_multimodal(built.config) else built.base_model
    return found


def towers(built: PreTrainedModel) -> set[nn.Parameter]:
    """The parameters of a multimodal model that text never reaches."""
    if not is_multimodal(built.config):
        return set()
    parts = (decoder(built), built.get_input_embeddings(), built.get_output_embeddings())
    return set(built.parameters()) - {each for part in parts for each in part.parameters()}


def tower_modules(built: PreTrainedModel) -> list[nn.Module]:
    """Those that hold only such parameters."""
    outside = towers(built)
    return [each for each in built.modules() if outside and (own := set(each.parameters())) and own <= outside]


def stored_buffers(built: PreTrainedModel) -> dict[str, torch.Tensor]:
    """State that is no parameter but is part of a checkpoint, such as a router's bias. Training does not change it."""
    stored = built.state_dict().keys()
    return {name: buffer for name, buffer in built.named_buffers() if name in stored}


def weights(built: PreTrainedModel) -> dict[str, torch.Tensor]:
    return stored_buffers(built) | dict(built.named_parameters())


class Publishing:
    """Puts parameters under the names of the model's checkpoints, which vLLM loads by."""

    def __init__(self, built: PreTrainedModel) -> None:
        self._built = built
        whole = weights(built)
        keys = {id(tensor): key for key, tensor in revert_weight_conversion(built, dict(whole)).items()}
        self._keys = {name: keys.get(id(tensor)) for name, tensor in whole.items()}

    def renamed(self, parameters: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
        """This may split a parameter, as with experts, or join neighbours."""
        for _, together in itertools.groupby(parameters, lambda pair: neighbourhood(pair[0])):
            rest = {}
            for name, tensor in together:
                if key := self._keys[name]:
                    yield key, tensor
                else:
                    rest[name] = tensor
            yield from published_parts(self._built, rest).items() if rest else ()


def neighbourhood(name: str) -> str:
    """The same for parameters that a checkpoint may hold as one tensor, such as those of query, key and value."""
    return name.rsplit(".", 2)[0]


def published_parts(built: PreTrainedModel, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors that make up these parameters. Slices of them, such as experts, come as views."""
    with _NoPacking():
        return dict(revert_weight_conversion(built, dict(tensors)))


class _NoPacking(TorchFunctionMode):
    """transformers copies each slice to make it contiguous, which only a file needs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **kwargs or {})
