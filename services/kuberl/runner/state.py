"""One attempt at one episode: what has been said and sampled, and what is left of its limits."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from kuberl import content
from kuberl.chat.calls import Call, with_ids
from kuberl.chat.conversation import Continuation, Conversation
from kuberl.chat.parsers import ParserError
from kuberl.chat.template import Chat
from kuberl.episodes import Ending, Message
from kuberl.images import Image, are_too_large
from kuberl.mesh.client import PeerError
from kuberl.mesh.waiting import Changes
from kuberl.runner.generation import Decoding, Generator
from kuberl.runner.interface import PhaseListener
from kuberl.runner.router import Route
from kuberl.samples import Sample, SampleBuilder
from kuberl.v1.environment_pb2 import Outcome

T = TypeVar("T")

# Up to this many characters take about ten milliseconds to tokenise.
_SHORT_TEXT = 20_000
# One thread, since tokenising takes over a hundred times the text's size in memory.
_TOKENISER = ThreadPoolExecutor(1, "tokeniser")


async def tokenising(text: object, work: Callable[[], T]) -> T:
    """Does `work`, which tokenises `text`. Long text goes to a thread, so that heartbeats are still answered."""
    return work() if len(str(text)) <= _SHORT_TEXT else await in_tokeniser(work)


async def in_tokeniser(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_TOKENISER.submit(work))


class EpisodeError(Exception):
    """Something failed that the model did not cause, so the episode must not be scored."""


class ServerOutageError(EpisodeError):
    """A server outside the job is away, so the episode is tried again later."""


class CrashError(ServerOutageError):
    """The process that ran the episode's code has died, perhaps of another episode's."""


async def read_calls(conversation: Conversation, number: int, most: int | None = None) -> tuple[Message, list[Call]]:
    """The episode's reply of this number as a message with `tool_calls`, and those calls."""
    try:
        text, found = await tokenising(conversation.reply, conversation.calls)
    except ParserError as error:
        raise EpisodeError(str(error)) from None
    calls = with_ids(found[:most], number)
    return {"role": "assistant", "content": text, "tool_calls": [call.in_openai_form() for call in calls]}, calls


class PhaseCounts:
    """How many open episodes are in each phase."""

    def __init__(self, listener: PhaseListener) -> None:
        self._listener = listener
        self._counts = Counter[str]()

    @contextlib.contextmanager
    def during(self, phases: list[str], phase: str) -> Iterator[None]:
        """`phases` are one episode's. The innermost counts, as when an agent waits for the model."""
        self._counts.subtract(phases[-1:])
        phases.append(phase)
        self._counts[phase] += 1
        self._listener(self._counts.copy())
        try:
            yield
        finally:
            self._counts[phases[-1]] -= 1
            phases.remove(phase)
            self._counts.update(phases[-1:])
            self._listener(self._counts.copy())


