"""A job's local files, packed for a ConfigMap."""

import ast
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
        files = [] if mounted or spec.code.config_map else list(_files(path))
        if files:
            holder[key] = ("./" if key in ("name", "hub", "model") else "") + _inside(path, folder) + suffix
            found += _with_imports(path) if key in ("python", "mcp", "toolParser") else files
        elif not (Path(written).is_absolute() or spec.code.config_map):
            raise InputError(f"{path}: no such file; relative paths start at the manifest's folder")
        elif not glob.glob(str(path)) and not path.exists():  # noqa: PTH207
            remote.append(written)
    for index, pattern in enumerate(spec.code.include):
        if not (files := list(_files(Path(os.path.normpath(folder / pattern))))):
            raise InputError(f"spec.code.include.{index}: no file matches {pattern}")
        found += files
    settings["code"]["include"] = []
    return Bundle(JobSpec.model_validate(settings), {_inside(path, folder): path for path in sorted(found)}, remote)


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
                archive.addfile(member, io.BytesIO(content))
        if len(packed := gzip.compress(plain.getvalue(), mtime=0)) <= MAX_PACKED_BYTES:
            return packed
    largest = max(sizes, key=sizes.__getitem__)
    raise InputError(
        f"{files[largest]}: at {sizes[largest]:,} bytes it is the largest of the job's files, which even compressed "
        "are over the 1 MB that a ConfigMap holds; put large ones on a volume, and add that to spec.mounts"
    )


def _files(path: Path) -> Iterator[Path]:
    for match in [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True)):  # noqa: PTH207
        for each in match.rglob("*") if match.is_dir() else [match]:
            hidden = any(part.startswith(".") or part == "__pycache__" for part in each.relative_to(match).parts)
            if each.is_file() and not hidden:
                yield each


def _inside(path: Path, folder: Path) -> str:
    return "/".join("_up" if part == ".." else part for part in Path(os.path.relpath(path, folder)).parts)


def _with_imports(script: Path) -> list[Path]:
    """A file, and the modules and packages beside it that it imports, however indirectly."""
    found = [script]
    for source in found:
        try:
            nodes = list(ast.walk(ast.parse(source.read_bytes()))) if source.suffix == ".py" else []
        except (SyntaxError, ValueError):
            continue  # loading it gives the better message
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
        for name in sorted({name.partition(".")[0] for name in names}):
            package = [each for each in _files(script.parent / name) if each.suffix == ".py"]
            found += [each for each in (*_files(script.parent / f"{name}.py"), *package) if each not in found]
    return found
