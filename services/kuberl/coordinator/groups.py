"""Running a group of episodes, each on its own: play, score, and start over if a service is lost."""

import asyncio
import dataclasses
import json
import logging
import math
from collections.abc import Mapping
from contextlib import AsyncExitStack

import grpc
import xxhash

from kuberl.chat.template import Chat
from kuberl.coordinator.agents import AgentEpisode
from kuberl.coordinator.endpoint import Endpoint
from kuberl.coordinator.generation import ATTEMPTS, Decoding, Generator
from kuberl.coordinator.play import EpisodeError, Play
from kuberl.coordinator.router import Route, Router
from kuberl.coordinator.sessions import Session
from kuberl.coordinator.shaping import with_overlong_penalty
from kuberl.coordinator.timesheet import Timesheet
from kuberl.coordinator.turns import play_turns
from kuberl.data.rows import Row
from kuberl.data.tasks import TaskRows
from kuberl.episodes import Ending, Episode, GroupId
from kuberl.executions import sandbox_folder
from kuberl.mesh.client import PeerError
from kuberl.spec.job import JobSpec
from kuberl.spec.tasks import Task
from kuberl.telemetry import logs
from kuberl.v1.environment_pb2 import OpenSession
from kuberl.v1.reward_pb2 import ScoreRequest, Verdict
from kuberl.v1.reward_pb2_grpc import RewardStub
from kuberl.v1.sandbox_pb2 import SandboxPlace

log = logging.getLogger(__name__)

# Calls in flight to one reward replica.
REWARD_CAPACITY = 64
# How often an episode starts over for a lost service, in case it is what kills it; and for an error in users' code.
LOSSES, ERRORS = 5, 1


