"""Putting encoded images into a batch of tokens: their embeddings, their positions, and what they may see."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kuberl.models.attention import Attend, Layer, Packed, bias, masked
from kuberl.models.linear_attention import Inputs
from kuberl.models.source import decoder
from kuberl.models.vision import Encoded, UnfollowedError

# An image, and the index of its first slot.
Placed = tuple[Encoded, int]


class MismatchError(ValueError):
    def __init__(self, start: int) -> None:
        super().__init__(
            f"the tokens from {start} on are not those that the processor gives their image; "
            "all roles need the same model.processorArgs and the same version of transformers"
        )


def check_span(token_ids: Sequence[int], span: Sequence[int], start: int) -> None:
    """The image's token may also stand outside a span, where the model has sampled it. There it is only a token."""
    end = start + len(span)
    if list(token_ids[start:end]) != list(span):
        raise MismatchError(start)


class _Block(NamedTuple):
    """Slots that see one another."""

    queries: slice
    keys: Tensor  # their indices in the batch
    kinds: frozenset[str]


class Splice:
    """With no images it changes nothing."""

    def __init__(self, packed: Packed, token_ids: Tensor, images: Sequence[Placed], part: slice | None = None) -> None:
        """`images` are in the order of their places. With `part`, the model is to get only that run of the tokens."""
        self._part = part = part or slice(0, len(token_ids))
        self._packed = packed
        self._images = images
        self.token_ids = token_ids[part]
        if not images:
            return
        listed = token_ids.tolist()
        for image, start in images:
            check_span(listed, image.span, start)
        slots = torch.cat([image.slots + start for image, start in images])
        self._within = slice(*(int((slots < end).sum()) for end in (part.start, part.stop)))  # of all the slots
        self._slots = (slots[self._within] - part.start).to(token_ids.device)
        stand_ins = torch.cat([image.stand_ins for image, _ in images])[self._within].to(token_ids.device)
        self.token_ids = self.token_ids.index_copy(0, self._slots, stand_ins)

    @contextlib.contextmanager
    def shown_to(self, model: PreTrainedModel) -> Iterator[None]:
        """Around one forward pass on `token_ids`."""
        if not self._images:
            yield
            return
        lookups = []

        def replace(_: object, __: object, output: Tensor) -> Tensor:
            lookups.append(True)
            return self.embedded(output)

        def add(_: object, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | self.arguments()

        with (
            model.get_input_embeddings().register_forward_hook(replace),
            decoder(model).register_forward_pre_hook(add, with_kwargs=True),
        ):
            yield
        if not lookups:
            raise UnfollowedError(model, "its language model has embeddings of its own")

    def embedded(self, of_tokens: Tensor) -> Tensor:
        """[1, tokens, hidden], with the images' embeddings in their slots."""
        embeddings = torch.cat([image.embeddings for image, _ in self._images])[self._within]
        return of_tokens.index_copy(1, self._slots, embeddings[None].to(of_tokens))

    def arguments(self) -> dict[str, Any]:
        """For the language model."""
        first, _ = self._images[0]
        is_slot = torch.zeros_like(self.token_ids, dtype=torch.bool).index_fill(0, self._slots, True)
        found: dict[str, Any] = dict.fromkeys(first.slot_masks, is_slot[None])
        for name in first.features:
            by_layer = zip(*(image.features[name] for image, _ in self._images), strict=True)
            found[name] = [torch.cat(each)[self._within] for each in by_layer]
        if first.positions is not None:
            found["position_ids"] = self._positions(len(first.positions))[:, None, self._part]
        return found

    def attention(self, causal: Attend) -> Attend:
        blocks = list(self._blocks())
        return _Mutual(causal, blocks, self._packed.positions) if blocks else causal

    def _positions(self, axes: int) -> Tensor:
        """An image moves the positions of all that see it: the rest of its reply, or of its whole group."""
        positions = self._packed.positions.cpu().repeat(axes, 1)
        for image, start in self._images:
            assert image.positions is not None
            end = start + len(image.span)
            positions[:, start:end] = positions[:, start, None] + image.positions[:, :-1]
            positions[:, end : self._packed.around(start)[2]] += image.shift
        return positions.to(self.token_ids.device)

    def _blocks(self) -> Iterator[_Block]:
        for image, start in (each for each in self._images if each[0].mutual):
            prompt, own, _ = self._packed.around(start)
            for _, pairs in itertools.groupby(enumerate(image.slots.tolist()), lambda pair: pair[1] - pair[0]):
                run = [start + offset for _, offset in pairs]
                keys = torch.tensor([*prompt, *range(own.start, run[-1] + 1)], device=self.token_ids.device)
                yield _Block(slice(run[0], run[-1] + 1), keys, image.mutual)


class _Mutual:
    """Causal attention, which is then done again for the slots that also see later ones."""

    def __init__(self, causal: Any, blocks: list[_Block], positions: Tensor) -> None:
        self._causal = causal
        self._blocks = blocks
        self._positions = positions

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output: Tensor = self._causal(layer, query, key, value)
        kind = "sliding_attention" if layer.window else "full_attention"
        if not (blocks := [block for block in self._blocks if kind in block.kinds]):
            return output
        again = []
        for queries, keys, _ in blocks:
            own = self._positions[queries]
            mask = bias(layer, own, self._positions[keys], query.dtype)
            mask[:, -len(own) :].masked_fill_(own[:, None] < own, 0)
            seen = (each[:, :, keys].repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
            again.append(masked(layer, query[:, :, queries], next(seen), next(seen), mask))
        rows = torch.cat([block.keys[block.queries.start - block.queries.stop :] for block in blocks])
        return output.index_copy(2, rows, torch.cat(again, 2))

    def recur(self, layer: nn.Module, inputs: Inputs) -> Tensor:
        output: Tensor = self._causal.recur(layer, inputs)
        return output
