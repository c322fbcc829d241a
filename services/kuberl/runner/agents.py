"""An episode that a user's agent leads. Its calls become token sequences, joined where one extends another."""

import asyncio
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kuberl import images
from kuberl.chat import reasoning
from kuberl.chat.calls import ToolSchema
from kuberl.chat.conversation import Continuation, Conversation
from kuberl.chat.template import Chat
from kuberl.content import hashes_in
from kuberl.episodes import Ending, Message
from kuberl.images import Image, ImageError
from kuberl.runner.router import SuspectError
from kuberl.runner.sessions import Clock
from kuberl.runner.state import EpisodeError, EpisodeState, read_calls, tokenising
from kuberl.spec.tasks import Task


class LimitError(Exception):
    """The episode may make no more calls."""


@dataclass(frozen=True)
class Completion:
    message: Message  # in OpenAI's form
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


@dataclass
class _Thread:
    """A conversation that a later call may go on with."""

    conversation: Conversation
    tools: Sequence[ToolSchema]
    messages: list[Message]  # through our last reply, and with all our reasoning
    known: list[Any]  # `_comparable` of each, as the agent has it
    given: int  # how many of them came before our first


class AgentEpisode:
    def __init__(self, state: EpisodeState, chat: Chat, task: Task, clock: Clock) -> None:
        self._state = state
        self._chat = chat
        self._task = task
        self._clock = clock
        self._idle: list[_Thread] = []
        self._calls: set[asyncio.Task[Any]] = set()
        self._replies = itertools.count(1)
        self.ending: Ending = "stop"
        self.refused = False  # whether it has met a limit
        self.error: EpisodeError | SuspectError | None = None

    async def take_image(self, url: str) -> Image:
        """Raises ImageError."""
        if why := self._chat.why_text_only:
            raise ImageError(f"cannot be shown, since {why}")
        if not url.startswith("data:"):
            raise ImageError("must be a data URL, since the endpoint fetches nothing")

        def read() -> Image:
            data = images.from_encoded(url)
            # An agent sends its whole conversation with every call.
            return self._state.images.get(images.hash_of(data)) or images.checked(data)

        with self._clock.paused():
            image = await asyncio.to_thread(read)
            await self._state.take_images(self._chat, [image])
        return image

    async def complete(
        self, messages: list[Message], tools: Sequence[ToolSchema], stop: Sequence[str], *, parse: bool
    ) -> Completion:
        """Raises LimitError, TemplateError or EpisodeError."""
        state = self._state
        task = asyncio.current_task()
        self._check_turns()
        thread = self._thread_for(messages, tools)
        assert task
        self._calls.add(task)
        try:
            with self._clock.paused():
                conversation, continuation = await self._prompt(thread, messages, tools)
                ending = await state.reply(conversation, continuation, stop, self._task.max_turns)
                written = await self._written(conversation, stop, parse=parse and bool(tools)) if ending else {}
        except (EpisodeError, SuspectError) as error:
            self.error = error
            raise EpisodeError(str(error)) from None
        finally:
            self._calls.discard(task)
        if ending is None:
            self._check_turns()
            raise self._limit(
                "length", "the conversation has reached the model's context, or sampling.maxResponseTokens"
            )
        reply = _for_agent(written, conversation.in_reasoning)
        known = list(map(_comparable, [*messages, reply]))
        history = [*thread.messages, *messages[len(thread.messages) :]] if thread else messages
        state.given = thread.given if thread else len(messages)
        state.messages = [*history, written]
        self._idle.append(_Thread(conversation, tools, state.messages, known, state.given))
        self.ending = self.ending if self.refused else ending
        sampled = len(conversation.reply_ids)
        finish = "tool_calls" if "tool_calls" in reply else ending
        return Completion(reply, finish, len(conversation.tokens.token_ids) - sampled, sampled)

    async def _prompt(
        self, thread: _Thread | None, messages: list[Message], tools: Sequence[ToolSchema]
    ) -> tuple[Conversation, Continuation | None]:
        chat = self._chat
        if thread is None:
            prefill = "" if self._state.turns else self._task.prefill or ""
            begun = await tokenising(
                [messages, tools], lambda: Conversation(chat, list(map(chat.guarded, messages)), tools, prefill)
            )
            return begun, None
        # Taken before the wait, so that no other call continues it meanwhile.
        self._idle.remove(thread)
        added = messages[len(thread.known) :]
        parsed = thread.messages[-1] if "tool_calls" in thread.messages[-1] else None
        try:
            continuation = await tokenising([messages, tools], lambda: thread.conversation.continuation(added, parsed))
        except BaseException:
            self._idle.append(thread)
            raise
        return thread.conversation, continuation

    async def close(self) -> None:
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)

    def _check_turns(self) -> None:
        if self._state.turns >= self._task.max_turns:
            raise self._limit("max_turns", f"the episode has had its {self._task.max_turns} turns (maxTurns)")

    def _limit(self, ending: Ending, message: str) -> LimitError:
        self.ending = ending
        self.refused = True
        return LimitError(message)

    def _thread_for(self, messages: list[Message], tools: Sequence[ToolSchema]) -> _Thread | None:
        sent = list(map(_comparable, messages))
        fitting = [
            thread
            for thread in self._idle
            if thread.tools == tools and len(thread.known) < len(sent) and sent[: len(thread.known)] == thread.known
        ]
        return max(fitting, key=lambda thread: len(thread.known), default=None)

    async def _written(self, conversation: Conversation, stop: Sequence[str], *, parse: bool) -> Message:
        """The reply as rewards and the journal see it, with its reasoning in the content."""
        if parse:
            parsed, calls = await read_calls(conversation, next(self._replies))
            self._state.counted.update(tool_calls=len(calls), malformed_calls=sum(bool(call.problem) for call in calls))
            # A malformed call comes back as the text that it is.
            if calls and not any(call.problem for call in calls):
                return parsed | {"content": parsed["content"].strip()}
        text = conversation.reply
        return {
            "role": "assistant",
            "content": text[: min((text.find(each) for each in stop if each in text), default=None)],
        }


def _for_agent(written: Message, in_reasoning: bool) -> Message:
    """With the reasoning in a field of its own, as inference servers give it."""
    parts = reasoning.split(written["content"], in_reasoning)
    content = parts.answer.lstrip("\n") if parts.finished else parts.answer
    reply = written | {"content": (content.strip() or None) if "tool_calls" in written else content}
    return reply | ({"reasoning_content": parts.reasoning.strip()} if parts.reasoning.strip() else {})


def _comparable(message: Message) -> Any:
    """The parts of a message that an agent's client library does not change. Many leave out the reasoning."""
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    content = (message["content"] or "").strip()
    return message["role"], content, hashes_in([message]), [(name, json.loads(arguments)) for name, arguments in calls]
