"""The reward service."""

import json

from kuberl.mesh.guard import Context
from kuberl.mesh.node import Node
from kuberl.reward.scorer import Scorer
from kuberl.spec.job import JobSpec
from kuberl.v1.reward_pb2 import ScoreRequest, Verdict
from kuberl.v1.reward_pb2_grpc import RewardServicer, add_RewardServicer_to_server


class RewardService(RewardServicer):
    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer

    async def Score(self, request: ScoreRequest, context: Context) -> Verdict:
        return await self._scorer.score(request.task, request.evaluation, json.loads(request.episode_json))


async def main(node: Node, spec: JobSpec, workers: int) -> None:
    async with Scorer(spec, workers) as scorer:
        add_RewardServicer_to_server(RewardService(scorer), node.server)
        await node.serve("kuberl.v1.Reward")
        await node.heartbeats()
