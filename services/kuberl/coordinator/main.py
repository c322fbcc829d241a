"""The coordinator's main loop.

rows --> supply (rollout, reward) --> journal --> trainer --> broadcast --> a new version makes room for more rows
"""

import asyncio
import functools
import gc
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from kuberl.chat.demonstration import demonstration
from kuberl.chat.template import Chat
from kuberl.coordinator import prometheus
from kuberl.coordinator.autoscale import Autoscaler
from kuberl.coordinator.endpoint import Endpoint
from kuberl.coordinator.evaluation import Evaluator
from kuberl.coordinator.generation import Decoding
from kuberl.coordinator.groups import GroupRunner
from kuberl.coordinator.history import History
from kuberl.coordinator.orders import Standing
from kuberl.coordinator.router import Route
from kuberl.coordinator.service import CoordinatorService
from kuberl.coordinator.sessions import describe_tools, find_sandboxes
from kuberl.coordinator.supply import Supply
from kuberl.coordinator.timesheet import LONG_STEP
from kuberl.coordinator.tracking import Tracking
from kuberl.data.tasks import TaskRows, context_length, digests, load_tasks, sequence_lengths
from kuberl.episodes import Episode, GroupId
from kuberl.errors import JobError, SupersededError
from kuberl.mesh.node import Node
from kuberl.mesh.waiting import first_of
from kuberl.runs import files, journal, lines, origin
from kuberl.runs.folder import RunFolder
from kuberl.spec import roles
from kuberl.spec.job import JobSpec, RLJob
from kuberl.v1.coordinator_pb2 import JobStatus
from kuberl.v1.coordinator_pb2_grpc import add_CoordinatorServicer_to_server

log = logging.getLogger(__name__)

# Replicas start at about the same time. Without this wait the first would be given the whole first step.
GATHER_SECONDS = 30.0
DISMISS_SECONDS = 3.0


