"""Which weights a replica's engine has: taking a new version, whole or in buckets, and sleeping while colocated."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, Protocol

import grpc
from torch import Tensor

from kuberl.colocation.turn import POLL_SECONDS, Turn
from kuberl.mesh.guard import RefusedError
from kuberl.mesh.node import Node
from kuberl.rollout.engine import Engine
from kuberl.rollout.receiving import Delivery, Gate, Receiver
from kuberl.telemetry import metrics
from kuberl.v1.coordinator_pb2 import WeightsId
from kuberl.v1.rollout_pb2 import LoadHeader, LoadPart, UpdateProgress
from kuberl.weights import blocks
from kuberl.weights.layout import Layout
from kuberl.weights.writer import checksum_of

log = logging.getLogger(__name__)


class Replies(Protocol):
    open: int

    async def pause(self) -> None: ...

    def resume(self) -> None: ...


class Updater:
    def __init__(self, node: Node, engine: Engine, layout: Layout, replies: Replies, folder: Path | None) -> None:
        self._node = node
        self._engine = engine
        self._layout = layout
        self._replies = replies
        self._gate = Gate()
        self._receiver = Receiver(node.placement.host, folder)
        self._updating = asyncio.Lock()
        self._staged: list[WeightsId] = []  # each part in the staging memory, if that is whole
        self._loaded = ""  # the publication that was last taken whole
        self._served = ""
        self._engine_call: asyncio.Task[None] | None = None
        self._turn: Turn | None = None
        self._broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        node.member.staging = "buckets" if engine.staging is None else "whole"

    async def watch(self) -> None:
        """Raises once the engine has failed to load: it may look sound, but must never serve again."""
        await self._broken

    async def deliver(self, header: LoadHeader, rest: AsyncIterator[LoadPart]) -> AsyncGenerator[UpdateProgress, None]:
        """Ends once the version that this part belongs to is served."""
        if difference := self._layout.difference(Layout.from_manifest(header.manifest)):
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, f"these weights do not fit the model: {difference}")
        if self._engine.staging is None and (header.HasField("base") or not header.HasField("part")):
            raise RefusedError(grpc.StatusCode.FAILED_PRECONDITION, "buckets need a part, and can take no deltas")
        if self._is_repeated(header):
            return
        delivery = Delivery(header, rest, blocks.span(header.part, self._layout.size))
        try:
            if parts := self._gate.arrive(delivery):
                self._begin(parts)
            while (progress := await delivery.progress.get()) is not None:
                yield progress
            if self._is_repeated(header):
                return
            if delivery.update is None or delivery.update.cancelled():
                raise RefusedError(grpc.StatusCode.UNAVAILABLE, "another part of the version did not arrive")
            delivery.update.result()
        finally:
            self._gate.leave(delivery)
            if delivery.update:
                delivery.update.cancel()

    def _is_repeated(self, header: LoadHeader) -> bool:
        """A sender that missed our answer sends its part again. The others have theirs, and will not come."""
        is_served = bool(self._served) and header.publication == self._served
        return is_served and header.part.count > 1 and not header.HasField("seat")

    async def take_turns(self, turn: Turn) -> None:
        """It sleeps only when no reply is open. A reply that was stopped would go on with another seed."""
        self._turn = turn
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self._updating.locked() or (self._engine_call and not self._engine_call.done()):
                continue
            async with self._updating:
                if turn.held and not self._replies.open and turn.is_wanted():
                    await self._replies.pause()
                    await self._engine.sleep()
                    turn.give_up()
                    log.info("asleep for the trainer's turn")
                elif not turn.held and self._replies.open:
                    await (self._swap_in() if self._staged else self._serve_nothing())

    def _begin(self, parts: Sequence[Delivery]) -> None:
        update = asyncio.create_task(self._update(parts))
        for part in parts:
            part.update = update
            part.report(UpdateProgress.GATHERED)
            update.add_done_callback(lambda _, queue=part.progress: queue.put_nowait(None))  # type: ignore[misc]

    async def _update(self, parts: Sequence[Delivery]) -> None:
        async with self._updating:
            if self._engine_call:
                await asyncio.shield(self._engine_call)
            if (staging := self._engine.staging) is None:
                await self._load_buckets(parts)
            else:
                await self._stage(parts, staging)
                await self._to_the_end(self._swap_in())

    async def _stage(self, parts: Sequence[Delivery], staging: Tensor) -> None:
        """Generation goes on meanwhile: the engine does not look at its staging memory until the swap."""
        for index, part in enumerate(parts):
            if part.header.HasField("base") and self._staged[index : index + 1] != [part.header.base]:
                raise RefusedError(grpc.StatusCode.FAILED_PRECONDITION, "the base of these frames is not here")
        self._staged = []
        for part in parts:
            await self._receiver.stage(part, staging)
        self._staged = [part.header.weights for part in parts]
        self._loaded = parts[0].header.publication

    async def _swap_in(self) -> None:
        started = time.monotonic()
        await self._replies.pause()
        if self._turn:
            await self._turn.take()
        await self._engine.load()
        await self._serve(self._staged, started)

    async def _load_buckets(self, parts: Sequence[Delivery]) -> None:
        """From the first bucket on, the engine's weights are a mixture until the last checksum has agreed."""
        started = None
        try:
            for part in parts:
                checksums = []
                async with aclosing(self._receiver.buckets(part)) as buckets:
                    async for offset, bucket in buckets:
                        if started is None:
                            started = time.monotonic()
                            await self._replies.pause()
                        loading = self._to_the_end(self._engine.load_bucket(offset, bucket.arrived))
                        checksum, _ = await asyncio.gather(checksum_of(offset, bucket.on_host), loading)
                        checksums.append(checksum)
                part.verify(blocks.total(checksums))
        except BaseException:
            if started is not None:
                log.warning("an update broke off, so this replica serves nothing until it has a whole version")
                await asyncio.shield(self._serve_nothing())
            raise
        self._loaded = parts[0].header.publication
        await self._to_the_end(self._serve([part.header.weights for part in parts], started or time.monotonic()))

    def _to_the_end(self, call: Coroutine[Any, Any, None]) -> asyncio.Future[None]:
        """Once begun, a call to the engine is finished whether or not the sender stays."""

        async def watched() -> None:
            try:
                await call
            except Exception as error:
                self._broken.set_exception(error)
                raise

        self._engine_call = asyncio.create_task(watched())
        return asyncio.shield(self._engine_call)

    async def _serve(self, parts: Sequence[WeightsId], paused_at: float) -> None:
        weights = WeightsId(version=parts[0].version, checksum=blocks.total(part.checksum for part in parts))
        self._node.member.weights.CopyFrom(weights)
        self._served = self._loaded
        self._gate.release(self._served)
        self._replies.resume()
        metrics.ROLLOUT_VERSION().set(weights.version)
        metrics.ROLLOUT_PAUSE().inc(pause := time.monotonic() - paused_at)
        log.info("serving version %d after a pause of %.3f s", weights.version, pause)
        # Before the sender hears of it, so that the coordinator knows of all replicas when it admits new groups.
        await self._node.announce()

    async def _serve_nothing(self) -> None:
        """Open replies end as interrupted, and go on at another replica."""
        self._node.member.ClearField("weights")
        self._served = ""
        self._replies.resume()
        metrics.ROLLOUT_VERSION().set(-1)
        await self._node.announce()
