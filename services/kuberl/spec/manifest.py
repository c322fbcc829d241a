"""From a manifest file and `--set` flags to a valid RLJob, or to an error that names line and field."""

import json
import os
import re
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from kuberl import limits
from kuberl.errors import InputError
from kuberl.spec import document
from kuberl.spec.document import Location
from kuberl.spec.job import JobSpec, RLJob
from kuberl.spec.model import Origin
from kuberl.spec.section import FieldError, Section
from kuberl.text import excerpt, suggest

_SOURCES = ("path", "hub", "python", "reasoningGym", "subset", "split", "args", "encoding")
# Where a section takes one of several settings, `--set` of another puts it in the place of the one that is there.
_DISPLACES = {
    **{("data", source): _SOURCES for source in _SOURCES[:4]},
    **{("training", length): ("steps", "epochs") for length in ("steps", "epochs")},
    **{("model", source): ("name", "from", "revision") for source in ("name", "from")},
}


def load(path: Path, overrides: Sequence[str] = ()) -> RLJob:
    """The job, with its paths made absolute."""
    return with_absolute_paths(read(path, overrides, limits.MANIFEST_BYTES), path.parent.resolve())


def read(path: Path, overrides: Sequence[str] = (), most: int | None = None) -> RLJob:
    """The job, with its paths as they were written. Our own copies have their defaults too, and no limit in bytes."""
    manifest, lines = document.read(path, most)
    if not isinstance(manifest, dict):
        raise InputError(f"{path}: not an RLJob; a manifest has apiVersion, kind, metadata and spec")
    # Unshares what YAML aliases share, so that --set changes one place.
    manifest = json.loads(json.dumps(manifest, default=str))
    places = {location: f"{path}:{line}" for location, line in lines.items()}
    for override in overrides:
        changed = _override(manifest, override, places)
        places = {location: place for location, place in places.items() if location[: len(changed)] != changed}
        places |= {changed[:end]: f"--set {override}" for end in range(1, len(changed)) if changed[:end] not in places}
        places[changed] = f"--set {override}"
    return validate(manifest, places | {(): str(path)})


def from_cluster(job: dict[str, Any]) -> RLJob:
    """An object as the API server gives it."""
    names = {key: job["metadata"][key] for key in ("name", "namespace")}
    written = {"apiVersion": job["apiVersion"], "kind": job["kind"], "metadata": names, "spec": job["spec"]}
    return validate(written, {(): names["name"]})


def validate(manifest: dict[str, Any], places: dict[Location, str]) -> RLJob:
    """`places` says where each part came from; an error is blamed on the nearest."""
    try:
        return RLJob.model_validate(manifest)
    except ValidationError as invalid:
        problems = []
        for error in invalid.errors():
            location, message = _explain(error)
            place = next(places[location[:end]] for end in range(len(location), -1, -1) if location[:end] in places)
            problems.append(f"{place}: {'.'.join(map(str, location))}: {message}")
        raise InputError("\n".join(problems)) from None


def dump(job: RLJob) -> str:
    return document.dump(job.model_dump(exclude_none=True))


def _explain(error: ErrorDetails) -> tuple[Location, str]:
    location = error["loc"]
    value = error["input"]
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, FieldError):
        return (*location, *cause.path), str(cause)
    if cause is not None:
        return location, str(cause)
    match error["type"]:
        case "extra_forbidden":
            return location, f"unknown key; {_fix_for_key(location)}"
        case "missing":
            return location, "is required"
        case "model_type":
            return location, f"should be a mapping of settings, not {excerpt(value)}"
        case "string_type" if isinstance(value, int | float):
            return location, f"should be text; put {value} in quotes"
        case "int_type" | "float_type" if isinstance(value, str) and re.fullmatch(r"[-+.\deE]*\d", value):
            return location, f"should be a number; write {value} without quotes"
        case "string_pattern_mismatch" if location == ("metadata", "name"):
            return location, f"should be lower-case letters, digits and hyphens, from a letter on, not {excerpt(value)}"
    return location, f"{error['msg'].removeprefix('Input ')}, not {excerpt(value)}"


def _fix_for_key(location: Location) -> str:
    key = str(location[-1])
    parent = tuple(part for part in location[:-1] if isinstance(part, str))
    paths = list(_paths(RLJob))
    fix = suggest(key, [path[-1] for path in paths if path[:-1] == parent])
    elsewhere = [".".join(path[:-1]) for path in paths if path[-1] == key and len(path) > 1]
    misplaced = elsewhere and (*parent, f"{key}s") not in paths
    return f"it belongs under {' or '.join(elsewhere[:3])}" if misplaced else fix