class Coordinator:
    def __init__(
        self,
        node: Node,
        spec: JobSpec,
        run: RunFolder,
        chat: Chat,
        tasks: Sequence[TaskRows],
        fence: Callable[[], None],
        endpoint: Endpoint,
    ) -> None:
        self._node, self._spec, self._fence = node, spec, fence
        self._history = History(run, fence)
        lengths = sequence_lengths(spec, tasks, chat)
        self.service = CoordinatorService(node, self._history, spec, lengths, self._standing, self.status)
        runner, sampling = GroupRunner(spec, chat, self.service.routers, endpoint, self._history.sheet), spec.sampling
        limits = (sampling.max_response_tokens, context_length(spec, chat))
        decoding = Decoding(sampling.temperature, 1.0, sampling.max_new_tokens, sampling.stop, *limits)
        training = [source for source in tasks if not source.evaluation]
        self._trains = bool(training)
        self._needed = [each.role for each in roles.workloads(spec, "train" if training else "evaluate")[1:]]

        async def make_group(source: TaskRows, group: GroupId, min_version: int) -> list[Episode]:
            if not spec.algorithm.supervised:
                return await runner.run(source, group, spec.algorithm.group_size, decoding, min_version)
            row = source.rows[group.row]
            return [Episode(group, 0, demonstration(chat, row.messages, row.tools), row.messages, "stop", None)]

        settled, journalled = journal.settled(run), self._history.journalled
        self._supply = Supply(spec, training, settled, journalled, make_group, self.service.tell_main_loop)
        runner.last_step = self._supply.ledger.last_step
        self._served: int | None = None  # the newest version that the replicas have been given
        self._evaluator = Evaluator(
            spec, [source for source in tasks if source.evaluation], runner, decoding, run, fence
        )
        self._evaluation: asyncio.Task[None] | None = None
        self._first_replica_time: float | None = None
        self._pruned_at = (0, 0)
        self._time_export = prometheus.TimeExport(self._history.sheet)
        prometheus.begin([source.task.name for source in training])
        self._autoscaler = Autoscaler(spec.rollout.autoscale) if spec.rollout.autoscale else None

    async def run(self) -> None:
        """Until the job is complete, or told to stop."""
        try:
            while not self._node.stopping:
                self.service.raise_failure()
                await self._follow_members()
                await self._record()
                self._follow_versions()
                self._supply.collect()
                self._evaluate()
                await self._seal()
                self._supply.admit()
                await self._prune()
                self._keep_time()
                if self.is_complete():
                    return
                await self.service.wait_for_news()
        finally:
            self._supply.cancel()
            if self._evaluation:
                self._evaluation.cancel()

    async def watch_the_pool(self) -> None:
        rollouts, history, last = self.service.routers["rollout"], self._history, time.monotonic()
        while True:
            await asyncio.sleep(0.05 if self._autoscaler else 3600)
            seconds, last = (now := time.monotonic()) - last, now
            if self._autoscaler and self._activity() != "training":
                self._autoscaler.disturb()
            elif self._autoscaler and (trainer := self.service.trainer):
                waits = self.service.trainer_idle and trainer.version == history.journalled
                self._autoscaler.observe(seconds, history.recorded, rollouts.serving(Route(0)), rollouts.busy(), waits)

    async def wind_down(self, seconds: float) -> None:
        """Gives the trainer time to finish its step and save. What it does not save, it will replay."""
        deadline = time.monotonic() + seconds
        while (trainer := self.service.trainer) and self.service.members.of("trainer") and time.monotonic() < deadline:
            self._fence()
            await self._follow_members()
            await self._record()
            if self.service.trainer_idle and trainer.saved == trainer.version:
                return
            await self.service.wait_for_news()

    async def dismiss(self) -> None:
        """Tells the others to exit, which frees their GPUs whether or not an operator is watching."""
        self.service.finished = True
        await self._node.changes.until(lambda: not self.service.members.of(*roles.ROLES), DISMISS_SECONDS)

    async def _follow_members(self) -> None:
        for member in self.service.members.expire(time.monotonic()):
            log.warning("%s has gone silent", member.name)
        for role in ("rollout", "reward", "environment"):
            await self.service.routers[role].keep_only(self.service.members.of(role))

    async def _record(self) -> None:
        if trainer := self.service.trainer:
            waits = not (self._node.stopping or self._spec.algorithm.supervised)
            await self._history.record(trainer.reports, self.service.broadcast.syncs, wait_for_sync=waits)

    def _follow_versions(self) -> None:
        syncs = self.service.broadcast.syncs
        version = syncs[-1].version if syncs else 0
        if (syncs or not self._trains) and (self._served is not None or self._have_gathered(version)):
            self._served = max(version, self._served or 0)
        # Rows that are trained as they are wait for no weights.
        supervised = self._spec.algorithm.supervised and self.service.trainer
        if (reached := self._history.recorded if supervised else self._served) is not None:
            self._history.start_clock()
            self._supply.ledger.publish(reached)

    def _have_gathered(self, version: int) -> bool:
        if not (serving := self.service.routers["rollout"].serving(Route(version))):
            return False
        self._first_replica_time = self._first_replica_time or time.monotonic()
        return serving >= self._spec.rollout.replicas or time.monotonic() > self._first_replica_time + GATHER_SECONDS

    def _owed(self) -> list[TaskRows]:
        return self._evaluator.owed(self._history.journalled, final=self._final())

    def _evaluate(self) -> None:
        if self._evaluation and self._evaluation.done():
            self._evaluation.result()
            self._evaluation = None
        step = self._history.journalled
        if self._evaluation is None and self._served == step and (owed := self._owed()):
            self._evaluation = asyncio.create_task(self._evaluator.run(step, owed))
            self._evaluation.add_done_callback(lambda _: self.service.tell_main_loop())

    async def _seal(self) -> None:
        while not self._owed() and (batch := self._supply.seal()):
            await self._history.commit(batch)
            log.info("journalled step %d: %d episodes", batch.step, len(batch.episodes))

    async def _prune(self) -> None:
        keep, trainer = self._spec.checkpoint.journal_steps, self.service.trainer
        if keep and trainer and (now := (trainer.saved, self._history.journalled)) != self._pruned_at:
            await asyncio.to_thread(self._history.prune, keep)
            self._pruned_at = now

    def _keep_time(self) -> None:
        trainer, sheet, absent = self.service.trainer, self._history.sheet, self._absent()
        if "trainer" in absent:
            sheet.trainer_begins(None)
        obstacle = "recovery" if absent else "evaluation" if self._evaluation else None
        unserved = trainer is not None and trainer.version != self._served
        sheet.job_stands(obstacle, syncing=unserved and not self._spec.algorithm.supervised)
        self._time_export.update()

    def _absent(self) -> list[str]:
        present = {member.role for member in self.service.members.of(*self._needed)}
        present -= set() if self.service.trainer else {"trainer"}
        present |= {"sandbox"} if self.service.routers["sandbox"].serving(Route()) else set()
        return [role for role in self._needed if role not in present]

    def _final(self) -> bool:
        """Whether the last step is in the journal."""
        return self._supply.ended and self._supply.ledger.next_step == self._history.journalled + 1

    def is_complete(self) -> bool:
        trainer = self.service.trainer
        exported = trainer is not None and trainer.exported and trainer.version == self._history.journalled
        return self._final() and not self._owed() and (exported or not self._trains)

    def _standing(self) -> Standing:
        trainer = self.service.trainer
        to_evaluate = trainer and trainer.version == self._history.journalled and self._owed()
        return Standing(
            journalled=self._history.journalled,
            recorded=self._history.recorded,
            published=self._served or 0,
            broadcast=self.service.broadcast.id if to_evaluate or not self._spec.algorithm.supervised else "",
            final=self._final(),
            stopping=self._node.stopping,
            trainer_stopping=self.service.trainer_is_stopping,
        )

    def status(self) -> JobStatus:
        syncs = self.service.broadcast.syncs
        if (activity := self._activity()) == "training" and (phase := self._history.overdue_phase()):
            activity = LONG_STEP + phase
        return JobStatus(
            activity=activity,
            step=self._history.recorded,
            steps=self._history.journalled if self._trains and self._final() else self._supply.ledger.last_step,
            reward_mean=self._history.latest.get("reward_mean"),
            transport=syncs[-1].transport if syncs else "",
            wanted_rollouts=self._autoscaler.wanted if self._autoscaler else 0,
        )

    def _activity(self) -> str:
        trainer, history = self.service.trainer, self._history
        if self._node.stopping or self.service.finished:
            return "stopping"
        if absent := self._absent():
            return f"waiting for {', '.join(absent)}"
        if trainer and trainer.version < history.recorded:
            return f"replaying step {trainer.version + 1}"
        if self._supply.ledger.version is None:
            return "sending weights"
        if self._evaluation:
            return f"evaluating step {history.journalled}"
        return "saving the model" if self._final() and history.recorded == history.journalled else "training"


