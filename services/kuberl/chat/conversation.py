"""A conversation as token sequences. Sampled ids stay as they are, and the template gives the glue between turns."""

from collections.abc import Sequence
from dataclasses import dataclass

from kuberl.chat.calls import ToolSchema
from kuberl.chat.template import END, Chat, TemplateError
from kuberl.episodes import Message
from kuberl.errors import InputError
from kuberl.samples import SampleBuilder


@dataclass(frozen=True)
class Continuation:
    """What it takes to show the model further messages."""

    token_ids: list[int]  # the glue, or a whole new prompt
    extends: bool
    cost: int  # the tokens that the messages add
    messages: list[Message]
    text: str


class Conversation:
    def __init__(self, chat: Chat, messages: Sequence[Message], tools: Sequence[ToolSchema], prefill: str = "") -> None:
        """`messages` have been through `chat.guarded`."""
        self._chat = chat
        self._tools = tools
        self._prefill = prefill
        self._messages = list(messages)
        self._text = chat.render(self._messages, tools)  # up to the reply that is being sampled
        self.samples = [SampleBuilder()]
        self.tokens.add_given(chat.tokenise(self._text + prefill))
        self._reply_start = len(self.tokens.token_ids)

    @property
    def tokens(self) -> SampleBuilder:
        return self.samples[-1]

    @property
    def reply_ids(self) -> list[int]:
        return self.tokens.token_ids[self._reply_start :]

    @property
    def reply(self) -> str:
        """With the prefill."""
        return self._prefill + self._chat.text(self.reply_ids)

    @property
    def raw_reply(self) -> str:
        """With the control tokens that may mark a tool call."""
        token_ids = self.reply_ids
        return self._prefill + self._chat.raw_text(token_ids[:-1] if self._is_closed() else token_ids)

    def continuation(self, observations: Sequence[Message]) -> Continuation:
        """Raises TemplateError if the template refuses these messages."""
        chat = self._chat
        # The reply goes in as the model wrote it. Parsed calls would come out with other spacing.
        reply = chat.guarded({"role": "assistant", "content": self.reply})
        added = [chat.guarded(message, observed=True) for message in observations]
        marked = chat.render([*self._messages, reply | {"content": reply["content"] + END}, *added], self._tools)
        history, end, glue = marked.rpartition(END)
        glue_ids = chat.glue(glue, closed=self._is_closed())
        messages = [*self._messages, reply, *added]
        # Templates trim replies. One that does more, as by dropping earlier thinking, has rewritten history.
        if end and "".join(history.split()) == "".join((self._text + reply["content"]).split()):
            return Continuation(glue_ids, True, len(glue_ids), messages, history + glue)
        text = chat.render(messages, self._tools)
        token_ids = chat.tokenise(text)
        cost = len(glue_ids) if end else sum(len(chat.encode(message["content"])) for message in observations)
        return Continuation(token_ids, False, cost, messages, text)

    def length_after(self, continuation: Continuation) -> int:
        return len(continuation.token_ids) + continuation.extends * len(self.tokens.token_ids)

    def go_on(self, continuation: Continuation) -> None:
        if not continuation.extends:
            self.samples.append(SampleBuilder())
        self.tokens.add_given(continuation.token_ids)
        self._messages = continuation.messages
        self._text = continuation.text
        self._prefill = ""
        self._reply_start = len(self.tokens.token_ids)

    def take_back(self) -> None:
        """Forgets a reply that nobody received, so that it is not trained. The conversation cannot go on."""
        self.tokens.cut(self._reply_start)

    def _is_closed(self) -> bool:
        return bool(self.reply_ids) and self.tokens.token_ids[-1] in self._chat.stop_token_ids


def check_glue(chat: Chat, tools: Sequence[ToolSchema], role: str) -> None:
    """Checks that the glue before a message of this role matches the template's whole conversation."""
    opening = [{"role": "user", "content": "Question"}]
    observation = {"role": role, "content": "PROBE"} | (
        {"name": "probe", "tool_call_id": "a" * 9} if role == "tool" else {}
    )
    try:
        conversation = Conversation(chat, opening, tools)
        reply = chat.encode("Reply")
        conversation.tokens.add_sampled(reply, [0.0] * len(reply), 0)
        joined = conversation.continuation([observation])
        whole = chat.prompt_ids([*opening, {"role": "assistant", "content": "Reply"}, observation], tools=tools)
    except TemplateError as error:
        problem = f"it fails on a {role} message after a reply: {error}"
    else:
        if "PROBE" not in chat.raw_text(joined.token_ids):
            problem = f"it leaves out a {role} message after a reply"
        elif whole[-len(joined.token_ids) :] != joined.token_ids:
            problem = "the text that closes a reply runs into the reply's own tokens"
        else:
            return
    raise InputError(f"spec.model.chatTemplate: the template cannot serve episodes of several turns: {problem}")
