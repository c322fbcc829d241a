"""The Coordinator service: what the rest of the job tells the main loop, and what it asks of it."""

import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path

import grpc

from kuberl import samples
from kuberl.algorithms.schedules import step_settings
from kuberl.coordinator.groups import REWARD_CAPACITY
from kuberl.coordinator.history import History
from kuberl.coordinator.orders import Standing, next_action
from kuberl.coordinator.router import Router
from kuberl.coordinator.sessions import SANDBOX_CAPACITY
from kuberl.coordinator.setbacks import Setbacks
from kuberl.episodes import Episode
from kuberl.memory.needs import DEFAULT_MICRO_BATCH_TOKENS
from kuberl.memory.shape import Lengths
from kuberl.mesh.guard import Context, RefusedError, caller_role
from kuberl.mesh.members import Members
from kuberl.mesh.node import Node
from kuberl.spec.job import JobSpec
from kuberl.v1 import coordinator_pb2 as pb
from kuberl.v1.coordinator_pb2_grpc import CoordinatorServicer

# Streams in flight to a rollout replica that does not say how many it takes.
ROLLOUT_CAPACITY = 256
ORDER_WAIT_SECONDS = 2.0
_PART_TOKENS = 65_536
_WORK = {pb.Order.TRAIN: "training", pb.Order.PUBLISH: "sync", pb.Order.CHECKPOINT: "checkpoint"}