def _paths(section: type[Section], prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for field in section.model_fields.values():
        path = (*prefix, str(field.alias))
        yield path
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from _paths(kind, path)


def _override(manifest: dict[str, Any], override: str, places: dict[Location, str]) -> Location:
    """Applies `path=value`, where null removes a key, and returns the place that it changed."""
    path, equals, text = override.partition("=")
    keys = path.split(".")
    if not equals or not all(keys):
        raise InputError(f"--set {override}: write path=value, as in training.steps=5")
    if keys[0] not in ("spec", "metadata"):
        keys.insert(0, "spec")
    location: list[str | int] = []
    node: Any = manifest
    for depth, key in enumerate(keys):
        where = ".".join(keys[:depth])
        if isinstance(node, list):
            if not key.isdecimal() or int(key) > len(node):
                raise InputError(f"--set {override}: {where} is a list of {len(node)}; give an index from 0")
            location.append(int(key))
            if int(key) == len(node):
                node.append(None)
        elif isinstance(node, dict):
            location.append(key)
            node.setdefault(key, None)
        else:
            raise InputError(f"--set {override}: {where} is a single value, and has no {key}")
        if depth + 1 < len(keys):
            if node[location[-1]] is None:
                _displace(node, location, places)
                node[location[-1]] = [] if keys[depth + 1] == "0" else {}
            node = node[location[-1]]
    value = _override_value(text)
    known = tuple(part for part in location if isinstance(part, str)) in set(_paths(RLJob))
    if value is None and (known or node[location[-1]] is not None):
        del node[location[-1]]
    else:
        if known and node[location[-1]] is None:
            _displace(node, location, places)
        node[location[-1]] = value
    return tuple(location)


def _displace(node: Any, location: list[str | int], places: dict[Location, str]) -> None:
    for rival in _DISPLACES.get((str(location[-2]), str(location[-1])), ()) if len(location) > 1 else ():
        if not places.get((*location[:-1], rival), "").startswith("--set"):
            node.pop(rival, None)


def _override_value(text: str) -> Any:
    """YAML, except that a sentence is taken as it stands, even with a colon or a # in it."""
    try:
        value, _ = document.parse(text)
    except yaml.YAMLError:
        return text
    if text[:1] in ("{", "[", '"', "'") or isinstance(value, int | float) or text in ("", "null", "~"):
        return value
    return text


def with_absolute_paths(job: RLJob, folder: Path) -> RLJob:
    manifest = job.model_dump()
    for holder, key, path, suffix in local_paths(manifest["spec"], folder):
        holder[key] = os.path.normpath(folder / Path(path).expanduser()) + suffix
    return job.model_copy(update={"spec": JobSpec.model_validate(manifest["spec"])})


def is_script(mcp: str) -> bool:
    """Whether an MCP server is given as one Python file, and not as a URL or a command."""
    return mcp.endswith(".py") and "://" not in mcp and (" " not in mcp or Path(mcp).is_file())


def local_paths(spec: dict[str, Any], folder: Path) -> Iterator[tuple[dict[str, Any], str, str, str]]:
    """Each setting that names a file or folder: its section, its key, the path, and what follows the path."""

    def is_folder(name: str) -> bool:
        return name.startswith((".", "/", "~")) or (folder / name).is_dir()

    model = spec["model"]
    if model["name"] and is_folder(model["name"]):
        yield model, "name", model["name"], ""
    if (origin := model["from"]) and "://" not in origin["run"] and not Origin(run=origin["run"]).is_name:
        yield origin, "run", origin["run"], ""
    holders = [spec["algorithm"]["advantage"], spec["algorithm"]["loss"]]
    if model["chatTemplate"] and "{" not in model["chatTemplate"]:
        yield model, "chatTemplate", model["chatTemplate"], ""
    source, _, name = model["toolParser"].rpartition(":")
    if source.endswith(".py"):
        yield model, "toolParser", source, f":{name}"
    for task in spec["tasks"] + (spec["evaluation"]["tasks"] if spec["evaluation"] else []):
        data = task["data"]
        if data["path"] and "://" not in data["path"]:
            yield data, "path", data["path"], ""
        if data["hub"] and is_folder(data["hub"]):
            yield data, "hub", data["hub"], ""
        if task["teacher"] and is_folder(task["teacher"]["name"]):
            yield task["teacher"], "name", task["teacher"]["name"], ""
        for tool in task["tools"]:
            if is_script(tool["mcp"] or ""):
                yield tool, "mcp", tool["mcp"], ""
        for reward in task["rewards"]:
            if reward["model"] and is_folder(reward["model"]):
                yield reward, "model", reward["model"], ""
        holders += [data, *task["rewards"], *task["tools"], task["environment"], task["agent"]]
    for holder in filter(None, holders):
        source, _, name = (holder["python"] or "").rpartition(":")
        if source.endswith(".py"):
            yield holder, "python", source, f":{name}"
