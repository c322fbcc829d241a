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


def clean(text: str) -> str:
    """Text that a message can hold. What is cut here is far beyond any model's context."""
    return encodable(without_middle(text, limits.MESSAGE_CHARACTERS))


def pieces_of(result: Any) -> list[Piece] | None:
    """None if it has no image. Raises ImageError. A path or a URL stays text, since a model may have chosen it."""
    if isinstance(result, Mapping) and not _is_image(result):
        found = [each for value in result.values() for each in _listed(value) if _is_image(each)]
        rest = {key: value for key, value in result.items() if not any(map(_is_image, _listed(value)))}
        return [*map(_piece, found), *([_piece(rest)] if rest else [])] if found else None
    return list(map(_piece, _listed(result))) if any(map(_is_image, _listed(result))) else None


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


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _is_image(value: Any) -> bool:
    if isinstance(value, Mapping):
        return value.get("type") in content.IMAGE_PARTS and content.url_of(value).startswith("data:image/")
    return isinstance(value, PIL.Image.Image) or (isinstance(value, bytes) and bool(images.format_of(value)))


def _piece(value: Any) -> Piece:
    if _is_image(value):
        return images.from_encoded(content.url_of(value)) if isinstance(value, Mapping) else value
    if isinstance(value, Mapping) and value.get("type") in content.TEXT_PARTS:
        return str(value.get("text"))
    return as_text(value)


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
