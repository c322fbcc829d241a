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
from kuberl.spec.model import Model

_ALL = slice(None)


class StoredWeights:
    def __init__(self, model: Model, skeleton: PreTrainedModel) -> None:
        self._model, self._skeleton = model, skeleton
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
        return self._tensor(key or name, parameter.shape, rows)

    def _assemble(self, name: str, shape: torch.Size, rows: slice) -> Tensor:
        """A parameter made of several stored tensors, as fused experts are. Numbered places show where each is."""
        places = torch.arange(shape.numel(), dtype=torch.int32 if shape.numel() < 2**31 else torch.int64).view(shape)
        whole = torch.empty(shape)  # pages that are never written take no memory
        if (wanted := places[rows].flatten()).numel():
            for stored, part in revert_weight_conversion(self._skeleton, {name: places}).items():
                if part.max() >= wanted[0] and part.min() <= wanted[-1]:
                    whole.view(-1)[part.flatten()] = self._tensor(self._key(stored) or stored, part.shape).flatten()
        return whole[rows]

    def _key(self, name: str) -> str | None:
        bare = name.removeprefix(f"{self._skeleton.base_model_prefix}.")
        return next((key for key in (name, bare) if key in self._files), None)

    def _tensor(self, key: str, shape: torch.Size, rows: slice = _ALL) -> Tensor:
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
        return whole[rows].to(torch.float32, copy=True)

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


def _keys(path: str) -> list[str]:
    if path.endswith(".bin"):
        return list(_pickled(path))
    with safe_open(path, "pt") as file:
        return list(file.keys())


def _pickled(path: str) -> dict[str, Tensor]:
    return dict(torch.load(path, map_location="cpu", mmap=True, weights_only=True))
