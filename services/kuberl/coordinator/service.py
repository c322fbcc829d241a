"""The Coordinator service. It writes what the other roles report into the job's state, and answers from that."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc

from kuberl import samples
from kuberl.algorithms.schedules import step_settings
from kuberl.coordinator.commands import next_command
from kuberl.coordinator.history import History
from kuberl.coordinator.phases import PhaseTimer
from kuberl.coordinator.retries import StepRetries
from kuberl.coordinator.state import JobState
from kuberl.episodes import Episode
from kuberl.memory.needs import DEFAULT_MICRO_BATCH_TOKENS
from kuberl.memory.shape import Lengths
from kuberl.mesh.guard import Context, RefusedError, caller_role
from kuberl.spec.job import JobSpec
from kuberl.v1 import coordinator_pb2 as pb
from kuberl.v1.coordinator_pb2_grpc import CoordinatorServicer

COMMAND_WAIT_SECONDS = 2.0
_PART_BYTES = 1 << 20
_OFF: dict[str, Any] = {"teacher_coefficient": 0.0, "reward_kl_coefficient": 0.0}
_PHASES = {pb.Order.TRAIN: "training", pb.Order.PUBLISH: "sync", pb.Order.CHECKPOINT: "checkpoint"}


class CoordinatorService(CoordinatorServicer):
    def __init__(self, spec: JobSpec, state: JobState, history: History, timer: PhaseTimer, lengths: Lengths) -> None:
        self._spec = spec
        self._state = state
        self._history = history
        self._timer = timer
        self._lengths = lengths
        self._gang = ""
        self._last_checkpoint = time.monotonic()
        self._retries = StepRetries(spec.training.max_tokens_per_micro_batch or DEFAULT_MICRO_BATCH_TOKENS)

    async def Heartbeat(self, request: pb.Member, context: Context) -> pb.Peers:
        state = self._state
        if request.role != (caller := caller_role(context)):
            raise RefusedError(grpc.StatusCode.PERMISSION_DENIED, f"{caller} may not register as {request.role}")
        if not state.members.renew(request, time.monotonic()):
            raise RefusedError(grpc.StatusCode.ABORTED, f"a newer process has registered as {request.name}")
        if request.leaving or request.stopping or request.role == "broadcast":
            state.wake_main_loop()
        if request.leaving or state.finished:
            return pb.Peers(finished=state.finished)
        peers = pb.Peers(step=state.recorded + 1, heartbeat_seconds=state.members.pace(request.name))
        if request.role == "broadcast":
            peers.members.extend(state.members.of("rollout"))
        if request.role == "trainer":
            self._note_rank(request)
            peers.members.extend(member for member in state.members.of("trainer") if member.rendezvous)
        return peers

    def _note_rank(self, rank: pb.Member) -> None:
        if rank.rendezvous and rank.gang != self._gang:
            if self._gang:  # until the new gang has loaded, and asks for a command
                self._timer.trainer_begins("recovery")
            self._gang = rank.gang
        self._retries.note_episodes(rank.name, list(rank.working_on))
        if rank.stopping:
            self._retries.note_stop()

    async def NextOrder(self, request: pb.TrainerState, context: Context) -> AsyncIterator[pb.OrderPart]:
        state = self._state
        if state.trainer is None or request.saved != state.trainer.saved:
            self._last_checkpoint = time.monotonic()
        state.trainer = request
        state.trainer_idle = True
        state.wake_main_loop()
        self._timer.trainer_begins(None)
        self._retries.max_tokens = request.micro_batch_tokens or self._retries.max_tokens
        with self._failing_the_job():
            self._retries.note_request(request.incarnation)

        def command() -> pb.Order.Action.ValueType:
            return next_command(request, state, self._spec.checkpoint, time.monotonic() - self._last_checkpoint)

        await state.changes.until(lambda: command() != pb.Order.WAIT, COMMAND_WAIT_SECONDS)
        order = pb.Order(action=command(), recorded=state.recorded, broadcasts=state.broadcasts)
        if order.broadcasts:
            order.broadcast.CopyFrom(order.broadcasts[0])
        state.trainer_idle = order.action == pb.Order.WAIT
        replays = order.action == pb.Order.TRAIN and request.version < order.recorded
        self._timer.trainer_begins("recovery" if replays else _PHASES.get(order.action))
        if order.action != pb.Order.TRAIN:
            yield pb.OrderPart(order=order)
            return
        step = request.version + 1
        with self._failing_the_job():
            batch = await self._history.batch(step)
            lowered = self._retries.begin_step(step, request.incarnation)
            order.max_tokens_per_micro_batch = await self._history.micro_batch_limit(step, lowered)
        # A setting that is newer than the journal comes from the manifest, unless it turns something on.
        order.settings.CopyFrom(pb.StepSettings(**step_settings(self._spec, 1, 1) | _OFF | batch.settings))
        yield pb.OrderPart(order=order)
        for part in _parts(batch.episodes, with_scores=bool(order.settings.reward_kl_coefficient)):
            yield part

    async def GetModel(self, request: pb.ModelRequest, context: Context) -> pb.ModelFiles:
        folder = Path(self._spec.model.location)
        patterns = ["config.json", "generation_config.json", "*.py"]
        patterns += ["*processor_config.json", "tokenizer*", "chat_template.*"] if self._lengths.images else []
        paths = (path for pattern in patterns for path in folder.glob(pattern))
        return pb.ModelFiles(files=await asyncio.to_thread(lambda: {path.name: path.read_bytes() for path in paths}))

    async def GetLengths(self, request: pb.LengthsRequest, context: Context) -> pb.SequenceLengths:
        return pb.SequenceLengths(**dataclasses.asdict(self._lengths), step=self._state.journalled)

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.JobStatus:
        return self._state.status()

    @contextlib.contextmanager
    def _failing_the_job(self) -> Iterator[None]:
        """Hands an error to the main loop, which reports it."""
        try:
            yield
        except Exception as error:
            self._state.failure = error
            self._state.wake_main_loop()
            raise RefusedError(grpc.StatusCode.UNAVAILABLE, "the coordinator is failing") from None


def _parts(episodes: Sequence[Episode], *, with_scores: bool = False) -> Iterator[pb.OrderPart]:
    part = pb.OrderPart()
    size = 0
    for episode in episodes:
        for sample in episode.sequences if episode.trained else ():
            length = sum(column.nbytes for column in sample.columns.values())
            if size and size + length > _PART_BYTES:
                yield part
                part = pb.OrderPart()
                size = 0
            sequence = part.sequences.add(episode=episode.id, advantage=episode.advantage, reward=episode.reward)
            sequence.MergeFrom(samples.to_proto(sample))
            sequence.scores.update(episode.scores if with_scores else {})
            size += length
    yield part
