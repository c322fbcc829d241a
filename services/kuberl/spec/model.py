"""The manifest's model."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from kuberl.spec.section import Section
from kuberl.spec.tasks import Text
from kuberl.text import excerpt, suggest

TOOL_PARSERS = ("auto", "hermes", "llama3", "qwen3-coder", "glm", "mistral", "gpt-oss", "gemma", "deepseek")
_TOOL_PARSER = f"^({'|'.join(TOOL_PARSERS)}|.+:[A-Za-z_][A-Za-z0-9_]*)$"


def _tool_parser(value: str) -> str:
    if not re.fullmatch(_TOOL_PARSER, value):
        raise ValueError(f"{excerpt(value)} is neither a parser nor file.py:name; {suggest(value, TOOL_PARSERS)}")
    return value


class Origin(Section):
    run: Text
    """A run folder, its URI, or the name of a run beside this one."""
    step: int | None = Field(None, ge=1)
    """The step of one of its checkpoints. Unset: the newest."""
    restore: Literal["weights", "all"] = "weights"
    """`weights` starts at step 0. `all` branches the run: its optimiser, journal and step come too."""

    @property
    def is_name(self) -> bool:
        return "/" not in self.run and not self.run.startswith((".", "~"))


class Lora(Section):
    rank: int = Field(16, ge=1)
    """Of each adapter."""
    alpha: float | None = Field(None, gt=0)
    """An adapter's output is scaled by alpha / rank. Unset: twice the rank."""
    targets: list[Text] = Field(default_factory=list)
    """Linear layers, by the end of their names, such as `q_proj`. Unset: all but the head."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0


class Model(Section):
    ONE_OF = ("name", "origin")

    name: Text | None = None
    """A Hugging Face model id, or a folder."""
    origin: Origin | None = Field(None, alias="from")
    """Or a checkpoint of another run, with that run's tokenizer and chat template."""
    revision: Text | None = None
    """A branch, tag or commit of a hub model."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of compute and serving. `auto` is bfloat16 on GPU and float32 on CPU. Master weights are always float32."""
    chat_template: Text | None = None
    """A Jinja chat template, or a file that holds one, in place of the model's own."""
    template_args: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    tool_parser: Annotated[str, AfterValidator(_tool_parser)] = Field(
        "auto", json_schema_extra={"pattern": _TOOL_PARSER}
    )
    """How the model writes a tool call: `hermes`, `llama3`, `qwen3-coder`, `glm`, `mistral`, `gpt-oss`, `gemma`,
    `deepseek`, or a function of yours as `file.py:name`. `auto` goes by the chat template."""
    processor_args: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for a vision-language model's processor, such as `do_image_splitting` or `max_pixels`."""
    train_vision: bool = False
    """Whether the vision tower and its projector learn too. With `lora` their linear layers get adapters."""
    trust_remote_code: bool = False
    """Whether to run Python code that comes with the model."""
    lora: Lora | None = None
    """Trains low-rank adapters, and leaves the model's own weights as they are."""

    @property
    def location(self) -> str:
        """Whoever loads a model has first turned `from` into a folder."""
        assert self.name
        return self.name

    def at(self, name: str, revision: str | None = None) -> "Model":
        return self.model_copy(update={"name": name, "revision": revision, "origin": None})

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if self.origin:
            self.refuse("revision", "with from")
        return self
