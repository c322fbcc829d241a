"""The coordinator's start and end: it checks the rows, claims the run folder, and records how the job ended."""

import asyncio
import functools
import gc
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from kuberl.chat.template import Chat
from kuberl.coordinator import repair
from kuberl.coordinator.discovery import describe_tools, find_sandboxes
from kuberl.coordinator.failures import TooManyFailuresError
from kuberl.coordinator.loop import Coordinator
from kuberl.coordinator.phases import PhaseTimer
from kuberl.coordinator.service import CoordinatorService
from kuberl.coordinator.state import JobState
from kuberl.coordinator.tracking import Tracking
from kuberl.data.tasks import TaskRows, column_digests, digests, keep, load_tasks, sequence_lengths
from kuberl.errors import JobError, SupersededError
from kuberl.memory.shape import Lengths
from kuberl.mesh.node import Node
from kuberl.mesh.waiting import first_of
from kuberl.runner.groups import GroupRunner
from kuberl.runner.interface import Runner, Setup
from kuberl.runner.pool import WorkerPool
from kuberl.runs import code, files, journal, lines, origin
from kuberl.runs.folder import RunFolder
from kuberl.spec import roles
from kuberl.spec.job import JobSpec, RLJob
from kuberl.v1.coordinator_pb2 import JobStatus
from kuberl.v1.coordinator_pb2_grpc import add_CoordinatorServicer_to_server


async def main(
    node: Node,
    job: RLJob,
    spec: JobSpec,
    run: RunFolder,
    manifest_folder: Path,
    *,
    copy: Path | None = None,
    mode: roles.Mode,
    stop_seconds: float,
    check_labels: Callable[[Sequence[TaskRows]], Awaitable[None]] | None,
) -> JobStatus:
    """`job` is what the user asked for, and goes on record. `spec` is that, fitted to where it runs.

    If the user's files were sent to this node, `spec` names them in `copy`.
    """
    if await asyncio.to_thread(run.has_completed, job, manifest_folder):
        node.finished = True
        last: lines.Line = next(
            reversed(await asyncio.to_thread(lines.read, run.metrics)), {"step": 0, "reward_mean": None}
        )
        return JobStatus(step=last["step"], steps=last["step"], reward_mean=last["reward_mean"])
    timer = PhaseTimer()
    runner: Runner
    if mode == "replay":
        # The journal is already whole, so there are no tasks and no episodes.
        tasks = []
        node.claim(await asyncio.to_thread(run.claim, "coordinator"))
        longest = await asyncio.to_thread(journal.longest_sequence, run)
        lengths = Lengths(longest, longest)
        runner = WorkerPool(node, Setup(spec, {}), spec.model, timer.set_episodes, 0)
    else:
        chat = await asyncio.to_thread(lambda: Chat(origin.described(spec, run)))
        tools = await describe_tools(node, node.placement.environment) if spec.interacts else {}
        tasks = await asyncio.to_thread(load_tasks, spec, chat, tools, mode, run.checked_rows)
        if check_labels and not await asyncio.to_thread(run.last_step):
            await check_labels(tasks)
        incarnation, spec = await asyncio.to_thread(_open_run, job, spec, run, manifest_folder, chat, tasks, mode)
        await asyncio.to_thread(code.keep, run, spec, copy or manifest_folder, column_digests(tasks))
        if mode == "train":
            await asyncio.to_thread(keep, tasks, run.checked_rows)
        node.claim(incarnation)
        lengths = sequence_lengths(spec, tasks, chat)
        setup = Setup(spec, {source.place: source.without_rows() for source in tasks})
        if spec.coordinator.workers:
            runner = WorkerPool(node, setup, chat.model, timer.set_episodes, spec.coordinator.workers)
        else:
            runner = GroupRunner(node, setup, chat, timer.set_episodes)
    fence = functools.partial(run.check_newest, "coordinator", node.incarnation)

    def record_end(**changes: str) -> None:
        fence()
        lines.fold(run.metrics)
        lines.fold(run.evaluations)
        run.update(**changes)

    state = JobState(
        needed=[each.role for each in roles.workloads(spec, mode)[1:]],
        trains=mode != "evaluate",
        on_policy=mode != "replay" and not spec.algorithm.supervised,
        broadcast_replicas=spec.broadcast.replicas,
        teachers=set(map(str, roles.teachers(spec, mode))),
        changes=node.changes,
    )
    coordinator = await asyncio.to_thread(Coordinator, node, spec, run, tasks, state, runner, timer, fence)
    await runner.start()
    # The collector would otherwise walk every row and every open episode's tokens, again and again.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    add_CoordinatorServicer_to_server(CoordinatorService(spec, state, coordinator.history, timer, lengths), node.server)
    await node.serve("kuberl.v1.Coordinator")
    tracking = Tracking(job, run) if mode == "train" else None
    try:
        await first_of(coordinator.run(stop_seconds), coordinator.watch(), find_sandboxes(node, state))
        complete = state.complete
    except SupersededError:
        raise
    except JobError as error:
        await asyncio.to_thread(record_end, state="failed", error=str(error))
        if isinstance(error, TooManyFailuresError):
            await asyncio.to_thread(journal.write_failures, run, state.journalled + 1, error.episodes)
        await coordinator.dismiss()
        raise
    finally:
        await runner.close()
        if tracking:
            await asyncio.to_thread(tracking.close)
    await asyncio.to_thread(record_end, state="complete" if complete else "stopped")
    if complete:
        await asyncio.to_thread(keep, [], run.checked_rows)
        node.finished = True
        await coordinator.dismiss()
    return state.status()


def _open_run(
    job: RLJob, spec: JobSpec, run: RunFolder, folder: Path, chat: Chat, tasks: Sequence[TaskRows], mode: roles.Mode
) -> tuple[int, JobSpec]:
    """Returns this coordinator's incarnation, and the spec with `model.from` resolved."""
    trains = mode == "train"
    if trains:
        origin.check_rows(spec, run, digests(tasks))
    repair.check_journal(run)
    run.open(job, folder, digests(tasks))
    incarnation = run.claim("coordinator")
    origin.take(spec, run, history=trains)
    if trains:
        repair.repair_metrics(run)
    if not run.tokenizer.exists() and (vocabulary := chat.vocabulary()):
        files.replace(run.tokenizer, vocabulary.encode())
    return incarnation, spec.with_model(origin.first_weights(spec.model, run, weights=False))