class GroupRunner:
    def __init__(
        self, spec: JobSpec, chat: Chat, routers: Mapping[str, Router], endpoint: Endpoint, sheet: Timesheet
    ) -> None:
        self._sheet, self._sandbox = sheet, spec.sandbox_in_use
        self.last_step = 1
        self._spec, self._chat, self._routers, self._endpoint = spec, chat, routers, endpoint
        self._generator = Generator(routers["rollout"], chat)

    async def run(
        self, source: TaskRows, group: GroupId, size: int, decoding: Decoding, min_version: int
    ) -> list[Episode]:
        route = Route(min_version)

        async def one(sample: int) -> Episode:
            logs.EPISODE.set(f"{group}/{sample}")
            if (episode := await self._episode(source, group, sample, decoding, route)).failed:
                log.warning("failed: %s", episode.error)
            return episode

        return await asyncio.gather(*map(one, range(size)))

    async def _episode(
        self, source: TaskRows, group: GroupId, sample: int, decoding: Decoding, route: Route
    ) -> Episode:
        row, seed = source.rows[group.row], f"{self._spec.training.seed}/{source.evaluation}/{group}"
        losses = errors = 0
        while True:
            # After an error the model says the same again. Else a reply that the user's code fails on would vanish.
            play = Play(
                self._generator, decoding, route, f"{seed}/{sample}" + f"/again {losses}" * bool(losses), self._sheet
            )
            try:
                ending, verdict = await self._attempt(play, source, row, seed)
                played = Episode(group, sample, play.sequences(), play.messages, ending, None)
                return self._shaped(_scored(played, play, verdict, source.task, row), play, source)
            except (PeerError, EpisodeError) as error:
                lost = isinstance(error, PeerError) and (error.lost or error.code is grpc.StatusCode.NOT_FOUND)
                losses, errors = losses + lost, errors + (not lost)
                if losses > LOSSES or errors > ERRORS:
                    messages = play.messages or row.messages
                    return Episode(
                        group, sample, play.sequences(), messages, "error", None, error=f"{row.where}: {error}"
                    )
                log.info("starts over: %s", error)

    def _shaped(self, episode: Episode, play: Play, source: TaskRows) -> Episode:
        sampling, buffer = self._spec.sampling, None if source.evaluation else self._spec.algorithm.overlong_buffer
        longest = sampling.longest_response
        longest = longest if source.task.interacts else min(longest, sampling.max_new_tokens)
        return with_overlong_penalty(episode, play.used, longest, buffer)

    async def _attempt(self, play: Play, source: TaskRows, row: Row, seed: str) -> tuple[Ending, Verdict]:
        task, sandbox, place = source.task, self._sandbox, None
        async with AsyncExitStack() as held:
            # It lasts through the scoring, so that a reward can look at what the tools left there.
            if sandbox and (task.runs_code or task.has_user_code):
                with play.during("environment"):
                    link = await held.enter_async_context(self._routers["sandbox"].lease(Route()))
                    place = await held.enter_async_context(sandbox_folder(link, sandbox.limits))
            if not task.interacts:
                ending = await play_turns(play, self._chat, source, row, None)
            else:
                facts, number = json.dumps(row.for_user_code()), xxhash.xxh32_intdigest(seed.encode()) >> 1
                request = OpenSession(task=source.place, row_json=facts, seed=number, sandbox=place)
                with play.during("environment"):
                    async with Session.open(self._routers["environment"], request, task.timeout_seconds) as session:
                        ending = await self._interact(play, source, row, session)
            if not play.messages:
                raise EpisodeError(f"it ended ({ending}) before the model had replied once")
            with play.during("reward"):
                return ending, await self._score(play, source, row, ending, place)

    async def _interact(self, play: Play, source: TaskRows, row: Row, session: Session) -> Ending:
        try:
            if source.task.agent:
                return await self._play_agent(play, source, session)
            return await play_turns(play, self._chat, source, row, session)
        except TimeoutError:
            return "timeout"

    async def _play_agent(self, play: Play, source: TaskRows, session: Session) -> Ending:
        episode = AgentEpisode(play, self._chat, source.task, session.clock)
        try:
            with self._endpoint.key_for(episode) as key:
                play.credit("agent", await session.run_agent(self._endpoint.url, key))
        except EpisodeError:
            # Most agents do not catch the refusal that a limit brings, and that is no fault of theirs.
            if not (episode.refused or episode.error):
                raise
        finally:
            await episode.close()
        if episode.error:
            raise episode.error
        return episode.ending

    async def _score(
        self, play: Play, source: TaskRows, row: Row, ending: Ending, place: SandboxPlace | None
    ) -> Verdict:
        task = source.task
        if not task.rewards:
            return Verdict(
                status=Verdict.NONE_APPLIED, error="no reward applied: the agent returned None", details_json="{}"
            )
        token_ids = play.last_reply if any(reward.python for reward in task.rewards) else []  # no other kind asks
        facts = row.for_rewards(task, self._chat.text(play.last_reply), token_ids, ending, play.messages, play.given)
        facts |= {"steps_done": play.min_version, "steps": self.last_step}
        request = ScoreRequest(
            task=task.name, evaluation=source.evaluation, episode_json=json.dumps(facts), sandbox=place
        )
        # The service keeps each grading's own limit. This allows for all that may be queued ahead.
        seconds, errors = 3600 + REWARD_CAPACITY * sum(reward.seconds for reward in task.rewards), 0
        while True:
            try:
                async with self._routers["reward"].lease(Route()) as link:
                    verdict: Verdict = await RewardStub(link.channel).Score(
                        request, metadata=link.metadata, timeout=seconds
                    )
                break
            except PeerError as error:
                errors += not error.lost
                if errors == ATTEMPTS:
                    return Verdict(status=Verdict.ERROR, error=f"the reward service failed: {error}")
        if verdict.status == Verdict.SANDBOX_LOST:
            raise PeerError(grpc.StatusCode.UNAVAILABLE, verdict.error)
        return verdict


def _scored(episode: Episode, play: Play, verdict: Verdict, task: Task, row: Row) -> Episode:
    # A limit that cut an episode short may have kept its environment or agent from giving any reward. That is 0.
    cut_short = task.interacts and episode.ending != "stop"
    unscored = verdict.status == Verdict.NONE_APPLIED and play.reward is None and not cut_short
    if verdict.status == Verdict.ERROR or unscored:
        return dataclasses.replace(episode, error=f"{row.where}: {verdict.error}")
    if not math.isfinite(reward := verdict.reward + (play.reward or 0.0)):
        return dataclasses.replace(episode, error=f"{row.where}: the sum of the rewards is not finite")
    scores = dict(sorted({**verdict.scores, **play.scores}.items()))
    return dataclasses.replace(episode, reward=reward, scores=scores, details_json=verdict.details_json)
