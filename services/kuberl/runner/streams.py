"""A reply as it is sampled. What has been sent cannot be taken back, so only settled text is."""

import dataclasses
from collections.abc import Callable, Sequence

from kuberl.apis.common import Begun, Delta, Kind, Reply
from kuberl.chat.conversation import Conversation

Listener = Callable[[Begun | Delta], None]

# Each look decodes the whole reply. Waiting until that has grown by this share keeps the total work linear.
_GROWTH = 1 / 64


class Stream:
    def __init__(self, conversation: Conversation, stop: Sequence[str], reads_calls: bool, listener: Listener) -> None:
        self._conversation = conversation
        self._stop = stop
        self._reads_calls = reads_calls
        self._listener = listener
        self._sent: dict[Kind, str] = {"reasoning": "", "text": ""}
        self._looked_at: int | None = None  # tokens

    def update(self) -> None:
        conversation = self._conversation
        sampled = len(conversation.reply_ids)
        if self._looked_at is None:
            self._looked_at = 0
            self._listener(Begun(len(conversation.tokens.token_ids)))
        elif sampled > self._looked_at * (1 + _GROWTH):
            self._looked_at = sampled
            self._extend(*conversation.settled(self._stop, reads_calls=self._reads_calls))

    def finish(self, reply: Reply) -> Reply:
        """Sends the rest. Returns the reply as the agent now has it."""
        self._extend(reply.reasoning, reply.text)
        # A stray </think> has made reasoning of text that was already sent.
        if reply.text and not reply.text.lstrip().startswith(self._sent["text"].lstrip()):
            self._send("text", f"\n\n{reply.text}")
        return dataclasses.replace(reply, reasoning=self._sent["reasoning"], text=self._sent["text"])

    def _extend(self, reasoning: str, text: str) -> None:
        # Every API has a reply's reasoning before its text.
        if not self._sent["text"]:
            self._send("reasoning", _rest(reasoning, self._sent["reasoning"]))
        self._send("text", _rest(text, self._sent["text"]))

    def _send(self, kind: Kind, text: str) -> None:
        if text:
            self._sent[kind] += text
            self._listener(Delta(kind, text))


def _rest(whole: str, sent: str) -> str:
    """Empty if `sent` is not how `whole` begins. A reply loses its leading white space once it makes a call."""
    if not sent:
        return whole
    return whole.lstrip().removeprefix(sent.lstrip()) if whole.lstrip().startswith(sent.lstrip()) else ""
