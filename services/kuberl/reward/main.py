"""The reward service."""

import asyncio
import json
from pathlib import Path

from kuberl.mesh.guard import Context
from kuberl.mesh.node import Node
from kuberl.reward import judge
from kuberl.reward.scorer import Scorer
from kuberl.spec.job import JobSpec
from kuberl.telemetry import metrics
from kuberl.v1.reward_pb2 import ScoreRequest, Verdict
from kuberl.v1.reward_pb2_grpc import RewardServicer, add_RewardServicer_to_server


class RewardService(RewardServicer):
    def __init__(self, scorer: Scorer, identity: Path) -> None:
        self._scorer = scorer
        self._identity = str(identity)

    async def Score(self, request: ScoreRequest, context: Context) -> Verdict:
        place = request.sandbox
        sandbox = {"identity": self._identity, "address": place.address, "lease": place.lease} if place.lease else None
        episode = json.loads(request.episode_json) | {"files": {image.hash: image.data for image in request.images}}
        return await self._scorer.score(request.task, request.evaluation, episode, sandbox)


async def main(node: Node, spec: JobSpec, workers: int) -> None:
    judge.check_keys(spec)
    for name in {reward.score_name for _, task, _ in spec.all_tasks() for reward in task.rewards}:
        metrics.GRADINGS.begin([name], ("ok", "timeout", "error"))
    async with await asyncio.to_thread(Scorer, spec, workers) as scorer:
        add_RewardServicer_to_server(RewardService(scorer, node.placement.identity), node.server)
        await node.serve("kuberl.v1.Reward")
        await node.heartbeats()
