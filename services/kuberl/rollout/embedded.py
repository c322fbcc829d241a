"""The embedded engine: a transformers model under a small scheduler with continuous batching.

Between any two steps finished requests leave and waiting ones join.
"""

import asyncio
import itertools
import random
from collections import deque
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kuberl.colocation.vacancy import Vacancy
from kuberl.memory.plan import EMBEDDED_BATCHED_TOKENS, EMBEDDED_CACHE_TOKENS, EMBEDDED_SEQUENCES
from kuberl.models import onednn, source, trial
from kuberl.models.forward import fuse_norms
from kuberl.rollout import scoring
from kuberl.rollout.engine import NewTokens
from kuberl.rollout.images import ImageInputs, Request
from kuberl.rollout.routes import with_routes
from kuberl.rollout.rows import Asked, PackedRows, PlainRows, Tower
from kuberl.rollout.sampling import sample
from kuberl.samples import PlacedImage
from kuberl.spec.model import Model
from kuberl.v1.rollout_pb2 import GenerateRequest
from kuberl.v1.teacher_pb2 import ScoreTokensRequest
from kuberl.weights.layout import Layout

MAX_ROWS = EMBEDDED_SEQUENCES
MAX_PREFILL_TOKENS = EMBEDDED_BATCHED_TOKENS
# On a CPU, a model up to this size is worth a second copy for faster decoding.
MAX_PACKED_BYTES = 2_000_000_000


@dataclass(eq=False)
class _Request:
    asked: GenerateRequest
    prompt: Asked
    random: random.Random
    sampled: list[int] = field(default_factory=list)
    # None at the end.
    output: asyncio.Queue[NewTokens | None] = field(default_factory=asyncio.Queue)
    done: bool = False


class _Unscored(NamedTuple):
    given: scoring.Given
    result: asyncio.Future[list[float]]


