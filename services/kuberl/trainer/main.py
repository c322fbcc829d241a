"""A trainer rank. Rank 0 asks the coordinator for an order, and all ranks carry it out."""

import asyncio
import dataclasses
import itertools
import logging
import math
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass

from torch.distributed.checkpoint.api import CheckpointException

from kuberl import host, samples
from kuberl.errors import JobError
from kuberl.memory.hardware import Hardware
from kuberl.memory.needs import MOST_KEYS_PER_TOKEN, TrainerSettings
from kuberl.memory.process import plan_here
from kuberl.mesh.client import PeerError, calling
from kuberl.mesh.node import Node
from kuberl.mesh.waiting import first_of
from kuberl.models import source
from kuberl.runs import checkpoints, files, origin, space
from kuberl.runs.export import export
from kuberl.runs.folder import RunFolder
from kuberl.spec.job import JobSpec
from kuberl.telemetry.metrics import TRAINER_TOKENS, TRAINER_VERSION
from kuberl.trainer.gang import Gang, Rank
from kuberl.trainer.learner import Learner
from kuberl.trainer.packing import MicroBatch, Share, TrainedEpisode, divide
from kuberl.trainer.publisher import Publisher
from kuberl.v1.coordinator_pb2 import Order, StepReport, TrainerState, TrainingSequence
from kuberl.v1.coordinator_pb2_grpc import CoordinatorStub

log = logging.getLogger(__name__)

ORDER_SECONDS = 600
# Within a pod's default grace period.
STOP_SECONDS = 25


@dataclass(frozen=True)
class Instruction:
    """An order as one rank gets it."""

    id: str
    order: Order
    share: Share | None = None


class Trainer:
    def __init__(self, node: Node, spec: JobSpec, run: RunFolder, gang: Gang, learner: Learner) -> None:
        self._node, self._spec, self._run, self._gang, self._learner = node, spec, run, gang, learner
        rank = gang.rank
        on_gpu = rank.device.type == "cuda"
        self._publisher = Publisher(node, learner.layout, rank.index, rank.size, learner.shard_bytes, snapshots=on_gpu)
        self._state = TrainerState(incarnation=gang.incarnation, micro_batch_tokens=learner.planned.micro_batch_tokens)

    async def run(self) -> None:
        await self._restore()
        TRAINER_VERSION().set_function(lambda: self._state.version)
        self._node.ready = True
        while True:
            instruction = await self._gang.scatter(await self._next_instructions() if self._gang.leads else None)
            match instruction.order.action:
                case Order.TRAIN:
                    await self._train(instruction)
                case Order.PUBLISH:
                    await self._publish(instruction)
                case Order.CHECKPOINT:
                    await self._checkpoint()
                case Order.EXPORT if self._gang.leads:
                    await self._export()
                case Order.STOP:
                    return

    async def _restore(self) -> None:
        newest = None
        if self._gang.leads:
            await self._gang.call(checkpoints.tidy, self._run)
            newest = next(reversed(await self._gang.call(checkpoints.whole, self._run)), None)
        if saved := await self._gang.scatter([newest] * self._gang.rank.size if self._gang.leads else None):
            await self._gang.call(self._learner.load, saved.path, saved.updates)
            self._state.version = self._state.saved = saved.step
            log.info("going on from %s", saved.path)

    async def _next_instructions(self) -> list[Instruction]:
        state, link, ranks = self._state, self._node.coordinator, self._gang.rank.size
        state.published_to = self._publisher.sent_to(state.version)
        try:
            with calling():
                call = CoordinatorStub(link.channel).NextOrder(state, metadata=link.metadata, timeout=ORDER_SECONDS)
                first, *rest = [part async for part in call]
        except PeerError as error:
            if not error.lost:
                raise JobError(f"the coordinator has no order for a trainer at step {state.version}: {error}") from None
            await asyncio.sleep(0.5)
            return [Instruction("", Order(action=Order.WAIT))] * ranks
        order = first.order
        del state.reports[: sum(report.step <= order.recorded for report in state.reports)]
        if order.action != Order.TRAIN:
            return [Instruction(uuid.uuid4().hex, order)] * ranks
        episodes = await self._gang.call(_episodes, (each for part in rest for each in part.sequences), state.version)
        most = min(state.micro_batch_tokens, order.max_tokens_per_micro_batch or state.micro_batch_tokens)
        own_loss = self._spec.algorithm.loss is not None
        keys = MOST_KEYS_PER_TOKEN if self._spec.trainer.gpus else math.inf
        shares = await self._gang.call(
            lambda: divide(episodes, ranks, most, order.settings, own_loss=own_loss, keys_per_token=keys)
        )
        return [Instruction("", order, share) for share in shares]

    async def _train(self, instruction: Instruction) -> None:
        started, loop, member = time.monotonic(), asyncio.get_running_loop(), self._node.member

        async def tell(episodes: list[str]) -> None:
            member.working_on[:] = episodes
            await self._node.announce()

        # On a last try the coordinator hears of each sequence first, so that it can name the one that kills.
        def watch(micro_batch: MicroBatch) -> None:
            asyncio.run_coroutine_threadsafe(tell(micro_batch.episodes), loop).result()

        watcher = watch if instruction.order.max_tokens_per_micro_batch == 1 else None
        metrics = await self._gang.call(self._learner.step, instruction.share, instruction.order.settings, watcher)
        member.ClearField("working_on")
        metrics["train_seconds"] = time.monotonic() - started
        self._state.version += 1
        assert instruction.share
        TRAINER_TOKENS().inc(sum(len(batch.token_ids) for update in instruction.share.updates for batch in update))
        self._state.exported = False
        if self._gang.leads:
            self._state.reports.append(StepReport(step=self._state.version, metrics=metrics))
        replayed = self._state.version <= instruction.order.recorded
        log.info(
            "%s step %d in %.2f s", "replayed" if replayed else "trained", self._state.version, metrics["train_seconds"]
        )

    async def _publish(self, instruction: Instruction) -> None:
        started = time.monotonic()
        await self._publisher.wait()
        await self._gang.call(self._publisher.stage, instruction.order.broadcast, self._learner.shards())
        self._publisher.start(instruction.order.broadcast, self._state.version, instruction.id)
        log.info("staged version %d in %.3f s", self._state.version, time.monotonic() - started)

    async def _checkpoint(self) -> None:
        step = self._state.version
        staged = checkpoints.staging(self._run, step, self._gang.incarnation)
        try:
            await self._gang.call(self._learner.save, staged)
        except (Exception, CheckpointException) as error:
            # Check for a full disk before the partial checkpoint is removed.
            full = await self._gang.call(space.full_disk, error, self._run.path)
            await self._gang.call(files.remove_tree, staged)
            raise full or RuntimeError(f"saving step {step} failed: {error}") from error
        if self._gang.leads:
            await self._gang.call(self._run.check_newest, "trainer", self._gang.incarnation)
            updates = int(self._learner.optimiser.updates)
            await self._gang.call(checkpoints.commit, self._run, staged, step, updates, self._learner.layout.dtype)
            if self._spec.checkpoint.keep:
                await self._gang.call(checkpoints.prune, self._run, self._spec.checkpoint.keep)
            log.info("saved step %d", step)
        self._state.saved = step

    async def _export(self) -> None:
        await self._gang.call(self._run.check_newest, "trainer", self._gang.incarnation)
        saved = await self._gang.call(checkpoints.choose, self._run, None)
        await self._gang.call(export, self._spec.model, saved, self._run.model, saved.dtype)
        self._state.exported = True


