"""From what a tool or an environment gives to an observation: text, with images between it."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from typing import Any

import PIL.Image
import pydantic

from kuberl import content, images, limits
from kuberl.images import ImageError
from kuberl.text import encodable, without_middle
from kuberl.v1.environment_pb2 import Outcome

# Text, an image, or an image's file.
Piece = str | PIL.Image.Image | bytes
# How far into a result to look for images. A result may contain itself.
_DEPTH = 8


def clean(text: str) -> str:
    """Text that a message can hold. What is cut here is far beyond any model's context."""
    return encodable(without_middle(text, limits.MESSAGE_CHARACTERS))


def pieces_of(result: Any) -> list[Piece] | None:
    """None if it has no image. Raises ImageError. A path or a URL stays text, since a model may have chosen it."""
    return _pieces(result) if _holds_image(result) else None


async def observation(pieces: Sequence[Piece]) -> Outcome:
    """Raises ImageError."""
    if all(isinstance(piece, str) for piece in pieces):
        return _joined(pieces)
    return await asyncio.to_thread(_joined, pieces)


def _joined(pieces: Sequence[Piece]) -> Outcome:
    outcome = Outcome(observation="")
    texts = sum(isinstance(piece, str) for piece in pieces)
    for piece in pieces:
        if isinstance(piece, str):
            outcome.observation += encodable(without_middle(piece, limits.MESSAGE_CHARACTERS // texts))
            continue
        outcome.images.append(images.checked(piece if isinstance(piece, bytes) else images.file_of(piece)))
        outcome.image_offsets.append(len(outcome.observation))
        if images.are_too_large(outcome.images):
            raise ImageError(f"and those before it are over the limit of {limits.EPISODE_IMAGE_BYTES >> 20} MiB")
    return outcome


def _pieces(value: Any) -> list[Piece]:
    """A list keeps its order. An object gives its images first, and then the rest of itself as JSON."""
    if _is_image(value):
        return [_image(value)]
    if isinstance(value, Mapping) and value.get("type") in content.TEXT_PARTS:
        return [str(value.get("text"))]
    if not _holds_image(value):
        return [as_text(value)]
    if not isinstance(value, Mapping):
        return [piece for each in value for piece in _pieces(each)]
    rest = {key: each for key, each in value.items() if not _holds_image(each)}
    shown = [each for key, each in value.items() if key not in rest]
    return [*_pieces(shown), *([as_text(rest)] if rest else [])]


def _holds_image(value: Any, depth: int = _DEPTH) -> bool:
    inside = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return _is_image(value) or (depth > 0 and any(_holds_image(each, depth - 1) for each in inside))


def _is_image(value: Any) -> bool:
    if isinstance(value, Mapping):
        is_part = value.get("type") in content.IMAGE_PARTS
        return is_part and (_is_pixels(value.get("image")) or content.url_of(value).startswith("data:image/"))
    return _is_pixels(value)


def _is_pixels(value: Any) -> bool:
    return isinstance(value, PIL.Image.Image) or (isinstance(value, bytes) and bool(images.format_of(value)))


def _image(value: Any) -> Piece:
    inner: Piece = value.get("image", "") if isinstance(value, Mapping) else value
    return inner if _is_pixels(inner) else images.from_encoded(content.url_of(value))


def as_text(result: Any) -> str:
    if isinstance(result, pydantic.BaseModel):
        return result.model_dump_json()
    if isinstance(result, dict | list):
        try:
            return json.dumps(result, ensure_ascii=False, default=str)
        except (TypeError, ValueError):
            pass
    try:
        return str(result)
    except Exception as error:  # as for a number with too many digits
        return f"Error: the result cannot be shown: {error}"
