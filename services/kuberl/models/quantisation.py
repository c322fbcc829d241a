"""Checkpoints that are published in FP8 or MXFP4. They are trained, served and exported unquantised."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig


def settings(config: PreTrainedConfig) -> dict[str, Any]:
    found = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    return dict(next(filter(None, found), {}))


def problem(config: PreTrainedConfig) -> str | None:
    """Why its weights cannot be read, if they cannot."""
    if not (found := settings(config)) or (method := found.get("quant_method")) in ("fp8", "mxfp4"):
        return None
    return (
        f"it is quantised with {method or 'an unnamed method'}, and only fp8 and mxfp4 are dequantised as they load; "
        "use the model that it was made from, or save a dequantised copy with the tool that quantised it"
    )


def remove(config: PreTrainedConfig) -> None:
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)


def from_fp8(values: Tensor, scales: Tensor, block: tuple[int, int] | None) -> Tensor:
    """There is one scale for each block of a matrix, or one for all of it."""
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    for axis in (-2, -1) if scales.dim() > 1 else ():
        size, count = values.shape[axis], scales.shape[axis]
        # A block at the edge may be cut short, so its size cannot always be told from the counts.
        fits = block and -(-size // block[axis]) == count
        scales = scales.repeat_interleave(block[axis] if block and fits else size // count, axis).narrow(axis, 0, size)
    return values.float() * scales


def from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Of some experts. bfloat16 holds every such value exactly."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16)


def removed(config: PreTrainedConfig) -> dict[str, Any]:
    """Overrides of the config for an engine. The trainer's weights are not quantised, whatever the published were."""
    plain: dict[str, Any] = {"quantization_config": None}
    return plain | ({"text_config": plain} if "text_config" in config.sub_configs else {})