class CoordinatorService(CoordinatorServicer):
    def __init__(
        self,
        node: Node,
        history: History,
        spec: JobSpec,
        lengths: Lengths,
        standing: Callable[[], Standing],
        status: Callable[[], pb.JobStatus],
    ) -> None:
        self._node, self._history, self._spec, self._standing, self._status = node, history, spec, standing, status
        self._lengths = lengths
        self.members = Members()
        self.routers = {
            "rollout": Router(node, "rollout", ROLLOUT_CAPACITY),
            "reward": Router(node, "reward", REWARD_CAPACITY),
            "environment": Router(node, "environment", spec.environment.max_episodes),
            "sandbox": Router(node, "sandbox", SANDBOX_CAPACITY),
        }
        self.trainer: pb.TrainerState | None = None
        self.trainer_idle, self._gang = True, ""
        self._last_checkpoint = time.monotonic()
        # Set whenever there is news for the main loop.
        self.news = False
        self.finished = False
        self._setbacks = Setbacks(spec.training.max_tokens_per_micro_batch or DEFAULT_MICRO_BATCH_TOKENS)
        self._failure: Exception | None = None

    @property
    def broadcast(self) -> pb.Member:
        """An empty member if there is none."""
        return next(iter(self.members.of("broadcast")), pb.Member())

    @property
    def trainer_is_stopping(self) -> bool:
        """A rank of an older gang does not count."""
        ranks = self.members.of("trainer")
        gangs = {rank.gang for rank in ranks if rank.rendezvous}
        return any(rank.stopping and rank.gang in gangs for rank in ranks)

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def tell_main_loop(self) -> None:
        self.news = True
        self._node.changes.notify()

    async def wait_for_news(self) -> None:
        stopping = self._node.stopping
        self._node.changes.notify()  # the trainer's next order may have changed
        await self._node.changes.until(lambda: self.news or self._node.stopping != stopping, 0.5)
        self.news = False

    async def Heartbeat(self, request: pb.Member, context: Context) -> pb.Peers:
        if request.role != caller_role(context):
            raise RefusedError(
                grpc.StatusCode.PERMISSION_DENIED, f"{caller_role(context)} may not register as {request.role}"
            )
        if not self.members.renew(request, time.monotonic()):
            raise RefusedError(grpc.StatusCode.ABORTED, f"a newer process has registered as {request.name}")
        if request.leaving:
            self.tell_main_loop()
        if request.leaving or self.finished:
            return pb.Peers(finished=self.finished)
        peers = pb.Peers(step=self._history.recorded + 1, heartbeat_seconds=self.members.pace(request.name))
        if request.role in self.routers:
            self.routers[request.role].heard_from(request)
        if request.role == "broadcast":
            self.tell_main_loop()
            peers.members.extend(self.members.of("rollout"))
        if request.role == "trainer":
            if request.rendezvous and request.gang != self._gang:
                if self._gang:  # until it has loaded, and asks for an order
                    self._history.sheet.trainer_begins("recovery")
                self._gang = request.gang
            self._setbacks.heard(request.name, list(request.working_on))
            if request.stopping:
                self._setbacks.excuse()
                self.tell_main_loop()
            peers.members.extend(member for member in self.members.of("trainer") if member.rendezvous)
        return peers

    async def NextOrder(self, request: pb.TrainerState, context: Context) -> AsyncIterator[pb.OrderPart]:
        if self.trainer is None or request.saved != self.trainer.saved:
            self._last_checkpoint = time.monotonic()
        self.trainer, self.trainer_idle = request, True
        self._setbacks.max_tokens = request.micro_batch_tokens or self._setbacks.max_tokens
        self._history.sheet.trainer_begins(None)
        self.tell_main_loop()

        with self._failing_the_job():
            self._setbacks.came_back(request.incarnation)

        def action() -> pb.Order.Action.ValueType:
            if self._failure or self.finished:
                return pb.Order.WAIT
            standing = dataclasses.replace(
                self._standing(), seconds_since_checkpoint=time.monotonic() - self._last_checkpoint
            )
            return next_action(request, standing, self._spec.checkpoint)

        await self._node.changes.until(lambda: action() != pb.Order.WAIT, ORDER_WAIT_SECONDS)
        order = pb.Order(action=action(), recorded=self._history.recorded, broadcast=self.broadcast)
        self.trainer_idle = order.action == pb.Order.WAIT
        replays = order.action == pb.Order.TRAIN and request.version < order.recorded
        self._history.sheet.trainer_begins("recovery" if replays else _WORK.get(order.action))
        if order.action != pb.Order.TRAIN:
            yield pb.OrderPart(order=order)
            return
        step = request.version + 1
        with self._failing_the_job():
            batch = await self._history.batch(step)
            lowered = self._setbacks.give(step, request.incarnation)
            order.max_tokens_per_micro_batch = self._history.micro_batch_limit(step, lowered)
        # A setting that is newer than the journal comes from the manifest.
        order.settings.CopyFrom(pb.StepSettings(**step_settings(self._spec, 1, 1) | batch.settings))
        yield pb.OrderPart(order=order)
        for part in _parts(batch.episodes):
            yield part

    async def GetModel(self, request: pb.ModelRequest, context: Context) -> pb.ModelFiles:
        folder = Path(self._spec.model.location)
        paths = [path for pattern in ("config.json", "generation_config.json", "*.py") for path in folder.glob(pattern)]
        return pb.ModelFiles(files={path.name: path.read_bytes() for path in paths})

    async def GetLengths(self, request: pb.LengthsRequest, context: Context) -> pb.SequenceLengths:
        return pb.SequenceLengths(**dataclasses.asdict(self._lengths), step=self._history.journalled)

    @contextlib.contextmanager
    def _failing_the_job(self) -> Iterator[None]:
        """Hands an error to the main loop, whose it is to report."""
        try:
            yield
        except Exception as error:
            self._failure = error
            self.tell_main_loop()
            raise RefusedError(grpc.StatusCode.UNAVAILABLE, "the coordinator is failing") from None

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.JobStatus:
        return self._status()


def _parts(episodes: Sequence[Episode]) -> Iterator[pb.OrderPart]:
    part, size = pb.OrderPart(), 0
    for episode in episodes:
        for tokens in episode.sequences if episode.trained else ():
            part.sequences.append(samples.to_proto(tokens))
            part.sequences[-1].MergeFrom(
                pb.TrainingSequence(episode=episode.id, advantage=episode.advantage or 0, reward=episode.reward or 0)
            )
            if (size := size + len(tokens.token_ids)) >= _PART_TOKENS:
                yield part
                part, size = pb.OrderPart(), 0
    yield part
