"""Prompts with images for SGLang. It gets the trainer's pixels, and the tokens as they are."""

from typing import Any

import grpc
import PIL.Image
import torch
from torch import Tensor

from kuberl.mesh.guard import RefusedError
from kuberl.models import image_trial, source
from kuberl.rollout.engine_selection import SGLANG_IS_CAUSAL
from kuberl.rollout.images import ImageInputs, Request
from kuberl.spec.model import Model


class ImagePrompts:
    def __init__(self, model: Model, manager: Any) -> None:
        self._inputs = ImageInputs(model, _of_image)
        self._looks_ahead = image_trial.looks_ahead(source.skeleton(model), self._inputs.processor)
        self._process = manager.mm_processor.process_mm_data_async
        manager.mm_processor.process_mm_data_async = self._process_and_check

    async def of(self, request: Request, token_ids: list[int]) -> list[dict[str, Any]]:
        """`token_ids` begin with the request's."""
        if self._looks_ahead:
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, SGLANG_IS_CAUSAL)
        shown = await self._inputs.of(request)
        # SGLang finds images by their token. Where the model has sampled that token, it is shown another meanwhile.
        slot = self._inputs.processor.slot_id
        token_ids = [token + 1 if token == slot else token for token in token_ids]
        for image, start in shown:
            token_ids[start : start + len(image.span)] = image.span
        joined = {name: torch.cat([image.inputs[name] for image, _ in shown]) for name in shown[0][0].inputs}
        return [{"format": "processor_output", "input_ids": token_ids, **joined}]

    async def _process_and_check(self, *, image_data: list[dict[str, Any]], request_obj: Any, **given: Any) -> Any:
        token_ids = image_data[0]["input_ids"]
        made = await self._process(image_data=image_data, request_obj=request_obj, **given | {"input_text": token_ids})
        if list(made.input_ids) != token_ids:
            raise ValueError("it places this model's images in another way than transformers; use another engine")
        made.input_ids = list(request_obj.input_ids)
        made.padded_input_ids = None
        return made


def _of_image(image: PIL.Image.Image, inputs: dict[str, Tensor], span: list[int]) -> dict[str, Tensor]:
    of_tokens = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
    return {name: value for name, value in inputs.items() if name not in of_tokens}
