"""Files on a disk or in an object store, written so that a crash leaves each one whole or absent."""

import contextlib
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from kuberl.errors import InputError

_BLOCK = 16 << 20
_CONFLICT_TRIES = 8


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def replace(path: Path, content: bytes) -> None:
    if is_remote(path):
        _store(path).pipe_file(str(path), content)
        return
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
    """Raises FileExistsError if another writer got there first. In a store, writers are told apart by `content`."""
    if is_remote(path):
        _create_object(path, content)
        return
    with _staged(path) as (staged, file):
        file.write(content)
        _flush(file)
        path.hardlink_to(staged)


def _create_object(path: Path, content: bytes) -> None:
    for tried in range(1, _CONFLICT_TRIES + 1):
        try:
            _store(path).pipe_file(str(path), content, mode="create")
        except OSError as error:
            if path.exists():
                # A write whose answer was lost is sent again, and is then refused because the first one landed.
                if read(path) == content:
                    return
                raise FileExistsError(str(path)) from error
            # S3 answers 409 while another write to the key is under way, which may yet fail.
            status = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
            if status != 409 or tried == _CONFLICT_TRIES:
                raise
            time.sleep(0.05 * 2**tried)
        else:
            return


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


def remove(path: Path) -> None:
    """If it is there. Some stores refuse a key to one prefix the bulk deletion that `unlink` would use."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            _store(path).rm_file(str(path))
        else:
            path.unlink()


def remove_tree(path: Path) -> None:
    if not is_remote(path):
        shutil.rmtree(path, ignore_errors=True)
        return
    for name in _store(path).find(str(path)):
        with contextlib.suppress(FileNotFoundError):
            _store(path).rm_file(name)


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
