"""The manifest's tasks: where rows come from and how replies are scored."""

import re
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from kuberl.errors import suggest
from kuberl.spec.section import FieldError, Section


def _reference(value: str) -> str:
    source, _, name = value.rpartition(":")
    if not source or not name.isidentifier():
        raise ValueError(f"write file.py:name or package.module:name, not {value!r}")
    return value


PythonReference = Annotated[str, AfterValidator(_reference)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=63)]
Text = Annotated[str, Field(min_length=1)]


class Data(Section):
    ONE_OF = ("path", "hub", "python", "reasoning_gym")
    CEL: ClassVar = {
        "has(self.hub) || (!has(self.subset) && self.split == 'train')": "subset and split have no effect without hub"
    }

    path: Text | None = None
    """JSONL or parquet: a file, a folder, a glob or a URI."""
    hub: Text | None = None
    """A Hugging Face data set."""
    python: PythonReference | None = None
    """A function that yields rows. It must yield the same rows every time."""
    reasoning_gym: Text | None = None
    """A reasoning-gym task, such as `chain_sum`."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for the `python` function, or the configuration of the `reasoningGym` task."""
    subset: Text | None = None
    """The configuration of a `hub` data set."""
    split: Text = "train"
    """The split of a `hub` data set."""
    prompt_field: Text = "prompt"
    """The column that holds the prompt: a string or a list of chat messages. Dots reach inside."""
    answer_field: Text | None = None
    """The column that holds the label. Dots reach inside. Unset: `answer`, else `reward_model.ground_truth`."""
    limit: int | None = Field(None, ge=1)
    """Read only this many rows."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """The longest prompt, after templating. Unset: the model's context less `sampling.maxNewTokens`."""
    overlong: Literal["error", "skip"] = "error"
    """What to do about a longer prompt."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if self.hub is None:
            self.refuse("subset", "without hub")
            self.refuse("split", "without hub")
        if self.python is None and self.reasoning_gym is None:
            self.refuse("args", "without python or reasoningGym")
        return self


class Reward(Section):
    ONE_OF = ("builtin", "python")

    builtin: Literal["math", "exact", "regex"] | None = None
    """A built-in grader."""
    python: PythonReference | None = None
    """A function of your own."""
    name: Name | None = None
    """The name of its score in metrics and the journal. Unset: that of the grader or function."""
    weight: float = 1.0
    """Its weight in the episode's reward. With 0 it is only measured."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for the function. `regex` takes `pattern`."""
    timeout_seconds: float = Field(10.0, gt=0)
    """A grading that runs longer is killed and scores 0."""

    @property
    def score_name(self) -> str:
        return self.name or self.builtin or str(self.python).rpartition(":")[2]

    @property
    def needs_answer(self) -> bool:
        if self.builtin == "regex":
            return bool(re.compile(str(self.args["pattern"])).groups)
        return self.builtin is not None

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if self.builtin == "regex":
            _check_pattern(self.args)
        elif self.builtin is not None:
            self.refuse("args", f"with builtin {self.builtin}")
        return self


def _check_pattern(args: dict[str, JsonValue]) -> None:
    for key in args.keys() - {"pattern"}:
        raise FieldError(("args", key), f"unknown key; {suggest(key, ['pattern'])}")
    pattern, path = args.get("pattern"), ("args", "pattern")
    if not isinstance(pattern, str) or not pattern:
        raise FieldError(path, "regex needs a pattern, as text")
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise FieldError(path, f"not a regular expression: {error}") from None
    # Guessing either way would silently reward wrong answers, or never reward right ones.
    if compiled.groups and "answer" not in compiled.groupindex:
        raise FieldError(path, "write (?P<answer>...) for the group to compare with the label, or (?:...) for none")


class Task(Section):
    name: Name
    """The task's name in metrics and the journal."""
    weight: float = Field(1.0, gt=0)
    """Its share of the groups drawn, relative to the other tasks."""
    data: Data
    """Where its rows come from."""
    system_prompt: Text | None = None
    """A system message, for rows that have none of their own."""
    prefill: Text | None = None
    """Text that opens the reply. It is not trained."""
    rewards: list[Reward] = Field(min_length=1)
    """An episode's reward is the weighted sum of these."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        check_distinct("rewards", [reward.score_name for reward in self.rewards])
        return self


def check_distinct(field: str, names: Sequence[str], key: str = "name") -> None:
    for index, name in enumerate(names):
        if name in names[:index]:
            raise FieldError((field, index, key), f"{name!r} is used twice; give each its own {key}")
