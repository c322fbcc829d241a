"""Encoding one image: running the model's own forward pass on it, up to where the language model would begin.

All that the model does with an image is in what it passes on there, so no family needs code of its own.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kuberl.errors import InputError
from kuberl.models.source import decoder

# If the language model is not given `per_layer_inputs`, it works them out from the ids.
_UNDERSTOOD = ("input_ids", "inputs_embeds", "position_ids", "attention_mask", "per_layer_inputs")


class UnfollowedError(InputError):
    def __init__(self, model: PreTrainedModel, reason: str) -> None:
        super().__init__(f"spec.model.name: {model.config.model_type} cannot be trained on images: {reason}")


@dataclass(frozen=True)
class Encoded:
    """A slot is a token whose embedding the image replaces. Its span runs from the first slot to the last."""

    span: list[int]  # token ids
    slots: Tensor  # their offsets in the span
    embeddings: Tensor  # [slots, hidden]
    stand_ins: Tensor  # the ids that the model looks up for the slots
    # With multimodal rotary positions: [axes, span + 1], counted from the span's start. The last is the next token's.
    positions: Tensor | None
    features: Mapping[str, list[Tensor]]  # for later layers, by the language model's argument: each [slots, hidden]
    slot_masks: tuple[str, ...]  # its arguments that say where the slots are
    mutual: frozenset[str]  # the kinds of layer in which neighbouring slots see one another, later ones too

    @property
    def shift(self) -> int:
        """How much the positions of later tokens change."""
        return 0 if self.positions is None else int(self.positions[0, -1]) - len(self.span)

    @property
    def nbytes(self) -> int:
        return self.embeddings.nbytes * (1 + sum(map(len, self.features.values())))


def encode(model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> Encoded:
    """`inputs` are the processor's, for one image with text after it."""
    token_ids = inputs["input_ids"][0]
    is_slot = token_ids == model.config.image_token_id
    if not len(places := is_slot.nonzero()[:, 0]):
        raise UnfollowedError(model, "its processor gives an image no tokens")
    first, end = int(places[0]), int(places[-1]) + 1
    given = language_inputs(model, inputs)
    if given.get("inputs_embeds") is None:
        raise UnfollowedError(model, "its images do not become embeddings before the first layer")
    features = {}
    slot_masks = []
    for name, value in given.items():
        if name in _UNDERSTOOD or value is None or isinstance(value, int | float | str):
            continue
        if isinstance(value, Tensor) and value.dtype == torch.bool and value.cpu().equal(is_slot[None]):
            slot_masks.append(name)
        elif isinstance(value, list | tuple) and all(each.shape[:-1] == places.shape for each in value):
            features[name] = list(value)
        else:
            raise UnfollowedError(model, f"its language model takes {name}, which KubeRL cannot pack")
    positions: Any = given.get("position_ids")
    has_axes = positions is not None and positions.dim() == 3
    return Encoded(
        span=token_ids[first:end].tolist(),
        slots=places - first,
        embeddings=given["inputs_embeds"][0, places],
        stand_ins=given["input_ids"].cpu()[0, places],
        positions=(positions[:, 0, first : end + 1] - first).cpu() if has_axes else None,
        features=features,
        slot_masks=tuple(slot_masks),
        mutual=frozenset(kind for kind, seen in visibility(given).items() if seen.triu(1).any()),
    )


class _ReachedError(Exception):
    """Ends a forward pass at the language model."""


def language_inputs(model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
    """What the model gives its language model. `input_ids` are those that it has looked up."""
    embedding = model.get_input_embeddings()
    weight = next(embedding.parameters())
    given: dict[str, Any] = {}

    def note_ids(_: object, args: tuple[Tensor, ...]) -> None:
        given.setdefault("input_ids", args[0])

    def stop(_: object, __: object, kwargs: dict[str, Any]) -> None:
        given.update({name: value for name, value in kwargs.items() if name != "input_ids"})
        raise _ReachedError

    placed = {
        name: value.to(weight.device, weight.dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
    }
    with (
        _with_masks(model),
        embedding.register_forward_pre_hook(note_ids),
        decoder(model).register_forward_pre_hook(stop, with_kwargs=True),
        contextlib.suppress(_ReachedError),
    ):
        model(**placed, use_cache=False)
    return given


def visibility(given: Mapping[str, Any]) -> dict[str, Tensor]:
    """By kind of layer, [queries, keys]: who sees whom. Empty if the model leaves that to its language model."""
    masks = given.get("attention_mask")
    masks = masks if isinstance(masks, dict) else {"full_attention": masks}
    return {kind: mask[0, 0] == 0 for kind, mask in masks.items() if isinstance(mask, Tensor) and mask.dim() == 4}


@contextlib.contextmanager
def _with_masks(model: PreTrainedModel) -> Iterator[None]:
    """For packed attention, transformers would make none."""
    config = model.config.get_text_config()
    before = config._attn_implementation
    config._attn_implementation = "eager"
    try:
        yield
    finally:
        config._attn_implementation = before
