"""The RLJob schema. Each field's docstring is its entry in the reference."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, JsonValue, model_validator

from kuberl.spec.cluster import Code, Mount, ObjectName, Storage
from kuberl.spec.section import FieldError, Section
from kuberl.spec.services import Broadcast, EnvironmentRole, EnvVar, ReplicatedRole, Role, Rollout, Sandbox, Trainer
from kuberl.spec.tasks import Task, Text, check_distinct


def _refuse_weights(tasks: list[Task], reason: str) -> None:
    for index, task in enumerate(tasks):
        if task.weight != 1:
            raise FieldError(("tasks", index, "weight"), f"has no effect {reason}; remove it")


def _check_temperature(temperature: float) -> None:
    # vLLM silently raises a lower one to 0.01, which the trainer would not know.
    if 0 < temperature < 0.01:
        raise FieldError(("temperature",), "must be at least 0.01")


class Model(Section):
    name: Text
    """A Hugging Face model id, or a folder."""
    revision: Text | None = None
    """A branch, tag or commit of a hub model."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of compute and serving. `auto` is bfloat16 on GPU and float32 on CPU. Master weights are always float32."""
    chat_template: Text | None = None
    """A Jinja chat template, or a file that holds one, in place of the model's own."""
    template_args: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    tool_parser: Literal["auto", "hermes", "llama3"] = "auto"
    """How the model writes a tool call: in `<tool_call>` tags, or as bare JSON. `auto` goes by the chat template."""
    trust_remote_code: bool = False
    """Whether to run Python code that comes with the model."""


class Evaluation(Section):
    CEL: ClassVar = {
        "self.temperature > 0.0 || (self.samples == 1 && self.topP == 1.0)": (
            "samples and topP have no effect at temperature 0"
        )
    }

    tasks: list[Task] = Field(min_length=1)
    """Held-out tasks. They are evaluated at step 0 and after the last step."""
    every_steps: int | None = Field(None, ge=1)
    """Also evaluate after every so many steps."""
    samples: int = Field(1, ge=1)
    """Episodes per row."""
    temperature: float = Field(0.0, ge=0)
    """0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that make up this much probability."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        check_distinct("tasks", [task.name for task in self.tasks])
        _refuse_weights(self.tasks, "in an evaluation, which runs every row")
        _check_temperature(self.temperature)
        if self.temperature == 0:
            self.refuse("samples", "at temperature 0")
            self.refuse("top_p", "at temperature 0")
        return self


class Algorithm(Section):
    name: Literal["grpo"] = "grpo"
    """The algorithm."""
    group_size: int = Field(8, ge=2)
    """Episodes per row. An episode's advantage is relative to the rest of its group."""
    groups_per_step: int = Field(32, ge=1)
    """Groups per optimiser step."""
    max_staleness: int = Field(1, ge=0)
    """How many versions behind the trainer a trained token may be. 0 is synchronous."""
    behavior_weight_cap: float = Field(2.0, ge=1)
    """The cap on a token's importance weight: its probability under the trainer over that under the sampler."""


class Sampling(Section):
    temperature: float = Field(1.0, gt=0)
    """The temperature of training episodes. The trainer uses the same."""
    max_new_tokens: int = Field(512, ge=1)
    """The longest reply."""
    max_response_tokens: int | None = Field(None, ge=1)
    """All that follows the prompt in an episode, observations too. Unset: only the model's context limits it."""
    stop: list[Text] = Field(default_factory=list)
    """A reply also ends with the token that completes one of these strings."""

    @model_validator(mode="after")
    def _rules(self) -> Self:
        _check_temperature(self.temperature)
        return self


class Training(Section):
    ONE_OF = ("steps", "epochs")

    steps: int | None = Field(None, ge=1)
    """How many optimiser steps to take."""
    epochs: int | None = Field(None, ge=1)
    """Or how many times to train every row of every task."""
    learning_rate: float = Field(1e-6, gt=0, le=1)
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after warm-up."""
    warmup_steps: int = Field(0, ge=0)
    """The rate rises linearly over this many steps."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(1.0, gt=0)
    """The gradient is clipped to this norm."""
    max_tokens_per_micro_batch: int = Field(4096, ge=1)
    """Bounds a rank's memory, and does not change the gradient. A longer sequence goes alone."""
    gradient_checkpointing: bool = False
    """Saves memory by computing each layer's activations again in the backward pass."""
    max_failed_fraction: float = Field(0.1, ge=0, lt=1)
    """The job stops when more than this share of recent episodes could not be scored."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Seeds the order of rows and the sampling."""


class Checkpoint(Section):
    every_steps: int | None = Field(None, ge=1)
    """Save after every so many steps. The last step is always saved."""
    every_minutes: float = Field(15.0, gt=0)
    """Also save when this long has passed since the last checkpoint."""
    keep: int | None = Field(None, ge=1)
    """Keep only the newest so many checkpoints. Unset: all."""
    journal_steps: int | None = Field(None, ge=1)
    """Keep only the newest so many steps of the journal, and those after the oldest checkpoint. Unset: all."""


