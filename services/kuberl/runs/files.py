"""Files on a disk or in an object store, written so that a crash leaves each one whole or absent."""

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from kuberl.errors import InputError, OutageError

_BLOCK = 16 << 20


def locate(place: str | Path, *, patient: bool = False) -> Path:
    """A path, or for a URI an object with the methods of one that reading needs.

    Later calls retry through an outage of some minutes. This first call does so only if `patient`.
    """
    if "://" not in str(place):
        return Path(place)
    if not str(place).startswith("s3://"):
        raise InputError(f"{place}: a run's URI must begin with s3://")
    try:
        from botocore.exceptions import BotoCoreError, NoCredentialsError
        from upath import UPath
    except ImportError:
        raise InputError(f"{place}: install KubeRL with its `s3` extra") from None
    # As variables, so that torch's checkpoints, which make a client of their own, follow them too.
    os.environ.update({"AWS_RETRY_MODE": "standard", "AWS_MAX_ATTEMPTS": "30", **os.environ})
    path = UPath(str(place).rstrip("/"), use_listings_cache=False)
    try:
        (path if patient else UPath(str(path), config_kwargs={"retries": {"max_attempts": 2}})).fs.ls(path.path)
    except FileNotFoundError as error:
        if "bucket" in str(error).lower():
            raise InputError(f"{place}: no such bucket") from None
    except (PermissionError, NoCredentialsError) as error:
        raise InputError(f"{place}: {error}; check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY") from None
    except (OSError, BotoCoreError) as error:
        raise OutageError(f"{place}: cannot reach the store: {error}") from None
    return cast(Path, path)


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def replace(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    if is_remote(path):
        file = _store(path).open(str(path), "wb", autocommit=False)
        try:
            with file:
                yield file
        except BaseException:
            file.discard()
            raise
        file.commit()
        return
    with _staged(path) as (staged, file):
        yield file
        _flush(file)
        staged.replace(path)


def create(path: Path, content: bytes) -> None:
    """Raises FileExistsError if another writer got there first."""
    if is_remote(path):
        try:
            _store(path).pipe_file(str(path), content, mode="create")
        except OSError as error:
            # s3fs knows the refusal only in Amazon's own wording.
            if path.exists():
                raise FileExistsError(str(path)) from error
            raise
        return
    with _staged(path) as (staged, file):
        file.write(content)
        _flush(file)
        path.hardlink_to(staged)


def copy(source: Path, target: Path) -> None:
    with source.open("rb") as old, replacing(target) as new:
        shutil.copyfileobj(old, new, _BLOCK)


def read(path: Path, offset: int = 0) -> bytes:
    if is_remote(path):
        # An open file reads in several requests, and fails if the object is replaced between them.
        return bytes(_store(path).cat_file(str(path), start=offset)) if offset < path.stat().st_size else b""
    with path.open("rb") as file:
        file.seek(offset)
        return file.read()


def read_from(path: Path, offset: int) -> bytes:
    """Nothing, if there is no such file."""
    try:
        return read(path, offset)
    except FileNotFoundError:
        return b""


def remove_tree(path: Path) -> None:
    if not is_remote(path):
        shutil.rmtree(path, ignore_errors=True)
    elif names := _store(path).find(str(path)):
        _store(path).rm(names)


def move_tree(source: Path, target: Path) -> None:
    if not is_remote(source):
        source.rename(target)
        return
    for name in _store(source).find(str(source)):
        _store(source).copy(name, str(target) + name.removeprefix(cast(Any, source).path))
    remove_tree(source)


def check_unused(folder: Path) -> None:
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder}: is in use; choose a new or empty folder")


def on_this_machine(folder: Path, *, weights: bool) -> Path:
    """A model folder that transformers can open: itself, or a copy in the user's cache."""
    if not is_remote(folder):
        return folder.resolve()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kuberl")
    (local := Path(cache, _store(folder).ukey(str(folder / "config.json")))).mkdir(parents=True, exist_ok=True)
    with (local / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a pod's ranks share the copy
        for path in folder.glob("*"):
            if (weights or path.suffix != ".safetensors") and not (local / path.name).exists():
                copy(path, local / path.name)
    return local


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _store(path: Any) -> Any:
    return path.fs


def _flush(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextlib.contextmanager
def _staged(path: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with staged.open("wb") as file:
            yield staged, file
        sync(path.parent)
    finally:
        staged.unlink(missing_ok=True)
