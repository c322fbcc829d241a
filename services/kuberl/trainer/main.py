"""A trainer rank. Rank 0 asks the coordinator for a command, and all ranks carry it out."""

import asyncio
import dataclasses
import functools
import itertools
import logging
import math
import time
import uuid
from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass

from torch.distributed.checkpoint.api import CheckpointException

from kuberl import host, samples
from kuberl.colocation.turn import Turn
from kuberl.colocation.vacancy import Vacancy
from kuberl.errors import JobError
from kuberl.memory.hardware import Hardware
from kuberl.memory.needs import MOST_KEYS_PER_TOKEN, TrainerSettings
from kuberl.memory.process import plan_here
from kuberl.mesh.client import PeerError, calling
from kuberl.mesh.node import Node
from kuberl.mesh.waiting import first_of
from kuberl.models import source
from kuberl.runs import checkpoints, files, media, origin, space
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

COMMAND_SECONDS = 600
# Within a pod's default grace period.
STOP_SECONDS = 25


@dataclass(frozen=True)
class Command:
    """The coordinator's command, with this rank's share of the batch."""

    id: str
    order: Order
    share: Share | None = None


class Trainer:
    def __init__(
        self, node: Node, spec: JobSpec, run: RunFolder, gang: Gang, learner: Learner, turn: Turn | None
    ) -> None:
        self._node = node
        self._spec = spec
        self._run = run
        self._gang = gang
        self._learner = learner
        self._turn = turn
        self._parked: Vacancy | None = None
        rank = gang.rank
        on_gpu = rank.device.type == "cuda"
        self._publisher = Publisher(node, learner.layout, rank.index, rank.size, learner.shard_bytes, snapshots=on_gpu)
        self._state = TrainerState(incarnation=gang.incarnation, micro_batch_tokens=learner.planned.micro_batch_tokens)

    async def run(self) -> None:
        await self._restore()
        TRAINER_VERSION().set_function(lambda: self._state.version)
        self._node.become_ready()
        while True:
            command = await self._gang.scatter(await self._next_commands() if self._gang.leads else None)
            match command.order.action:
                case Order.TRAIN:
                    await self._take_turn()
                    await self._train(command)
                case Order.PUBLISH:
                    await self._take_turn()
                    await self._publish(command)
                    await self._end_turn()
                case Order.CHECKPOINT:
                    if self._learner.planned.parks:  # else saving needs no more of the GPU than it keeps anyway
                        await self._take_turn()
                    await self._checkpoint()
                    await self._end_turn()
                case Order.WAIT:
                    await self._end_turn()
                case Order.EXPORT if self._gang.leads:
                    await self._export()
                case Order.STOP:
                    return

    async def _take_turn(self) -> None:
        if self._turn and self._parked:
            await self._turn.take()
            await self._gang.call(self._parked.end)
            self._parked = None

    async def _end_turn(self) -> None:
        if self._turn and not self._parked:
            self._parked = await self._gang.call(self._learner.park)
            self._turn.give_up()

    async def _restore(self) -> None:
        gang = self._gang
        if gang.leads:
            await gang.call(checkpoints.tidy, self._run)
        whole, *_ = await gang.gather(await gang.call(checkpoints.whole, self._run) if gang.leads else [])
        share = slice(gang.rank.index, None, gang.rank.size)
        for saved in reversed(whole):
            problems = await gang.gather(await gang.call(checkpoints.damage, saved, share))
            if not (problem := next(filter(None, problems), None)):
                await gang.call(self._learner.load, saved.path, saved.updates)
                self._state.version = self._state.saved = saved.step
                log.info("going on from %s", saved.path)
                return
            if gang.leads:
                await gang.call(checkpoints.discard, self._run, saved, problem)

    async def _next_commands(self) -> list[Command]:
        state = self._state
        link = self._node.coordinator
        ranks = self._gang.rank.size
        state.published_to = self._publisher.sent_to(state.version)
        try:
            with calling():
                call = CoordinatorStub(link.channel).NextOrder(state, metadata=link.metadata, timeout=COMMAND_SECONDS)
                first, *rest = [part async for part in call]
        except PeerError as error:
            if not error.lost:
                raise JobError(
                    f"the coordinator has no command for a trainer at step {state.version}: {error}"
                ) from None
            await asyncio.sleep(0.5)
            return [Command("", Order(action=Order.WAIT))] * ranks
        order = first.order
        del state.reports[: sum(report.step <= order.recorded for report in state.reports)]
        if order.action != Order.TRAIN:
            return [Command(uuid.uuid4().hex, order)] * ranks
        episodes = await self._gang.call(_episodes, (each for part in rest for each in part.sequences), state.version)
        most = min(state.micro_batch_tokens, order.max_tokens_per_micro_batch or state.micro_batch_tokens)
        most = most if self._learner.path.packs else 1  # which leaves each sequence alone in its micro-batch
        own_loss = self._spec.algorithm.loss is not None
        keys = MOST_KEYS_PER_TOKEN if self._spec.trainer.gpus else math.inf
        dims = self._learner.dims
        shares = await self._gang.call(
            lambda: divide(episodes, dims.data.size, most, order.settings, own_loss=own_loss, keys_per_token=keys)
        )
        return [Command("", order, shares[index]) for index in dims.data_indices()]

    async def _train(self, command: Command) -> None:
        started = time.monotonic()
        loop = asyncio.get_running_loop()
        member = self._node.member

        async def tell(episodes: list[str]) -> None:
            member.working_on[:] = episodes
            await self._node.announce()

        # On the last retry, report each sequence before running it, so that the one that crashes can be named.
        def watch(micro_batch: MicroBatch) -> None:
            asyncio.run_coroutine_threadsafe(tell(micro_batch.episodes), loop).result()

        watcher = watch if command.order.max_tokens_per_micro_batch == 1 else None
        metrics = await self._gang.call(self._learner.step, command.share, command.order.settings, watcher)
        member.ClearField("working_on")
        metrics["train_seconds"] = time.monotonic() - started
        self._state.version += 1
        assert command.share
        tokens = sum(len(batch.token_ids) for update in command.share.updates for batch in update)
        TRAINER_TOKENS().inc(tokens if self._learner.dims.counts_tokens else 0)
        self._state.exported = False
        if self._gang.leads:
            self._state.reports.append(StepReport(step=self._state.version, metrics=metrics))
        replayed = self._state.version <= command.order.recorded
        log.info(
            "%s step %d in %.2f s", "replayed" if replayed else "trained", self._state.version, metrics["train_seconds"]
        )

    async def _publish(self, command: Command) -> None:
        started = time.monotonic()
        await self._publisher.wait()
        await self._gang.call(self._publisher.stage, command.order.broadcasts, self._learner.shards())
        self._publisher.start(command.order.broadcasts, self._state.version, command.id)
        log.info("staged version %d in %.3f s", self._state.version, time.monotonic() - started)

    async def _checkpoint(self) -> None:
        step = self._state.version
        staged = checkpoints.staging(self._run, step, self._gang.incarnation)
        try:
            await self._gang.call(self._learner.save, staged)
        except (Exception, CheckpointException) as error:
            # Look at the disk before the partial checkpoint is removed.
            full = await self._gang.call(space.refused_write, error, self._run.path)
            await self._gang.call(files.remove_tree, staged)
            raise full or RuntimeError(f"saving step {step} failed: {error}") from error
        # Each rank reads back the file that it wrote, which its host may still have in memory.
        own = [f"__{self._gang.rank.index}_*", *[".metadata"] * self._gang.leads]
        found = await self._gang.call(checkpoints.checksums, (path for name in own for path in staged.glob(name)))
        sums = dict(ChainMap(*await self._gang.gather(found)))
        if self._gang.leads:
            await self._gang.call(self._run.check_newest, "trainer", self._gang.incarnation)
            updates = int(self._learner.optimiser.updates)
            await self._gang.call(
                checkpoints.commit, self._run, staged, step, updates, self._learner.layout.dtype, sums
            )
            if self._spec.checkpoint.keep:
                await self._gang.call(checkpoints.prune, self._run, self._spec.checkpoint.keep)
            log.info("saved step %d", step)
        self._state.saved = step

    async def _export(self) -> None:
        await self._gang.call(self._run.check_newest, "trainer", self._gang.incarnation)
        saved = await self._gang.call(checkpoints.choose, self._run, None)
        await self._gang.call(checkpoints.verify, saved)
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
        episodes.append(TrainedEpisode(name, marked, sent[0].advantage, sent[0].reward, sent[0].scores))
    return episodes