async def main(
    node: Node,
    job: RLJob,
    spec: JobSpec,
    run: RunFolder,
    manifest_folder: Path,
    *,
    mode: roles.Mode,
    stop_seconds: float,
    check_labels: Callable[[Sequence[TaskRows]], Awaitable[None]] | None,
) -> JobStatus:
    """`job` is what the user asked for, and goes on record. `spec` is that, fitted to where it runs."""
    if run.has_completed(job):
        node.finished, last = True, lines.read(run.metrics)[-1]
        return JobStatus(step=last["step"], steps=last["step"], reward_mean=last["reward_mean"])
    chat = await asyncio.to_thread(lambda: Chat(origin.described(spec, run)))
    tools = await describe_tools(node, node.placement.environment) if spec.interacts else {}
    tasks = await asyncio.to_thread(load_tasks, spec, chat, tools, mode)
    if check_labels and not run.last_step():
        await check_labels(tasks)
    if trains := mode == "train":
        origin.check_rows(spec, run, digests(tasks))
    run.open(job, manifest_folder, digests(tasks))
    incarnation = run.claim("coordinator")
    node.claim(incarnation)

    fence = functools.partial(run.check_newest, "coordinator", incarnation)
    await asyncio.to_thread(origin.take, spec, run, history=trains)
    spec = spec.with_model(origin.first_weights(spec.model, run, weights=False))
    if trains and not run.tokenizer.exists() and (vocabulary := chat.vocabulary()):
        files.replace(run.tokenizer, vocabulary.encode())
    endpoint = Endpoint(spec.model.location)
    if any(source.task.agent for source in tasks):
        await endpoint.start(node.placement.host, node.placement.agent_port)
    coordinator = Coordinator(node, spec, run, chat, tasks, fence, endpoint)
    # The collector would otherwise walk every row and every open episode's tokens, again and again.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    add_CoordinatorServicer_to_server(coordinator.service, node.server)
    await node.serve("kuberl.v1.Coordinator")
    tracking = Tracking(job, run) if trains else None
    try:
        await first_of(
            coordinator.run(),
            coordinator.watch_the_pool(),
            find_sandboxes(node, coordinator.service.routers["sandbox"]),
        )
        if not (complete := coordinator.is_complete()):
            await coordinator.wind_down(stop_seconds)
    except SupersededError:
        raise
    except JobError as error:
        fence()
        run.update(state="failed", error=str(error))
        await coordinator.dismiss()
        raise
    finally:
        await endpoint.close()
        if tracking:
            await asyncio.to_thread(tracking.close)
    fence()
    run.update(state="complete" if complete else "stopped")
    if complete:
        node.finished = True
        await coordinator.dismiss()
    return coordinator.status()
