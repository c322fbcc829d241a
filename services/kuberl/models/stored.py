"""A model's published weights, read a few rows at a time so that nobody need hold all of them."""

import functools
import json
from collections.abc import Iterator

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import cached_file

from kuberl.errors import InputError, check_reachable
from kuberl.models.source import published_parts
from kuberl.spec.model import Model

_ALL = slice(None)


class StoredWeights:
    def __init__(self, model: Model, skeleton: PreTrainedModel) -> None:
        self._model = model
        self._skeleton = skeleton
        self._parameters: dict[str, Tensor] = dict(skeleton.named_parameters(remove_duplicate=False))
        # Parameters that a checkpoint holds as they are, if under another name.
        self._plain = {id(tensor): key for key, tensor in revert_weight_conversion(skeleton, self._parameters).items()}
        try:
            self._files = {key: path for path in self._download() for key in _keys(path)}
        except (OSError, SafetensorError) as error:
            check_reachable(error, model.location)
            raise InputError(f"spec.model.name: cannot load the weights of {model.location}: {error}") from None

    def read(self, name: str, rows: slice = _ALL) -> Tensor:
        """These rows of a parameter, in float32."""
        parameter = self._parameters[name]
        tied = [other for other, each in self._parameters.items() if each is parameter]
        key = next(filter(None, map(self._key, [self._plain.get(id(parameter), name), *tied])), None)
        if key is None and id(parameter) not in self._plain:
            return self._assemble(name, parameter.shape, rows)
        return self._mapped(key or name, parameter.shape)[rows].to(torch.float32, copy=True)

    def _assemble(self, name: str, shape: torch.Size, rows: slice) -> Tensor:
        """A parameter made of several stored tensors, as fused experts are. Each is copied straight to its place."""
        whole = torch.empty(shape)  # pages that are never written take no memory
        parts = published_parts(self._skeleton, name, whole)
        if not all(part is whole or part._base is whole for part in parts.values()):
            return self._permuted(name, shape)[rows]
        for stored, part in parts.items():
            if _overlap(part, whole[rows]):
                part.copy_(self._mapped(self._key(stored) or stored, part.shape))
        return whole[rows]

    def _permuted(self, name: str, shape: torch.Size) -> Tensor:
        """A parameter whose stored tensors are not slices of it. Numbered places show where each value belongs."""
        whole = torch.empty(shape)
        for stored, places in published_parts(self._skeleton, name, torch.arange(shape.numel()).view(shape)).items():
            whole.view(-1)[places] = self._mapped(self._key(stored) or stored, places.shape).float()
        return whole

    def _key(self, name: str) -> str | None:
        bare = name.removeprefix(f"{self._skeleton.base_model_prefix}.")
        return next((key for key in (name, bare) if key in self._files), None)

    def _mapped(self, key: str, shape: torch.Size) -> Tensor:
        where = f"spec.model.name: {self._model.location}"
        if key not in self._files:
            raise InputError(f"{where} lacks some of its tensors, such as {key}")
        if (path := self._files[key]).endswith(".bin"):
            whole = _pickled(path)[key]
        else:
            with safe_open(path, "pt") as file:
                whole = file.get_tensor(key)  # mapped, not read
        if whole.shape != shape:
            raise InputError(f"{where} has {key} as {tuple(whole.shape)}, but its configuration says {tuple(shape)}")
        return whole

    def _download(self) -> Iterator[str]:
        fetch = functools.partial(cached_file, self._model.location, revision=self._model.revision)
        for name in ("model.safetensors", "pytorch_model.bin"):
            if path := fetch(name, _raise_exceptions_for_missing_entries=False):
                yield path
                return
            if index := fetch(f"{name}.index.json", _raise_exceptions_for_missing_entries=False):
                with open(index, "rb") as file:  # noqa: PTH123
                    yield from (str(fetch(part)) for part in sorted(set(json.load(file)["weight_map"].values())))
                return
        raise OSError("it has neither model.safetensors nor pytorch_model.bin")


def _overlap(one: Tensor, other: Tensor) -> bool:
    """Whether the stretches of memory that two views of one tensor span have anything in common."""

    def span(view: Tensor) -> range:
        extent = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        return range(int(view.storage_offset()), int(view.storage_offset()) + extent + 1)

    return (
        bool(one.numel() and other.numel())
        and span(one).start < span(other).stop
        and span(other).start < span(one).stop
    )


def _keys(path: str) -> list[str]:
    if path.endswith(".bin"):
        return list(_pickled(path))
    with safe_open(path, "pt") as file:
        return list(file.keys())


def _pickled(path: str) -> dict[str, Tensor]:
    return dict(torch.load(path, map_location="cpu", mmap=True, weights_only=True))
