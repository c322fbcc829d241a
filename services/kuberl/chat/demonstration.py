"""A finished conversation as token sequences in which the assistant's turns bear loss, for `sft`."""

import os
from collections.abc import Sequence

from kuberl.chat.calls import ToolSchema
from kuberl.chat.template import Chat, TemplateError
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
        opening = chat.render(guarded[:index], tools)
        whole = chat.render(guarded[: index + 1], tools, opening=False)
        # A template may open a reply with something, such as <think>, that this turn does not have.
        opening = opening if whole.startswith(opening) else os.path.commonprefix([opening, whole])  # noqa: RUF071
        reply, closed = chat.closed_reply(whole[len(opening) :])
        if not reply:
            raise TemplateError(f"it leaves out message {index}, or has no token that ends a reply")
        if samples and opening.startswith(seen):
            samples[-1].add_given(chat.tokenise(opening[len(seen) :]))
        else:
            samples.append(SampleBuilder())
            samples[-1].add_given(chat.tokenise(opening))
        samples[-1].add_sampled(reply, [0.0] * len(reply), -1)
        seen = opening + closed
    return [each.build() for each in samples]
