"""An episode that the coordinator leads: a reply, then the tools' or the environment's answer, and so on."""

import asyncio

from kuberl.chat.calls import Call, call_ids
from kuberl.chat.conversation import Conversation
from kuberl.chat.template import Chat, TemplateError
from kuberl.coordinator.play import EpisodeError, Play
from kuberl.coordinator.sessions import Session
from kuberl.data.rows import Row
from kuberl.data.tasks import TaskRows
from kuberl.episodes import Ending, Message
from kuberl.text import excerpt

MAX_CALLS = 32  # in one reply


async def play_turns(play: Play, chat: Chat, source: TaskRows, row: Row, session: Session | None) -> Ending:
    """`session` is None for a task of one turn."""
    task, continuation = source.task, None
    opening = [{"role": "user", "content": session.first_observation}] if session and session.first_observation else []
    observations, play.given = [*row.messages, *opening], len(row.messages) + len(opening)
    try:
        shown = [*map(chat.guarded, row.messages), *(chat.guarded(message, observed=True) for message in opening)]
        conversation = Conversation(chat, shown, source.tools, task.prefill or "")
        while ending := await play.reply(conversation, continuation):
            calls = chat.parser(conversation.raw_reply)[1][:MAX_CALLS] if task.tools else []
            ids = call_ids(play.turns, len(calls))
            made = {"tool_calls": list(map(Call.in_openai_form, calls, ids))} if calls else {}
            play.messages += [*observations, {"role": "assistant", "content": conversation.reply, **made}]
            if session is None or not (calls or task.environment):
                return ending
            if not calls:
                outcome = await session.step(conversation.reply, play.messages)
                play.credit("environment", outcome)
                if outcome.done:
                    return ending
                observations = [{"role": "user", "content": outcome.observation}]
            if play.turns >= task.max_turns:
                return "max_turns"
            if calls:
                async with session.clock.running():
                    results = await asyncio.gather(
                        *(_result(call, chat, source, session, play.messages) for call in calls)
                    )
                observations = [
                    {"role": "tool", "tool_call_id": call_id, "name": call.name, "content": result}
                    for call, call_id, result in zip(calls, ids, results, strict=True)
                ]
            continuation = conversation.continuation(observations)
    except TemplateError as error:
        raise EpisodeError(f"the chat template refuses the conversation: {error}") from None
    return "length"


async def _result(call: Call, chat: Chat, source: TaskRows, session: Session, messages: list[Message]) -> str:
    if call.problem:
        return f"Error: {call.problem}"
    if call.name not in source.output_limits:
        return f"Error: there is no tool {excerpt(call.name)}. The tools are: {', '.join(source.output_limits)}."
    return chat.shortened(await session.call_tool(call, messages), source.output_limits[call.name])
