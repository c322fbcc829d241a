"""A finished conversation as token sequences in which the assistant's turns bear loss, for `sft`."""

from collections.abc import Sequence

from kuberl.chat import reasoning
from kuberl.chat.calls import ToolSchema
from kuberl.chat.dialect import shared_start
from kuberl.chat.template import END, Chat, TemplateError
from kuberl.episodes import Message
from kuberl.samples import Sample, SampleBuilder


def demonstration(chat: Chat, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> list[Sample]:
    """Each turn follows the very tokens that the model would be shown, and ends with a token that stops it.

    Where the template rewrites earlier turns, a new sequence begins. Raises TemplateError.
    """
    guarded = list(map(chat.guarded, messages))
    samples = list[SampleBuilder]()
    seen = ""
    for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
        opening, turn = _turn_with_reasoning(chat, guarded[:index], guarded[index], tools)
        reply, closed = chat.closed_reply(turn, calls=bool(messages[index].get("tool_calls")))
        if not reply:
            raise TemplateError(f"it leaves out message {index}, or has no token that ends a reply")
        if samples and opening.startswith(seen):
            chat.add_given(samples[-1], opening[len(seen) :])
        else:
            samples.append(SampleBuilder())
            chat.add_given(samples[-1], opening)
        samples[-1].add_sampled(reply, [0.0] * len(reply), -1)
        seen = opening + closed
    return [each.build() for each in samples]


def _turn_with_reasoning(
    chat: Chat, history: Sequence[Message], reply: Message, tools: Sequence[ToolSchema]
) -> tuple[str, str]:
    """Some templates strip reasoning even from the last turn. It is put back, as the model would write it."""
    marks = chat.marks
    opening, turn = _turn(chat, history, reply, tools)
    thought, bare = reasoning.separated(reply)
    is_finished = bare["content"] == reply["content"] or reasoning.CLOSE in reply["content"]
    written, close, _ = turn.partition(marks.close)
    kept = bool(close and written.replace(marks.open, "").strip())
    if kept or not (thought.strip() and is_finished):
        return opening, turn
    answer = _turn(chat, history, bare, tools)[1].rpartition(marks.close)[2]
    opening = chat.render(history, tools)
    # With thinking turned off, a prompt ends by closing reasoning that is empty.
    if marks is not reasoning.CHANNELS and opening.rstrip().endswith(marks.close):
        opening = opening.rstrip().removesuffix(marks.close)
    begun = thought.lstrip() if chat.opens_reasoning(opening) else marks.open + thought
    return opening, begun + marks.close + answer


def _turn(chat: Chat, history: Sequence[Message], reply: Message, tools: Sequence[ToolSchema]) -> tuple[str, str]:
    """The prompt, and the reply as the template writes it."""
    opening = chat.render(history, tools)
    whole = chat.render([*history, reply], tools, opening=False)
    if whole.startswith(opening):
        return opening, whole[len(opening) :]
    # Earlier turns may be written anew once this one follows, so compare only what comes after them.
    marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + END}]
    _, found, tail = chat.render(marked, tools).rpartition(END)
    if found and opening.endswith(tail):
        whole = opening.removesuffix(tail) + chat.render([*marked, reply], tools, opening=False).rpartition(END)[2]
    # A template may open a reply with something, such as <think>, that this turn does not have.
    shared = shared_start(opening, whole)
    return shared, whole[len(shared) :]
