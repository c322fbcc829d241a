"""An episode that a user's agent leads. Its calls become token sequences, joined where one extends another."""

import asyncio
import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from kuberl import content, images
from kuberl.apis.common import ApiError, ImageUrl, Reply, Request
from kuberl.apis.messages import Thread
from kuberl.apis.responses import Stored
from kuberl.chat import reasoning
from kuberl.chat.calls import Call, ToolSchema
from kuberl.chat.conversation import Continuation, Conversation
from kuberl.chat.template import Chat, TemplateError
from kuberl.episodes import Ending, Message
from kuberl.errors import InputError
from kuberl.images import Image, ImageError
from kuberl.runner.router import SuspectError
from kuberl.runner.sessions import Clock
from kuberl.runner.state import EpisodeError, EpisodeState, read_calls, tokenising
from kuberl.runner.streams import Listener, Stream
from kuberl.spec.tasks import Task

# Waiting for the model never times an episode out, so untrained calls need a limit too.
UNTRAINED_CALLS_PER_TURN = 10


@dataclass
class _Branch:
    """A conversation that a later call may go on with."""

    conversation: Conversation
    tools: dict[str, ToolSchema]  # by name, since clients reorder them
    messages: list[Message]  # through our last reply, and with all our reasoning
    known: list[Any]  # `_comparable` of each, as the agent has it
    given: int  # how many of them came before our first


@dataclass
class _Side:
    """An episode's trained calls, or its untrained ones. Neither continues the other's sequences."""

    state: EpisodeState
    max_turns: int
    limit: str  # in words
    prefill: str = ""
    idle: list[_Branch] = field(default_factory=list)
    refusal: Ending | None = None  # the limit that it has met

    def branch_for(self, messages: list[Message], tools: Sequence[ToolSchema]) -> _Branch | None:
        sent = list(map(_comparable, messages))
        fitting = [
            branch
            for branch in self.idle
            if len(branch.known) < len(sent) and sent[: len(branch.known)] == branch.known
            if branch.tools == _by_name(tools)
        ]
        return max(fitting, key=lambda branch: len(branch.known), default=None)


