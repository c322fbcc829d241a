"""The one reader of a reply's reasoning. Every model's own marks are first rewritten as <think> and </think>."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from kuberl.episodes import Message

OPEN = "<think>"
CLOSE = "</think>"
# The names under which APIs, data sets and templates keep reasoning beside a message's content.
FIELDS = ("reasoning_content", "thinking", "reasoning")

_RECIPIENT = re.compile(r"\bto=([^\s<]*)")


class Parts(NamedTuple):
    """Joined, they are the reply."""

    finished: str  # reasoning, with its tags
    answer: str
    unfinished: str  # reasoning that is never closed

    @property
    def reasoning(self) -> str:
        return (self.finished + self.unfinished).replace(OPEN, "").replace(CLOSE, "")


def split(reply: str, opened: bool = False) -> Parts:
    """With `opened`, the prompt has begun the reasoning. It runs to the last </think>, as chat templates have it."""
    before, close, rest = reply.rpartition(CLOSE)
    if opened and not close:
        return Parts("", "", reply)
    answer, again, unfinished = rest.partition(OPEN)
    return Parts(before + close, answer, again + unfinished)


def readings(reply: str, opened: bool = False) -> list[Parts]:
    """With `split` last. Before it comes the reading in which later tags are only text, as in a call's arguments."""
    usual = split(reply, opened)
    thinks = opened or reply.lstrip().startswith(OPEN)
    before, close, rest = reply.partition(CLOSE) if thinks else ("", "", reply)
    return [Parts(before + close, rest, ""), usual] if has_tags(rest) else [usual]


def has_tags(text: str) -> bool:
    return OPEN in text or CLOSE in text


def is_open(text: str, opened: bool = False) -> bool:
    """Whether what follows this text is reasoning."""
    return bool(split(OPEN + text if opened else text).unfinished)


def separated(message: Message) -> tuple[str, Message]:
    """A message's reasoning, from a field or from its content, and the message without it."""
    bare = {key: value for key, value in message.items() if key not in FIELDS}
    for field in FIELDS:
        if message.get(field) and isinstance(message[field], str):
            return message[field], bare
    parts = split(message["content"])
    return parts.reasoning, bare | {"content": parts.answer}


@dataclass(frozen=True)
class Marks:
    """What a family of models writes around its reasoning."""

    sign: str  # by which a template or a vocabulary shows that it uses them
    open: str
    close: str

    def as_tags(self, raw: str) -> str:
        return raw.replace(self.open.rstrip(), OPEN).replace(self.close, CLOSE)


class _Channels(Marks):
    """A reply of gpt-oss is several messages, each with a header that names its channel and perhaps a tool."""

    def as_tags(self, raw: str) -> str:
        *ended, last = raw.split("<|end|>")
        return "".join([*(self._message(each, CLOSE) for each in ended), self._message(last, "")])

    def _message(self, text: str, close: str) -> str:
        header, has_body, body = text.partition("<|message|>")
        if not (has_body or "<|channel|>" in header or "<|start|>" in header):
            return text
        if recipient := _RECIPIENT.search(header):
            return f"<|channel|>to={recipient[1]} <|message|>{body}<|end|>"
        return OPEN + body + close if "<|channel|>analysis" in header else body


TAGS = Marks(CLOSE, OPEN, CLOSE)
CHANNELS = _Channels("<|channel|>", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
_FAMILIES = (
    TAGS,
    CHANNELS,
    Marks("<channel|>", "<|channel>thought\n", "<channel|>"),
    Marks("[/THINK]", "[THINK]", "[/THINK]"),
)


def is_opened_by(prompt: str) -> bool:
    """Whether a rendered prompt ends with the mark that begins any model's reasoning."""
    return prompt.rstrip().endswith(tuple(marks.open.rstrip() for marks in _FAMILIES))


def marks_in(*sources: str) -> Marks:
    """The first source that shows any decides."""
    return next((marks for source in sources for marks in _FAMILIES if marks.sign in source), TAGS)