class JobSpec(Section):
    CEL: ClassVar = {
        "self.broadcast.transport != 'nccl' || self.broadcast.gpus > 0": "broadcast.transport: nccl needs its gpus",
        "self.broadcast.gpus == 0 || self.rollout.gpus > 0": "broadcast.gpus has no effect without rollout.gpus",
        "(size(self.tasks) > 1 && has(self.training.steps)) || self.tasks.all(task, task.weight == 1.0)": (
            "a task's weight has no effect with one task, or with training.epochs"
        ),
    }

    model: Model
    """The model to train."""
    tasks: list[Task] = Field(min_length=1)
    """What to train on."""
    evaluation: Evaluation | None = None
    """What to measure."""
    algorithm: Algorithm = Algorithm()
    """How episodes become gradients."""
    sampling: Sampling = Sampling()
    """How replies are sampled. The model's own generation defaults are never used."""
    training: Training
    """The optimiser, and how long to run."""
    checkpoint: Checkpoint = Checkpoint()
    """When to save, and what to keep."""
    coordinator: Role = Role()
    """The service that runs episodes and keeps the journal."""
    trainer: Trainer = Trainer()
    """The FSDP2 trainer."""
    broadcast: Broadcast = Broadcast()
    """The service that carries weights from the trainer to the replicas."""
    rollout: Rollout = Rollout()
    """The replicas that generate."""
    reward: ReplicatedRole = ReplicatedRole()
    """The service that scores episodes."""
    environment: EnvironmentRole = EnvironmentRole()
    """The service that hosts tools, environments and agents. It starts if a task has any."""
    sandbox: Sandbox | None = None
    """The service that runs the model's code. It starts for built-in tools and `code`, or if set, even to `{}`."""
    image: Text | None = None
    """Cluster only. The image of every role. Unset: the chart's CUDA image for roles with GPUs, else its CPU image."""
    env: list[EnvVar] = Field(default_factory=list)
    """Cluster only. Environment variables for every role but the sandbox."""
    mounts: list[Mount] = Field(default_factory=list)
    """Cluster only. Volumes for every role but the sandbox, such as data or a model."""
    code: Code = Code()
    """Cluster only. Your own files and packages."""
    storage: Storage = Storage()
    """Cluster only. The volume that holds the run folder, at `NAMESPACE/NAME`."""
    suspend: bool = False
    """Cluster only. True saves a checkpoint and frees every pod; false goes on from there."""
    backoff_limit: int = Field(6, ge=0)
    """Cluster only. How many crashes the job survives. A pod that is deleted, evicted or pre-empted does not count."""
    active_deadline_seconds: int | None = Field(None, ge=1)
    """Cluster only. The job fails this long after it started, or was last resumed."""
    ttl_seconds_after_finished: int | None = Field(None, ge=0)
    """Cluster only. The RLJob is deleted this long after it completes or fails. Its storage stays."""
    queue_name: Annotated[ObjectName, Field(max_length=63)] | None = None
    """Cluster only. The Kueue LocalQueue that admits the job's pods."""

    @property
    def evaluation_tasks(self) -> list[Task]:
        return self.evaluation.tasks if self.evaluation else []

    @property
    def interacts(self) -> bool:
        return any(task.interacts for _, task, _ in self.all_tasks())

    @property
    def sandbox_in_use(self) -> Sandbox | None:
        return self.sandbox or (Sandbox() if any(task.runs_code for _, task, _ in self.all_tasks()) else None)

    def all_tasks(self) -> Iterator[tuple[str, Task, bool]]:
        """Each task's place in the manifest, the task, and whether it is for evaluation."""
        yield from ((f"spec.tasks.{index}", task, False) for index, task in enumerate(self.tasks))
        yield from ((f"spec.evaluation.tasks.{index}", task, True) for index, task in enumerate(self.evaluation_tasks))

    @model_validator(mode="after")
    def _rules(self) -> Self:
        check_distinct("tasks", [task.name for task in self.tasks])
        if len(self.tasks) == 1:
            _refuse_weights(self.tasks, "with one task")
        if self.training.epochs is not None:
            _refuse_weights(self.tasks, "with training.epochs, which trains every row once an epoch")
        for index, task in enumerate(self.tasks):
            if not (any(reward.weight for reward in task.rewards) or task.environment or task.agent):
                raise FieldError(("tasks", index, "rewards"), "every weight is 0, so there is nothing to learn")
        tasks = [task for _, task, _ in self.all_tasks()]
        if not self.interacts:
            self.refuse("environment", "unless a task has tools, an environment or an agent")
        if not any(task.runs_code or task.has_user_code for task in tasks):
            self.refuse("sandbox", "unless a task runs code")
        if not any(task.rewards for task in tasks):
            self.refuse("reward", "unless a task has rewards")
        if self.model.tool_parser != "auto" and not any(task.tools or task.agent for task in tasks):
            raise FieldError(("model", "toolParser"), "has no effect unless a task has tools or an agent; remove it")
        check_distinct("mounts", [mount.path for mount in self.mounts], "path")
        if self.broadcast.transport == "nccl" and not (self.broadcast.gpus and self.rollout.gpus):
            raise FieldError(("broadcast", "transport"), "nccl needs broadcast.gpus and rollout.gpus")
        if self.broadcast.gpus and not self.rollout.gpus:
            raise FieldError(("broadcast", "gpus"), "has no effect unless the replicas have GPUs; remove it")
        return self


class Metadata(Section):
    name: str = Field(pattern=r"^[a-z]([a-z0-9-]*[a-z0-9])?$", max_length=40)
    """The job's name: lower-case letters, digits and dashes."""
    namespace: Text | None = None
    """As in Kubernetes."""
    labels: dict[str, str] = Field(default_factory=dict)
    """As in Kubernetes."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """As in Kubernetes."""


class RLJob(Section):
    api_version: Literal["kuberl.dev/v1alpha1"]
    kind: Literal["RLJob"]
    metadata: Metadata
    spec: JobSpec