class EmbeddedEngine:
    def __init__(
        self,
        model: PreTrainedModel,
        layout: Layout,
        cache_tokens: int = EMBEDDED_CACHE_TOKENS,
        settings: Model | None = None,
        *,
        buckets: bool = False,
        routes: bool = False,
        eager: bool = False,
    ) -> None:
        """`cache_tokens` bounds the rows times the longest of them, which is what the cache comes to.

        Requests with images need the manifest's `settings`.
        """
        self.capacity = MAX_ROWS
        self._cache_tokens = cache_tokens
        self.staging = None if buckets else torch.empty(layout.size, dtype=torch.uint8)
        self._model = model.requires_grad_(False)
        self._layout = layout
        self._weights = source.weights(model)
        self._asleep: Vacancy | None = None
        path = trial.path_of(model)
        self._images = settings and ImageInputs(settings, lambda _, inputs, __: inputs)
        on_cpu = model.device.type == "cpu"
        self._linear = onednn.ForDecoding(
            onednn.suited(model.modules() if on_cpu else ()), packs=layout.size <= MAX_PACKED_BYTES
        )
        if model.device.type == "cuda":
            fuse_norms(model)
        self._thread = ThreadPoolExecutor(1, "engine")
        self._waiting: deque[_Request] = deque()
        self._unscored: dict[Asked, deque[_Unscored]] = {}  # by prompt, the oldest first
        self._scoring = scoring.packed if path.packs else scoring.one_by_one
        self._work = asyncio.Event()
        # Only the engine's thread changes these.
        self._rows: list[_Request] = []
        self._computed = (
            PackedRows(model, cache_tokens, routes=routes, eager=eager)
            if path.packs
            else PlainRows(model, caches=path.caches)
        )

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[NewTokens, None]:
        waiting = _Request(request, await self._asked(request), random.Random(request.seed))
        self._waiting.append(waiting)
        self._work.set()
        try:
            while piece := await waiting.output.get():
                yield piece
        finally:
            waiting.done = True

    async def score(self, request: ScoreTokensRequest) -> list[float]:
        given = scoring.Given(await self._asked(request), list(request.scored))
        waiting = _Unscored(given, asyncio.get_running_loop().create_future())
        self._unscored.setdefault(given.prompt, deque()).append(waiting)
        self._work.set()
        return await waiting.result

    async def _asked(self, request: Request) -> Asked:
        shown = await self._images.of(request) if self._images else []
        assert len(shown) == len(request.images)
        placed = tuple(PlacedImage(image.hash, start) for image, start in shown)
        return Asked(tuple(request.token_ids), placed, {image.hash: image.inputs for image, _ in shown})

    async def load(self) -> None:
        assert self.staging is not None
        await self.load_bucket(0, self.staging)

    async def load_bucket(self, offset: int, data: Tensor) -> None:
        await asyncio.wrap_future(self._thread.submit(self._load, offset, data))

    async def sleep(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._sleep))

    async def run(self) -> None:
        while True:
            await self._work.wait()
            await self._score_some()
            joining = self._admit()
            if not (joining or self._unscored) and all(request.done for request in self._rows):
                self._work.clear()
                continue
            for request, new in await asyncio.wrap_future(self._thread.submit(self._step, joining)):
                request.output.put_nowait(new)
                stops = new.token_ids[0] in request.asked.stop_token_ids
                if stops or len(request.sampled) == request.asked.max_new_tokens:
                    request.done = True
                    request.output.put_nowait(None)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _score_some(self) -> None:
        if not (taken := self._take_unscored()):
            return
        work = self._thread.submit(self._score, [given for given, _ in taken])
        for (_, result), logprobs in zip(taken, await asyncio.wrap_future(work), strict=True):
            if not result.cancelled():
                result.set_result(logprobs)

    def _take_unscored(self) -> list[_Unscored]:
        """A batch's worth. Sequences with one prompt go together, so that it is computed once."""
        taken: list[_Unscored] = []
        room = MAX_PREFILL_TOKENS
        while self._unscored:
            prompt, same = next(iter(self._unscored.items()))
            room -= len(prompt)
            while same:
                room -= len(same[0].given.sequence) - len(prompt)
                if taken and room < 0:
                    return taken
                if not (first := same.popleft()).result.cancelled():
                    taken.append(first)
            del self._unscored[prompt]
        return taken

    @torch.inference_mode()
    def _score(self, batch: list[scoring.Given]) -> list[list[float]]:
        return self._scoring(self._model, batch, Tower(self._model).encode)

    def _admit(self) -> list[_Request]:
        staying = [request for request in self._rows if not request.done]
        longest = max((len(request.prompt) + request.asked.max_new_tokens for request in staying), default=0)
        joining: list[_Request] = []
        prompts: set[Asked] = set()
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
    def _step(self, joining: list[_Request]) -> list[tuple[_Request, NewTokens]]:
        """A first token for those that join; or, if there are none, the next token for all."""
        self._drop_finished()
        requests = joining or list(self._rows)
        if not requests:
            return []
        if joining:
            scores = self._computed.add([request.prompt for request in joining])
            self._rows += joining
        else:
            scores = self._computed.extend([request.sampled[-1] for request in requests])
        settings = [(r.asked.temperature, r.asked.top_p, r.random.random()) for r in requests]
        temperatures, top_ps, uniforms = torch.tensor(settings, dtype=torch.float64, device=scores.device).unbind(1)
        tokens, logprobs = sample(scores, temperatures.float(), top_ps.float(), uniforms)
        results = []
        for request, token, logprob, routes in itertools.zip_longest(
            requests, tokens.tolist(), logprobs.tolist(), self._computed.routes
        ):
            new = NewTokens([token], [logprob])
            given = request.asked.given_tokens if joining else 0
            results.append((request, new if routes is None else with_routes(new, routes, given)))
            request.sampled.append(token)
        return results

    def _drop_finished(self) -> None:
        for row in reversed(range(len(self._rows))):
            if self._rows[row].done:
                self._computed.remove(row)
                self._rows[row] = self._rows[-1]
                self._rows.pop()

    def _load(self, offset: int, data: Tensor) -> None:
        if self._asleep:
            self._asleep.end()
            self._asleep = None
        for name, elements, values in self._layout.slices(offset, data):
            self._weights[name].view(-1)[elements].copy_(values)
        if data.is_cuda:
            torch.cuda.current_stream().synchronize()  # before the bucket is used again
        self._linear.forget_weights()
        self._computed.forget_weights()

    @torch.inference_mode()
    def _sleep(self) -> None:
        self._drop_finished()  # the cache goes with its last row
        self._computed.forget_weights()
        self._linear.release()
        self._asleep = Vacancy(self._weights.values(), keep=False)
