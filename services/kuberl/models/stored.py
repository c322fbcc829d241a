"""A model's published weights, read a few rows at a time so that nobody need hold all of them."""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import is_offline_mode
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import cached_file, has_file

from kuberl.errors import InputError, check_reachable
from kuberl.models import quantisation
from kuberl.models.source import load_config, neighbourhood, published_parts, stored_buffers, weights
from kuberl.spec.model import Model

_ALL = slice(None)
_FILES = ("model.safetensors", "pytorch_model.bin")
_ENTRY_FILES = [name + index for name in _FILES for index in ("", ".index.json")]
_NO_WEIGHTS = "it has neither model.safetensors nor pytorch_model.bin"
_FP8_SCALES, _MXFP4_BLOCKS, _MXFP4_SCALES = "_scale_inv", "_blocks", "_scales"


class StoredWeights:
    def __init__(self, model: Model, skeleton: PreTrainedModel) -> None:
        self._model = model
        self._skeleton = skeleton
        self._parameters = stored_buffers(skeleton) | dict(skeleton.named_parameters(remove_duplicate=False))
        self._block = quantisation.settings(load_config(model)).get("weight_block_size")
        # Parameters that a checkpoint holds as they are, if under another name.
        self._plain = {id(tensor): key for key, tensor in revert_weight_conversion(skeleton, self._parameters).items()}
        try:
            self._files = {key: path for path in self._download() for key in _keys(path)}
        except (OSError, SafetensorError) as error:
            check_reachable(error, model.location)
            raise InputError(f"spec.model.name: cannot load the weights of {model.location}: {error}") from None

    def read(self, name: str, rows: slice = _ALL) -> Tensor:
        """These rows of a parameter or buffer: in float32, unless it holds integers."""
        parameter = self._parameters[name]
        if (key := self.whole_key(name)) is None and id(parameter) not in self._plain:
            return self._assemble(name, parameter.shape, rows)
        dtype = torch.float32 if parameter.is_floating_point() else parameter.dtype
        return self._mapped(key or name, parameter.shape, rows).to(dtype, copy=True)

    def whole_key(self, name: str) -> str | None:
        """What the checkpoint calls a parameter, if it holds that in one piece."""
        parameter = self._parameters[name]
        tied = [other for other, each in self._parameters.items() if each is parameter]
        return next(filter(None, map(self._key, [self._plain.get(id(parameter), name), *tied])), None)

    def check(self) -> None:
        """Raises if a tensor is missing or has another shape. It reads only the files' headers."""
        for name in weights(self._skeleton):
            for key, shape in self._keys_of(name).items():
                self._mapped(key, shape, slice(0))

    def others(self) -> Iterator[tuple[str, Tensor]]:
        """Tensors that the model has no place for, such as a head that predicts further tokens."""
        used = {key for name in weights(self._skeleton) for key in self._keys_of(name)}
        used |= {self._key(name) or name for name in revert_weight_conversion(self._skeleton, self._parameters)}
        for key in sorted(self._files.keys() - used):
            if not key.endswith((_FP8_SCALES, _MXFP4_BLOCKS, _MXFP4_SCALES, "activation_scale")):
                yield key, self._mapped(key, self._raw(key).shape)

    def _keys_of(self, name: str) -> dict[str, torch.Size]:
        if key := self.whole_key(name):
            return {key: self._parameters[name].shape}
        parts = published_parts(self._skeleton, self._stored_with(name))
        return {self._key(key) or key: part.shape for key, part in parts.items()}

    def _stored_with(self, name: str) -> dict[str, Tensor]:
        """This parameter, and any others that share a stored tensor with it."""
        near = {
            other: published_parts(self._skeleton, {other: each}).keys()
            for other, each in self._parameters.items()
            if other == name or (neighbourhood(other) == neighbourhood(name) and id(each) not in self._plain)
        }
        return {other: self._parameters[other] for other, keys in near.items() if keys & near[name]}

    def _assemble(self, name: str, shape: torch.Size, rows: slice) -> Tensor:
        """A parameter made of several stored tensors, as fused experts are. Each is copied straight to its place."""
        whole = torch.empty(shape)  # pages that are never written take no memory
        parts = published_parts(self._skeleton, {name: whole})
        together = self._stored_with(name)
        if len(together) > 1 or not all(part is whole or part._base is whole for part in parts.values()):
            return self._permuted(together)[name][rows]
        for stored, part in parts.items():
            if _overlap(part, whole[rows]):
                part.copy_(self._mapped(self._key(stored) or stored, part.shape))
        return whole[rows]

    def _permuted(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """Parameters whose stored tensors are not slices of them. Numbered places show where each value belongs."""
        sizes = [each.numel() for each in parameters.values()]

        def cut(flat: Tensor) -> dict[str, Tensor]:
            pieces = zip(parameters.items(), flat.split(sizes), strict=True)
            return {name: piece.view(each.shape) for (name, each), piece in pieces}

        values = torch.empty(sum(sizes))
        for stored, places in published_parts(self._skeleton, cut(torch.arange(len(values)))).items():
            values[places] = self._mapped(self._key(stored) or stored, places.shape).float()
        return cut(values)

    def _key(self, name: str) -> str | None:
        prefix = f"{self._skeleton.base_model_prefix}."
        # As saved from the model, from its base model, and from a multimodal model around it.
        spellings: tuple[str, ...] = (
            name,
            name.removeprefix(prefix),
            name.replace(prefix, f"{prefix}language_model.", 1),
        )
        # And as transformers 4 named a CLIP or SigLIP tower's modules.
        spellings += (name.replace("vision_tower.", "vision_tower.vision_model.", 1),)
        return next((key for key in spellings if key in self._files or key + _MXFP4_BLOCKS in self._files), None)

    def _mapped(self, key: str, shape: torch.Size, rows: slice = _ALL) -> Tensor:
        where = f"spec.model.name: {self._model.location}"
        if key + _MXFP4_BLOCKS in self._files:
            blocks = self._raw(key + _MXFP4_BLOCKS)
            self._check_shape(key, (len(blocks), 2 * blocks.shape[2] * blocks.shape[3], blocks.shape[1]), shape)
            if not len(blocks[rows]):
                return torch.empty(0, *shape[1:])
            return quantisation.from_mxfp4(blocks[rows], self._raw(key + _MXFP4_SCALES)[rows])
        whole = self._raw(key)
        self._check_shape(key, tuple(whole.shape), shape)
        if not (whole.is_floating_point() and whole.itemsize == 1):
            return whole[rows] if whole.dim() else whole
        if key + _FP8_SCALES not in self._files:
            raise InputError(
                f"{where} has {key} in FP8, but no {key}{_FP8_SCALES}; use the model that it was made from"
            )
        if not len(whole[rows]):
            return whole[rows]
        return quantisation.from_fp8(whole, self._raw(key + _FP8_SCALES), self._block)[rows]

    def _raw(self, key: str) -> Tensor:
        if key not in self._files:
            raise InputError(f"spec.model.name: {self._model.location} lacks some of its tensors, such as {key}")
        if (path := self._files[key]).endswith(".bin"):
            return _pickled(path)[key]
        with safe_open(path, "pt") as file:
            whole: Tensor = file.get_tensor(key)  # mapped, not read
        return whole

    def _check_shape(self, key: str, found: tuple[int, ...], shape: torch.Size) -> None:
        if found != shape:
            where = f"spec.model.name: {self._model.location}"
            raise InputError(f"{where} has {key} as {found}, but its configuration says {tuple(shape)}")

    def _download(self) -> Iterator[str]:
        fetch = functools.partial(cached_file, self._model.location, revision=self._model.revision)
        for name in _FILES:
            if path := fetch(name, _raise_exceptions_for_missing_entries=False):
                yield path
                return
            if index := fetch(f"{name}.index.json", _raise_exceptions_for_missing_entries=False):
                with open(index, "rb") as file:  # noqa: PTH123
                    yield from (str(fetch(part)) for part in sorted(set(json.load(file)["weight_map"].values())))
                return
        raise OSError(_NO_WEIGHTS)


def are_here(model: Model) -> bool:
    """Whether the model is a folder with weights in it."""
    return any(Path(model.location, name).is_file() for name in _ENTRY_FILES)


def check_published(model: Model) -> None:
    """Raises if a model on the hub has no weights that can be read. It downloads none."""
    with contextlib.suppress(OSError):  # the hub is away, or refuses; a download will say so
        if not is_offline_mode() and not any(has_file(model.location, name, model.revision) for name in _ENTRY_FILES):
            raise InputError(f"spec.model.name: cannot load the weights of {model.location}: {_NO_WEIGHTS}")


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
