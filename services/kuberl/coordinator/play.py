"""One attempt at one episode: what has been said and sampled, and what is left of its limits."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence

from kuberl.chat.conversation import Continuation, Conversation
from kuberl.coordinator.generation import Decoding, Generator
from kuberl.coordinator.router import Route
from kuberl.coordinator.timesheet import Timesheet
from kuberl.episodes import Ending, Message
from kuberl.errors import SupersededError
from kuberl.mesh.client import PeerError
from kuberl.mesh.waiting import Changes
from kuberl.samples import Sample, SampleBuilder
from kuberl.v1.environment_pb2 import Outcome

_TICK = 0.1


class EpisodeError(Exception):
    """Something failed that the model did not cause, so the episode must not be scored."""


class Play:
    def __init__(self, generator: Generator, decoding: Decoding, route: Route, seed: str, sheet: Timesheet) -> None:
        self.during = functools.partial(sheet.during, list[str]())
        self._generator, self._decoding, self._route, self._seed = generator, decoding, route, seed
        self._conversations: list[Conversation] = []
        self.used = 0  # tokens after the prompt
        self._numbers, self._in_flight, self._changes = itertools.count(), 0, Changes()
        self.turns, self.min_version = 0, route.min_version
        self.messages: list[Message] = []  # as rewards and the journal see them
        self.given = 0  # how many of those came before the first reply
        self.last_reply: list[int] = []
        self.reward: float | None = None  # from its environment or agent
        self.scores: dict[str, float] = {}

    async def reply(
        self,
        conversation: Conversation,
        continuation: Continuation | None = None,
        stop: Sequence[str] = (),
        max_turns: float = math.inf,
    ) -> Ending | None:
        """Shows the model the continuation, and samples its reply. None, with nothing changed, if there is no room."""
        limits, cost = self._decoding, continuation.cost if continuation else 0
        length = conversation.length_after(continuation) if continuation else len(conversation.tokens.token_ids)
        room = min(limits.max_new_tokens, limits.context - length if limits.context else limits.max_new_tokens)
        if most := limits.max_response_tokens:
            # An agent's calls in flight have set aside more than they may come to use.
            await self._changes.until(lambda: not self._in_flight or most - self.used - cost >= room, None)
            room = min(room, most - self.used - cost)
        if room < 1 or self.turns >= max_turns:
            return None
        if continuation:
            conversation.go_on(continuation)
        else:
            self._conversations.append(conversation)
        seed = f"{self._seed}/turn {number}" if (number := next(self._numbers)) else self._seed
        # Set aside now, since an agent may have several calls in flight.
        self.turns, self.used = self.turns + 1, self.used + cost + room
        decoding = dataclasses.replace(limits, max_new_tokens=room, stop=[*limits.stop, *stop])
        self._in_flight += 1
        try:
            with self.during("generation"):
                ending = await self._generator.reply(conversation.tokens, decoding, self._route, seed)
        except PeerError as error:
            raise EpisodeError(f"generation failed: {error}") from None
        except asyncio.CancelledError:
            conversation.take_back()
            self.turns, self.used = self.turns - 1, self.used - cost
            raise
        finally:
            self._in_flight, self.used = self._in_flight - 1, self.used - room + len(conversation.reply_ids)
            self._changes.notify()
        # From here on it follows its own prefix, and not its group's.
        self._route, self.last_reply = dataclasses.replace(self._route), conversation.reply_ids
        return ending

    def credit(self, name: str, outcome: Outcome) -> None:
        if outcome.HasField("reward"):
            self.reward = self.scores[name] = (self.reward or 0.0) + outcome.reward
        self.scores |= {f"{name}/{key}": value for key, value in outcome.metrics.items()}

    def sequences(self) -> list[Sample]:
        """At least one, so that even an episode that failed at once has a row in the journal."""
        frozen = [log.build() for conversation in self._conversations for log in conversation.logs]
        return [each for each in frozen if each.loss_mask.any()] or frozen[:1] or [SampleBuilder().build()]


class Clock:
    """Runs only while users' code has the episode, so neither a busy service nor an outage can time it out."""

    def __init__(self, seconds: float, delay: Callable[[], Awaitable[float]]) -> None:
        """`delay` says for how much of that time the episode was only held up by others."""
        self._seconds, self._delay = seconds, delay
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
