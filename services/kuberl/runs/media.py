"""The run's images. Each is stored once, under its hash, and before any record that names it."""

from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from kuberl import images
from kuberl.episodes import Episode
from kuberl.errors import InputError
from kuberl.runs import files
from kuberl.runs.folder import RunFolder

_AT_ONCE = 16


def write(run: RunFolder, by_hash: Mapping[str, bytes]) -> None:
    def write_one(name: str) -> None:
        if not (run.media / name).exists():
            files.replace(run.media / name, by_hash[name])

    # An object store takes tens of milliseconds for each, and the step waits for all.
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        list(threads.map(write_one, by_hash))


def write_of(run: RunFolder, episodes: Iterable[Episode]) -> None:
    write(run, {name: data for episode in episodes for name, data in episode.images.items()})


def copy(source: RunFolder, target: RunFolder, names: Iterable[str]) -> None:
    for name in names:
        write(target, {name: read(source, name)})


def read(run: RunFolder, name: str) -> bytes:
    path = run.media / name
    try:
        data = files.read(path)
    except FileNotFoundError:
        raise InputError(f"{path}: is missing, though the journal names it; restore it") from None
    if images.hash_of(data) != name:
        raise InputError(f"{path}: damaged: its SHA-256 is no longer its name; restore it")
    return data


def keep_only(run: RunFolder, names: Collection[str]) -> None:
    for path in run.media.glob("*"):
        if path.name not in names:
            files.remove(path)