async def _plan(node: Node, spec: JobSpec, gang: Gang, around: Hardware, paged: bool) -> TrainerSettings:
    if not spec.trainer.gpus:
        return TrainerSettings.unplanned(spec)
    # Ranks must agree on their collectives, so all plan for the smallest card and host among them.
    card = await gang.least(await gang.call(host.gpu_memory, gang.rank.device.index))
    memory = await gang.least(host.memory())
    beside = around.shared or spec.rollout.colocate
    hardware = dataclasses.replace(around, trainer_card=card, rollout_card=card if beside else None, host=memory)
    skeleton = await gang.call(source.skeleton, spec.model)
    made = await plan_here(node, spec, skeleton, hardware, paged=paged)
    assert made.trainer
    return made.trainer.settings


async def main(
    node: Node, spec: JobSpec, run: RunFolder, rank: Rank, around: Hardware, turn: Turn | None, *, paged: bool
) -> None:
    """`around` is the hardware that it shares with other roles. `paged` is whether the replicas run vLLM."""

    async def train() -> None:
        gang = Gang(rank)
        await gang.form(node, run)
        resolved = spec.with_model(await gang.call(origin.first_weights, spec.model, run))
        planned = await _plan(node, resolved, gang, around, paged)
        if turn:
            await turn.take()
        learner = await gang.call(Learner, resolved, rank.device, planned, functools.partial(media.read, run))
        log.info("%s", learner.path)
        await Trainer(node, resolved, run, gang, learner, turn).run()

    async def heartbeats() -> None:
        await node.heartbeats()
        # On SIGTERM, request a checkpoint and then STOP. Steps that there is no time to save will be replayed.
        node.member.stopping = True
        deadline = time.monotonic() + STOP_SECONDS
        while node.ready and not node.finished and time.monotonic() < deadline and await node.announce():
            await asyncio.sleep(1)

    await node.serve(ready=False)  # until the model is loaded
    try:
        await first_of(train(), heartbeats())
    except RuntimeError:
        # The first rank to learn that the job is over exits, which breaks the others' collective.
        await node.announce()
        if not node.stopping:
            raise
