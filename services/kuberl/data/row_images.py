"""Finding a row's images, in any of the forms that data sets have, and putting them into its messages."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kuberl import content, images, limits
from kuberl.content import MARKER, Part
from kuberl.data import image_files
from kuberl.data.formats import Record
from kuberl.data.image_files import ATTACHED, Source
from kuberl.episodes import Message
from kuberl.errors import InputError
from kuberl.images import Image, ImageError
from kuberl.text import excerpt, literal

# Where an object has its image, best first.
_KEYS = ("bytes", "image", "image_url", "url", "path", "src")
# How a URI begins, and Python's text for what `to_csv` could not write.
_NO_CONTAINER = ("http://", "https://", "s3://", "gs://", "b'", "{'bytes'", "[{'bytes'", "<PIL.")
_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")


def is_media(value: Any) -> bool:
    """Whether it is, or names by its suffix, an image, a video or a sound."""
    value = _unpacked(value)
    if isinstance(value, list):
        return any(map(is_media, value))
    if isinstance(value, dict):
        return bool(value.get("bytes")) or any(is_media(value.get(key)) for key in _KEYS)
    if not isinstance(value, str):
        return False
    return value.startswith(ATTACHED) or images.is_encoded(value) or bool(image_files.kind_by_suffix(value))


def is_empty(value: Any) -> bool:
    return not _listed(value)


def not_trained(where: str, kind: str) -> InputError:
    return InputError(f"{where}: holds {kind}, and only text and images are trained")


class RowImages:
    def __init__(self, record: Record, why_text_only: str | None) -> None:
        self._record = record
        self._why_text_only = why_text_only
        self.takes_images = not why_text_only
        self._found: list[Image] = []
        self.sources: dict[str, Source] = {}  # by hash
        self.has_empty_parts = False  # TRL's, which a column must fill

    def is_meant(self, value: Any) -> bool:
        """For a column that has one of the usual names. It may also name a container's image."""
        if is_media(value):
            return True
        return self.takes_images and any(
            not isinstance(each, str) or each.startswith(_NO_CONTAINER) or self._is_file(each)
            for each in _listed(value)
        )

    def is_embedded(self, value: Any) -> bool:
        return any(name in str(value) for name in self._record.attached)

    def parts(self, given: list[Any], where: str) -> list[Part]:
        """Of a message whose content is a list."""
        parts: list[Part] = []
        for index, part in enumerate(given):
            here = f"{where}, part {index}"
            kind = part.get("type") if isinstance(part, dict) else None
            if kind in content.TEXT_PARTS:
                parts.append(str(part.get("text") or ""))
            elif kind in content.IMAGE_PARTS and any(map(part.get, _KEYS)):
                parts.append(self._read(part, here))
            elif kind in content.IMAGE_PARTS:
                parts.append(MARKER)
                self.has_empty_parts = True
            elif untrained := content.untrained_kind(str(kind)):
                raise not_trained(here, untrained)
            else:
                raise InputError(f"{here}: should have the type text, image or image_url, not {excerpt(part)}")
        return parts

    def add(self, messages: list[Message], value: Any, where: str) -> None:
        """Puts these images at the messages' markers. With no markers, they go before the first user's text."""
        listed = _listed(value)
        new = [self._read(each, f"{where}, image {n}" if len(listed) > 1 else where) for n, each in enumerate(listed)]
        # Some data sets have their images both in the messages and in a column.
        if new and [image.hash for image in new] == content.hashes_in(messages):
            return
        asking = [message for message in messages if message["role"] != "assistant"]
        texts = (part for message in asking for part in content.parts_of(message) if isinstance(part, str))
        markers = sum(text.count(MARKER) for text in texts)
        if markers and markers != len(new):
            raise InputError(f"{where}: has {len(new)} image(s), but the messages have {markers} {MARKER} marker(s)")
        if markers:
            waiting = iter(new)
            for message in asking:
                message |= content.joined(each for part in content.parts_of(message) for each in _filled(part, waiting))
        elif new:
            if not (first := next((each for each in asking if each["role"] == "user"), None)):
                raise InputError(f"{where}: the row has no user's message to put the image in")
            first |= content.joined([*new, *content.parts_of(first)])

    def _read(self, value: Any, where: str) -> Image:
        source = self._source(value, where)
        if self._why_text_only:
            fix = 'train a vision-language model, or set data.imageField to "" to leave a column out'
            raise InputError(f"{where}: holds an image, but {self._why_text_only}; {fix}")
        try:
            image = images.checked(image_files.read(source))
        except ImageError as error:
            raise InputError(f"{where}: {image_files.subject(source)} {error}") from None
        self._found.append(image)
        if images.are_too_large(self._found):
            raise InputError(f"{where}: the row's images are over the limit of {limits.EPISODE_IMAGE_BYTES >> 20} MiB")
        self.sources[image.hash] = source
        return image

    def _source(self, value: Any, where: str) -> Source:
        if isinstance(value, dict):
            for key in filter(value.get, _SIZE_KEYS):
                raise InputError(f"{where}: {key} cannot be set for one image; use model.processorArgs")
            if isinstance(data := value.get("bytes"), str) and data and not is_media(data):
                return data.encode()  # so that the error says what is wrong with these bytes
            for inner in filter(None, map(value.get, _KEYS)):
                return self._source(inner, where)
        if not isinstance(value, str) or not value.strip():
            raise InputError(
                f"{where}: should be an image's path, URI, data URL or bytes, not {excerpt(value)}; "
                'if the column holds no images, set data.imageField to ""'
            )
        if value in self._record.attached:
            return self._record.attached[value]
        if images.is_encoded(value):
            try:
                return images.from_encoded(value)
            except ImageError as error:
                raise InputError(f"{where}: the image {error}") from None
        if value.startswith(("b'", 'b"', "{'bytes'", "[{'bytes'", "<PIL.")):
            raise InputError(f"{where}: holds Python's text for an image; save the data as parquet, or give paths")
        if (kind := image_files.kind_by_suffix(value)) in ("video", "audio"):
            raise not_trained(where, kind)
        return image_files.located(value, self._record.folder)

    def _is_file(self, name: str) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return Path(image_files.located(name, self._record.folder)).is_file()
        return False


def _unpacked(value: Any) -> Any:
    """A table's cell holds a list or an object as text."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return literal(value)
    return value


def _listed(value: Any) -> list[Any]:
    value = _unpacked(value)
    if isinstance(value, dict) and not any(value.values()):
        return []
    is_empty = value is None or value != value or (isinstance(value, str) and not value.strip())  # pandas writes NaN
    return value if isinstance(value, list) else [] if is_empty else [value]


def _filled(part: Part, waiting: Iterator[Image]) -> Iterator[Part]:
    if not isinstance(part, str):
        yield part
        return
    first, *rest = part.split(MARKER)
    yield first
    for text in rest:
        yield from (next(waiting), text)
