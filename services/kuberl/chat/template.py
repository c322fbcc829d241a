"""The one place where text becomes tokens, and tokens text."""

import contextlib
import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer, GenerationConfig

from kuberl.chat import calls
from kuberl.chat.calls import ToolSchema
from kuberl.episodes import Message
from kuberl.errors import InputError, check_reachable
from kuberl.models.source import hub_options, load_config
from kuberl.spec.model import Model

# A noncharacter, so no real text holds it. Put inside a control token's text, it keeps that from becoming the token.
_BREAK = "\ufdd0"
# Another, which marks where a reply ends in the template's output.
END = "\ufdd1"
_OURS = re.compile(f"[{_BREAK}{END}]")
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "A probe.", "parameters": {"type": "object", "properties": {}}},
}


class TemplateError(Exception):
    """The chat template refused these messages."""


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
    if not tokenizer.chat_template:
        raise InputError(f"spec.model.name: {model.location} has no chat template; set model.chatTemplate")
    return tokenizer


class Chat:
    def __init__(self, model: Model) -> None:
        self.model = model
        config = load_config(model)
        self.context: int | None = getattr(config, "max_position_embeddings", None)
        self._tokenizer = load_tokenizer(model)
        self._args = model.template_args
        self._parser = model.tool_parser
        added = self._tokenizer.added_tokens_decoder
        self._control_ids = {token.content: index for index, token in added.items() if token.special}
        self._control = _any_of(self._control_ids)
        # A group's episodes begin alike, and a reply is read for its messages and again for its rewards.
        self._tokenised = functools.lru_cache(16)(self._encode)
        self._text = functools.lru_cache(16)(functools.partial(self._decode, skip_special_tokens=True))
        self._check_template()
        # Such as <tool_response>: one token, though not marked as special. A prompt may use these, but a tool may not.
        tags = [token.content for token in added.values() if re.fullmatch(r"<.+>|\[.+\]", token.content)]
        self._control_or_tag = _any_of([*self._control_ids, *tags])
        self.stop_token_ids = sorted(_declared_stops(model, config, self._tokenizer) | self._end_of_turn())

    def vocabulary(self) -> str | None:
        """As a tokenizer.json, if it can be one."""
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        return str(backend.to_str()) if backend else None

    def prompt_ids(
        self, messages: Sequence[Message], prefill: str | None = None, tools: Sequence[ToolSchema] = ()
    ) -> list[int]:
        return self.tokenise(self.render([self.guarded(message) for message in messages], tools) + (prefill or ""))

    def guarded(self, message: Message, *, observed: bool = False) -> Message:
        """The template brings all control tokens. Text in a message that spells one stays text."""
        tokens = self._control_or_tag if observed or message.get("role") == "tool" else self._control

        def guard(value: Any) -> Any:
            if isinstance(value, str):
                return tokens.sub(lambda match: match[0][0] + _BREAK + match[0][1:], _OURS.sub("\ufffd", value))
            if isinstance(value, dict):
                return {guard(key): guard(each) for key, each in value.items()}
            return [guard(each) for each in value] if isinstance(value, list) else value

        # Templates want a call's arguments as an object. OpenAI's form has them as JSON text.
        if made := message.get("tool_calls"):
            message = message | {"tool_calls": [calls.with_parsed_arguments(call) for call in made]}
        return dict(guard(message))

    def render(self, guarded: Sequence[Message], tools: Sequence[ToolSchema] = (), *, opening: bool = True) -> str:
        """With `opening`, up to where the next reply begins."""
        tools = [self.guarded(tool) for tool in tools]
        uses_tools = tools or any(message["role"] == "tool" or message.get("tool_calls") for message in guarded)
        if uses_tools and not self._knows_tools:
            guarded = calls.spelled_out(guarded, tools)
            tools = []
        return self._render(guarded, opening=opening, tools=tools)

    def tokenise(self, rendered: str) -> list[int]:
        return [token for piece in rendered.split(_BREAK) if piece for token in self._tokenised(piece)]

    def glue(self, rendered: str, *, closed: bool) -> list[int]:
        """What follows a reply. A stop token that the model sampled stands for the one that closes its turn."""
        closing = self._control.match(rendered.lstrip())
        if closed and closing and self._control_ids[closing[0]] in self.stop_token_ids:
            return self.tokenise(rendered.lstrip())[1:]
        return self.tokenise(rendered)

    def closed_reply(self, rendered: str) -> tuple[list[int], str]:
        """A turn that the template wrote, through the token that would have stopped the model: its ids and text."""
        stops = [
            match for match in self._control.finditer(rendered) if self._control_ids[match[0]] in self.stop_token_ids
        ]
        if stops:
            return self.tokenise(rendered[: stops[0].end()]), rendered[: stops[0].end()]
        text = rendered.rstrip()
        end = self._tokenizer.eos_token_id
        return [*self.tokenise(text), end] if text and end is not None else [], text

    @functools.cached_property
    def parser(self) -> calls.Parser:
        """The one that can read a call as the template writes it."""
        if self._parser != "auto" or not self._knows_tools:
            return calls.PARSERS.get(self._parser, calls.hermes)
        asked = [{"role": "user", "content": "Question"}]
        call = {"name": "probe_tool", "arguments": {"a": 1}}
        reply = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
        with contextlib.suppress(TemplateError):
            before = self._render(asked, opening=True, tools=[_PROBE_TOOL])
            after = self._render([*asked, reply], opening=False, tools=[_PROBE_TOOL])
            shared = next((n for n, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), len(before))
            for parser in calls.PARSERS.values():
                if parser(after[shared:])[1] == [calls.Call("probe_tool", '{"a": 1}')]:
                    return parser
        raise InputError(
            "spec.model.toolParser: the chat template writes tool calls in a form that no parser reads "
            f"({', '.join(calls.PARSERS)}); set model.chatTemplate to one that does, or name the parser to use anyway"
        )

    @functools.cached_property
    def _knows_tools(self) -> bool:
        try:
            return "probe_tool" in self._render([{"role": "user", "content": "?"}], opening=True, tools=[_PROBE_TOOL])
        except TemplateError:
            return False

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

    def text(self, token_ids: Sequence[int]) -> str:
        """For rewards and people, without control tokens."""
        return self._text(tuple(token_ids))

    def raw_text(self, token_ids: Sequence[int]) -> str:
        return self._decode(token_ids, skip_special_tokens=False)

    def encode(self, text: str) -> list[int]:
        """As the text of a message, in which a control token's spelling stays text."""
        return self.tokenise(self.guarded({"content": text})["content"])

    def _encode(self, text: str) -> list[int]:
        # Threads share the tokenizer. Options that differ between calls would change its state under them.
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(list(token_ids), **options))

    def _render(self, messages: Sequence[Message], *, opening: bool, tools: Sequence[ToolSchema] = ()) -> str:
        try:
            options = {"tools": list(tools) or None, "add_generation_prompt": opening, **self._args}
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise TemplateError(str(error)) from None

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

    def _end_of_turn(self) -> set[int]:
        """The control token with which the template closes a reply. Base models often do not list it as a stop."""
        try:
            turns = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "PROBE"}]
            closing = self._control.match(self._render(turns, opening=False).rpartition("PROBE")[2].lstrip())
        except TemplateError:
            return set()
        return {self._control_ids[closing[0]]} if closing else set()


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _declared_stops(model: Model, config: Any, tokenizer: Any) -> set[int]:
    try:
        generation = GenerationConfig.from_pretrained(model.location, revision=model.revision or "main")
    except OSError:
        generation = config
    declared = getattr(generation, "eos_token_id", None)
    stops = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    return {token for token in stops if token is not None}
