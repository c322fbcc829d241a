"""The embedded engine's keys and values: a row for each request, written in place."""

import torch
from torch import Tensor

from kuberl.models.attention import Layer, bias, masked

# By layer: keys and values of one sequence, each [heads, tokens, width].
KeysValues = dict[int, tuple[Tensor, Tensor]]


class Cache:
    """The rows in use are always the first ones, so a decoding step reads them through a view."""

    def __init__(self, most_tokens: int) -> None:
        """It reserves at most twice `most_tokens`, unless more than that are in use."""
        self._most_reserved = 2 * most_tokens
        self._layers: KeysValues = {}  # each [rows, heads, tokens, width]
        self._rows = self._tokens = 0
        self._positions = torch.empty(0)
        self._length = 0
        self._masks: dict[int | None, Tensor] = {}  # by window

    def put(self, row: int, prompt: KeysValues) -> None:
        """Into a row that has been reserved."""
        if not self._layers:
            empty = {index: (k[None, :, :0], v[None, :, :0]) for index, (k, v) in prompt.items()}
            self._layers = {index: (self._resized(k), self._resized(v)) for index, (k, v) in empty.items()}
        length = next(iter(prompt.values()))[0].shape[1]
        for index, pair in prompt.items():
            for stored, new in zip(self._layers[index], pair, strict=True):
                stored[row, :, :length] = new

    def move(self, source: int, target: int, length: int) -> None:
        for pair in self._layers.values():
            for stored in pair:
                stored[target, :, :length] = stored[source, :, :length]

    def begin_step(self, positions: Tensor) -> None:
        """Each of the first rows is about to get one token, at these positions."""
        self._positions = positions
        self._length = int(positions.max()) + 1
        self._masks = {}
        self.reserve(len(positions), self._length)

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows = len(self._positions)
        every = torch.arange(rows, device=query.device)
        seen = []
        for stored, new in zip(self._layers[layer.index], (key, value), strict=True):
            stored[every, :, self._positions] = new[0].transpose(0, 1)
            seen.append(stored[:rows, :, : self._length])
        # Query heads that share a key head go in as that head's tokens, so the keys are not repeated.
        grouped = query[0].transpose(0, 1).reshape(rows, key.shape[1], -1, query.shape[-1])
        if (mask := self._masks.get(layer.window)) is None:
            keys = torch.arange(self._length, device=query.device)
            mask = self._masks[layer.window] = bias(layer, self._positions, keys, query.dtype)[:, None, None]
        return masked(layer, grouped, seen[0], seen[1], mask).reshape(rows, query.shape[1], -1).transpose(0, 1)[None]

    def reserve(self, rows: int, tokens: int) -> None:
        """Room for all that is in use or about to be. What lies beyond that may be dropped."""
        if rows <= self._rows and tokens <= self._tokens:
            return
        if rows > self._rows:
            self._rows = max(rows, self._rows * 3 // 2, 8)
        if tokens > self._tokens:
            self._tokens = tokens + max(tokens // 4, 32)
        if self._rows * self._tokens > self._most_reserved:
            # As when a few long sequences follow many short ones.
            self._rows, self._tokens = rows, tokens + tokens // 4
        for index, (keys, values) in self._layers.items():
            self._layers[index] = (self._resized(keys), self._resized(values))

    def _resized(self, old: Tensor) -> Tensor:
        # Zeros, since a masked NaN would still reach the output.
        new = old.new_zeros(self._rows, old.shape[1], self._tokens, old.shape[3])
        kept = old[: self._rows, :, : self._tokens]
        new[: len(kept), :, : kept.shape[2]] = kept
        return new
