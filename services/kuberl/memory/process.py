"""The plan as a trainer rank or a replica arrives at it, from its own card and the coordinator's lengths."""

import asyncio
import logging

import torch
from transformers import PreTrainedModel

from kuberl.memory import report
from kuberl.memory.hardware import Hardware
from kuberl.memory.plan import Plan, Problem, allocator_share
from kuberl.memory.shape import Lengths, ModelShape
from kuberl.mesh.node import Node
from kuberl.models.source import context_of
from kuberl.spec.job import JobSpec
from kuberl.spec.roles import Mode
from kuberl.v1.coordinator_pb2 import LengthsRequest

log = logging.getLogger(__name__)


async def plan_here(
    node: Node, spec: JobSpec, skeleton: PreTrainedModel, hardware: Hardware, *, paged: bool, mode: Mode = "train"
) -> Plan:
    """Raises if the job cannot fit. On a shared card it also holds this process's torch to its part."""
    role = node.placement.role
    told = await node.ask_coordinator(lambda stub: stub.GetLengths(LengthsRequest(), timeout=30))
    lengths = Lengths(told.expected, told.longest)
    if role == "teacher":
        lengths = lengths.within(context_of(skeleton.config))
    problem = Problem(ModelShape.of(skeleton), spec, lengths, hardware, paged, mode)
    made = report.require_fit(problem, proven=bool(told.step), warn=log.warning)
    log.info("planned: %s", "; ".join(report.describe(problem, made, "trainer" if role == "trainer" else "rollout")))
    if hardware.shared and made.fits and (role == "trainer" or not paged):
        # torch keeps what it has freed, which a neighbour that starts later would then lack.
        await asyncio.to_thread(torch.cuda.set_per_process_memory_fraction, allocator_share(problem, made, role), 0)
    return made
