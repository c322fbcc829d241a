"""The embedded engine's sequences in progress, on the packed path and on the plain one. Each has a row."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kuberl.models.forward import hidden_states, logits
from kuberl.models.plain import Decoding
from kuberl.rollout.cache import Cache, Prefill, Prompt
from kuberl.telemetry import metrics

# A group's requests do not arrive at the same instant, so recent prompts are kept.
MAX_PROMPT_TOKENS_KEPT = 4096
# A recurrent state is large however short its prompt.
MAX_STATES_KEPT = 16


class PackedRows:
    """All rows go through the model together, and each distinct prompt is computed once."""

    def __init__(self, model: PreTrainedModel, cache_tokens: int) -> None:
        self._model = model
        self._cache_tokens = cache_tokens
        self._cache = Cache(cache_tokens)
        self._lengths: list[int] = []  # of each row in the cache
        self._prompts: dict[tuple[int, ...], tuple[Prompt, Tensor]] = {}

    def add(self, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        """Appends a row for each prompt, and returns the logits of its first token."""
        if new := list(dict.fromkeys(prompt for prompt in prompts if prompt not in self._prompts)):
            self._compute(new)
        asked = sum(map(len, prompts))
        metrics.count_prompt(asked, cached=asked - sum(map(len, new)))
        self._cache.reserve(len(self._lengths) + len(prompts), max([*self._lengths, *map(len, prompts)]))
        for prompt in prompts:
            self._cache.put(len(self._lengths), self._prompts[prompt][0])
            self._lengths.append(len(prompt))
        scores = torch.stack([self._prompts[prompt][1] for prompt in prompts])
        while len(self._prompts) > 1 and self._keeps_too_much():
            del self._prompts[next(iter(self._prompts))]
        return scores

    def extend(self, token_ids: Sequence[int]) -> Tensor:
        """Gives each row one more token, and returns the logits of the next."""
        tokens, positions = torch.tensor([token_ids, self._lengths], device=self._model.device)
        self._lengths = [length + 1 for length in self._lengths]
        self._cache.begin_step(positions)
        return logits(self._model, hidden_states(self._model, tokens, positions, self._cache))

    def remove(self, row: int) -> None:
        """The last row takes its place."""
        length = self._lengths.pop()
        if row < len(self._lengths):
            self._cache.move(len(self._lengths), row, length)
            self._lengths[row] = length
        if not self._lengths:
            self._cache = Cache(self._cache_tokens)

    def forget_prompts(self) -> None:
        self._prompts.clear()

    def _keeps_too_much(self) -> bool:
        with_states = sum(bool(prompt.states) for prompt, _ in self._prompts.values())
        return sum(map(len, self._prompts)) > MAX_PROMPT_TOKENS_KEPT or with_states > MAX_STATES_KEPT

    def _compute(self, prompts: list[tuple[int, ...]]) -> None:
        device = self._model.device
        lengths = [len(prompt) for prompt in prompts]
        prefill = Prefill(lengths, device)
        token_ids = torch.tensor([token for prompt in prompts for token in prompt], device=device)
        hidden = hidden_states(self._model, token_ids, prefill.positions, prefill)
        scores = logits(self._model, hidden[torch.tensor(lengths, device=device).cumsum(0) - 1])
        self._prompts.update(zip(prompts, zip(prefill.prompts, scores, strict=True), strict=True))


class PlainRows:
    """Each row goes through the model alone. The methods are those of `PackedRows`."""

    def __init__(self, model: PreTrainedModel, *, caches: bool) -> None:
        self._model = model
        self._caches = caches
        self._rows: list[Decoding] = []

    def add(self, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        metrics.count_prompt(sum(map(len, prompts)), cached=0)
        new = [Decoding(self._model, caches=self._caches) for _ in prompts]
        self._rows += new
        return torch.stack([row.extend(prompt) for row, prompt in zip(new, prompts, strict=True)])

    def extend(self, token_ids: Sequence[int]) -> Tensor:
        return torch.stack([row.extend([token]) for row, token in zip(self._rows, token_ids, strict=True)])

    def remove(self, row: int) -> None:
        self._rows[row] = self._rows[-1]
        self._rows.pop()

    def forget_prompts(self) -> None:
        """It keeps none."""
