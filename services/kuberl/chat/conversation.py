"""A conversation as token sequences. Sampled ids stay as they are, and the template gives the glue between turns."""

from collections.abc import Sequence
from dataclasses import dataclass

from kuberl.chat import reasoning
from kuberl.chat.calls import Call, ToolSchema, with_arguments
from kuberl.chat.dialect import PROBE_CALL, PROBE_RESULT, squeezed
from kuberl.chat.template import END, Chat, TemplateError
from kuberl.episodes import Message
from kuberl.errors import InputError
from kuberl.samples import PlacedImage, SampleBuilder


@dataclass(frozen=True)
class Continuation:
    """What it takes to show the model further messages."""

    token_ids: list[int]  # the glue, or a whole new prompt
    images: list[PlacedImage]  # among those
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
        chat.add_given(self.tokens, self._text + prefill)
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
        chat = self._chat
        prefill = chat.without_control(chat.tagged(self._prefill, chat.opens_reasoning(self._text)))
        return prefill + chat.text(self.reply_ids, self.in_reasoning)

    @property
    def in_reasoning(self) -> bool:
        """Whether the template or the prefill has begun reasoning, in which the sampled text then goes on."""
        opened = self._chat.opens_reasoning(self._text)
        return reasoning.is_open(self._chat.tagged(self._prefill, opened), opened)

    def calls(self) -> tuple[str, list[Call]]:
        """The reply without its calls, and the calls. One that it only thinks about is not made. Raises ParserError."""
        chat = self._chat
        opened = chat.opens_reasoning(self._text)
        for parts in reasoning.readings(chat.tagged(self._raw_reply, opened), opened):
            text, calls = chat.dialect.parser.read(parts.answer, self._tools)
            if not (reasoning.has_tags(text) or any(call.problem for call in calls)):
                break
        return chat.without_control(parts.finished + text), calls

    def settled(self, stop: Sequence[str], *, reads_calls: bool) -> tuple[str, str]:
        """The reasoning and the answer so far, without what may yet turn out to be a mark, a call or a stop string."""
        chat = self._chat
        opened = chat.opens_reasoning(self._text)
        # A character's first bytes decode as U+FFFD.
        raw = _before(self._raw_reply.rstrip("\ufffd"), stop)
        raw = _without_beginning_of(raw, [chat.marks.open.rstrip(), chat.marks.close])
        openings = chat.dialect.parser.openings if reads_calls else ()
        parts = reasoning.readings(chat.tagged(raw, opened), opened)[0]
        answer = _before(parts.answer, [*openings, reasoning.OPEN, reasoning.CLOSE])
        answer = chat.without_control(answer.lstrip("\n") if parts.finished else answer)
        return chat.without_control(parts.reasoning).strip(), answer.rstrip()

    def continuation(self, observations: Sequence[Message], parsed: Message | None = None) -> Continuation:
        """`parsed` is the reply with its `tool_calls`, if it made any. Raises TemplateError."""
        chat = self._chat
        added = [chat.guarded(message, observed=True) for message in observations]
        if parsed and chat.dialect.needs_parsed_calls:
            reply = chat.guarded(parsed)
            glue, text = self._after_calls(reply, added)
        else:
            # The reply goes in as the model wrote it. Parsed calls would come out with other spacing.
            reply = chat.guarded({"role": "assistant", "content": self.reply})
            glue, text = self._after_text(reply, added)
        messages = [*self._messages, reply, *added]
        glue_ids, fits = chat.glue(glue or "", self._stop)
        if text is not None and fits:
            return Continuation(glue_ids, chat.images_in(glue or "", glue_ids), True, len(glue_ids), messages, text)
        text = chat.render(messages, self._tools)
        cost = (
            sum(len(chat.tokenise(chat.guarded(each)["content"])) for each in observations)
            if glue is None
            else len(glue_ids)
        )
        token_ids = chat.tokenise(text)
        return Continuation(token_ids, chat.images_in(text, token_ids), False, cost, messages, text)

    def _after_text(self, reply: Message, added: Sequence[Message]) -> tuple[str | None, str | None]:
        """The glue, if it can be found, and the whole text, if the template has kept all that came before."""
        marked = reply | {"content": reply["content"] + END}
        history, end, glue = self._chat.render([*self._messages, marked, *added], self._tools).rpartition(END)
        if not end:
            return None, None
        # Templates trim replies. One that does more, as by dropping earlier thinking, has rewritten history.
        written = [self._raw_reply, *([reply["content"]] if self._chat.marks is reasoning.TAGS else [])]
        kept = squeezed(history) in (squeezed(self._text + each) for each in written)
        return glue, history + glue if kept else None

    def _after_calls(self, reply: Message, added: Sequence[Message]) -> tuple[str | None, str | None]:
        """The same, where the template writes the calls. They end at the first stop token after their arguments."""
        chat = self._chat
        marked = reply | {"tool_calls": [with_arguments(call, {"end": END}) for call in reply["tool_calls"]]}
        history, end, rest = chat.render([*self._messages, marked, *added], self._tools).rpartition(END)
        if not (end and (glue := chat.from_stop(rest))):
            return None, None
        history = squeezed(history)
        before = squeezed(self._text)
        kept = history.startswith(before) and squeezed(reasoning.separated(reply)[0]) in history[len(before) :]
        return glue, chat.render([*self._messages, reply, *added], self._tools) if kept else None

    def length_after(self, continuation: Continuation) -> int:
        return len(continuation.token_ids) + continuation.extends * len(self.tokens.token_ids)

    def go_on(self, continuation: Continuation) -> None:
        if not continuation.extends:
            self.samples.append(SampleBuilder())
        self.tokens.add_given(continuation.token_ids, continuation.images)
        self._messages = continuation.messages
        self._text = continuation.text
        self._prefill = ""
        self._reply_start = len(self.tokens.token_ids)

    def take_back(self) -> None:
        """Forgets a reply that nobody received, so that it is not trained. The conversation cannot go on."""
        self.tokens.cut(self._reply_start)

    @property
    def _stop(self) -> int | None:
        """The token that ended the reply, unless it was cut."""
        last = self.tokens.token_ids[-1] if self.reply_ids else None
        return last if last in self._chat.stop_token_ids else None

    @property
    def _raw_reply(self) -> str:
        """With the control tokens that may mark a tool call."""
        return self._prefill + self._chat.raw_text(self.reply_ids if self._stop is None else self.reply_ids[:-1])


def _before(text: str, marks: Sequence[str]) -> str:
    end = min((text.find(mark) for mark in marks if mark in text), default=None)
    return _without_beginning_of(text, marks) if end is None else text[:end]


def _without_beginning_of(text: str, marks: Sequence[str]) -> str:
    """Without an end that more text could make one of the marks."""
    begun = (size for mark in marks for size in range(min(len(mark), len(text) + 1)) if text.endswith(mark[:size]))
    return text[: len(text) - max(begun, default=0)]


def check_glue(chat: Chat, tools: Sequence[ToolSchema], role: str) -> None:
    """Checks that the glue before a message of this role matches the template's whole conversation."""
    try:
        conversation = Conversation(chat, [{"role": "user", "content": "Question"}], tools)
        reply = chat.encode("Reply")
        conversation.tokens.add_sampled(reply, [0.0] * len(reply), 0)
        if role == "tool":
            joined = conversation.continuation([PROBE_RESULT], PROBE_CALL)
        else:
            joined = conversation.continuation([{"role": role, "content": "PROBE"}])
        whole = chat.tokenise(chat.render(joined.messages, tools))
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
