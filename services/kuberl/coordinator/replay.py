"""The coordinator of `kuberl replay`: the journal is already whole, so it has only to see the trainer through."""

import asyncio

from kuberl.coordinator.history import History
from kuberl.coordinator.orders import Standing
from kuberl.coordinator.service import CoordinatorService
from kuberl.memory.shape import Lengths
from kuberl.mesh.node import Node
from kuberl.runs import journal
from kuberl.runs.folder import RunFolder
from kuberl.spec.job import JobSpec
from kuberl.v1.coordinator_pb2 import JobStatus
from kuberl.v1.coordinator_pb2_grpc import add_CoordinatorServicer_to_server


async def main(node: Node, spec: JobSpec, run: RunFolder) -> None:
    node.claim(incarnation := run.claim("coordinator"))
    history = History(run, lambda: run.check_newest("coordinator", incarnation))

    def standing() -> Standing:
        return Standing(history.journalled, history.recorded, final=True)

    def status() -> JobStatus:
        return JobStatus(activity="training", step=history.recorded, steps=history.journalled)

    longest = await asyncio.to_thread(journal.longest_sequence, run)
    service = CoordinatorService(node, history, spec, Lengths(longest, longest), standing, status)
    add_CoordinatorServicer_to_server(service, node.server)
    await node.serve("kuberl.v1.Coordinator")
    while not node.stopping:
        service.raise_failure()
        if trainer := service.trainer:
            history.start_clock()
            await history.record(trainer.reports, (), wait_for_sync=False)
            if trainer.exported:
                run.update(state="complete")
                node.finished = True
                return
        await service.wait_for_news()
