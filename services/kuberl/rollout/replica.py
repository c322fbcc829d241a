"""The Rollout service: streams of tokens, and weight swaps in the midst of them."""

import asyncio
import copy
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import Path

import grpc
import xxhash

from kuberl.mesh.guard import Context, RefusedError
from kuberl.mesh.node import Node
from kuberl.rollout.engine import Engine
from kuberl.rollout.updates import Updater
from kuberl.samples import encode_column
from kuberl.telemetry import metrics
from kuberl.v1.coordinator_pb2 import WeightsId
from kuberl.v1.rollout_pb2 import Chunk, GenerateRequest, LoadPart, UpdateProgress
from kuberl.v1.rollout_pb2_grpc import RolloutServicer
from kuberl.weights.layout import Layout

# Minimum interval between chunks.
CHUNK_SECONDS = 0.1


class RolloutService(RolloutServicer):
    def __init__(self, node: Node, engine: Engine, layout: Layout, vocabulary: int, folder: Path | None = None) -> None:
        """`folder` is where the storage transport leaves its files."""
        self.updater = Updater(node, engine, layout, self, folder)
        self.open = 0  # replies, whether sampling or paused
        self._node = node
        self._engine = engine
        self._vocabulary = vocabulary
        self._sampling: dict[asyncio.Task[None], None] = {}  # ordered, so the oldest resumes first
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        metrics.ROLLOUT_VERSION().set(0 if node.member.HasField("weights") else -1)
        metrics.ROLLOUT_REQUESTS().set_function(lambda: len(self._sampling))

    async def pause(self) -> None:
        self._unpaused.clear()
        await self.interrupt()

    def resume(self) -> None:
        self._unpaused.set()

    async def interrupt(self) -> None:
        """Stops all sampling. If the replica is stopping too, each stream then ends with the tokens that it has."""
        for task in self._sampling:
            task.cancel()
        if self._sampling:
            await asyncio.wait(list(self._sampling))

    async def Generate(self, request: GenerateRequest, context: Context) -> AsyncIterator[Chunk]:
        tokens = request.token_ids
        if not tokens or request.max_new_tokens < 1 or not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            detail = f"a request needs token ids below {self._vocabulary}, and room for a new one"
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, detail)
        if len(request.images) != len(request.image_starts):
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, "a request needs a start for each of its images")
        unsent = deque[Chunk]()
        reply = asyncio.create_task(self._reply(request, unsent))
        self.open += 1
        try:
            while unsent or not reply.done():
                await asyncio.wait([reply], timeout=max(CHUNK_SECONDS, request.chunk_seconds))
                for _ in range(len(unsent)):
                    yield unsent.popleft()
            reply.result()
        finally:
            self.open -= 1
            reply.cancel()

    async def _reply(self, request: GenerateRequest, unsent: deque[Chunk]) -> None:
        """Resumes by itself after a weight swap, since returning every open reply would stall the coordinator."""
        member = self._node.member
        while True:
            while not self._unpaused.is_set():
                await self._unpaused.wait()
            if self._node.stopping or not member.HasField("weights") or member.weights.version < request.min_version:
                return unsent.append(Chunk(finish=Chunk.INTERRUPTED))
            self._sampling[task := asyncio.create_task(self._sample(request, member.weights.version, unsent))] = None
            try:
                await asyncio.wait([task])
            finally:
                task.cancel()
                task.add_done_callback(self._sampling.pop)
            if not task.cancelled():
                return task.result()
            if not request.max_new_tokens:
                return None
            # The same seed would repeat the random numbers of its first tokens.
            request.seed = xxhash.xxh3_64_intdigest(f"{request.seed}/{len(request.token_ids)}".encode()) >> 1

    async def _sample(self, request: GenerateRequest, version: int, unsent: deque[Chunk]) -> None:
        """Until a swap cancels it. It leaves `request` asking for whatever is still to come."""
        asked = copy.copy(request)
        async with aclosing(self._engine.generate(asked)) as pieces:
            async for token_ids, logprobs, columns, given in pieces:
                if not token_ids:
                    continue
                if not unsent or unsent[-1].version != version:
                    unsent.append(Chunk(version=version))
                unsent[-1].token_ids.extend(token_ids)
                unsent[-1].logprobs.extend(logprobs)
                for name, column in columns.items():
                    encoded = encode_column(column)
                    encoded.data = unsent[-1].columns[name].data + encoded.data
                    unsent[-1].columns[name].CopyFrom(encoded)
                for name, column in given.items() if request.given_tokens else ():
                    unsent[-1].given_columns[name].CopyFrom(encode_column(column))
                request.given_tokens = 0
                request.token_ids.extend(token_ids)
                request.max_new_tokens -= len(token_ids)
                metrics.ROLLOUT_TOKENS().inc(len(token_ids))
                # In the same chunk as its last token, so that no crash can come between them.
                if (stops := token_ids[-1] in request.stop_token_ids) or not request.max_new_tokens:
                    unsent[-1].finish = Chunk.STOP if stops else Chunk.LENGTH
                    request.max_new_tokens = 0
        if request.max_new_tokens:  # the engine's own limit on a sequence
            unsent.append(Chunk(version=version, finish=Chunk.LENGTH))

    async def Update(
        self, request_iterator: AsyncIterator[LoadPart], context: Context
    ) -> AsyncIterator[UpdateProgress]:
        messages = aiter(request_iterator)
        async with aclosing(self.updater.deliver((await anext(messages)).header, messages)) as stages:
            async for progress in stages:
                yield progress

    async def Load(self, request_iterator: AsyncIterator[LoadPart], context: Context) -> WeightsId:
        messages = aiter(request_iterator)
        header = (await anext(messages)).header
        async for _ in self.updater.deliver(header, messages):
            pass
        return header.weights
