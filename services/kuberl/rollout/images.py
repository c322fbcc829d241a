"""A request's images, as both engines take them."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

import grpc
import PIL.Image
from torch import Tensor

from kuberl import images
from kuberl.errors import InputError
from kuberl.images import Image, ImageError
from kuberl.mesh.guard import RefusedError
from kuberl.models.processor import Processor
from kuberl.models.splice import MismatchError, check_span
from kuberl.spec.model import Model
from kuberl.v1.rollout_pb2 import GenerateRequest
from kuberl.v1.teacher_pb2 import ScoreTokensRequest

T = TypeVar("T")
Request = GenerateRequest | ScoreTokensRequest

# Of the processor's output. A group's requests come together, and an episode's later turns bring its images again.
MOST_KEPT_BYTES = 256 << 20


@dataclass(frozen=True)
class Processed(Generic[T]):
    hash: str
    span: list[int]  # the tokens from its first slot to its last
    inputs: T
    nbytes: int


class ImageInputs(Generic[T]):
    """Runs the model's processor, off the event loop, and holds each request's tokens to what it says."""

    def __init__(self, model: Model, convert: Callable[[PIL.Image.Image, dict[str, Tensor], list[int]], T]) -> None:
        """`convert` makes what the engine needs from an image, the processor's output and the span."""
        self._model = model
        self._convert = convert
        self._thread = ThreadPoolExecutor(1, "images")
        self._kept: dict[str, Processed[T]] = {}

    @functools.cached_property
    def processor(self) -> Processor:
        return Processor(self._model)

    async def of(self, request: Request) -> list[tuple[Processed[T], int]]:
        """Each with its start. Raises RefusedError."""
        if not request.images:
            return []
        try:
            return await asyncio.wrap_future(self._thread.submit(self._of, request))
        except ImageError as error:
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, f"an image {error}") from None
        except (InputError, MismatchError) as error:
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, str(error)) from None

    def _of(self, request: Request) -> list[tuple[Processed[T], int]]:
        found = list(zip(map(self._processed, request.images), request.image_starts, strict=True))
        end = 0
        for image, start in found:
            if start < end:
                raise MismatchError(start)
            check_span(request.token_ids, image.span, start)
            end = start + len(image.span)
        while sum(each.nbytes for each in self._kept.values()) > MOST_KEPT_BYTES:
            del self._kept[next(iter(self._kept))]
        return found

    def _processed(self, image: Image) -> Processed[T]:
        if not (found := self._kept.pop(image.hash, None)):
            if images.hash_of(image.data) != image.hash:
                raise ImageError("does not have the hash that it came with")
            pixels = images.pixels(image.data)
            inputs = self.processor.in_text([pixels])
            token_ids = inputs["input_ids"][0]
            slots = (token_ids == self.processor.slot_id).nonzero()
            span = token_ids[slots[0, 0] : slots[-1, 0] + 1].tolist()
            size = sum(each.nbytes for each in inputs.values())
            found = Processed(image.hash, span, self._convert(pixels, inputs, span), size)
        self._kept[image.hash] = found
        return found
