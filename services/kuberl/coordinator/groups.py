"""Running a group of episodes: prompt, reply, reward, advantage."""

import asyncio
import dataclasses
import json
from collections.abc import Sequence

import torch

from kuberl.algorithms.advantages import grpo
from kuberl.chat.template import Chat
from kuberl.coordinator.generation import ATTEMPTS, Decoding, Generator
from kuberl.coordinator.router import Route, Router
from kuberl.data.tasks import TaskRows
from kuberl.episodes import Episode, GroupId, TokenLog
from kuberl.mesh.client import PeerError
from kuberl.v1.reward_pb2 import ScoreRequest, Verdict
from kuberl.v1.reward_pb2_grpc import RewardStub

# Calls in flight to one reward replica.
REWARD_CAPACITY = 64


class GroupRunner:
    def __init__(self, chat: Chat, rollouts: Router, rewards: Router, seed: int) -> None:
        self._chat, self._generator, self._rewards, self._seed = chat, Generator(rollouts, chat), rewards, seed

    async def run(
        self, source: TaskRows, group: GroupId, size: int, decoding: Decoding, min_version: int
    ) -> list[Episode]:
        prompt = self._chat.prompt_ids(source.rows[group.row].messages, source.task.prefill)
        route = Route(min_version)
        return await asyncio.gather(
            *(self._episode(source, group, sample, prompt, decoding, route) for sample in range(size))
        )

    async def _episode(
        self, source: TaskRows, group: GroupId, sample: int, prompt: list[int], decoding: Decoding, route: Route
    ) -> Episode:
        row, tokens = source.rows[group.row], TokenLog()
        tokens.add_given(prompt)
        try:
            ending = await self._generator.reply(
                tokens, decoding, route, f"{self._seed}/{source.evaluation}/{group}/{sample}"
            )
        except PeerError as error:
            return Episode(
                group,
                sample,
                [tokens.freeze()],
                row.messages,
                "error",
                None,
                error=f"{row.where}: generation failed: {error}",
            )
        reply = tokens.token_ids[len(prompt) :]
        facts = row.for_rewards(source.task, self._chat.text(reply), reply, ending)
        verdict = await self._score(source, json.dumps(facts))
        episode = Episode(group, sample, [tokens.freeze()], facts["messages"], ending, None)
        if verdict.status == Verdict.ERROR:
            return dataclasses.replace(episode, error=f"{row.where}: {verdict.error}")
        return dataclasses.replace(
            episode,
            reward=verdict.reward,
            scores=dict(sorted(verdict.scores.items())),
            details_json=verdict.details_json,
        )

    async def _score(self, source: TaskRows, facts: str) -> Verdict:
        request = ScoreRequest(task=source.task.name, evaluation=source.evaluation, episode_json=facts)
        # The service keeps each grading's own limit. This allows for all that may be queued ahead.
        seconds = 600 + REWARD_CAPACITY * sum(reward.timeout_seconds for reward in source.task.rewards)
        errors = 0
        while True:
            try:
                async with self._rewards.lease(Route()) as link:
                    return await RewardStub(link.channel).Score(request, metadata=link.metadata, timeout=seconds)
            except PeerError as error:
                errors += not error.lost
                if errors == ATTEMPTS:
                    return Verdict(status=Verdict.ERROR, error=f"the reward service failed: {error}")


def with_advantages(group: Sequence[Episode]) -> list[Episode]:
    """A failed episode gets none, and does not move the others'."""
    rewards = [episode.reward for episode in group if not episode.failed]
    advantages = iter(grpo(torch.tensor(rewards, dtype=torch.float64)).tolist() if rewards else ())
    return [
        episode if episode.failed else dataclasses.replace(episode, advantage=next(advantages)) for episode in group
    ]
