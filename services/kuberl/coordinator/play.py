"""One attempt at one episode: what has been said and sampled, and what is left of its limits."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Iterator, Sequence

from kuberl.chat.conversation import Continuation, Conversation
from kuberl.coordinator.generation import Decoding, Generator
from kuberl.coordinator.router import Route
from kuberl.episodes import Ending, Message, TokenLog, TokenSequence
from kuberl.mesh.client import PeerError
from kuberl.v1.environment_pb2 import Outcome


class EpisodeError(Exception):
    """Something failed that the model did not cause, so the episode must not be scored."""


class Play:
    def __init__(self, generator: Generator, decoding: Decoding, route: Route, seed: str) -> None:
        self._generator, self._decoding, self._route, self._seed = generator, decoding, route, seed
        self._conversations: list[Conversation] = []
        self._used = 0  # tokens after the prompt
        self.turns = 0
        self.messages: list[Message] = []  # as rewards and the journal see them
        self.given = 0  # how many of those came before the first reply
        self.last_reply: list[int] = []
        self.reward: float | None = None  # from its environment or agent
        self.scores: dict[str, float] = {}

    async def reply(
        self, conversation: Conversation, continuation: Continuation | None = None, stop: Sequence[str] = ()
    ) -> Ending | None:
        """Shows the model the continuation, and samples its reply. None, with nothing changed, if there is no room."""
        limits, cost = self._decoding, continuation.cost if continuation else 0
        length = conversation.length_after(continuation) if continuation else len(conversation.tokens.token_ids)
        rooms = [limits.max_new_tokens]
        rooms += [limits.context - length] if limits.context else []
        rooms += [limits.max_response_tokens - self._used - cost] if limits.max_response_tokens else []
        if (room := min(rooms)) < 1:
            return None
        if continuation:
            conversation.go_on(continuation)
        else:
            self._conversations.append(conversation)
        seed = f"{self._seed}/turn {self.turns}" if self.turns else self._seed
        # Set aside now, since an agent may have several calls in flight.
        self.turns, self._used = self.turns + 1, self._used + cost + room
        decoding = dataclasses.replace(limits, max_new_tokens=room, stop=[*limits.stop, *stop])
        try:
            ending = await self._generator.reply(conversation.tokens, decoding, self._route, seed)
        except PeerError as error:
            raise EpisodeError(f"generation failed: {error}") from None
        # From here on it follows its own prefix, and not its group's.
        self._route, self.last_reply = dataclasses.replace(self._route), conversation.reply_ids
        self._used -= room - len(self.last_reply)
        return ending

    def credit(self, name: str, outcome: Outcome) -> None:
        if outcome.HasField("reward"):
            self.reward = self.scores[name] = (self.reward or 0.0) + outcome.reward
        self.scores |= {f"{name}/{key}": value for key, value in outcome.metrics.items()}

    def sequences(self) -> list[TokenSequence]:
        """At least one, so that even an episode that failed at once has a row in the journal."""
        frozen = [log.freeze() for conversation in self._conversations for log in conversation.logs]
        return [each for each in frozen if each.loss_mask.any()] or frozen[:1] or [TokenLog().freeze()]


class Clock:
    """Runs only while users' code has the episode, so neither a busy pool nor an outage can time it out."""

    def __init__(self, seconds: float) -> None:
        self._left, self._pauses = seconds, 0
        self._timeout: asyncio.Timeout | None = None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Raises TimeoutError when the time is used up."""
        async with asyncio.timeout(self._left) as self._timeout:
            try:
                yield
            finally:
                self._stop()
                self._timeout = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        self._stop()
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses and self._timeout and not self._timeout.expired():
                self._timeout.reschedule(asyncio.get_running_loop().time() + self._left)

    def _stop(self) -> None:
        if self._timeout and not self._timeout.expired() and (deadline := self._timeout.when()) is not None:
            self._left = deadline - asyncio.get_running_loop().time()
            self._timeout.reschedule(None)
