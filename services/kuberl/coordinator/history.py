"""The run's history as the coordinator keeps it: the journal, and then a line of metrics for each step."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from kuberl.coordinator import prometheus, summaries
from kuberl.coordinator.phases import PhaseTimer
from kuberl.errors import JobError, SupersededError
from kuberl.runs import checkpoints, journal, lines
from kuberl.runs.folder import RunFolder
from kuberl.runs.journal import Batch
from kuberl.telemetry import logs
from kuberl.v1.coordinator_pb2 import StepReport, Sync

# Rounding in bfloat16 gives a few hundredths.
MAX_FRESH_GAP = 0.3
OVERDUE_SECONDS = 30.0


class History:
    """The store may be slow, so make it in a thread. Its methods use threads of their own."""

    def __init__(self, run: RunFolder, fence: Callable[[], None], timer: PhaseTimer) -> None:
        """`fence` raises if a newer coordinator has taken over."""
        self._run = run
        self._fence = fence
        self._log = lines.LineWriter(run.metrics, fence)
        self.latest: dict[str, Any] = next(reversed(lines.read(run.metrics)), {"step": 0})
        # A step behind a checkpoint is never reported again, even if its line is lost.
        self.latest["step"] = max(self.latest["step"], checkpoints.newest_step(run))
        self.journalled = run.last_step()
        self._unrecorded: dict[int, Batch] = {}
        self._limits = journal.micro_batch_limits(run)
        self._evaluated: dict[int, set[str]] = {}  # the images of each evaluation
        self._timer = timer
        self._totals: dict[str, float] | None = None  # the timer's, when this step began
        self._show()

    @property
    def recorded(self) -> int:
        return int(self.latest["step"])

    def start_clock(self) -> None:
        if self._totals is None:
            self._totals = self._timer.totals()

    async def commit(self, batch: Batch) -> None:
        """Only after this may the trainer see the batch."""
        await asyncio.to_thread(self._fence)
        try:
            await asyncio.to_thread(journal.write, self._run, batch)
        except FileExistsError:
            raise SupersededError(f"another coordinator has journalled step {batch.step}") from None
        self._unrecorded[batch.step] = batch
        self.journalled = batch.step

    async def batch(self, step: int) -> Batch:
        try:
            return self._unrecorded.get(step) or await asyncio.to_thread(journal.read, self._run, step)
        except FileNotFoundError:
            raise JobError(
                f"{self._run.path}: step {step} must be replayed, as no sound checkpoint comes after it, but it is not "
                "in the journal; restore a checkpoint or the journal"
            ) from None

    async def micro_batch_limit(self, step: int, lowered_to: int | None) -> int:
        """0 for none. It is kept with the journal, so that a replay does not run out of memory either."""
        if lowered_to and lowered_to < self._limits.get(step, lowered_to + 1):
            await asyncio.to_thread(self._fence)
            await asyncio.to_thread(journal.limit_micro_batches, self._run, self._limits | {step: lowered_to})
            self._limits[step] = lowered_to
        return self._limits.get(step, 0)

    async def record(self, reports: Sequence[StepReport], syncs: Sequence[Sync], *, wait_for_sync: bool) -> None:
        """A step ends when its weights, or newer ones, have reached the replicas."""
        for report in reports:
            if report.step != self.recorded + 1:
                continue
            if wait_for_sync and not any(sync.version >= report.step for sync in syncs):
                return
            sync = next((sync for sync in syncs if sync.version == report.step), Sync())
            batch = await self.batch(report.step)
            line = await asyncio.to_thread(summaries.of_step, batch)
            line |= {name: value if math.isfinite(value) else None for name, value in sorted(report.metrics.items())}
            phases = self._since_the_last_step(totals := self._timer.totals())
            line |= {"sync_seconds": sync.seconds, "sync_bytes": sync.bytes}
            line |= {"step_seconds": sum(phases.values()), "phase_seconds": phases, "time": time.time()}
            await asyncio.to_thread(self._log.append, line)
            self.latest = line
            self._totals = totals
            await asyncio.to_thread(prometheus.count_step, batch, line)
            self._show()
            self._unrecorded.pop(report.step, None)
            if (gap := line["fresh_logprob_gap"] or 0) > MAX_FRESH_GAP:
                raise JobError(
                    f"step {report.step}: sampler and trainer disagree about the same weights, by {gap:.2f} "
                    f"in log-probability on average (the limit is {MAX_FRESH_GAP}). Likely causes: rollout.engineArgs "
                    "that change the distribution, such as quantization or kv_cache_dtype; a model that vLLM and "
                    "transformers compute differently; or a very low sampling.temperature in bfloat16."
                )

    def overdue_phase(self) -> str | None:
        """The longest phase of the current step, if that step is taking far longer than the last."""
        phases = self._since_the_last_step(self._timer.totals())
        phases.pop("evaluation", None)
        overdue = sum(phases.values()) > max(OVERDUE_SECONDS, 3 * self.latest.get("step_seconds", 0))
        return max(phases, key=phases.__getitem__) if overdue else None

    def _since_the_last_step(self, totals: dict[str, float]) -> dict[str, float]:
        before = totals if self._totals is None else self._totals
        return {name: spent for name in sorted(totals) if (spent := totals[name] - before.get(name, 0))}

    def _show(self) -> None:
        prometheus.show_step(self.latest)
        logs.FIELDS["step"] = self.recorded + 1

    async def prune(self, keep: int) -> None:
        """Keeps every step after the oldest checkpoint, since a replay needs those."""
        oldest = min((saved.step for saved in await asyncio.to_thread(checkpoints.whole, self._run)), default=0)
        await asyncio.to_thread(self._fence)
        await asyncio.to_thread(journal.prune, self._run, min(self.journalled - keep, oldest), self._evaluated)
