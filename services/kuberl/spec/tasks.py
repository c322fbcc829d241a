"""The manifest's tasks: where rows come from and how replies are scored."""

import re
import shlex
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from kuberl.spec.section import FieldError, Section
from kuberl.text import suggest

_SHELL_WORDS = ("&&", "||", "|", ";", "<", ">", ">>", "2>&1", "&")


def _reference(value: str) -> str:
    source, _, name = value.rpartition(":")
    if not source or not name.isidentifier():
        raise ValueError(f"write file.py:name or package.module:name, not {value!r}")
    return value


def _encoding(value: str) -> str:
    try:
        "a".encode(value)
    except (LookupError, ValueError):
        raise ValueError(f"no encoding is named {value!r}; try cp1252, gbk or shift_jis") from None
    return value


PythonReference = Annotated[str, AfterValidator(_reference)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=63)]
Text = Annotated[str, Field(min_length=1)]
Url = Annotated[str, Field(pattern=r"^https?://[^\s/]+\S*$")]


class Data(Section):
    ONE_OF = ("path", "hub", "python", "reasoning_gym")
    CEL: ClassVar = {
        "has(self.hub) || (!has(self.subset) && self.split == 'train')": "subset and split have no effect without hub"
    }

    path: Text | None = None
    """JSONL, JSON, CSV, TSV or parquet, compressed or not: a file, a folder, a glob or a URI."""
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    """Of text files that are not UTF-8 or UTF-16, such as `cp1252` or `gbk`."""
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
    messages_field: Text = "messages"
    """For `sft`: the column that holds a conversation. A row without `messages` is its prompt and then its label."""
    image_field: str | None = None
    """The column with a row's image or images. Dots reach inside. Unset: `image`, else `images`. `""`: none."""
    limit: int | None = Field(None, ge=1)
    """Read only this many rows."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """The longest prompt, after templating. Unset: the model's context less `sampling.maxNewTokens`.

    With `sft` it is the longest row, and unset it is the whole context.
    """
    overlong: Literal["error", "skip"] = "error"
    """What to do about a longer prompt."""
    shuffle: bool = True
    """False draws rows in the file's order, in every epoch."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if self.path is None or self.path.endswith((".parquet", ".pq")):
            self.refuse("encoding", "except with text files")
        if self.hub is None:
            self.refuse("subset", "without hub")
            self.refuse("split", "without hub")
        if self.python is None and self.reasoning_gym is None:
            self.refuse("args", "without python or reasoningGym")
        return self


