"""Images on their way through a chat template. In text, a mark stands for each, until the text is tokenised."""

import contextlib
import itertools
import re
from collections.abc import Callable, Sequence

from kuberl.episodes import Message
from kuberl.images import Image
from kuberl.models.processor import Processor
from kuberl.samples import PlacedImage

# A noncharacter, which `Chat.guarded` takes out of all other text.
EDGE = "\ufdd2"
_MARK = re.compile(rf"{EDGE}(\w+):(\d+):(\d+){EDGE}")


class TemplateError(Exception):
    """The chat template refused these messages."""


def mark(image: Image) -> str:
    return f"{EDGE}{image.hash}:{image.width}:{image.height}{EDGE}"


def rendered(render: Callable[[Sequence[Message]], str], messages: Sequence[Message], processor: Processor) -> str:
    """A template that has no place for images, in a tool's reply or at all, gets the model's placeholder as text."""
    marks = [found[0] for message in messages for found in _MARK.finditer(message["content"])]
    for roles in ({message["role"] for message in messages}, {"user"}, set()):
        shown = [_as_parts(each) if each["role"] in roles else _spelled_out(each, processor) for each in messages]
        with contextlib.suppress(TemplateError) if roles else contextlib.nullcontext():
            first, *rest = render(shown).split(processor.token)
            if len(rest) == len(marks):
                return first + "".join(map(str.__add__, marks, rest))
    raise TemplateError("it leaves out an image")


def expanded(text: str, processor: Processor) -> str:
    return _MARK.sub(lambda found: processor.text_for(int(found[2]), int(found[3])), text)


def placed(text: str, token_ids: Sequence[int], processor: Processor) -> list[PlacedImage]:
    """Where the images of a text are, among its tokens."""
    slots = [index for index, token in enumerate(token_ids) if token == processor.slot_id]
    marks = list(_MARK.finditer(text))
    counts = [processor.slots_for(int(found[2]), int(found[3])) for found in marks]
    if sum(counts) != len(slots):
        raise TemplateError(f"the prompt has {len(slots)} image tokens, where its images need {sum(counts)}")
    before = itertools.accumulate(counts, initial=0)
    return [PlacedImage(found[1], slots[index]) for found, index in zip(marks, before, strict=False)]


def _as_parts(message: Message) -> Message:
    if EDGE not in message["content"]:
        return message
    # Text and marks take turns.
    pieces = enumerate(message["content"].split(EDGE))
    parts = [{"type": "image"} if index % 2 else {"type": "text", "text": text} for index, text in pieces if text]
    return message | {"content": parts}


def _spelled_out(message: Message, processor: Processor) -> Message:
    return message | {"content": _MARK.sub(lambda _: processor.placeholder, message["content"])}