class EpisodeState:
    def __init__(self, generator: Generator, decoding: Decoding, route: Route, seed: str, counts: PhaseCounts) -> None:
        self._generator = generator
        self._decoding = decoding
        self._route = route
        self._seed = seed
        self._counts = counts
        self._phases: list[str] = []
        self._conversations: list[Conversation] = []
        self._numbers = itertools.count()
        self._in_flight = 0
        self._changes = Changes()
        self.turns = 0
        self.used = 0  # tokens after the prompt
        self.messages: list[Message] = []  # as rewards and the journal see them
        self.images: dict[str, Image] = {}  # by hash: the row's, and all that have come since
        self.given = 0  # how many of those came before the first reply
        self.last_reply: list[int] = []
        self.in_reasoning = False  # whether that began inside reasoning
        self.reward: float | None = None  # from its environment or agent
        self.scores: dict[str, float] = {}
        self.graded: dict[str, Any] = {}  # results of the rewards that ran beside its environment
        self.counted = Counter[str]()  # see episodes.COUNTED
        self.beside_calls: dict[int, str] = {}  # by a reply's place in `messages`: its text without its calls

    def untrained(self) -> "EpisodeState":
        """For the episode's replies that are not trained. They use up none of its turns or tokens."""
        decoding = dataclasses.replace(self._decoding, max_response_tokens=None)
        other = EpisodeState(self._generator, decoding, self._route, f"{self._seed}/untrained", self._counts)
        other._phases = self._phases
        other.images = self.images
        return other

    def during(self, phase: str) -> contextlib.AbstractContextManager[None]:
        return self._counts.during(self._phases, phase)

    async def take_images(self, chat: Chat, given: Iterable[Image]) -> None:
        """Raises ImageError if the model's processor refuses one."""
        for image in (each for each in given if each.hash not in self.images):
            # The processor remembers each size, so tokenising is quick afterwards.
            await in_tokeniser(functools.partial(chat.processor.text_for, image.width, image.height))
            self.images[image.hash] = image

    def images_of(self, messages: Sequence[Message]) -> list[Image]:
        return [self.images[name] for name in dict.fromkeys(content.hashes_in(messages))]

    async def reply(
        self,
        conversation: Conversation,
        continuation: Continuation | None = None,
        stop: Sequence[str] = (),
        max_turns: float = math.inf,
        listener: Callable[[], None] | None = None,
    ) -> Ending | None:
        """Shows the model the continuation, and samples its reply. None, with nothing changed, if there is no room."""
        limits = self._decoding
        cost = continuation.cost if continuation else 0
        length = conversation.length_after(continuation) if continuation else len(conversation.tokens.token_ids)
        room = min(limits.max_new_tokens, limits.context - length if limits.context else limits.max_new_tokens)
        if most := limits.max_response_tokens:
            # An agent's other calls have reserved tokens that they may not use, so wait for them.
            await self._changes.until(lambda: not self._in_flight or most - self.used - cost >= room, None)
            room = min(room, most - self.used - cost)
        shown = [*(continuation.images if continuation else ())]
        shown += conversation.tokens.images if not continuation or continuation.extends else ()
        if room < 1 or self.turns >= max_turns or are_too_large(self.images[name] for name, _ in shown):
            return None
        if continuation:
            conversation.go_on(continuation)
        else:
            self._conversations.append(conversation)
        seed = f"{self._seed}/turn {number}" if (number := next(self._numbers)) else self._seed
        # Reserve the tokens now, since an agent may have several calls in flight.
        self.turns += 1
        self.used += cost + room
        decoding = dataclasses.replace(limits, max_new_tokens=room, stop=[*limits.stop, *stop], listener=listener)
        self._in_flight += 1
        try:
            with self.during("generation"):
                ending = await self._generator.reply(conversation.tokens, self.images, decoding, self._route, seed)
        except PeerError as error:
            raise EpisodeError(f"generation failed: {error}") from None
        except asyncio.CancelledError:
            conversation.take_back()
            self.turns -= 1
            self.used -= cost
            raise
        finally:
            self._in_flight -= 1
            self.used += len(conversation.reply_ids) - room
            self._changes.notify()
        # Later turns share a prefix with this episode alone, so it gets its own copy of the route.
        self._route = dataclasses.replace(self._route)
        self.last_reply = conversation.reply_ids
        self.in_reasoning = conversation.in_reasoning
        return ending

    def credit(self, name: str, outcome: Outcome) -> None:
        if outcome.HasField("reward"):
            self.reward = self.scores[name] = (self.reward or 0.0) + outcome.reward
        self.scores |= {f"{name}/{key}": value for key, value in outcome.metrics.items()}

    def response_ids(self) -> list[int]:
        """All tokens from the first reply on."""
        built = (each for each in self.sequences() if each.trained_tokens)
        return [token for each in built for token in each.token_ids[each.loss_mask.argmax() :].tolist()]

    def sequences(self) -> list[Sample]:
        """At least one, so that even an episode that failed at once has a row in the journal."""
        built = [each.build() for conversation in self._conversations for each in conversation.samples]
        return [each for each in built if each.trained_tokens] or built[:1] or [SampleBuilder().build()]
