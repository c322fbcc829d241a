"""Prompts with images for vLLM. They go in past its processor, which would expand the images' tokens a second time."""

import dataclasses
from typing import Any

import PIL.Image
import torch
from torch import Tensor
from vllm.inputs.engine import mm_input
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange
from vllm.multimodal.processing import ProcessorInputs, TimingContext

from kuberl.errors import InputError
from kuberl.rollout.images import ImageInputs, Request
from kuberl.spec.model import Model


class ImagePrompts:
    def __init__(self, model: Model, renderer: Any) -> None:
        self._theirs = renderer.get_mm_processor()
        self._inputs = ImageInputs(model, self._item)

    async def of(self, request: Request) -> Any:
        shown = await self._inputs.of(request)
        slot = self._inputs.processor.slot_id
        places = [PlaceholderRange(start, len(image.span), torch.tensor(image.span) == slot) for image, start in shown]
        return mm_input(
            prompt_token_ids=list(request.token_ids),
            mm_kwargs=MultiModalKwargsItems({"image": [image.inputs for image, _ in shown]}),
            # Its prefix cache and its cache of encoded images go by these.
            mm_hashes={"image": [image.hash for image, _ in shown]},
            mm_placeholders={"image": places},
        )

    def _item(self, image: PIL.Image.Image, ours: dict[str, Tensor], span: list[int]) -> Any:
        """vLLM's own processor gives the form that its model wants. The pixels are then replaced by the trainer's."""
        processor = self._inputs.processor
        items = self._theirs.info.parse_mm_data({"image": [image]})
        prompt = self._theirs.info.get_tokenizer().encode(processor.placeholder, add_special_tokens=False)
        made = self._theirs.apply(ProcessorInputs(prompt, items), TimingContext(enabled=False))
        slots = [index for index, token in enumerate(made["prompt_token_ids"]) if token == processor.slot_id]
        (item,) = made["mm_kwargs"]["image"]
        theirs = item["pixel_values"]
        same_tokens = made["prompt_token_ids"][slots[0] : slots[-1] + 1] == span
        same_shape = theirs.data.squeeze().shape == ours["pixel_values"].squeeze().shape
        if not (same_tokens and same_shape and theirs.data.is_floating_point()):
            raise InputError(
                f"vLLM and transformers process an image of {image.width} by {image.height} pixels differently; "
                "change model.processorArgs, or set rollout.engine to transformers"
            )
        item["pixel_values"] = dataclasses.replace(
            theirs, data=ours["pixel_values"].reshape_as(theirs.data).to(theirs.data)
        )
        return item
