"""Messages that hold images.

A message's content is always text, with `<image>` where an image stands. Its `images` say which: each has a `hash`, a
`width`, a `height`, and `at`, the offset of its marker. Any other `<image>` in the content is only text.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kuberl.images import Image, data_url

MARKER = "<image>"
IMAGE_PARTS = ("image", "image_url", "input_image")
TEXT_PARTS = ("text", "input_text")

Part = str | Image


def joined(parts: Iterable[Part]) -> dict[str, Any]:
    """The `content` of a message, and its `images` if it has any."""
    text = ""
    images = []
    for part in parts:
        if isinstance(part, Image):
            images.append({"hash": part.hash, "width": part.width, "height": part.height, "at": len(text)})
        text += MARKER if isinstance(part, Image) else part
    return {"content": text} | ({"images": images} if images else {})


def parts_of(message: Mapping[str, Any]) -> list[Part]:
    """Its images come without their data."""
    parts: list[Part] = []
    start = 0
    for image in message.get("images", ()):
        parts.append(message["content"][start : image["at"]])
        parts.append(Image(hash=image["hash"], width=image["width"], height=image["height"]))
        start = image["at"] + len(MARKER)
    return [part for part in (*parts, message["content"][start:]) if part != ""]


def images_in(parts: Iterable[Part]) -> list[Image]:
    return [part for part in parts if isinstance(part, Image)]


def hashes_in(messages: Iterable[Mapping[str, Any]]) -> list[str]:
    return [image["hash"] for message in messages for image in message.get("images", ())]


def in_openai_form(parts: Sequence[Part], files: Mapping[str, bytes]) -> list[dict[str, Any]]:
    """`files` has each image's data, by its hash."""
    return [
        {"type": "image_url", "image_url": {"url": data_url(files[part.hash])}}
        if isinstance(part, Image)
        else {"type": "text", "text": part}
        for part in parts
    ]


def url_of(part: Mapping[str, Any]) -> str:
    """Of one of OpenAI's image parts."""
    url = part.get("image_url") or part.get("url") or part.get("image")
    return str(url.get("url") if isinstance(url, Mapping) else url)


def untrained_kind(name: str) -> str | None:
    """Whether a column or a part of this name is `video` or `audio`."""
    return next((kind for kind in ("video", "audio") if kind in name.casefold()), None)
