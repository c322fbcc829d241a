"""The coordinator's main loop.

rows --> rollout buffer (episode runner) --> journal --> trainer --> broadcast --> a new version admits more rows
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from kuberl.coordinator import prometheus
from kuberl.coordinator.autoscale import Autoscaler
from kuberl.coordinator.buffer import RolloutBuffer
from kuberl.coordinator.evaluation import Evaluator
from kuberl.coordinator.history import History
from kuberl.coordinator.phases import PhaseTimer
from kuberl.coordinator.quarantine import Quarantine
from kuberl.coordinator.state import JobState
from kuberl.data.tasks import TaskRows
from kuberl.episodes import Episode, GroupId
from kuberl.mesh.node import Node
from kuberl.runner.interface import GroupRequest, Runner
from kuberl.runs import journal
from kuberl.runs.folder import RunFolder
from kuberl.spec import roles
from kuberl.spec.job import JobSpec

log = logging.getLogger(__name__)

# Replicas start at about the same time. Without this wait the first would be given the whole first step.
GATHER_SECONDS = 30.0
DISMISS_SECONDS = 3.0
WATCH_SECONDS = 0.25
# Autoscaling samples the replicas' load, which needs a shorter interval.
AUTOSCALE_WATCH_SECONDS = 0.05


class Coordinator:
    def __init__(
        self,
        node: Node,
        spec: JobSpec,
        run: RunFolder,
        tasks: Sequence[TaskRows],
        state: JobState,
        runner: Runner,
        timer: PhaseTimer,
        fence: Callable[[], None],
    ) -> None:
        """Reads the run folder, so call it in a thread."""
        training = [source for source in tasks if not source.evaluation]
        evaluation = [source for source in tasks if source.evaluation]
        self.history = History(run, fence, timer)
        self._node = node
        self._run = run
        self._spec = spec
        self._state = state
        self._runner = runner
        self._timer = timer
        self._fence = fence
        self._buffer = RolloutBuffer(
            spec, training, journal.settled(run), self.history.journalled, self._run_group, state.wake_main_loop
        )
        if training and not spec.training.steps:
            buffer = self._buffer
            per_step = spec.algorithm.groups_per_step
            buffer.schedule_steps = journal.schedule_steps(run, buffer.groups, per_step, buffer.schedule_steps)
        self._quarantine = Quarantine(runner.run, self._note_left_out)
        self._evaluator = Evaluator(spec, evaluation, self._run_group, run, fence)
        self._evaluation: asyncio.Task[None] | None = None
        self._autoscaler = Autoscaler(spec.rollout.autoscale) if spec.rollout.autoscale else None
        self._row_reader = ThreadPoolExecutor(1, "rows")  # one thread, so that groups start in order
        self._first_replica_time: float | None = None
        self._journal_steps = spec.checkpoint.journal_steps if training else None
        self._pruned_at = (0, 0)
        prometheus.begin([source.task.name for source in training])
        self._update_state()

    async def run(self, stop_seconds: float) -> None:
        """Until the job is complete, or told to stop."""
        try:
            while not self._node.stopping:
                if self._state.failure:
                    raise self._state.failure
                await self._record()
                await self._follow_versions()
                self._buffer.collect()
                self._evaluate()
                await self._seal()
                self._buffer.admit()
                await self._prune()
                self._update_state()
                if self._state.complete:
                    return
                await self._wait_for_news()
        finally:
            self._buffer.cancel()
            if self._evaluation:
                self._evaluation.cancel()
        await self._wind_down(stop_seconds)

    async def watch(self) -> None:
        """Follows the members. It is apart from the main loop, which may be waiting for the store."""
        export = prometheus.TimeExport(self._timer)
        while True:
            started = time.monotonic()
            await asyncio.sleep(AUTOSCALE_WATCH_SECONDS if self._autoscaler else WATCH_SECONDS)
            for member in self._state.members.expire(time.monotonic()):
                log.warning("%s has gone silent", member.name)
            await self._tell_runner()
            self._autoscale(time.monotonic() - started)
            self._update_state()
            export.update()

    async def dismiss(self) -> None:
        """Tells the others to exit, which frees their GPUs whether or not an operator is watching."""
        self._state.finished = True
        await self._state.changes.until(lambda: not self._state.members.of(*roles.ROLES), DISMISS_SECONDS)

    async def _run_group(self, source: TaskRows, group: GroupId, size: int, min_version: int) -> list[Episode]:
        row = await asyncio.wrap_future(self._row_reader.submit(lambda: source.rows[group.row]))
        last_step = self._buffer.ledger.last_step
        return await self._quarantine.run(GroupRequest(source.place, group, row, range(size), min_version, last_step))

    async def _note_left_out(self, why: str) -> None:
        self._state.rows_left_out += 1
        log.warning("%s", why)
        await asyncio.to_thread(self._run.add_notice, why)

    async def _wait_for_news(self) -> None:
        state = self._state
        state.changes.notify()  # the trainer's next command may have changed
        await state.changes.until(lambda: state.news or self._node.stopping != state.stopping, 0.5)
        state.news = False

    async def _wind_down(self, seconds: float) -> None:
        """Gives the trainer time to finish its step and save. What it does not save, it will replay."""
        state = self._state
        deadline = time.monotonic() + seconds
        while state.trainer and state.members.of("trainer") and time.monotonic() < deadline:
            await asyncio.to_thread(self._fence)
            await self._record()
            self._update_state()
            if state.trainer_idle and state.trainer.saved == state.trainer.version:
                return
            await self._wait_for_news()

    async def _tell_runner(self) -> None:
        members = self._state.members.of("rollout", "teacher", "reward", "environment")
        await self._runner.follow([*members, *self._state.sandboxes])

    async def _record(self) -> None:
        state = self._state
        if state.trainer:
            waits = state.on_policy and not self._node.stopping
            await self.history.record(state.trainer.reports, state.syncs, wait_for_sync=waits)

    async def _follow_versions(self) -> None:
        state = self._state
        syncs = state.syncs
        version = syncs[-1].version if syncs else 0
        if state.published is None:
            is_new = bool(syncs or not state.trains) and self._have_gathered(version)
        else:
            is_new = version > state.published
        if is_new:
            await self._tell_runner()  # before any group asks for this version
            state.published = version
        # SFT and replays sample nothing, so they do not wait for the replicas.
        reached = self.history.recorded if state.trainer and not state.on_policy else state.published
        if reached is not None:
            self.history.start_clock()
            self._buffer.ledger.publish(reached)

    def _have_gathered(self, version: int) -> bool:
        if not (serving := self._state.serving(version)):
            return False
        self._first_replica_time = self._first_replica_time or time.monotonic()
        return serving >= self._spec.rollout.replicas or time.monotonic() > self._first_replica_time + GATHER_SECONDS

    def _evaluate(self) -> None:
        if self._evaluation and self._evaluation.done():
            self._evaluation.result()
            self._evaluation = None
        step = self.history.journalled
        if self._evaluation is None and self._state.published == step and (owed := self._owed()):
            self._evaluation = asyncio.create_task(self._evaluator.run(step, owed))
            self._evaluation.add_done_callback(lambda _: self._state.wake_main_loop())

    async def _seal(self) -> None:
        while not self._owed() and (batch := self._buffer.seal()):
            await self.history.commit(batch)
            log.info("journalled step %d: %d episodes", batch.step, len(batch.episodes))
            self._update_state()
            self._state.changes.notify()

    async def _prune(self) -> None:
        trainer = self._state.trainer
        if self._evaluation:
            return  # no record names its images yet
        if self._journal_steps and trainer and (now := (trainer.saved, self.history.journalled)) != self._pruned_at:
            await self.history.prune(self._journal_steps)
            self._pruned_at = now

    def _autoscale(self, seconds: float) -> None:
        state = self._state
        if self._autoscaler and state.activity() != "training":
            self._autoscaler.disturb()
        elif self._autoscaler:
            waits = state.trainer_idle and state.trainer_caught_up
            busy = len(self._runner.busy_replicas())
            self._autoscaler.observe(seconds, state.recorded, state.serving(0), busy, waits)
            state.wanted_rollouts = self._autoscaler.wanted

    def _owed(self) -> list[TaskRows]:
        return self._evaluator.owed(self.history.journalled, final=self._is_final())

    def _is_final(self) -> bool:
        """Whether the last step is in the journal."""
        return self._buffer.ended and self._buffer.ledger.next_step == self.history.journalled + 1

    def _update_state(self) -> None:
        state = self._state
        state.journalled = self.history.journalled
        state.recorded = self.history.recorded
        state.reward_mean = self.history.latest.get("reward_mean")
        state.overdue_phase = self.history.overdue_phase()
        state.last_step = self._buffer.ledger.last_step
        state.admitting = self._buffer.ledger.version is not None
        state.final = self._is_final()
        state.evaluation_owed = bool(self._owed())
        state.evaluating = self._evaluation is not None
        state.stopping = self._node.stopping
        absent = state.absent()
        if "trainer" in absent:
            self._timer.trainer_begins(None)
        syncing = state.on_policy and state.trainer is not None and state.trainer.version != state.published
        self._timer.set_wait("recovery" if absent else "evaluation" if state.evaluating else None, syncing=syncing)
