"""The one place where text becomes tokens, and tokens text."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2
import xxhash
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from kuberl import content
from kuberl.chat import calls, image_marks, reasoning
from kuberl.chat.calls import ToolSchema
from kuberl.chat.dialect import Dialect, Tokens
from kuberl.chat.image_marks import EDGE
from kuberl.chat.image_marks import TemplateError as TemplateError
from kuberl.chat.parsers import PARSERS
from kuberl.episodes import Message
from kuberl.errors import InputError, check_reachable
from kuberl.models.processor import Processor, TextOnlyError, published_settings
from kuberl.models.source import configured, context_of, hub_options, load_config, takes_images
from kuberl.samples import PlacedImage, SampleBuilder
from kuberl.spec.model import Model

# A noncharacter, so no real text holds it. Put inside a control token's text, it keeps that from becoming the token.
_BREAK = "\ufdd0"
# Another, which marks where a reply ends in the template's output.
END = "\ufdd1"
_OURS = re.compile(f"[{_BREAK}{END}{EDGE}]")
# With these, gpt-oss, GLM and Gemma stop to wait for a tool. Not every checkpoint lists them as stops.
_AFTER_CALLS = ("<|call|>", "<|observation|>", "<|tool_response>")
_THINK_TAGS = (reasoning.OPEN, reasoning.CLOSE)


def pretrained_tokenizer(model: Model) -> Any:
    try:
        return AutoTokenizer.from_pretrained(model.location, **hub_options(model))
    except (OSError, ValueError) as error:
        check_reachable(error, model.location)
        raise InputError(f"spec.model.name: cannot load the tokenizer of {model.location}: {error}") from None


def load_tokenizer(model: Model) -> Any:
    """The model's tokenizer, with the job's chat template."""
    tokenizer = pretrained_tokenizer(model)
    if template := model.chat_template:
        try:
            tokenizer.chat_template = template if "{" in template else Path(template).read_text("utf-8-sig")
        except OSError as error:
            raise InputError(f"spec.model.chatTemplate: {template}: {error.strerror}") from None
    if not tokenizer.chat_template and takes_images(load_config(model)):
        tokenizer.chat_template = published_settings(model).get("chat_template")
    if not tokenizer.chat_template:
        raise InputError(f"spec.model.name: {model.location} has no chat template; set model.chatTemplate")
    return tokenizer


class Chat:
    def __init__(self, model: Model) -> None:
        self.model = model
        config = load_config(model)
        self.context = context_of(config)
        self._tokenizer = load_tokenizer(model)
        self._args = model.template_args
        added = self._tokenizer.added_tokens_decoder
        slot = getattr(config, "image_token_id", None) if takes_images(config) else None
        self._control_ids = {token.content: index for index, token in added.items() if token.special or index == slot}
        self._control = _any_of(self._control_ids)
        self._control_but_think = _any_of(self._control_ids.keys() - _THINK_TAGS)
        # A group's episodes begin alike, and a reply is read for its messages and again for its rewards.
        self._tokenised = functools.lru_cache(16)(_encoder(self._tokenizer))
        self._text = functools.lru_cache(16)(functools.partial(self._decode, skip_special_tokens=True))
        # Some templates of vision-language models take a message's content only as a list of parts.
        self._wants_parts = False
        if takes_images(config):
            self._wants_parts = "PROBE" not in self._probe([{"role": "user", "content": "PROBE"}], (), True)
        self._check_template()
        # Such as <tool_response>: one token, though not marked as special. A prompt may use these, but a tool may not.
        tags = [token.content for token in added.values() if re.fullmatch(r"<.+>|\[.+\]", token.content)]
        self._control_or_tag = _any_of([*self._control_ids, *tags])
        source = str(self._tokenizer.chat_template)
        self._end_of_last_turn = self._closing_token(followed=False)
        self._end_of_turn = self._end_of_last_turn or self._closing_token(followed=True)
        self._end_of_calls = next((each for each in _AFTER_CALLS if each in self._control_ids and each in source), "")
        ends = {self._control_ids[each] for each in (self._end_of_turn, self._end_of_calls) if each}
        self.stop_token_ids = sorted(_declared_stops(model, config, self._tokenizer) | ends)
        self._stop = _any_of(text for text, token in self._control_ids.items() if token in self.stop_token_ids)
        example = PARSERS[model.tool_parser].example if model.tool_parser in PARSERS else ""
        self.marks = reasoning.marks_in(source, " ".join(tags), example)
        tokens = Tokens(self._control, self._control_or_tag, self._stop)
        self.dialect = Dialect(self._probe, model.tool_parser, self.marks, tokens)

    @property
    def processor(self) -> Processor:
        if isinstance(self._processor, str):
            raise TextOnlyError(self._processor)
        return self._processor

    @property
    def why_text_only(self) -> str | None:
        """None if the model takes images."""
        return self._processor if isinstance(self._processor, str) else None

    @property
    def template_shows_images(self) -> bool:
        return self.processor.token in self._probe([{"role": "user", "content": [{"type": "image"}]}], (), True)

    def vocabulary(self) -> str | None:
        """As a tokenizer.json, if it can be one."""
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        return str(backend.to_str()) if backend else None

    def fingerprint(self) -> str | None:
        """It changes with all that makes tokens of messages. None if the tokenizer cannot be written out."""
        if not (vocabulary := self.vocabulary()):
            return None
        settings = (self._args, self.model.tool_parser, self.model.processor_args)
        parts = (self._tokenizer.chat_template, self._tokenizer.special_tokens_map, settings)
        return xxhash.xxh3_128_hexdigest((vocabulary + ascii(parts)).encode())

    def prompt_ids(
        self, messages: Sequence[Message], prefill: str | None = None, tools: Sequence[ToolSchema] = ()
    ) -> list[int]:
        return self.tokenise(self.render([self.guarded(message) for message in messages], tools) + (prefill or ""))

    def guarded(self, message: Message, *, observed: bool = False) -> Message:
        """The template brings all control tokens. Text in a message that spells one stays text."""
        tokens = self._control_but_think if message.get("role") == "assistant" else self._control
        if observed or message.get("role") == "tool":
            tokens = self._control_or_tag

        def guard(value: Any) -> Any:
            if isinstance(value, str):
                return tokens.sub(lambda match: match[0][0] + _BREAK + match[0][1:], _OURS.sub("\ufffd", value))
            if isinstance(value, dict):
                return {guard(key): guard(each) for key, each in value.items()}
            return [guard(each) for each in value] if isinstance(value, list) else value

        # Templates want a call's arguments as an object. OpenAI's form has them as JSON text.
        if made := message.get("tool_calls"):
            message = message | {"tool_calls": [calls.with_parsed_arguments(call) for call in made]}
        if not message.get("images"):
            return dict(guard(message))
        parts = (guard(part) if isinstance(part, str) else image_marks.mark(part) for part in content.parts_of(message))
        rest = {key: value for key, value in message.items() if key != "images"}
        return {**guard(rest), "content": "".join(parts)}

    def render(self, guarded: Sequence[Message], tools: Sequence[ToolSchema] = (), *, opening: bool = True) -> str:
        """With `opening`, up to where the next reply begins."""
        messages, tools = self.dialect.adapted(guarded, [self.guarded(tool) for tool in tools])
        render = functools.partial(self._render, opening=opening, tools=tools)
        if any(EDGE in message["content"] for message in messages):
            return image_marks.rendered(render, messages, self.processor)
        return render(messages)

    def opens_reasoning(self, prompt: str) -> bool:
        """Whether the template has begun the reply's reasoning."""
        if prompt.rstrip().endswith(self.marks.open.rstrip()):
            return True
        return prompt.endswith(self._reply_opening) and reasoning.is_open(self.tagged(self._reply_opening))

    def tokenise(self, rendered: str) -> list[int]:
        rendered = image_marks.expanded(rendered, self.processor) if EDGE in rendered else rendered
        return [token for piece in rendered.split(_BREAK) if piece for token in self._tokenised(piece)]

    def images_in(self, rendered: str, token_ids: Sequence[int]) -> list[PlacedImage]:
        """`token_ids` are those of that text. Raises TemplateError."""
        return image_marks.placed(rendered, token_ids, self.processor) if EDGE in rendered else []

    def add_given(self, tokens: SampleBuilder, rendered: str) -> None:
        token_ids = self.tokenise(rendered)
        tokens.add_given(token_ids, self.images_in(rendered, token_ids))

    def glue(self, rendered: str, stop: int | None) -> tuple[list[int], bool]:
        """What follows a reply that was sampled up to `stop`, and whether it can follow those very tokens."""
        closing = self._control.match(rendered.lstrip())
        if stop is None or not closing:
            return self.tokenise(rendered), True
        # Any stop may stand for a token that only ends a turn. None may for one that also says who speaks next.
        only_ends = closing[0] == self._end_of_last_turn
        return self.tokenise(rendered.lstrip())[1:], only_ends or stop == self._control_ids[closing[0]]

    def from_stop(self, rendered: str) -> str:
        """From the first token on that would have stopped the model. Empty if there is none."""
        return rendered[stop.start() :] if (stop := self._stop.search(rendered)) else ""

    def closed_reply(self, rendered: str, *, calls: bool) -> tuple[list[int], str]:
        """A turn that the template wrote, through the token that would have stopped the model: its ids and text."""
        if rendered.strip() and not self._stop.search(rendered):
            # GLM's turns end only with the token that begins the next.
            rendered = rendered.rstrip() + (self._end_of_calls if calls and self._end_of_calls else self._end_of_turn)
        if stop := self._stop.search(rendered):
            return self.tokenise(rendered[: stop.end()]), rendered[: stop.end()]
        text = rendered.rstrip()
        end = self._tokenizer.eos_token_id
        return [*self.tokenise(text), end] if text and end is not None else [], text

    def shortened(self, text: str, most: int) -> str:
        """Its beginning and its end, where a traceback has its point, in about `most` tokens."""
        if len(text.encode()) <= most:
            return text
        # Enough of it to fill the limit, so that a flood is not tokenised whole.
        reach = 16 * most
        token_ids = self.encode(text if len(text) <= 2 * reach else text[:reach] + text[-reach:])
        if len(token_ids) <= most and len(text) <= 2 * reach:
            return text
        half = min(most, len(token_ids)) // 2
        head, tail = self.raw_text(token_ids[:half]), self.raw_text(token_ids[-half:])
        return f"{head}\n[... {max(len(text) - len(head) - len(tail), 1):,} characters were cut ...]\n{tail}"

    def text(self, token_ids: Sequence[int], in_reasoning: bool = False) -> str:
        """For rewards and people: without control tokens, and with any model's reasoning in <think> tags."""
        if self.marks is reasoning.TAGS and reasoning.CLOSE not in self._control_ids:
            return self._text(tuple(token_ids))
        return self.without_control(self.tagged(self.raw_text(token_ids), in_reasoning))

    def tagged(self, raw: str, in_reasoning: bool = False) -> str:
        """With <think> tags for the model's own marks. `in_reasoning` says where the text begins."""
        if in_reasoning:
            return self.marks.as_tags(self.marks.open.rstrip() + raw).removeprefix(reasoning.OPEN)
        return self.marks.as_tags(raw)

    def without_control(self, tagged: str) -> str:
        return self._control_but_think.sub("", tagged)

    def raw_text(self, token_ids: Sequence[int]) -> str:
        return self._decode(token_ids, skip_special_tokens=False)

    def encode(self, text: str) -> list[int]:
        """As the text of a message, in which a control token's spelling stays text."""
        return self.tokenise(self.guarded({"content": text})["content"])

    def _decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(list(token_ids), **options))

    def _render(self, messages: Sequence[Message], *, opening: bool, tools: Sequence[ToolSchema] = ()) -> str:
        if self._wants_parts:
            messages = list(map(_with_text_part, messages))
        try:
            options = {"tools": list(tools) or None, "add_generation_prompt": opening, **self._args}
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise TemplateError(str(error)) from None

    def _probe(self, messages: Sequence[Message], tools: Sequence[ToolSchema], opening: bool) -> str:
        try:
            return self._render(messages, opening=opening, tools=tools)
        except TemplateError:
            return ""

    def _check_template(self) -> None:
        try:
            rendered = self._render([{"role": "user", "content": "PROBE"}], opening=True)
        except TemplateError as error:
            raise InputError(f"spec.model.chatTemplate: the template fails on one user message: {error}") from None
        if "PROBE" not in rendered:
            raise InputError("spec.model.chatTemplate: the template leaves out the user's message")
        for name in self._args:
            if not re.search(rf"\b{re.escape(name)}\b", self._tokenizer.get_chat_template()):
                raise InputError(f"spec.model.templateArgs.{name}: the chat template does not use it; remove it")

    @functools.cached_property
    def _processor(self) -> Processor | str:
        try:
            return Processor(self.model)
        except TextOnlyError as error:
            return str(error)

    @functools.cached_property
    def _reply_opening(self) -> str:
        """What the template writes between a question and the reply."""
        return self._probe([{"role": "user", "content": "PROBE"}], (), True).rpartition("PROBE")[2]

    def _closing_token(self, *, followed: bool) -> str:
        """The control token with which the template closes a reply. Base models often do not list it as a stop."""
        question = {"role": "user", "content": "question"}
        turns = [question, {"role": "assistant", "content": "PROBE"}, *([question] if followed else [])]
        _, found, rest = self._probe(turns, (), False).rpartition("PROBE")
        closing = self._control.match(rest.lstrip())
        return closing[0] if found and closing else ""


def _encoder(tokenizer: Any) -> Callable[[str], list[int]]:
    def usual(text: str) -> list[int]:
        # Threads share the tokenizer. Options that differ between calls would change its state under them.
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    methods = ("__call__", "_encode_plus")
    if any(getattr(type(tokenizer), name) is not getattr(PreTrainedTokenizerFast, name) for name in methods):
        return usual
    usual("a")  # which turns off any truncation or padding that was saved with it
    # This gives the same ids in half the time, since it works out no offsets.
    encode = functools.partial(tokenizer.backend_tokenizer.encode_batch_fast, add_special_tokens=False)
    return lambda text: list(encode([text])[0].ids)


def _with_text_part(message: Message) -> Message:
    text = message["content"]
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _declared_stops(model: Model, config: Any, tokenizer: Any) -> set[int]:
    try:
        declared = GenerationConfig.from_pretrained(model.location, revision=model.revision or "main").eos_token_id
    except OSError:
        declared = configured(config, "eos_token_id")
    stops = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    return {token for token in stops if token is not None}
