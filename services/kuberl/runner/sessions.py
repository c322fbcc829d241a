"""An episode's session on the environment service, for its tools, environment or agent."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from kuberl.chat.calls import Call
from kuberl.content import Part
from kuberl.episodes import Message
from kuberl.errors import SupersededError
from kuberl.mesh.client import Link, PeerError, calling
from kuberl.mesh.leases import holding
from kuberl.runner.router import Route, Router
from kuberl.runner.state import CrashError, EpisodeError, ServerOutageError
from kuberl.v1 import environment_pb2 as pb
from kuberl.v1.environment_pb2_grpc import EnvironmentStub
from kuberl.v1.lease_pb2 import Lease

_TICK = 0.1


def observed(outcome: pb.Outcome) -> list[Part]:
    parts: list[Part] = []
    start = 0
    for image, offset in zip(outcome.images, outcome.image_offsets, strict=True):
        parts += [outcome.observation[start:offset], image]
        start = offset
    return [part for part in (*parts, outcome.observation[start:]) if part != ""]


class Clock:
    """Runs only while users' code has the episode, so neither a busy service nor an outage can time it out."""

    def __init__(self, seconds: float, delay: Callable[[], Awaitable[float]]) -> None:
        """`delay` returns the seconds that the episode spent waiting for other episodes, which do not count."""
        self._seconds = seconds
        self._delay = delay
        self._used = self._excused = 0.0
        self._pauses = 0

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Raises TimeoutError when the time is used up."""
        async with asyncio.timeout(None) as timeout:
            watching = asyncio.create_task(self._watch(timeout))
            try:
                yield
            finally:
                watching.cancel()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    async def _watch(self, timeout: asyncio.Timeout) -> None:
        # By ticks, so that time in which this process itself stood still is not counted either.
        while True:
            await asyncio.sleep(_TICK)
            self._used += 0 if self._pauses else _TICK
            if self._used - self._excused >= self._seconds:
                # A service that does not answer is about to fail the call itself.
                with contextlib.suppress(PeerError, SupersededError):
                    self._excused = await self._delay()
                    if self._used - self._excused >= self._seconds:
                        return timeout.reschedule(0)


class Session:
    """Its calls raise PeerError if the service fails, EpisodeError if the user's code does, and TimeoutError."""

    def __init__(self, link: Link, lease: str, seconds: float) -> None:
        self._link = link
        self._lease = lease
        self._stub = EnvironmentStub(link.channel)
        self.clock = Clock(seconds, self._delay)
        self.first_observation: list[Part] = []
        self.has_tools = False  # whether its environment is one of TRL's, which takes no steps
        self.ungraded: dict[str, Any] = {}  # what stands for its rewards' results until `finish`

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, router: Router, route: Route, request: pb.OpenSession, seconds: float
    ) -> AsyncIterator["Session"]:
        async with router.lease(route) as link, holding(link, EnvironmentStub(link.channel).Renew) as lease:
            session = cls(link, lease.id, seconds)
            request.lease.CopyFrom(lease)
            try:
                # The reset has its own time limit. The model has not acted yet, so a slow reset is an error.
                async with Clock(max(seconds, 60), session._delay).running():
                    opened = await session._call(session._stub.Open, request)
            except TimeoutError:
                raise EpisodeError(f"the environment's reset took over {max(seconds, 60):g} s") from None
            session.first_observation = observed(opened)
            session.has_tools = opened.has_tools
            session.ungraded = json.loads(opened.graded_json or "{}")
            yield session

    async def step(self, reply: str, messages: Sequence[Message]) -> pb.Outcome:
        request = pb.StepRequest(lease=self._lease, reply=reply, messages_json=json.dumps(messages))
        async with self.clock.running():
            return await self._call(self._stub.Step, request)

    async def call_tool(self, call: Call, messages: Sequence[Message]) -> list[Part]:
        """Calls may run side by side, so the caller runs the clock."""
        request = pb.ToolRequest(
            lease=self._lease, name=call.name, arguments_json=call.arguments_json, messages_json=json.dumps(messages)
        )
        return observed(await self._call(self._stub.CallTool, request))

    async def run_agent(self, base_url: str, api_key: str) -> pb.Outcome:
        request = pb.AgentRequest(lease=self._lease, base_url=base_url, api_key=api_key)
        async with self.clock.running():
            return await self._call(self._stub.RunAgent, request)

    async def finish(self, facts: Mapping[str, Any], seconds: float) -> pb.Outcome:
        """Scoring has a time limit of its own. It is not the model's doing if that passes."""
        request = pb.FinishRequest(lease=self._lease, episode_json=json.dumps(facts))
        try:
            async with Clock(seconds, self._delay).running():
                return await self._call(self._stub.Finish, request)
        except TimeoutError:
            raise EpisodeError(f"scoring by the environment took over {seconds:g} s") from None

    async def _delay(self) -> float:
        with calling():
            return float(
                (await self._stub.GetDelay(Lease(id=self._lease), metadata=self._link.metadata, timeout=30)).seconds
            )

    async def _call(self, method: Any, request: Any) -> pb.Outcome:
        with calling():
            outcome: pb.Outcome = await method(request, metadata=self._link.metadata)
        if outcome.crashed:
            raise CrashError(outcome.error)
        if outcome.error:
            raise (ServerOutageError if outcome.outage else EpisodeError)(outcome.error)
        return outcome
