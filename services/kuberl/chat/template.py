"""The one place where text becomes tokens, and tokens text."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer, GenerationConfig

from kuberl.episodes import Message
from kuberl.errors import InputError
from kuberl.models.source import hub_options, load_config
from kuberl.spec.job import Model

# A noncharacter, so no real text holds it. It stands in for a control token's text while the template is rendered.
_MARK = "\ufdd0"
_MARKED = re.compile(f"{_MARK}(\\d+){_MARK}")


class TemplateError(Exception):
    """The chat template refused these messages."""


def load_tokenizer(model: Model) -> Any:
    """The model's tokenizer, with the job's chat template."""
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(model.name, **hub_options(model))
    except (OSError, ValueError) as error:
        raise InputError(f"spec.model.name: cannot load the tokenizer of {model.name}: {error}") from None
    if template := model.chat_template:
        try:
            tokenizer.chat_template = template if "{" in template else Path(template).read_text("utf-8-sig")
        except OSError as error:
            raise InputError(f"spec.model.chatTemplate: {template}: {error.strerror}") from None
    if not tokenizer.chat_template:
        raise InputError(f"spec.model.name: {model.name} has no chat template; set model.chatTemplate")
    return tokenizer


class Chat:
    def __init__(self, model: Model) -> None:
        config = load_config(model)
        self.context: int | None = getattr(config, "max_position_embeddings", None)
        self._tokenizer = load_tokenizer(model)
        self._args = model.template_args
        special = {t.content: index for index, t in self._tokenizer.added_tokens_decoder.items() if t.special}
        self._control_ids, self._controls = special, sorted(special, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, self._controls)) or '(?!)'})")
        self._check_template()
        self.stop_token_ids = sorted(_declared_stops(model, config, self._tokenizer) | self._end_of_turn())

    def prompt_ids(self, messages: Sequence[Message], prefill: str | None = None) -> list[int]:
        """The template brings all control tokens. Text in a message that spells one stays text."""
        text = self._render([self._masked(message) for message in messages], opening=True) + (prefill or "")
        if _MARK not in text:
            return self._encode(text)
        token_ids = []
        for piece in self._control.split(text):
            if piece in self._control_ids:
                token_ids.append(self._control_ids[piece])
            elif piece:
                plain = _MARKED.sub(lambda match: self._controls[int(match[1])], piece)
                token_ids += self._encode(plain, split_special_tokens=True)
        return token_ids

    def text(self, token_ids: Sequence[int]) -> str:
        """For rewards and people. It is never encoded again."""
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def raw_text(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def encode(self, text: str) -> list[int]:
        return self._encode(text, split_special_tokens=True)

    def _encode(self, text: str, **options: bool) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"])

    def _masked(self, message: Message) -> Message:
        def stand_in(match: re.Match[str]) -> str:
            return f"{_MARK}{self._controls.index(match[0])}{_MARK}"

        return message | {"content": self._control.sub(stand_in, message["content"].replace(_MARK, "\ufffd"))}

    def _render(self, messages: Sequence[Message], *, opening: bool) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=opening, **self._args
                )
            )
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


def _declared_stops(model: Model, config: Any, tokenizer: Any) -> set[int]:
    try:
        generation = GenerationConfig.from_pretrained(model.name, revision=model.revision or "main")
    except OSError:
        generation = config
    declared = getattr(generation, "eos_token_id", None)
    stops = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    return {token for token in stops if token is not None}
