"""A teacher's replica: an engine that takes no updates, and scores the tokens that it is given."""

import asyncio
import itertools

import grpc

from kuberl.memory.hardware import Hardware
from kuberl.mesh.guard import Context, RefusedError
from kuberl.mesh.node import Node
from kuberl.mesh.waiting import first_of
from kuberl.models import loading
from kuberl.rollout.engine import Engine
from kuberl.rollout.main import start_engine
from kuberl.spec import roles, teachers
from kuberl.spec.job import JobSpec
from kuberl.spec.tasks import Teacher
from kuberl.telemetry import metrics
from kuberl.v1.teacher_pb2 import ScoreTokensRequest, TokenScores
from kuberl.v1.teacher_pb2_grpc import TeacherServicer, add_TeacherServicer_to_server


class TeacherService(TeacherServicer):
    def __init__(self, engine: Engine, vocabulary: int) -> None:
        self._engine = engine
        self._vocabulary = vocabulary

    async def Score(self, request: ScoreTokensRequest, context: Context) -> TokenScores:
        tokens = request.token_ids
        if not request.scored or any(a >= b for a, b in itertools.pairwise([0, *request.scored, len(tokens)])):
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, "scored needs rising indices of tokens, from 1")
        if not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, f"a request needs token ids below {self._vocabulary}")
        if len(request.images) != len(request.image_starts):
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, "a request needs a start for each of its images")
        logprobs = await self._engine.score(request)
        metrics.TEACHER_TOKENS().inc(len(logprobs))
        return TokenScores(logprobs=logprobs)


async def main(node: Node, spec: JobSpec, teacher: Teacher, around: Hardware) -> None:
    own = teachers.as_job(spec, teacher)
    with teachers.blamed(spec, teacher):
        skeleton = await asyncio.to_thread(loading.checked_skeleton, own.model)
        layout = loading.layout_of(skeleton, roles.serving_dtype(own))
        engine = await start_engine(node, own, skeleton, layout, "evaluate", Hardware(local=around.local), None)
    try:
        node.member.capacity = engine.capacity
        node.member.model = str(teacher)
        add_TeacherServicer_to_server(TeacherService(engine, skeleton.config.get_text_config().vocab_size), node.server)
        await node.serve("kuberl.v1.Teacher")
        await first_of(engine.run(), node.heartbeats())
    finally:
        engine.close()