class Judge(Section):
    url: Url
    """An OpenAI-compatible API, such as `http://judge:8000/v1`."""
    model: Text
    """The model to ask for."""
    prompt: Text
    """What it is asked, with `{completion}` or `{conversation}`, and any of `{prompt}`, `{answer}` and `{images}`."""
    api_key_env: Text | None = None
    """The reward role's environment variable that holds the key."""
    concurrency: int = Field(16, ge=1)
    """Requests in flight from each reward replica."""
    range: list[float] | None = Field(None, min_length=2, max_length=2)
    """`[lowest, highest]`. A score outside it is no score, and `8/10` or `80%` is put on this scale."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if "{completion}" not in self.prompt and "{conversation}" not in self.prompt:
            raise FieldError(("prompt",), "the judge would not see the reply; add {completion} or {conversation}")
        if self.range and not self.range[0] < self.range[1]:
            raise FieldError(("range",), "write the lowest score, and then a higher one")
        return self


class Reward(Section):
    ONE_OF = ("builtin", "python", "model", "judge")

    builtin: Literal["math", "exact", "regex", "code"] | None = None
    """A built-in grader."""
    python: PythonReference | None = None
    """A function of your own."""
    model: Text | None = None
    """A Hugging Face sequence classifier: an id, or a folder."""
    judge: Judge | None = None
    """A model that is asked for a score."""
    name: Name | None = None
    """The name of its score in metrics and the journal. Unset: that of the grader or function."""
    weight: float = 1.0
    """Its weight in the episode's reward. With 0 it is only measured."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for the function. `regex` takes `pattern`, and a judge further fields of its request.

    A model takes `label`, `revision` and `trustRemoteCode`.
    """
    timeout_seconds: float | None = Field(None, gt=0)
    """A grading that runs longer is killed and scores 0; a judge is asked again.

    Unset: 10; for a judge 120, and for `code` the sandbox's limit.
    """

    @property
    def seconds(self) -> float:
        return self.timeout_seconds or (120 if self.judge or self.model else 10)

    @property
    def score_name(self) -> str:
        return self.name or self.builtin or (self.python or ("model" if self.model else "judge")).rpartition(":")[2]

    @property
    def sees_images(self) -> bool:
        """Whether it may ask for them."""
        return bool(self.python or (self.judge and "{images}" in self.judge.prompt))

    @property
    def needs_answer(self) -> bool:
        if self.builtin == "regex":
            return bool(re.compile(str(self.args["pattern"])).groups)
        return self.builtin in ("math", "exact") or (self.judge is not None and "{answer}" in self.judge.prompt)

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if self.builtin == "regex":
            _check_pattern(self.args)
        elif self.builtin is not None:
            self.refuse("args", f"with builtin {self.builtin}")
        elif self.model:
            self.refuse("timeout_seconds", "with a model, whose time does not depend on what the reply says")
            kinds = {"label": str, "revision": str, "trustRemoteCode": bool}
            for key, value in self.args.items():
                if key not in kinds:
                    raise FieldError(("args", key), f"unknown key; {suggest(key, kinds)}")
                if not isinstance(value, kinds[key]):
                    raise FieldError(("args", key), "should be text" if kinds[key] is str else "should be a boolean")
        return self


def _check_pattern(args: dict[str, JsonValue]) -> None:
    for key in args.keys() - {"pattern"}:
        raise FieldError(("args", key), f"unknown key; {suggest(key, ['pattern'])}")
    pattern = args.get("pattern")
    path = ("args", "pattern")
    if not isinstance(pattern, str) or not pattern:
        raise FieldError(path, "regex needs a pattern, as text")
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise FieldError(path, f"not a regular expression: {error}") from None
    # With an unnamed group it is unclear whether to compare it with the label, and a wrong guess is silent.
    if compiled.groups and "answer" not in compiled.groupindex:
        raise FieldError(path, "write (?P<answer>...) for the group to compare with the label, or (?:...) for none")


class Tool(Section):
    ONE_OF = ("builtin", "python", "mcp")

    builtin: Literal["python", "shell"] | None = None
    """Runs the model's code in the sandbox."""
    python: PythonReference | None = None
    """A typed function with a docstring."""
    mcp: Text | None = None
    """An MCP server: a URL, a `file.py`, or a command. All of its tools are offered."""
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$", max_length=64)] | None = None
    """What the model calls it. With `mcp`, the one tool to offer."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments that are fixed, and that the model does not see."""
    max_output_tokens: int = Field(1024, ge=16)
    """Longer output loses its middle, with a notice."""
    headers_env: dict[str, Text] = Field(default_factory=dict)
    """For an `mcp` URL: each HTTP header, and the environment role's variable that holds its whole value."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if self.builtin:
            self.refuse("args", f"with builtin {self.builtin}")
        if not self.is_remote:
            self.refuse("headers_env", "except with the URL of an MCP server")
        return self

    @property
    def is_remote(self) -> bool:
        return (self.mcp or "").startswith(("http://", "https://"))


class Environment(Section):
    ONE_OF = ("python", "openenv")

    python: PythonReference | None = None
    """A class with `reset` and `step`, or one of TRL's, whose methods are tools. Each episode has an instance."""
    openenv: Url | None = None
    """The address of an OpenEnv server."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for the class, or for the server's reset."""


