"""Where a row's images are: in the row itself, in a file, or at a URI."""

import io
import posixpath
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fsspec
import PIL.Image

from kuberl import images, limits
from kuberl.images import ImageError

# The file itself, or its path or URI.
Source = bytes | str

# A row crosses processes as JSON. Bytes of media in it are kept beside it, and this and their hash take their place.
ATTACHED = "sha256:"
# How MP4, HEIC, WAV, AVI, Matroska, MP3, Ogg and FLAC begin.
_OTHER_MEDIA = re.compile(rb"\x00...ftyp|RIFF....(WAVE|AVI )|\x1aE\xdf\xa3|ID3[\x02-\x04]|OggS\x00|fLaC", re.DOTALL)
_SUFFIX = re.compile(
    r"\.(?:(?P<image>png|jpe?g|jfif|webp|gif|bmp|tiff?|heic|avif|svg)"
    r"|(?P<video>mp4|m4v|mov|avi|mkv|webm|mpe?g)"
    r"|(?P<audio>wav|mp3|m4a|flac|ogg|opus|aac))(?:\?\S*)?\s*$",
    re.IGNORECASE,
)


def media_bytes(value: Any) -> bytes | None:
    """The file, if this value of a row is one. Raises ImageError."""
    if isinstance(value, PIL.Image.Image):
        return images.file_of(value)
    value = value.getvalue() if isinstance(value, io.BytesIO) else value
    if isinstance(value, bytes | bytearray) and (images.format_of(bytes(value)) or _OTHER_MEDIA.match(value)):
        return bytes(value)
    return None


def kind_by_suffix(name: str) -> str | None:
    """`image`, `video` or `audio`."""
    found = _SUFFIX.search(name[-2000:])
    return found.lastgroup if found else None


def located(name: str, folder: str) -> str:
    """`folder` is the data file's, which may be a URI."""
    name = name.strip()
    name = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
    if "://" in name:
        return name
    name = name.replace("\\", "/")  # as Windows writes a path
    return posixpath.join(folder, str(Path(name).expanduser()) if name.startswith("~/") else name)


def subject(source: Source) -> str:
    """For the start of an error's message. A long path keeps its end, which names the file."""
    return "the image" if isinstance(source, bytes) else repr(source if len(source) < 200 else f"...{source[-200:]}")


def read(source: Source) -> bytes:
    """No more than it takes to see that the file is over the limit. Raises ImageError."""
    if isinstance(source, bytes):
        return source
    try:
        filesystem, path = fsspec.core.url_to_fs(source) if "://" in source else (fsspec.filesystem("file"), source)
        if "://" not in source and not filesystem.isfile(path):
            raise FileNotFoundError(path)
        data = b""
        with filesystem.open(path, "rb") as file:
            while len(data) <= limits.IMAGE_BYTES and (more := file.read(limits.IMAGE_BYTES + 1)):
                data += more
        return data
    except FileNotFoundError as error:
        if "://" in source:
            raise ImageError(f"cannot be fetched: {error.__cause__ or 'there is no such file'}") from None
        raise ImageError("is missing; a relative path starts at the data file's folder") from None
    except Exception as error:  # each file system has its own
        raise ImageError(f"cannot be read: {error}") from None
