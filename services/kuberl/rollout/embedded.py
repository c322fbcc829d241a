"""The embedded engine: a transformers model under a small scheduler with continuous batching.

Between any two steps finished requests leave and waiting ones join. Each distinct prompt is computed once.
"""

import asyncio
import functools
import random
from collections import deque
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kuberl.memory.plan import EMBEDDED_BATCHED_TOKENS, EMBEDDED_CACHE_TOKENS, EMBEDDED_SEQUENCES
from kuberl.models.attention import Layer, Packed, PrefixGroup
from kuberl.models.forward import fuse_norms, hidden_states, logits
from kuberl.rollout.cache import Cache, KeysValues
from kuberl.rollout.engine import NewTokens
from kuberl.rollout.sampling import sample
from kuberl.telemetry import metrics
from kuberl.v1.rollout_pb2 import GenerateRequest
from kuberl.weights.layout import Layout

MAX_ROWS = EMBEDDED_SEQUENCES
MAX_PREFILL_TOKENS = EMBEDDED_BATCHED_TOKENS
# A group's requests do not arrive at the same instant, so recent prompts are kept.
MAX_PROMPT_TOKENS_KEPT = 4096


@dataclass(eq=False)
class _Request:
    asked: GenerateRequest
    prompt: tuple[int, ...]
    random: random.Random
    sampled: list[int] = field(default_factory=list)
    # A token and its log-probability, or None at the end.
    output: asyncio.Queue[tuple[int, float] | None] = field(default_factory=asyncio.Queue)
    done: bool = False

    @property
    def cached(self) -> int:
        """The tokens in its cache row: all but the newest."""
        return len(self.prompt) + len(self.sampled) - 1