class Agent(Section):
    ONE_OF = ("python", "command")

    python: PythonReference | None = None
    """A function that talks to the model at its `base_url`."""
    command: Annotated[list[str], Field(min_length=1)] | Text | None = None
    """A program and its arguments, as a list or as one line. It reads the row from stdin. No shell runs it."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for the function."""

    @property
    def argv(self) -> list[str]:
        return shlex.split(self.command) if isinstance(self.command, str) else self.command or []

    @model_validator(mode="after")
    def _rules(self) -> Self:
        if self.command is None:
            return self
        self.refuse("args", "with a command, which has its own arguments")
        try:
            words = self.argv
        except ValueError as error:
            raise FieldError(("command",), f"cannot be split into words: {error}") from None
        if not words or not words[0] or any("\0" in word for word in words):
            raise FieldError(("command",), "should begin with a program's name, and hold no NUL")
        if isinstance(self.command, str) and (word := next((each for each in words if each in _SHELL_WORDS), None)):
            raise FieldError(("command",), f"no shell runs it, so {word} would be an argument; write [sh, -c, LINE]")
        return self


class Teacher(Section):
    name: Text
    """A Hugging Face model id, or a folder. It must have the trained model's vocabulary."""
    revision: Text | None = None
    """A branch, tag or commit of a hub model."""

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name


class Task(Section):
    CEL: ClassVar = {
        "!has(self.agent) || (size(self.tools) == 0 && !has(self.environment))": "an agent brings its own tools",
    }

    name: Name
    """The task's name in metrics and the journal."""
    weight: float = Field(1.0, gt=0)
    """Its share of the groups drawn, relative to the other tasks."""
    data: Data
    """Where its rows come from."""
    system_prompt: Text | None = None
    """A system message, for rows that have none of their own."""
    prefill: Text | None = None
    """Text that opens the first reply. It is not trained."""
    rewards: list[Reward] = Field(default_factory=list)
    """An episode's reward is the weighted sum of these, plus what its environment or agent gives."""
    tools: list[Tool] = Field(default_factory=list)
    """What the model may call."""
    environment: Environment | None = None
    """Answers each reply that calls no tool, or brings tools of its own."""
    agent: Agent | None = None
    """Your own code, which runs the whole episode."""
    teacher: Teacher | None = None
    """The model that scores this task's sampled tokens, for [distillation](distillation.md)."""
    max_turns: int = Field(10, ge=1)
    """The most replies in an episode with tools, an environment or an agent."""
    timeout_seconds: float = Field(600.0, gt=0)
    """How long an episode may spend in its tools, environment or agent. Generation does not count."""

    @property
    def interacts(self) -> bool:
        return bool(self.tools or self.environment or self.agent)

    @property
    def runs_code(self) -> bool:
        return any(tool.builtin for tool in self.tools) or any(reward.builtin == "code" for reward in self.rewards)

    @property
    def has_user_code(self) -> bool:
        return any(each and each.python for each in (*self.rewards, *self.tools, self.environment, self.agent))

    @model_validator(mode="after")
    def _rules(self) -> Self:
        check_distinct("rewards", [reward.score_name for reward in self.rewards])
        for index, reward in enumerate(self.rewards):
            if reward.score_name in ("environment", "agent") and getattr(self, reward.score_name):
                raise FieldError(
                    ("rewards", index, "name"), f"the task's {reward.score_name} has this name; set another"
                )
        if self.agent:
            self.refuse("tools", "with an agent, which brings its own")
            self.refuse("environment", "with an agent, which runs the whole episode")
        if not self.interacts:
            self.refuse("max_turns", "without tools, an environment or an agent")
            self.refuse("timeout_seconds", "without tools, an environment or an agent")
        return self


def check_distinct(field: str, names: Sequence[str], key: str = "name") -> None:
    for index, name in enumerate(names):
        if name in names[:index]:
            raise FieldError((field, index, key), f"{name!r} is used twice; give each its own {key}")
