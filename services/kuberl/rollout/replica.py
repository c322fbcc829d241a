"""The Rollout service: streams of tokens, and weight swaps in the midst of them."""

import asyncio
import copy
import io
import logging
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import Path
from typing import IO

import grpc
import torch
import xxhash
from torch import Tensor

from kuberl.mesh.guard import Context, RefusedError
from kuberl.mesh.node import Node
from kuberl.rollout.engine import Engine
from kuberl.samples import encode_column
from kuberl.telemetry import metrics
from kuberl.v1.coordinator_pb2 import WeightsId
from kuberl.v1.rollout_pb2 import Chunk, GenerateRequest, LoadHeader, LoadPart, Seat
from kuberl.v1.rollout_pb2_grpc import RolloutServicer
from kuberl.weights.collective import Collective
from kuberl.weights.frames import place, read_frames
from kuberl.weights.layout import Layout, checksum, covers

log = logging.getLogger(__name__)

# Minimum interval between chunks.
CHUNK_SECONDS = 0.1


class RolloutService(RolloutServicer):
    def __init__(self, node: Node, engine: Engine, layout: Layout, vocabulary: int, folder: Path | None = None) -> None:
        """`folder` is where the storage transport leaves its files."""
        self._folder = folder
        self._node = node
        self._engine = engine
        self._layout = layout
        self._vocabulary = vocabulary
        self._sampling: dict[asyncio.Task[None], None] = {}  # ordered, so the oldest resumes first
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self._receiving = asyncio.Lock()
        self._staged: WeightsId | None = None  # what the staging memory holds, if it is whole
        self._swap: asyncio.Task[None] | None = None
        self._collective: Collective | None = None
        self._broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        metrics.ROLLOUT_VERSION().set(0 if node.member.HasField("weights") else -1)
        metrics.ROLLOUT_REQUESTS().set_function(lambda: len(self._sampling))

    async def watch(self) -> None:
        """Raises once a load has failed half-way: the engine may look sound, but must never serve again."""
        await self._broken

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
        try:
            while unsent or not reply.done():
                await asyncio.wait([reply], timeout=max(CHUNK_SECONDS, request.chunk_seconds))
                for _ in range(len(unsent)):
                    yield unsent.popleft()
            reply.result()
        finally:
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
            async for token_ids, logprobs, columns in pieces:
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
                request.token_ids.extend(token_ids)
                request.max_new_tokens -= len(token_ids)
                metrics.ROLLOUT_TOKENS().inc(len(token_ids))
                # In the same chunk as its last token, so that no crash can come between them.
                if (stops := token_ids[-1] in request.stop_token_ids) or not request.max_new_tokens:
                    unsent[-1].finish = Chunk.STOP if stops else Chunk.LENGTH
                    request.max_new_tokens = 0
        if request.max_new_tokens:  # the engine's own limit on a sequence
            unsent.append(Chunk(version=version, finish=Chunk.LENGTH))

    async def Load(self, request_iterator: AsyncIterator[LoadPart], context: Context) -> WeightsId:
        parts = aiter(request_iterator)
        header = (await anext(parts)).header
        if difference := self._layout.difference(Layout.from_manifest(header.manifest)):
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, f"these weights do not fit the model: {difference}")
        staging = self._engine.staging
        async with self._receiving:
            if self._swap:
                await asyncio.shield(self._swap)
            if header.HasField("base") and header.base != self._staged:
                raise RefusedError(grpc.StatusCode.FAILED_PRECONDITION, "the base of these frames is not here")
            # Generation goes on meanwhile: the engine does not look at its staging memory until the swap.
            self._staged = None
            if not covers(await self._stage(header, parts), len(staging)):
                raise RefusedError(grpc.StatusCode.DATA_LOSS, "the frames do not hold every byte exactly once")
            if await asyncio.to_thread(checksum, staging) != header.weights.checksum:
                raise RefusedError(grpc.StatusCode.DATA_LOSS, "the weights fail their checksum")
            self._staged = header.weights
            # Once begun, a swap is finished whether or not the caller stays.
            self._swap = asyncio.create_task(self._swap_in(header.weights))
            await asyncio.shield(self._swap)
        return header.weights

    async def _stage(self, header: LoadHeader, parts: AsyncIterator[LoadPart]) -> list[tuple[int, int]]:
        """Returns the ranges that it has written."""
        staging = self._engine.staging
        base = staging if header.HasField("base") else None
        if header.HasField("seat") and base is None:
            await self._receive(header.seat, staging)
            return [(0, len(staging))]
        if header.HasField("seat"):
            await self._receive(header.seat, received := torch.empty(header.frame_bytes, dtype=torch.uint8))
            source: IO[bytes] = io.BytesIO(received.numpy().data)
        elif not header.file:
            return [place(part.frame, staging, base) async for part in parts]
        elif self._folder:
            source = await asyncio.to_thread(lambda path: path.open("rb"), self._folder / Path(header.file).name)
        else:
            raise RefusedError(grpc.StatusCode.FAILED_PRECONDITION, "this replica has no run folder to read from")
        # A frame at a time, so that a call that is given up does not go on writing under the next.
        with source:
            found = read_frames(source)
            ranges = []
            while frame := await asyncio.to_thread(next, found, None) if header.file else next(found, None):
                ranges.append(place(frame, staging, base))
                await asyncio.sleep(0)
            return ranges

    async def _receive(self, seat: Seat, target: Tensor) -> None:
        if self._collective is None or self._collective.seat != seat:
            self._leave_collective()
            self._collective = Collective(seat, self._node.placement.host)
        try:
            await self._collective.transfer(target)
        except BaseException:
            self._leave_collective()
            raise

    def _leave_collective(self) -> None:
        if self._collective:
            self._collective.close()
        self._collective = None

    async def _swap_in(self, weights: WeightsId) -> None:
        started = time.monotonic()
        self._unpaused.clear()
        await self.interrupt()
        try:
            await self._engine.load()
        except Exception as error:
            self._broken.set_exception(error)
            raise
        self._node.member.weights.CopyFrom(weights)
        self._unpaused.set()
        metrics.ROLLOUT_VERSION().set(weights.version)
        metrics.ROLLOUT_PAUSE().inc(pause := time.monotonic() - started)
        log.info("serving version %d after a pause of %.3f s", weights.version, pause)
        # Before the sender hears of it, so that the coordinator knows of all replicas when it admits new groups.
        await self._node.announce()
