"""An episode that KubeRL leads: a reply, then the tools' or the environment's answer, and so on."""

import asyncio
import functools

from kuberl import content
from kuberl.chat.calls import Call
from kuberl.chat.conversation import Conversation
from kuberl.chat.template import Chat, TemplateError
from kuberl.content import Part
from kuberl.data.rows import Row
from kuberl.data.tasks import LoadedTask
from kuberl.episodes import TOOL_ERROR, WRONG_ARGUMENTS, Ending, Message
from kuberl.images import ImageError
from kuberl.runner.sessions import Session, observed
from kuberl.runner.state import EpisodeError, EpisodeState, read_calls, tokenising
from kuberl.text import excerpt

MAX_CALLS = 32  # in one reply


async def run_turns(state: EpisodeState, chat: Chat, source: LoadedTask, row: Row, session: Session | None) -> Ending:
    """`session` is None for a task of one turn."""
    task = source.task
    continuation = None
    opening = (
        [await _observation(session.first_observation, chat, state)] if session and session.first_observation else []
    )
    observations = [*row.messages, *opening]
    shown = [*map(chat.guarded, row.messages), *(chat.guarded(message, observed=True) for message in opening)]
    in_order = bool(session and session.has_tools)
    if in_order and opening:  # TRL adds it to the prompt's last message
        parts = [*content.parts_of(row.messages[-1]), *content.parts_of(opening[0])]
        observations = [*row.messages[:-1], row.messages[-1] | content.joined(parts)]
        shown = [*shown[:-2], shown[-2] | {"content": shown[-2]["content"] + shown[-1]["content"]}]
    state.given = len(observations)
    begin = functools.partial(Conversation, chat, shown, source.tools, task.prefill or "")
    try:
        conversation = await tokenising(observations, begin)
        while ending := await state.reply(conversation, continuation):
            parsed, calls = await read_calls(conversation, state.turns, MAX_CALLS) if source.tools else ({}, [])
            made = {"tool_calls": parsed["tool_calls"]} if calls else {}
            state.messages += [*observations, {"role": "assistant", "content": conversation.reply, **made}]
            if calls:
                state.beside_calls[len(state.messages) - 1] = parsed["content"].strip()
                state.counted["tool_calls"] += len(calls)
            if session is None or not (calls or (task.environment and not session.has_tools)):
                return ending
            if not calls:
                outcome = await session.step(conversation.reply, state.messages)
                state.credit("environment", outcome)
                if outcome.done:
                    return ending
                observations = [await _observation(observed(outcome), chat, state)]
            if state.turns >= task.max_turns:
                return "max_turns"
            if calls:
                async with session.clock.running():
                    run = functools.partial(_result, chat, source, session, state)
                    # An environment's methods change its state, so they run in the order of the calls.
                    results = (
                        [await run(call) for call in calls] if in_order else await asyncio.gather(*map(run, calls))
                    )
                observations = [
                    {"role": "tool", "tool_call_id": call.id, "name": call.name, **content.joined(result)}
                    for call, result in zip(calls, results, strict=True)
                ]
            go_on = functools.partial(conversation.continuation, observations, parsed if calls else None)
            continuation = await tokenising([state.messages, observations], go_on)
    except TemplateError as error:
        raise EpisodeError(f"the chat template refuses the conversation: {error}") from None
    return "length"


async def _observation(parts: list[Part], chat: Chat, state: EpisodeState) -> Message:
    """What the environment gave, as the user's next message."""
    try:
        await state.take_images(chat, content.images_in(parts))
    except ImageError as error:
        raise EpisodeError(f"the environment's image {error}") from None
    return {"role": "user", **content.joined(parts)}


async def _result(chat: Chat, source: LoadedTask, session: Session, state: EpisodeState, call: Call) -> list[Part]:
    if call.problem or call.name not in source.output_limits:
        state.counted["malformed_calls"] += 1
        unknown = f"there is no tool {excerpt(call.name)}. The tools are: {', '.join(source.output_limits)}."
        return [f"{TOOL_ERROR} {call.problem or unknown}"]
    parts = await session.call_tool(call, state.messages)
    try:
        await state.take_images(chat, content.images_in(parts))
    except ImageError as error:  # as when the model has asked for a sliver of a picture
        parts = [f"{TOOL_ERROR} the image {error}"]
    if parts and isinstance(first := parts[0], str) and first.startswith(TOOL_ERROR):
        state.counted["malformed_calls" if first.startswith(WRONG_ARGUMENTS) else "tool_errors"] += 1
    texts = [part for part in parts if isinstance(part, str)]
    # The limit is on text. An image stays whole.
    most = max(source.output_limits[call.name] // max(len(texts), 1), 2)
    return await tokenising(
        texts, lambda: [chat.shortened(each, most) if isinstance(each, str) else each for each in parts]
    )
