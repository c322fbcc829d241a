"""A job's local files, packed for a ConfigMap."""

import contextlib
import glob
import gzip
import io
import os
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from kuberl.errors import InputError
from kuberl.spec import manifest
from kuberl.spec.job import JobSpec
from kuberl.spec.user_files import CODE_KEYS, inside, matching, of_commands, with_imports

# A ConfigMap holds 1 MiB.
MAX_PACKED_BYTES = 1_000_000
_MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Bundle:
    spec: JobSpec  # with its paths as the pods will see them
    files: dict[str, Path]  # by path in the pods' folder
    remote: list[str]  # paths that are on a mount or in the image, and not here


def collect(spec: JobSpec, folder: Path) -> Bundle:
    settings = spec.model_dump()
    found = list[Path]()
    remote = []
    for holder, key, written, suffix in manifest.local_paths(settings, folder):
        path = Path(os.path.normpath(folder / Path(written).expanduser()))
        mounted = Path(written).is_absolute() and any(path.is_relative_to(mount.path) for mount in spec.mounts)
        if key == "run" and not mounted:
            raise InputError(f"spec.model.from.run: pods cannot see {written}; give a job's name, a URI or a mount")
        files = [] if mounted or spec.code.config_map else list(matching(path))
        if files:
            holder[key] = ("./" if key in ("name", "hub", "model") else "") + inside(path, folder) + suffix
            found += with_imports(path) if key in CODE_KEYS else files
        elif not (Path(written).is_absolute() or spec.code.config_map):
            raise InputError(f"{path}: no such file; relative paths start at the manifest's folder")
        elif not glob.glob(str(path)) and not path.exists():  # noqa: PTH207
            remote.append(written)
    found += () if spec.code.config_map else of_commands((task for _, task, _ in spec.all_tasks()), folder)
    for index, pattern in enumerate(spec.code.include):
        if not (files := list(matching(Path(os.path.normpath(folder / pattern))))):
            raise InputError(f"spec.code.include.{index}: no file matches {pattern}")
        found += files
    settings["code"]["include"] = []
    return Bundle(JobSpec.model_validate(settings), {inside(path, folder): path for path in sorted(found)}, remote)


def images_named(spec: JobSpec, folder: Path, bundle: Bundle) -> dict[str, Path]:
    """The image files that the bundle's rows name, and that pods would not find on a mount or at a URI."""
    paths = {Path(os.path.normpath(name)) for name in _image_names(spec, folder, bundle) if "://" not in name}
    unmounted = (path for path in paths if not any(path.is_relative_to(mount.path) for mount in spec.mounts))
    return {inside(path, folder): path for path in sorted(unmounted)}


def _image_names(spec: JobSpec, folder: Path, bundle: Bundle) -> Iterator[str]:
    """A bad row is left for the check to report, here or in the cluster."""
    for place, task, evaluation in spec.all_tasks():
        path = Path(os.path.normpath(folder / Path(task.data.path or "").expanduser()))
        if not task.data.path or not set(bundle.files.values()).intersection(matching(path)):
            continue
        with contextlib.suppress(ImportError, InputError):  # reading rows needs the train extra
            from kuberl.data.rows import read_records, understand

            here = task.model_copy(update={"data": task.data.model_copy(update={"path": str(path)})})
            whole = spec.algorithm.supervised and not evaluation
            for record in read_records(here, place, evaluation, 0, whole=whole):
                sources = understand(here, 0, record, whole=whole).image_sources.values()
                yield from (each for each in sources if isinstance(each, str))


def pack(files: Mapping[str, Path]) -> bytes:
    """The same bytes for the same content, so that submitting again does not restart the job."""
    sizes = {name: path.stat().st_size for name, path in files.items()}
    if sum(sizes.values()) <= _MAX_BYTES:
        plain = io.BytesIO()
        with tarfile.open(fileobj=plain, mode="w") as archive:
            for name, path in files.items():
                member = tarfile.TarInfo(name)
                content = path.read_bytes()
                member.size = len(content)
                member.mode |= 0o111 if path.stat().st_mode & 0o100 else 0
                archive.addfile(member, io.BytesIO(content))
        if len(packed := gzip.compress(plain.getvalue(), mtime=0)) <= MAX_PACKED_BYTES:
            return packed
    largest = max(sizes, key=sizes.__getitem__)
    raise InputError(
        f"{files[largest]}: at {sizes[largest]:,} bytes it is the largest of the job's files, which even compressed "
        "are over the 1 MB that a ConfigMap holds; put large ones on a volume, and add that to spec.mounts"
    )
