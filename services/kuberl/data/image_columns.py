"""Which column holds a row's images. One row cannot always tell, so the rows of a task are also held together."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kuberl import content
from kuberl.data.row_images import RowImages, is_empty, is_media, not_trained
from kuberl.episodes import Message
from kuberl.errors import InputError
from kuberl.text import excerpt

log = logging.getLogger(__name__)

_USUAL = ("image", "images")
_UNTRAINED = ("video", "videos", "audio", "audios")


@dataclass(frozen=True, slots=True)
class Choice:
    """What was made of one row, where `data.imageField` is unset."""

    column: str | None = None
    # The error that this row is, if other rows turn out to have a column of images.
    doubt: str | None = None
    # Another column that seems to hold media.
    unshown: str | None = None


def refuse_untrained(record: Mapping[str, Any], messages: list[Message], where: str) -> None:
    for key in _named(record, _UNTRAINED):
        kind = key.strip().casefold().removesuffix("s")
        is_waveform = isinstance(record[key], dict) and "sampling_rate" in record[key]
        if record[key] and (is_waveform or is_media(record[key]) or _has(f"<{kind}>", messages)):
            raise not_trained(f"{where}: field {key!r}", kind)


def choose(record: Mapping[str, Any], messages: list[Message], found: RowImages, where: str) -> Choice:
    has_place = found.has_empty_parts or (_has(content.MARKER, messages) and not found.sources)
    usual = _named(record, _USUAL)
    filled = [key for key in usual if not is_empty(record[key])]
    meant = [key for key in filled if found.is_meant(record[key])]
    if len(meant) > 1 and record[meant[1]] not in (record[meant[0]], [record[meant[0]]]):
        raise InputError(f"{where}: fields {meant[0]!r} and {meant[1]!r} both hold images; set data.imageField to one")
    if meant:
        return Choice(meant[0])
    # A marker says that the column is meant, whatever it holds. For a text-only model only verl's column does.
    if has_place and (
        marked := [*filled, *usual] if found.takes_images else [key for key in filled if key == "images"]
    ):
        return Choice(marked[0])
    unshown = next((key for key, value in record.items() if is_media(value)), None)
    if found.has_empty_parts or (has_place and unshown and (found.takes_images or found.is_embedded(record[unshown]))):
        fix = f"set data.imageField to {unshown!r}" if unshown else "set data.imageField"
        raise InputError(f"{where}: the messages have a place for an image, but there is no field 'image'; {fix}")
    doubt = None
    if filled:
        doubt = f"{where}: field {filled[0]!r}: {excerpt(record[filled[0]])} is no image, and no file that exists"
    elif has_place:
        doubt = f"{where}: the messages have an {content.MARKER} marker, but the row has no image"
    return Choice(None, doubt, unshown)


class Choices:
    """Those of all of a task's rows."""

    def __init__(self, place: str, *, takes_images: bool) -> None:
        self._place = place
        self._takes_images = takes_images
        self._so_far = Choice()

    def add(self, new: Choice) -> None:
        old = self._so_far
        now = self._so_far = Choice(old.column or new.column, old.doubt or new.doubt, old.unshown or new.unshown)
        if now.column and now.doubt:
            raise InputError(f"{now.doubt}; other rows have images in field {now.column!r}")

    def finish(self, *, shows_images: bool) -> None:
        if shows_images or not (column := self._so_far.unshown):
            return
        problem = f"{self._place}.data: the model is not shown the column {column!r}"
        if self._takes_images:
            raise InputError(f'{problem}, which seems to hold images; set imageField to it, or to ""')
        log.warning('%s, since it takes only text; set imageField to "" if that is meant', problem)


def _named(record: Mapping[str, Any], names: tuple[str, ...]) -> list[str]:
    keys = {key.strip().casefold(): key for key in record}
    return [keys[name] for name in names if name in keys]


def _has(marker: str, messages: list[Message]) -> bool:
    return any(marker in message["content"] for message in messages)