def _weight_first(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    """With as few rows as decoding has, a CPU multiplies about twice as fast in this order."""
    outputs = (layer.weight @ inputs.reshape(-1, inputs.shape[-1]).T).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs + layer.bias


class EmbeddedEngine:
    def __init__(self, model: PreTrainedModel, layout: Layout, cache_tokens: int = EMBEDDED_CACHE_TOKENS) -> None:
        """`cache_tokens` bounds the rows times the longest of them, which is what the cache comes to."""
        self.capacity = MAX_ROWS
        self._cache_tokens = cache_tokens
        self.staging = torch.empty(layout.size, dtype=torch.uint8)
        self._model = model.requires_grad_(False)
        self._layout = layout
        for layer in model.modules() if model.device.type == "cpu" else ():
            if type(layer) is torch.nn.Linear:
                layer.forward = functools.partial(_weight_first, layer)  # type: ignore[method-assign]
        if model.device.type == "cuda":
            fuse_norms(model)
        self._thread = ThreadPoolExecutor(1, "engine")
        self._waiting: deque[_Request] = deque()
        self._work = asyncio.Event()
        # Only the engine's thread changes these.
        self._rows: list[_Request] = []
        self._cache = Cache(cache_tokens)
        self._prompts: dict[tuple[int, ...], tuple[KeysValues, Tensor]] = {}

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[NewTokens, None]:
        waiting = _Request(request, tuple(request.token_ids), random.Random(request.seed))
        self._waiting.append(waiting)
        self._work.set()
        try:
            while piece := await waiting.output.get():
                yield NewTokens([piece[0]], [piece[1]])
        finally:
            waiting.done = True

    async def load(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._load))

    async def run(self) -> None:
        while True:
            await self._work.wait()
            joining = self._admit()
            if not joining and all(request.done for request in self._rows):
                self._work.clear()
                continue
            for request, token, logprob in await asyncio.wrap_future(self._thread.submit(self._step, joining)):
                request.output.put_nowait((token, logprob))
                if token in request.asked.stop_token_ids or len(request.sampled) == request.asked.max_new_tokens:
                    request.done = True
                    request.output.put_nowait(None)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _admit(self) -> list[_Request]:
        staying = [request for request in self._rows if not request.done]
        longest = max((len(request.prompt) + request.asked.max_new_tokens for request in staying), default=0)
        joining: list[_Request] = []
        prompts: set[tuple[int, ...]] = set()
        while self._waiting:
            request = self._waiting[0]
            if not request.done:
                rows = len(staying) + len(joining) + 1
                longest = max(longest, len(request.prompt) + request.asked.max_new_tokens)
                prompts.add(request.prompt)
                full = rows > MAX_ROWS or rows * longest > self._cache_tokens
                if (rows > 1 and full) or (len(prompts) > 1 and sum(map(len, prompts)) > MAX_PREFILL_TOKENS):
                    break
                joining.append(request)
            self._waiting.popleft()
        return joining

    @torch.inference_mode()
    def _step(self, joining: list[_Request]) -> list[tuple[_Request, int, float]]:
        """A first token for those that join; or, if there are none, the next token for all."""
        self._drop_finished()
        requests = joining or list(self._rows)
        if not requests:
            return []
        scores = self._prefill(joining) if joining else self._decode()
        settings = [(r.asked.temperature, r.asked.top_p, r.random.random()) for r in requests]
        temperatures, top_ps, uniforms = torch.tensor(settings, dtype=torch.float64, device=scores.device).unbind(1)
        tokens, logprobs = sample(scores, temperatures.float(), top_ps.float(), uniforms)
        results = list(zip(requests, tokens.tolist(), logprobs.tolist(), strict=True))
        for request, token, _ in results:
            request.sampled.append(token)
        return results

    def _drop_finished(self) -> None:
        for row in reversed(range(len(self._rows))):
            if self._rows[row].done:
                last = self._rows.pop()
                if row < len(self._rows):
                    self._cache.move(len(self._rows), row, last.cached)
                    self._rows[row] = last
        if not self._rows:
            self._cache = Cache(self._cache_tokens)

    def _prefill(self, joining: list[_Request]) -> Tensor:
        if new := list(dict.fromkeys(request.prompt for request in joining if request.prompt not in self._prompts)):
            self._compute_prompts(new)
        asked = sum(len(request.prompt) for request in joining)
        metrics.count_prompt(asked, cached=asked - sum(map(len, new)))
        longest = max([*(request.cached for request in self._rows), *(len(request.prompt) for request in joining)])
        self._cache.reserve(len(self._rows) + len(joining), longest)
        for request in joining:
            self._cache.put(len(self._rows), self._prompts[request.prompt][0])
            self._rows.append(request)
        scores = torch.stack([self._prompts[request.prompt][1] for request in joining])
        while len(self._prompts) > 1 and sum(map(len, self._prompts)) > MAX_PROMPT_TOKENS_KEPT:
            del self._prompts[next(iter(self._prompts))]
        return scores

    def _compute_prompts(self, prompts: list[tuple[int, ...]]) -> None:
        device = self._model.device
        lengths = [len(prompt) for prompt in prompts]
        packed = Packed([PrefixGroup(length) for length in lengths], device)
        kept: list[KeysValues] = [{} for _ in prompts]

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            for one, k, v in zip(kept, key[0].split(lengths, 1), value[0].split(lengths, 1), strict=True):
                one[layer.index] = (k.clone(), v.clone())
            return packed(layer, query, key, value)

        token_ids = torch.tensor([token for prompt in prompts for token in prompt], device=device)
        hidden = hidden_states(self._model, token_ids, packed.positions, attend)
        scores = logits(self._model, hidden[torch.tensor(lengths, device=device).cumsum(0) - 1])
        self._prompts.update(zip(prompts, zip(kept, scores, strict=True), strict=True))

    def _decode(self) -> Tensor:
        newest = [(request.sampled[-1], request.cached) for request in self._rows]
        token_ids, positions = torch.tensor(newest, device=self._model.device).unbind(1)
        self._cache.begin_step(positions)
        return logits(self._model, hidden_states(self._model, token_ids, positions, self._cache))

    def _load(self) -> None:
        parameters = dict(self._model.named_parameters())
        for name, tensor in self._layout.views(self.staging):
            parameters[name].copy_(tensor)
        self._prompts.clear()