def _episodes(sequences: Iterable[TrainingSequence], version: int) -> list[TrainedEpisode]:
    """Each sample gains the column `fresh`: whether the weights that train on a token also sampled it."""
    episodes = []
    for name, same in itertools.groupby(sequences, lambda sequence: sequence.episode):
        sent = list(same)
        marked = [
            each.with_columns(fresh=each.columns["versions"] == version) for each in map(samples.from_proto, sent)
        ]
        episodes.append(TrainedEpisode(name, marked, sent[0].advantage, sent[0].reward))
    return episodes


async def _plan(node: Node, spec: JobSpec, gang: Gang, around: Hardware, vllm: bool) -> TrainerSettings:
    if not spec.trainer.gpus:
        return TrainerSettings.unplanned(spec)
    # Ranks must agree on their collectives, so all plan for the smallest card and host among them.
    card = await gang.least(await gang.call(host.gpu_memory, gang.rank.device.index))
    memory = await gang.least(host.memory())
    hardware = dataclasses.replace(around, trainer_card=card, rollout_card=card if around.shared else None, host=memory)
    skeleton = await gang.call(source.skeleton, spec.model)
    made = await plan_here(node, spec, skeleton, hardware, vllm=vllm)
    assert made.trainer
    return made.trainer.settings


async def main(node: Node, spec: JobSpec, run: RunFolder, rank: Rank, around: Hardware, *, vllm: bool) -> None:
    """`around` says what it shares with other roles, and `vllm` whether the replicas run that."""

    async def train() -> None:
        gang = Gang(rank)
        await gang.form(node, run)
        resolved = spec.with_model(await gang.call(origin.first_weights, spec.model, run))
        learner = await gang.call(Learner, resolved, rank.device, await _plan(node, resolved, gang, around, vllm))
        await Trainer(node, resolved, run, gang, learner).run()

    async def heartbeats() -> None:
        await node.heartbeats()
        # On SIGTERM, request a checkpoint and then STOP. Steps that there is no time to save will be replayed.
        node.member.stopping, deadline = True, time.monotonic() + STOP_SECONDS
        while node.ready and not node.finished and time.monotonic() < deadline and await node.announce():
            await asyncio.sleep(1)

    await node.serve()
    node.ready = False  # until the model is loaded
    try:
        await first_of(train(), heartbeats())
    except RuntimeError:
        # A rank that hears first of the job's end breaks the others' collective.
        await node.announce()
        if not node.stopping:
            raise
