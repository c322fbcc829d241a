"""One decoding step of the embedded engine. On a GPU it is replayed from a CUDA graph.

Launching a step's kernels one by one takes much longer there than running them.
"""

import functools
import logging
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from kuberl.models.forward import hidden_states
from kuberl.rollout.cache import Cache, Prompt
from kuberl.rollout.prefill import Prefill

log = logging.getLogger(__name__)

# A graph has one shape. Rows are padded to a power of two, and keys to a multiple of this.
KEYS_AT_ONCE = 256
FEWEST_ROWS = 8
MOST_GRAPHS = 16


def decode(model: PreTrainedModel, cache: Cache, inputs: Tensor, keys: int) -> Tensor:
    """`inputs` are each row's token, its place in the cache, and the shift of its position. Returns hidden states."""
    tokens, places, shifts = inputs
    cache.begin_step(places, keys)
    return hidden_states(model, tokens, places + shifts, cache)


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    hidden: Tensor


class Graphs:
    """A graph holds the addresses of the weights and of the cache, so it must be forgotten when either moves."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._stream = torch.cuda.Stream()
        self.forget()

    def forget(self) -> None:
        self._captured: dict[tuple[int, int], _Captured] = {}
        self._pool = torch.cuda.graph_pool_handle()  # torch does not take a pool again once its graphs are gone

    def decode(self, cache: Cache, inputs: Tensor, keys: int) -> Tensor:
        """As the function. The result is good until the next call."""
        used = inputs.shape[1]
        most_rows, most_keys = cache.reserved
        rows = min(max(1 << (used - 1).bit_length(), FEWEST_ROWS), most_rows)
        keys = min(keys + -keys % KEYS_AT_ONCE, most_keys)
        # The added rows write only to rows of the cache that are not in use.
        inputs = pad(inputs, (0, rows - used))
        if captured := self._captured.get((rows, keys)):
            captured.inputs.copy_(inputs)
            captured.graph.replay()
            return captured.hidden[:used]
        return self._decode_and_capture(cache, inputs.to(self._model.device), keys)[:used]

    def _decode_and_capture(self, cache: Cache, inputs: Tensor, keys: int) -> Tensor:
        if len(self._captured) == MOST_GRAPHS:
            self.forget()
        step = functools.partial(decode, self._model, cache, inputs, keys)
        # The step itself runs first, on the same stream: libraries cannot set themselves up during a capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            hidden = step()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # Another thread may be receiving weights meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            self._captured[inputs.shape[1], keys] = _Captured(graph, inputs, step())
        return hidden


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@torch.inference_mode()
def can_be_captured(model: PreTrainedModel) -> bool:
    """By trial: not if its step waits for the GPU, as to see which experts were chosen.

    No other thread may use the GPU meanwhile.
    """
    inputs = torch.tensor([[0], [1], [0]], device=model.device)
    prefill = Prefill([prompt := Prompt()], [1], [None], model.device)
    hidden_states(model, inputs[0], prefill.positions, prefill)
    cache = Cache(2)
    cache.reserve(1, 2)
    cache.put(0, prompt, 1)
    decode(model, cache, inputs, 2)  # a first step may wait, while libraries set themselves up
    torch.cuda.set_sync_debug_mode("error")
    try:
        decode(model, cache, inputs, 2)
    except RuntimeError as error:
        log.info("decoding without CUDA graphs: %s", error)
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return True
