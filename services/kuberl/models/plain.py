"""The plain path: the model's own forward pass and cache, one sequence at a time."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kuberl.models.attention import Packed, PrefixGroup
from kuberl.models.splice import Placed, Splice

# What models call their cache, as an argument and in their output.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def switches(model: PreTrainedModel) -> list[int]:
    """The lengths past which the model encodes every position anew, the earlier ones included, as LongRoPE does."""
    rotary = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    kinds = [each for each in (rotary, *rotary.values()) if isinstance(each, dict)]
    return sorted({each["original_max_position_embeddings"] for each in kinds if each.get("rope_type") == "longrope"})


def logits(model: PreTrainedModel, token_ids: Tensor, sources: Tensor) -> Tensor:
    """[sources, vocabulary]: what the sampler saw after each of these tokens. `sources` must be in order.

    A token before a switch was sampled when the sequence was still short, so it needs a pass of its own.
    Every sequence takes the same number of passes, since FSDP's ranks run them together.
    """
    found = []
    start = 0
    for end in (*switches(model), None):
        wanted = sources[sources >= start] if end is None else sources[(sources >= start) & (sources < end)]
        inputs = token_ids[: end if len(wanted) else 1][None]
        if _takes(model, "logits_to_keep"):
            found.append(model(input_ids=inputs, use_cache=False, logits_to_keep=wanted).logits[0])
        else:
            found.append(model(input_ids=inputs, use_cache=False).logits[0, wanted])
        start = end or 0
    return found[0] if len(found) == 1 else torch.cat(found)


class Decoding:
    """One sequence as it is generated. Without `caches`, every token is computed from the start."""

    def __init__(self, model: PreTrainedModel, images: Sequence[Placed] = (), *, caches: bool) -> None:
        """`images` are in the first tokens that it is given."""
        self._model = model
        self._images = images
        self._caches = caches
        self._token_ids: list[int] = []
        self._cache: dict[str, Any] = {}

    def extend(self, token_ids: Sequence[int]) -> Tensor:
        """The logits of the token after these, in float32."""
        model = self._model
        before = len(self._token_ids)
        self._token_ids += token_ids
        if any(before <= switch < len(self._token_ids) for switch in switches(model)):
            self._cache = {}
        start = before if self._cache else 0
        device = next(model.get_input_embeddings().parameters()).device
        inputs = torch.tensor(self._token_ids[start:], device=device)
        packed = Packed([PrefixGroup(len(inputs))], device)
        splice = Splice(packed, inputs, () if start else self._images)
        first = start and start + sum(image.shift for image, _ in self._images)
        optional = {"logits_to_keep": 1, "position_ids": first + packed.positions[None]}
        given = {name: value for name, value in optional.items() if _takes(model, name) and self._caches}
        with splice.shown_to(model):
            output = model(input_ids=splice.token_ids[None], use_cache=self._caches, **self._cache, **given)
        if self._caches:
            self._cache = next(({name: output[name]} for name in _CACHE_NAMES if output.get(name) is not None), {})
        scores: Tensor = output.logits[0, -1].float()
        return scores

    @property
    def has_cache(self) -> bool:
        return bool(self._cache)


def _takes(model: PreTrainedModel, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters
