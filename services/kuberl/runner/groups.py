"""Running a group in this process. Each episode is sampled and scored on its own, and retried if a service is lost."""

import asyncio
import dataclasses
import functools
import json
import logging
import math
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

import grpc
import xxhash

from kuberl.chat.demonstration import demonstration
from kuberl.chat.template import Chat
from kuberl.data.rows import Row
from kuberl.data.tasks import LoadedTask, context_length
from kuberl.episodes import Ending, Episode
from kuberl.executions import sandbox_folder
from kuberl.images import Image, ImageError
from kuberl.mesh.client import PeerError
from kuberl.mesh.node import Node
from kuberl.runner.agents import AgentEpisode
from kuberl.runner.endpoint import Endpoint
from kuberl.runner.generation import ATTEMPTS, Decoding, Generator
from kuberl.runner.interface import GroupRequest, PhaseListener, Setup
from kuberl.runner.router import Losses, Route, Router, SuspectError
from kuberl.runner.sessions import Session
from kuberl.runner.state import (
    CrashError,
    EpisodeError,
    EpisodeState,
    PhaseCounts,
    ServerOutageError,
    in_tokeniser,
    tokenising,
)
from kuberl.runner.teaching import taught
from kuberl.runner.turns import run_turns
from kuberl.samples import Sample, SampleBuilder
from kuberl.spec.algorithm import OverlongBuffer
from kuberl.spec.tasks import Task
from kuberl.telemetry import logs
from kuberl.v1.coordinator_pb2 import Member
from kuberl.v1.environment_pb2 import OpenSession
from kuberl.v1.reward_pb2 import ScoreRequest, Verdict
from kuberl.v1.reward_pb2_grpc import RewardStub
from kuberl.v1.sandbox_pb2 import SandboxPlace

log = logging.getLogger(__name__)

# Calls in flight to one replica that does not state its own capacity.
CAPACITY = {"rollout": 256, "reward": 64, "sandbox": 4096}
# The pause before each retry after a lost service or server.
OUTAGE_PAUSES = (0, 1, 5, 20, 60)
# Retries after an error in users' code.
ERROR_RETRIES = 1


class GroupRunner:
    def __init__(self, node: Node, setup: Setup, chat: Chat, listener: PhaseListener, worker: int = 0) -> None:
        spec = self._spec = setup.spec
        self._placement = node.placement
        self._worker = worker
        self._tasks = setup.tasks
        self._chat = chat
        self._takes_images = not chat.why_text_only
        self._counts = PhaseCounts(listener)
        capacities = CAPACITY | {"environment": spec.environment.max_episodes}
        workers = max(spec.coordinator.workers, 1)
        self.routers = {role: Router(node, role, most, worker, workers) for role, most in capacities.items()}
        for teacher in spec.teachers():
            self.routers[f"teacher {teacher}"] = Router(node, "teacher", 1, worker, workers, str(teacher))
        self._excused: set[str] = set()  # the tasks whose agent has failed at a limit, which is logged once
        self.endpoint = Endpoint(spec.model.location)
        self._generator = Generator(self.routers["rollout"], chat)

    async def start(self) -> None:
        if any(source.task.agent for source in self._tasks.values()):
            port = self._placement.agent_port
            await self.endpoint.start(
                self._placement.host, port + self._worker if port else 0, self._placement.identity
            )

    async def close(self) -> None:
        await self.endpoint.close()

    async def follow(self, members: Sequence[Member]) -> None:
        for router in self.routers.values():
            await router.follow(members)

    def busy_replicas(self) -> set[str]:
        return self.routers["rollout"].busy()

    async def run(self, request: GroupRequest) -> list[Episode]:
        return await asyncio.gather(*self.episodes(request))

    def episodes(self, request: GroupRequest) -> list[Coroutine[None, None, Episode]]:
        """For a caller that wants each episode as soon as it ends."""
        source = self._tasks[request.place]
        row = request.row
        route = Route(request.min_version)
        to_teacher = Route(losses=route.losses)

        # Read once, for all the group's episodes.
        reading = functools.cache(lambda: asyncio.ensure_future(_read_images(row)))

        async def one(number: int) -> Episode:
            logs.EPISODE.set(f"{request.group}/{number}")
            try:
                images = await reading() if row.image_sources else {}
            except ImageError as error:
                episode = Episode(request.group, number, [SampleBuilder().build()], row.messages, "error", None)
                episode = dataclasses.replace(episode, error=f"{row.where}: {error}")
            else:
                if self._spec.algorithm.supervised and not source.evaluation:
                    return await self._demonstration(request, number, images)
                episode = await self._episode(source, request, number, route, to_teacher, images)
            if episode.failed and not episode.killed:
                log.warning("failed: %s", episode.error)
            return episode

        return list(map(one, request.numbers))

    async def _demonstration(self, request: GroupRequest, number: int, images: Mapping[str, Image]) -> Episode:
        row = request.row
        work = functools.partial(demonstration, self._chat, row.messages, row.tools)
        samples = await (in_tokeniser(work) if images else tokenising(row.messages, work))
        return Episode(request.group, number, samples, row.messages, "stop", None, images=_files(samples, images))

    async def _episode(
        self,
        source: LoadedTask,
        request: GroupRequest,
        number: int,
        route: Route,
        to_teacher: Route,
        images: Mapping[str, Image],
    ) -> Episode:
        row = request.row
        group_seed = f"{self._spec.training.seed}/{source.evaluation}/{request.group}"
        outages = errors = 0
        while True:
            # After an error, retry with the same seed, so that errors do not bias the data.
            seed = f"{group_seed}/{number}/again {outages}" if outages else f"{group_seed}/{number}"
            state = EpisodeState(self._generator, self._decoding(source), route, seed, self._counts)
            try:
                await state.take_images(self._chat, images.values())
                ending, verdict = await self._attempt(state, source, request, group_seed, route.losses)
                episode = _episode_of(state, request, number, ending)
                optional = bool(source.task.teacher) and (source.evaluation or self._spec.algorithm.distills)
                episode = _scored(episode, state, verdict, source.task, row, optional=optional)
                return await self._taught(self._shaped(episode, state, source), state, source.task, to_teacher)
            except SuspectError as role:
                episode = _episode_of(state, request, number, "error")
                return dataclasses.replace(episode, error=f"{row.where}: {role} replicas died", killed=str(role))
            except (PeerError, EpisodeError) as error:
                if isinstance(error, PeerError) and error.lost and error.role == "environment":
                    route.losses.note(error.role, error.replica)
                if isinstance(error, CrashError):
                    # A group's episodes are spread over workers, so those lost in one attempt count as one.
                    route.losses.note("environment", f"attempt {outages}")
                if is_outage := _is_outage(error):
                    outages += 1
                else:
                    errors += 1
                if outages > len(OUTAGE_PAUSES) or errors > ERROR_RETRIES:
                    episode = _episode_of(state, request, number, "error")
                    return dataclasses.replace(episode, error=f"{row.where}: {error}")
                log.info("starts over: %s", error)
            with state.during("environment"):
                await asyncio.sleep(OUTAGE_PAUSES[outages - 1] if is_outage else 0)

    async def _taught(self, episode: Episode, state: EpisodeState, task: Task, route: Route) -> Episode:
        if episode.failed or not task.teacher:
            return episode
        router = self.routers[f"teacher {task.teacher}"]
        with state.during("teacher"):
            samples = [await taught(router, each, state.images, route) for each in episode.sequences]
        return dataclasses.replace(episode, sequences=samples)

    def _decoding(self, source: LoadedTask) -> Decoding:
        sampling = self._spec.sampling
        evaluation = self._spec.evaluation if source.evaluation else None
        return Decoding(
            temperature=evaluation.temperature if evaluation else sampling.temperature,
            top_p=evaluation.top_p if evaluation else 1.0,
            max_new_tokens=sampling.max_new_tokens,
            stop=sampling.stop,
            max_response_tokens=sampling.max_response_tokens,
            context=context_length(self._spec, self._chat),
        )

    def _shaped(self, episode: Episode, state: EpisodeState, source: LoadedTask) -> Episode:
        sampling = self._spec.sampling
        buffer = None if source.evaluation else self._spec.algorithm.overlong_buffer
        longest = sampling.longest_response
        longest = longest if source.task.interacts else min(longest, sampling.max_new_tokens)
        return with_overlong_penalty(episode, state.used, longest, buffer)

    async def _attempt(
        self, state: EpisodeState, source: LoadedTask, request: GroupRequest, seed: str, losses: Losses
    ) -> tuple[Ending, Verdict]:
        task = source.task
        row = request.row
        sandbox = self._spec.sandbox_in_use
        place = None
        async with AsyncExitStack() as held:
            # It lasts through the scoring, so that a reward can look at what the tools left there.
            if sandbox and (task.runs_code or task.has_user_code):
                with state.during("environment"):
                    link = await held.enter_async_context(self.routers["sandbox"].lease(Route(losses=losses)))
                    place = await held.enter_async_context(sandbox_folder(link, sandbox.limits))
            if not task.interacts:
                ending = await run_turns(state, self._chat, source, row, None)
            else:
                facts = json.dumps(row.for_user_code())
                number = xxhash.xxh32_intdigest(seed.encode()) >> 1
                opening = OpenSession(task=source.place, row_json=facts, seed=number, sandbox=place)
                opening.images.extend(state.images_of(row.messages))
                opening.model_takes_images = self._takes_images
                with state.during("environment"):
                    router = self.routers["environment"]
                    async with Session.open(router, Route(losses=losses), opening, task.timeout_seconds) as session:
                        ending = await self._interact(state, source, request, session)
            if not state.messages:
                raise EpisodeError(f"it ended ({ending}) before the model had replied once")
            with state.during("reward"):
                return ending, await self._score(state, source, request, ending, place, losses)

    async def _interact(
        self, state: EpisodeState, source: LoadedTask, request: GroupRequest, session: Session
    ) -> Ending:
        state.graded = session.ungraded
        try:
            if source.task.agent:
                return await self._run_agent(state, source, session)
            ending = await run_turns(state, self._chat, source, request.row, session)
            if session.has_tools and state.messages:
                seconds = source.task.timeout_seconds + sum(reward.seconds for reward in source.task.rewards)
                outcome = await session.finish(self._facts(state, source, request, ending), seconds)
                state.credit("environment", outcome)
                state.graded = json.loads(outcome.graded_json)
            return ending
        except TimeoutError:
            return "timeout"

    async def _run_agent(self, state: EpisodeState, source: LoadedTask, session: Session) -> Ending:
        episode = AgentEpisode(state, self._chat, source.task, session.clock)
        try:
            with self.endpoint.key_for(episode) as key:
                state.credit("agent", await session.run_agent(self.endpoint.url, key))
        except EpisodeError as error:
            if not episode.error and (isinstance(error, ServerOutageError) or not episode.limit_met):
                raise
            if episode.limit_met and source.place not in self._excused:
                self._excused.add(source.place)
                log.warning("an agent failed at a limit; such episodes are scored as cut short. The first: %s", error)
            episode.ending = episode.limit_met or episode.ending
        finally:
            await episode.close()
        if episode.error:
            raise episode.error
        return episode.ending

    def _facts(self, state: EpisodeState, source: LoadedTask, asked: GroupRequest, ending: Ending) -> dict[str, Any]:
        """All that a reward may ask about the episode."""
        task = source.task
        token_ids = state.response_ids() if any(reward.python for reward in task.rewards) else []  # only they use ids
        completion = self._chat.text(state.last_reply, state.in_reasoning)
        facts = asked.row.for_rewards(
            task, completion, token_ids, ending, state.messages, state.given, state.in_reasoning
        )
        facts |= {"steps_done": asked.min_version, "steps": asked.last_step, "beside_calls": state.beside_calls}
        return facts | {"columns": sorted(source.columns)}

    async def _score(
        self,
        state: EpisodeState,
        source: LoadedTask,
        asked: GroupRequest,
        ending: Ending,
        place: SandboxPlace | None,
        losses: Losses,
    ) -> Verdict:
        task = source.task
        if not task.rewards:
            problem = f"no reward applied: the {'agent' if task.agent else 'environment'} gave none"
            return Verdict(status=Verdict.NONE_APPLIED, error=problem, details_json="{}")
        facts = self._facts(state, source, asked, ending) | {"graded": state.graded}
        request = ScoreRequest(
            task=task.name, evaluation=source.evaluation, episode_json=json.dumps(facts), sandbox=place
        )
        if any(reward.sees_images for reward in task.rewards):
            request.images.extend(state.images_of(state.messages))
        # The service keeps each grading's own limit. This allows for all that may be queued ahead.
        seconds = 3600 + CAPACITY["reward"] * sum(reward.seconds for reward in task.rewards)
        errors = 0
        while True:
            try:
                async with self.routers["reward"].lease(Route(losses=losses)) as link:
                    verdict: Verdict = await RewardStub(link.channel).Score(
                        request, metadata=link.metadata, timeout=seconds
                    )
                break
            except PeerError as error:
                if error.cut_off:
                    losses.note(error.role, error.replica)
                errors += not error.lost
                if errors == ATTEMPTS:
                    return Verdict(status=Verdict.ERROR, error=f"the reward service failed: {error}")
        if verdict.status == Verdict.SANDBOX_LOST:
            raise PeerError(grpc.StatusCode.UNAVAILABLE, verdict.error)
        state.counted["reward_timeouts"] += verdict.timeouts
        return verdict


def _is_outage(error: PeerError | EpisodeError) -> bool:
    if isinstance(error, PeerError):
        return error.lost or error.code is grpc.StatusCode.NOT_FOUND  # the lease has ended
    return isinstance(error, ServerOutageError)


def _episode_of(state: EpisodeState, request: GroupRequest, number: int, ending: Ending) -> Episode:
    messages = state.messages or request.row.messages
    counts = {"turns": state.turns, **+state.counted}
    samples = state.sequences()
    return Episode(
        request.group, number, samples, messages, ending, None, counts=counts, images=_files(samples, state.images)
    )


def _files(samples: Sequence[Sample], images: Mapping[str, Image]) -> dict[str, bytes]:
    # Each look at a message's bytes makes a copy, and a group's episodes should share one.
    return {name: _shared(images[name].data) for sample in samples for name in sample.media}


@functools.lru_cache(16)
def _shared(data: bytes) -> bytes:
    return data


async def _read_images(row: Row) -> dict[str, Image]:
    """A store that is away is waited for, as any other server is."""
    is_remote = any(isinstance(source, str) and "://" in source for source in row.image_sources.values())
    for pause in OUTAGE_PAUSES if is_remote else ():
        with suppress(ImageError):
            return await asyncio.to_thread(row.read_images)
        await asyncio.sleep(pause)
    return await asyncio.to_thread(row.read_images)


def with_overlong_penalty(episode: Episode, response: int, longest: int, buffer: OverlongBuffer | None) -> Episode:
    """DAPO's soft punishment (Yu et al., 2025), for a response of this many tokens."""
    if episode.reward is None or not (buffer and buffer.penalty):
        return episode
    length = min(buffer.length or max(longest // 5, 1), longest)
    penalty = min(0.0, (longest - length - response) / length * buffer.penalty)
    return dataclasses.replace(episode, reward=episode.reward + penalty, scores={**episode.scores, "overlong": penalty})


def _scored(
    episode: Episode, state: EpisodeState, verdict: Verdict, task: Task, row: Row, *, optional: bool
) -> Episode:
    """If a reward is `optional`, an episode with none has not failed."""
    # A limit that cut an episode short may have kept its environment or agent from giving any reward. That is 0.
    cut_short = task.interacts and episode.ending != "stop" and bool(task.rewards or task.environment or task.agent)
    unscored = verdict.status == Verdict.NONE_APPLIED and state.reward is None and not cut_short
    if unscored and optional:
        return episode
    if verdict.status == Verdict.ERROR or unscored:
        return dataclasses.replace(episode, error=f"{row.where}: {verdict.error}")
    if not math.isfinite(reward := verdict.reward + (state.reward or 0.0)):
        return dataclasses.replace(episode, error=f"{row.where}: the sum of the rewards is not finite")
    scores = dict(sorted({**verdict.scores, **state.scores}.items()))
    return dataclasses.replace(episode, reward=reward, scores=scores, details_json=verdict.details_json)
