"""The embedded engine's log-probabilities of given tokens."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kuberl.models import plain
from kuberl.models.attention import Packed, PrefixGroup
from kuberl.models.forward import hidden_states, logits
from kuberl.models.splice import Placed, Splice
from kuberl.rollout.rows import Asked

# 128 MiB of float32.
_CHUNK_LOGITS = 1 << 25


class Given(NamedTuple):
    sequence: Asked
    scored: Sequence[int]  # indices, rising

    @property
    def prompt(self) -> Asked:
        """All before the first scored token."""
        first = self.scored[0]
        return Asked(
            self.sequence.token_ids[:first], tuple(each for each in self.sequence.images if each.start < first)
        )


Encode = Callable[[Asked], list[Placed]]


def packed(model: PreTrainedModel, batch: Sequence[Given], encode: Encode) -> list[list[float]]:
    """In one pass, in which each distinct prompt is computed once."""
    by_prompt = defaultdict(list)
    for index, given in enumerate(batch):
        by_prompt[given.prompt].append(index)
    groups = []
    inputs: list[int] = []
    images: list[Placed] = []
    sources: list[list[int]] = [[] for _ in batch]  # where in `inputs` the token before each scored one is
    for prompt, members in by_prompt.items():
        first = len(prompt)
        start = len(inputs)
        inputs += prompt.token_ids
        for index in members:
            sequence, scored = batch[index]
            shift = len(inputs) - first
            placed = encode(sequence)
            images += [(image, start + at) for image, at in placed if at < first and index == members[0]]
            images += [(image, shift + at) for image, at in placed if first <= at < scored[-1]]
            sources[index] = [start + first - 1, *(shift + at - 1 for at in scored[1:])]
            inputs += sequence.token_ids[first : scored[-1]]
        groups.append(PrefixGroup(first, tuple(batch[index].scored[-1] - first for index in members)))
    layout = Packed(groups, model.device)
    splice = Splice(layout, torch.tensor(inputs, device=model.device), images)
    with splice.shown_to(model):
        hidden = hidden_states(model, splice.token_ids, layout.positions, splice.attention(layout))
    chosen = hidden[[source for each in sources for source in each]]
    found = _of_targets(model, chosen, batch, lambda rows: logits(model, rows))
    return [each.tolist() for each in found.split(list(map(len, sources)))]


def one_by_one(model: PreTrainedModel, batch: Sequence[Given], encode: Encode) -> list[list[float]]:
    """On the plain path."""
    found = []
    for given in batch:
        last = given.scored[-1]
        token_ids = torch.tensor(given.sequence.token_ids[:last], device=model.device)
        images = [each for each in encode(given.sequence) if each[1] < last]
        splice = Splice(Packed([PrefixGroup(last)], model.device), token_ids, images)
        with splice.shown_to(model):
            scores = plain.logits(model, splice.token_ids, torch.tensor(given.scored, device=model.device) - 1)
        found.append(_of_targets(model, scores, [given], Tensor.float).tolist())
    return found


def _of_targets(
    model: PreTrainedModel, rows: Tensor, batch: Sequence[Given], to_logits: Callable[[Tensor], Tensor]
) -> Tensor:
    targets = torch.tensor([[each.sequence.token_ids[at]] for each in batch for at in each.scored], device=rows.device)
    size = max(1, _CHUNK_LOGITS // model.config.get_text_config().vocab_size)
    chunks = zip(rows.split(size), targets.split(size), strict=True)
    return torch.cat([to_logits(part).log_softmax(-1).gather(-1, own)[:, 0] for part, own in chunks])
