"""An image as it was given, named by its hash, and the one way in which it becomes pixels."""

import base64
import contextlib
import hashlib
import io
import re
import warnings
from collections.abc import Iterable, Iterator

import PIL.Image
import PIL.ImageOps

from kuberl import limits
from kuberl.v1.image_pb2 import Image

__all__ = ["Image"]

# How each format's files begin.
_SIGNATURES = {"PNG": rb"\x89PNG\r\n", "JPEG": rb"\xff\xd8\xff", "WEBP": rb"RIFF....WEBP", "GIF": rb"GIF8[79]a"}
_SIGNATURES |= {"BMP": rb"BM....\x00{4}", "TIFF": rb"II\*\x00|MM\x00\*"}
# The same for a data URL, and for the first three formats in bare base64.
_ENCODED = re.compile(r"data:[\w.+-]+/[\w.+-]+(;[^;,]*)*;base64,|(?=iVBORw0KGg|/9j/[\w+/]{60}|UklGR.{6}XRUJQ)")

# Our own limit on pixels is lower, and gives an error.
warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)


class ImageError(Exception):
    """The message goes after a subject, such as "the image"."""


def format_of(data: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if re.match(signature, data, re.DOTALL)), None)


def hash_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def is_encoded(text: str) -> bool:
    return bool(_ENCODED.match(text))


def from_encoded(text: str) -> bytes:
    """The file in a data URL, or in bare base64."""
    if not (head := _ENCODED.match(text)):
        raise ImageError("should be a data URL, such as data:image/png;base64,...")
    if kind := re.match("data:(video|audio)/", text):
        raise ImageError(f"is {kind[1]}, and only text and images are trained")
    try:
        return base64.b64decode(text[head.end() :])
    except ValueError as error:
        raise ImageError(f"has broken base64: {error}") from None


def data_url(data: bytes) -> str:
    data = file_of(pixels(data)) if format_of(data) == "TIFF" else data  # browsers and judges do not read it
    return f"data:image/{str(format_of(data)).lower()};base64,{base64.b64encode(data).decode()}"


def file_of(given: PIL.Image.Image) -> bytes:
    """A PNG with the pixels that the model is to see."""
    file = io.BytesIO()
    with _reading():
        upright = _upright_rgb(given)
        upright.info.clear()
        upright.save(file, "PNG", compress_level=3)
    return file.getvalue()


def checked(data: bytes) -> Image:
    """Decodes all of it, so that a broken file is found here and not in the trainer."""
    if len(data) > limits.IMAGE_BYTES:
        raise ImageError(f"is over the limit of {limits.IMAGE_BYTES >> 20} MiB")
    width, height = pixels(data).size
    return Image(hash=hash_of(data), width=width, height=height, data=data)


def pixels(data: bytes) -> PIL.Image.Image:
    """In RGB, turned as its EXIF data says, with white behind anything transparent."""
    if not format_of(data):
        raise ImageError("is not a PNG, JPEG, WebP, GIF, BMP or TIFF file" if data else "is empty")
    with _reading():
        opened = PIL.Image.open(io.BytesIO(data), formats=list(_SIGNATURES))
        # A phone's JPEG may have further frames, for depth and the like.
        if format_of(data) != "JPEG" and getattr(opened, "is_animated", False):
            raise ImageError("is animated, and video is not trained")
        return _upright_rgb(opened)


def are_too_large(images: Iterable[Image]) -> bool:
    """For one episode."""
    return sum(image.ByteSize() for image in images) > limits.EPISODE_IMAGE_BYTES


def _upright_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.width * image.height > limits.IMAGE_PIXELS:
        raise ImageError(f"is {image.width:,} by {image.height:,}, over the limit of {limits.IMAGE_PIXELS:,} pixels")
    if not image.width or not image.height:
        raise ImageError(f"is {image.width} by {image.height} pixels")
    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip it at 255
        image = image.convert("I").point(lambda value: value / 256)
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except PIL.Image.DecompressionBombError:
        raise ImageError(f"is over the limit of {limits.IMAGE_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise ImageError("is broken: its header cannot be read") from None
    except Exception as error:  # each decoder has its own
        raise ImageError(f"is broken: {error}") from None
