"""The Rollout service: streams of tokens, and weight swaps that end them early."""

import asyncio
import io
import logging
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from pathlib import Path
from typing import IO

import grpc
import torch
from torch import Tensor

from kuberl.mesh.guard import Context, RefusedError
from kuberl.mesh.node import Node
from kuberl.rollout.engine import Engine
from kuberl.v1.coordinator_pb2 import WeightsId
from kuberl.v1.rollout_pb2 import Chunk, GenerateRequest, LoadHeader, LoadPart, Seat
from kuberl.v1.rollout_pb2_grpc import RolloutServicer
from kuberl.weights.collective import Collective
from kuberl.weights.frames import place, read_frames
from kuberl.weights.layout import Layout, checksum, covers

log = logging.getLogger(__name__)

# Tokens wait at least this long for company. It bounds both the rate of messages and what a crash can lose.
CHUNK_SECONDS = 0.1


class RolloutService(RolloutServicer):
    def __init__(self, node: Node, engine: Engine, layout: Layout, vocabulary: int, folder: Path | None = None) -> None:
        """`folder` is where the storage transport leaves its files."""
        self._folder = folder
        self._node, self._engine, self._layout, self._vocabulary = node, engine, layout, vocabulary
        self._streams: set[asyncio.Task[None]] = set()
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        self._receiving = asyncio.Lock()
        self._staged: WeightsId | None = None  # what the staging memory holds, if it is whole
        self._swap: asyncio.Task[None] | None = None
        self._collective: Collective | None = None
        self._broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def watch(self) -> None:
        """Raises once a load has failed half-way: the engine may look sound, but must never serve again."""
        await self._broken

    async def interrupt(self) -> None:
        """Ends every stream, after the tokens that it has."""
        for stream in self._streams:
            stream.cancel()
        if self._streams:
            await asyncio.wait(self._streams)

    async def Generate(self, request: GenerateRequest, context: Context) -> AsyncIterator[Chunk]:
        tokens = request.token_ids
        if not tokens or request.max_new_tokens < 1 or not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            detail = f"a request needs token ids below {self._vocabulary}, and room for a new one"
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, detail)
        while not self._unpaused.is_set():
            await self._unpaused.wait()
        member = self._node.member
        if self._node.stopping or not member.HasField("weights") or member.weights.version < request.min_version:
            yield Chunk(finish=Chunk.INTERRUPTED)
            return

        # A swap ends every stream first, so all of this one's tokens are of this version.
        version = member.weights.version
        token_ids: list[int] = []
        logprobs: list[float] = []
        stream = asyncio.create_task(self._collect(request, token_ids, logprobs))
        self._streams.add(stream)
        stream.add_done_callback(self._streams.discard)
        try:
            sent = 0
            while not (await asyncio.wait([stream], timeout=max(CHUNK_SECONDS, request.chunk_seconds)))[0]:
                # The newest token is held back, so that a reply's last token and its finish arrive together.
                if (ready := len(token_ids) - 1) > sent:
                    chunk, sent = (
                        Chunk(token_ids=token_ids[sent:ready], logprobs=logprobs[sent:ready], version=version),
                        ready,
                    )
                    yield chunk
            if not stream.cancelled():
                stream.result()
            yield Chunk(
                token_ids=token_ids[sent:],
                logprobs=logprobs[sent:],
                version=version,
                finish=_finish(request, token_ids, stream.cancelled()),
            )
        finally:
            stream.cancel()

    async def _collect(self, request: GenerateRequest, token_ids: list[int], logprobs: list[float]) -> None:
        async with aclosing(self._engine.generate(request)) as pieces:
            async for new_ids, new_logprobs in pieces:
                token_ids += new_ids
                logprobs += new_logprobs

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
            if await asyncio.to_thread(checksum, [staging]) != header.weights.checksum:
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
            found, ranges = read_frames(source), []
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
        log.info("serving version %d after a pause of %.3f s", weights.version, time.monotonic() - started)
        # Before the sender hears of it, so that the coordinator knows of all replicas when it admits new groups.
        await self._node.announce()


def _finish(request: GenerateRequest, token_ids: list[int], interrupted: bool) -> Chunk.Finish.ValueType:
    if token_ids and token_ids[-1] in request.stop_token_ids:
        return Chunk.STOP
    return Chunk.INTERRUPTED if interrupted and len(token_ids) < request.max_new_tokens else Chunk.LENGTH