class AgentEpisode:
    """Its calls raise ApiError."""

    def __init__(self, state: EpisodeState, chat: Chat, task: Task, clock: Clock) -> None:
        self.state = state
        self._chat = chat
        self._clock = clock
        untrained = UNTRAINED_CALLS_PER_TURN * task.max_turns
        self._trained = _Side(state, task.max_turns, f"{task.max_turns} turns (maxTurns)", task.prefill or "")
        self._untrained = _Side(state.untrained(), untrained, f"{untrained} untrained calls, which maxTurns bounds")
        self._calls: set[asyncio.Task[Any]] = set()
        self._replies = itertools.count(1)
        # What the APIs let a call refer to.
        self.responses = Stored()
        self.threads: dict[str, Thread] = {}
        self.ending: Ending = "stop"
        self.error: EpisodeError | SuspectError | None = None

    @property
    def limit_met(self) -> Ending | None:
        """It explains a crash of the agent. Most crash when a call is refused, and some when a reply is cut."""
        return self._trained.refusal or self._untrained.refusal or (self.ending if self.ending == "length" else None)

    async def complete(self, request: Request, listener: Listener | None = None, *, trained: bool) -> Reply:
        side = self._trained if trained else self._untrained
        reads_calls = request.reads_calls and bool(request.tools)
        with self._calling():
            messages = [await self._with_images(message) for message in request.messages]
            self._check_turns(side)
            # Taken before the next wait, so that no other call continues it meanwhile.
            if branch := side.branch_for(messages, request.tools):
                side.idle.remove(branch)
            try:
                conversation, continuation = await self._prompt(side, branch, messages, request.tools)
            except BaseException:
                side.idle += [branch] if branch else []
                raise
            stream = Stream(conversation, request.stop, reads_calls, listener) if listener else None
            update = stream.update if stream else None
            ending = await side.state.reply(conversation, continuation, request.stop, side.max_turns, update)
            if ending is None:
                self._check_turns(side)
                problem = "the conversation has reached the model's context, or sampling.maxResponseTokens"
                raise self._limit(side, "length", problem)
            written, reply = await self._read(side.state, conversation, request.stop, ending, reads_calls=reads_calls)
        reply = stream.finish(reply) if stream else reply
        received = written | {"content": reply.text}
        history = [*branch.messages, *messages[len(branch.messages) :]] if branch else messages
        side.state.given = branch.given if branch else len(messages)
        side.state.messages = [*history, written]
        known = list(map(_comparable, [*messages, received]))
        side.idle.append(_Branch(conversation, _by_name(request.tools), side.state.messages, known, side.state.given))
        self._untrained.refusal = None  # the agent has gone on
        if trained:
            self.ending = side.refusal or ending
        return reply

    async def count(self, request: Request, *, trained: bool) -> int:
        """The tokens that the model would be shown."""
        side = self._trained if trained else self._untrained
        with self._calling():
            messages = [await self._with_images(message) for message in request.messages]
            branch = side.branch_for(messages, request.tools)
            conversation, continuation = await self._prompt(side, branch, messages, request.tools)
        return conversation.length_after(continuation) if continuation else len(conversation.tokens.token_ids)

    async def close(self) -> None:
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        try:
            with self._clock.paused():
                yield
        except (TemplateError, InputError) as error:
            raise ApiError(f"the chat template refuses this: {error}") from None
        except (EpisodeError, SuspectError) as error:
            self.error = error
            raise ApiError(str(error), "generation_failed", 424) from None
        finally:
            self._calls.discard(task)

    async def _with_images(self, message: Message) -> Message:
        parts = [
            await self._image(part, message["role"]) if isinstance(part, ImageUrl) else part
            for part in message["content"]
        ]
        return message | content.joined(parts)

    async def _image(self, given: ImageUrl, role: str) -> Image:
        def read() -> Image:
            data = images.from_encoded(given.url)
            # An agent sends its whole conversation with every call.
            return self.state.images.get(images.hash_of(data)) or images.checked(data)

        try:
            if role == "assistant":
                raise ImageError("is in the assistant's turn, and a model writes only text")
            if why := self._chat.why_text_only:
                raise ImageError(f"cannot be shown, since {why}")
            if not given.url.startswith("data:"):
                raise ImageError("must be a data URL, since the endpoint fetches nothing")
            image = await asyncio.to_thread(read)
            await self.state.take_images(self._chat, [image])
        except ImageError as error:
            raise ApiError(f"{given.place}: the image {error}") from None
        return image

    async def _prompt(
        self, side: _Side, branch: _Branch | None, messages: list[Message], tools: Sequence[ToolSchema]
    ) -> tuple[Conversation, Continuation | None]:
        chat = self._chat
        if branch is None:
            prefill = "" if side.state.turns else side.prefill
            begun = await tokenising(
                [messages, tools], lambda: Conversation(chat, list(map(chat.guarded, messages)), tools, prefill)
            )
            return begun, None
        conversation = branch.conversation
        added = messages[len(branch.known) :]
        parsed = branch.messages[-1] if "tool_calls" in branch.messages[-1] else None
        return conversation, await tokenising([messages, tools], lambda: conversation.continuation(added, parsed))

    async def _read(
        self, state: EpisodeState, conversation: Conversation, stop: Sequence[str], ending: Ending, *, reads_calls: bool
    ) -> tuple[Message, Reply]:
        """The reply as rewards and the journal see it, with its reasoning in the content, and as the agent does."""
        text = conversation.reply
        stop_string = min((each for each in stop if each in text), key=text.find, default=None)
        written: Message = {"role": "assistant", "content": text.partition(stop_string)[0] if stop_string else text}
        calls: list[Call] = []
        if reads_calls:
            parsed, found = await read_calls(conversation, next(self._replies))
            state.counted.update(tool_calls=len(found), malformed_calls=sum(bool(call.problem) for call in found))
            # A malformed call comes back as the text that it is.
            if found and not any(call.problem for call in found):
                written, calls = parsed | {"content": parsed["content"].strip()}, found
        parts = reasoning.split(written["content"], conversation.in_reasoning)
        answer = parts.answer.strip() if calls else parts.answer.lstrip("\n") if parts.finished else parts.answer
        thought = parts.reasoning.strip()
        sampled = len(conversation.reply_ids)
        thinking = min(len(await tokenising(thought, lambda: self._chat.encode(thought))), sampled)
        shown = len(conversation.tokens.token_ids) - sampled
        return written, Reply(thought, answer, calls, ending == "length", stop_string, shown, sampled, thinking)

    def _check_turns(self, side: _Side) -> None:
        if side.state.turns >= side.max_turns:
            raise self._limit(side, "max_turns", f"the episode has had its {side.limit}")

    def _limit(self, side: _Side, ending: Ending, message: str) -> ApiError:
        side.refusal = ending
        if side is self._trained:
            self.ending = ending
        return ApiError(message, "context_length_exceeded")


def _by_name(tools: Sequence[ToolSchema]) -> dict[str, ToolSchema]:
    return {tool["function"]["name"]: tool for tool in tools}


def _comparable(message: Message) -> Any:
    """The parts of a message that a client does not change. Many drop the reasoning, or move it into the content."""
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    text = reasoning.split(message["content"]).answer if message["role"] == "assistant" else message["content"]
    made = [(name, json.loads(arguments)) for name, arguments in calls]
    return message["role"], text.strip(), content.hashes_in([message]), made
